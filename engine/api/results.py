"""How the results of a native call reach the caller, or `out=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base import tree
from ..devices.registry import device_argument
from ..runtime import validation
from ..runtime.async_calls import as_results, new_outputs
from ..runtime.frames import Frame
from .frontends import as_array


def as_target(item: Any) -> Any:
    """Returns an item of `out=`, as NumPy's view if it is another library's host array."""
    is_foreign = hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray)
    return as_array(item) if is_foreign and not device_argument(item) else item


def finish(frame: Frame, inputs: Sequence[Any], result: Any, out: Any) -> Any:
    """Runs the rest of a call that compiled code has paused, and returns its result."""
    made: list[Any] = []

    def allocate() -> list[int]:
        made.extend(new_outputs(frame.instance, inputs, 0))
        return [array.ctypes.data for array in made]

    frame.finish(allocate)
    plan = frame.instance.loaded
    if out is not None:
        return validation.filled_parts(frame.instance, out) if plan.is_data_dependent else out
    if made or isinstance(result, tuple):
        return tree.unflatten(plan.result, iter(as_results(plan.plan, made) if made else result))
    return result
