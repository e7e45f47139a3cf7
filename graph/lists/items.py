"""The form of a list's items: their structure, and a field for each leaf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base.members import Holder
from ...base.tree import Flattener, Tree, TreeBranch, unflatten
from ..tracing.mixed import Mixed
from ..tracing.operands import as_target, current
from ..tracing.promotion import HugeInteger
from ..tracing.recorder import refusal
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from .columns import ItemField

UNLIKE = "a list that is filled or indexed at run time must hold like numbers or arrays"


class ItemForm(NamedTuple):
    """The structure that all items of a traced list share, and a field for each of its leaves."""

    tree: Tree
    fields: tuple[ItemField, ...]

    def joined(self, other: ItemForm | None) -> ItemForm:
        """Returns a form that can hold the items of both, or refuses if they are unlike."""
        if other is None:
            return self
        fields = list(map(ItemField.joined, self.fields, other.fields))
        if self.tree != other.tree or None in fields:
            raise refusal(UNLIKE)
        return ItemForm(self.tree, tuple(filter(None, fields)))

    @property
    def has_arrays(self) -> bool:
        return any(field.is_array for field in self.fields)

    @property
    def is_ragged(self) -> bool:
        return any(field.shape is None for field in self.fields)

    @property
    def has_containers(self) -> bool:
        """Whether an item holds a list or a dict, which a program could change."""
        return any(not issubclass(branch.kind, tuple) for branch in _branches(self.tree))


def _branches(tree: Tree) -> Iterator[TreeBranch]:
    if isinstance(tree, TreeBranch):
        yield tree
        for child in tree.children:
            yield from _branches(child)


class Item(Flattener):
    """One item of a list, flattened into its `leaves`, with its `form`."""

    def __init__(self, item: Any) -> None:
        super().__init__()
        self.containers: list[Any] = []
        self.form = ItemForm(self.tree(item), tuple(map(ItemField.of, self.leaves)))
        if not self.leaves:
            raise refusal(UNLIKE)

    def members(self, item: object) -> dict[Any, Any] | None:
        if type(item) not in (list, dict) or current(item) is not item:
            return None
        self.containers.append(item)
        return super().members(item)

    def leaf(self, item: object) -> Tree:
        item = current(item)
        is_real = type(item) in NUMBER_DTYPES or isinstance(item, np.ndarray | np.number | np.bool)
        if is_real and np.asarray(item).dtype.kind in "biufc":
            item = as_target(item)
        if type(item) not in (Tensor, Mixed) or isinstance(item, HugeInteger):
            raise refusal(UNLIKE)
        return super().leaf(item)


def form_of(items: Iterable[Any]) -> ItemForm | None:
    """Returns a form that can hold all the items, or None if there are none."""
    form = None
    for item in items:
        form = Item(item).form.joined(form)
    return form


def of_one_type(items: Sequence[Any]) -> np.ndarray | None:
    """Returns constant scalars of one type as an array, which traces faster, or else None."""
    kinds = set(map(type, items))
    if len(kinds) != 1 or isinstance(items[0], Holder | np.ndarray):
        return None
    [kind] = kinds
    if kind not in NUMBER_DTYPES and not issubclass(kind, np.number | np.bool):
        return None
    array = np.array(items)
    return array if array.dtype == np.dtype(kind) else None


def assembled(tree: Tree, firsts: Sequence[Any], *columns: list[Any]) -> list[Any]:
    """Returns the real list for a run's columns. It starts with the very objects `firsts`."""
    if tree is None:
        [items] = columns
    elif isinstance(tree, TreeBranch) and tree.kind in (tuple, list) and not any(tree.children):
        items = list(map(tree.kind, zip(*columns, strict=True)))
    else:
        items = [unflatten(tree, iter(row)) for row in zip(*columns, strict=True)]
    items[: len(firsts)] = firsts
    return items
