"""`thunkline bench --compare`: a model's outputs beside those of ONNX Runtime."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...base.messages import describe
from ...errors import UnsupportedError
from ..models.sources import messages_of
from .outputs import as_arrays

# A share of an output's largest number. Rewrites reassociate sums, so the last digits differ.
_TOLERANCE = 1e-4
# A share of an output's norm.
_QUANTIZED_TOLERANCE = 0.1
_QUANTIZED_NOTE = (
    "This model is quantised. A number near the middle of two levels may round either way, and\n"
    f"later layers spread that: outputs may differ by {_QUANTIZED_TOLERANCE:.0%} of their norm. "
    "A model that quantising\nhas harmed spreads it further, and so do inputs unlike its own."
)
_ROUNDING = re.compile(r"QuantizeLinear|DynamicQuantize|^Q[A-Z]|MatMulNBits")


def rounds_activations(path: str) -> bool:
    """Whether a model has operators that quantise their activations."""
    return any(_ROUNDING.search(node.op_type) for node in messages_of(path, "NodeProto"))


class Peer:
    """A model in ONNX Runtime, with as many threads as Thunkline has and on the same device."""

    def __init__(self, path: str, threads: int, device: str | None, optimize: bool = True) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError("--compare needs the onnxruntime package; install it") from None
        kind, _, ordinal = (device or "cpu").partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        if provider not in onnxruntime.get_available_providers():
            raise UnsupportedError(f"--compare: {self.name} lacks {provider}")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 4
        if not optimize:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers = [(provider, {"device_id": ordinal} if ordinal else {})]
        self._session = self._attempt(onnxruntime.InferenceSession, path, settings, providers)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._attempt(self._session.run, None, feeds)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Its errors have no base class of their own.
            raise UnsupportedError(f"{self.name} failed: {' '.join(str(error).split())}") from error


def check(
    ours: Mapping[str, Any],
    run_peer: Callable[[], list[Any]],
    run_unoptimized: Callable[[], list[Any]],
    is_quantized: bool,
) -> list[str]:
    """Prints a verdict on each output, and gives the names of those that differ.

    The peer's optimiser may change a result by more than rounding. What differs is therefore also
    held against the peer without it, which computes each node as it is specified.
    """

    def named(results: list[Any]) -> dict[str, np.ndarray]:
        return as_arrays(dict(zip(ours, results, strict=True)))

    if is_quantized:
        print(_QUANTIZED_NOTE)
    actual, expected = as_arrays(ours), named(run_peer())
    verdicts = _verdicts(actual, expected, is_quantized)
    if not all(agrees for agrees, _ in verdicts.values()):
        with contextlib.suppress(UnsupportedError):  # Some models run only once they are optimised.
            specified = named(run_unoptimized())
            again, own = (_verdicts(x, specified, is_quantized) for x in (actual, expected))
            for name in verdicts.keys() & specified.keys():
                (agrees, detail), (agrees_now, detail_now) = verdicts[name], again[name]
                if not agrees and agrees_now:
                    verdicts[name] = True, f"if ONNX Runtime does not optimise: {detail_now}"
                elif not agrees and name in expected and not own[name][0]:
                    remark = "ONNX Runtime also differs from itself without its optimiser"
                    verdicts[name] = False, f"{detail}\n  {remark}: {own[name][1]}"
    for name, (agrees, detail) in verdicts.items():
        print(f"{name}: {'agrees' if agrees else 'DIFFERS'}, {detail}")
    return [name for name, (agrees, _) in verdicts.items() if not agrees]


def _verdicts(
    ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], is_quantized: bool
) -> dict[str, tuple[bool, str]]:
    return {
        name: _compare(ours[name], theirs[name], is_quantized)
        if name in ours and name in theirs
        else (False, "only one of the two gives it")
        for name in ours | theirs
    }


def _compare(ours: np.ndarray, theirs: np.ndarray, is_quantized: bool) -> tuple[bool, str]:
    """Returns whether two outputs agree, and a text on how much they differ."""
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
