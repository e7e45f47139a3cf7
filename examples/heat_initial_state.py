"""Recovers a plate's first temperatures from its last ones. The whole search is one native call.

Run it with `python examples/heat_initial_state.py`.
"""

import numpy as np

import thunkline as tl


def cool(plate: np.ndarray, steps: int) -> np.ndarray:
    """The heat equation, in place. The rim keeps its temperature."""
    for _ in range(steps):
        around = plate[2:, 1:-1] + plate[:-2, 1:-1] + plate[1:-1, 2:] + plate[1:-1, :-2]
        plate[1:-1, 1:-1] += 0.2 * (around - 4 * plate[1:-1, 1:-1])
    return plate


def misfit(inside: np.ndarray, last: np.ndarray, steps: int) -> float:
    return ((cool(np.pad(inside, 1), steps) - last) ** 2).sum() / 2


@tl.jit(strict=True)
def recover(last: np.ndarray, steps: int, rounds: int) -> np.ndarray:
    """Gradient descent with momentum. The equation is linear, so its gradient needs no tape."""
    inside = last[1:-1, 1:-1].copy()
    velocity = np.zeros_like(inside)
    for _ in range(rounds):
        velocity = 0.9 * velocity - tl.grad(misfit)(inside, last, steps)
        inside += velocity
    return np.pad(inside, 1)


def main() -> None:
    y, x = np.mgrid[-1:1:46j, -1:1:46j]
    first = np.pad(np.exp(-30 * ((x - 0.3) ** 2 + y**2)) + np.exp(-30 * ((x + 0.3) ** 2 + y**2)), 1)
    last = cool(first.copy(), 40)
    for name, guess in ("last state", last), ("recovered", recover(last, 40, 500)):
        print(f"{name:<11} differs from the first by {abs(guess - first).max():.3f}")


if __name__ == "__main__":
    main()
