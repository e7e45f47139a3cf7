"""Holds derivatives against finite differences of plain Python, and against their transposes."""

import copy
import warnings

import numpy as np

import thunkline as tl


def floats_in(item):
    """The floats and the arrays of floats in a structure, in order."""
    if isinstance(item, dict | list | tuple):
        parts = item.values() if isinstance(item, dict) else item
        return [x for part in parts for x in floats_in(part)]
    is_number = isinstance(item, float | complex | np.ndarray | np.generic)
    return [item] if is_number and np.asarray(item).dtype.kind in "fc" else []


def replaced(item, new):
    """A copy of a structure, with the floats that the iterator `new` gives."""
    if isinstance(item, dict):
        return {key: replaced(part, new) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [replaced(part, new) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return next(new) if floats_in(item) else copy.deepcopy(item)


def random_like(item, generator):
    def draw(x):
        made = generator.standard_normal(np.shape(x))
        made = made + 1j * generator.standard_normal(np.shape(x)) if np.iscomplexobj(x) else made
        return made.astype(x.dtype) if isinstance(x, np.ndarray) else type(x)(made)

    return replaced(item, map(draw, floats_in(item)))


def moved(point, direction, step):
    def move(x, by):
        if not isinstance(x, np.ndarray):
            return x + step * by
        made = x.copy("K")
        made += step * by
        return made

    return replaced(point, map(move, floats_in(point), floats_in(direction)))


def inner(a, b):
    """The pairing of a tangent with a cotangent. NaN counts as 0."""
    pairs = zip(floats_in(a), floats_in(b), strict=True)
    return sum(
        float(np.nansum(np.real(np.asarray(x, np.result_type(x, float)) * y))) for x, y in pairs
    )


def differences(function, point, direction, step):
    """The central differences of the floats that plain Python gives."""
    with warnings.catch_warnings(action="ignore"):
        ahead, behind = (floats_in(function(*moved(point, direction, x))) for x in (step, -step))
        return [(np.asarray(a) - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def both_modes(function, **options):
    """An executable that gives the tangent of the result, and the cotangent of the arguments."""

    def derivatives(point, direction, cotangent):
        return tl.jvp(function, point, direction)[1], tl.vjp(function, *point)[1](cotangent)

    return tl.jit(derivatives, strict=True, **options)


def check_derivatives(function, *point, tolerance=1e-6, executable=None, **options):
    generator, before = np.random.default_rng(0), copy.deepcopy(point)
    with warnings.catch_warnings(action="ignore"):
        result = function(*copy.deepcopy(point))
    direction, weights = random_like(point, generator), random_like(result, generator)
    tangent, cotangent = (executable or both_modes(function, **options))(point, direction, weights)
    np.testing.assert_equal(floats_in(point), floats_in(before))
    expected = differences(function, point, direction, 1e-6)
    for ours, theirs, value in zip(floats_in(tangent), expected, floats_in(result), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).dtype == np.asarray(value).dtype
        is_number = np.isfinite(theirs)
        scale = np.abs([theirs, value], where=is_number, out=None).max(where=is_number, initial=1)
        np.testing.assert_allclose(
            np.where(is_number, ours, 0), np.where(is_number, theirs, 0), 0, tolerance * scale
        )
    if all(np.isfinite(x).all() for x in floats_in(result)):
        assert all(np.isfinite(x).all() for x in floats_in(cotangent))
        forward, backward = inner(tangent, weights), inner(direction, cotangent)
        scale = 1 + inner(
            [abs(x) for x in floats_in(tangent)], [abs(x) for x in floats_in(weights)]
        )
        assert abs(forward - backward) <= 1e-3 * tolerance * scale
    return cotangent
