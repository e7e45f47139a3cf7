"""Turns the command line's words into a model's path and its inputs."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...descriptors import Port
from ...errors import InputError, ModelError, UnsupportedError
from ..api.models import as_model_input

_HUB = "hf://"


def locate_model(name: str) -> str:
    """A local path. A file on Hugging Face is downloaded once, to that library's own cache."""
    if not name.startswith(_HUB):
        return name
    parts = name.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{name}: expected {_HUB}owner/repo/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(f"{_HUB} needs the onnx extra: thunkline[onnx]") from None
    try:
        return hf_hub_download("/".join(parts[:2]), parts[2])
    except Exception as error:  # Its errors are of many kinds, its HTTP client's among them.
        raise ModelError(f"{name}: cannot be downloaded: {' '.join(str(error).split())}") from error


def make_feeds(
    ports: Sequence[Port], sources: Sequence[str], shapes: Sequence[str], seed: int
) -> dict[str, np.ndarray]:
    """An array for each input: the one that `sources` gives, or else a random one."""
    names = [port.name for port in ports]
    given: dict[str, Any] = {}
    for source in sources:
        name, text = _split(source, names)
        found = _read(text)
        if not isinstance(found, dict):
            found = {name or _only_input(names, text): found}
        elif name:
            raise InputError(f"--input {source}: an .npz file names its own inputs")
        if unknown := [key for key in found if key not in names]:
            raise InputError(f"--input {source}: expected some of {names}, got {unknown}")
        given |= found

    random = [port for port in ports if port.name not in given]
    chosen = _shapes(random, shapes, names)
    generator = np.random.default_rng(abs(seed))
    given |= {port.name: _random(generator, port, chosen.get(port.name)) for port in random}
    return {port.name: as_model_input(port, given[port.name]) for port in ports}


def _split(word: str, names: Sequence[str]) -> tuple[str, str]:
    """NAME=TEXT as a pair. The name may be absent, and either part may hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if word.startswith(f"{name}="):
            return name, word[len(name) + 1 :]
    if match := re.match(r"([^/\\]*)=", word):
        raise InputError(f"{word}: expected one of the inputs {list(names)}, got {match[1]!r}")
    return "", word


def _only_input(names: Sequence[str], text: str) -> str:
    if len(names) != 1:
        raise InputError(f"--input {text}: expected NAME={text}, with one of {list(names)}")
    return names[0]


def _read(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with open(text, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"{text}: cannot be read: {error.strerror or error}") from error
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{text}: expected an .npy or .npz file of numbers") from error


def _shapes(
    random: Sequence[Port], words: Sequence[str], names: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for word in words:
        name, text = _split(word, names)
        if not re.fullmatch(r"\d+([x,]\d+)*", text):
            raise InputError(f"--shape {word}: expected sizes such as 1x128")
        shape = tuple(map(int, re.split("[x,]", text)))
        takers = [port for port in random if (port.name == name if name else port.fits(shape))]
        if not takers:
            listed = ", ".join(f"{port.name}: {port}" for port in random) or "none"
            raise InputError(f"--shape {word} fits no random input; those are {listed}")
        for port in takers:
            if name or port.name not in shapes:
                shapes[port.name] = shape
    return shapes


def _random(
    generator: np.random.Generator, port: Port, shape: tuple[int, ...] | None
) -> np.ndarray:
    if shape is None:
        if port.shape is None:
            raise InputError(
                f'input "{port.name}" has no declared shape; give --shape {port.name}=SIZES'
            )
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
    try:
        # Integers are 0 or 1, which suits masks and indexes nearly every table.
        is_float = np.dtype(port.dtype).kind not in "biu"
        values = generator.standard_normal(shape) if is_float else generator.integers(0, 2, shape)
    except (MemoryError, ValueError) as error:
        raise InputError(
            f'input "{port.name}": cannot make an array of shape {shape}: {error}'
        ) from error
    return np.asarray(values, port.dtype)
