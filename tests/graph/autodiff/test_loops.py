"""Derivatives through assignments, branches, loops and lists, and what their tapes hold."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats
from support.derivatives import both_modes, check_derivatives
from thunkline.errors import InputError, OutOfMemoryError

V, M = floats(7, dtype=float), floats(5, 5, dtype=float) + 6 * np.eye(5)


def factorised(a):
    for i in range(len(a)):
        for j in range(i):
            a[i][j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def root(a):
    x = a
    while abs(x * x - a) > 1e-12:
        x = 0.5 * (x + a / x)
    return x


def roots(v):
    total = 0
    for i in range(len(v)):
        if v[i] > 0:
            total += root(v[i])
        elif v[i] < -9:
            break
        else:
            v[i] *= total
    return total, v


def listed(v):
    kept = []
    for x in v:
        if x > 0:
            kept.append(x * (kept[-1] if kept else 1.0))
    kept[0] *= kept.pop()
    return np.array(kept) * sum(kept), [v[:i] * v[i] for i in range(len(v))][-2]


def shrinking(v):
    for _ in range(3):
        v = 2 * np.sin(v[v > v.min()])
    return v[1:] if v[0] > 0 else v * v


def swapping(v):
    old = v * v
    for _ in range(5):
        old[1:-1] = np.sin(v[2:] * v[:-2]) - old[1:-1]
        v, old = old, v
    return tl.while_loop(lambda x: abs(x).max() > 0.1, lambda x: 0.5 * np.tanh(x), v)


def through_views(a):
    rows = np.zeros(len(a), complex)
    for i in range(len(a)):
        a.T[i][::-1][1:] *= a.ravel()[i + 1]
        rows.imag[i] = np.sin(a[i]).sum()
    return abs(np.fft.fft(rows * a[0])), a


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (factorised, M),
        (roots, V),
        (listed, abs(V) - 0.2),
        (shrinking, V),
        (swapping, V),
        (through_views, M / 6),
    ],
)
def test_a_program_in_both_modes_and_to_the_second_order(function, point):
    check_derivatives(function, point, debug=True)

    def total(x):
        results = function(x)
        return np.sum(np.sin(results[0]))

    check_derivatives(tl.grad(total, optimize=False), point, tolerance=1e-5, optimize=False)


def test_a_new_size_or_count_compiles_nothing(forbid_compiling):
    executable = both_modes(factorised)
    check_derivatives(factorised, M, executable=executable)
    forbid_compiling()
    for size in 1, 9:
        check_derivatives(
            factorised, floats(size, size, dtype=float) + 9 * np.eye(size), executable=executable
        )


def test_an_operand_that_is_broadcast_in_only_some_calls():
    def scaled(x, y):
        for i in range(len(x)):
            x[: i + 1] *= np.cos(y[: i + 1])
        return x * y

    executable = both_modes(scaled, optimize=False)
    for y in V * 2, V[:1], V * 3:
        check_derivatives(scaled, V, y, executable=executable)


def diffused(u, steps, reaction=0):
    for _ in range(steps):
        change = 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[1:-1] += change + reaction * np.sin(u[1:-1]) if reaction else change
    return (u * u).sum()


def reacted(u, steps):
    return diffused(u, steps, 0.01)


def test_a_linear_stencil_has_no_tape():
    gradient, u = tl.grad(diffused), np.ones(1000)
    assert gradient.memory(u, 10**6)["cpu"] == gradient.memory(u, 2)["cpu"] < 10 * u.nbytes


def test_a_write_to_one_element_saves_one_element_and_the_backward_loop_is_whole():
    gradient, a = tl.grad(lambda a: factorised(a).sum()), np.eye(200)
    assert gradient.memory(a)["cpu"] < 16 * a.nbytes
    report = str(gradient.explain(a))
    assert report.count("whole loop") == report.count("all trips") == 6
    assert "a new array to update" not in report


@pytest.mark.parametrize("states", [100, 300])
def test_checkpoints_keep_a_tape_within_the_limit_as_predicted(states):
    u, limit = floats(500, dtype=float), states * 4000
    free, limited = tl.grad(reacted), tl.grad(reacted, memory_limit=limit)
    assert free.memory(u, 1000)["cpu"] > 1000 * u[2:].nbytes
    assert 20 * u.nbytes < (predicted := limited.memory(u, 1000)["cpu"]) <= limit
    assert_same(limited(u, 1000), free(u, 1000), 1e-12)
    [frame] = limited._frames
    sections = frame.instance.sections
    arena = max(sum(section.arena_sizes.values()) for section in sections)
    # The prediction covers both ways to run a loop, of which a call takes one.
    assert predicted / 2 < arena + frame.instance.persistent_bytes(sections[0]).total() <= predicted


def test_without_a_limit_a_long_loop_keeps_checkpoints_too():
    assert tl.grad(reacted).memory(tl.desc(2**16, float), 10_000)["cpu"] < 128 << 20


def test_loops_that_data_end_and_inner_loops_keep_within_the_limit():
    def nested(u, steps):
        for _ in range(2):
            count = 0
            while count < steps and u[0] < 9:
                u, count = u + 0.01 * np.sin(u[::-1]), count + 1
        return u.sum()

    u = floats(500, dtype=float)
    assert_same(tl.grad(nested, memory_limit=1 << 20)(u, 900), tl.grad(nested)(u, 900), 1e-12)


def test_a_loop_that_cannot_run_again_is_refused_past_the_limit():
    generator = np.random.default_rng(0)

    def walk(x, steps):
        count = 0
        while count < steps:
            x, count = np.sin(x) + generator.normal(), count + 1
        return x.sum()

    gradient = tl.grad(walk, memory_limit=1 << 20, optimize=False)
    assert np.isfinite(gradient(np.ones(500), 10)).all()
    with pytest.raises(OutOfMemoryError, match="would exceed memory_limit"):
        gradient(np.ones(500), 1000)


def test_a_loop_whose_values_are_not_needed_still_raises():
    def shifted(x, count):
        for i in range(count):
            x[i] += x[i + 1]
        return x.sum()

    with pytest.raises(InputError, match="index 7"):
        tl.grad(shifted)(V, 7)


def test_a_tape_is_no_fault_to_check_finite():
    gradient = tl.grad(lambda a: factorised(a).sum(), check_finite=True, debug=True, optimize=False)
    assert np.isfinite(gradient(M)).all()
