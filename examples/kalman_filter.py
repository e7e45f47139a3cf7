"""Tracks a point from noisy positions. The filter is plain NumPy, and all its steps are one call.

Run it with `python examples/kalman_filter.py`.
"""

import numpy as np

import thunkline as tl


@tl.jit(strict=True)
def track(readings: np.ndarray, dt: float, noise: float) -> np.ndarray:
    """Estimates position and velocity in the plane. A reading with NaN is one that was missed."""
    motion = np.eye(4) + dt * np.eye(4, k=2)
    observed = np.eye(2, 4)
    state, covariance = np.zeros(4), 100 * np.eye(4)
    estimates = np.empty((len(readings), 4))
    for step, reading in enumerate(readings):
        state = motion @ state
        covariance = motion @ covariance @ motion.T + 1e-4 * dt * np.eye(4)
        if not np.isnan(reading).any():
            spread = observed @ covariance @ observed.T + noise**2 * np.eye(2)
            gain = np.linalg.solve(spread, observed @ covariance).T
            state = state + gain @ (reading - observed @ state)
            covariance = covariance - gain @ observed @ covariance
        estimates[step] = state
    return estimates


def main() -> None:
    generator = np.random.default_rng(0)
    for count in 100, 1000:  # Only the first compiles.
        path = np.outer(np.arange(count) * 0.1, [1.0, -0.5])
        readings = path + generator.normal(0, 0.3, path.shape)
        readings[::7] = np.nan
        print(f"{count} readings: velocity {track(readings, 0.1, 0.3)[-1, 2:].round(1)}")


if __name__ == "__main__":
    main()
