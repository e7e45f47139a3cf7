"""The gates on copies and placement that need no GPU."""

import itertools
from functools import partial

import numba
import numpy as np
import pytest
from numba.core import cgutils

import thunkline as tl
from support import assert_same, floats
from support.random_graphs import check_random_graph
from thunkline.base.abi import COPY_FLOW, FLOW_TENSOR, WINDOW_ALIGNMENT, Flow
from thunkline.jit_kernels.runtime.copy_flows import SHARED_LIMIT, SPILL_ALIGNMENT, size_copy_flows


@pytest.fixture
def warm_call(simulator, benchmark):
    """The driver's counts for a second call that takes 64 small host tensors into 16 launches.

    They are too large for all four of a launch to be inlined.
    """

    def sums(*tensors):
        return tuple(a * b + c * d for a, b, c, d in zip(*[iter(tensors)] * 4, strict=True))

    tensors = [floats(12, seed=seed) for seed in range(64)]
    executable, out = (
        tl.jit(sums, device="cuda"),
        tuple(np.empty(12, np.float32) for _ in range(16)),
    )
    assert (
        sum(
            task.stream == "cuda:0 compute" and bool(task.writes)
            for task in executable.explain(*tensors).tasks
        )
        == 16
    )
    executable(*tensors[::-1], out=out)
    simulator.calls.clear()
    benchmark.pedantic(executable, tensors, {"out": out})
    assert_same(out, sums(*tensors))
    return simulator.calls


@pytest.mark.simulator
def test_64_tensors_into_16_launches(gate, warm_call):
    """Transfers for 64 small host tensors into 16 launches."""
    assert warm_call["H2D"]
    gate.require(warm_call["H2D"], at_most=1)


@pytest.mark.simulator
def test_warm_call_with_out(gate, warm_call):
    """A warm call with `out=`."""

    def count(*parts):
        return sum(n for name, n in warm_call.items() if any(part in name for part in parts))

    gate.require(count("Alloc", "Create", "Instantiate"), at_most=0, label="driver allocations")
    gate.require(count("Launch", "Memcpy"), at_most=1, label="launches")
    gate.require(count("Synchronize"), at_most=1, label="waits by the host")
    assert warm_call["cuGraphLaunch"] == 1


@pytest.mark.slow
def test_1000_random_graphs(gate, benchmark, monkeypatch):
    """Of 1,000 random graphs over the CPU and two GPUs, those that differ from the CPU."""
    monkeypatch.setenv("THUNKLINE_VERIFY", "1")

    def differs(seed):
        try:
            check_random_graph(seed)
        except AssertionError:
            return True
        return False

    wrong = benchmark.pedantic(lambda: list(filter(differs, range(1000))))
    gate.require(len(wrong), at_most=0, note=f"{wrong or ''}")


@numba.njit("(int64, int64, int64, int64)")
def compiled_sizing(flows, count, tensors, registers):
    size_copy_flows(flows, count, tensors, registers)


def reference_sizing(flows, tensors, registers):
    """For one batch, whose flows are all by value."""
    end, windows, large, rows = 0, [], [], iter(tensors)
    for count, budget, _, window, _ in flows:
        used, inlined = 0, []
        for size_at, alignment, resident, result in itertools.islice(rows, count):
            size, offset = registers[size_at], -(-used // alignment) * alignment
            if resident or not size:
                registers[result : result + 2] = 1 if resident else 0, 0
            elif offset + size <= budget:
                inlined.append((result, offset))
                used = offset + size
            elif size >= SHARED_LIMIT:
                large.append((size, result))
            else:
                offset = -(-end // SPILL_ALIGNMENT) * SPILL_ALIGNMENT
                registers[result : result + 2] = 3, offset
                end = offset + size
        windows.append((window, used, inlined))
    registers[0] = end
    for window, used, inlined in windows:
        start = -(-end // WINDOW_ALIGNMENT) * WINDOW_ALIGNMENT if used else 0
        registers[window : window + 2], end = (start, used), max(end, start + used)
        for result, offset in inlined:
            registers[result : result + 2] = 2, start + offset
    for size, result in large:
        offset = -(-end // SPILL_ALIGNMENT) * SPILL_ALIGNMENT
        registers[result : result + 2] = 4, offset
        end = offset + size
    registers[1] = end


def test_sizing_4096_copy_flow_entries(gate):
    """Sizing 4,096 copy-flow entries, beside pure Python."""
    count, generator = 4096, np.random.default_rng(0)
    flows, tensors = np.zeros(count // 4, COPY_FLOW), np.zeros(count, FLOW_TENSOR)
    registers = np.zeros(2 + 3 * count + 2 * len(flows), np.int64)
    tensors["size"], tensors["result"] = 2 + 3 * np.arange(count), 3 + 3 * np.arange(count)
    tensors["alignment"], tensors["resident"] = 8, generator.random(count) < 0.1
    flows["count"], flows["budget"], flows["by_value"] = 4, 128, True
    flows["window"] = 2 + 3 * count + 2 * np.arange(len(flows))
    registers[tensors["size"]] = generator.choice([0, 4, 8, 40, 100, 1000, 100_000], count)
    numbers, tables = registers.tolist(), (flows.ctypes.data, len(flows), tensors.ctypes.data)
    ours = partial(compiled_sizing, *tables, registers.ctypes.data)
    theirs = partial(reference_sizing, flows.tolist(), tensors.tolist(), numbers)
    gate.compare(ours, theirs, at_most=1 / 20, calls=50)
    assert registers.tolist() == numbers
    assert set(registers[tensors["result"]]) == set(Flow)


@numba.extending.intrinsic
def memcpy(typing_context, target, source, size):
    def generate(context, builder, signature, values):
        ends = (builder.inttoptr(x, cgutils.voidptr_t) for x in values[:2])
        cgutils.raw_memcpy(builder, *ends, values[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@numba.njit
def bare_moves(target, source, targets, starts, sizes):
    to, start = np.int64(target.ctypes.data), np.int64(source.ctypes.data)
    for k in range(len(sizes)):
        memcpy(to + targets[k], start + starts[k], sizes[k])


def test_copy_ranges_on_the_host(gate):
    """`copy_ranges` of 4,096 ranges of 256 bytes, beside a bare Numba loop."""
    count, size, generator = 4096, 256, np.random.default_rng(0)
    source = generator.integers(0, 256, count * size, np.uint8)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    ranges = (
        generator.permutation(count) * size,
        generator.permutation(count) * size,
        np.full(count, size),
    )
    ours = partial(tl.copy_ranges, target, source, *ranges)
    gate.compare(ours, partial(bare_moves, expected, source, *ranges), at_most=1.5, calls=50)
    assert_same(target, expected)
