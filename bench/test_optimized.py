"""A model that ONNX Runtime's optimiser has saved, beside the export that it was made from."""

import functools

import pytest

import thunkline as tl
from support import models
from support.graphs import peer_session
from support.optimizing import operators_in, saved_as_bert


@pytest.fixture(scope="module")
def fused_minilm(tmp_path_factory):
    path = saved_as_bert(models.minilm(), tmp_path_factory.mktemp("optimized") / "minilm.onnx")
    fused = "Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"
    assert operators_in(path) >= {f"com.microsoft::{name}" for name in fused}
    return path


@pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
def test_minilm_after_the_transformer_optimiser(gate, fused_minilm, threads):
    """MiniLM after ONNX Runtime's transformer optimiser, beside its plain export."""
    feeds = models.minilm_feeds(1, 128)
    fused, plain = (
        functools.partial(tl.load(path, threads=threads).run, feeds)
        for path in (fused_minilm, models.minilm())
    )
    models.assert_agrees(fused(), peer_session(fused_minilm).run(None, feeds))
    gate.compare(fused, plain, at_most=1.05, calls=11, threaded=threads > 1)
