"""What the engine assumes of a driver. The real and the simulated one must both pass."""

import ctypes

import numpy as np
import pytest

import thunkline as tl
from support import run_python
from thunkline.abi import DriverFunction
from thunkline.engine.cuda.driver import driver

SIZE = 4096


@pytest.fixture
def gpu():
    with driver().gpu("cuda:0").current():
        yield driver().gpu("cuda:0")


def pinned(value):
    array = tl.pinned_empty(SIZE, np.uint8)
    array.fill(value)
    return array


def copy(gpu, target, source, stream):
    ends = (
        end.ctypes.data if isinstance(end, np.ndarray) else end.value for end in (target, source)
    )
    gpu.call(DriverFunction.cuMemcpyAsync, *ends, SIZE, stream.value)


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


def capture(gpu, stream, *copies):
    graph = ctypes.c_int64()
    gpu.call(DriverFunction.cuStreamBeginCapture, stream.value, 2)
    for target, source in copies:
        copy(gpu, target, source, stream)
    gpu.call(DriverFunction.cuStreamEndCapture, stream.value, ctypes.addressof(graph))
    return graph.value


def test_a_graph_runs_when_launched_and_takes_an_update_of_its_topology(gpu):
    stream, memory, info = gpu.new_stream(), gpu.allocate(SIZE), np.zeros(3, np.int64)
    ones, twos, target = pinned(1), pinned(2), pinned(0)
    graph = gpu.driver.get(
        DriverFunction.cuGraphInstantiateWithFlags,
        capture(gpu, stream, (memory, ones), (target, memory)),
        0,
    )

    def launch():
        gpu.call(DriverFunction.cuGraphLaunch, graph, stream.value)
        gpu.call(DriverFunction.cuStreamSynchronize, stream.value)
        return target[-1]

    def update(*copies):
        return gpu.driver.attempt(
            DriverFunction.cuGraphExecUpdate, graph, capture(gpu, stream, *copies), info.ctypes.data
        )

    assert target[-1] == 0
    assert launch() == 1
    assert update((memory, twos), (target, memory)) == 0
    assert launch() == 2
    assert update((memory, ones)) == 910


def test_a_capture_must_start_on_a_real_stream_and_join_its_branches(gpu):
    main, side, event, graph = gpu.new_stream(), gpu.new_stream(), gpu.new_event(), ctypes.c_int64()
    memory, source = gpu.allocate(SIZE), pinned(1)
    assert gpu.driver.attempt(DriverFunction.cuStreamBeginCapture, 1, 2) == 900
    gpu.call(DriverFunction.cuStreamBeginCapture, main.value, 2)
    gpu.call(DriverFunction.cuEventRecord, event.value, main.value)
    gpu.call(DriverFunction.cuStreamWaitEvent, side.value, event.value, 0)
    copy(gpu, memory, source, side)
    assert (
        gpu.driver.attempt(DriverFunction.cuStreamEndCapture, main.value, ctypes.addressof(graph))
        == 904
    )


def test_a_failed_allocation_is_not_sticky(gpu):
    with pytest.raises(tl.errors.OutOfMemoryError, match="cuda:0 cannot give"):
        gpu.allocate(1 << 50)
    assert gpu.allocate(SIZE).value


@pytest.mark.simulator
def test_the_simulator_defers_work_and_poisons_memory(gpu):
    first, second, memory, source, target = (
        gpu.new_stream(),
        gpu.new_stream(),
        gpu.allocate(SIZE),
        pinned(7),
        pinned(0),
    )
    outcomes = set()
    for seed in range(12):
        gpu.driver.simulator.streams.random.seed(seed)
        memory = gpu.allocate(SIZE)
        copy(gpu, memory, source, first)
        copy(gpu, target, memory, second)  # The wait is missing.
        for stream in second, first:
            gpu.call(DriverFunction.cuStreamSynchronize, stream.value)
        outcomes.add(int(target[0]))
    assert outcomes == {7, 0xFF}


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
