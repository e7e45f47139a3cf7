"""What uploads cost: how often bytes travel, how long they need memory, and whom they serve."""

import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, check, floats
from support.devices import to_device

LARGE = 1 << 14  # Of float32, which then have a transfer of their own.


def uploaded(executable, *arguments):
    return [copy.bytes for copy in executable.explain(*arguments).copies if copy.flow == "spilled"]


@tl.kernel(outputs=lambda total, x: tl.like(total), launch=lambda total, x: (1, 2))
@cuda.jit
def add_ends(total, x, out):
    for i in range(2):
        out[i] = total[i] + x[-i]


def test_a_chain_of_large_inputs_needs_memory_for_a_few(forbid_compiling):
    def chain(*arrays):
        total = np.zeros(2, np.float32)
        for x in arrays:
            total = add_ends(total, x)
        return total

    executable = tl.jit(chain)
    for size in LARGE, 50, 4 * LARGE:
        arrays = [floats(size, seed=seed) for seed in range(20)]
        assert_same(executable(*arrays), sum(x[[0, -1]] for x in arrays), 1e-5)
        forbid_compiling()
        if size >= LARGE:
            assert 2 <= executable.memory(*arrays)["cuda:0"] / arrays[0].nbytes < 3.1


def test_large_and_small_inputs_mix_in_one_plan(forbid_compiling):
    executable = tl.jit(lambda *xs: [add_ends(x[:2], x) for x in xs])
    for sizes in (3, LARGE, 100, LARGE, 2), (LARGE, 3, LARGE + 1, 100, LARGE):
        arrays = [floats(size, seed=seed) for seed, size in enumerate(sizes)]
        assert_same(executable(*arrays), [x[:2] + x[[0, -1]] for x in arrays])
        forbid_compiling()


def test_the_views_of_a_stencil_share_one_upload():
    def stencil(u):
        return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]

    u = floats(9, 9)
    assert uploaded(check(stencil, u, device="cuda"), u) == [u.nbytes]


def test_a_few_rows_travel_without_the_rest():
    u = floats(9, 40)
    assert uploaded(check(lambda u: u[0] + u[-1], u, device="cuda"), u) == [u[0].nbytes] * 2


def test_a_transfers_record_names_the_ops_that_it_serves():
    def function(small, other, large):
        return np.exp(small), np.sin(other), add_ends(small[:2], large)

    executable = tl.jit(function, device="cuda", optimize=False)
    profile = executable.profile(floats(50), floats(60), floats(LARGE))
    served = [(x.op, [y.op for y in x.serves]) for x in profile.records if x.serves]
    assert served == [
        ("upload (shared)", ["exp", "sin"]),
        ("upload", ["kernel add_ends"]),
        *(("download", [op]) for op in ("exp", "sin", "kernel add_ends")),
    ]
    [upload] = (record for record in profile.records if record.op == "upload")
    [kernel] = (record for record in profile.records if record.op == "kernel add_ends")
    assert upload.serves == ((kernel.task, kernel.op, kernel.name),)
    assert f"{kernel.task}: kernel add_ends" in str(profile.trace())


@tl.kernel
def split(x):
    return x[x > 0], np.flatnonzero(x < 0), x[x > 9].astype(np.int8)


@pytest.mark.simulator
@pytest.mark.parametrize("size", [0, 2, 5000])
def test_arrays_that_a_kernel_returns_reach_a_gpu_by_one_batched_copy(simulator, size):
    x = floats(size)
    expected = x[x > 0], np.flatnonzero(x < 0), np.zeros(0, np.int8)
    executable = tl.jit(lambda x, y: split(x))
    simulator.calls.clear()
    results = executable(x, to_device(floats(1)))
    assert_same(tuple(result.copy_to_host() for result in results), expected)
    if size > 10:
        counts = [simulator.calls[name] for name in ("H2D", "cuLaunchKernel", "cuGraphLaunch")]
        assert counts == [1, 1, 0]


def test_such_arrays_do_not_visit_a_gpu_on_their_way_to_the_host():
    executable, x = tl.jit(lambda x: split(x), device="cuda"), floats(9)
    assert_same(executable(x)[0], x[x > 0])
    assert {task.stream for task in executable.explain(x).tasks} == {"cpu"}
