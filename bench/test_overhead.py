"""What a call costs beyond its kernels."""

from functools import partial

import numba
import numpy as np

import thunkline as tl
from support import assert_same, floats
from support.graphs import make_model, node, peer_session
from thunkline.base.abi import PATCH
from thunkline.jit_kernels.runtime.patching import patch


@numba.njit
def decay(x, out):
    for i in range(x.size):
        out[i] = x[i] * np.float32(0.99) + np.float32(0.01)


def test_200_chained_user_kernels(gate):
    """200 chained user kernels on 16 elements, beside calling them from Python."""
    step = tl.kernel(decay, outputs=tl.like)

    @tl.jit
    def chain(x):
        for _ in [None] * 200:  # A list is unrolled, so each kernel is a task of its own.
            x = step(x)
        return x

    x, spare, result = floats(16), np.empty(16, np.float32), np.empty(16, np.float32)

    # The best that Python can do: no allocation, and two buffers in turn.
    def from_python():
        source = x
        for _ in range(100):
            decay(source, spare)
            decay(spare, result)
            source = result
        return result

    assert len(chain.explain(x).tasks) == 200
    assert_same(chain(x), from_python())
    gate.compare(partial(chain, x), from_python, at_most=1 / 10, calls=1000)


def one_op():
    feeds = {"x": floats(16)}
    model = make_model([node("Relu", "x", "y")], feeds, "y")
    ours, peer = tl.load(model, threads=1), peer_session(model)
    assert_same([ours(**feeds)], peer.run(None, feeds))
    return ours, partial(peer.run, None, feeds), feeds


def test_one_op_by_position(gate):
    """A model of one op on 16 elements, `exe(x)`, beside ONNX Runtime."""
    ours, peer, feeds = one_op()
    gate.compare(partial(ours, feeds["x"]), peer, at_most=0.15, calls=10_000)


def test_one_traced_op_by_position(gate):
    """A function of one op, beside ONNX Runtime.

    Each call also checks that `np` is still NumPy.
    """
    _, peer, feeds = one_op()
    ours = tl.jit(lambda x: np.maximum(x, 0), threads=1)
    assert_same([ours(feeds["x"])], peer())
    gate.compare(partial(ours, feeds["x"]), peer, at_most=0.15, calls=10_000)


def test_one_traced_op_by_name(gate):
    """A function of one op by `run(feeds)`, beside ONNX Runtime."""
    _, peer, feeds = one_op()
    ours = tl.jit(lambda x: np.maximum(x, 0), threads=1)
    assert_same(list(ours.run(feeds).values()), peer())
    gate.compare(partial(ours.run, feeds), peer, at_most=0.35, calls=10_000)


def test_one_op_by_name(gate):
    """A model of one op by `run(feeds)`, beside ONNX Runtime."""
    ours, peer, feeds = one_op()
    gate.compare(partial(ours.run, feeds), peer, at_most=0.35, calls=10_000)


@numba.njit("(int64, int64, int64, int64)")
def compiled_patch(table, patches, count, bases):
    patch(table, patches, count, bases)


def test_patching_4096_slots(gate):
    """Patching 4,096 slots, beside pure Python."""
    count, generator = 4096, np.random.default_rng(0)
    patches, table = np.zeros(count, PATCH), np.zeros(3 * count, np.int64)
    patches["word"] = np.sort(generator.choice(len(table), count, replace=False))
    patches["allocation"], patches["offset"] = generator.integers(0, 64, (2, count))
    bases = generator.integers(2**40, 2**47, 64)
    slots, addresses, words = patches.tolist(), bases.tolist(), table.tolist()

    def reference():
        for word, allocation, offset in slots:
            words[word] = addresses[allocation] + offset

    ours = partial(compiled_patch, table.ctypes.data, patches.ctypes.data, count, bases.ctypes.data)
    gate.compare(ours, reference, at_most=1 / 20, calls=200)
    assert table.tolist() == words
