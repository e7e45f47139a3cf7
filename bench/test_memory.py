"""Arenas, the planner, and the memory of a process."""

import json
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import thunkline as tl
from support import large, models, run_python
from support.layouts import arena_of, peak_of
from support.workloads import SEQUENCES, VISION


@pytest.mark.parametrize("name", SEQUENCES | VISION)
def test_arena(gate, benchmark, name):
    """A model's arena, over its peak of live bytes."""
    workload = (SEQUENCES | VISION)[name]
    report = benchmark.pedantic(tl.load(workload.path()).explain, kwargs=workload.feeds())
    lives = {}
    for position, task in enumerate(report.tasks):
        for operand in (*task.writes, *task.reads):
            lives.setdefault(operand.buffer, [operand.size, position, 0])[2] = position + 1
    peak = peak_of(*np.transpose(list(lives.values())))
    note = f"{report.arena_bytes:,} bytes against {peak:,}"
    gate.require(report.arena_bytes / peak, at_most=1.02, note=note)


@pytest.fixture
def instances(request):
    if not (folder := request.config.getoption("--instances")):
        pytest.skip("needs a folder of instances: make bench INSTANCES=FOLDER")
    tables = (
        np.loadtxt(path, int, delimiter=",", skiprows=1)
        for path in sorted(Path(folder).glob("*.csv"))
    )
    found = [(table[:, 3], table[:, 1], table[:, 2]) for table in tables]
    assert found
    tl.pack_offsets(*max(found, key=lambda buffers: len(buffers[0])), time_limit=1e-3)
    return found


def packed(buffers, time_limit):
    """The share of the arena above the peak of live bytes, and the seconds taken."""
    start = time.perf_counter()
    offsets = tl.pack_offsets(*buffers, time_limit=time_limit)
    seconds = time.perf_counter() - start
    return 1 - peak_of(*buffers) / arena_of(offsets, *buffers), seconds


@pytest.mark.slow
def test_waste_of_the_search(gate, benchmark, instances):
    """The planner's search, 3 s each: the mean share of the arena that is waste."""
    wastes = benchmark.pedantic(lambda: [packed(buffers, 3)[0] for buffers in instances])
    gate.require(np.mean(wastes), at_most=0.03)


def test_waste_and_time_of_the_heuristic(gate, benchmark, instances):
    """The planner's heuristic."""
    runs = benchmark.pedantic(lambda: [[packed(b, 0) for _ in range(5)] for b in instances])
    wastes, seconds = np.median(runs, axis=1).T
    gate.require(wastes.max(), at_most=0.2, label="worst waste", note=f"mean {wastes.mean():.3f}")
    gate.require(seconds.max() * 1e3, at_most=5, label="longest time, in ms")


def test_heuristic_on_ten_times_the_buffers(gate):
    """The heuristic on 100,000 short-lived buffers, beside 10,000."""

    def short_lived(count):
        random = np.random.default_rng(count)
        starts = random.integers(0, count, count)
        return random.integers(1, 1 << 20, count), starts, starts + random.integers(1, 20, count)

    many, few = (partial(tl.pack_offsets, *short_lived(count)) for count in (100_000, 10_000))
    gate.compare(many, few, at_most=15)


CALLS = """
    import json, os
    import numpy as np
    import {module}

    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run = {load}
    random, found = np.random.default_rng(0), []
    sizes = [(random.integers(1, 9), random.integers(1, 257)) for _ in range(2000)]
    sizes[200] = 8, 256
    for size in sizes:
        ids, ones = random.integers(1000, 30000, size), np.ones(size, np.int64)
        run(dict(input_ids=ids, attention_mask=ones, token_type_ids=0 * ones))
        found.append(resident())
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_resident_memory_over_2000_sizes(gate, benchmark):
    """Resident memory of MiniLM over 2,000 random sizes up to 8x256."""

    def resident(module, run):
        script = CALLS.format(module=module, load=run)
        return json.loads(run_python(script, timeout=900))

    path = models.minilm()
    tl.load(path).run(models.minilm_feeds(1, 8))  # The kernels are in the cache from now on.
    ours = benchmark.pedantic(resident, ("thunkline", f"thunkline.load({path!r}).run"))
    peer = resident(
        "onnxruntime", f"lambda f, s=onnxruntime.InferenceSession({path!r}): s.run(None, f)"
    )
    gate.require(max(ours[200:]) / ours[200], at_most=1.02, label="growth after the largest size")
    note = f"{max(ours) >> 20} MiB against {max(peer) >> 20} MiB"
    gate.require(max(ours) / max(peer), at_most=1, label="beside ONNX Runtime", note=note)


def test_bytes_allocated_by_a_warm_call_with_out(gate, benchmark):
    """Bytes that a warm call of MiniLM allocates with `out=`."""
    model, feeds = tl.load(models.minilm()), models.minilm_feeds(1, 16)
    call = partial(model, *feeds.values(), out=model(**feeds))
    call()
    tracemalloc.start()
    benchmark.pedantic(call)
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    call()
    peak = tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    # The call's own tuple and dict of arguments take a few hundred; the result has 24,576.
    gate.require(peak, at_most=512)


@pytest.mark.slow
@pytest.mark.parametrize("kind", large.KINDS, ids=lambda kind: kind.__name__)
def test_compiling_ten_times_the_nodes(gate, benchmark, monkeypatch, kind):
    """Compiling 10,000 nodes, beside 1,000."""
    monkeypatch.setattr("thunkline.engine.store.objects.read", lambda *entry: None)

    def compile_(count):
        model = kind(count)
        start = time.process_time()
        tl.load(model)(large.X)
        seconds = time.process_time() - start
        tracemalloc.start()
        tl.load(model)(large.X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([seconds, peak])

    compile_(1000)  # Its kernels are loaded from now on.
    few, many = compile_(1000), benchmark.pedantic(compile_, (10_000,))
    gate.require(many[0] / few[0], at_most=20, label="time", note=f"{many[0]:.1f} s")
    gate.require(many[1] / few[1], at_most=20, label="memory", note=f"{many[1] / 2**20:.0f} MiB")
