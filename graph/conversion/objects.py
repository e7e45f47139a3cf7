"""Stand-ins for instances of users' classes, and Python's rules for their attributes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from ...base.libraries import package_of
from ...base.members import MISSING, Holder, Member, Record, contents
from ...errors import TraceError
from ..numpy_api.dispatch import name_of
from ..numpy_api.operators import ASSIGNABLE, OTHERS
from ..tracing.mixed import Mixed
from ..tracing.recorder import graph_break
from ..tracing.tensor import Tensor
from . import known
from .containers import Outer
from .context import FIXED, context
from .guards import Source
from .variables import read, settled

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_PLAIN_CLASSES = object, SimpleNamespace


class ObjectStandIn(Holder):
    """The stand-in for an instance of `plain_type`, whose special methods it traces."""

    plain_type: type
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise graph_break(f"copying a {self.plain_type.__name__} has no native form")

    def __format__(self, specification: str) -> NoReturn:
        raise graph_break(f"formatting a {self.plain_type.__name__} as text has no native form")

    def __bool__(self) -> bool:
        if (flag := special(self, "__bool__")) is NotImplemented:
            flag = special(self, "__len__")
        return flag is NotImplemented or bool(flag)

    def __eq__(self, other: object) -> Any:
        equal = special(self, "__eq__", other)
        return is_one(self, other) if equal is NotImplemented and _is_plain(other) else equal

    def __ne__(self, other: object) -> Any:
        if (unequal := special(self, "__ne__", other)) is not NotImplemented:
            return unequal
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else _call(operator.not_, equal)


class OuterObject(Outer, ObjectStandIn):
    """The stand-in for an object from outside that is no container, array or constant."""

    __eq__, __ne__, __bool__ = ObjectStandIn.__eq__, ObjectStandIn.__ne__, ObjectStandIn.__bool__


class NewObject(Record, ObjectStandIn):
    """The stand-in for an object that the traced code has made.

    If it is a result, each call makes a real one.
    """


@functools.lru_cache(1024)
def _stand_in_class(kind: type) -> type[NewObject]:
    return type(kind.__name__, (NewObject,), {"plain_type": kind})


@dataclasses.dataclass(eq=False, repr=False)
class Super(Holder):
    """The stand-in for `super(after, instance)`."""

    after: type
    instance: Any

    def held(self) -> Iterable[object]:
        return [self.instance]


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return context().adapt(function)(*args, **kwargs)


def unknown(real: object, what: str = "") -> TraceError:
    """Returns the graph break for a function or object outside the closed set.

    `what` describes the use, unless that is a call.
    """
    is_function = callable(real) and not what
    owner = getattr(real, "__self__", real) if inspect.isbuiltin(real) else real
    module = getattr(real, "__module__", None) if is_function else type(real).__module__
    is_array = hasattr(type(owner), "__array__")
    if known.draws(real):
        return graph_break("this use of a random generator runs only in Python", is_allowed=True)
    subject = name_of(real) if is_function else f"{what or 'a use'} of a {type(real).__name__}"
    is_numerical = is_array or package_of(module) == "scipy"
    return graph_break(f"{subject} has no native form", is_quiet=not is_numerical)


def _unknown(item: Any, what: str) -> TraceError:
    if isinstance(item, Outer):
        return unknown(item.real, what)
    return graph_break(f"{what} of a {item.plain_type.__name__} has no native form")


def class_attribute(kind: type, name: str, after: type | None = None) -> Any:
    """Looks `name` up in a class and its bases, applying no descriptor, or returns `MISSING`.

    With `after`, the search starts behind that base, as `super` does.
    """
    bases = kind.__mro__
    for base in bases[bases.index(after) + 1 :] if after else bases:
        if base.__flags__ & _IMMUTABLE_TYPE:
            found = vars(base).get(name, MISSING)
        else:
            cell = context().cell(Member(base, name), FIXED, f"{base.__name__}.{name}")
            found = settled(Member(cell).get())
        if found is not MISSING:
            return found
    return MISSING


def _is_default(kind: type, name: str, after: type | None = None) -> bool:
    """Whether a class inherits a special method from `object`, or lacks it as `object` does."""
    found = class_attribute(kind, name, after)
    return any(found is vars(base).get(name, MISSING) for base in _PLAIN_CLASSES) and (
        found is not MISSING or not hasattr(object, name)
    )


def _is_plain(other: object) -> bool:
    """Whether Python would end by comparing an object with `other` by identity."""
    if isinstance(other, ObjectStandIn):
        return _is_default(other.plain_type, "__eq__")
    return other is None or isinstance(other, str | int | float)


def is_one(a: object, b: object) -> bool:
    """Traces `a is b` for objects. One object has one stand-in, and a guard keeps two apart."""
    if (
        a is not b
        and isinstance(a, Outer)
        and isinstance(b, Outer)
        and a.plain_type is b.plain_type
    ):
        context().guards.check(f"{a.source.code} is not {b.source.code}")
    return a is b


def special(item: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of an object's special method, or returns `NotImplemented` if it has none."""
    kind = item.plain_type
    if kind is SimpleNamespace and name in ("__eq__", "__ne__"):
        raise _unknown(item, "a comparison")
    if _is_default(kind, name):
        return NotImplemented
    method = class_attribute(kind, name)
    is_followed = known.is_convertible(method) or context().subject.engine.plain_function(method)
    if not is_followed or _has_array_rules(kind):
        raise _unknown(item, "" if name == "__call__" else f"the method {name}")
    return _call(method, item, *args, **kwargs)


def _has_array_rules(kind: type) -> bool:
    """Whether a class takes part in NumPy's protocols, as those of pandas do.

    Their code is far too deep for a trace to follow.
    """
    return hasattr(kind, "__array__") or getattr(kind, "__array_ufunc__", None) is not None


def _operator(name: str) -> Callable[..., Any]:
    def method(self: ObjectStandIn, *others: object) -> Any:
        for other in others:
            is_numpys = isinstance(other, np.ndarray | np.generic | Mixed) or (
                isinstance(other, Tensor) and not other.is_number
            )
            # NumPy would make an array of objects, and a subclass would be asked first.
            if (
                name in _ASKED_SECOND
                and is_numpys
                and not hasattr(self.plain_type, "__array_ufunc__")
            ):
                raise _unknown(self, "an operator")
            if isinstance(other, ObjectStandIn) and self.plain_type in other.plain_type.__mro__[1:]:
                raise _unknown(self, "an operator")
        return special(self, name, *others)

    return method


def _protocol(name: str) -> Callable[..., Any]:
    def method(self: ObjectStandIn, /, *args: Any, **kwargs: Any) -> Any:
        if (result := special(self, name, *args, **kwargs)) is NotImplemented:
            raise _unknown(self, f"the method {name}")
        return result

    return method


_ASKED_SECOND = {f"__r{name}__" for name in ASSIGNABLE} | {"__lt__", "__le__", "__gt__", "__ge__"}
for _name in (
    *(f"{p}{name}" for name in ASSIGNABLE for p in ("", "r", "i")),
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(ObjectStandIn, f"__{_name}__", _operator(f"__{_name}__"))
for _name in (
    *(OTHERS.keys() - {"eq", "ne", "lt", "le", "gt", "ge"}),
    *("call", "contains", "delitem", "getitem", "iter", "len", "setitem"),
):
    setattr(ObjectStandIn, f"__{_name}__", _protocol(f"__{_name}__"))


def bound(found: Any, item: Any, kind: type) -> Any:
    """Applies the descriptor protocol to a class's attribute, for the instance `item` or None."""
    engine = context().subject.engine
    if type(found) is FunctionType or engine.plain_function(found):
        return found if item is None else MethodType(found, item)
    if type(found) in (staticmethod, classmethod) and callable(found.__func__):
        function = found.__func__
        if type(function) is FunctionType or known.is_immutable(function):
            context().outer[id(function)] = function
            return function if type(found) is staticmethod else MethodType(function, kind)
    if type(found) is property and item is not None:
        return _call(found.fget, item)
    if hasattr(found.plain_type if isinstance(found, ObjectStandIn) else type(found), "__get__"):
        raise graph_break(f"an attribute of {kind.__name__} is a descriptor with no native form")
    return read(found)


def _is_slot(found: object) -> bool:
    return type(found) is MemberDescriptorType and "__slots__" in vars(found.__objclass__)


def _is_data_descriptor(found: object) -> bool:
    return hasattr(found.plain_type if isinstance(found, ObjectStandIn) else type(found), "__set__")


def _place(item: OuterObject, name: str, found: object) -> tuple[Member, Source, str] | None:
    """Returns the member, holder and label of an outer object's attribute.

    Returns None if the object has neither a slot nor a `__dict__` for it.
    """
    label = f"{item.source.label}.{name}"
    if _is_slot(found):
        return Member(item.real, name), item.source, label
    if not item.plain_type.__dictoffset__:
        return None
    return Member(vars(item.real), name), item.source.part(".__dict__", ""), label


def _stored(item: Any, name: str, found: Any) -> Any:
    if isinstance(item, NewObject):
        return vars(item).get(name, MISSING)
    place = _place(item, name, found)
    return settled(Member(context().cell(*place)).get()) if place else MISSING


def blank_like(item: Any) -> tuple[NewObject, dict[str, Any]]:
    """Returns an empty object of the same class, and the attributes that would make it a copy."""
    kind = item.plain_type
    if isinstance(item, NewObject):
        return _stand_in_class(kind)(), vars(item)
    names, guards = tuple(contents(item.real) or ()), context().guards
    guards.check(
        f"tuple({guards.constant(contents)}({item.source.code})) == {guards.constant(names)}"
    )
    written = (x.key for x in context().written if x.holder is getattr(item.real, "__dict__", None))
    found = {name: _stored(item, name, class_attribute(kind, name)) for name in (*names, *written)}
    return _stand_in_class(kind)(), {name: x for name, x in found.items() if x is not MISSING}


def get_attribute(item: Any, name: str) -> Any:
    """Traces `item.name` for an instance or `super()`, by Python's order of lookup."""
    if isinstance(item, Super):
        return _inherited(item, name)
    kind = item.plain_type
    is_library = package_of(kind.__module__) in known.NUMERICAL or _has_array_rules(kind)
    if is_library or isinstance(getattr(item, "real", None), type):
        raise _unknown(item, f".{name}")
    if name == "__class__":
        return kind
    if not _is_default(kind, "__getattribute__") or (name == "__dict__"):
        raise _unknown(item, f".{name}")
    found = class_attribute(kind, name)
    is_stored = _is_slot(found) or not _is_data_descriptor(found)
    if is_stored and (value := _stored(item, name, found)) is not MISSING:
        return value
    if found is not MISSING and not _is_slot(found):
        if not (known.is_convertible(found) or not inspect.isroutine(found)) and (
            type(found) not in (staticmethod, classmethod)
            and not context().subject.engine.plain_function(found)
        ):
            raise _unknown(item, f".{name}")
        return bound(found, item, kind)
    if (value := special(item, "__getattr__", name)) is NotImplemented:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    return value


def _inherited(proxy: Super, name: str) -> Any:
    is_class = isinstance(proxy.instance, type)
    kind = proxy.instance if is_class else proxy.instance.plain_type
    if name == "__init__" and _is_default(kind, name, proxy.after):
        return MethodType(_initialise, proxy)
    if name == "__setattr__" and _is_default(kind, name, proxy.after):
        return MethodType(store_attribute, proxy.instance)
    if (found := class_attribute(kind, name, proxy.after)) is MISSING:
        raise AttributeError(f"'super' object has no attribute {name!r}")
    return bound(found, None if is_class else proxy.instance, kind)


def _initialise(proxy: Super) -> None:
    """Does nothing, as `object.__init__` does."""


def set_attribute(item: object, name: str, value: object) -> None:
    """Traces `item.name = value` for an instance, or its deletion if `value` is `MISSING`."""
    is_deleted = value is MISSING
    hook, arguments = ("__delattr__", [name]) if is_deleted else ("__setattr__", [name, value])
    if special(item, hook, *arguments) is NotImplemented:
        store_attribute(item, name, value)


def store_attribute(item: Any, name: str, value: Any) -> None:
    """Traces `object.__setattr__`, which bypasses the class's own `__setattr__`."""
    kind = item.plain_type
    found = class_attribute(kind, name)
    if type(found) is property and value is not MISSING:
        _call(found.fset, item, value)
        return
    has_room = _is_slot(found) or (kind.__dictoffset__ and not _is_data_descriptor(found))
    if not has_room or (value is MISSING and _stored(item, name, found) is MISSING):
        raise _unknown(item, f"setting .{name}")
    if isinstance(item, NewObject):
        Member(vars(item), name).set(value)
    elif place := _place(item, name, found):
        context().write(*place, value)


def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traces a call of a class, or returns `NotImplemented` if it does more than set attributes."""
    if known.is_plain_tuple(kind):
        return kind(*args, **kwargs)
    is_plain = type(kind) in known.METACLASSES and not inspect.isabstract(kind)
    if not (is_plain and _is_default(kind, "__new__") and _is_default(kind, "__del__")):
        return NotImplemented
    made, method = _stand_in_class(kind)(), class_attribute(kind, "__init__")
    if kind is SimpleNamespace and not args:
        vars(made).update(kwargs)
    elif type(method) is FunctionType and _is_generated(kind, method):
        _initialise_dataclass(made, method, args, kwargs)
    elif known.is_convertible(method):
        if _call(method, made, *args, **kwargs) is not None:
            raise TypeError("__init__() should return None")
    elif args or kwargs or kind is object or not _is_default(kind, "__init__"):
        return NotImplemented
    return made


def _is_generated(kind: type, method: FunctionType) -> bool:
    """Whether an `__init__` is that of a dataclass, and has just its fields as parameters."""
    code = method.__code__
    if not dataclasses.is_dataclass(kind) or "__create_fn__" not in code.co_qualname:
        return False
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return set(names) == {field.name for field in dataclasses.fields(kind)}


def _initialise_dataclass(
    made: Any, method: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    kind = made.plain_type
    given = inspect.signature(method).bind(made, *args, **kwargs).arguments
    assign = store_attribute if kind.__dataclass_params__.frozen else set_attribute
    for field in dataclasses.fields(kind):
        if field.name in given:
            value = given[field.name]
        elif field.default is dataclasses.MISSING:
            value = _call(field.default_factory)
        elif not known.is_immutable(value := field.default):
            raise graph_break(f"the default of {kind.__name__}.{field.name} is an object")
        assign(made, field.name, value)
    special(made, "__post_init__")
