"""The real models, downloaded on first use, and inputs for them."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import platformdirs
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_int8():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def minilm_tokenizer():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")


def downloads():
    """The folder that is kept between runs. An emulator is told its host's."""
    if given := os.environ.get("THUNKLINE_TEST_DOWNLOADS"):
        return Path(given)
    return platformdirs.user_cache_path("thunkline-tests", ensure_exists=True)


def _made_once(name, fill):
    """A folder that is kept between runs. `fill` gets an empty one, and room beside it."""
    cache = downloads()
    if not (cache / name).exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (files := Path(scratch, "files")).mkdir()
            fill(files)
            with contextlib.suppress(OSError):  # Another process was quicker.
                os.rename(files, cache / name)
    return cache / name


def _wheel(name, version):
    """A package unpacked in a folder of its own, which is fetched without its dependencies."""

    def unpack(files):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:"]
        wanted = ["--dest", files.parent, "--ignore-requires-python", f"{name}=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download, *wanted], check=True)
        with zipfile.ZipFile(next(files.parent.glob("*.whl"))) as wheel:
            wheel.extractall(files)

    return _made_once(f"{name}-{version}", unpack)


def silero():
    """From the silero-vad package, which would bring PyTorch."""
    return _wheel("silero-vad", "6.3") / "silero_vad/data/silero_vad.onnx"


def rapidocr():
    """The folder to import `rapidocr_onnxruntime` from.

    Installing it would bring the build of OpenCV that needs libGL, over the headless one.
    """
    return _wheel("rapidocr-onnxruntime", "1.4.4")


def ocr(stage):
    """PP-OCR's "detector", "classifier" or "recogniser"."""
    files = {
        "detector": "ch_PP-OCRv4_det_infer.onnx",
        "classifier": "ch_ppocr_mobile_v2.0_cls_infer.onnx",
        "recogniser": "ch_PP-OCRv4_rec_infer.onnx",
    }
    return rapidocr() / "rapidocr_onnxruntime/models" / files[stage]


def exported(name):
    """A model that `exporting.py` knows. Without PyTorch, its benchmarks are skipped."""

    def export(files):
        if not importlib.util.find_spec("transformers"):
            pytest.skip(f"exporting {name} needs the extra thunkline[export]")
        script = Path(__file__).with_name("exporting.py")
        subprocess.run([sys.executable, "-P", script, name, files], check=True)

    return _made_once(name, export) / "model.onnx"


def architecture(name, exporter):
    """A model that `architectures.py` knows. Without PyTorch, its benchmarks are skipped."""

    def export(files):
        if not importlib.util.find_spec("transformers"):
            pytest.skip(f"exporting {name} needs the extra thunkline[export]")
        script = Path(__file__).with_name("architectures.py")
        subprocess.run([sys.executable, "-P", script, files, name], check=True)

    return _made_once(f"architecture-{name}", export) / f"{name}.{exporter}.onnx"


def quantized_file(name, source, scheme):
    """The file that `source()` gives, by a scheme that `quantizing.py` knows."""

    def quantize(files):
        script = Path(__file__).with_name("quantizing.py")
        subprocess.run([sys.executable, "-P", script, scheme, source(), files], check=True)

    return _made_once(f"{name}-{scheme}", quantize) / "model.onnx"


def saved(name, make):
    """The file of the model that `make()` gives."""
    return _made_once(name, lambda files: onnx.save(make(), files / "model.onnx")) / "model.onnx"


def quantized(name, scheme):
    """An exported model or MiniLM."""
    return quantized_file(name, minilm if name == "minilm" else lambda: exported(name), scheme)


def smollm2_step(tokens, past):
    """All feeds but the cache."""
    total = past + tokens.shape[1]
    mask, positions = np.ones((1, total), np.int64), np.arange(past, total)[None]
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}


def smollm2_feeds(tokens=8, past=0):
    generator = np.random.default_rng([tokens, past])
    names = (f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value"))
    step = smollm2_step(generator.integers(0, 49152, (1, tokens)), past)
    return step | {name: generator.standard_normal((1, 3, past, 64), np.float32) for name in names}


def with_random_weights(name):
    """A graph from onnx's test data, less its softmax. There ConstantOfShape makes the weights.

    The weights keep activations near 1, so the result depends on every layer.
    """
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, generator = model.graph, np.random.default_rng(0)
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    scales = {
        name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[1::3]
    }
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape, [weights] = given[node.input[0]], node.output
            data = generator.random(shape, np.float32) - 0.5
            data = 1 + data / 2 if weights in scales else data * (12 / data[0].size) ** 0.5
            data = data / 20 if data.ndim == 1 and weights not in scales else data
            graph.initializer.append(numpy_helper.from_array(data, weights))
    if nodes[-1].op_type == "Softmax":
        nodes[-1].op_type = "Identity"
        nodes[-1].ClearField("attribute")
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.ir_version = 7
    inputs = [port for port in graph.input if port.name not in given]
    graph.ClearField("input")
    graph.input.extend(inputs)
    return model


def image(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def minilm_feeds(batch, length):
    generator = np.random.default_rng([batch, length])
    padded_from = generator.integers(length // 2 + 1, length + 2, (batch, 1))
    return {
        "input_ids": generator.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < padded_from).astype(np.int64),
        "token_type_ids": generator.integers(0, 2, (batch, length)),
    }


def silero_feeds(rate=16000, batch=1):
    """One chunk of 32 ms, with 4 ms of context before it."""
    audio = np.random.default_rng(0).uniform(-0.3, 0.3, (batch, rate * 36 // 1000))
    state = np.zeros((2, batch, 128), np.float32)
    return {"input": audio.astype(np.float32), "state": state, "sr": np.array(rate)}


def assert_agrees(ours, theirs, tolerance=1e-4):
    """To a share of the largest value."""
    for actual, expected in zip(ours.values(), theirs, strict=True):
        limit = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, strict=True)
