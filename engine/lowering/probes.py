"""Dumps, the search for NaN, and guard bytes: tasks that only a variant which asks for them has."""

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
from typing import Any

import numpy as np

from ...abi import ALIGNMENT
from ...errors import InputError, KernelError, NotFiniteError
from ...graph.contents import ReadHost
from ...graph.ir import Node
from ...graph.layout import Layout
from ...graph.ops.control import Control
from ...graph.shapes import TensorType, describe
from ..schedule.scheduler import POISON
from ..tasks.buffers import BufferSlice
from .callbacks import python_task
from .lowering import Lowering, Probe

_GUARD_BYTES = 4 * ALIGNMENT
_After = Callable[[Sequence[BufferSlice]], None]


def probes_of(folder: Any, only: Any, check_finite: bool) -> list[Probe]:
    """The dump goes first, so that it has the task at which a call stops."""
    texts = [only] if isinstance(only, str) else only
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise InputError(f"dump_only=: expected a string or a list of strings, got {only!r}")
    if not isinstance(folder, str | os.PathLike) and (folder is not None or texts):
        raise InputError(f"dump=: expected the path of a folder, got {folder!r}")
    dumps: list[Probe] = [] if folder is None else [_Dump(Path(folder).absolute(), texts).probe]
    return dumps + [_probe_finite] * bool(check_finite)


def _ignore(results: Sequence[BufferSlice]) -> None:
    pass


class _Dump:
    """Numbers the runs of tasks, going on from those that the folder already holds."""

    def __init__(self, folder: Path, texts: Sequence[str]) -> None:
        self._folder, self._texts = folder, texts
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            held = (re.match(r"(\d+)_", path.name) for path in folder.glob("*.npy"))
            last = max((int(match[1]) for match in held if match), default=-1)
        self._numbers = itertools.count(last + 1)
        self._thread = threading.local()

    def probe(self, lowering: Lowering, node: Node, operands: Sequence[BufferSlice]) -> _After:
        label = f"{node.op.name} [{node.location}]"
        is_chosen = not self._texts or any(text in label for text in self._texts)
        if not is_chosen or isinstance(node.op, Control | ReadHost):
            return _ignore
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:120]

        def emit(role: str, slices: Sequence[BufferSlice]) -> None:
            lowering.emit(python_task("dump", functools.partial(self._save, stem, role), slices))

        emit("input", list(operands))
        return functools.partial(emit, "output")

    def _save(self, stem: str, role: str, *arrays: np.ndarray) -> None:
        if role == "input":
            self._thread.number = next(self._numbers)
        with self._writing():
            for position, array in enumerate(arrays):
                np.save(
                    self._folder / f"{self._thread.number:06}_{stem}.{role}{position}.npy", array
                )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"dump=: {self._folder} cannot be written: {error.strerror}"
            ) from error


def _probe_finite(lowering: Lowering, node: Node, operands: Sequence[BufferSlice]) -> _After:
    # A result that nothing reads is a workspace.
    numbers = [
        number
        for number, value in enumerate(node.outputs)
        if value.dtype.kind not in "biu" and lowering.is_read(value)
    ]
    if not numbers or isinstance(node.op, Control):
        return _ignore

    def check(*arrays: np.ndarray) -> None:
        for number, array in zip(numbers, arrays, strict=True):
            if not (finite := np.isfinite(array)).all():
                index = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
                raise NotFiniteError(
                    f"{node.location}: {node.op.name} produced {array[index]} at {list(index)} of "
                    f"output {number}, {describe(array.dtype, array.shape)}"
                )

    return lambda results: lowering.emit(
        python_task("check finite", check, [results[number] for number in numbers])
    )


def guarded(type_: TensorType, device: str) -> BufferSlice:
    """A new place between guard bytes, which the poison of debug mode fills too."""
    plain = BufferSlice.new(type_, device)
    plain.buffer.size += 2 * _GUARD_BYTES
    return replace(plain, layout=Layout.dense(type_.shape, _GUARD_BYTES // type_.dtype.itemsize))


def check_guards(lowering: Lowering, slices: Sequence[BufferSlice]) -> None:
    location = lowering.graph.location

    def check(*guards: np.ndarray) -> None:
        for position, guard in enumerate(guards):
            if (guard != POISON).any():
                side = "past the end" if position % 2 else "before the start"
                raise KernelError(f"{location} wrote {side} of its output {position // 2}")

    starts = ((x, start) for x in slices for start in (0, _GUARD_BYTES + x.size))
    guards = [BufferSlice.of_bytes(x.buffer, _GUARD_BYTES, start) for x, start in starts]
    lowering.emit(python_task("check guard bytes", check, guards))
