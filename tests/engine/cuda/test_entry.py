"""Warm calls on device arrays, which compiled code makes, and the lanes that they run on."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.devices import View, to_device
from thunkline.engine.cuda.driver import driver
from thunkline.engine.runtime.async_calls import AsyncCalls
from thunkline.jit_kernels.layouts.nvidia import CU_STREAM_PER_THREAD, DriverFunction

X = floats(3, 4)


@pytest.fixture
def forbid_python(monkeypatch):
    return lambda: monkeypatch.setattr(AsyncCalls, "run", lambda *_: pytest.fail("Python calls"))


def new_stream():
    return driver().gpu("cuda:0").new_stream()


def plus(x, y):
    return x + y


def bump(x, y):
    x += y
    return x


def nothing(x, y):
    x += y


@pytest.mark.parametrize("with_stream", [False, True])
def test_a_warm_call_needs_no_python_whatever_its_form(forbid_python, with_stream):
    stream = new_stream()
    named = {"stream": stream.value} if with_stream else {}
    add, pair, updated, void = map(tl.jit, (plus, lambda x, y: (x + y, -x), bump, nothing))
    for turn in range(3):
        x, a, b = (to_device(X * turn) for _ in range(3))
        assert_same(add(x, X, **named).copy_to_host(), X * turn + X)
        assert_same(add(x, 1.5, **named).copy_to_host(), X * turn + 1.5)
        assert_same([r.copy_to_host() for r in pair(x, x, **named)], [2 * turn * X, -turn * X])
        assert add(X, X, out=a, **named) is a
        out = b, np.empty_like(X)
        assert pair(x, X, out=out, **named) is out
        assert updated(x, X, **named) is x
        assert void(x, X, **named) is None
        for executable in add, pair, updated, void:
            executable.synchronize()
        expected = [2 * X, turn * X + X, -turn * X, turn * X + X + X]
        assert_same([a.copy_to_host(), b.copy_to_host(), out[1], x.copy_to_host()], expected)
        forbid_python()


def test_what_is_unusual_after_a_warm_call_is_still_right_or_refused():
    add, x = tl.jit(plus), to_device(X)
    add(x, x)
    add(x, x, out=to_device(X))
    assert_same(add(to_device(X[:0]), to_device(X[0])).copy_to_host(), X[:0])
    assert_same(add(to_device(i64([1])), to_device(i64([2]))).copy_to_host(), i64([3]))
    masked = View(x, X.shape)
    masked.__cuda_array_interface__["mask"] = x
    for arguments, named, message in [
        ((x, to_device(X[:2])), {}, "broadcast"),
        ((x, x), {"out": to_device(X[0])}, "out="),
        ((x, x), {"out": View(x, X.shape, read_only=True)}, "read-only"),
        ((x, x), {"stream": "fast"}, "expected a CUDA stream"),
    ]:
        with pytest.raises(tl.ThunklineError, match=message):
            add(*arguments, **named)
    with pytest.raises(tl.ThunklineError, match="masked"):
        tl.ops.add(x, masked)
    add.close()
    with pytest.raises(tl.ThunklineError, match="closed"):
        add(x, x)


def test_a_warm_call_leaks_no_reference():
    pair, x, out = tl.jit(lambda x: (-x, x + 1)), to_device(X), (to_device(X), to_device(X))

    def counts():
        for _ in range(20):
            pair(x), pair(x, out=out)
        pair.synchronize()
        return [sys.getrefcount(item) for item in (x, out, out[0], X.dtype)]

    assert counts() == counts()
    result = weakref.ref(pair(x)[0])
    pair.synchronize()
    assert result() is None


def test_an_error_in_a_warm_call_is_raised_by_that_call_or_the_next_wait(forbid_python):
    def checked(x):
        assert x.sum() < 100, "too large"
        return -x

    negate, take, x = tl.jit(checked), tl.jit(lambda x, i: x[i]), to_device(X)
    negate(x), take(x, to_device(i64([1])))
    forbid_python()
    with pytest.raises(AssertionError, match="too large"):
        negate(to_device(X + 100))
    take(x, to_device(i64([3])))
    with pytest.raises(tl.ThunklineError, match="index 3 is out of range"):
        take.synchronize()


def test_bfloat16_comes_in_by_the_name_that_pytorch_gives_it():
    x = X.astype(ml_dtypes.bfloat16)
    flipped, view = tl.jit(lambda x: x[::-1].copy()), View(to_device(x), x.shape)
    assert view.__cuda_array_interface__["typestr"] == "<V2"
    for _ in range(2):
        assert flipped(view).copy_to_host().tobytes() == x[::-1].tobytes()


@pytest.mark.simulator
@pytest.mark.parametrize("seed", range(4))
def test_one_handle_for_two_streams_does_not_share_an_arena(simulator, seed):
    """The per-thread stream's handle is such, and so is one that the driver has recycled."""
    simulator.streams.random.seed(seed)
    step = tl.jit(lambda x: np.exp(-x) * 2 + 1, optimize=False)
    inputs = [to_device(f32([n])) for n in range(5)]
    results = [step(inputs[0], stream=CU_STREAM_PER_THREAD)]
    with ThreadPoolExecutor(1) as other:
        results.append(other.submit(step, inputs[1], stream=CU_STREAM_PER_THREAD).result())
    handles = []
    for x in inputs[2:]:
        stream = new_stream()
        results.append(step(x, stream=stream.value))
        handles.append(stream.value)
        del stream
    assert len(set(handles)) < len(handles)
    expected = [np.exp(-f32([n])) * 2 + 1 for n in range(5)]
    assert_same([result.copy_to_host() for result in results], expected, 1e-6)


@pytest.mark.simulator
def test_a_warm_call_waits_for_producers_and_consumers_wait_for_it(simulator, forbid_python):
    gpu, streams, ones = (
        driver().gpu("cuda:0"),
        [new_stream() for _ in range(3)],
        tl.pinned_empty(4),
    )
    _, y, out = arrays = [to_device(np.zeros(4)) for _ in range(3)]
    views = [View(a, (4,), stream=s.value) for a, s in zip(arrays, streams, strict=True)]
    add = tl.jit(plus)
    add(views[0], views[1], out=views[2])
    forbid_python()
    ones.fill(1)
    gate, address = simulator.hold(streams[1].value), y.__cuda_array_interface__["data"][0]
    gpu.call(DriverFunction.cuMemcpyAsync, address, ones.ctypes.data, 32, streams[1].value)
    add(views[0], views[1], out=views[2])
    simulator.streams.run_all_that_can()
    gate.passed, out.stream = True, streams[2].value
    assert out.copy_to_host().tolist() == [1] * 4


def test_an_executable_in_a_cycle_waits_for_its_calls_before_its_memory_goes():
    class Model:
        def __init__(self):
            self.scale = 2
            self.step = tl.jit(lambda x: np.exp(x) * self.scale, optimize=False)

    model = Model()
    result, watch = model.step(to_device(X)), weakref.ref(model)
    del model
    gc.collect()
    assert watch() is None
    assert_same(result.copy_to_host(), np.exp(X) * 2, 1e-6)
