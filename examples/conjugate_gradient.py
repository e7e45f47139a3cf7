"""Solves a Poisson problem by conjugate gradients. All iterations are one native call.

Run it with `python examples/conjugate_gradient.py`.
"""

from typing import Any

import numpy as np

import thunkline as tl


@tl.kernel(outputs=tl.like)
def laplacian(u: Any, out: Any) -> None:
    """The five-point stencil, with zeros outside the grid."""
    rows, columns = u.shape
    for i in range(rows):
        for j in range(columns):
            above = u[i - 1, j] if i else 0.0
            below = u[i + 1, j] if i + 1 < rows else 0.0
            left = u[i, j - 1] if j else 0.0
            right = u[i, j + 1] if j + 1 < columns else 0.0
            out[i, j] = 4 * u[i, j] - above - below - left - right


@tl.jit
def solve(b: Any, tolerance: float, most_steps: int) -> Any:
    """Returns `x` with `laplacian(x) == b` to a relative `tolerance`, and the steps taken."""
    start = (b * b).sum()

    def unfinished(x: Any, residual: Any, direction: Any, error: Any, steps: Any) -> Any:
        return (error > tolerance**2 * start) & (steps < most_steps)

    def step(x: Any, residual: Any, direction: Any, error: Any, steps: Any) -> Any:
        image = laplacian(direction)
        length = error / (direction * image).sum()
        x = x + length * direction
        residual = residual - length * image
        remaining = (residual * residual).sum()
        return x, residual, residual + remaining / error * direction, remaining, steps + 1

    x, *_, steps = tl.while_loop(unfinished, step, np.zeros_like(b), b, b, start, 0)
    return x, steps


def main() -> None:
    for side in 16, 64, 128:  # Only the first compiles.
        b = np.random.default_rng(side).standard_normal((side, side))
        x, steps = solve(b, 1e-8, 1000)
        print(f"{side}x{side}: {steps} steps, residual {np.abs(laplacian(x) - b).max():.1e}")


if __name__ == "__main__":
    main()
