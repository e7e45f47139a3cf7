"""After an interrupt at any point, an object is as before, as after, or raises a clear error."""

import gc
import itertools
import signal
import traceback
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, run_python
from support.devices import to_device
from support.interrupts import SPARE_SIGNAL, Interrupt, everywhere, interrupted, interrupted_at_line
from support.stateful_models import NEW, appending, overwriting, product
from thunkline.engine.native import cache
from thunkline.engine.native.interrupts import uninterrupted
from thunkline.engine.store import weights

TESTS = Path(__file__).parent
BOTH = interrupted, interrupted_at_line


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """The plan checker would add thousands of points that no user has."""
    monkeypatch.delenv("THUNKLINE_VERIFY")


def stateful_after(model, calls):
    stateful = model.stateful()
    for _ in range(calls):
        stateful.run({"new": NEW})
    return stateful


def as_lists(state):
    return {name: x.tolist() for name, x in state.items()}


# The first call makes the buffers, the second finds room in them, and the third has to move them.
@pytest.mark.parametrize("calls", [0, 1, 3])
def test_a_state_that_grows_is_as_before_or_as_after(calls):
    model = tl.load(appending())
    states = [as_lists(stateful_after(model, calls + n).state) for n in range(3)]

    def start():
        stateful = stateful_after(model, calls)
        return partial(stateful.run, {"new": NEW}), stateful

    outcomes = set()
    for [stateful] in everywhere(start, ways=BOTH):
        outcomes.add(done := states.index(as_lists(stateful.state)))
        stateful.run({"new": NEW})
        assert as_lists(stateful.state) == states[done + 1]
    assert outcomes == {0, 1}


def test_a_state_that_is_overwritten_is_whole_or_asks_for_a_reset():
    model = tl.load(overwriting())
    states = [as_lists(stateful_after(model, n).state) for n in (2, 3)]

    def start():
        stateful = stateful_after(model, 2)
        return partial(stateful.run, {"new": NEW}), stateful

    outcomes = set()
    for [stateful] in everywhere(start, ways=BOTH):
        try:
            outcomes.add(states.index(as_lists(stateful.state)))
        except tl.ThunklineError as error:
            outcomes.add(str(error).split("; ")[-1])
    assert outcomes == {0, 1, "call reset()"}


def test_a_reset_is_whole_or_nothing():
    model = tl.load(appending())
    old, new = (stateful_after(model, n).state for n in (1, 2))

    def start():
        stateful = stateful_after(model, 1)
        return partial(stateful.reset, new), stateful

    for [stateful] in everywhere(start, ways=BOTH):
        assert as_lists(stateful.state) in (as_lists(old), as_lists(new))


def test_a_signal_handler_may_read_a_state_but_not_change_it_during_a_call():
    model, seen = tl.load(appending()), set()
    states = [as_lists(stateful_after(model, n).state) for n in (1, 2)]

    def handler():
        seen.add(states.index(as_lists(stateful.state)))
        try:
            stateful.explain({"new": NEW})
        except tl.ThunklineError as error:
            seen.add("in progress" in str(error) and "refused")

    stateful_after(model, 1).explain({"new": NEW})
    for point in itertools.count():
        stateful = stateful_after(model, 1)
        if not interrupted(partial(stateful.run, {"new": NEW}), point, handler):
            break
        assert as_lists(stateful.state) == states[1]
    assert seen == {0, 1, "refused"}


def doubled(x, trips):
    return tl.repeat(trips, lambda s: np.concatenate([s, s + 1]), x[x > 0]) * 2


def test_a_frame_that_was_adopting_plans_or_growing_serves_the_next_calls(forbid_compiling):
    executable, small, large = tl.jit(doubled), floats(5), floats(500)
    executable(small, 1), executable(small.astype("f8"), 1)
    forbid_compiling()

    def start():
        executable.trim()
        return (lambda: (executable(small, 1), executable(large, 3)),)

    for _ in everywhere(start, step=3, ways=BOTH):
        for x, trips in (large, 2), (small.astype("f8"), 1), (large, 4):
            assert_same(executable(x, trips), doubled(x, trips))


def test_a_frame_does_not_skip_the_checks_of_the_next_call():
    def add(x, y):
        x += y[::-1]

    executable, memory = tl.jit(add), np.zeros(8)
    executable(memory[::2], memory[1::2])
    for _ in everywhere(lambda: [partial(executable, memory[::2], memory[1::2])], ways=BOTH):
        assert not any(frame.array["request"] for frame in executable._frames)


def test_arrays_that_a_kernel_has_returned_are_freed():
    script = """
        import numpy as np, thunkline as tl
        from numba.core.runtime import rtsys
        from support.interrupts import SPARE_SIGNAL, everywhere

        @tl.kernel
        def count_to(n):
            return np.arange(n[0])

        def start():
            executable.trim()
            executable(np.array([1]))
            return [lambda: executable(np.array([9999]))]  # It asks for memory after the kernel.

        executable = tl.jit(lambda n: (count_to(n) + 1).sum())
        for _ in everywhere(start):
            counts = rtsys.get_allocation_stats()
            assert counts.alloc == counts.free > 0
        print("freed")
    """
    assert run_python(script, cwd=TESTS, NUMBA_NRT_STATS=1) == "freed"


def test_a_compilation_can_be_made_again(empty_cache):
    x, w, numbers = floats(4, 256), floats(256, 256), itertools.count()

    def start():
        offset = np.float32(next(numbers))
        executable = tl.load(product(w + offset))
        return partial(executable, x), executable, offset

    start()[0]()
    for executable, offset in everywhere(start, step=211):
        assert_same(executable(x), x @ (w + offset), 1e-2)


def test_a_load_can_be_made_again(empty_cache, tmp_path):
    x, w, path = floats(4, 256), floats(256, 256), tmp_path / "model.onnx"
    path.write_bytes(product(w).SerializeToString())
    tl.load(path)(x)
    for _ in everywhere(lambda: [lambda: tl.load(path)(x)], step=29):
        assert_same(tl.load(path)(x), x @ w, 1e-4)


def test_a_weight_is_stored_whole_or_not_at_all(empty_cache):
    numbers = itertools.count()

    def start():
        array = np.full(1 << 14, next(numbers))
        return partial(weights.keep, array), array

    for [array] in everywhere(start, step=2):
        assert_same(weights.keep(array), array)
    assert {status.st_size for status in cache.entries().values()} == {1 << 17}


def test_each_worker_starts_once():
    script = """
        import itertools, threading
        from thunkline.engine.runtime.thread_pool import ThreadPool
        from support.interrupts import SPARE_SIGNAL, interrupted

        ThreadPool().grow(2)
        for point in itertools.count(0, 3):
            before, pool = threading.active_count(), ThreadPool()
            if not interrupted(lambda: pool.grow(3), point):
                break
            assert pool.grow(3) == 3 and threading.active_count() == before + 2
            pool._stop()
        print(point > 20)
    """
    assert run_python(script, cwd=TESTS) == "True"


def test_a_lane_is_given_back(simulator):
    executable = tl.jit(lambda x: x + 1)
    executable(to_device(np.ones(4, np.float32)))
    [lanes] = executable._async_calls._lanes.values()
    [state], stream = lanes._states, 1

    def use():
        with lanes.taken(stream, None):
            assert state.lane["is_taken"]

    # ctypes drops an exception in the simulated driver, which the real one could not have.
    def outside_the_driver():
        if not any("simulator" in frame.filename for frame in traceback.extract_stack(limit=8)):
            raise Interrupt

    for _ in everywhere(lambda: [use], action=outside_the_driver):
        assert not state.lane["is_taken"]


def test_a_binding_gets_all_of_its_outputs_or_none():
    session = tl.ort.InferenceSession(appending().SerializeToString())
    feeds = dict.fromkeys(["past_a", "past_b", "new"], NEW) | {"past_sum": NEW[0]}
    expected = session.run(None, feeds)

    def start():
        binding = session.io_binding()
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        for output in session.get_outputs():
            binding.bind_output(output.name)
        return partial(session.run_with_iobinding, binding), binding

    for [binding] in everywhere(start):
        assert len({value.has_value() for value in binding.get_outputs()}) == 1
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), expected)


def test_any_signal_waits_for_the_compiler_unless_it_comes_again():
    def handler(*unused):
        raise Interrupt

    before, reached = signal.signal(SPARE_SIGNAL, handler), []
    for count in 1, 2:
        with pytest.raises(Interrupt), uninterrupted():
            for _ in range(count):
                signal.raise_signal(SPARE_SIGNAL)
            reached.append(count)
    assert (reached, signal.signal(SPARE_SIGNAL, before)) == ([1], handler)
    assert gc.isenabled()


def test_no_finalizer_of_the_compiler_is_left_for_a_time_when_it_could_be_interrupted():
    class Garbage:
        pass

    def compile_():
        garbage = Garbage()
        garbage.cycle = garbage
        weakref.finalize(garbage, events.append, "finalized")
        signal.raise_signal(SPARE_SIGNAL)

    events = []
    before = signal.signal(SPARE_SIGNAL, lambda *unused: events.append("handled"))
    with uninterrupted():
        compile_()
    signal.signal(SPARE_SIGNAL, before)
    assert events == ["finalized", "handled"]
