"""Packages that use ONNX Runtime, each in a folder of its own, and the files that they need."""

import shutil
import subprocess
import sys

import numpy as np
from huggingface_hub import hf_hub_download

from support import models


def _installed(*requirements):
    """Without their dependencies, which would replace the packages under test."""

    def install(files):
        command = ["install", "--quiet", "--no-deps", "--only-binary=:all:", "--target", files]
        subprocess.run([sys.executable, "-m", "pip", *command, *requirements], check=True)

    name = requirements[0].replace("==", "-")
    return models._made_once(f"{name}-{sys.implementation.cache_tag}", install)


def fastembed():
    """It needs an older tokenizers than the tests have."""
    requests = "requests", "certifi", "charset-normalizer", "idna", "urllib3"
    return _installed(
        "fastembed==0.10.0", "tokenizers==0.22.1", "loguru", "mmh3", "py-rust-stemmers", *requests
    )


def piper():
    return _installed("piper-tts==1.8.0", "pathvalidate")


def magika():
    """Its model comes with it."""
    return _installed("magika==1.0.3")


def link_minilm(folder):
    """As fastembed expects to find it."""
    shutil.copy(models.minilm(), folder / "model.onnx")
    for name in "config", "special_tokens_map", "tokenizer", "tokenizer_config":
        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"{name}.json")
        shutil.copy(source, folder / f"{name}.json")


def piper_feeds():
    """A short sentence, without noise."""
    phonemes = np.random.default_rng(0).integers(3, 100, (1, 40))
    return {"input": phonemes, "input_lengths": np.array([40]), "scales": np.float32([0, 1, 0])}


def piper_voice():
    """Its configuration lies beside it."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{voice}.json")
    return hf_hub_download("rhasspy/piper-voices", voice)
