"""`python -m thunkline.example`: a pipeline with a user kernel, checked and timed."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from . import jit, kernel, like, ops


def smooth(x: Any, alpha: float, out: Any) -> None:
    """An exponential moving average of each row: a recurrence, so NumPy has no one call for it."""
    for row in range(x.shape[0]):
        state = 0.0
        for i in range(x.shape[1]):
            state += alpha * (x[row, i] - state)
            out[row, i] = state


def project(x: Any, weights: Any, out: Any) -> None:
    out[:] = 0
    for row in range(x.shape[0]):
        for k in range(x.shape[1]):
            for column in range(weights.shape[1]):
                out[row, column] += x[row, k] * weights[k, column]


def softmax(x: Any) -> None:
    for row in range(x.shape[0]):
        peak, total = x[row].max(), 0.0
        for i in range(x.shape[1]):
            x[row, i] = np.exp(x[row, i] - peak)
            total += x[row, i]
        for i in range(x.shape[1]):
            x[row, i] /= total


def main() -> int:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((8, 64), np.float32)
    weights = generator.standard_normal((64, 48), np.float32)
    smoothed = kernel(smooth, outputs=lambda x, alpha: like(x))

    @jit
    def pipeline(x: Any, alpha: Any) -> Any:
        return ops.softmax(smoothed(x, alpha) @ weights)

    steps = [numba.njit(fastmath=True)(step) for step in (smooth, project, softmax)]

    def by_hand(x: np.ndarray, alpha: float) -> np.ndarray:
        averages, scores = np.empty_like(x), np.empty((len(x), weights.shape[1]), x.dtype)
        steps[0](x, alpha, averages)
        steps[1](averages, weights, scores)
        steps[2](scores)
        return scores

    averages = np.empty_like(x)
    smooth(x, 0.1, averages)
    expected = np.exp(averages @ weights)
    expected /= expected.sum(axis=1, keepdims=True)

    print("softmax(smooth(x, alpha) @ weights), where smooth is a user's Numba kernel\n")
    print(pipeline.explain(x, 0.1), end="\n\n")
    contenders: dict[str, Callable[..., np.ndarray]] = {
        "Thunkline": pipeline,
        "plain Numba": by_hand,
    }
    agree = True
    for name, function in contenders.items():
        error = np.abs(function(x, 0.1) - expected).max()
        agree &= bool(error < 1e-5)
        seconds = min(timeit.repeat(lambda f=function: f(x, 0.1), number=1000, repeat=5)) / 1000  # type: ignore[misc]
        print(f"{name:<12} {seconds * 1e6:6.2f} us a call, at most {error:.1e} from NumPy")
    return 0 if agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
