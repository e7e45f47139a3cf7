"""Only a submission that failed for a reason that may pass is tried again."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32
from support.devices import to_device
from thunkline.errors import ThunklineError

pytestmark = pytest.mark.simulator


def bumping(times):
    """As many launches."""

    @tl.jit(device="cuda", optimize=False)
    def bump(x):
        for _ in range(times):
            x += 1

    return bump


@pytest.fixture
def bump():
    return bumping(4)


@pytest.mark.parametrize(
    "function", ["cuGraphAddKernelNode", "cuGraphInstantiateWithFlags", "cuGraphLaunch"]
)
def test_a_transient_failure_is_retried_and_the_kernels_run_once(simulator, bump, function):
    x = to_device(f32([0]))
    simulator.injected[function] = [2, 46, 2]
    bump(x)
    assert_same(x.copy_to_host(), f32([4]))
    assert not simulator.injected[function]


def test_direct_launches_go_on_from_the_one_that_failed(simulator):
    x, bump = to_device(f32([0])), bumping(3)
    for _ in range(2):
        simulator.injected["cuLaunchKernel"] = [0, 2, 0, 46, 46]
        bump(x)
    assert_same(x.copy_to_host(), f32([6]))
    assert simulator.calls["cuLaunchKernel"] == 12


@pytest.mark.parametrize(("statuses", "attempts"), [([46] * 9, 5), ([701, 701], 1), ([46, 1], 2)])
def test_retries_are_bounded_and_end_at_any_other_failure(simulator, bump, statuses, attempts):
    x = f32([0])
    simulator.injected["cuGraphLaunch"] = list(statuses)
    with pytest.raises(ThunklineError, match=f"submitting to cuda:0: .*\\({statuses[-1]}\\)"):
        bump(x)
    assert (simulator.calls["cuGraphLaunch"], x) == (attempts, 0)
    simulator.injected.clear()
    bump(x)
    assert x == 4


def test_work_that_has_started_is_never_submitted_again(simulator, bump):
    bump(f32([0]))
    simulator.calls.clear()
    simulator.injected["cuStreamSynchronize"] = [46]
    with pytest.raises(ThunklineError, match="waiting for cuda:0"):
        bump(f32([0]))
    assert simulator.calls["cuGraphLaunch"] == 1


def test_copy_ranges_retries_too(simulator):
    target = to_device(np.zeros(4, np.uint8))
    simulator.injected["cuLaunchKernel"] = [2]
    tl.copy_ranges(target, to_device(np.uint8([1, 2])), [1], [0], [2])
    assert_same(target.copy_to_host(), np.uint8([0, 1, 2, 0]))


def test_single_ops_on_two_streams_do_not_wait_for_each_other(simulator):
    gpu = tl.engine.cuda.driver.driver().gpu("cuda:0")
    (held, free), x = (gpu.new_stream(), gpu.new_stream()), to_device(f32([1, 2]))
    total = tl.jit(lambda x: np.exp(x).sum(), optimize=False)
    for stream in held, free:
        total(x, stream=stream.value).copy_to_host()
    mark = simulator.hold(held.value)
    simulator.calls.clear()
    late, out = total(x, stream=held.value), to_device(f32(0))
    out.stream = free.value
    total(x, stream=free.value, out=out)
    assert_same(out.copy_to_host(), np.exp(f32([1, 2])).sum())
    assert simulator.calls["cuMemAlloc"] == 2  # The two results, and no scratch memory.
    mark.passed = True
    assert_same(late.copy_to_host(), out.copy_to_host())
