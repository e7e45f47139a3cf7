"""How the results of a native call reach the caller, or `out=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import tree
from ...errors import InputError
from ...tree import Changed
from ..devices.registry import device_argument
from ..plan.loading import LoadedPlan
from ..runtime import validation
from ..runtime.async_calls import new_outputs
from ..runtime.frames import Frame
from .frontends import Arguments, as_array


def as_target(item: Any) -> Any:
    """An array of `out=` that another library has on the host, as NumPy's view of it."""
    is_foreign = hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray)
    return as_array(item) if is_foreign and not device_argument(item) else item


def gives_changes(plan: LoadedPlan) -> bool:
    return isinstance(plan.result, tree.Branch) and plan.result.kind is Changed


def deliver(given: Arguments, run: Callable[..., Any], mirror: Any, out: Any) -> Any:
    """A plan that also changes objects has more outputs than `out`, so the result is copied."""
    assert given.finish is not None
    results: list[Any] = []
    structure = tree.flatten(given.finish(run(given, None)), results)
    targets = tree.leaves_like(structure, mirror) or []
    types = ([(x.dtype, x.shape) for x in arrays] for arrays in (results, targets))
    if next(types) != next(types):
        raise InputError("out=: expected arrays with the structure and the types of the result")
    for target, result in zip(targets, results, strict=True):
        target[...] = result
    return out


def finish(frame: Frame, inputs: Sequence[Any], result: Any, out: Any) -> Any:
    made: list[Any] = []

    def allocate() -> list[int]:
        made.extend(new_outputs(frame.instance, inputs, 0))
        return [array.ctypes.data for array in made]

    frame.finish(allocate)
    plan = frame.instance.loaded
    if out is not None:
        return validation.filled_parts(frame.instance, out) if plan.is_data_dependent else out
    if made or isinstance(result, tuple):
        return tree.unflatten(plan.result, iter(made or result))
    return result
