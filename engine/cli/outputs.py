"""A model's results as arrays, which the command can print, save and compare."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def as_arrays(values: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Returns values as named arrays: several for a container, and none for an empty one."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in values.items():
        for part, array in _named_arrays(name, value):
            # A part of the sequence "y" must not take the place of an output "y.0".
            while part in arrays or (part != name and part in values):
                part += "_"
            arrays[part] = array
    return arrays


def _named_arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    match value:
        case dict():
            yield f"{name}.keys", np.array(list(value))
            yield f"{name}.values", np.array(list(value.values()))
        case [dict() as first, *_]:  # ZipMap gives each the same keys.
            yield f"{name}.keys", np.array(list(first))
            yield f"{name}.values", np.array([list(row.values()) for row in value], np.float32)
        case list():
            for position, item in enumerate(value):
                yield from _named_arrays(f"{name}.{position}", item)
        case np.ndarray():
            # An array of objects could only be saved as a pickle.
            yield name, value.astype(str) if value.dtype.hasobject else value
