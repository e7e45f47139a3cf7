"""Packages that import `onnxruntime`, unchanged. They give the same on either engine."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from support import clients, models, run_python

SCRIPT = """
    import json, sys
    sys.path.insert(0, {folder!r})
    {prepare}
    {client}
    print(json.dumps([sys.modules["onnxruntime"].__name__, result]))
"""


def on_both(folder, client, cwd):
    """What `client` leaves in `result`: on Thunkline, and on ONNX Runtime."""

    def run(prepare, engine):
        script = SCRIPT.format(folder=str(folder), prepare=prepare, client=client)
        # Some clients take a GPU if there is one, and the simulated one is far too slow.
        settings = {"THUNKLINE_VERIFY": "", "NUMBA_ENABLE_CUDASIM": 0, "CUDA_VISIBLE_DEVICES": ""}
        name, result = json.loads(run_python(script, cwd=cwd, timeout=300, **settings))
        assert name == engine
        return result

    install = "import thunkline.ort; thunkline.ort.install()"
    return run(install, "thunkline.ort"), run("", "onnxruntime")


def test_rapidocr_reads_the_same_text(tmp_path):
    lines = ["One native call", "Version 3.14"]
    image, font = Image.new("RGB", (340, 160), "white"), ImageFont.load_default(36)
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((20, 25 + 60 * number), line, "black", font)
    image.save(tmp_path / "text.png")
    client = """
    from rapidocr_onnxruntime import RapidOCR
    result = [text for _, text, _ in RapidOCR(det_limit_side_len=160)("text.png")[0]]
    """
    ours, real = on_both(models.rapidocr(), client, tmp_path)
    assert ours == real
    assert "".join(real).replace(" ", "") == "".join(lines).replace(" ", "")


def test_fastembed_gives_the_same_embeddings(tmp_path):
    clients.link_minilm(tmp_path)
    client = """
    from fastembed import TextEmbedding
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, cache_dir=".", specific_model_path=".", local_files_only=True)
    result = [x.tolist() for x in model.embed(["One native call", "A longer text, to pad that"])]
    """
    ours, real = on_both(clients.fastembed(), client, tmp_path)
    assert np.shape(real) == (2, 384)
    np.testing.assert_allclose(ours, real, atol=1e-5)


@pytest.mark.slow
def test_piper_speaks_the_same(tmp_path):
    client = f"""
    from piper import PiperVoice, SynthesisConfig
    voice = PiperVoice.load({clients.piper_voice()!r})
    [speech] = voice.synthesize("One native call.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    result = speech.audio_float_array.tolist()
    """
    ours, real = on_both(clients.piper(), client, tmp_path)
    assert len(real) > 10_000
    np.testing.assert_allclose(ours, real, atol=1e-3)


def test_magika_tells_the_same_type_of_file(tmp_path):
    client = f"""
    from magika import Magika
    found = Magika().identify_path({__file__!r})
    result = str(found.output.label), found.score
    """
    (label, score), real = on_both(clients.magika(), client, tmp_path)
    assert label == real[0] == "python"
    assert abs(score - real[1]) < 1e-5
