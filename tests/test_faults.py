"""Threads, forks, exits and interrupts, as a server meets them."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thunkline as tl
from support import run_python


def ramp(x, trips):
    return tl.repeat(trips, lambda s: s + 1, x[x >= 0]) * 2


@pytest.mark.parametrize("executables", [1, 3])
def test_eight_threads_race_to_compile_and_make_100_000_calls(executables):
    functions = [tl.jit(ramp, threads=2) for _ in range(executables)]
    start = threading.Barrier(8)

    def serve(thread):
        arrays = [np.arange(-1, size, dtype=["f4", "i8"][thread % 2]) for size in range(thread, 90)]
        arrays.append(np.arange(-1, 100_000, dtype=arrays[0].dtype))  # It takes the workers.
        start.wait()
        for call in range(12_500):
            x, trips = arrays[call % len(arrays)], call % 3
            result = functions[call % executables](x, trips)
            assert (result.size, result[-1:].tolist()) == (
                x.size - 1,
                [2 * (n + trips) for n in x[1:][-1:]],
            )
            assert call % 50 or np.array_equal(result, (x[1:] + trips) * 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert all(len(f._plans.loaded) == 2 and len(f._frames) <= 8 for f in functions)


def test_calls_leak_no_reference_even_when_they_fail():
    executable, x = tl.jit(lambda x, i: {"late": x[x > 0], "rest": (x[i], x + 1)}), np.ones(3)
    good, bad, wrong = np.array([1]), np.array([9]), np.ones((1, 1))

    def calls():
        for _ in range(500):
            executable(x, good, out=executable(x, good))
            for arguments in {"i": bad}, {"i": good, "out": wrong}:
                with pytest.raises(tl.ThunklineError):
                    executable(x, **arguments)
        gc.collect()
        return np.array(
            [sys.getallocatedblocks(), *map(sys.getrefcount, (x, x.dtype, None, wrong))]
        )

    calls()
    assert (abs(calls() - calls()) < 100).all()


def test_more_threads_than_cores():
    x = np.arange(1 << 20, dtype="f4")
    crowded = tl.jit(lambda x: x * 2, threads=48)
    for _ in range(50):
        assert np.array_equal(crowded(x), x * 2)


BUSY = """
    import os, signal, sys, threading, time, warnings
    import numpy as np, thunkline as tl

    warnings.simplefilter("ignore")
    count = tl.jit(lambda x, trips: tl.repeat(trips, lambda s: s + 1, x), threads=2)
    x = np.zeros(1 << 18, "f4")

    def is_right():
        return (count(x, 3) == 3).all()

    def keep_busy():
        threading.Thread(target=count, args=(x, 2**62), daemon=True).start()
        time.sleep(0.1)
"""


@pytest.mark.posix
def test_a_child_works_if_forked_before_during_or_after_a_run():
    script = (
        BUSY
        + """
    def fork():
        if not (child := os.fork()):
            signal.alarm(100)
            sys.exit(0 if is_right() else 1)
        print(os.waitpid(child, 0)[1], flush=True)

    fork()
    threading.Thread(target=is_right).start()  # It is compiling, or loading from the cache.
    fork()
    is_right()
    fork()
    keep_busy()
    for _ in range(5):
        fork()
    print(is_right())
    """
    )
    assert run_python(script).split() == ["0"] * 8 + ["True"]


@pytest.mark.parametrize("ending", ["", "count.close()", "del count"])
def test_a_process_exits_with_work_in_flight(ending):
    script = (
        BUSY
        + f"""
    print(is_right())
    for _ in range(3):
        keep_busy()
    {ending}
    """
    )
    assert run_python(script) == "True"


@pytest.mark.slow
def test_ctrl_c_while_compiling_leaves_all_usable(tmp_path):
    script = (
        BUSY
        + """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupts = 0
    for delay in 0.05, 0.2, 0.3, 0.5, 0.7:
        timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            is_right()
            time.sleep(5)
        except KeyboardInterrupt:
            interrupts += 1
    print(interrupts, is_right())
    """
    )
    assert run_python(script, THUNKLINE_CACHE_DIR=tmp_path) == "5 True"
