"""Fits the rates of a predator and its prey to noisy counts, through the solver of their ODE.

Run it with `python examples/fit_ode.py`. It needs SciPy.
"""

import numpy as np
from scipy.optimize import minimize

import thunkline as tl

STEP = 0.05


def growth(animals: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The equations of Lotka and Volterra."""
    prey, predators = animals
    birth, hunting, feeding, death = rates
    return np.array([(birth - hunting * predators) * prey, (feeding * prey - death) * predators])


def simulate(rates: np.ndarray, steps: int) -> np.ndarray:
    """The animals after each step of the classical Runge-Kutta method."""
    animals, path = np.array([2.0, 1.0]), np.empty((steps, 2))
    for step in range(steps):
        a = growth(animals, rates)
        b = growth(animals + STEP / 2 * a, rates)
        c = growth(animals + STEP / 2 * b, rates)
        d = growth(animals + STEP * c, rates)
        animals += STEP / 6 * (a + 2 * b + 2 * c + d)
        path[step] = animals
    return path


def misfit(rates: np.ndarray, counts: np.ndarray) -> float:
    return ((simulate(rates, len(counts)) - counts) ** 2).mean()


def main() -> None:
    rates = np.array([1.1, 0.4, 0.3, 0.9])
    counts = simulate(rates, 150) + np.random.default_rng(0).normal(0, 0.05, (150, 2))
    guess, bounds = np.array([1.0, 0.5, 0.5, 1.0]), [(0.1, 2)] * 4
    fit = minimize(tl.value_and_grad(misfit), guess, (counts,), jac=True, bounds=bounds)
    print(f"true rates {rates}\nfitted     {fit.x.round(1)}")


if __name__ == "__main__":
    main()
