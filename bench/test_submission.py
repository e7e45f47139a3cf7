"""The gates on what a call asks of the CUDA driver. They need no GPU."""

from functools import partial

import numba
import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, models
from support.devices import to_device
from thunkline.engine.cuda.driver import driver
from thunkline.jit_kernels.layouts.nvidia import DriverFunction

pytestmark = pytest.mark.simulator


def chain(x, scale):
    """Unfused, it has 100 launches. One takes `x`, and 10 take the scalar."""
    for step in range(100):
        x = x * scale if step % 10 == 5 else -x
    return x


@pytest.mark.parametrize(
    ("changing", "users"), [("scalar", 10), ("address", 1)], ids=["scalar", "address"]
)
def test_100_launches_with_a_new(gate, benchmark, simulator, changing, users):
    """100 launches, with a new scalar or address in each call."""
    executable, out = tl.jit(chain, optimize=False), to_device(floats(3))
    arrays = [to_device(floats(3, seed=seed)) for seed in range(9)]
    calls = [
        (arrays[0], np.float32(1 + n / 8)) if changing == "scalar" else (x, np.float32(1))
        for n, x in enumerate(arrays)
    ]
    executable(*calls.pop(), out=out)
    assert simulator.calls["cuGraphAddKernelNode"] == 100
    simulator.calls.clear()
    benchmark.pedantic(lambda: [executable(*call, out=out) for call in calls])
    builds = ("Capture", "GraphCreate", "GraphAdd", "Instantiate")
    built = sum(n for name, n in simulator.calls.items() if any(part in name for part in builds))
    gate.require(built, at_most=0, label="captures and builds")
    patched = simulator.calls["cuGraphExecKernelNodeSetParams"] / len(calls)
    gate.require(patched, at_most=users, label="nodes set in a call")
    assert_same(out.copy_to_host(), chain(calls[-1][0].copy_to_host(), calls[-1][1]))


def test_64_bytes_of_host_input(gate, benchmark, simulator):
    """Transfers for a built-in op with 64 bytes of host input."""
    executable, out = tl.jit(lambda x: np.tanh(x), device="cuda"), to_device(floats(16))
    executable(floats(16, seed=1), out=out)
    executable.synchronize()
    simulator.calls.clear()
    benchmark.pedantic(lambda: (executable(floats(16), out=out), executable.synchronize()))
    transfers = sum(simulator.calls[kind] for kind in ("H2D", "D2D", "D2H"))
    gate.require(transfers, at_most=0)
    assert_same(out.copy_to_host(), np.tanh(floats(16)))


@numba.cfunc("int32()")
def succeeds():
    return 0


def answering(number, position):
    """A function that writes `number` through its parameter at `position`."""

    @numba.cfunc("int32(CPointer(int64), CPointer(int64))")
    def function(first, second):
        (second if position else first)[0] = number
        return 0

    return function


@pytest.fixture
def silence(simulator):
    """Returns a function after whose call the driver does nothing."""
    table, before = driver().table, driver().table.copy()
    answers = {
        DriverFunction.cuMemAlloc: answering(1 << 20, 0),
        DriverFunction.cuPointerGetAttribute: answering(0, 0),
        DriverFunction.cuStreamGetId: answering(1, 1),
    }

    def silence():
        table[:] = [answers.get(function, succeeds).address for function in DriverFunction]

    yield silence
    table[:] = before


@pytest.mark.parametrize("result", ["given", "returned"])
def test_host_time_with_the_result(gate, silence, result):
    """Host time of `x + 1` with a driver that does nothing, beside the call on the CPU."""
    x, out = floats(8), floats(8)
    on_gpu, on_cpu = (tl.jit(lambda x: x + 1) for _ in range(2))
    source, target = to_device(x), to_device(out)
    ours, theirs = partial(on_gpu, source), partial(on_cpu, x)
    if result == "given":
        ours, theirs = partial(ours, out=target), partial(theirs, out=out)

    def read_interfaces():
        return source.__cuda_array_interface__, target.__cuda_array_interface__

    ours(), ours(), theirs()
    on_gpu.synchronize()
    silence()
    gate.compare(ours, theirs, at_most=5, calls=2000, less=read_interfaces)
    on_gpu.synchronize()


@pytest.mark.slow
def test_minilm_on_the_simulator(gate, benchmark):
    """MiniLM at 1x2, which agrees with the CPU."""
    feeds, executable = models.minilm_feeds(1, 2), tl.load(models.minilm(), device="cuda")
    result = benchmark.pedantic(executable, kwargs=feeds)
    assert_same(result, tl.load(models.minilm())(**feeds), 1e-4)
    tasks = [task for task in executable.explain(**feeds).tasks if task.blocks and task.writes]
    on_host = [task.name for task in tasks if task.stream == "cpu"]
    # Host arrays pass through pinned memory on their way.
    on_host = [name for name in on_host if not name.startswith("copy (")]
    gate.require(len(on_host), at_most=0, label="steps on the host", note=" ".join(on_host))
    launches = sum(task.stream == "cuda:0 compute" and "load" not in task.name for task in tasks)
    gate.require(launches, at_most=60, label="launches")
