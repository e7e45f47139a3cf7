"""The stand-in for an array during a trace."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from .. import ops
from ..builders import build
from ..contents import integers, known_contents
from ..ir import Value, constant
from ..layout import Layout
from ..shapes import describe
from ..symbolic import INT_MAX, INT_MIN, Int, Shape, Sym
from .recorder import Scope, escaped, graph, recorder, refusal

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: The traced form of each NumPy function, ufunc and array method, by its name.
TRACED: dict[str, Callable[..., Any]] = {}
#: Those of them that are public, as `tl.ops`.
OPS: dict[str, Callable[..., Any]] = {}
NUMBER_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


@dataclass(eq=False)
class Storage:
    """What an array and its views share. Writing replaces `value` by its next version."""

    value: Value
    #: Why it cannot be written, if so.
    frozen: str = ""
    #: Why its contents are no longer known, if so.
    lost: str = ""
    scope: Scope = field(default_factory=lambda: recorder().scopes[-1])

    def replace(self, value: Value) -> None:
        if (current := recorder().scopes[-1]) is not self.scope:
            current.overwritten.setdefault(self, self.value)
        self.value = value


class Tensor:
    """An array, a NumPy scalar or a Python number whose value comes at run time."""

    def __init__(
        self,
        storage: Storage,
        views: tuple[ops.View, ...] = (),
        *,
        is_scalar: bool = False,
        is_number: bool = False,
    ) -> None:
        self.storage, self.views = storage, views
        #: Scalars are immutable. Python numbers also take the dtype of the arrays they meet.
        self.is_scalar, self.is_number = is_scalar or is_number, is_number
        self._scope = self._versions_scope = recorder().scopes[-1]
        self._versions = [storage.value]

    @staticmethod
    def of(value: Value, *, is_number: bool = False) -> Tensor:
        """A new result. As in NumPy, one without axes is a scalar."""
        return Tensor(Storage(value), is_scalar=value.rank == 0, is_number=is_number)

    @property
    def value(self) -> Value:
        """The contents at this point of the program."""
        scopes = recorder().scopes
        if self._scope not in scopes:
            raise escaped()
        if self.storage.lost:
            raise refusal(self.storage.lost)
        if self._versions[0] is not self.storage.value or self._versions_scope not in scopes:
            self._versions = [self.storage.value]
        if len(self._versions) <= len(self.views):
            self._versions_scope = scopes[-1]
        for view in self.views[len(self._versions) - 1 :]:
            self._versions.append(graph().add(view, self._versions[-1]))
        return self._versions[-1]

    def view(self, op: ops.View) -> Tensor:
        """A view that shares this array's storage, or a copy where NumPy would make one."""
        result = graph().add(op, self.value)
        layout: Layout | None = Layout.dense(self.storage.value.shape)
        for view in (*self.views, op):
            layout = layout and view.layout(layout)
        if layout is None or self.is_scalar:
            return Tensor(Storage(result), is_scalar=self.is_scalar and not result.rank)
        tensor = Tensor(self.storage, (*self.views, op))
        tensor._versions = [*self._versions, result]
        return tensor

    def check_writable(self) -> None:
        if self.storage.frozen:
            raise refusal(self.storage.frozen)
        if self.is_scalar or any(isinstance(view, ops.Expand) for view in self.views):
            raise refusal("expected an array to write to, got a scalar or a broadcast view")

    def write(self, new: Value) -> None:
        """Replaces the contents, in the storage and so in every other view of it."""
        self.check_writable()
        new = build.expand(graph(), new, self.value.shape)
        for view, parent in zip(self.views[::-1], self._versions[-2::-1], strict=True):
            if isinstance(view, ops.Slice):
                new = graph().add(ops.Update(view), parent, new)
            elif isinstance(view, ops.Transpose):
                new = graph().add(view.inverse, new)
            else:
                new = build.reshape(graph(), new, parent.shape)
        self.storage.replace(new)

    @property
    def dtype(self) -> np.dtype:
        return self.storage.value.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_number, self.value.shape))

    @property
    def size(self) -> Any:
        return size_number(self.value.size)

    @property
    def T(self) -> Tensor:  # noqa: N802
        return TRACED["transpose"](self)

    @property
    def mT(self) -> Tensor:  # noqa: N802
        return TRACED["swapaxes"](self, -1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        return TRACED["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return TRACED["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> Tensor:
        """Unlike `numpy.copy`, this leaves a scalar one."""
        return Tensor(TRACED["copy"](self).storage, is_scalar=self.is_scalar)

    def flatten(self) -> Tensor:
        return Tensor(Storage(self.reshape(-1).value))

    def sort(self, axis: Any = -1) -> None:
        self[...] = TRACED["sort"](self, axis)

    def compress(self, condition: Any, axis: Any = None) -> Tensor:
        return TRACED["compress"](condition, self, axis)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return functools.partial(call_traced, name, self)

    def __getitem__(self, index: Any) -> Tensor:
        return TRACED["getitem"](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        TRACED["setitem"](self, index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call_traced(name, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_traced(function.__name__, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(
            "a traced array has no data yet, so it cannot become or be written into a NumPy "
            "array; pass that array as an argument, or make it with tl.ops. A list of traced "
            "values needs np.stack"
        )

    def __bool__(self) -> bool:
        return bool(self._concrete("bool()", "use tl.cond, or np.where, np.minimum or np.maximum"))

    def __index__(self) -> int:
        advice = "compute with .shape as it is, make arrays with tl.ops, or list it in static="
        return int(self._concrete("int()", advice))

    __int__ = __index__

    def __float__(self) -> float:
        advice = "use operators or np.* on it, and pass any array that it is to be written to"
        return float(self._concrete("float()", advice))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        if isinstance(length := self.value.shape[0], Sym):
            raise refusal("len() needs a size that is known only at run time; use .shape[0]")
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        sizes = [None if isinstance(size, Sym) else size for size in self._versions[-1].shape]
        return f"traced {describe(self.dtype, sizes)}"

    def _concrete(self, conversion: str, advice: str) -> Any:
        known = known_contents(graph(), self.value) if self.value.size == 1 else None
        if known is None or isinstance(known.item(), Sym):
            raise refusal(f"{conversion} needs a value that is known only at run time; {advice}")
        return known.item()

    __hash__ = None  # type: ignore[assignment]


def call_traced(name: str, *args: Any, out: Any = None, **options: Any) -> Any:
    """Calls the traced form of a NumPy function, with NumPy's `out=`."""
    if name not in TRACED:
        raise refusal(f"numpy's {name} cannot be traced; see tl.ops, or write it as a tl.kernel")
    result = TRACED[name](*args, **options)
    if out is None:
        return result
    target = as_tensor(out[0] if isinstance(out, tuple) else out)
    with recorder().call(name, [result.value, target.value]):
        message = f"cannot write {result.dtype} into {target.dtype}"
        graph().require(int(np.can_cast(result.dtype, target.dtype, "same_kind")), message)
        target.write(build.cast(graph(), result.value, target.dtype))
    return target


def traced(*names: str, public: bool = True) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Registers a function under its own name and `names`, and makes its errors say where."""

    def register(function: Callable[_P, _R]) -> Callable[_P, _R]:
        name = function.__name__

        @functools.wraps(function)
        def record(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with recorder().call(name, list(_operands(args))):
                try:
                    inspect.signature(function).bind(*args, **kwargs)
                except TypeError as error:
                    raise refusal(f"traced {name} {error}") from None
                return function(*args, **kwargs)

        for table in (TRACED, OPS) if public else (TRACED,):
            table.update(dict.fromkeys((name, *names), record))
        return record

    return register


def _operands(items: Sequence[Any]) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Tensor) and not item.is_number:
            yield item.value
        elif isinstance(item, np.ndarray):
            yield Value(item.dtype, item.shape)
        elif isinstance(item, list | tuple):
            yield from _operands(item)


def as_tensor(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if type(item) in NUMBER_DTYPES:
        fits = type(item) is not int or INT_MIN <= item <= INT_MAX
        value = constant(item, NUMBER_DTYPES[type(item)] if fits else None)
        return Tensor.of(_numeric(value, item), is_number=True)
    if isinstance(item, np.ndarray):
        frozen = "this writes to a captured array, which is a constant; pass it as an argument"
        _numeric(Value(item.dtype, item.shape), item)
        return Tensor(Storage(constant(recorder().capture(item)), frozen))
    if hasattr(item, "__cuda_array_interface__"):
        raise refusal("a device array cannot be captured; pass it as an argument")
    if isinstance(item, list | tuple) and _holds_tensor(item):
        return TRACED["stack"](item)
    return Tensor.of(_numeric(constant(item), item))


def _numeric(value: Value, source: Any) -> Value:
    if value.dtype.kind not in "biufc":
        raise refusal(f"expected an array of numbers or a number, got {source!r:.60}")
    return value


def _holds_tensor(item: Any) -> bool:
    return (
        any(map(_holds_tensor, item))
        if isinstance(item, list | tuple)
        else isinstance(item, Tensor)
    )


def size_number(size: Int) -> Any:
    """A size as traced code sees it: an int, or a stand-in that behaves as one."""
    return (
        size if isinstance(size, int) else Tensor.of(build.scalars(graph(), [size]), is_number=True)
    )


def as_size(item: Any, role: str) -> Int:
    value = as_tensor(item).value
    graph().require(int(value.rank == 0), f"{role} must be a single integer")
    return integers(graph(), value, role)[0]


def as_shape(item: Any) -> Shape:
    is_sequence = isinstance(item, list | tuple) or (
        isinstance(item, Tensor | np.ndarray) and item.ndim
    )
    if isinstance(item, Tensor) and is_sequence:
        return tuple(integers(graph(), item.value, "a shape"))
    return tuple(as_size(size, "a size") for size in (item if is_sequence else [item]))


def as_axis(item: Any) -> int:
    """An axis decides ranks and loops, so one that comes at run time guards the variant."""
    return graph().shapes.guard(as_size(item, "an axis"))


def as_axes(item: Any) -> list[int] | None:
    return None if item is None else [graph().shapes.guard(axis) for axis in as_shape(item)]
