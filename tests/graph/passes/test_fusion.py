"""What fuses into one loop, and what that loop must still get right."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, defined, floats, task_names


def into_a_slice(x, y):
    x[1:, ::2] = np.abs(y[1:, ::2]) + 1


def into_a_row_of_a_row(x, y):
    x[2][1:] *= y[0, 1:]


def shifted_producer(x, y):
    z = x * 2
    return z[1:] - z[:-1]


def shifted_costly_producer(x, y):
    z = np.exp(x)
    return z[1:] - z[:-1]


def onto_its_own_operand(x, y):
    x[1:] = x[:-1] + 1


def scattered(x, y):
    x[[0, 2]] = y[[1, 4]]


def results_of_two_sizes(x, y):
    z = np.exp(x[0])
    return z, z + y


#: With the number of tasks that each takes.
PROGRAMS = {
    into_a_slice: 1,
    into_a_row_of_a_row: 1,
    shifted_producer: 1,
    shifted_costly_producer: 2,
    onto_its_own_operand: 2,
    scattered: 1,
    results_of_two_sizes: 2,
}


@pytest.mark.parametrize("function", PROGRAMS)
def test_tasks_and_results(function):
    arguments = floats(6, 20), floats(6, 20, seed=1)
    check(function, *arguments, debug=True)
    assert len(task_names(function, *arguments)) == PROGRAMS[function]


def test_a_roll_is_read_where_it_lies():
    def function(x, shift):
        return np.roll(x, shift, 0) + np.roll(x, -1, 1) * x

    executable = tl.jit(function, debug=True)
    for shape, shift in ((6, 20), 2), ((1, 1), -1), ((0, 3), 5), ((3, 40), 7):
        check(function, floats(*shape), shift, executable=executable)
    assert not any("copy" in task for task in task_names(function, floats(6, 20), 2))


def test_a_scatter_that_fails_has_written_nothing():
    @tl.jit
    def assign(x, positions):
        x[positions] = 1

    with pytest.raises(tl.ThunklineError, match="index 9"):
        assign(x := np.zeros(3), np.array([0, 9]))
    assert_same(x, np.zeros(3))


def test_one_mask_is_searched_once_but_again_after_a_branch():
    def function(x, y):
        mask = x > 0
        if y.sum() > 0:
            y = y + np.sort(x[mask]).sum()
        y[mask] = np.sort(x[mask]) * y[mask]
        return y

    for sign in 1, -1:
        executable = check(function, floats(6, 20), np.full((6, 20), sign, np.float32))
    assert task_names(executable, floats(6, 20), floats(6, 20)).count("NonZero") == 2


def whole(*shape, seed=0):
    """Small whole numbers, whose sums do not depend on their order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(float)


def laplacian(m):
    p = np.pad(m, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * m


def forces(p):
    d = p[None] - p[:, None]
    return (d * (((d * d).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


def through_a_mask(a):
    mask = a > 0
    a[mask] = a[mask] * 2 + 1


def through_anothers_mask(a, b):
    a[b > 0] = a[b > 0] * b[b > 0]


def tallied(totals, i, w):
    np.add.at(totals, i % 7, w * w)


#: In the arguments, `v` is a vector, `i` has indices into one, `m` is a matrix and `p` has points.
IDIOMS = {
    "gather": (lambda v, w, i: ((v[i] - v) ** 2 * w).sum(), "vvi"),
    "gather by two indices": (lambda m, i: (m[i % len(m), -(i % 2)] * 2).sum(), "mi"),
    "arange": (lambda v: (v * np.arange(v.size)).sum(), "v"),
    "linspace": (lambda v: v * np.linspace(0, 1, v.size, endpoint=False), "v"),
    "pad": (laplacian, "m"),
    "roll along two axes": (lambda m: np.roll(m, (1, -2), (0, 1)), "m"),
    "concatenation": (lambda v, w: (np.concatenate([v, w]) ** 2).sum(), "vv"),
    "triangle": (lambda m: np.triu(m * 2).sum(), "m"),
    "siblings": (lambda v, w: (v.sum(), (v * w).sum(), (w * w).max(initial=0)), "vv"),
    "masked sum": (lambda m, k: k[m > 0].sum(), "mm"),
    "masked mean": (lambda v, w: (w[v > -9] + 1).mean(), "vv"),
    "weighted mean": (lambda v, w: (v * w).sum() / (abs(w) + 1).sum(), "vv"),
    "masked update": (through_a_mask, "m"),
    "update by another mask": (through_anothers_mask, "mm"),
    "bincount": (lambda v, w: np.bincount(abs(v).astype(int), w * w, 9), "vv"),
    "histogram": (lambda v: np.histogram(v, 5, (-3, 3))[0], "v"),
    "add.at": (tallied, "viv"),
    "complex": (lambda v, w: abs(np.exp(1j * v) * (v + 1j * w)), "vv"),
    "nested": (lambda m: np.sqrt(((m[None] - m[:, None]) ** 2).sum(-1)).sum(1), "m"),
    "short axis": (forces, "p"),
    "a product's operand": (lambda m: (m * m) @ m[0], "m"),
    "a dot product's operands": (lambda v, w: (v - w) @ (v - w), "vv"),
}


def operands_of(letters, rows, columns):
    size = rows * columns
    shapes = {"v": (size,), "m": (rows, columns), "p": (rows + columns, 3)}
    return [
        np.random.default_rng(0).integers(-size, size, size)
        if x == "i"
        else whole(*shapes[x], seed=n)
        for n, x in enumerate(letters)
    ]


@pytest.mark.vector_width
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_needs_no_temporary_and_one_variant_takes_every_size(name):
    function, letters = IDIOMS[name]
    executable = check(function, *(large := operands_of(letters, 150, 67)), tolerance=1e-12)
    assert executable.explain(*large).arena_bytes < 2000
    for sizes in (2, 9), (33, 5):
        check(function, *operands_of(letters, *sizes), tolerance=1e-12, executable=executable)
    assert len(executable._plans.loaded) == 1


def test_a_short_axis_is_a_guard_only_in_large_loops():
    small, large = tl.jit(forces, strict=True), tl.jit(forces, strict=True)
    assert not small.explain(whole(5, 3)).guards
    assert "short last axis" in large.explain(whole(50, 3)).guards[0]
    for columns in 2, 7:
        check(forces, whole(50, columns), executable=large, tolerance=1e-12)


@pytest.mark.parametrize(
    "function",
    [lambda v, i: (v[i] * 2).sum(), lambda v, i: v[i][:1] * 2, lambda v, i: np.exp(v[i])],
    ids=["summed", "unread", "costly"],
)
@pytest.mark.parametrize("position", [3, 98])
def test_a_fused_gather_names_a_bad_index(function, position):
    index = np.zeros(99, int)
    index[position] = -6
    with pytest.raises(tl.ThunklineError, match="index -6 is out of range for an axis of size 5"):
        tl.jit(function, strict=True)(whole(5), index)


@pytest.mark.parametrize("line", ["x[:] = x[i] + 1", "x += y[i]", "np.add.at(x, i, y * 2)"])
def test_a_bad_index_leaves_an_argument_as_python_does(line):
    function = defined(f"def function(x, y, i):\n    {line}", np=np)["function"]
    executable, index = tl.jit(function), np.arange(5000)
    check(function, whole(5000), whole(5000), index, executable=executable)
    index[-1] = 5000
    with pytest.raises(IndexError):
        executable(x := whole(5000), whole(5000, seed=1), index)
    assert_same(x, whole(5000))


def test_a_masked_maximum_still_refuses_nothing():
    executable = check(lambda v: v[v > 3].max(), whole(99))
    assert "NonZero" not in task_names(executable, whole(99))
    with pytest.raises(tl.ThunklineError, match="empty"):
        executable(np.zeros(9))


def test_a_mask_of_another_size_is_refused():
    def function(v, w):
        v[w > 0] = v[w > 0] * 2

    with pytest.raises(tl.ThunklineError, match="mask size of 9, got 8"):
        check(function, whole(9), whole(9))(whole(9), whole(8))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-8, -2.5, -1.5, -1, -0.5, 1.5, 4, 7.5])
def test_a_small_power_is_products_and_a_root_with_powers_special_values(exponent, dtype):
    x = np.array([0.0, -0.0, 1, -1, -2.5, 0.3, 77, np.inf, -np.inf, np.nan], dtype)
    executable = tl.jit(lambda x: x**exponent, strict=True)
    assert "power" not in " ".join(task_names(executable, x))
    with np.errstate(all="ignore"):
        expected = np.power(x, np.full_like(x, exponent))
    np.testing.assert_allclose(executable(x), expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_even_bins_agree_with_numpy_on_their_edges(dtype):
    edges = np.linspace(-3, 7, 31).astype(dtype)
    near = [np.nextafter(edges, dtype(end)).astype(dtype) for end in (-9, 9)]
    check(lambda x: np.histogram(x, 30, (-3, 7)), np.concatenate([edges, *near]), tolerance=1e-6)
    check(lambda x: np.histogram(x, 7), np.concatenate([edges, *near]), tolerance=1e-6)


def test_counts_of_nothing_are_integers_even_with_weights():
    check(lambda i, w: np.bincount(i, w, 3), np.zeros(0, int), np.zeros(0))


def test_a_value_is_not_computed_after_its_operand_has_changed():
    def function(a):
        total = a.sum(0)
        a[0] = 1
        return total + a[0]

    assert check(function, whole(200, 50)).explain(whole(200, 50)).arena_bytes < 1000


def test_an_update_from_its_own_row_and_column_copies_only_those():
    def eliminate(a):
        a[:] = np.minimum(a, a[:, 3, None] + a[3])

    given = floats(200, 200)
    eliminate(expected := given.copy())
    executable = tl.jit(eliminate, strict=True)
    assert executable.explain(given).arena_bytes < given.nbytes / 10
    executable(given)
    assert_same(given, expected)
