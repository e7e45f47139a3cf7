"""What the engine assumes of a driver. The real and the simulated one must both pass."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thunkline as tl
from support import run_python
from thunkline.engine.cuda import images
from thunkline.engine.cuda.driver import driver
from thunkline.engine.native.loader import address_of
from thunkline.jit_kernels.layouts import nvidia
from thunkline.jit_kernels.layouts.gpu import CLEAN
from thunkline.jit_kernels.layouts.nvidia import DriverFunction

SIZE = 4096


@pytest.fixture
def gpu():
    with driver().gpu("cuda:0").current():
        yield driver().gpu("cuda:0")


def pinned(value):
    array = tl.pinned_empty(SIZE, np.uint8)
    array.fill(value)
    return array


def address(item):
    return item.ctypes.data if isinstance(item, np.ndarray) else item.value


def copy(gpu, target, source, stream):
    gpu.call(DriverFunction.cuMemcpyAsync, address(target), address(source), SIZE, stream.value)


def test_a_stream_runs_in_order_and_an_event_orders_another(gpu):
    first, second, event, memory = (
        gpu.new_stream(),
        gpu.new_stream(),
        gpu.new_event(),
        gpu.allocate(SIZE),
    )
    source, target = pinned(7), pinned(0)
    copy(gpu, memory, source, first)
    gpu.call(DriverFunction.cuEventRecord, event.value, first.value)
    gpu.call(DriverFunction.cuStreamWaitEvent, second.value, event.value, 0)
    copy(gpu, target, memory, second)
    gpu.call(DriverFunction.cuStreamSynchronize, second.value)
    assert (target == 7).all()
    assert gpu.driver.attempt(DriverFunction.cuEventQuery, event.value) == 0
    assert gpu.driver.device_of(memory.value + 5) == "cuda:0"


def copy_node(target, source):
    node = np.zeros(1, nvidia.CUDA_MEMCPY3D)
    node["srcMemoryType"] = node["dstMemoryType"] = nvidia.CU_MEMORYTYPE_UNIFIED
    node["dstDevice"], node["srcDevice"] = address(target), address(source)
    node["WidthInBytes"], node["Height"], node["Depth"] = SIZE, 1, 1
    return node


def capture(gpu, stream, *copies):
    graph = ctypes.c_int64()
    gpu.call(DriverFunction.cuStreamBeginCapture, stream.value, 2)
    for target, source in copies:
        copy(gpu, target, source, stream)
    gpu.call(DriverFunction.cuStreamEndCapture, stream.value, ctypes.addressof(graph))
    return graph.value


def test_a_graphs_nodes_take_new_parameters_which_earlier_launches_do_not_see(gpu):
    stream, memory, get = gpu.new_stream(), gpu.allocate(SIZE), gpu.driver.get
    ones, twos, first, second = pinned(1), pinned(2), pinned(0), pinned(0)
    graph, before, after = (
        get(DriverFunction.cuGraphCreate, 0),
        *(copy_node(memory, x) for x in (ones, twos)),
    )
    upload = get(DriverFunction.cuGraphAddMemcpyNode, graph, 0, 0, address(before), gpu.context)
    earlier, child = np.array([upload]), capture(gpu, stream, (first, memory))
    download = get(DriverFunction.cuGraphAddChildGraphNode, graph, address(earlier), 1, child)
    executable = get(DriverFunction.cuGraphInstantiateWithFlags, graph, 0)
    set_child = DriverFunction.cuGraphExecChildGraphNodeSetParams, executable, download

    gpu.call(DriverFunction.cuGraphLaunch, executable, stream.value)
    gpu.call(
        DriverFunction.cuGraphExecMemcpyNodeSetParams,
        executable,
        upload,
        address(after),
        gpu.context,
    )
    gpu.call(*set_child, capture(gpu, stream, (second, memory)))
    gpu.call(DriverFunction.cuGraphLaunch, executable, stream.value)
    gpu.call(DriverFunction.cuStreamSynchronize, stream.value)
    assert (first[-1], second[-1]) == (1, 2)
    assert gpu.driver.attempt(*set_child, capture(gpu, stream, (first, memory), (second, memory)))


def test_the_legacy_stream_cannot_be_captured(gpu):
    assert gpu.driver.attempt(DriverFunction.cuStreamBeginCapture, 1, 2) == 900


def test_only_its_id_tells_a_stream_from_all_others(gpu):
    def id_of(stream):
        result = ctypes.c_int64()
        gpu.call(DriverFunction.cuStreamGetId, stream, ctypes.addressof(result))
        return result.value

    def of_a_new_stream():
        stream = gpu.new_stream()
        return id_of(stream.value)

    with ThreadPoolExecutor(1) as other:
        theirs = other.submit(id_of, nvidia.CU_STREAM_PER_THREAD).result()
    assert (
        len({theirs, id_of(nvidia.CU_STREAM_PER_THREAD), of_a_new_stream(), of_a_new_stream()}) == 4
    )


@pytest.mark.parametrize(
    ("grid", "block", "shared"),
    [
        ((1, 1 << 16, 1), (1, 1, 1), 0),
        ((1, 1, 1), (1, 1, 128), 0),
        ((1, 1, 1), (64, 32, 1), 0),
        ((1, 1, 1), (1, 1, 1), (48 << 10) + 1),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(gpu, grid, block, shared):
    words = np.zeros(3, np.int64)
    pointers = address(words) + 8 * np.arange(3)
    function = address_of(images.GpuKernel(images.built_in("memcpy", "clean", CLEAN, 2), gpu))

    def launch(*sizes):
        return gpu.driver.attempt(
            DriverFunction.cuLaunchKernel, function, *sizes, 1, address(pointers), 0
        )

    assert [launch(*grid, *block, shared), launch(*[1] * 6, 0)] == [1, 0]


def test_a_failed_allocation_is_not_sticky(gpu):
    with pytest.raises(tl.errors.OutOfMemoryError, match="cuda:0 cannot give"):
        gpu.allocate(1 << 50)
    assert gpu.allocate(SIZE).value


@pytest.mark.simulator
def test_the_simulator_defers_work_and_poisons_memory(gpu, simulator):
    first, second, memory, source, target = (
        gpu.new_stream(),
        gpu.new_stream(),
        gpu.allocate(SIZE),
        pinned(7),
        pinned(0),
    )
    outcomes = set()
    for seed in range(12):
        simulator.streams.random.seed(seed)
        memory = gpu.allocate(SIZE)
        copy(gpu, memory, source, first)
        copy(gpu, target, memory, second)  # The wait is missing.
        for stream in second, first:
            gpu.call(DriverFunction.cuStreamSynchronize, stream.value)
        outcomes.add(int(target[0]))
    assert outcomes == {7, 0xFF}


@pytest.mark.numba_device
def test_a_sticky_error_is_reported_now_and_on_every_later_call():
    script = """
        import numpy as np, thunkline as tl
        from numba import cuda

        @tl.kernel(inplace="x", launch=lambda x: (1, 1))
        @cuda.jit
        def wild(x):
            x[1 << 40] = 1

        double = tl.jit(lambda x: x * 2, device="cuda")
        double(np.ones(3))
        for call in wild, double, double:
            try:
                print(call(np.ones(3)))
            except tl.errors.DeviceError as error:
                print("restart the process" in str(error))
    """
    assert run_python(script).split() == ["True"] * 3


@pytest.mark.simulator
def test_without_a_gpu_or_the_simulator_the_error_says_what_to_do():
    script = """
        import sys, thunkline as tl
        for missing in False, True:
            if missing:
                sys.modules["numba_cuda"] = None
            try:
                tl.jit(abs, device="cuda")
            except tl.ThunklineError as error:
                print(error)
    """
    no_gpu, no_extra = run_python(
        script, NUMBA_ENABLE_CUDASIM=0, CUDA_VISIBLE_DEVICES=""
    ).splitlines()
    assert "NUMBA_ENABLE_CUDASIM=1" in no_gpu
    assert "thunkline[cuda]" in no_extra
