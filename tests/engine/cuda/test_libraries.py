"""CuPy's and PyTorch's arrays and streams."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats

pytestmark = pytest.mark.gpu

X = floats(50, 70)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def step(x, y):
    return x * 2 + y, x > 0


def test_results_have_the_type_of_the_first_device_input(cupy, torch):
    executable, ours, theirs = tl.jit(step), cupy.asarray(X), torch.from_numpy(X).cuda()
    expected = list(step(X, X))
    assert_same([result.get() for result in executable(ours, theirs)], expected)
    assert_same([result.cpu().numpy() for result in executable(theirs, ours)], expected)
    assert_same([result.get() for result in executable(torch.from_numpy(X), ours)], expected)
    assert_same([r.cpu().numpy() for r in executable(theirs.T[1:], 1.0)], list(step(X.T[1:], 1.0)))
    assert executable(ours[:0], 1.0)[0].shape == (0, 70)


def test_a_dlpack_tensor_is_updated_where_it_is(torch):
    class Exporter:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def bump(x):
        x += 1

    tensor = torch.from_numpy(X).cuda()
    tl.jit(bump)(Exporter(tensor.T))
    assert_same(tensor.cpu().numpy(), X + 1)


def test_a_tensor_that_needs_gradients_is_refused(torch):
    with pytest.raises(tl.ThunklineError, match="detach"):
        tl.jit(step)(torch.ones(3, device="cuda", requires_grad=True), 1.0)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_late_producers_stream_is_respected(torch, options, elsewhere):
    add_one, x = tl.jit(lambda x: x + 1, **options), torch.zeros(1000, device="cuda")
    producer, other = torch.cuda.Stream(), torch.cuda.Stream()
    add_one(x)
    for _ in range(3):
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(50_000_000)
            x.fill_(1)
            result = add_one(x, stream=other if elsewhere else None)
        with torch.cuda.stream(other if elsewhere else producer):
            assert (result.cpu() == 2).all()


def test_a_held_stream_keeps_its_staging_and_the_calls_return(cupy, torch, options):
    add_one, stream = tl.jit(lambda x: x + 1, device="cuda", **options), torch.cuda.Stream()
    outs, x = [cupy.zeros(9, np.float32) for _ in range(2)], np.ones(9, np.float32)
    for _ in range(3):  # The first round allocates, which may wait.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
        for value, out in enumerate(outs, 1):
            x.fill(value)
            add_one(x, out=out, stream=stream)
        is_running = not stream.query()
        stream.synchronize()
        assert [out.get().tolist() for out in outs] == [[2] * 9, [3] * 9]
    assert is_running


def test_a_cupy_stream_carries_a_chain_of_calls(cupy):
    add_one = tl.jit(lambda x: x + 1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(1 << 20)
        for turn in range(100):
            x = add_one(x, stream=stream if turn % 2 else None) * 1
        assert (x.get() == 100).all()
