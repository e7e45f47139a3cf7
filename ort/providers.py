"""Execution providers, which stand for Thunkline's devices."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..engine.devices import registry
from ..errors import InputError, ThunklineError
from .errors import also_as

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

Settings: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, Settings]]
Choices: TypeAlias = Sequence[tuple[str, Settings]]


def paired(providers: Providers | None, options: Sequence[Settings] | None) -> Choices:
    """Returns each provider with its options, from either way of giving them."""
    given = providers or []
    with contextlib.suppress(TypeError, ValueError):
        pairs = zip(given, options or [{}] * len(given), strict=True)
        choices = ((x, settings) if isinstance(x, str) else x for x, settings in pairs)
        if not isinstance(given, str):
            return [(name, dict(settings or {})) for name, settings in choices]
    error = InputError(
        "providers: expected a list of names or (name, options) pairs, and as many "
        f"provider_options or none; got {providers!r} and {options!r}"
    )
    raise also_as(error, ValueError)


def usable(choices: Choices) -> dict[str, dict[str, str]]:
    """Returns the options of each chosen provider that is available, and always the CPU's."""
    found: dict[str, dict[str, str]] = {}
    for name, settings in choices:
        if name == CPU_PROVIDER or (name == CUDA_PROVIDER and _opens_gpu()):
            found.setdefault(name, {key: str(value) for key, value in settings.items()})
        else:
            others = [other for other in get_available_providers() if other != name]
            warnings.warn(f"{name} is not available; there are {others}", stacklevel=4)
    if CUDA_PROVIDER in found:
        found[CUDA_PROVIDER].setdefault("device_id", "0")
    return found | {CPU_PROVIDER: found.get(CPU_PROVIDER, {})}


def _opens_gpu() -> bool:
    try:
        registry.device("cuda:0")
    except ThunklineError:
        return False
    return True


def get_device() -> str:
    """Returns "GPU" if CUDA is installed, and otherwise "CPU". It does not start the driver."""
    return "GPU" if registry.accelerator_backend("cuda").is_installed() else "CPU"


def get_all_providers() -> list[str]:
    """Returns the execution providers that Thunkline has, whether or not they work here."""
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_available_providers() -> list[str]:
    """Returns the execution providers that are installed here."""
    return get_all_providers() if get_device() == "GPU" else [CPU_PROVIDER]
