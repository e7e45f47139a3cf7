"""Loops, sizes that depend on data, single ops, tiled kernels and the profiler."""

import math
from functools import partial

import numba
import numpy as np

import thunkline as tl
from support import assert_same, f32, floats, i64, models
from support.graphs import make_graph, make_model, node, peer_session
from thunkline.engine.runtime.instances import BIND_CAPACITY

TRIPS = 100_000


@numba.njit
def decay(x, out):
    for i in range(x.size):
        out[i] = x[i] * np.float32(0.99)


@numba.njit
def drive(x, out):
    for i in range(x.size):
        out[i] = x[i] + np.float32(0.01)


def test_repeat_over_two_user_kernels(gate):
    """A trip of `tl.repeat` over two user kernels, beside a Python loop."""
    first, second = (tl.kernel(function, outputs=tl.like) for function in (decay, drive))
    loop, x = tl.jit(lambda x, trips: tl.repeat(trips, lambda s: second(first(s)), x)), floats(16)

    # The best that Python can do: no allocation.
    def from_python():
        state, spare = x.copy(), np.empty_like(x)
        for _ in range(TRIPS):
            decay(state, spare)
            drive(spare, state)
        return state

    assert_same(loop(x, TRIPS), from_python())
    gate.compare(partial(loop, x, TRIPS), from_python, at_most=1 / 10, per=TRIPS)


def beside_peer(model, many_feeds):
    """Functions that each make one pass over the feeds."""
    ours, peer = tl.load(model, threads=1), peer_session(model)
    for feeds in many_feeds:
        assert_same(list(ours.run(feeds).values()), peer.run(None, feeds))
    return (
        lambda: [ours.run(feeds) for feeds in many_feeds],
        lambda: [peer.run(None, feeds) for feeds in many_feeds],
    )


def test_onnx_loop(gate):
    """A trip of an ONNX Loop, beside ONNX Runtime."""
    nodes = [node("Mul", "s a", "t"), node("Add", "t b", "next"), node("Identity", "go", "more")]
    feeds = {"x": floats(16), "trips": i64(TRIPS), "start": np.array(True)}
    body = make_graph(nodes, {"i": i64(0), "go": feeds["start"], "s": feeds["x"]}, "more next")
    loop = node("Loop", "trips start x", "y", body=body)
    model = make_model([loop], feeds, "y", {"a": f32(0.5), "b": f32(0.01)})
    gate.compare(*beside_peer(model, [feeds]), at_most=0.1, per=TRIPS, rounds=5)


def test_nonzero_then_gather(gate):
    """NonZero and Gather on 1,000 values, a new count each time, beside ONNX Runtime."""
    counts = np.random.default_rng(0).permutation(1000)
    order = np.random.default_rng(1).permutation(1000)
    many = [{"x": np.where(order < count, floats(1000), f32(0))} for count in counts]
    nodes = [node("NonZero", "x", "positions"), node("Gather", "x positions", "y")]
    gate.compare(*beside_peer(make_model(nodes, many[0], "y"), many), at_most=0.7, per=len(many))


def test_single_op_over_many_sizes(gate):
    """A kernel called at more sizes than Bind keeps, beside ONNX Runtime."""
    arrays = [floats(size) for size in range(1, 4 * BIND_CAPACITY)]
    model = make_model([node("Mul", "x a", "y")], {"x": arrays[0]}, "y", {"a": f32(0.99)})
    single, peer = tl.kernel(decay, outputs=tl.like), peer_session(model)
    many = [{"x": x} for x in arrays]
    assert_same(list(map(single, arrays)), [peer.run(None, feeds)[0] for feeds in many])
    gate.compare(
        lambda: [single(x) for x in arrays],
        lambda: [peer.run(None, feeds) for feeds in many],
        at_most=0.5,
        calls=100,
        per=len(arrays),
    )


def test_tiled_kernel_on_two_threads(gate):
    """A tiled user kernel on two threads, beside one."""

    @tl.kernel(outputs=tl.like, tiling=lambda x: (x.size + 255) // 256)
    def orbit(x, out, block):
        for i in range(block * 256, min((block + 1) * 256, x.size)):
            value = x[i]
            for _ in range(50):
                value = math.cos(value) + x[i]
            out[i] = value

    x = floats(20_000, dtype=float)
    two, one = (partial(tl.jit(orbit, threads=threads), x) for threads in (2, 1))
    assert_same(two(), one())
    gate.compare(two, one, at_most=1 / 1.7, calls=3, rounds=21)


def test_minilm_with_profiling(gate):
    """MiniLM 1x128 with a profile, beside one without."""
    model, feeds = tl.load(models.minilm(), threads=1), models.minilm_feeds(1, 128)
    assert len(model.profile(**feeds).records) == len(model.explain(**feeds).tasks)
    gate.compare(partial(model.profile, **feeds), partial(model, **feeds), at_most=1.02, rounds=301)
