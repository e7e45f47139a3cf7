"""Tells users' modules from those of Python and of installed packages, by where they lie."""

from __future__ import annotations

import functools
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]
_OWN = {"", "base", "descriptors", "engine", "graph", "ops"}
# Windows keeps the compiled modules apart.
_STANDARD = Path(sysconfig.get_path("stdlib")), Path(sys.base_exec_prefix, "DLLs")
_INSTALLED = {"site-packages", "dist-packages"}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_own(module: object) -> bool:
    """Whether a module is part of the engine. The package's examples are users' code."""
    package, _, inner = str(module).partition(".")
    return package == _PACKAGE and package_of(inner) in _OWN


def is_standard(module: object) -> bool:
    """Whether a module is of the standard library, and not a user's file of the same name."""
    name = package_of(module)
    file = _file_of(name)
    is_there = (_is_under(file, folder) for folder in _STANDARD)
    return name in sys.stdlib_module_names and (not file or any(is_there))


def is_installed(module: object) -> bool:
    return _is_in_site_packages(_file_of(package_of(module)) or _file_of(str(module)))


def is_library(module: object) -> bool:
    return is_own(module) or is_standard(module) or is_installed(module)


@functools.cache
def is_pure_python(package: str) -> bool:
    """Whether none of the package's modules that have been imported is compiled."""
    names = [name for name in list(sys.modules) if package_of(name) == package]
    return not any(_file_of(name).endswith(tuple(EXTENSION_SUFFIXES)) for name in names)


def _file_of(module: str) -> str:
    # A script may lie anywhere, and is the user's.
    return "" if module == "__main__" else getattr(sys.modules.get(module), "__file__", "") or ""


@functools.cache
def _is_in_site_packages(file: str) -> bool:
    return not _INSTALLED.isdisjoint(Path(file).parts)


@functools.cache
def _is_under(file: str, folder: Path) -> bool:
    return Path(file).resolve().is_relative_to(folder.resolve()) and not _is_in_site_packages(file)
