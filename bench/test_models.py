"""The real models beside ONNX Runtime."""

import functools
import itertools
import statistics
import time
import timeit

import pytest

import thunkline as tl
from support import models
from support.workloads import SEQUENCES, VISION
from thunkline.base.abi import Request, Status
from thunkline.engine.plan.signature import FLAT

THREADS = pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)


@functools.cache
def minilm(threads):
    return tl.load(models.minilm(), threads=threads)


@pytest.mark.parametrize("name", SEQUENCES)
@THREADS
def test_model(gate, threads, name):
    """A sequence model, beside ONNX Runtime."""
    SEQUENCES[name].race(gate, threads)


@pytest.mark.slow
@THREADS
def test_geometric_mean_of_all_models(gate, benchmark, threads):
    """Those sequence and image models timed again: geometric mean."""

    def ratio(workload):
        def seconds(call):
            time.sleep(0.1)  # For ONNX Runtime's threads to stop spinning.
            call()
            return timeit.timeit(call, number=workload.calls)

        ours, peer = workload.contestants(threads)
        return statistics.median(seconds(ours) / seconds(peer) for _ in range(5))

    ratios = benchmark.pedantic(lambda: list(map(ratio, (SEQUENCES | VISION).values())))
    gate.require(statistics.geometric_mean(ratios), at_most=0.8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache", "at_most", "rounds"), [("warm", 3, 5), ("cold", 30, 1)], ids=["warm", "cold"]
)
@pytest.mark.parametrize("name", ["minilm-1x128", "silero", *VISION])
def test_start(gate, benchmark, tmp_path, name, cache, at_most, rounds):
    """A start from an editable install, in seconds."""
    start = (SEQUENCES | VISION)[name].starter(tmp_path, warm=cache == "warm")
    if cache == "warm":
        start()
    times = benchmark.pedantic(timeit.repeat, (start,), {"number": 1, "repeat": rounds})
    gate.require(statistics.median(times), at_most=at_most)


def test_minilm_first_call_at_an_unseen_length(gate):
    """MiniLM at an unseen length, beside a repeated call."""
    model = tl.load(models.minilm(), threads=1)
    model.run(models.minilm_feeds(1, 8))
    # Rising lengths, so that the arena has to grow as well.
    feeds = [models.minilm_feeds(1, length) for length in range(9, 130, 3)]
    first, again = map(model.run, feeds), map(model.run, feeds)
    gate.compare(first.__next__, again.__next__, at_most=1.1, rounds=len(feeds), warm=False)


def test_minilm_bind(gate):
    """MiniLM's Bind for a new size."""
    model = minilm(1)
    model.run(models.minilm_feeds(1, 8))
    [frame] = model._frames
    sizes = itertools.product(range(9, 19), range(20, 50))
    unseen = iter([tuple(models.minilm_feeds(*size).values()) for size in sizes])

    def bind():
        frame.request(Request.BIND_ONLY)
        frame.enter(next(unseen), None, FLAT)

    gate.limit(bind, microseconds=100, rounds=300)
    assert frame.status is Status.DONE


def test_cpu_time_at_20_calls_a_second(gate, benchmark):
    """CPU time of MiniLM on two threads at 20 calls a second, over its latency."""
    model, feeds = minilm(2), models.minilm_feeds(1, 32)
    model.run(feeds)

    def serve():
        time.sleep(0.2)  # For the threads of earlier gates to fall asleep.
        start, latency = time.process_time(), 0
        for _ in range(3 if benchmark.disabled else 100):
            latency += (taken := timeit.timeit(lambda: model.run(feeds), number=1))
            time.sleep(max(0.05 - taken, 0))
        return (time.process_time() - start) / latency

    ratio = benchmark.pedantic(serve)
    if not benchmark.disabled:
        gate.require(ratio, at_most=2.5)
