"""Reads the files that `--input` names: NumPy's, ONNX's test data, and JSON."""

from __future__ import annotations

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...descriptors import Port
from ...errors import InputError


def read_inputs(text: str, ports: Sequence[Port], named: Port | None) -> dict[str, Any]:
    """Returns the values in a file or a JSON text, by the name of their input.

    `named` is the input that the command line has given it to, if any.
    """
    try:
        value = json.loads(text)
    except ValueError:
        path = Path(text)
    else:
        return _from_json(value, text, ports, named)
    kind = path.suffix.lower()
    try:
        if kind == ".json":
            return _from_json(json.loads(path.read_bytes()), text, ports, named)
        if kind == ".pb":
            return _from_protobuf(path, ports, named)
        return _from_numpy(path, ports, named)
    except OSError as error:
        raise InputError(f"{text}: cannot be read: {error.strerror or error}") from error
    except (EOFError, RecursionError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if kind in (".json", ".pb"):
            expected = "JSON" if kind == ".json" else "a value in ONNX's format"
            raise InputError(f"{text}: expected {expected}, but: {error}") from error
        raise InputError(
            f"{text}: expected an .npy or .npz file of numbers or strings, a .json or a .pb file"
        ) from error


def _from_json(
    value: object, text: str, ports: Sequence[Port], named: Port | None
) -> dict[str, Any]:
    """Returns the inputs in a JSON value. An object names them, unless it must be a map."""
    if isinstance(value, dict) and not named:
        is_map = len(ports) == 1 and "map" in ports[0].containers
        if not is_map or isinstance(value.get(ports[0].name), dict):
            return value
    return {(named or _only(ports, text)).name: value}


def _from_numpy(path: Path, ports: Sequence[Port], named: Port | None) -> dict[str, Any]:
    with open(path, "rb") as file:
        loaded = np.load(file)
        if isinstance(loaded, np.ndarray):
            return {(named or _only(ports, str(path))).name: loaded}
        arrays = dict(loaded)
    names = [port.name for port in ports]
    if named:
        if len(arrays) != 1 and named.name not in arrays:
            raise InputError(f"{path}: expected one array, or {named.name!r}, got {list(arrays)}")
        return {named.name: arrays.get(named.name, next(iter(arrays.values())))}
    # These are the names of the arrays that numpy.savez is given by position.
    unnamed = [f"arr_{position}" for position in range(len(arrays))]
    if list(arrays) != unnamed or (arrays and {*unnamed} <= {*names}):
        return arrays
    if len(arrays) == 1:
        return {_only(ports, str(path)).name: arrays["arr_0"]}
    if len(arrays) != len(names):
        raise InputError(f"{path}: expected an array for each of {names}, got {len(arrays)}")
    return dict(zip(names, arrays.values(), strict=True))


def _from_protobuf(path: Path, ports: Sequence[Port], named: Port | None) -> dict[str, Any]:
    """Reads ONNX's test data. Its input is found by name, or else by N in `input_N.pb`."""
    import onnx
    from google.protobuf.message import DecodeError
    from onnx import numpy_helper

    kinds = {
        "seq": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        "map": (onnx.MapProto, numpy_helper.to_dict),
        "tensor": (
            onnx.TensorProto,
            lambda tensor: numpy_helper.to_array(tensor, str(path.parent)),
        ),
    }
    encoded, match = path.read_bytes(), re.fullmatch(r"input_(\d+)", path.stem)

    def kind_of(port: Port) -> tuple[Any, Any]:
        return kinds[next(iter(port.containers), "tensor")]

    def is_named_in_file(port: Port) -> bool:
        with contextlib.suppress(DecodeError):
            return kind_of(port)[0].FromString(encoded).name == port.name
        return False

    numbered = ports[int(match[1]) :][:1] if match else ()
    port = (
        named or next(filter(is_named_in_file, ports), None) or _only(numbered or ports, str(path))
    )
    message, convert = kind_of(port)
    try:
        return {port.name: convert(message.FromString(encoded))}
    except (DecodeError, KeyError, TypeError, onnx.checker.ValidationError) as error:
        raise ValueError(error) from error


def _only(ports: Sequence[Port], text: str) -> Port:
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise InputError(f"--input {text}: expected NAME={text}, with one of {names}")
    return ports[0]
