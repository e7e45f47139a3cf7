"""The part of `onnxruntime`'s interface that applications call, on Thunkline.

`import thunkline.ort as ort` stands for `import onnxruntime as ort`. For packages that import
that themselves, call `install()` first.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self, TypeAlias

import numpy as np

from .abi import MOST_THREADS
from .descriptors import Port
from .engine.api.constructors import load
from .engine.devices import registry
from .errors import InputError, ThunklineError

#: The release whose interface this follows. Packages test it to know what they may call.
__version__ = "1.32.0"

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}

_Options: TypeAlias = Mapping[str, Any]
_Providers: TypeAlias = Sequence[str | tuple[str, _Options]]


class GraphOptimizationLevel(IntEnum):
    """Any level but the first turns on all of Thunkline's rewrites."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect: threads share each task."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Has no effect: the order is always chosen for little memory."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Has no meaning here: Thunkline keeps no log and sends nothing, and any size may vary."""


set_default_logger_severity = set_default_logger_verbosity = _ignore
enable_telemetry_events = disable_telemetry_events = preload_dlls = _ignore


@dataclass
class SessionOptions:
    """The first two take effect. The others are kept, for code that sets or reads them."""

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
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    add_free_dimension_override_by_name = add_free_dimension_override_by_denotation = _ignore

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """An entry that was added."""
        if key not in self._entries:
            raise InputError(f"expected one of the entries {list(self._entries)}, got {key!r}")
        return self._entries[key]


@dataclass
class RunOptions:
    """None of these takes effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    add_run_config_entry = _ignore


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, port: Port) -> Self:
        """From Thunkline's own description."""
        element = "undefined" if port.dtype is None else port.dtype.name
        return cls(
            port.name, f"tensor({_TYPE_NAMES.get(element, element)})", list(port.shape or ())
        )


@dataclass(frozen=True)
class ModelMetadata:
    """What the model says of itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A loaded model. `executable` is Thunkline's own, for `explain` and the like."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: _Providers | None = None,
        provider_options: Sequence[_Options] | None = None,
        **unused: Any,
    ) -> None:
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        self.set_providers(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        """The outputs that are named, or else all. Feeds are arrays or nested lists."""
        outputs = self.executable.run(input_feed)
        try:
            return [outputs[name] for name in output_names or outputs]
        except KeyError as error:
            raise InputError(f"expected outputs among {list(outputs)}, got {error}") from None

    def set_providers(
        self,
        providers: _Providers | None = None,
        provider_options: Sequence[_Options] | None = None,
    ) -> None:
        """Loads and compiles the model for the first of `providers` that is available."""
        self._providers = _usable(providers or [], provider_options)
        first, settings = next(iter(self._providers.items()))
        self.executable = load(
            self._source,
            device=f"cuda:{settings.get('device_id', 0)}" if first == _CUDA else "cpu",
            threads=min(max(self._options.intra_op_num_threads, 0), MOST_THREADS) or None,
            optimize=self._options.graph_optimization_level
            != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )
        # If ranks are missing or the guesses do not suit the model, the first run compiles it, and
        # raises what is really wrong.
        with contextlib.suppress(ThunklineError):
            self.executable.compile()

    def get_inputs(self) -> list[NodeArg]:
        """Those that have no initializer."""
        return list(map(NodeArg.of, self.executable.inputs))

    def get_outputs(self) -> list[NodeArg]:
        """In the model's order."""
        return list(map(NodeArg.of, self.executable.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, since initializers are folded and packed."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, description and custom entries."""
        frontend: Any = self.executable._frontend
        return ModelMetadata(**frontend.header.metadata)

    def get_providers(self) -> list[str]:
        """The one in use comes first."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """By provider, as they were given."""
        return {name: dict(settings) for name, settings in self._providers.items()}

    def get_session_options(self) -> SessionOptions:
        """Those that the session was made with."""
        return self._options

    enable_fallback = disable_fallback = _ignore


def _usable(providers: _Providers, options: Sequence[_Options] | None) -> dict[str, dict[str, str]]:
    """The options of each provider that exists here, in order. The CPU's is always among them."""
    if isinstance(providers, str) or (options and len(options) != len(providers)):
        raise InputError(
            "providers: expected a list of names or (name, options) pairs, and as many "
            f"provider_options or none; got {providers!r} and {options!r}"
        )
    usable: dict[str, dict[str, str]] = {}
    for provider, given in zip(providers, options or [{}] * len(providers), strict=True):
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if name == _CPU or (name == _CUDA and _opens_gpu()):
            usable.setdefault(name, {key: str(value) for key, value in settings.items()})
        else:
            others = [other for other in get_available_providers() if other != name]
            warnings.warn(f"{name} is not available; there are {others}", stacklevel=4)
    return usable | {_CPU: usable.get(_CPU, {})}


def _opens_gpu() -> bool:
    try:
        registry.device("cuda:0")
    except ThunklineError:
        return False
    return True


def get_device() -> str:
    """Says "GPU" if CUDA is installed, and "CPU" if not. It leaves the GPU alone."""
    return "GPU" if registry.accelerator_backend("cuda").is_installed() else "CPU"


def get_all_providers() -> list[str]:
    """Those that Thunkline has, whether or not they can be used here."""
    return [_CUDA, _CPU]


def get_available_providers() -> list[str]:
    """Those that are installed here."""
    return get_all_providers() if get_device() == "GPU" else [_CPU]


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface this follows."""
    return __version__


def install() -> None:
    """From now on `import onnxruntime` gives this module. Earlier imports keep what they got."""
    sys.modules["onnxruntime"] = sys.modules[__name__]
