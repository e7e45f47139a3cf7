"""Debugging tasks: dumps, the search for NaN, and guard bytes. Each runs only on request."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...base.abi import ALIGNMENT
from ...base.dtypes import for_npy
from ...base.messages import describe
from ...errors import InputError, KernelError, NotFiniteError
from ...graph.contents import ReadHost
from ...graph.ir import Op
from ...graph.layout import Layout
from ...graph.ops.control import Control
from ...graph.shapes import TensorType
from ..tasks.buffers import BufferSlice
from .callbacks import callback
from .emitter import Emitter

#: NaN as a float, and -1 as an integer.
POISON = np.array(0xFF, np.uint8)
_GUARD_BYTES = 4 * ALIGNMENT

_After = Callable[[Sequence[BufferSlice]], None]
#: May emit tasks before those of a node, given its operands. Returns what takes its results after.
Probe = Callable[[Emitter, Op, Sequence[BufferSlice]], _After]


def probes_of(folder: object, only: object, check_finite: bool) -> list[Probe]:
    """Returns the probes that the options ask for.

    The dump goes first, so that it includes the task at which a call stops.
    """
    texts = [only] if isinstance(only, str) else only
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise InputError(f"dump_only=: expected a string or a list of strings, got {only!r}")
    if not isinstance(folder, str | os.PathLike) and (folder is not None or texts):
        raise InputError(f"dump=: expected the path of a folder, got {folder!r}")
    dumps: list[Probe] = [] if folder is None else [_Dump(Path(folder).absolute(), texts).probe]
    return [*dumps, _probe_finite] if check_finite else dumps


def _ignore(results: Sequence[BufferSlice]) -> None:
    pass


class _Dump:
    """Saves tasks' operands and results, numbered on from the files already in the folder."""

    def __init__(self, folder: Path, texts: Sequence[str]) -> None:
        self._folder, self._texts = folder, texts
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            held = (re.match(r"(\d+)_", path.name) for path in folder.glob("*.npy"))
            last = max((int(match[1]) for match in held if match), default=-1)
        self._numbers = itertools.count(last + 1)
        self._thread = threading.local()

    def probe(self, emitter: Emitter, op: Op, operands: Sequence[BufferSlice]) -> _After:
        label = f"{op.name} [{emitter.location}]"
        is_chosen = not self._texts or any(text in label for text in self._texts)
        if not is_chosen or isinstance(op, Control | ReadHost):
            return _ignore
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:120]

        def emit(role: str, slices: Sequence[BufferSlice]) -> None:
            emitter.emit(callback("dump", functools.partial(self._save, stem, role), slices))

        emit("input", list(operands))
        return functools.partial(emit, "output")

    def _save(self, stem: str, role: str, *arrays: np.ndarray) -> None:
        if role == "input":
            self._thread.number = next(self._numbers)
        with self._writing():
            for position, array in enumerate(arrays):
                name = f"{self._thread.number:06}_{stem}.{role}{position}.npy"
                np.save(self._folder / name, for_npy(array))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"dump=: {self._folder} cannot be written: {error.strerror}"
            ) from error


def _probe_finite(emitter: Emitter, op: Op, operands: Sequence[BufferSlice]) -> _After:
    # A result that nothing reads is a workspace.
    numbers = [
        number
        for number, type_ in enumerate(emitter.types)
        if type_.dtype.kind not in "biu" and emitter.is_read(number)
    ]
    if not numbers or isinstance(op, Control):
        return _ignore

    location = emitter.location

    def check(*arrays: np.ndarray) -> None:
        for number, array in zip(numbers, arrays, strict=True):
            if not (finite := np.isfinite(array)).all():
                index = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
                raise NotFiniteError(
                    f"{location}: {op.name} produced {array[index]} at {list(index)} of "
                    f"output {number}, {describe(array.dtype, array.shape)}"
                )

    return lambda results: emitter.emit(
        callback("check finite", check, [results[number] for number in numbers])
    )


def guarded(type_: TensorType, device: str) -> BufferSlice:
    """Returns a new slice between guard bytes, which the poison of debug mode fills too."""
    plain = BufferSlice.new(type_, device)
    plain.buffer.size += 2 * _GUARD_BYTES
    return replace(plain, layout=Layout.dense(type_.shape, _GUARD_BYTES // type_.dtype.itemsize))


def check_guards(emitter: Emitter, slices: Sequence[BufferSlice]) -> None:
    location = emitter.location

    def check(*guards: np.ndarray) -> None:
        for position, guard in enumerate(guards):
            if (guard != POISON).any():
                side = "past the end" if position % 2 else "before the start"
                raise KernelError(f"{location} wrote {side} of its output {position // 2}")

    starts = ((x, start) for x in slices for start in (0, _GUARD_BYTES + x.size))
    guards = [BufferSlice.of_bytes(x.buffer, _GUARD_BYTES, start) for x, start in starts]
    emitter.emit(callback("check guard bytes", check, guards))
