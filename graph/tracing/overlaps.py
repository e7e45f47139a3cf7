"""Carries a write to the other storages that may share its memory, as a run decides."""

from __future__ import annotations

from ..builders import build, control
from ..contents import number_contents
from ..ir import Value
from ..symbolic import is_data_dependent
from .memory_order import UnknownOrderError, is_view, settle_reshapes
from .recorder import graph, recorder, refusal
from .storage import MaybeView, Overlap, Storage, read_through, write_through

# Visiting this many overlaps takes about as long as adding a node.
_OVERLAPS_PER_NODE = 8


def known_truth(flag: Value, reason: str) -> bool | None:
    """Returns the value of a boolean in this call and guards on it, or None if data decide it."""
    contents = number_contents(graph(), flag)
    if contents is None or is_data_dependent(contents.item()):
        return None
    return bool(graph().shapes.guard(contents.item(), reason))


def spread(written: Storage) -> None:
    """Carries a write to every storage that may overlap `written`.

    It goes up to each whole that the storage may be part of, and from those down to all their
    parts. A whole is older than its parts, so serials give the order.
    """
    if not written.overlaps:
        return
    family = sorted(written.aliases(), key=lambda storage: storage.serial)
    recorder().spend(sum(len(storage.overlaps) for storage in family) // _OVERLAPS_PER_NODE)
    #: By storage, a boolean of the graph: whether the write reaches it.
    reached = {written: control.TRUE}
    for storage in reversed(family):
        for overlap in storage.overlaps if storage in reached else ():
            if storage is overlap.part and _may_hold(overlap):
                flag = build.apply(graph(), "logical_and", reached[storage], overlap.flag)
                if overlap.whole.frozen:
                    raise refusal(f"{overlap.whole.frozen}. It may be one since {overlap.reason}")
                _follow(overlap, storage, overlap.whole, flag)
                before = reached.get(overlap.whole, flag)
                reached[overlap.whole] = build.apply(graph(), "logical_or", before, flag)
    touched = set(reached)
    for storage in family:
        for overlap in storage.overlaps if storage in touched else ():
            if storage is overlap.whole and overlap.part is not written and _may_hold(overlap):
                _follow(overlap, storage, overlap.part, overlap.flag)
                touched.add(overlap.part)


def _may_hold(overlap: Overlap) -> bool:
    """Whether the two storages of an overlap can share memory in this variant."""
    is_visible = overlap.part.is_visible and overlap.whole.is_visible
    if not is_visible or known_truth(overlap.flag, overlap.reason.partition(";")[0]) is False:
        return False
    # A reshape that has come out of a branch or a loop may have been a copy.
    steps = (step for step in overlap.views or () if isinstance(step, MaybeView))
    try:
        return all(is_view(x.base, x.value.shape, x.needs_contiguous) for x in steps)
    except UnknownOrderError:
        overlap.views = None
        return True


def _follow(overlap: Overlap, source: Storage, target: Storage, flag: Value) -> None:
    """Updates `target` after a write to `source`, or else marks its contents unknown."""
    settle_reshapes(target)
    if overlap.views is None or source.lost:
        target.lose(source.lost or overlap.reason)
    elif not target.lost:
        target.replace(_synchronised(overlap, target, flag))


def _synchronised(overlap: Overlap, target: Storage, flag: Value) -> Value:
    """Returns the contents of `target` after a write to the other storage, if `flag` is true."""
    assert overlap.views is not None
    with graph().region() as shared:
        versions = read_through(overlap.views, overlap.whole.value)
        if target is overlap.part:
            new = build.reshape(graph(), versions[-1], target.value.shape)
        else:
            part = build.reshape(graph(), overlap.part.value, versions[-1].shape)
            new = write_through(overlap.views, versions, part)
        shared.outputs = [new]
    with graph().region() as apart:
        apart.outputs = [target.value]
    return control.branch(graph(), flag, shared, apart)[0]
