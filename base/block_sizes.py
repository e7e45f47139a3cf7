"""Chooses the block size of a model that ONNX Runtime has saved with its channels in blocks."""

from __future__ import annotations

import os

from ..errors import InputError, ModelError

#: The sizes that ONNX Runtime uses, by the CPU.
BLOCK_SIZES = 8, 16
#: The key that states the size, in a model's metadata or among a session's entries.
BLOCK_SIZE_KEY = "thunkline.block_size"
_VARIABLE = "THUNKLINE_BLOCK_SIZE"


def choose_block_size(name: str, possible: tuple[int, ...], given: object) -> int | None:
    """Returns the block size that is `given`, or proved by the file, or set in the environment.

    `possible` has the sizes that the file allows, and is empty for a model without blocks. Returns
    None for such a model, and where nothing tells the size.
    """
    if given is not None:
        size = _parsed("block_size=", given)
        if possible and size not in possible:
            raise InputError(f"block_size=: {name} has blocks of {possible[0]}, got {size}")
        return size if possible else None
    if len(possible) > 1:
        return _parsed(_VARIABLE, text) if (text := os.environ.get(_VARIABLE)) else None
    return possible[0] if possible else None


def unknown_block_size(name: str) -> ModelError:
    return ModelError(
        f"{name}: ONNX Runtime has saved it with its channels in blocks, whose size the file does "
        "not tell. Load the model that it was made from, which is as fast, or save it at "
        "ORT_ENABLE_EXTENDED. Or give the size: 8 if it was saved on x86 without AVX-512, and "
        "otherwise 16. That is block_size= of tl.load, --block-size of the command, the session "
        f'entry "{BLOCK_SIZE_KEY}" of tl.ort, or {_VARIABLE} in the environment, which also '
        "serves for opening a pickle."
    )


def _parsed(role: str, given: object) -> int:
    for size in BLOCK_SIZES:
        if str(given) == str(size):
            return size
    raise InputError(f"{role}: expected {' or '.join(map(str, BLOCK_SIZES))}, got {given!r}")
