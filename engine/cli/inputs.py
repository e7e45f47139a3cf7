"""Turns the command line's words into a model's inputs."""

from __future__ import annotations

import json
import re
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...descriptors import STRINGS, Port, is_low_bit
from ...errors import InputError
from ..api.encoding import as_strings
from ..api.models import as_model_input


class _Archive(dict[str, np.ndarray]):
    """The arrays of an .npz file. Any other dict is the value of one input."""


def make_feeds(
    ports: Sequence[Port], sources: Sequence[str], shapes: Sequence[str], seed: int
) -> dict[str, Any]:
    """A value for each input: the one that `sources` gives, or else a random array."""
    names = [port.name for port in ports]
    given: dict[str, Any] = {}
    for source in sources:
        name, text = _split(source, names)
        found = _read(text)
        if not isinstance(found, _Archive):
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
    return {port.name: _typed(port, given[port.name]) for port in ports}


def _typed(port: Port, item: Any) -> Any:
    """In the form that ONNX Runtime takes too."""
    match port.containers:
        case []:
            if port.has_strings:
                return as_strings(port, item).astype(object)
            return as_model_input(port, _cast(port, item))
        case ["optional", *_]:
            return None if item is None else _typed(port.element, item)
        case ["seq"] if isinstance(item, list):
            return [_typed(replace(port.element, shape=None), x) for x in item]
        case ["map"] if isinstance(item, dict):
            # JSON's keys are always strings.
            keys = [key if port.key == STRINGS else _integer(port, key) for key in item]
            values = _typed(Port(port.name, port.dtype, (None,)), list(item.values()))
            return dict(zip(keys, values.tolist(), strict=True))
    raise InputError(f'input "{port.name}": expected {port} in JSON, got {item!r:.60}')


def _integer(port: Port, key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise InputError(f'input "{port.name}": expected integers as keys, got {key!r}') from None


def _cast(port: Port, item: Any) -> Any:
    """NumPy saves float64 and its own width of integers unasked. Floats may be rounded."""
    if not isinstance(item, np.ndarray) or port.dtype is None or item.dtype == port.dtype:
        return item
    if item.dtype == "V1" and is_low_bit(port.dtype):
        return item.view(port.dtype)
    if item.dtype.kind not in "iuf" or port.dtype.kind in "OU":
        return item
    with np.errstate(all="ignore"):
        array = item.astype(port.dtype)
    is_float = np.array(0.5).astype(port.dtype) == 0.5
    lost = np.isfinite(array) != np.isfinite(item) if is_float else array != item
    if lost.any():
        raise InputError(f'input "{port.name}": {port.dtype} cannot hold {item[lost][0]}')
    print(
        f'thunkline: note: input "{port.name}" is cast from {item.dtype} to {port.dtype}',
        file=sys.stderr,
    )
    return array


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
            return loaded if isinstance(loaded, np.ndarray) else _Archive(loaded)
    except OSError as error:
        raise InputError(f"{text}: cannot be read: {error.strerror or error}") from error
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{text}: expected an .npy or .npz file of numbers or strings") from error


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
    if not port.is_numeric:
        raise InputError(
            f'input "{port.name}" is {port.type}, which is never random; '
            f"give --input {port.name}=JSON"
        )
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
