"""Makes the stand-in for a value from outside, by its exact type, and the guards that it needs."""

from __future__ import annotations

import functools
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...base.arrays import is_constant
from ...base.members import MISSING
from ...base.tree import Static
from ...descriptors import Descriptor
from ...errors import InputError
from ..libraries.matrices import Matrix
from ..libraries.sparse import INDICES, Sparse, is_sparse
from ..libraries.streams import is_generator
from ..symbolic import INT_MAX, INT_MIN
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from . import known
from .containers import OuterDict, OuterList
from .context import Hook, code_of, context
from .guards import Origin, Source
from .inputs import new_input
from .objects import OuterObject
from .ranges import Range

_EXPORTS = "__dlpack__", "__cuda_array_interface__", "__cuda_ndarray__"
_MOST_ITEMS = 256
#: The scalars that the entry point reads by itself.
_BY_VALUE = "?bhilqBHILQefdFD"


def stand_in_for(value: Any, source: Source) -> Any:
    """Returns the stand-in for a value from outside the trace, and adds its guards."""
    trace, kind = context(), type(value)
    if kind is Static:
        trace.guards.check_type(source := _bound(source), Static)
        return stand_in_for(value.value, source.part(".value", "")._replace(origin=Origin.STATIC))
    if _stays_as_it_is(value, source):
        trace.guards.pin(source, value)
        trace.outer[id(value)] = value
        return value
    source = _bound(source)
    if kind in NUMBER_DTYPES or known.is_numpy_scalar(value):
        made = _scalar(value, source)
    elif (earlier := _earlier(value, source)) is not None:
        return earlier
    else:
        made = _array(value, source)
        made = trace.stand_ins[id(value)] = _structure(value, source) if made is None else made
    trace.outer[id(value)] = value
    trace.sources[id(made)] = made, source
    return made


def _bound(source: Source) -> Source:
    """Returns `source` as a variable of the guards' function."""
    guards = context().guards
    if member := source.member:
        code = code_of(member, guards.constant(member.holder), guards.constant)
        source = source._replace(code=code, member=None)
    return guards.bound(source)


def _stays_as_it_is(value: Any, source: Source) -> bool:
    """Whether the value is a constant of the trace, which a guard compares."""
    kind, subject = type(value), context().subject
    if kind is int and not INT_MIN <= value < 2**64:
        return True
    if kind in NUMBER_DTYPES or (known.is_numpy_scalar(value) and value.dtype.kind not in "SU"):
        return not context().is_changing(source, value)
    if kind is range or (issubclass(kind, tuple) and known.is_immutable(value)):
        return not context().is_changing(source, value)
    if kind is Descriptor:  # Among a call's arguments, it stands for an array.
        return not (subject.is_whole and source.origin is Origin.ARGUMENT)
    if kind is np.ndarray:
        return is_constant(value) and not source.is_direct
    if kind is FunctionType:
        # A closure is a new object each time that its `def` runs, so its code is what counts.
        return bool(source.member) or not known.is_convertible(value)
    return value is MISSING or known.is_immutable(value)


def _earlier(value: object, source: Source) -> Any:
    """Returns the stand-in of an object that the trace has reached by another path, or None."""
    trace = context()
    if (made := trace.stand_ins.get(id(value))) is None:
        return None
    _, first = trace.sources[id(made)]
    # The native call checks its arguments for overlap, and needs no variant where they are one.
    if first.is_direct and source.is_direct and isinstance(made, Tensor):
        return None
    trace.guards.check(f"{source.code} is {first.code}")
    return made


def _scalar(value: Any, source: Source) -> Any:
    """Returns the stand-in for a number that is an input of the graph."""
    trace, kind = context(), type(value)
    is_word = value <= INT_MAX if kind is int else np.asarray(value).dtype.char in _BY_VALUE
    trace.guards.check_type(source, kind, is_native=is_word)
    leaf = value if is_word else np.asarray(value)
    if not is_word:
        _check_dtype(f"{trace.guards.constant(np.asarray)}({source.code})", leaf.dtype, kind is int)
    storage = new_input(source, leaf, None if is_word else np.asarray)
    return Tensor(storage, is_scalar=True, is_number=kind in NUMBER_DTYPES, scope=storage.scope)


def _check_dtype(code: str, dtype: np.dtype, always: bool = False) -> None:
    """Guards a dtype that compiled code cannot tell by kind and width, such as a datetime's."""
    if always or dtype.kind in "mMV":
        context().guards.check(f"{code}.dtype == {context().guards.constant(dtype)}")


def _array(value: Any, source: Source) -> Any:
    """Returns the stand-in for an array of any library, or None if `value` is not taken as one."""
    trace, kind = context(), type(value)
    guards, subject = trace.guards, trace.subject
    is_numpys = kind in (np.ndarray, np.memmap, np.matrix, Descriptor)
    members = (*kind.__mro__, value)
    names = (*_EXPORTS, "__array__") if subject.is_op else _EXPORTS
    is_foreign = not issubclass(kind, np.ndarray) or subject.is_op
    is_foreign &= any(name in _own_names(x) for x in members for name in names)
    if not (is_numpys or is_foreign):
        return None
    try:
        convert = np.asarray if kind is np.matrix else subject.engine.as_leaf
        leaf = convert(value)
    except InputError as error:
        if subject.is_op:
            raise InputError(f'input "{source.label}": {error}') from error.__cause__
        return None
    # Python's statements would get NumPy's arrays from a region, in place of the library's own.
    if not is_numpys and not subject.is_whole and isinstance(leaf, np.ndarray):
        return None
    if not is_numpys:
        trace.foreign_types.add(kind)
    guards.check_type(source, kind, is_native=kind is not np.matrix)
    is_converted = leaf is not value
    code = f"{guards.inputs.constant(convert)}({source.code})" if is_converted else source.code
    _check_dtype(code, leaf.dtype)
    guards.note_array(code, leaf.dtype, leaf.ndim)
    storage = new_input(source, leaf, convert if is_converted else None)
    tensor = Tensor(storage, scope=storage.scope)
    if is_numpys and leaf.dtype == value.dtype:
        trace.viewable[storage] = f"{source.code}.A" if kind is np.matrix else source.code
    return Matrix(tensor) if kind is np.matrix else tensor


def _own_names(item: object) -> Any:
    """Returns the keys of an object's or a class's `__dict__`, without running its code."""
    try:
        return vars(item) if isinstance(item, type) else object.__getattribute__(item, "__dict__")
    except AttributeError:
        return ()


def _is_draw(method: Any) -> bool:
    """Whether a bound method is a random generator's own."""
    owner = method.__self__
    return is_generator(owner) and getattr(owner, method.__name__, None) == method


def _structure(value: Any, source: Source) -> Any:
    """Returns the stand-in for a container, a callable or an object, and guards its type."""
    trace, kind = context(), type(value)
    guards = trace.guards
    guards.check_type(source, kind)

    def part(name: str) -> Any:
        return stand_in_for(getattr(value, name), source.part(f".{name}", f".{name}"))

    def items(given: tuple[Any, ...], whole: Source) -> list[Any]:
        guards.check(f"len({whole.code}) == {len(given)}")
        return [stand_in_for(x, whole.part(f"[{i}]", f"[{i}]")) for i, x in enumerate(given)]

    if kind in (list, dict):
        return (OuterList if kind is list else OuterDict)(value, source)
    if known.is_plain_tuple(kind) and (len(value) <= _MOST_ITEMS or trace.subject.is_strict):
        return tuple.__new__(kind, items(value, source))
    if kind is range:
        guards.pin(source.part(".step", ""), value.step)
        ends = part("start"), part("stop")
        with trace.at_root():
            return Range.make(*ends, value.step)
    if kind is slice:
        return slice(part("start"), part("stop"), part("step"))
    if kind in (MethodType, BuiltinMethodType) and _is_draw(value):
        guards.pin(source.part(".__name__", ""), value.__name__)
        return Hook(functools.partial(trace.hooks.draw, part("__self__"), value.__name__))
    if is_sparse(value):
        shape = items(value.shape, Source(f"{source.code}.shape", source.label, Origin.ARGUMENT))
        data, major, minor = map(part, ("data", *INDICES[value.format]))
        return Sparse(kind, data, major, minor, (shape[0], shape[1]))
    if kind is MethodType and type(value.__func__) is FunctionType:
        return MethodType(part("__func__"), part("__self__"))
    if kind is functools.partial:
        given = items(value.args, source.part(".args", ".args"))
        return functools.partial(part("func"), *given, **part("keywords").opened())
    if kind is FunctionType:
        for name in "__code__", "__globals__":
            guards.pin(source.part(f".{name}", ""), getattr(value, name))
        return value
    return OuterObject(value, source)
