"""The ways to name a model other than by its path or its bytes."""

from __future__ import annotations

import io
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ...base.selection import Selection
from ...errors import InputError, ModelError, UnsupportedError
from ..store.models import ModelFiles

_HUB = "hf://"
# A pull request's revision has slashes of its own.
_ON_HUB = re.compile(rf"{_HUB}([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.+)")


def is_pytorchs(model: object) -> bool:
    """Whether `model` is a PyTorch module or exported program. It does not import PyTorch."""
    torch = sys.modules.get("torch")
    kinds = ("ExportedProgram", "ONNXProgram")
    return bool(torch and (isinstance(model, torch.nn.Module) or type(model).__name__ in kinds))


def resolved(model: Any) -> Any:
    """Returns a local path for a model on Hugging Face, and a path or bytes for an open file."""
    if isinstance(model, str):
        return locate_model(model)
    if not hasattr(model, "read"):
        return model
    if isinstance(model, io.TextIOBase):
        raise InputError('load: expected a file that is open for bytes, as with "rb", got text')
    try:
        return model.name if _is_whole_file(model) else model.read()
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{getattr(model, 'name', 'the file')}: cannot be read: {error}"
        ) from error


def _is_whole_file(file: object) -> bool:
    """Whether an open file's name leads to the same bytes, and so to external data beside them."""
    if type(file) is not io.BufferedReader or not isinstance(file.name, str):
        return False
    is_there = os.path.isfile(file.name) and not file.tell()
    return is_there and os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))


def locate_model(name: str) -> str:
    """Returns a model's local path. An hf:// model is downloaded once, to Hugging Face's cache."""
    if not name.startswith(_HUB):
        return name
    if not (parts := _ON_HUB.fullmatch(name)):
        raise ModelError(
            f"{name}: expected {_HUB}owner/repo/file or {_HUB}owner/repo@revision/file"
        )
    repository, file = parts[1], PurePosixPath(parts[3])
    path = _download(repository, str(file), parts[2] and unquote(parts[2]))
    revision = Path(path).parents[len(file.parts) - 1].name
    entries = (x for tensor in messages_of(path, "TensorProto") for x in tensor.external_data)
    for location in sorted({entry.value for entry in entries if entry.key == "location"}):
        # Loading refuses what lies outside the model's folder.
        if not posixpath.isabs(location) and ".." not in location.split("/"):
            _download(repository, str(file.parent / location), revision)
    return path


def _download(repository: str, file: str, revision: str | None) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(f"{_HUB} needs the onnx extra: install thunkline[onnx]") from None
    try:
        return hf_hub_download(repository, file, revision=revision)
    except Exception as error:  # Its errors are of many kinds, its HTTP client's among them.
        reason = " ".join(str(error).split())
        raise ModelError(f"{_HUB}{repository}/{file}: cannot be downloaded: {reason}") from error


def messages_of(path: str, kind: str) -> Iterator[Any]:
    """Yields the protobuf messages of one kind, such as "NodeProto", in a model's file."""
    from ...graph.onnx_import.format.protobuf import messages_in, parse_model

    return messages_in(parse_model(ModelFiles(path, None, {}, Selection()).contents, path), kind)
