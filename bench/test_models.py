"""The real models beside ONNX Runtime."""

import functools
import itertools
import tempfile

import numpy as np
import pytest

import thunkline as tl
from support import models, run_python
from support.graphs import peer_session
from thunkline.abi import Request, Status
from thunkline.engine.frontends import FLAT

SIZES = pytest.mark.parametrize("size", [(1, 16), (1, 128), (8, 64)], ids="{0[0]}x{0[1]}".format)


@functools.cache
def minilm(threads):
    return tl.load(models.minilm(), threads=threads)


def compare_runs(gate, ours, peer, feeds, **settings):
    models.assert_agrees(ours.run(feeds), peer.run(None, feeds))
    gate.compare(
        functools.partial(ours.run, feeds), functools.partial(peer.run, None, feeds), **settings
    )


@SIZES
@pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
def test_minilm(gate, threads, size):
    peer, feeds = peer_session(models.minilm(), threads), models.minilm_feeds(*size)
    calls = 1500 // np.prod(size)
    compare_runs(gate, minilm(threads), peer, feeds, at_most=1.0, calls=calls, threaded=threads > 1)


def test_silero(gate):
    ours, peer = tl.load(models.silero(), threads=1), peer_session(models.silero())
    compare_runs(gate, ours, peer, models.silero_feeds(), at_most=0.6, calls=1000)


def test_minilm_first_call_at_an_unseen_length(gate):
    model = tl.load(models.minilm(), threads=1)
    model.run(models.minilm_feeds(1, 8))
    # Rising lengths, so that the arena has to grow as well.
    feeds = [models.minilm_feeds(1, length) for length in range(9, 130, 3)]
    first, again = map(model.run, feeds), map(model.run, feeds)
    gate.compare(first.__next__, again.__next__, at_most=1.1, rounds=len(feeds), warm=False)


def test_minilm_bind(gate):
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


@SIZES
def test_minilm_arena(gate, benchmark, size):
    report = benchmark.pedantic(minilm(1).explain, kwargs=models.minilm_feeds(*size))
    first_write, last_read, sizes = {}, {}, {}
    for position, task in enumerate(report.tasks):
        for operand in task.writes:
            first_write.setdefault(operand.buffer, position)
            sizes[operand.buffer] = operand.size
        for operand in task.reads:
            last_read[operand.buffer] = position
    peak = max(
        sum(
            sizes[buffer]
            for buffer, start in first_write.items()
            if start <= now <= last_read.get(buffer, start)
        )
        for now in range(len(report.tasks))
    )
    gate.require(
        report.arena_bytes / peak,
        at_most=1.1,
        note=f"{report.arena_bytes:,} bytes against {peak:,}",
    )


START = """
    import numpy as np
    import {module}
    ones = np.ones((1, 16), np.int64)
    feeds = dict(input_ids=ones, attention_mask=ones, token_type_ids=ones)
    {call}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "at_most", "rounds"), [("warm", 4, 7), ("cold", 25, 3)])
def test_minilm_start(gate, tmp_path, cache, at_most, rounds):
    path = models.minilm()
    script = START.format(module="thunkline", call=f"thunkline.load({path!r}).run(feeds)")
    peer = START.format(
        module="onnxruntime", call=f"onnxruntime.InferenceSession({path!r}).run(None, feeds)"
    )

    def ours():
        run_python(
            script,
            THUNKLINE_CACHE_DIR=tmp_path if cache == "warm" else tempfile.mkdtemp(dir=tmp_path),
        )

    gate.compare(
        ours, lambda: run_python(peer), at_most=at_most, rounds=rounds, warm=cache == "warm"
    )
