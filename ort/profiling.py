"""The profile of a session, in the format of ONNX Runtime's."""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from ..engine.api.executable import Executable
from ..errors import InputError


class Profiler:
    """Collects trace events for each run and each of its tasks. Any thread may add to them."""

    def __init__(self, prefix: str, provider: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self._path, self._provider = f"{prefix}_{stamp}.json", provider
        self._events: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._add("Session", name, start, time.perf_counter() - start)

    def call(self, executable: Executable, /, *inputs: Any, **options: Any) -> Any:
        """Calls `executable`, and records the run and its tasks."""
        with self.span("model_run"):
            profile = executable.profile(*inputs, **options)
            end = time.perf_counter()
        # Tasks are timed from the first of them, and compiling may have come before that.
        origin = end - max((record.end for record in profile.records), default=0)
        for record in profile.records:
            self._add(
                "Node",
                f"{record.name}_kernel_time",
                origin + record.start,
                record.seconds,
                op_name=record.op,
                node_index=str(record.task),
                provider=self._provider,
                inputs=record.inputs,
                outputs=record.outputs,
            )
        return profile.result

    def save(self) -> str:
        try:
            Path(self._path).write_text(json.dumps(self._events), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{self._path}: cannot be written: {error.strerror}") from error
        return self._path

    def _add(
        self, category: str, name: str, start: float, seconds: float, **details: object
    ) -> None:
        """Adds an event in whole microseconds, which ONNX Runtime's tools expect."""
        self._events.append(
            {
                "cat": category,
                "pid": os.getpid(),
                "tid": threading.get_native_id(),
                "dur": math.ceil(seconds * 1e6),
                "ts": math.floor((start - self._origin) * 1e6),
                "ph": "X",
                "name": name,
                "args": details,
            }
        )
