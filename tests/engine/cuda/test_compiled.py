"""What only compiled kernels show. They run on a GPU, or as PTX on the CPU."""

import dataclasses

import numpy as np
import pytest
from numba import cuda, types

import thunkline as tl
from support import assert_same, check, floats, i64, minilm, softmax
from support.devices import on_gpu_alone, to_device
from thunkline.engine.cuda import ranges
from thunkline.engine.cuda.driver import is_simulated
from thunkline.engine.native.routines import kernel_module
from thunkline.errors import DeviceError, InputError
from thunkline.jit_kernels.compiler.intrinsics import primitive

compiled = pytest.mark.compiled


def kernel(*launch, **options):
    def decorate(function):
        declare = tl.kernel(outputs=lambda x: tl.like(x), launch=lambda x: launch)
        return declare(cuda.jit(function, **options))

    return decorate


def skewed_copy_is_right():
    source = np.arange(200, dtype=np.uint8)
    target = to_device(np.zeros_like(source))
    tl.copy_ranges(target, to_device(source), [16], [3], [150])
    return np.array_equal(target.copy_to_host()[16:166], source[3:153])


@compiled
def test_a_copy_that_is_out_of_step():
    assert skewed_copy_is_right()


@pytest.mark.parametrize("code", ["python", pytest.param("compiled", marks=compiled)])
def test_a_fault_in_an_intrinsic_is_seen_only_in_compiled_code(monkeypatch, code):
    if (code == "python") != is_simulated():
        pytest.skip("needs Numba's simulator")

    @primitive(types.int64)
    def funnel(builder, low: "Word", high: "Word", bits: "Word"):  # noqa: F821
        return builder.lshr(low, bits)

    planted = dataclasses.replace(ranges.RANGES_IMAGE, content="planted", shareable=False)
    monkeypatch.setattr(kernel_module("cuda.primitives"), "funnel", funnel)
    monkeypatch.setattr(ranges, "RANGES_IMAGE", planted)
    assert skewed_copy_is_right() == (code == "python")


@compiled
def test_generated_loops_with_whole_blocks():
    def function(x, ids):
        counts = np.zeros(7, np.float32)
        np.add.at(counts, ids, x[0])
        return softmax(x.T[1:] * 2), x.sum(), counts

    on_gpu_alone(function, floats(70, 301), np.arange(301) % 7, tolerance=1e-4)


@pytest.mark.slow
@compiled
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float16, 0.1)])
def test_minilm(dtype, tolerance):
    encode = minilm.in_numpy(minilm.random_weights(dtype))
    given = np.arange(2 * 19).reshape(2, 19) * 801, np.zeros((2, 1, 1, 19), dtype)
    assert_same(tl.jit(encode, device="cuda")(*given), tl.jit(encode)(*given), tolerance)


def test_shuffles():
    @kernel(1, 40)
    def shuffled(x, out):
        i = cuda.threadIdx.x
        mask = 0xFFFFFFFF if i < 32 else 0xFF
        out[0, i] = cuda.shfl_sync(mask, x[0, i], 3)
        out[1, i] = cuda.shfl_xor_sync(mask, x[0, i], 5)
        out[2, i] = cuda.shfl_up_sync(mask, x[0, i], 2)
        if i < 32:
            out[3, i] = cuda.shfl_down_sync(mask, x[0, i], 30)
        else:
            out[3, i] = i

    i = np.arange(40)
    expected = [i // 32 * 32 + 3, i ^ 5, np.where(i % 32 < 2, i, i - 2), np.where(i < 2, i + 30, i)]
    assert_same(shuffled(np.tile(i, (4, 1))), i64(expected))


@compiled
def test_votes_atomics_and_both_kinds_of_shared_memory():
    @kernel(3, 64, 64 * 8)
    def tally(x, out):
        i, block = cuda.threadIdx.x, cuda.blockIdx.x
        most, values = cuda.shared.array(1, np.int64), cuda.shared.array(0, np.int64)
        most[0], values[i] = 0, x[block, i]
        odd = cuda.syncthreads_count(x[block, i] & 1)
        cuda.atomic.max(most, 0, values[63 - i])
        votes = cuda.popc(cuda.ballot_sync(0xFFFFFFFF, x[block, i] > 50))
        cuda.syncthreads()
        out[block, i] = values[63 - i] + 100 * most[0] + 10**4 * odd + 10**6 * votes

    x = np.random.default_rng(0).integers(0, 100, (3, 64))
    votes = (x > 50).reshape(3, 2, 32).sum(2).repeat(32, 1)
    each = 100 * x.max(1) + 10**4 * (x & 1).sum(1)
    assert_same(tally(x), x[:, ::-1] + each[:, None] + 10**6 * votes)


@compiled
@pytest.mark.simulator
def test_a_missing_barrier_shows():
    @kernel(1, 64)
    def racing(x, out):
        i, values = cuda.threadIdx.x, cuda.shared.array(64, np.int64)
        values[i] = x[i]
        out[i] = values[63 - i]

    assert racing(np.arange(64)).tolist() != list(range(63, -1, -1))


@compiled
@pytest.mark.simulator
def test_an_access_outside_all_memory_shows(simulator):
    @kernel(1, 1)
    def straying(x, out):
        out[1 << 40] = x[0]

    with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*in no allocation"):
        straying(np.arange(4))


@compiled
def test_a_launch_is_held_to_the_kernels_own_shared_memory_and_bounds():
    @tl.kernel(outputs=lambda x, *sizes: tl.like(x), launch=lambda x, *sizes: (1, *sizes))
    @cuda.jit(launch_bounds=128)
    def staged(x, threads, shared, out):
        values = cuda.shared.array(5120, np.float64)
        values[threads] = x[0]
        out[0] = values[threads - shared * 0]

    x, most = np.ones(1), ranges.driver().gpu("cuda:0").most_shared_bytes - 5120 * 8
    assert_same(staged(x, 128, most), x)
    with pytest.raises(InputError, match=f"at most {most} bytes of shared memory, got {most + 8}"):
        staged(x, 128, most + 8)
    with pytest.raises(InputError, match=r"at most 128 threads in a block.*got 160"):
        staged(x, 160, 0)


@pytest.mark.slow
@compiled
def test_a_launch_is_held_to_the_kernels_registers():
    @tl.kernel(outputs=lambda x, threads: tl.like(x), launch=lambda x, threads: (1, threads))
    @cuda.jit
    def hungry(x, threads, out):
        sums = cuda.local.array(48, np.float64)
        for k in range(48):
            sums[k] = 0
        for step in range(len(x)):
            for k in range(48):
                sums[k] += x[step] * (k + sums[47 - k])
        for k in range(48):
            out[k] = sums[k]

    assert_same(hungry(np.zeros(48), 32), np.zeros(48))
    with pytest.raises(InputError, match=r"threads in a block, for this kernel's registers"):
        hungry(np.zeros(48), 1024)


def test_a_sum_of_many_arrays_of_many_axes_is_cut_to_fit_its_launches():
    shapes = ([2 if axis == n % 3 else 1 for axis in range(20)] for n in range(30))
    arrays = [floats(*shape, seed=n) for n, shape in enumerate(shapes)]
    check(lambda *xs: sum(xs[1:], xs[0]), *arrays, device="cuda", tolerance=1e-5)
