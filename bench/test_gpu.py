"""The gates that need a GPU. Each side waits for its work before its time is taken."""

import functools
import itertools

import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, floats, minilm, softmax

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@cuda.jit
def decay(x, rate, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * rate + np.float32(0.01)


def waited(function, calls):
    def run():
        for _ in range(calls):
            function()
        cuda.synchronize()

    return run


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("scalar", ["the same", "a new"])
def test_100_small_user_kernels(gate, monkeypatch, scalar):
    """100 small user kernels, beside launching them from Python."""
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # numba-cuda looks it up.
    step = tl.kernel(decay, outputs=lambda x, rate: tl.like(x), launch=lambda x, rate: (1, 256))
    rates = itertools.cycle(np.linspace(0.9, 0.99, 7 if scalar == "a new" else 1, dtype="f4"))

    @tl.jit
    def chain(x, rate):
        for _ in range(100):
            x = step(x, rate)
        return x

    # Numba's own arrays and a configured launcher are the peer's fastest way.
    x, spare, result, out = (cuda.to_device(floats(256)) for _ in range(4))
    launch = decay[1, 256]

    def from_python(rate):
        source = x
        for _ in range(50):
            launch(source, rate, spare)
            launch(spare, rate, result)
            source = result

    from_python(rate := next(rates))
    assert_same(chain(x, rate, out=out).copy_to_host(), result.copy_to_host())
    ours, peer = lambda: chain(x, next(rates), out=out), lambda: from_python(next(rates))
    gate.compare(waited(ours, 20), waited(peer, 20), at_most=1 / 10, per=20)


def test_batched_device_copy(gate, cupy):
    """4,096 ranges of 64 KiB on the device, beside one contiguous copy."""
    count, size, generator = 4096, 64 << 10, np.random.default_rng(0)
    source = cupy.arange(count * size // 4, dtype=np.int32).reshape(count, -1)
    target, spare = cupy.empty_like(source), cupy.empty_like(source)
    order = generator.permutation(count)
    ranges = order * size, np.arange(count) * size, np.full(count, size)

    def contiguous():
        spare.data.copy_from_device_async(source.data, source.nbytes)

    batched = waited(lambda: tl.copy_ranges(target, source, *ranges), 50)
    gate.compare(batched, waited(contiguous, 50), at_most=1 / 0.85, per=50)
    assert (target[cupy.asarray(order)] == source).all()


def test_256_host_tensors_to_the_device(gate, cupy):
    """256 host tensors of 1 KiB to the device, beside a copy each."""
    tensors = [floats(256, seed=seed) for seed in range(256)]
    total, separate = cupy.empty(256, np.float32), cupy.empty((256, 256), np.float32)
    # Ours also sums them there, since a graph uploads only what it uses.
    upload, rows = tl.jit(lambda *tensors: sum(tensors), device="cuda"), list(separate)

    def one_by_one():
        for row, tensor in zip(rows, tensors, strict=True):
            row.set(tensor)

    batched = waited(lambda: upload(*tensors, out=total), 20)
    gate.compare(batched, waited(one_by_one, 20), at_most=1 / 10, per=20)
    assert_same(total.get(), separate.sum(0).get(), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("batch", [1, 32])
def test_minilm_at_128_tokens(gate, batch, dtype):
    """MiniLM with random weights, beside eager PyTorch."""
    torch = pytest.importorskip("torch")
    weights = minilm.random_weights(dtype)
    ids = np.random.default_rng(0).integers(0, minilm.VOCABULARY, (batch, 128))
    mask = np.where(np.arange(128) < 100, 0, -1e4).astype(dtype).reshape(1, 1, 1, -1)
    inputs = [torch.from_numpy(x).cuda() for x in (ids, mask)]
    ours = functools.partial(tl.jit(minilm.in_numpy(weights)), *inputs)
    peer = functools.partial(minilm.in_pytorch(weights, "cuda"), *inputs)
    assert_same(ours().cpu().numpy(), peer().cpu().numpy(), 5e-2 if dtype == "float16" else 1e-3)
    gate.compare(waited(ours, 20), waited(peer, 20), at_most=1, per=20)


def five_points(u):
    return 0.2 * (u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1])


def sweeps(a, b):
    for _ in range(50):
        b[1:-1, 1:-1] = five_points(a)
        a[1:-1, 1:-1] = five_points(b)


@pytest.mark.parametrize(("side", "faster"), [(256, 10), (4096, 3)])
def test_100_sweeps_of_the_five_point_stencil(gate, cupy, side, faster):
    """100 sweeps of a five-point stencil, beside CuPy."""
    own, theirs = ([cupy.asarray(floats(side, side)) for _ in "ab"] for _ in range(2))
    ours, peer = functools.partial(tl.jit(sweeps), *own), functools.partial(sweeps, *theirs)
    waited(ours, 1)(), peer()
    assert_same(own[0].get(), theirs[0].get(), 1e-4)
    gate.compare(waited(ours, 2), waited(peer, 2), at_most=1 / faster, per=2)


#: With the number of whole arrays that each must read or write. A copy has two.
STREAMING = {
    "sum": (lambda x, y: x.sum(), 1),
    "column-sums": (lambda x, y: x.sum(0), 1),
    "softmax": (lambda x, y: softmax(x), 2),
    "axpy": (lambda x, y: 3 * x + y, 3),
}


@pytest.mark.parametrize("name", STREAMING)
def test_bandwidth_on_256_mib(gate, cupy, name):
    """A streaming op on 256 MiB, beside a device copy."""
    function, arrays = STREAMING[name]
    x, y = (cupy.asarray(floats(1 << 16, 1 << 10, seed=seed)) for seed in range(2))
    executable, spare = tl.jit(function), cupy.empty_like(x)
    out = executable(x, y)
    assert_same(out.get(), function(x.astype("f8"), y).get().astype("f4"), 1e-3)
    ours = waited(lambda: executable(x, y, out=out), 50)
    copy = waited(lambda: spare.data.copy_from_device_async(x.data, x.nbytes), 50)
    gate.compare(ours, copy, at_most=arrays / 2 / 0.8, per=50)
