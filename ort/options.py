"""The options of a session and of a run."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from .errors import Fail, InvalidArgument, also_as, library_refusal
from .ignored import ignore

if TYPE_CHECKING:
    from .values import OrtValue


class GraphOptimizationLevel(IntEnum):
    """How much to optimise. Any level but `ORT_DISABLE_ALL` turns on every rewrite."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Whether nodes may run side by side. It has no effect, since threads share each task."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """The order of the nodes. It has no effect, since the order is always chosen to save memory."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False, slots=True, weakref_slot=True)
class _Options:
    """The base of the options. It has slots, so a misspelt option is an `AttributeError`."""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        own = {item.name: getattr(self, item.name) for item in fields(self)}
        return own | getattr(self, "__dict__", {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. Missing fields get their defaults, and unknown ones are dropped."""
        for name, value in (type(self)().__getstate__() | state).items():
            with contextlib.suppress(AttributeError):
                setattr(self, name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            error = InputError(f"expected one of the entries {list(self._entries)}, got {key!r}")
            raise also_as(error, RuntimeError)
        return self._entries[key]


@dataclass(eq=False, slots=True)
class SessionOptions(_Options):
    """The options of an `InferenceSession`.

    The attributes that are not listed here have no effect. They are kept for code that sets them.

    Attributes
    ----------
    intra_op_num_threads : int
        The most threads on one task. With 0, it is the number of available cores.
    graph_optimization_level : GraphOptimizationLevel
        `ORT_DISABLE_ALL` turns off every rewrite that is not needed to run.
    enable_profiling : bool
        Whether to time each run, for `InferenceSession.end_profiling`.
    profile_file_prefix : str
        The start of the profile's path.
    optimized_model_filepath : str
        Where to save the model, which ONNX Runtime optimises if it is installed.

    Examples
    --------
    >>> options = tl.ort.SessionOptions()
    >>> options.intra_op_num_threads = 1
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    #: The names in `_initializers` that the model must have.
    _external: list[str] = field(default_factory=list, init=False, repr=False)
    _files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _libraries: list[str] = field(default_factory=list, init=False, repr=False)

    add_free_dimension_override_by_denotation = ignore

    @classmethod
    def _copy_of(cls, given: object) -> SessionOptions:
        """Returns a copy of our options or of ONNX Runtime's own, or for None the defaults."""
        options = cls()
        for name, default in options.__getstate__().items():
            setattr(options, name, copy.copy(getattr(given, name, default)))
        options.graph_optimization_level = GraphOptimizationLevel(
            int(options.graph_optimization_level)
        )
        return options

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Stores a configuration entry. ONNX Runtime's own keys have no effect on Thunkline."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Returns a configuration entry that was added."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Makes inputs and outputs show `size` for the dimension `name`. It may still vary."""
        self._sizes[name] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces an initializer of the model."""
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supplies the initializers whose data the model has in other files."""
        _require_as_many(names, values)
        self._initializers.update(zip(names, values, strict=True))
        self._external += names

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supplies the bytes of the model's external data files."""
        _require_as_many(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = np.frombuffer(buffer, np.uint8)[:length]

    def register_custom_ops_library(self, path: str) -> None:
        """Registers a library of custom operators, so the real ONNX Runtime runs the session.

        Such a library calls ONNX Runtime's C interface. Raises `UnsupportedError` if that is not
        installed.
        """
        from .installation import real_extension

        if not (real := real_extension()):
            raise also_as(library_refusal(path), Fail)
        try:
            real.SessionOptions().register_custom_ops_library(os.fspath(path))
        except real.Fail as error:
            raise also_as(InputError(str(error)), Fail) from None
        self._libraries.append(os.fspath(path))


@dataclass(eq=False, slots=True)
class RunOptions(_Options):
    """The options of one run. While `terminate` is set, no run with them starts."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Stores a configuration entry."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Returns a configuration entry that was added."""
        return self._entry(key)


def _require_as_many(names: Sequence[str], *others: Sequence[Any]) -> None:
    for other in others:
        if len(other) != len(names):
            error = InputError(f"expected an item for each of {list(names)}, got {len(other)}")
            raise also_as(error, InvalidArgument, RuntimeError)
