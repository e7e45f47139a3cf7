"""The gates that need a GPU. Each side waits for its work before its time is taken."""

import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, floats

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@cuda.jit
def decay(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * np.float32(0.99) + np.float32(0.01)


def waited(function, calls):
    def run():
        for _ in range(calls):
            function()
        cuda.synchronize()

    return run


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_100_small_user_kernels(gate):
    step = tl.kernel(decay, outputs=tl.like, launch=lambda x: (1, 256))

    @tl.jit
    def chain(x):
        for _ in range(100):
            x = step(x)
        return x

    # Numba's own arrays and a configured launcher are the peer's fastest way.
    x, spare, result, out = (cuda.to_device(floats(256)) for _ in range(4))
    launch = decay[1, 256]

    def from_python():
        source = x
        for _ in range(50):
            launch(source, spare)
            launch(spare, result)
            source = result

    from_python()
    assert_same(chain(x, out=out).copy_to_host(), result.copy_to_host())
    gate.compare(
        waited(lambda: chain(x, out=out), 20), waited(from_python, 20), at_most=1 / 10, per=20
    )


def test_batched_device_copy(gate, cupy):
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
