"""The barrier-free CUDA kernels under `@njit`, at a volume that the simulator cannot take."""

import collections

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats
from thunkline.engine.tasks.buffers import BufferSlice
from thunkline.engine.tasks.commands import Launch
from thunkline.jit_kernels.cuda import indexing, memcpy, primitives
from thunkline.jit_kernels.layouts.arguments import TILE_BYTES
from thunkline.jit_kernels.layouts.gpu import COPY, GATHER, RANGES


def on_host(make_body, names, *parameters, blocks=3, lanes=8):
    body, head = (
        numba.njit(make_body(primitives, numba.njit, *parameters)),
        collections.namedtuple("Head", names),
    )

    @numba.njit
    def grid(args, rest):
        for block in range(blocks):
            for lane in range(lanes):
                body(block, blocks, lane, lanes, args, rest)

    def run(*words, rest=(0,)):
        grid(head(*(w.ctypes.data if isinstance(w, np.ndarray) else int(w) for w in words)), rest)

    return run


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.fixture(scope="module")
def copy():
    return on_host(memcpy.copy, COPY.names)


def test_a_dense_copy_is_exact_at_every_pair_of_alignments(copy):
    source, blank = noise(1100), noise(1100, seed=1)
    for size in [*range(70), 1000]:
        for start, to in np.ndindex(16, 16):
            target, expected = blank.copy(), blank.copy()
            copy(source[start:], target[to:], 1, size, rest=(size, 1, 1))
            expected[to : to + size] = source[start : start + size]
            assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
def test_strided_copies_and_fills(copy, dtype):
    data = np.arange(30 * 40 * 50).astype(dtype).reshape(30, 40, 50)
    for view in data.T, data[::-1, 1::3], np.broadcast_to(data[1, 1, 1], data.shape):
        target = np.zeros(view.shape, dtype)
        axes = tuple(np.transpose([view.shape, view.strides, target.strides]).ravel().tolist())
        copy(view, target, view.itemsize, view.size, rest=axes)
        assert_same(target, view)


def test_batched_copies_of_skewed_sizes():
    generator = np.random.default_rng(0)
    sizes = np.minimum(generator.pareto(0.5, 3000), 200_000).astype(np.int64)
    targets, tiles = np.cumsum(sizes + 1) - sizes, -(-sizes // TILE_BYTES)
    source, target = noise(300_000), np.zeros(targets[-1] + sizes[-1] + 1, np.uint8)
    sources = generator.integers(0, 100_000, len(sizes))
    table, expected = np.stack([targets, sources, sizes, np.cumsum(tiles) - tiles]), target.copy()
    on_host(memcpy.ranges, RANGES.names)(target, source, table, len(sizes), tiles.sum())
    for to, start, size in zip(targets, sources, sizes, strict=True):
        expected[to : to + size] = source[start : start + size]
    assert_same(target, expected)


def test_gather_and_its_report_of_a_bad_index():
    gather, table = on_host(indexing.gather, GATHER.names, 4), floats(7, 500, 33)
    indices, fault = np.random.default_rng(0).integers(-500, 500, 900), np.zeros(3, np.int64)
    rows = np.empty((7, 900, 33), np.float32)
    gather(table, indices, rows, 7, 900, 500, 33, fault, 9)
    assert_same((rows, fault.tolist()), (table[:, indices], [0, 0, 0]))
    indices[5] = -501
    gather(table, indices, rows, 7, 900, 500, 33, fault, 9)
    assert fault.tolist() == [9, -501, 500]


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_generated_loop(dtype):
    def function(x, y):
        return np.where(x > y, np.tanh(x * y), np.exp(x))

    x, y = floats(300, 1001, dtype=dtype), floats(300, 1, dtype=dtype)
    out = np.empty_like(x)
    instance = tl.jit(function, device="cuda")._bind((x, y), {})
    [launch] = [
        step
        for step in instance.loaded.blueprint.schedule.listed_steps()
        if isinstance(step, Launch)
    ]
    evaluate, image = instance.loaded.blueprint.evaluator(instance), launch.function.image
    arrays = iter([*(y if evaluate(read.shape[1]) == 1 else x for read in launch.reads), out])
    words = [next(arrays) if isinstance(w, BufferSlice) else evaluate(w) for w in launch.arguments]
    grid = {"blocks": evaluate(launch.grid[0]), "lanes": launch.block[0]}
    on_host(image.make_body, image.names, **grid)(*words[: len(image.names)])
    assert_same(out, function(x, y))
