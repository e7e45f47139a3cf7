"""Traced code means what it means in NumPy."""

import collections

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, f32, floats, i64

X, Y, V, T = floats(5, 7), floats(5, 7, seed=1), floats(7), floats(3, 4, 5)
INDICES = i64([3, -1, 0, 3])

EXPRESSIONS = {
    "operators": (lambda x, y: (-x + y * 2 - 1 / y, abs(x) ** 1.5, x // y, x % y), X, Y),
    "comparisons": (lambda x, y: ((x < y) & ~(x >= 1) | (y == x) ^ (x != 0), x < 0), X, Y),
    "broadcasting": (lambda x, v: x[:, :, None] * v + x[0], X, V),
    "where and clip": (
        lambda x: (np.where(x > 0, x, 0.5), x.clip(-0.5, 0.5), np.clip(x, None, 0)),
        X,
    ),
    "round": (lambda x: (np.round(x * 10), x.round(1), np.round(x * 100, -1)), X),
    "basic indices": (
        lambda t: (t[1], t[-1, 1:3], t[..., ::-2], t[None, :, 2, None], t[0, 1, 2]),
        T,
    ),
    "clamped slices": (lambda v: (v[100:], v[-100:3], v[5:2], v[:-100:-1], v[-100::-1], v[::3]), V),
    "array indices": (lambda t, i: (t[:, i], t[..., i[:, None]], t[1, i], t[:, i, i]), T, INDICES),
    "separated indices": (lambda t, i: (t[i % 3, :, i], t[0, :, i], t[[0, 2], ..., 1]), T, INDICES),
    "constant mask": (lambda v: v[np.arange(7) % 2 == 0], V),
    "computed index": (lambda v: v[v.argmax()], V),
    "views": (
        lambda t: (t.T, t.reshape(-1, 5), t.swapaxes(0, 1).ravel(), t.mT, np.moveaxis(t, 0, -1)),
        T,
    ),
    "unit axes": (lambda v: (np.expand_dims(v, (0, 2)).squeeze(0), np.squeeze(v[None])), V),
    "joins": (
        lambda x, v: (
            np.concatenate([x, v[None]]),
            np.stack([x, x], -1),
            np.hstack([v, v]),
            np.vstack([x, v]),
        ),
        X,
        V,
    ),
    "split": (lambda t: (np.split(t, 2, axis=1), np.split(t, [1, 4], axis=2)), T),
    "repeats": (
        lambda x: (np.tile(x, (2, 1, 2)), x.repeat(2, axis=0), np.broadcast_to(x, (2, *x.shape))),
        X,
    ),
    "shifts": (lambda x: (np.roll(x, 2, axis=1), np.roll(x, -9), np.flip(x), np.diff(x, 2)), X),
    "pad": (
        lambda x: [
            np.pad(x, ((1, 0), (9, 2)), mode)
            for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
        ],
        X,
    ),
    "take": (
        lambda x, i: (np.take(x, i, axis=1), x.take(i), np.take_along_axis(x, i[None], 1)),
        X,
        INDICES,
    ),
    "triangles": (lambda x: (np.triu(x, 1), np.tril(x)), X),
    "like": (lambda x: (np.zeros_like(x), np.ones_like(x, dtype=np.int8), np.full_like(x, 3)), X),
    "sums": (lambda t: (t.sum(), t.sum(1), t.prod(axis=(0, 2)), t.mean(-1, keepdims=True)), T),
    "a scalar reduced again": (lambda v: (v.sum().sum(0), v.max().max(-1)), V),
    "spread": (
        lambda x: (x.var(), x.std(0), np.var(x, axis=1, ddof=1), np.linalg.norm(x, axis=1)),
        X,
    ),
    "extremes": (
        lambda t: (t.max(), t.min(0), t.argmax(1), np.argmin(t), (t > 1).any(2), (t > -2).all()),
        T,
    ),
    "products": (lambda x, v: (x @ v, v @ x.T, v @ v, np.dot(x, x.T), np.outer(v, v)), X, V),
    "batched products": (lambda t: (t @ t.mT, t[0] @ t.mT, np.dot(t[0], t.mT)), T),
    "sizes": (
        lambda x: (x / x.shape[1], x.reshape(x.size // 5, -1), x[: x.shape[0] // 2], x.size),
        X,
    ),
    "numbers": (lambda v, n, dt: (v[:n] * dt, v[n], n // 2 - 7, dt * n, -n % 4, n**-1), V, 3, 0.25),
    "a NumPy function of a number is not weak": (
        lambda v, dt: (v * np.sqrt(dt), v * dt**0.5),
        V,
        2.0,
    ),
    "NumPy scalars": (lambda v, a: (v * a, v * np.float32(2)), V, np.float64(3)),
    "mixed dtypes": (
        lambda a, b, c: (a + b, a * c, a / b, b + 1, b * 0.5, a.sum(), b.mean()),
        np.int8([100, -7]),
        np.uint8([200, 3]),
        f32([1, 2]),
    ),
    "wrap-around": (
        lambda a: (a + a, a * 3, -a, a**2, a << 3, a >> 1, a.astype(np.uint8)),
        np.int8([127, -128, 5]),
    ),
    "integers compare by value": (
        lambda u, i, n: (u < n, u == -1, u > i, i >= u),
        np.uint64([2**63, 1]),
        i64([-1, 5]),
        -3,
    ),
    "booleans": (
        lambda a, b: (a + b, a * b, a.sum(), a + 1, a @ b, np.logical_xor(a, b)),
        X[0] > 0,
        X[1] > 0,
    ),
    "float16": (
        lambda h: (h * h + 0.1, h.astype(np.float64), np.exp(h), h.max(), h @ h),
        V.astype(np.float16),
    ),
    "complex is moved": (lambda c: (c[::-1], np.concatenate([c, c])), V + 1j),
    "structures": (lambda x: {"a": [x, None, (x + 1,)], "b": "text", "c": 3}, V),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions_match_numpy(name, options):
    check(*EXPRESSIONS[name], **options)


def assign_slice(x, y):
    x[1:3, ::2] = y[0, ::2]
    x[-1] = 7
    return x.sum()


def through_views(x, y):
    row = x.T[2]
    flat = x.reshape(-1)
    row += 1
    flat[3:9] *= 2
    return row * 1, x + y


def old_value_survives(x, y):
    before = x + 0
    earlier = x[0].copy()
    x -= y
    x[0] = x[1]
    return before, earlier, x * 2


def overlapping_shift(x, y):
    x[1:] = x[:-1]
    y[:, :-1] += y[:, 1:]


def swap(x, y):
    kept = x.copy()
    x[...] = y
    y[...] = kept


def transpose_itself(x, y):
    x[:, :5] = x[:, :5].T


def masks_and_indices(x, y):
    x[x < 0] = 0
    y[[0, 4, 0]] = x[:3]
    y[[1, 2], [3, 4]] += 10
    x[y[:, 0] > 0] = -1


def separated_indices(x, y):
    t = x.reshape(5, 1, 7)
    t[[0, 1], :, [2, 3]] = y[:2, :1]


def temporaries(x, y):
    a, b = x * 2, x * 2
    a[0] = 0
    b[1] = 1
    z = np.zeros_like(x)
    z[2] = a[1]
    return a, b, z


def scalars_are_immutable(x, y):
    total = element = x[0, 0]
    total += 1
    x[0, 0] = 9
    return total, element


def a_reshape_that_copies(x, y):
    flat = x.T.reshape(-1)
    flat += 1
    return flat


def ufunc_out(x, y):
    np.multiply(x, y, out=y)
    np.add(x[0], 1, out=x[1])


@pytest.mark.parametrize(
    "function",
    [
        *(assign_slice, through_views, old_value_survives, overlapping_shift, swap),
        *(transpose_itself, masks_and_indices, separated_indices, temporaries),
        *(scalars_are_immutable, a_reshape_that_copies, ufunc_out),
    ],
)
def test_mutation_matches_numpy(function, options):
    executable = check(function, X, Y, **options)
    check(function, Y, X, executable=executable)


def test_arrays_are_made_from_run_time_sizes(forbid_compiling):
    def make(n):
        ops = tl.ops
        return (
            ops.arange(n),
            ops.arange(1, n, 0.5),
            ops.eye(n),
            ops.full((n, 2), n),
            ops.ones(n, int),
        )

    executable = tl.jit(make)
    for n in 3, 0, 1, 40:
        expected = (
            np.arange(n),
            np.arange(1, n, 0.5),
            np.eye(n),
            np.full((n, 2), n),
            np.ones(n, int),
        )
        assert_same(executable(n), expected)
        forbid_compiling()


def test_arguments_may_be_nested_and_named():
    Pair = collections.namedtuple("Pair", "left right")

    @tl.jit
    def combine(layers, pair, *, scale=1.0):
        return Pair(layers["w"][0] * scale, pair.left + pair.right)

    assert_same(combine({"w": [V]}, Pair(V, 2)), Pair(V, V + 2))
    assert_same(combine({"w": [V]}, pair=Pair(1, V), scale=3.0), Pair(V * 3, V + 1))


def test_strings_none_and_static_parameters_specialise():
    @tl.jit(static="count")
    def repeat(x, count, mode, bias):
        for _ in range(int(count)):
            x = x + x if mode == "double" else x * count
        return x if bias is None else x + bias

    ints = i64([1, 2])
    for _ in range(2):
        assert_same(repeat(ints, 2, "double", None), ints * 4)
        assert_same(repeat(ints, 2, "scale", 1), ints * 4 + 1)
        assert_same(repeat(ints, 2.0, "scale", 1), ints * 4.0 + 1)
    assert len(repeat._plans.loaded) == 3


def test_captured_arrays_are_read_in_each_call_and_a_constant_is_a_copy():
    weights = np.ones(3)
    fixed = tl.constant(weights)
    scale = tl.jit(lambda x: x * weights[::-1] + fixed, strict=True)
    scale(np.ones(3))
    weights[:] = 5
    assert_same(scale(np.ones(3)), np.full(3, 6.0))
    assert_same(scale(np.ones((2, 3))), np.full((2, 3), 6.0))


def test_a_local_array_may_change_between_uses():
    def pick(x):
        mask, total = np.zeros(7), 0
        for i in range(3):
            mask[i] = i
            total = total + x * mask
        return total

    check(pick, V)


def test_an_executable_is_inlined_in_another_trace():
    inner = tl.jit(lambda x: x * 2)
    outer = tl.jit(lambda x: inner(x) + 1)
    assert_same(outer(V), V * 2 + 1)
    assert len(outer.explain(V).tasks) == 1


def test_ops_run_outside_a_trace():
    assert_same(tl.ops.sum(X, axis=0, keepdims=True), X.sum(0, keepdims=True))
    assert_same(tl.ops.zeros((2, 3), np.int8), np.zeros((2, 3), np.int8))
    assert_same(tl.ops.relu(V), np.maximum(V, 0))
    assert all(getattr(tl.ops, name).__doc__ for name in dir(tl.ops))


CAPTURED = tl.constant(np.zeros(7, np.float32))


def add_to_captured(x):
    total = CAPTURED
    total += x


def assign_to_captured(x):
    CAPTURED[0] = x[0]


def narrowing_update(x):
    counts = x.astype(np.int32)
    counts += x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[..., x.sum() > 0], "a mask with at least one axis"),
        (lambda x: x & x, "does not define bitwise_and on float32 and float32"),
        (lambda x: x.sum(axis=1), "axis 1 is out of range for rank 1"),
        (lambda x: x[0, 0], "at most 1 indices"),
        (lambda x: x[7], "index 7 is out of range for an axis of size 7"),
        (lambda x: x[::0], "step cannot be 0"),
        (lambda x: x.reshape(2, -1), r"cannot reshape 7 elements to \[2,3\]"),
        (lambda x: x[:0].max(), "axis 0 is empty"),
        (lambda x: x[np.array([True, False])], "mask size of 7, got 2"),
        (lambda x: x.astype(np.uint8) + 300, "300 is out of bounds for uint8"),
        (lambda x: tl.ops.zeros((x.size * 2**40, 2**40)), "too large"),
        (lambda x: x + {}, "expected an array of numbers"),
        (lambda x: x.nothing, "AttributeError"),
        (add_to_captured, "read-only"),
        (assign_to_captured, "read-only"),
        (narrowing_update, "cannot write float64 into int32"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.jit(function, strict=True)(V)


def test_what_a_function_keeps_is_the_array_itself():
    kept = []
    tl.jit(lambda x: kept.append(x), strict=True)(V)
    assert len(kept) == 1 and kept[0] is V


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.sum().copy(),
        lambda x: np.copy(x.sum()),
        lambda x: x.sum().T,
        lambda x: np.squeeze(x.sum()),
        lambda x: x.sum().reshape(()),
        lambda x: x.sum()[...],
        lambda x: x.sum()[()],
        lambda x: np.expand_dims(x.sum(), ()),
        lambda x: x[:1].reshape(()),
        lambda x: np.where(x[0] > 0, x[0], x[1]),
    ],
)
def test_a_result_without_axes_is_a_scalar_just_where_numpys_is(make):
    def update(x):
        first = second = make(x)
        second += 1
        return first, second

    check(update, np.array([1.0, 2.0]))
