"""Calls that have no native form, as tasks that run in Python.

Nothing declares what such a function returns, so a trial on made-up data finds out. Each run checks
that it returns the same kinds of thing. One that does not asks for a variant that expects those.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...descriptors import desc, describe, is_low_bit_integer
from ...errors import TraceError
from ...members import Holder
from ...tree import Flattener, Static, Tree, unflatten
from ..builders.control import TRUE
from ..contents import number_contents
from ..symbolic import Shape
from ..tracing.active import SurpriseError, recording
from ..tracing.operands import as_shape, as_target, as_tensor, current, holds_traced
from ..tracing.promotion import HugeInteger
from ..tracing.recorder import graph, recorder, refusal, users_frame, users_line
from ..tracing.storage import Order, Overlap, Storage
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from . import generators
from .declarations import Operands
from .generators import TracedGenerator
from .host_tasks import call_python


class _Item(NamedTuple):
    """An array or a number in a result."""

    plain_type: type
    dtype: np.dtype
    rank: int
    #: The operand that it is, or else one whose memory it shows.
    is_operand: int | None = None
    views_operand: int | None = None


class _Outline(NamedTuple):
    structure: Tree
    items: tuple[_Item, ...]
    #: The operands that the function writes to.
    updated: frozenset[int]


class _Arguments(Flattener):
    """Arrays, stand-ins and generators are the leaves. All else is passed as it is."""

    def leaf(self, item: Any) -> Tree:
        if generators.is_generator(item):
            item = generators.as_traced(item)
        elif isinstance(item, HugeInteger):
            return Static(item.exact)
        elif isinstance(item, slice) and holds_traced(item):
            raise refusal("a slice with traced ends cannot be passed to a Python task")
        is_array = type(item) is np.ndarray and item.dtype.kind in "biufc"
        if isinstance(item, Holder) and not isinstance(item, TracedGenerator):
            item = as_tensor(item)
        return super().leaf(item) if is_array or isinstance(item, Holder) else Static(item)


def fall_back(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reason: str,
    is_effect: bool = False,
) -> Any:
    """For a function that the user did not ask to have run in Python.

    One that `is_effect`, such as `print`, gives nothing and gets no trial.
    """
    trace, name = recorder(), name_of(function)
    problem = f"{name} {reason}, so it runs as a Python task, with the GIL and on copies"
    if trace.strict:
        raise refusal(
            f"{problem}, which strict=True refuses; wrap it in tl.host_task to allow that"
        )
    task = _Task(function, name, args, kwargs)
    task.is_effect = is_effect
    # An operator has become its ufunc, which widens these where their own operators wrap around.
    if isinstance(function, np.ufunc):
        for x in task.operands:
            if x.is_scalar and is_low_bit_integer(x.dtype):
                raise refusal(f"{name} cannot take a scalar of {x.dtype}; widen the array first")
    are_numbers = task.operands and all(x.is_scalar for x in task.operands)
    if trace.is_optional and are_numbers and not is_effect:
        raise refusal(f"{name} needs the numbers themselves")
    result, frame = task.add(), users_frame()
    trace.fallbacks[frame.f_code.co_filename, frame.f_lineno] = problem
    return result


def draw(generator: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """`generator.method(...)`, at this point of each run."""
    if method == "shuffle" and not isinstance(args[0] if args else None, np.ndarray | Tensor):
        raise refusal("shuffle cannot reorder a list in a trace; shuffle an array")

    def ask(source: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(source, method)(*args, **kwargs)

    task = _Task(ask, method, (generator, *args), kwargs)
    written = [kwargs.get("out"), args[0] if method == "shuffle" else None]
    sizes = args if method in ("rand", "randn") else kwargs.get("size", args[-1] if args else None)
    return task.add(written, sizes)


def name_of(function: Any) -> str:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "a function")
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{name}"
    parts = str(getattr(function, "__module__", None) or "builtins").split(".")
    return ".".join([*(p for p in parts if not p.startswith("_") and p != "builtins"), name])


class _UnfitError(TraceError):
    """The function gives something other than arrays and numbers."""


class _Task:
    is_effect = False

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        flattener = _Arguments()
        structure = flattener.tree((tuple(args), dict(kwargs)))
        self._name, self._leaves = name, flattener.leaves
        self.operands = [
            leaf.handle if isinstance(leaf, TracedGenerator) else as_tensor(leaf)
            for leaf in self._leaves
        ]
        types = [
            type(x) if isinstance(x, TracedGenerator) else as_tensor(x).plain_type
            for x in self._leaves
        ]
        owners = [leaf.owner for leaf in self._leaves if isinstance(leaf, TracedGenerator)]
        self._call = _Call(function, name, structure, types, owners)

    def add(self, written: Iterable[Any] = (), sizes: Any = None) -> Any:
        """`written` are arguments known to be updated, and `sizes` may be the result's shape."""
        trace, call, frame = recorder(), self._call, users_frame()
        types = tuple((x.dtype, x.ndim) for x in self.operands)
        key = frame.f_code.co_filename, frame.f_lineno, self._name, types
        with trace.call(self._name, [x.value for x in self.operands if not x.is_number]):
            guess, shapes, draws = self._trial()
            known = {i for i, leaf in enumerate(self._leaves) if any(leaf is x for x in written)}
            outline = trace.fact(key) or guess._replace(updated=guess.updated | known)
            tensors = [
                as_target(leaf) if i in outline.updated else x
                for i, (leaf, x) in enumerate(zip(self._leaves, self.operands, strict=True))
            ]
            operands = Operands()
            made = [item for item in outline.items if item.is_operand is None]
            shape = _promised_shape(sizes, shapes) if outline == guess else None
            descriptors = [desc(shape or (None,) * item.rank, item.dtype) for item in made]
            fields = {
                "title": f"Python task {self._name}",
                "function": functools.partial(call.run, key, outline),
                "arguments": tuple(
                    operands.add(x, updated=i in outline.updated) for i, x in enumerate(tensors)
                ),
                "keywords": (),
                "updated": operands.updated,
                "is_needed": draws or bool(call.owners) or not made or not tensors,
            }
            values = iter(call_python(operands, fields, descriptors, descriptors))
            results = (self._result(item, values) for item in outline.items)
            return unflatten(outline.structure, results)

    def _result(self, item: _Item, values: Any) -> Any:
        if item.is_operand is not None:
            return current(self._leaves[item.is_operand])
        is_array = item.plain_type is np.ndarray
        storage = Storage(next(values), order=Order.UNKNOWN if item.rank > 1 else Order.C)
        if item.views_operand is not None:
            reason = (
                f"{users_line()}: {self._name} gives a view, which a Python task cannot, and "
                "one side is written afterwards; take a .copy()"
            )
            Overlap(
                TRUE, storage, as_target(self._leaves[item.views_operand]).storage, None, reason
            )
        return Tensor(storage, is_scalar=not is_array, is_number=item.plain_type in NUMBER_DTYPES)

    def _trial(self) -> tuple[_Outline, list[tuple[int, ...]], bool]:
        """What the function gives for examples, with the shapes, and whether it drew numbers."""
        if self.is_effect:
            return _Outline(Static(None), (), frozenset()), [], True
        call = self._call
        for attempt in range(2):
            given = [
                leaf.example() if isinstance(leaf, TracedGenerator) else _example(x, attempt)
                for leaf, x in zip(self._leaves, self.operands, strict=True)
            ]
            # A draw is tried on a generator of its own. Other functions may use the global ones.
            watched = [] if call.owners else generators.global_generators()
            with _quietly(), generators.watching(watched, rewinds=True) as moved:
                try:
                    outline, arrays = call.outline(given)
                except _UnfitError as error:
                    raise refusal(str(error)) from None
                except Exception:
                    continue  # The made-up data may be at fault. If not, the run raises it.
            return outline, [array.shape for array in arrays], bool(moved)
        return _Outline(None, (_Item(np.float64, np.dtype(float), 0),), frozenset()), [], False


class _Call:
    """The part of a task that outlives the trace."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        structure: Tree,
        types: list[type],
        owners: list[object],
    ) -> None:
        self._function, self._name, self._structure = function, name, structure
        self._types, self.owners = types, owners

    def run(self, key: tuple[Any, ...], expected: _Outline, *given: Any) -> list[np.ndarray]:
        items = list(map(_as_plain, self._types, given))
        found, arrays = self.outline(items)
        if found[:2] != expected[:2] or not found.updated <= expected.updated:
            error = SurpriseError(
                f"{key[0]}:{key[1]}: {self._name} gave {_text(found)}, where a trial gave "
                f"{_text(expected)}. The next call expects that; to declare it, use tl.host_task"
            )
            error.facts = {key: found._replace(updated=found.updated | expected.updated)}
            raise error
        for position in found.updated:
            given[position][...] = items[position]
        return arrays

    def outline(self, items: list[Any]) -> tuple[_Outline, list[np.ndarray]]:
        """Calls the function. Also gives the results that are not operands, as arrays."""
        before = {i: x.tobytes() for i, x in enumerate(items) if isinstance(x, np.ndarray)}
        args, kwargs = unflatten(self._structure, iter(items))
        flattener = Flattener()
        structure = flattener.tree(self._function(*args, **kwargs))
        updated = frozenset(i for i, data in before.items() if items[i].tobytes() != data)
        found, arrays = [], []
        for leaf in flattener.leaves:
            is_plain = type(leaf) in (np.ndarray, *NUMBER_DTYPES) or isinstance(leaf, np.generic)
            if not is_plain or (array := np.asarray(leaf)).dtype.kind not in "biufcmM":
                came = f"an array of {array.dtype}" if is_plain else f"a {type(leaf).__name__}"
                raise _UnfitError(
                    f"{self._name} gives {came}, which a graph cannot hold; "
                    "call it with constants, or inside a tl.host_task that returns arrays"
                )
            same = next((i for i in before if leaf is items[i]), None)
            viewed = next((i for i in before if np.may_share_memory(array, items[i])), None)
            found.append(_Item(type(leaf), array.dtype, array.ndim, same, viewed))
            arrays += [array] if same is None else []
        return _Outline(structure, tuple(found), updated), arrays


def _as_plain(kind: type, given: Any) -> Any:
    if kind is TracedGenerator:
        return generators.generator_at(given)
    return (
        np.array(given) if kind is np.ndarray else given.item() if kind in NUMBER_DTYPES else given
    )


def _text(outline: _Outline) -> str:
    types = [describe(item.dtype, [None] * item.rank) for item in outline.items]
    return (", ".join(types) or "nothing") + (" and wrote to an argument" * bool(outline.updated))


def _promised_shape(sizes: Any, shapes: list[tuple[int, ...]]) -> Shape | None:
    """`sizes`, if that is what the one result of the trial had."""
    items = sizes if isinstance(sizes, tuple | list) else [sizes]
    are_integers = all(
        isinstance(n, int | np.integer)
        or (isinstance(n, Tensor) and n.is_scalar and n.dtype.kind == "i")
        for n in items
    )
    if not are_integers or len(shapes) != 1:
        return None
    shape = as_shape(items)
    return shape if tuple(map(graph().shapes.example, shape)) == shapes[0] else None


def _example(x: Tensor, attempt: int) -> Any:
    """The real contents where the trace has them. A second attempt suits other functions."""
    value, example = x.value, graph().shapes.example
    shape = [max(example(size), 0) for size in value.shape]
    sources = (source.example for source in graph().inputs if source.value is value)
    data = next(sources, value.data)
    if data is None and not shape and (contents := number_contents(graph(), value)) is not None:
        data = example(contents.item())
    if data is None:
        data = np.random.default_rng(0).uniform(0.1, 0.9, shape)
        if attempt and shape:
            # Rising, summing to 1, and as a matrix positive definite
            data = np.sort(data) / np.maximum(data.sum(-1, keepdims=True), 0.1)
            if len(shape) > 1 and shape[-1] == shape[-2]:
                data = data + data.mT + 4 * np.eye(shape[-1])
        data = data if x.dtype.kind in "fc" else np.full(shape, 1 - attempt if shape else 1)
    array = np.array(data).astype(x.dtype)
    return array.item() if x.is_number else array[()] if x.is_scalar else array


@contextlib.contextmanager
def _quietly() -> Any:
    with recording(None), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield
