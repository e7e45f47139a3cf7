"""Takes the place of `onnxruntime`, and keeps the tools of a real one within reach."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from .errors import EXTENSION, replaced

_NAME = "onnxruntime"


def is_in_place() -> bool:
    """Whether `import onnxruntime` gives `thunkline.ort`."""
    return getattr(sys.modules.get(_NAME), "__name__", None) == __package__


def install_as_onnxruntime(ort: ModuleType) -> None:
    """Puts the package `ort` and its `capi` in `sys.modules` under ONNX Runtime's names."""
    if is_in_place():
        return
    capi = ort.capi
    modules = {_NAME: ort, f"{_NAME}.capi": capi}
    modules |= {f"{_NAME}.capi.{name}": getattr(capi, name) for name in capi.__all__}
    replaced.update((name, sys.modules[name]) for name in modules.keys() & sys.modules.keys())
    sys.modules.update(modules)
    # Imports look for what we lack, such as `onnxruntime.quantization`, in the real package.
    ort.__path__.extend(real_folders())
    capi.__path__.extend(_capi_folders())
    sys.meta_path.append(_Listing(ort))


@functools.cache
def real_folders() -> list[str]:
    """Returns the folder of the real `onnxruntime` in a list, which is empty if there is none."""
    spec = PathFinder.find_spec(_NAME)
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def real_extension() -> ModuleType | None:
    """Returns the real ONNX Runtime's extension module, or None if it is not installed."""
    found = replaced.get(EXTENSION) or sys.modules.get(EXTENSION)
    if found and found.__name__ == EXTENSION:
        return found
    if not is_in_place():
        return importlib.import_module(EXTENSION) if real_folders() else None
    spec = PathFinder.find_spec(EXTENSION, _capi_folders())
    if not (spec and spec.loader):
        return None
    # While it loads, an extension finds itself and its submodules by name.
    own = sys.modules.pop(EXTENSION)
    try:
        module = sys.modules[EXTENSION] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[EXTENSION] = own
    return replaced.setdefault(EXTENSION, module)


def _capi_folders() -> list[str]:
    return [os.path.join(folder, "capi") for folder in real_folders()]


class _Listing:
    """A finder that lists ONNX Runtime for `importlib.metadata`. A real one goes first."""

    def __init__(self, ort: ModuleType) -> None:
        self._ort = ort

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: object = None) -> Iterator[Any]:
        if getattr(context, "name", None) != _NAME:
            return
        from importlib.metadata import Distribution

        ort = self._ort

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                fields = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {ort.__version__}\n"
                return fields if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return os.path.join(ort.__path__[0], path)

        yield StandIn()
