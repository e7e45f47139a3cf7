"""Products with narrow weights beside NumPy, for tests that also run them for other CPUs."""

import itertools

import ml_dtypes
import numpy as np

import thunkline as tl
from support import assert_same, check, floats, task_names
from support.contrib import contrib_node
from support.graphs import Fixed, make_model, node, one_node

ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 13, 200]


def check_bytes(levels, depth, columns, dtypes=(np.uint8, np.int8), zero=0):
    """Extreme levels would saturate a sum of pairs."""
    random, limits = np.random.default_rng(0), np.iinfo(dtypes[0])
    weights = random.choice(np.array(levels, dtypes[1]), (depth, columns))
    zero = np.broadcast_to(zero, columns).astype(dtypes[1])
    x = np.zeros((1, depth), dtypes[0])
    model, _ = one_node("MatMulInteger", x, Fixed(weights), np.zeros((), x.dtype), Fixed(zero))
    executable, extremes = tl.load(model, threads=2, debug=True), [limits.min, limits.max, 1]
    for rows, x_zero in zip(ROWS, itertools.cycle(np.array(extremes, x.dtype))):
        x = random.choice(np.array(extremes, x.dtype), (rows, depth))
        expected = (x.astype(np.int32) - x_zero) @ (weights.astype(np.int32) - zero)
        assert_same(executable(x, x_zero), expected)
    assert "MatMul by int8" in "".join(task_names(executable, x, x_zero))


def pack(numbers, bits):
    numbers = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % (8 // bits))])
    return sum(numbers[:, n :: 8 // bits] << n * bits for n in range(8 // bits)).astype(np.uint8)


def in_blocks(bits, block, depth, columns):
    """The operands of `MatMulNBits` after the first, and the weights that they stand for."""
    random, count = np.random.default_rng(bits), -(-depth // block)
    levels = random.integers(0, 1 << bits, (columns, count * block))
    zeros, scales = (
        random.integers(0, 1 << bits, (columns, count)),
        floats(columns, count) / (1 << bits),
    )
    weights = np.float32(levels - zeros.repeat(block, 1)) * scales.repeat(block, 1)
    packed = pack(levels, bits).reshape(columns, count, -1)
    return [packed, scales, pack(zeros, bits)], weights[:, :depth].T


def rounded(x, block):
    depth = x.shape[1]
    blocks = np.pad(x, [(0, 0), (0, -depth % block)]).reshape(len(x), -(-depth // block), block)
    peaks = np.abs(blocks).max(-1, keepdims=True)
    whole = np.rint(blocks * (127 / peaks)) * (peaks / 127)
    return whole.reshape(len(x), blocks.shape[1] * block)[:, :depth]


def check_blocks(bits, block, rounds, depth=600, columns=70):
    operands, weights = in_blocks(bits, block, depth, columns)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    model, _ = contrib_node(
        "MatMulNBits", floats(1, depth), *map(Fixed, operands), accuracy_level=4 * rounds, **sizes
    )
    executable = tl.load(model, threads=2, debug=True)
    for rows in ROWS:
        x = floats(rows, depth)
        assert_same(executable(x), (rounded(x, block) if rounds else x) @ weights, 1e-4)
    assert f"MatMul by {bits}-bit blocks of {block}" in "".join(task_names(executable, x))


def check_halves(name):
    """float32 weights that the format holds exactly."""
    dtype = ml_dtypes.bfloat16 if name == "bfloat16" else np.float16
    weights, bias = tl.constant(floats(601, 130).astype(dtype).astype(np.float32)), floats(130)

    def layer(x):
        return np.tanh(x @ weights + bias)

    executable = tl.jit(layer, threads=2, debug=True)
    for rows in ROWS:
        check(layer, floats(rows, 601) / 20, executable=executable, tolerance=1e-5)
    assert f"MatMul by {name} + add + tanh" in "".join(task_names(executable, floats(2, 601)))


def check_table():
    """A function of each byte, which is looked up."""
    nodes = [
        node("DequantizeLinear", "x step middle", "wide"),
        node("Mul", "wide wide", "square"),
        node("QuantizeLinear", "square step middle", "y"),
    ]
    x, constants = np.arange(301).astype(np.uint8), {"step": np.float32(1 / 128)}
    model = make_model(nodes, {"x": x}, "y", constants | {"middle": np.uint8(100)})
    executable = tl.load(model, debug=True)
    assert_same(executable(x), np.minimum(np.rint((x - 100.0) ** 2 / 128) + 100, 255).astype("u1"))
    assert task_names(executable, x) == ["LookUp"]
