"""What the operators on text do while a model runs. Each is a Python task.

Patterns have RE2's syntax, so matching takes linear time whatever the model and the text.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ...string_codes import StringCodes

Splitter = Callable[[str], Sequence[str]]

# Runs of one class of ASCII characters, as scikit-learn's vectorisers have. On those, Python's
# engine agrees with RE2, and takes a tenth of the time of RE2's binding.
_RUNS = re.compile(r"\[\^?(?:\w-\w|[\w'])+\]\+", re.ASCII)
_START, _END = "\x02", "\x03"


def elementwise(function: Callable[..., Any], codes: StringCodes, *operands: np.ndarray) -> Any:
    """Calls `function` on the elements of vectors, and gives the codes of any strings."""
    columns = ((codes.decode(x["string"]) if x.dtype.names else x).tolist() for x in operands)
    results = list(map(function, *columns))
    return codes.encode(results) if results and type(results[0]) is str else results


def without(
    words: Collection[str], fold: Callable[[str], str], codes: StringCodes, x: np.ndarray
) -> np.ndarray:
    """Drops the strings that `fold` maps to one of `words`. An empty string is left at least."""
    kept = [text for text in codes.decode(x["string"]) if fold(text) not in words]
    return codes.encode(kept or [""])


def split(
    splitter: Splitter, padding: str, codes: StringCodes, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a padded row of pieces for each string, and how many pieces it has."""
    rows = list(map(splitter, codes.decode(x["string"]).tolist()))
    counts = np.array(list(map(len, rows)), np.int64)
    pieces = np.full((len(rows), counts.max(initial=0)), codes.encode([padding]))
    pieces[np.arange(pieces.shape[1]) < counts[:, None]] = codes.encode(itertools.chain(*rows))
    return pieces, counts


def ranked(codes: StringCodes, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each string's position among the distinct ones in order, and the codes of those."""
    _, first, ranks = np.unique(codes.decode(x["string"]), return_index=True, return_inverse=True)
    return ranks, x["string"][first]


@functools.lru_cache
def compiled(pattern: str) -> Any:
    """Compiles an RE2 pattern, which takes the longest of the matches that start first."""
    import re2

    options = re2.Options()
    options.longest_match = options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is no pattern of RE2: {error.args[0].decode()}") from None


def matches_whole(pattern: str, text: str) -> bool:
    return compiled(pattern).fullmatch(text) is not None


def at_delimiter(delimiter: str, most: int, text: str) -> list[str]:
    """Splits at most `most` times. Without a delimiter, it splits at runs of whitespace."""
    return text.split(delimiter, most) if delimiter and text else text.strip().split(None, most)


def matches(pattern: str, least: int, text: str) -> list[str]:
    """Returns the matches of `pattern` that have at least `least` characters."""
    if _RUNS.fullmatch(pattern):
        return re.findall(f"{pattern[:-1]}{{{least},}}", text)
    # A match that is too short may hide a longer one which starts inside it.
    expression, data, found, start = compiled(pattern), text.encode(), [], 0
    while start < len(data) and (match := expression.search(data, start)):
        token, start = match[0].decode(), match.end()
        if len(token) >= least:
            found.append(token)
        else:
            first = data[match.start() : match.start() + 4].decode(errors="ignore")[:1]
            start = match.start() + max(len(first.encode()), 1)
    return found


def between(separators: Sequence[str], least: int, text: str) -> list[str]:
    """Splits `text` at each separator in turn, and keeps pieces of at least `least` characters."""
    pieces = [text]
    for expression in map(compiled, separators):
        pieces = [x for piece in pieces for x in expression.split(piece) if len(x) >= least]
    return pieces


def marked(splitter: Splitter, text: str) -> list[str]:
    return [_START, *splitter(text), _END]


def lowercase(text: str) -> str:
    """Maps each character to one, whatever its neighbours are, as C's `towlower` does."""
    return text.lower() if text.isascii() else "".join([x.lower()[0] for x in text])


def uppercase(text: str) -> str:
    """Maps each character to one, as C's `towupper` does. So "ß" stays."""
    if len(result := text.upper()) == len(text):
        return result
    return "".join([next(y for y in (x.upper(), x.title(), x) if len(y) == 1) for x in text])


def in_ascii(change: Callable[[bytes], bytes], text: str) -> str:
    return change(text.encode()).decode()


def spelled(number: float) -> str:
    """Returns a number as text, with the digits that ONNX Runtime gives it."""
    if not isinstance(number, float):
        return str(int(number))
    return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")


def integer(text: str) -> int:
    """Parses a number, and drops its fraction."""
    try:
        return int(text)
    except ValueError:
        return int(float(text))
