"""Attention's two kernels, at the sizes where vectors, batches and blocks end."""

import ml_dtypes
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, softmax, task_names
from support.graphs import assert_like_peer, make_model, node

LOWEST = np.finfo(np.float32).min
KERNELS = pytest.mark.parametrize(
    ("queries", "name"), [(2, "Attention of few queries"), (40, "Attention")]
)


def attend(q, k, v, mask):
    return softmax(q @ k.mT * 0.3 + mask) @ v


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_attention(dtype, forbid_compiling):
    executable = tl.jit(attend, threads=2, debug=True)
    sizes = [
        (1, 1, 1, 1),
        (5, 9, 7, 3),
        (32, 128, 32, 32),
        (50, 300, 16, 20),
        (17, 140, 300, 270),
        (3, 4, 0, 2),
    ]
    for queries, keys, depth, features in sizes:
        q, k = (
            floats(2, 3, queries, depth, dtype=dtype),
            floats(2, 1, keys, depth, dtype=dtype, seed=1),
        )
        v = floats(1, 3, keys, features, dtype=dtype)
        for shape in (2, 1, 1, keys), (1, 3, queries, keys), (1, 1, 1, 1):
            check(
                attend, q, k, v, floats(*shape, dtype=dtype), executable=executable, tolerance=2e-5
            )
            forbid_compiling()
    assert "Attention" in task_names(executable, q, k, v, floats(1, 1, 1, 1, dtype=dtype))


def test_attention_keeps_the_meaning_of_infinities_and_nan():
    q, k, v, mask = floats(4, 8), floats(200, 8), floats(200, 3), np.zeros((4, 200), np.float32)
    mask[0, :150] = mask[1] = -np.inf
    mask[2, 170] = np.nan
    result = check(attend, q, k, v, mask, tolerance=1e-5)(q, k, v, mask)
    assert np.isnan(result).any(axis=1).tolist() == [False, True, True, False]


def test_attention_over_no_keys_gives_zeros():
    executable = tl.jit(lambda q, k: tl.ops.softmax(q @ k.T) @ k, debug=True)
    assert_same(executable(floats(3, 4), floats(0, 4)), np.zeros((3, 4), np.float32))


@pytest.mark.vector_width
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_queries(dtype):
    executable = tl.jit(attend, threads=2, debug=True)
    sizes = [(1, 1, 16, 16), (1, 17, 64, 64), (2, 64, 32, 80), (1, 200, 128, 144), (1, 131, 16, 32)]
    for queries, keys, depth, features in sizes:
        q, k = floats(2, 37, queries, depth, dtype=dtype), floats(2, 1, keys, depth, dtype=dtype)
        v = floats(2, 1, keys, features, dtype=dtype, seed=1)
        for shape in (2, 1, 1, keys), (1, 37, queries, keys), (1, 1, 1, 1):
            mask = floats(*shape, dtype=dtype)
            check(attend, q, k, v, mask, executable=executable, tolerance=2e-5)
    assert task_names(executable, q, k, v, mask) == ["Attention of few queries"]


@pytest.mark.vector_width
@KERNELS
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4])
def test_masks_that_hide_ranges_of_keys(queries, name, hidden):
    executable = tl.jit(attend, debug=True)
    q, k, v = floats(queries, 16), floats(300, 16), floats(300, 32)
    keys, here = np.arange(300), np.arange(queries)[:, None] * 7
    for seen in (
        keys <= here,
        (keys <= here + 20) & (keys >= here),
        keys >= 299 - here,
        (keys == 0) | (keys == 299 - here),
        (keys < 100) & (here > 0),  # The first query sees nothing.
    ):
        mask = np.where(seen, floats(queries, 300), np.float32(hidden))
        check(
            attend, q, k, v, mask, executable=executable, tolerance=1e-3 if hidden == -1e4 else 2e-5
        )
    assert task_names(executable, q, k, v, mask) == [name]


@pytest.mark.vector_width
@KERNELS
def test_hidden_keys_are_not_read(queries, name):
    q, k, v = floats(queries, 16), floats(300, 16), floats(300, 32)
    mask = np.where(np.arange(300) <= np.arange(queries)[:, None], 0, -np.inf).astype(np.float32)
    expected = attend(q, k, v, mask)
    k[60:] = v[60:] = np.nan
    assert_same(tl.jit(attend)(q, k, v, mask), expected, 2e-5)


@KERNELS
def test_weights_whose_nan_is_replaced_by_zero(queries, name):
    def guarded(q, k, v, mask):
        weights = softmax(q @ k.T + mask)
        return np.where(np.isnan(weights), 0, weights) @ v

    q, k, v = floats(queries, 16), floats(90, 16), floats(90, 16, seed=1)
    executable = tl.jit(guarded, debug=True)
    for column, bias in (slice(None), -np.inf), (70, np.nan), (3, np.inf):
        mask = np.zeros((queries, 90), np.float32)
        mask[1, column] = bias
        check(guarded, q, k, v, mask, executable=executable, tolerance=2e-5)
        check(attend, q, k, v, mask, tolerance=2e-5)
    assert task_names(executable, q, k, v, mask) == [name]


def attend_widened(q, k, v, mask):
    return attend(q, k.astype(np.float32), v.astype(np.float32), mask)


def test_keys_and_values_of_float16_are_read_as_they_are():
    executable, ran = tl.jit(attend_widened, threads=2, debug=True), set()
    sizes = [(1, 1, 16, 16), (2, 131, 64, 80), (1, 9, 7, 3), (50, 300, 16, 20), (17, 140, 300, 270)]
    for queries, keys, depth, features in [*sizes, (3, 4, 0, 2)]:
        q, mask = floats(2, 3, queries, depth), floats(2, 1, 1, keys)
        k, v = (floats(2, 1, keys, n, dtype=np.float16, seed=n) for n in (depth, features))
        check(attend_widened, q, k, v, mask, executable=executable, tolerance=2e-5)
        ran.update(task_names(executable, q, k, v, mask))
    assert ran == {"Attention", "Attention of few queries"}


def test_keys_and_values_of_float16_at_any_strides():
    def strided(q, k, v, mask):
        return attend_widened(q, k.T, v[::-1, ::2], mask)

    k, v = floats(35, 150, dtype=np.float16), floats(150, 70, dtype=np.float16)
    arguments = floats(20, 35), k, v, floats(20, 150)
    assert task_names(check(strided, *arguments, tolerance=2e-5), *arguments) == ["Attention"]


@KERNELS
def test_keys_and_values_of_bfloat16(queries, name):
    nodes = [node("Cast", x, f"wide_{x}", to=1) for x in "kv"]
    nodes.append(node("Attention", "q wide_k wide_v", "y"))
    feeds = {x: floats(1, 2, 700, 32, seed=ord(x)).astype(ml_dtypes.bfloat16) for x in "kv"}
    feeds["q"] = floats(1, 4, queries, 32)
    model = make_model(nodes, feeds, "y", opset=23)
    executable = tl.load(model, debug=True)
    q, k, v = feeds["q"], *(feeds[x].astype(np.float32).repeat(2, 1) for x in "kv")
    assert_same(executable(**feeds), softmax(q @ k.mT / np.float32(32**0.5)) @ v, 2e-5)
    assert name in task_names(executable, *feeds.values())
    assert executable.explain(**feeds).arena_bytes < feeds["k"].nbytes


def test_only_the_keys_in_16_bits_or_a_factor_that_is_rounded_to_them():
    def rounded(q, k, v, mask):
        return attend_widened(q, k * np.float16(1.37), v, mask)

    q, k, mask = floats(2, 16), floats(90, 16, dtype=np.float16), floats(2, 90)
    check(attend_widened, q, k, floats(90, 16), mask, tolerance=2e-5)
    check(rounded, q, k, k, mask, tolerance=2e-5)


def as_pytorch_exports(repeats, dtype):
    """Heads are repeated, and keys are transposed as a stack of matrices and then scaled."""
    nodes = []
    for x in "kv":
        nodes += [
            node("Shape", "mask", f"{x}_batch", end=1),
            node("Shape", "mask", f"{x}_total", start=3),
            node("Unsqueeze", f"{x} two", f"{x}_5d"),
            node("Concat", f"{x}_batch groups {x}_total depth", f"{x}_wide", axis=0),
            node("Expand", f"{x}_5d {x}_wide", f"{x}_repeated"),
            node("Concat", f"{x}_batch heads {x}_total depth", f"{x}_flat", axis=0),
            node("Reshape", f"{x}_repeated {x}_flat", f"{x}_heads", allowzero=1),
        ]
    nodes += [
        node("Concat", "rest k_total depth", "stacked", axis=0),
        node("Reshape", "k_heads stacked", "stack"),
        node("Transpose", "stack", "turned", perm=[0, 2, 1]),
        node("Concat", "k_batch heads depth k_total", "unstacked", axis=0),
        node("Reshape", "turned unstacked", "columns"),
        node("Mul", "columns root", "keys"),
        node("MatMul", "q keys", "scores"),
        node("Add", "scores mask", "biased"),
        node("Softmax", "biased", "weights"),
        node("MatMul", "weights v_heads", "mixed"),
        node("Transpose", "mixed", "y", perm=[0, 2, 1, 3]),
    ]
    sizes = {
        "two": [2],
        "groups": [2, repeats],
        "heads": [2 * repeats],
        "depth": [16],
        "rest": [-1],
    }
    cache = dtype, ["b", 2, "t", 16]
    inputs = {"q": (dtype, ["b", 2 * repeats, "l", 16]), "k": cache, "v": cache}
    inputs["mask"] = dtype, ["b", 1, "l", "t"]
    return make_model(nodes, inputs, "y", {**sizes, "root": dtype(0.25)})


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 5e-3)])
def test_exported_attention_copies_no_keys_and_compiles_once(repeats, dtype, tolerance):
    model, allowed = as_pytorch_exports(repeats, dtype), {"poison"}
    if dtype == np.float16:  # The result is rounded before it is transposed.
        allowed.add("an output needs memory of its own")
    executable = tl.load(model, debug=True)
    for batch, length, total in (1, 1, 1), (2, 1, 70), (1, 33, 40), (3, 9, 9):
        feeds = {
            "q": floats(batch, 2 * repeats, length, 16),
            "mask": floats(batch, 1, length, total),
        }
        feeds |= {x: floats(batch, 2, total, 16, seed=ord(x)) for x in "kv"}
        feeds = {name: x.astype(dtype) for name, x in feeds.items()}
        assert_like_peer(model, feeds, executable, tolerance=tolerance)
        assert {copy.reason for copy in executable.explain(**feeds).copies} <= allowed
    long = feeds | {x: np.zeros((3, 2, 5000, 16), dtype) for x in "kv"}
    long |= {"q": feeds["q"][:, :, :1].copy(), "mask": np.zeros((3, 1, 1, 5000), dtype)}
    assert executable.explain(**long).arena_bytes < long["k"].nbytes / 4
    assert len(executable._plans.loaded) == 1
    # One batch of keys may be expanded too, which the first variant does not serve.
    assert_like_peer(model, feeds | {"k": feeds["k"][:1]}, executable, tolerance=tolerance)


def test_exported_attention_in_float16_on_a_gpu():
    model = as_pytorch_exports(3, np.float16)
    shapes = {"q": (1, 6, 2, 16), "k": (1, 2, 5, 16), "v": (1, 2, 5, 16), "mask": (1, 1, 2, 5)}
    feeds = {x: floats(*shape, dtype=np.float16, seed=ord(x[0])) for x, shape in shapes.items()}
    assert_like_peer(model, feeds, tl.load(model, device="cuda", debug=True), tolerance=5e-3)
