"""Gives `Tensor` the attributes and special methods of an array. The rest are refused."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from ...base.dtypes import is_low_bit_integer
from ...base.members import Holder
from ...errors import also
from .. import ops
from ..builders import build, control
from ..contents import known_contents
from ..ir import Value
from ..symbolic import Sym
from ..tracing.integers import integer, pinned
from ..tracing.operands import as_shape, as_tensor
from ..tracing.overlaps import known_truth
from ..tracing.promotion import cast, converted, require_true
from ..tracing.recorder import NeedsPythonError, graph, graph_break, recorder, refusal, users_line
from ..tracing.storage import Storage
from ..tracing.tensor import Tensor
from .arguments import ArrayLike, AxesLike, Casting, DTypeLike, ShapeLike
from .dispatch import Array, as_array, call_numpy
from .indexing import getitem, setitem
from .operators import ASSIGNABLE, OTHERS, as_number, operate, operate_in_place

#: Methods that are NumPy's function of the same name, with the array first.
_AS_FUNCTIONS = (
    "all any argmax argmin argpartition argsort choose clip conj conjugate cumprod cumsum diagonal "
    "dot max mean min nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes "
    "take trace var"
)
# Up to this, a power of ten is a float exactly.
_MOST_EXACT_DIGITS = 22


def _extends_tensor(members: type) -> None:
    for name, member in vars(members).items():
        if callable(member) or isinstance(member, property):
            setattr(Tensor, name, member)


@_extends_tensor
class _Methods:
    @property
    def itemsize(self: Array) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self: Array) -> Array:
        return self.size * self.dtype.itemsize

    @property
    def device(self: Array) -> str:
        return "cpu"

    @property
    def flat(self: Array) -> Flat:
        return Flat(self)

    def reshape(self: Array, *shape: ShapeLike, **options: Any) -> Array:
        return call_numpy(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self: Array, *axes: AxesLike) -> Array:
        return call_numpy(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def astype(
        self: Array,
        dtype: np.dtype | type | str,
        order: str = "K",
        casting: Casting = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Array:
        if not np.can_cast(self.dtype, dtype, casting):
            raise refusal(f"cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        result = call_numpy(np.array, self, dtype, copy=copy or None, order=order)
        return Tensor.of(result.value) if self.is_scalar else result

    def copy(self: Array, order: str = "C") -> Array:
        """`ndarray.copy`. Unlike `numpy.copy`, it leaves a scalar a scalar."""
        return self if self.is_scalar else call_numpy(np.copy, self, order)

    def flatten(self: Array, order: str = "C") -> Array:
        return Tensor(Storage(call_numpy(np.ravel, self, order).value))

    def compress(self: Array, condition: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        return call_numpy(np.compress, condition, self, *args, **kwargs)

    def fill(self: Array, value: ArrayLike) -> None:
        graph().require(int(as_tensor(value).ndim == 0), "fill: expected a single number")
        self[...] = value

    def sort(self: Array, *args: Any, **kwargs: Any) -> None:
        self[...] = call_numpy(np.sort, self, *args, **kwargs)

    def partition(self: Array, *args: Any, **kwargs: Any) -> None:
        self[...] = call_numpy(np.partition, self, *args, **kwargs)

    def to_device(self: Array, device: str, /, *, stream: None = None) -> Tensor:
        np.empty(0).to_device(device, stream=stream)  # type: ignore[arg-type]
        return self

    def item(self: Array, *index: object) -> Array:
        if not index:
            element = as_array(self).reshape(())[()]
        else:
            is_flat = len(index) == 1 and not isinstance(index[0], tuple)
            element = (
                self.flat[index[0]] if is_flat else self[index[0] if len(index) == 1 else index]
            )
        wide = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}
        is_unsigned = self.dtype == np.uint64
        return as_number(element if is_unsigned else element.astype(wide[self.dtype.kind]))

    def tolist(self: Array) -> Any:
        if not self.ndim:
            return self.item()
        if (listed := recorder().listed(self)) is not None:
            return listed
        return [part.tolist() for part in self]

    def view(self: Array, dtype: DTypeLike = None, type: object = None) -> Array:
        if type not in (None, np.ndarray) or dtype is np.matrix:
            raise refusal(".view of a traced array takes only a dtype")
        new = self.dtype if dtype is None or dtype is np.ndarray else np.dtype(dtype)
        if new.kind not in "biufc" or (new.kind == "b" and self.dtype != bool) or not new.isnative:
            raise refusal(f"a traced array cannot be viewed as {new}; use .astype")
        with recorder().call("view", [self.value]):
            if new.itemsize == self.dtype.itemsize:
                return self.derive(ops.Bitcast(new))
            graph().require(
                int(self.ndim > 0), "a 0-d array can only be viewed as a dtype of the same size"
            )
            *outer, last = self.value.shape
            count = last * self.dtype.itemsize // new.itemsize
            if new.itemsize > self.dtype.itemsize:
                self = self.derive(
                    ops.Reshape((*outer, count, new.itemsize // self.dtype.itemsize))
                )
            return self.derive(ops.Bitcast(new)).derive(ops.Reshape((*outer, count)))

    def is_integer(self: Array) -> Array:
        return as_number(np.isfinite(self) & (np.floor(as_array(self)) == self))


@_extends_tensor
class _SpecialMethods:
    def __getattr__(self: Array, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(self.plain_type, name):
            raise graph_break(f".{name} has no native form")
        raise AttributeError(f"{self.plain_type.__name__!r} object has no attribute {name!r}")

    def __setattr__(self: Array, name: str, value: ArrayLike) -> None:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            set_attribute(self, name, value)
        else:
            object.__setattr__(self, name, value)

    def __len__(self: Array) -> int:
        return _length(self, "len()")

    def __iter__(self: Array) -> Iterator[Tensor]:
        return recorder().unrolled(map(self.__getitem__, range(_length(self, "iterating"))))

    def __reversed__(self: Array) -> Iterator[Tensor]:
        return iter(self[::-1])

    def __contains__(self: Array, item: object) -> bool:
        return bool((self == item).any())

    def __bool__(self: Array) -> bool:
        known = known_truth(as_flag(self), f"{users_line()}: bool() needs the answer itself")
        if known is None:
            raise refusal(
                "bool() needs a value that is known only while the call runs; use np.where, "
                "tl.cond, or an if statement in a function whose source is at hand"
            )
        return known

    def __index__(self: Array) -> int:
        if self.ndim or self.plain_type is np.bool or self.dtype.kind not in "biu":
            raise TypeError(f"{self!r} cannot be interpreted as an integer")
        remedy = "index an array in place of the list, or make arrays with tl.ops"
        return pinned(integer(self), "Python's use of it as an index or a count", remedy)

    def __int__(self: Array) -> int:
        if self.dtype.kind in "biu" and not self.ndim:
            return pinned(integer(self), "int()")
        return int(_constant(self, "int()"))

    def __float__(self: Array) -> float:
        return float(int(self) if self.plain_type is int else _constant(self, "float()"))

    def __complex__(self: Array) -> complex:
        return complex(_constant(self, "complex()"))

    def __round__(self: Array, ndigits: int | None = None) -> Array:
        if not self.is_scalar:
            raise TypeError("round() takes no array; use np.round")
        if ndigits is None:
            return to_integer(self, np.rint)
        if self.is_number:
            is_usual = type(ndigits) is int and 0 <= ndigits <= _MOST_EXACT_DIGITS
            if not is_usual:
                raise refusal("round has no native form for these digits")
            return (
                as_number(_rounded(as_array(self), ndigits)) if self.plain_type is float else +self
            )
        return np.round(self, ndigits)

    def __str__(self: Array, specification: str = "") -> NoReturn:
        raise graph_break("formatting a computed value as text has no native form")

    __format__ = __str__

    def __hash__(self: Array) -> NoReturn:
        raise refusal("a key is known only while the call runs")

    def __copy__(self: Array) -> Array:
        return self.copy("K")

    def __deepcopy__(self: Array, memo: object) -> Array:
        return copy.copy(self)

    def __reduce_ex__(self: Array, protocol: object) -> NoReturn:
        raise refusal("a traced array has no data yet")

    def __array__(self: Array, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal("a traced array has no data yet")

    def __array_namespace__(self: Array, *, api_version: str | None = None) -> ModuleType:
        return np

    def __array_ufunc__(
        self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        return call_numpy(
            ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options
        )

    def __array_function__(
        self: Array, function: Any, types: object, args: Any, kwargs: Any
    ) -> Any:
        return call_numpy(function, *args, **kwargs)


def set_attribute(x: Tensor, name: str, value: ArrayLike) -> None:
    """Does `x.name = value` in traced code."""
    if name in ("real", "imag"):
        getattr(x, name)[...] = value
    elif name == "flat":
        x.flat[:] = value
    elif name != "shape":
        raise refusal(f".{name} of a traced array cannot be set; assign a new array")
    elif x.storage.argument or x.scope is not recorder().scopes[-1]:
        raise refusal("this changes the shape of an array that others see; use .reshape")
    else:
        x.become(x.derive(ops.Reshape(build.infer_size(graph(), x.value, as_shape(value)))))


for _name, _function in ("T", np.transpose), ("mT", np.matrix_transpose):
    setattr(Tensor, _name, property(functools.partial(call_numpy, _function)))
for _name in "real", "imag":
    setattr(Tensor, _name, property(functools.partial(call_numpy, getattr(np, _name))))


def _as_function(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_own_conjugate = self.dtype.kind != "c" and not is_low_bit_integer(self.dtype)
        if name.startswith("conj") and is_own_conjugate and not args:
            return self
        result = call_numpy(getattr(np, name), self, *args, **kwargs)
        return as_number(result) if self.is_number and name == "conjugate" else result

    return method


for _name in _AS_FUNCTIONS.split():
    setattr(Tensor, _name, _as_function(_name))


class Flat(Holder):
    """The stand-in for `x.flat`. Unlike a reshape, it always reaches the array's own elements."""

    plain_type = np.flatiter

    def __init__(self, base: Tensor) -> None:
        self.base = base

    def held(self) -> list[Tensor]:
        return [self.base]

    def as_array(self) -> Array:
        return self.base.derive(ops.Reshape((self.base.value.size,)))

    def __getitem__(self, index: object) -> Array:
        return self.as_array()[index].copy()

    def __setitem__(self, index: object, value: ArrayLike) -> None:
        """Assigns `value`, repeated as needed to fill the selection."""
        values, vector = as_tensor(value), self.as_array()
        shape = vector[index].shape if values.ndim else ()
        vector[index] = np.resize(values, shape) if shape else values

    def __len__(self) -> int:
        return len(self.as_array())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.as_array())

    def copy(self) -> Array:
        return self.as_array().copy()

    def __eq__(self, other: object) -> Array:
        return self.as_array() == other

    def __ne__(self, other: object) -> Array:
        return self.as_array() != other


def _length(x: Tensor, purpose: str) -> int:
    if not x.ndim:
        raise TypeError(f"{purpose} of a {x.plain_type.__name__} without axes")
    return pinned(x.value.shape[0], purpose, "loop over the array with a for statement")


def as_flag(x: Tensor) -> Value:
    with recorder().call("bool()", [x.value]):
        return control.as_condition(graph(), cast(x.value, bool))


def _constant(x: Tensor, conversion: str) -> float:
    known = known_contents(graph(), x.value) if x.value.size == 1 else None
    if known is None or isinstance(known.item(), Sym):
        raise refusal(
            f"{conversion} needs a value that is known only while the call runs; use np.* on it, "
            "pass any array that it is to be written to, or list the argument in static="
        )
    return known.item()


def to_integer(x: Array, rounding: np.ufunc) -> Array:
    """Returns `x` as a Python integer, as `int`, `round`, `math.floor` and `math.ceil` do."""
    with recorder().call("int()", [x.value]):
        number = x.item()
        if x.dtype.kind in "biu":
            return +number
        whole = rounding(number)
        problem = "cannot make an integer of NaN, of infinity or of a float beyond 64 bits"
        require_true((abs(whole) < 2.0**63).value, problem, also(NeedsPythonError, ValueError))
        return as_number(Tensor.of(converted(whole, np.int64)))


def _rounded(x: Array, digits: int) -> Array:
    """Returns Python's `round(x, digits)`, which goes by the exact product with a power of ten.

    Dekker's splitting gives that product's rounding error.
    """
    scale = 10.0**digits
    product, (a, b), (c, d) = x * scale, _halves(x), _halves(scale)
    error = a * c - product + a * d + b * c + b * d
    is_false_tie = (product - np.floor(product) == 0.5) & (error != 0)
    whole = np.where(is_false_tie, np.floor(product) + (error > 0), np.rint(product))
    return np.where(abs(product) < 2.0**52, np.copysign(whole / scale, x), x)


def _halves(x: Array) -> tuple[Array, Array]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


for _name, _ufunc in ("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc):
    setattr(Tensor, f"__{_name}__", functools.partialmethod(to_integer, rounding=_ufunc))


def _divmod(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    return operate(operator.floordiv, a, b), operate(operator.mod, a, b)


def _install_operator(name: str, function: Callable[..., Any]) -> None:
    def forward(*operands: Any) -> Any:
        return NotImplemented if _defers(operands[-1]) else operate(function, *operands)

    def in_place(self: Tensor, other: object) -> Any:
        is_deferred = self.is_scalar and _defers(other)
        return NotImplemented if is_deferred else operate_in_place(function, self, other)

    setattr(Tensor, f"__{name}__", forward)
    if name in ASSIGNABLE:
        setattr(Tensor, f"__r{name}__", lambda self, other: operate(function, other, self))
        setattr(Tensor, f"__i{name}__", in_place)


def _defers(other: object) -> bool:
    """Whether `other` is a stand-in with operators of its own, which take precedence."""
    return (
        isinstance(other, Holder)
        and not isinstance(other, Tensor)
        and hasattr(other, "__rmatmul__")
    )


for _name, (_operator, _) in (ASSIGNABLE | OTHERS).items():
    _install_operator(_name, _operator)
for _name, _special in {
    "__getitem__": getitem,
    "__setitem__": setitem,
    "__divmod__": _divmod,
    "__rdivmod__": lambda self, other: _divmod(other, self),
}.items():
    setattr(Tensor, _name, _special)
