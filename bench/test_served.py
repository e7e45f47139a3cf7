"""Quantised models and decoders beside ONNX Runtime."""

import pytest

import thunkline as tl
from support import models
from support.graphs import peer_session
from support.workloads import SERVED, after_a_prompt

THREADS = pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "minilm" in name else pytest.mark.slow) for name in SERVED],
)
@THREADS
def test_served(gate, threads, name):
    """A quantised model, a decoder or a speech encoder, beside ONNX Runtime."""
    SERVED[name].race(gate, threads)


@pytest.mark.slow
@THREADS
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_token_through_stateful(gate, threads, dtype):
    """A SmolLM2 token through `stateful()` at 2,048, beside ONNX Runtime's `run`.

    Our context grows from 2,048 with each call, and the peer's stays.
    """
    is_narrow = dtype == "float16"
    path = models.quantized("smollm2", dtype) if is_narrow else models.exported("smollm2")
    feeds = after_a_prompt(1, 2048)
    feeds = feeds | {name: x.astype(dtype) for name, x in feeds.items() if "past" in name}
    decoder, peer = tl.load(path, threads=threads).stateful(), peer_session(path, threads)
    decoder.reset({name: x for name, x in feeds.items() if "past" in name})
    steps = (models.smollm2_step(feeds["input_ids"], past) for past in range(2048, 4096))
    models.assert_agrees(
        decoder.run(next(steps)), peer.run(["logits"], feeds), 1e-2 if is_narrow else 1e-4
    )
    contestants = lambda: decoder.run(next(steps)), lambda: peer.run(None, feeds)
    gate.compare(*contestants, at_most=0.5, calls=3, threaded=threads > 1)
