"""The integers that stand for strings in a graph.

The model's own strings come first. Those that a call brings or makes follow, and last as long as
that call.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar

import numpy as np

#: The codes of the running call's strings that the model lacks, in the order of those codes.
_NEW: ContextVar[dict[str, int]] = ContextVar("new strings")


class CallStrings:
    """A context manager for one call, within which strings that the model lacks have codes."""

    def __enter__(self) -> None:
        self._token = _NEW.set({})

    def __exit__(self, *exception: object) -> None:
        _NEW.reset(self._token)


class StringCodes:
    """Converts between the strings of one model's calls and their codes."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self._strings = np.array(vocabulary, object)
        self._codes = {text: code for code, text in enumerate(vocabulary)}

    def encode(self, strings: Iterable[str]) -> np.ndarray:
        known, new = self._codes, _NEW.get()
        codes = [
            known[text] if text in known else new.setdefault(text, len(known) + len(new))
            for text in strings
        ]
        return np.array(codes, np.int64)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        strings = np.asarray(self._strings.take(codes, mode="clip"), object)
        if (new := _NEW.get(None)) and (is_new := codes >= len(self._codes)).any():
            strings[is_new] = np.array([*new], object)[codes[is_new] - len(self._codes)]
        return strings
