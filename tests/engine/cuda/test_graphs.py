"""A segment's CUDA graph is built once, and then only patched."""

import gc

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, f32, floats
from support.devices import to_device
from thunkline.engine.simulator import graphs
from thunkline.engine.simulator.graphs import CudaGraph, GraphExec
from thunkline.engine.simulator.objects import DriverFailure
from thunkline.engine.simulator.streams import Work
from thunkline.jit_kernels.layouts.submission import GRAPH_CAPACITY, MOST_DIRECT

pytestmark = pytest.mark.simulator


def graph_calls(simulator):
    """Since this was last called."""
    counts = {name: n for name, n in simulator.calls.items() if "Graph" in name or "Capt" in name}
    simulator.calls.clear()
    return counts


def chain(x, scale):
    """Unfused, it has six launches. Two take the scalar, and one takes `x`."""
    return np.exp(np.sin(np.cos(-x) * scale) + scale)


def test_a_new_scalar_address_or_size_sets_just_the_nodes_that_take_it(simulator):
    executable, x, out = tl.jit(chain, optimize=False), to_device(floats(3)), to_device(floats(3))
    other = to_device(floats(3, seed=1))
    executable(x, np.float32(1), out=out)
    assert graph_calls(simulator)["cuGraphAddKernelNode"] == 6
    for array, scale, nodes in (x, 1.0, 0), (x, 2.0, 2), (other, 2.0, 1), (x, 0.5, 3):
        executable(array, np.float32(scale), out=out)
        patches = {"cuGraphExecKernelNodeSetParams": nodes} if nodes else {}
        assert graph_calls(simulator) == {"cuGraphLaunch": 1, **patches}
        assert_same(out.copy_to_host(), chain(array.copy_to_host(), scale), 1e-6)
    shorter = executable(to_device(floats(2)), np.float32(3), out=to_device(floats(2)))
    assert_same(shorter.copy_to_host(), chain(floats(2), 3.0), 1e-6)
    assert graph_calls(simulator) == {"cuGraphLaunch": 1, "cuGraphExecKernelNodeSetParams": 6}


def test_calls_that_have_not_run_keep_their_own_scalars(simulator):
    executable, x = tl.jit(chain, optimize=False), to_device(floats(3))
    results = [executable(x, scale) for scale in (1.0, 2.0, 3.0)]
    expected = [chain(floats(3), scale) for scale in (1.0, 2.0, 3.0)]
    assert_same([result.copy_to_host() for result in results], expected, 1e-6)


@pytest.mark.parametrize(("count", "launches"), [(MOST_DIRECT, 0), (MOST_DIRECT + 1, 1)])
def test_a_very_short_segment_is_launched_directly(simulator, count, launches):
    def negated(x):
        for _ in range(count):
            x = -x
        return x

    result = tl.jit(negated, optimize=False)(to_device(f32([1])))
    assert_same(result.copy_to_host(), negated(f32([1])))
    assert simulator.calls["cuGraphLaunch"] == launches


def test_each_set_of_active_commands_has_a_graph_and_the_cache_is_bounded(simulator):
    def negated(*arrays):
        return [-x for x in arrays]

    gc.collect()
    before = [simulator.handles.count(kind) for kind in (GraphExec, CudaGraph)]
    executable, count = tl.jit(negated, device="cuda"), GRAPH_CAPACITY + 2
    for empty in [*range(count), count - 1, count - 2]:
        arrays = [floats(0 if n == empty else 2, seed=empty) for n in range(count)]
        check(negated, *arrays, executable=executable)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == count
    assert simulator.handles.count(GraphExec) - before[0] == GRAPH_CAPACITY
    executable.close()
    assert [simulator.handles.count(kind) for kind in (GraphExec, CudaGraph)] == before


def test_a_graph_does_not_outlive_an_arena_that_it_copies_from(simulator):
    def ends(x):
        return x.max(), x.min()

    executable = tl.jit(ends, device="cuda")
    for size in 40, 50, 20_000, 40:
        check(ends, floats(size), executable=executable)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == 3
    assert simulator.calls["cuGraphExecDestroy"] == 1


def test_a_patch_that_the_driver_refuses_builds_the_graph_again(simulator):
    executable, x = tl.jit(chain, optimize=False), to_device(floats(3))
    executable(x, 1.0)
    simulator.injected["cuGraphExecKernelNodeSetParams"] = [0, 1]
    assert_same(executable(x, 2.0).copy_to_host(), chain(floats(3), 2.0), 1e-6)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == 2


def layers(x, w):
    return np.tanh(np.tanh(x @ w) @ w)


def test_calls_that_alternate_between_sizes_get_a_graph_each(simulator):
    executable, w = tl.jit(layers), floats(3, 3)
    calls = [(floats(rows, 3), w) for rows in (2, 5, 3)]
    given = [(*map(to_device, call), to_device(call[0])) for call in calls]
    for _ in range(3):
        graph_calls(simulator)
        for call, (*arrays, out) in zip(calls, given, strict=True):
            assert_same(executable(*arrays, out=out).copy_to_host(), layers(*call), 1e-5)
    assert graph_calls(simulator) == {"cuGraphLaunch": 3}


def test_a_graph_is_not_patched_to_another_algorithm(simulator):
    """The simulated library has other clusters for each shape, which a patch would not carry."""
    executable, w = tl.jit(layers, device="cuda"), floats(3, 3)
    for rows in np.repeat(range(1, GRAPH_CAPACITY + 3), 2):
        check(layers, floats(rows, 3), w, executable=executable, tolerance=1e-5)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == GRAPH_CAPACITY + 2


def test_sizes_that_never_come_again_build_no_graphs(simulator):
    executable, w = tl.jit(layers, device="cuda"), floats(3, 3)
    for rows in range(1, 8):
        executable(floats(rows, 3), w)
    assert simulator.calls["cuGraphInstantiateWithFlags"] == 1


def test_the_simulator_keeps_what_an_update_cannot_change():
    with pytest.raises(DriverFailure, match="another device"):
        graphs._updated(Work("copy", fixed=[None, 0]), Work("copy", fixed=[0, 0]))
    with pytest.raises(DriverFailure, match="clusters"):
        graphs._updated(Work("kernel", fixed=1), Work("kernel", fixed=2)).run()
