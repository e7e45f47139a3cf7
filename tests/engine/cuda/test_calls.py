"""Calls on a GPU: kernels, device arrays, streams, graphs and failures."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, check, f32, floats, i64, softmax
from support.devices import View, to_device
from support.random_graphs import check_random_graph
from thunkline.engine.cuda.driver import driver, is_simulated
from thunkline.jit_kernels.layouts.nvidia import DriverFunction
from thunkline.jit_kernels.layouts.submission import MOST_UPLOADING

X, Y = floats(5, 7), floats(5, 7, seed=1)
#: Large enough on a GPU for many blocks, and small enough for the simulator.
LONG = 50 if is_simulated() else 5003


def raises(message):
    return pytest.raises(tl.ThunklineError, match=message)


def assigned(x, y):
    x[1:, ::2] += y[:-1, ::2]
    return x.T[::-1].copy()


EXPRESSIONS = {
    "arithmetic": lambda x, y: (np.tanh(x) * np.exp(y) - np.sqrt(abs(x)), x // y, np.sin(x) ** 2),
    "selection": lambda x, y: (
        np.where((x > 0) & (y < 1), x, -y),
        np.floor(x * 9).astype(np.int8) % 3,
    ),
    "reductions": lambda x, y: (x.sum(), x.max(0), (x > y).any(1), x.argmax(1), x.var(1)),
    "softmax": lambda x, y: softmax(x + y[0]),
    "products": lambda x, y: (x @ y.T, x[0] @ y.T, np.stack([x, y]) @ y.T),
    "gather": lambda x, y: (x[(y[:, 0] > 0).astype(np.int64)], x[:, [6, -7]]),
    "copies": lambda x, y: (np.concatenate([x, y[:, ::-1]], 1), np.pad(x, 1), np.zeros_like(y)),
    "mutation": assigned,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_built_in_kernels_match_numpy(name, options, forbid_compiling):
    executable = check(EXPRESSIONS[name], X, Y, device="cuda", tolerance=1e-5, **options)
    assert all("CPU" not in task.place for task in executable.explain(X, Y).tasks)
    forbid_compiling()
    check(
        EXPRESSIONS[name],
        floats(3, LONG),
        floats(3, LONG, seed=1),
        executable=executable,
        tolerance=1e-3,
    )


def test_a_transformer_layer_stays_on_the_device():
    width, length = (4, 3) if is_simulated() else (128, 77)
    table, weights = floats(9, width), [floats(width, width, seed=n) / width**0.5 for n in range(5)]

    def encoder(ids, mask):
        x = tl.ops.layer_norm(tl.ops.take(table, ids, 0), table[0], table[1])
        q, k, v = ((x @ w).reshape(2, -1, 2, width // 2).swapaxes(1, 2) for w in weights[:3])
        mixed = tl.ops.softmax(q @ k.mT / 2 + mask[:, None, None]) @ v
        x = tl.ops.layer_norm(x + mixed.swapaxes(1, 2).reshape(x.shape) @ weights[3])
        return tl.ops.gelu(x @ weights[4])

    inputs = np.arange(2 * length).reshape(2, -1) % 9, floats(2, length)
    executable = tl.jit(encoder, device="cuda")
    assert_same(executable(*inputs), tl.jit(encoder)(*inputs), 1e-4)
    names = [task.name for task in executable.explain(*inputs).tasks]
    assert [names.count("download"), sum("waits" in name for name in names)] == [1, 1]


def test_an_op_without_a_cuda_kernel_runs_on_the_cpu_and_explain_says_so():
    executable = check(lambda x, y: np.sort(x * 2) + y, X, Y, device="cuda")
    assert "on the CPU for lack of a kernel on cuda:0" in str(executable.explain(X, Y))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_over_all_devices_match_the_cpu(seed):
    check_random_graph(seed)


@cuda.jit(device=True)
def bin_of(value, scale):
    return min(int(abs(value) * scale), 7)


@tl.kernel(inplace="counts", launch=lambda x, scale, counts: ((x.size + 7) // 8, 8))
@cuda.jit
def histogram(x, scale, counts):
    local = cuda.shared.array(8, np.int32)
    local[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    if cuda.grid(1) < x.size:
        cuda.atomic.add(local, bin_of(x[cuda.grid(1)], scale), 1)
    cuda.syncthreads()
    cuda.atomic.add(counts, cuda.threadIdx.x, local[cuda.threadIdx.x])


@tl.kernel(outputs=lambda x, amount: tl.like(x))
@cuda.jit
def shifted(x, amount, out):
    row, column = cuda.grid(2)
    if row < x.shape[0] and column < x.shape[1]:
        out[row, column] = x[row, column] + amount


def test_a_users_kernel_with_shared_memory_atomics_and_a_launch_rule(options, forbid_compiling):
    executable = tl.jit(
        lambda x, scale, counts: histogram(x * 2, scale, counts), device="cuda", **options
    )
    for size, scale in (20, 1.0), (20, 2.5), (0, 1.0), (LONG, 0.5):
        x, counts = floats(size), np.ones(8, np.int32)
        executable(x, scale, counts)
        bins = np.minimum((abs(x * 2).astype(float) * scale).astype(int), 7)
        assert counts.tolist() == (np.bincount(bins, minlength=8) + 1).tolist()
        forbid_compiling()


def test_numbas_launch_syntax_and_a_scalar_computed_on_the_device():
    executable = tl.jit(lambda x: shifted[(x.shape[0], 2), (1, 4)](x, x.max()))
    assert_same(executable(to_device(X)).copy_to_host(), X + X.max())
    assert_same(shifted[5, (1, 7)](X, np.float32(2)), X + 2)


def test_a_bad_launch_is_refused():
    with raises(r"expected kernel\[grid, block\]"):
        shifted(X, 1.0)
    with raises("block of 1 to 1024 threads, got 2048"):
        shifted[1, (64, 32)](X, 1.0)
    with raises("block of at most 64 along z, got 128"):
        shifted[1, (1, 1, 128)](X, 1.0)
    with raises("grid of at most 65535 along y, got 65536"):
        shifted[(1, 1 << 16), 1](X, 1.0)
    with raises(r"at most \d+ bytes of shared memory, got 1048576"):
        shifted[1, 1, 0, 1 << 20](X, 1.0)


def test_a_kernel_may_have_more_than_48_kib_of_shared_memory():
    assert_same(shifted[5, (1, 7), 0, 60 << 10](X, np.float32(2)), X + 2)


def test_device_inputs_give_device_results_without_copies(options):
    executable, x = tl.jit(lambda x, y: (x + y, x.sum(0)), **options), to_device(X)
    assert_same([r.copy_to_host() for r in executable(x, Y)], [X + Y, X.sum(0)])
    flows = sorted(copy.flow for copy in executable.explain(x, Y).copies if copy.flow)
    assert flows == ["resident", "spilled"]
    out = np.empty_like(X), to_device(X[0])
    assert executable(Y, x, out=out) is out
    assert_same((out[0], out[1].copy_to_host()), (X + Y, Y.sum(0)))


def test_device_arrays_may_be_strided_misaligned_read_only_or_overlap_out(options):
    add_one, base = tl.jit(lambda x: x + 1, **options), to_device(X)
    by_kernel = tl.jit(lambda x: shifted[x.shape[0], (1, 8)](x, 1), **options)
    odd = to_device(np.frombuffer(b"\0" + X.tobytes(), np.uint8))
    views = [
        (View(base, (7, 5), strides=(4, 28)), X.T),
        (View(base, (4, 7), offset=28, read_only=True), X[1:]),
        (View(base, (5, 7), offset=112, strides=(-28, 4)), X[::-1]),
        (View(odd, (5, 7), np.float32, offset=1), X),
    ]
    for view, expected in views * 3:
        assert_same([f(view).copy_to_host() for f in (add_one, by_kernel)], [expected + 1] * 2)
    tl.jit(lambda x: x[::-1] * 2, **options)(base, out=base)
    assert_same(base.copy_to_host(), X[::-1] * 2)
    with raises("read-only"):
        add_one(X[1:], out=views[1][0])


def test_an_updated_device_array_is_returned_itself():
    def accumulate(total, x):
        total += x
        return total

    executable, total = tl.jit(accumulate), to_device(X)
    for _ in range(3):
        assert executable(total, Y) is total
    assert_same(total.copy_to_host(), X + Y + Y + Y)


@pytest.mark.numba_device
def test_the_simulators_or_numbas_own_arrays_go_in_and_out():
    x = cuda.to_device(X)
    result = tl.jit(lambda x: x * 2)(x)
    assert type(result) is type(x)
    assert_same(result.copy_to_host(), X * 2)


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_host_tensors_come_in_through_dlpack():
    assert_same(tl.jit(lambda x: -x)(Exporter(X.T)), -X.T)


def test_a_host_tensor_is_updated_in_place_through_dlpack():
    def double(x):
        x *= 2

    x = X.copy()
    tl.jit(double)(Exporter(x))
    assert_same(x, 2 * X)


@pytest.mark.simulator
def test_device_tensors_come_in_through_dlpack(simulator):
    memory = to_device(X)
    address = memory.__cuda_array_interface__["data"][0]
    exporter = Exporter(
        np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), X.shape).T
    )
    export = exporter.__dlpack__
    exporter.__dlpack__, exporter.__dlpack_device__ = lambda stream: export(), lambda: (2, 0)
    assert_same(tl.jit(lambda x: -x)(exporter).copy_to_host(), -X.T)
    assert simulator.calls["H2D"] == 0


def test_a_host_input_is_read_afresh_on_each_replay(options):
    double, x = tl.jit(lambda x: 2 * x, device="cuda", **options), f32([0])
    results = []
    for x[0] in 1, 2, 3:
        results.append(double(x))
    assert_same([*results, double(f32([4]))], [f32([2]), f32([4]), f32([6]), f32([8])])


@pytest.mark.simulator
def test_calls_do_not_wait_and_staging_is_not_reused_too_early(options, simulator):
    add_one, stream = (
        tl.jit(lambda x: x + 1, device="cuda", **options),
        driver().gpu("cuda:0").new_stream(),
    )
    x, outs = np.ones(9, np.float32), [to_device(np.zeros(9, np.float32)) for _ in range(2)]
    gate = simulator.hold(stream.value)
    for out in outs:
        add_one(x, out=out, stream=stream.value)
        x += 1
    simulator.streams.run_all_that_can()
    assert not any(out.copy_to_host().any() for out in outs)
    gate.passed = True
    add_one.synchronize()
    assert [out.copy_to_host().tolist() for out in outs] == [[2] * 9, [3] * 9]


@pytest.mark.simulator
@pytest.mark.parametrize("seed", range(6))
def test_a_producers_stream_is_respected(options, simulator, seed):
    gpu, ones = driver().gpu("cuda:0"), tl.pinned_empty(9, np.float32)
    producer, other, x = gpu.new_stream(), gpu.new_stream(), to_device(np.zeros(9, np.float32))
    ones.fill(1)
    simulator.streams.random.seed(seed)
    gate = simulator.hold(producer.value)
    gpu.call(
        DriverFunction.cuMemcpyAsync,
        x.__cuda_array_interface__["data"][0],
        ones.ctypes.data,
        36,
        producer.value,
    )
    add_one = tl.jit(lambda x: x + 1, **options)
    result = add_one(View(x, (9,), stream=producer.value), stream=other.value)
    simulator.streams.run_all_that_can()
    gate.passed = True
    assert result.copy_to_host().tolist() == [2] * 9


def test_a_loop_of_calls_that_upload_holds_few_frames():
    step, x = tl.jit(lambda x, dt: x + dt), to_device(np.zeros(30))
    for dt in range(30):
        step(x, np.full(30, float(dt)), out=x)
    step.synchronize()
    assert x.copy_to_host().tolist() == [435] * 30
    assert len(step._async_calls._lanes["cuda:0"]._lanes) <= MOST_UPLOADING


@pytest.mark.simulator
def test_a_constant_is_uploaded_once(simulator):
    y = tl.constant(Y)
    executable = tl.jit(lambda x: x + y, device="cuda")
    for x in X, X[0], X:
        assert_same(executable(x), x + Y)
    assert simulator.calls["cuMemcpy"] == 1


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cuMemAlloc", 2),
        ("cuMemHostAlloc", 2),
        ("cuGraphAddKernelNode", 701),
        ("cuGraphInstantiateWithFlags", 1),
        ("cuGraphLaunch", 1),
    ],
)
def test_a_failure_that_is_not_sticky_is_an_error_and_the_next_call_is_right(
    simulator, function, status
):
    executable = tl.jit(lambda x: (np.exp(x).max(0), -x[0]), device="cuda")
    executable(X)
    large = floats(9000, 2)
    simulator.injected[function] = [status]
    with raises(f"cannot give|\\({status}\\)"):
        executable(large)
    assert_same(executable(large), (np.exp(large).max(0), -large[0]), 1e-4)


def test_a_bad_index_is_raised_at_the_next_wait():
    take, bad, good = tl.jit(lambda x, i: x[i], device="cuda"), i64([1, 5]), i64([1, -5])
    with raises(r"getitem at .*index 5 is out of range for an axis of size 5"):
        take(X, bad)
    assert_same(take(X, good), X[good])
    take(to_device(X), bad)
    with raises("index 5 is out of range"):
        take.synchronize()
    assert_same(take(to_device(X), good).copy_to_host(), X[good])


def test_concurrent_calls_are_each_as_if_alone(options):
    step = tl.jit(lambda x: x * 2 + x.sum(0), device="cuda", **options)

    def calls(rows):
        x = np.round(floats(rows, 3) * 5)
        for turn in range(10 if is_simulated() else 1000):
            result = step(to_device(x)).copy_to_host() if turn % 5 == 0 else step(x)
            assert_same(result, x * 2 + x.sum(0))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(calls, [1, 2, 5, 9]))


def test_a_call_on_the_cpu_takes_no_stream():
    with raises("has no stream"):
        tl.jit(lambda x: x)(X, stream=1)
    with raises("expected a CUDA stream"):
        tl.jit(lambda x: x, device="cuda")(X, stream="fast")
