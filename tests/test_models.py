"""The real models, unmodified, beside ONNX Runtime."""

import numpy as np
import pytest

import thunkline as tl
from support import models, task_names
from support.graphs import peer_session


@pytest.fixture(scope="module")
def minilm():
    return tl.load(models.minilm(), threads=2, debug=True)


def test_minilm_agrees_at_any_size_from_one_variant(minilm, forbid_compiling):
    peer = peer_session(models.minilm())
    for batch, length in (1, 1), (1, 16), (3, 37), (1, 128), (8, 64), (2, 200), (1, 512):
        feeds = models.minilm_feeds(batch, length)
        models.assert_agrees(minilm.run(feeds), peer.run(None, feeds))
        forbid_compiling()
    assert minilm(**models.minilm_feeds(0, 5)).shape == (0, 5, 384)


def test_minilm_agrees_without_the_rewriter():
    feeds = models.minilm_feeds(2, 19)
    ours = tl.load(models.minilm(), optimize=False).run(feeds)
    models.assert_agrees(ours, peer_session(models.minilm()).run(None, feeds))


def test_minilm_is_fused(minilm):
    names = task_names(minilm, *models.minilm_feeds(1, 8).values())
    names = [name for name in names if "poison" not in name]
    counts = [sum(part in name for name in names) for part in ("Attention", "LayerNorm", "gelu")]
    assert counts == [6, 13, 6]
    assert len(names) < 60
    assert not any(name.startswith("copy") for name in names)


def test_minilm_would_stay_on_a_gpu():
    report = tl.load(models.minilm(), device="cuda").explain(**models.minilm_feeds(2, 16))
    on_host = [task.name for task in report.tasks if task.stream == "cpu"]
    assert all(name.startswith("copy") for name in on_host)
    assert [task.name for task in report.tasks].count("download") == 1


def test_minilm_refuses_bad_input_and_goes_on(minilm):
    feeds = models.minilm_feeds(1, 8)
    before = minilm(**feeds)
    with pytest.raises(tl.ThunklineError, match=r"word_embeddings/Gather.*index 30522"):
        minilm(**feeds | {"input_ids": np.full((1, 8), 30522)})
    with pytest.raises(tl.ThunklineError, match="sizes 513 and 512 do not broadcast"):
        minilm(**models.minilm_feeds(1, 513))
    np.testing.assert_array_equal(minilm(**feeds), before)


@pytest.mark.parametrize(
    ("stage", "sizes"),
    [
        ("classifier", [(1, 48, 192), (3, 48, 77)]),
        ("recogniser", [(1, 48, 320), (2, 48, 131)]),
        ("detector", [(1, 64, 96), (2, 160, 32)]),
    ],
)
def test_ocr_agrees_at_any_size_and_stays_channels_last(stage, sizes, forbid_compiling):
    model, peer = tl.load(models.ocr(stage), threads=2, debug=True), peer_session(models.ocr(stage))
    for batch, height, width in sizes:
        feeds = {"x": models.image(batch, 3, height, width)}
        np.testing.assert_allclose(model(**feeds), *peer.run(None, feeds), 1e-3, 1e-4, strict=True)
        forbid_compiling()
    reasons = {copy.reason for copy in model.explain(**feeds).copies}
    assert reasons <= {"poison", "Concat", "Interleave"}


def test_silero_streams_at_both_rates(options):
    model, peer = tl.load(models.silero(), **options), peer_session(models.silero())
    for rate, batch in (16000, 1), (8000, 1), (16000, 3), (8000, 2):
        ours, theirs = models.silero_feeds(rate, batch), models.silero_feeds(rate, batch)
        noise = ours["input"]
        for chunk in range(20):
            time = (np.arange(noise.shape[1]) + chunk * rate * 0.032) / rate
            vowel = sum(np.sin(2 * np.pi * 130 * k * time) / k for k in range(1, 12))
            ours["input"] = theirs["input"] = np.float32(0.1 * noise + 0.2 * vowel * (chunk > 5))
            results, expected = model.run(ours), peer.run(None, theirs)
            models.assert_agrees(results, expected)
            ours["state"], theirs["state"] = results["stateN"], expected[1]
