"""The model that the command line names: its files, and what kind it is."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ...descriptors import Selection
from ...errors import ModelError, UnsupportedError
from ..store.models import ModelFiles

_HUB = "hf://"
# The operators that round activations to levels.
_ROUNDING = re.compile(r"QuantizeLinear|DynamicQuantize|^Q[A-Z]|MatMulNBits")


def locate_model(name: str) -> str:
    """A local path. Files on Hugging Face are downloaded once, to that library's own cache."""
    if not name.startswith(_HUB):
        return name
    parts = name.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{name}: expected {_HUB}owner/repo/file")
    repository, file = "/".join(parts[:2]), PurePosixPath(parts[2])
    path = _download(repository, str(file), None)
    revision = Path(path).parents[len(file.parts) - 1].name
    entries = (x for tensor in _messages_in(path, "TensorProto") for x in tensor.external_data)
    for location in sorted({entry.value for entry in entries if entry.key == "location"}):
        # Loading refuses what lies outside the model's folder.
        if not posixpath.isabs(location) and ".." not in location.split("/"):
            _download(repository, str(file.parent / location), revision)
    return path


def is_quantized(path: str) -> bool:
    return any(_ROUNDING.search(node.op_type) for node in _messages_in(path, "NodeProto"))


def _download(repository: str, file: str, revision: str | None) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(f"{_HUB} needs the onnx extra: thunkline[onnx]") from None
    try:
        return hf_hub_download(repository, file, revision=revision)
    except Exception as error:  # Its errors are of many kinds, its HTTP client's among them.
        reason = " ".join(str(error).split())
        raise ModelError(f"{_HUB}{repository}/{file}: cannot be downloaded: {reason}") from error


def _messages_in(path: str, kind: str) -> Iterator[Any]:
    from ...graph.onnx_import.format.protobuf import messages_in, parse_model

    return messages_in(parse_model(ModelFiles(path, None, {}, Selection()).contents, path), kind)
