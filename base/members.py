"""Python's variables, items and attributes, read and written alike."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from .libraries import is_library, is_own


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


#: What a member holds that is not there.
MISSING: Any = _Missing()
#: How the text of a stand-in begins.
STAND_IN_MARK = "<traced "


@dataclass(frozen=True, eq=False)
class Member:
    """A place that holds a value: a cell, an item of a list or dict, or else an attribute.

    A global is an item of its module's dict.
    """

    holder: Any
    key: Any = None

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self.holder is other.holder and self.key == other.key

    def get(self) -> Any:
        holder, key = self.holder, self.key
        if isinstance(holder, dict):
            return holder.get(key, MISSING)
        try:
            if type(holder) is CellType:
                return holder.cell_contents
            if isinstance(holder, type):
                return vars(holder).get(key, MISSING)
            if isinstance(holder, list | tuple):
                return holder[key]
            return object.__getattribute__(holder, key)
        except (AttributeError, IndexError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if type(holder) is CellType:
            key = "cell_contents"
        if value is MISSING:
            if self.get() is not MISSING:
                holder.__delitem__(key) if isinstance(holder, dict | list) else delattr(holder, key)
        elif isinstance(holder, dict | list):
            holder[key] = value
        else:
            (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)


def has_attributes(item: object) -> bool:
    """Whether `item` is an instance whose whole state is in its attributes."""
    kind: Any = type(item)
    return _is_plain_class(kind)


@functools.lru_cache(1024)
def _is_plain_class(kind: type) -> bool:
    if issubclass(kind, enum.Enum | type | ModuleType | Holder):
        return issubclass(kind, Record)
    bases = (base for base in kind.__mro__ if base not in (object, SimpleNamespace))
    is_users = all(
        base.__module__ in ("abc", "typing")
        or (dataclasses.is_dataclass(base) and not is_own(base.__module__))
        or not is_library(base.__module__)
        for base in bases
    )
    return is_users and kind is not object and kind is not _Missing


def contents(holder: object) -> dict[Any, Any] | None:
    """Returns the members of `holder` by their keys, or None if it has none that can change."""
    if type(holder) is CellType:
        return {None: Member(holder).get()}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | set):
        return dict(enumerate(holder))
    if not has_attributes(holder):
        return None
    kind: Any = type(holder)
    slots = (name for name in _slots(kind) if hasattr(holder, name))
    return {**getattr(holder, "__dict__", {}), **{name: getattr(holder, name) for name in slots}}


def restore(holder: object, before: dict[Any, Any]) -> None:
    """Gives `holder` back the members that `contents` returned earlier."""
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(before if isinstance(holder, dict) else before.values())
    elif isinstance(holder, list):
        holder.clear()
        holder.extend(before.values())
    else:
        for key in (contents(holder) or {}) | before:
            Member(holder, key).set(before.get(key, MISSING))


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return [name for name, x in members if type(x) is MemberDescriptorType and name != "__dict__"]


class Holder:
    """A stand-in: an object of the tracer's own, through which a program reaches others.

    Python gives every object a truth and a text, which would be wrong for a stand-in.
    """

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self!r} is not known")

    def __repr__(self) -> str:
        return f"{STAND_IN_MARK}{type(self).__name__}>"

    def held(self) -> Iterable[Any]:
        """Returns the objects that a program can reach through this stand-in."""
        raise NotImplementedError

    def as_array(self) -> Any:
        """Returns the array stand-in that a NumPy function takes this for, or None."""
        return None


class Record(Holder):
    """A stand-in whose attributes are those of the object that it stands for."""

    def held(self) -> Iterable[Any]:
        return ()
