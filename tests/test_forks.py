"""A fork while another thread holds a lock. Each script prints what its children have found."""

from pathlib import Path

import pytest

from support import run_python

pytestmark = pytest.mark.posix

PRELUDE = """
    import contextlib, os, signal, sys, threading, time, warnings
    import numpy as np, thunkline as tl

    warnings.simplefilter("ignore")

    def in_child(function):
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                print(function(), flush=True)
            except tl.ThunklineError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def in_thread(function):
        results = []
        (thread := threading.Thread(target=lambda: results.append(function()))).start()
        thread.join()
        return results[0]

    @contextlib.contextmanager
    def stopped(function, at, event="call", seconds=None):
        "Runs `function` on a thread, which waits at an event of the function that is named `at`."
        has_arrived, may_go = threading.Event(), threading.Event()

        def stop(frame, kind, argument):
            if (frame.f_code.co_qualname, kind) == (at, event) and not has_arrived.is_set():
                has_arrived.set()
                may_go.wait(seconds)

        (thread := threading.Thread(target=lambda: (sys.setprofile(stop), function()))).start()
        assert has_arrived.wait(100)
        yield
        may_go.set()
        thread.join()
"""


def lines_of(script):
    return run_python(PRELUDE + script, cwd=Path(__file__).parent).split("\n")


def test_a_child_finds_a_state_whole_or_is_told_to_reset_it():
    script = """
    from support.stateful_models import NEW, appending, overwriting

    def multiples(stateful):
        stateful.run({"new": NEW})
        return sorted({abs(x.sum() / NEW.sum()).item() for x in stateful.state.values()})

    for model in appending(), overwriting():
        for event in "call", "return":
            (stateful := tl.load(model).stateful()).run({"new": NEW})
            with stopped(lambda: multiples(stateful), "StateBuffers.advance", event):
                in_child(lambda: multiples(stateful))
                in_child(lambda: stateful.reset() or multiples(stateful))
            assert multiples(stateful) == [3]
    """
    found = lines_of(script)
    assert found[1::2] == ["[1.0]"] * 4
    assert [line.split("; ")[-1] for line in found[::2]] == [
        "[2.0]",
        "[3.0]",
        "call reset()",
        "[3.0]",
    ]


def test_a_child_starts_workers_and_is_refused_by_cuda():
    script = """
    from support.devices import to_device

    x, double = np.ones(1 << 20), tl.jit(lambda x: x * 2, threads=2)
    with stopped(lambda: double(x), "Thread.start"):
        in_child(lambda: double(x).sum() == 2 * x.size)
    on_gpu = to_device(np.ones(4))
    with stopped(lambda: double(on_gpu), "SimulatedDriver.cuStreamGetId"):
        in_child(lambda: double(on_gpu))
    """
    with_workers, with_cuda = lines_of(script)
    assert with_workers == "True"
    assert "CUDA cannot be used across a fork" in with_cuda


def test_a_fork_waits_for_imports_and_compilers_even_if_it_is_interrupted():
    interrupt = "signal.setitimer(signal.ITIMER_REAL, 0.1)"
    script = f"""
    import llvmlite.binding as llvm
    from onnx import parser

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    model = parser.parse_model('''
        <ir_version: 9, opset_import: ["": 20]> g (float[2] x) => (float[2] y) {{ y = Neg(x) }}
    ''')

    def negated():
        llvm.get_process_triple()
        return tl.load(model)(np.ones(2, "f4"))

    model.doc_string = os.urandom(8).hex()  # The cache lacks it, so the parser is imported.
    for place in "ParsedModel", "Plans.add":
        with stopped(negated, place, seconds=0.3):
            {interrupt}
            in_child(lambda: in_thread(negated))
        assert in_thread(negated).tolist() == [-1, -1]

    def hold_llvm():
        with llvm.ffi.lib._lock:
            (lambda: None)()

    with stopped(hold_llvm, "hold_llvm.<locals>.<lambda>", seconds=0.3):
        {interrupt}
        in_child(lambda: in_thread(negated))
    """
    assert lines_of(script) == ["[-1. -1.]"] * 3
