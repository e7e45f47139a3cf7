"""Turns the command line's words into a model's inputs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.dtypes import STRINGS, is_low_bit
from ...descriptors import Port
from ...errors import InputError
from ..models.encoding import as_strings
from ..models.frontend import as_model_input
from .files import read_inputs


def make_feeds(
    ports: Sequence[Port], sources: Sequence[str], shapes: Sequence[str], seed: int
) -> dict[str, Any]:
    """Returns a value for each input: the one that `sources` gives, or else a random array."""
    names = [port.name for port in ports]
    given: dict[str, Any] = {}
    for source in sources:
        name, text = _split_source(source, names)
        found = read_inputs(text, ports, ports[names.index(name)] if name else None)
        if unknown := [key for key in found if key not in names]:
            raise InputError(f"--input {source}: expected some of {names}, got {unknown}")
        given |= found

    random = [port for port in ports if port.name not in given]
    chosen = _shapes(random, shapes, names)
    generator = np.random.default_rng(abs(seed))
    given |= {port.name: _random(generator, port, chosen.get(port.name)) for port in random}
    feeds = {port.name: _typed(port, given[port.name]) for port in ports}
    if sources and (forgotten := [port.name for port in random if port.name not in chosen]):
        _note(f"inputs {forgotten} are not given, and so are random")
    return feeds


def _typed(port: Port, item: Any) -> Any:
    """Returns `item` with the port's dtype, in a form that ONNX Runtime takes too."""
    match port.containers:
        case []:
            if port.has_strings:
                return as_strings(port, item).astype(object)
            array = as_model_input(port, _cast(port, item))
            if not isinstance(item, np.ndarray):
                _require_kept(port, np.array(item), array)
            return array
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


def _cast(port: Port, item: object) -> object:
    """Casts an array to the port's dtype, since NumPy saves 64 bits unasked. Floats may round."""
    if not isinstance(item, np.ndarray) or port.dtype is None or item.dtype == port.dtype:
        return item
    # An .npy file holds the types that NumPy lacks as bare bytes.
    is_foreign = is_low_bit(port.dtype) or port.dtype.name == "bfloat16"
    if is_foreign and item.dtype == f"V{port.dtype.itemsize}":
        return item.view(port.dtype)
    if item.dtype.kind not in "iuf" or port.dtype.kind in "OU":
        return item
    with np.errstate(all="ignore"):
        array = item.astype(port.dtype)
    _require_kept(port, item, array)
    _note(f'input "{port.name}" is cast from {item.dtype} to {port.dtype}')
    return array


def _require_kept(port: Port, item: np.ndarray, array: np.ndarray) -> None:
    """Raises if casting `item` to `array` has lost more than a float's last digits."""
    if np.array(0.5).astype(array.dtype) != 0.5:
        lost = array != item
    else:
        import ml_dtypes

        # Some narrow floats saturate. What underflows is harmless only beside larger numbers.
        exact, is_finite = item.astype(float), np.isfinite(item)
        allowed = float(ml_dtypes.finfo(array.dtype).eps) * abs(exact[is_finite]).max(initial=0)
        with np.errstate(invalid="ignore"):
            is_far = abs(array.astype(complex) - exact) > allowed
        lost = (np.isfinite(array) != is_finite) | is_far
    if lost.any():
        raise InputError(f'input "{port.name}": {port.dtype} cannot hold {item[lost][0]}')


def _note(text: str) -> None:
    print(f"thunkline: note: {text}", file=sys.stderr)


def _split(word: str, names: Sequence[str]) -> tuple[str, str]:
    """Splits NAME=TEXT. The name may be absent, and either part may hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if word.startswith(f"{name}="):
            return name, word[len(name) + 1 :]
    if match := re.match(r"([^/\\]*)=", word):
        raise InputError(f"{word}: expected one of the inputs {list(names)}, got {match[1]!r}")
    return "", word


def _split_source(word: str, names: Sequence[str]) -> tuple[str, str]:
    """Splits the NAME=SOURCE of `--input`, where a file may be called batch=2.npy."""
    if word.startswith(("{", "[", '"')) and not word.startswith(tuple(names)):
        return "", word
    if not os.path.isfile(word):
        return _split(word, names)
    for name in names:
        if word.startswith(f"{name}=") and os.path.isfile(rest := word[len(name) + 1 :]):
            raise InputError(f"--input {word}: both files exist; write ./{word} or {name}=./{rest}")
    return "", word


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
