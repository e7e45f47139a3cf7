"""What `thunkline bench` measures, and its comparison with ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...descriptors import describe
from ...errors import UnsupportedError

# Of an output's largest number. Rewrites reassociate sums, so the last digits differ.
_TOLERANCE = 1e-4
# Of an output's norm.
_QUANTIZED_TOLERANCE = 0.1
QUANTIZED_NOTE = (
    "This model is quantised. A number near the middle of two levels may round either way, and\n"
    f"later layers spread that: expect outputs to differ by up to {_QUANTIZED_TOLERANCE:.0%} of "
    "their norm."
)
# The two take turns, so that a change in the machine's load meets both.
_ROUNDS = 5
# ONNX Runtime's threads spin for about 50 ms after a call.
_QUIET_SECONDS = 0.1

_Timed = Callable[[], object]


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def times_of(call: _Timed, seconds: float) -> list[float]:
    """The time of each call that starts within `seconds`. There is at least one."""
    deadline, times = time.perf_counter() + seconds, []
    while True:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if start + times[-1] >= deadline:
            return times


def times_in_turns(calls: Sequence[_Timed], seconds: float) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(min(_QUIET_SECONDS, seconds))
            call()
            own += times_of(call, seconds / _ROUNDS)
    return times


def summary(times: Sequence[float]) -> str:
    return (
        f"median      {duration(statistics.median(times))} over {len(times):,} calls\n"
        f"fastest     {duration(min(times))}\n"
        f"99% within  {duration(float(np.quantile(times, 0.99)))}"
    )


class Peer:
    """The model in ONNX Runtime, with as many threads and on the same device."""

    def __init__(self, path: str, threads: int, device: str | None) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError("--compare needs the onnxruntime package") from None
        kind, _, ordinal = (device or "cpu").partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        if provider not in onnxruntime.get_available_providers():
            raise UnsupportedError(f"--compare: {self.name} lacks {provider}")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 4
        providers = [(provider, {"device_id": ordinal} if ordinal else {})]
        self._session = self._attempt(onnxruntime.InferenceSession, path, settings, providers)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._attempt(self._session.run, None, feeds)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Its errors have no base class of their own.
            raise UnsupportedError(f"{self.name} failed: {' '.join(str(error).split())}") from error


def compare(ours: np.ndarray, theirs: np.ndarray, is_quantized: bool) -> tuple[bool, str]:
    """Whether two outputs agree, and by how much they differ."""
    if ours.dtype.kind == theirs.dtype.kind == "U":  # Their widths are no part of the type.
        ours, theirs = ours.astype(object), theirs.astype(object)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False, " against ".join(describe(x.dtype, x.shape) for x in (ours, theirs))
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    if is_quantized and (ours.dtype.kind == "f" or ours.dtype in (np.int8, np.uint8)):
        distance = np.linalg.norm(ours[unequal].astype(float) - theirs[unequal])
        share = distance and distance / (
            np.linalg.norm(theirs[np.isfinite(theirs)].astype(float)) or 1
        )
        return bool(share <= _QUANTIZED_TOLERANCE), f"the difference is {share:.2%} of its norm"
    if ours.dtype.kind != "f":
        return not unequal.any(), f"{unequal.sum():,} of {ours.size:,} elements differ"
    error = np.abs(ours[unequal].astype(float) - theirs[unequal]).max(initial=0)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    limit = max(_TOLERANCE, 10 * float(np.finfo(ours.dtype).eps)) * float(scale)
    return bool(error <= limit), f"largest difference {error:.2g}, in numbers up to {scale:.2g}"
