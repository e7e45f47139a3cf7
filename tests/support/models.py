"""The real models, downloaded on first use, and inputs for them."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

_SILERO_VERSION = "6.3"


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def silero():
    """The model from the silero-vad wheel, which is fetched without its dependency on PyTorch."""
    folder = platformdirs.user_cache_path("thunkline-tests", ensure_exists=True)
    path = folder / f"silero_vad-{_SILERO_VERSION}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            wanted = f"silero-vad=={_SILERO_VERSION}"
            download = [
                "download",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--dest",
                scratch,
            ]
            subprocess.run([sys.executable, "-m", "pip", *download, wanted], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                os.replace(wheel.extract("silero_vad/data/silero_vad.onnx", scratch), path)
    return path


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


def assert_agrees(ours, theirs):
    """To 1e-4 of the largest value."""
    for actual, expected in zip(ours.values(), theirs, strict=True):
        limit = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, strict=True)
