"""A model's files, and what the cache keeps of them so that a warm start need not parse them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...base.selection import Selection
from ...descriptors import Port
from ...errors import InputError, ModelError
from ..native.cache import digest
from . import objects, weights
from .user_files import UserFile

# Protobuf parses less than this. The first bytes of a larger file tell what else it is.
_MOST_BYTES, _HEAD_BYTES = 2 << 30, 16


class ExternalRange(NamedTuple):
    file: str
    offset: int
    size: int


class Header(NamedTuple):
    """What an executable must know of its model to run a plan."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: tuple[Port, ...]
    metadata: Mapping[str, Any]
    #: Whether some operator is computed by the body that the onnx package gives for it.
    needs_onnx: bool
    #: Whether some operator gives a sequence, an optional or maps.
    makes_containers: bool
    #: Whether some operator gives strings that neither the model nor the call has.
    makes_strings: bool
    #: If it has channels in blocks: the sizes of a block that its file allows.
    block_sizes: tuple[int, ...]


class StoredModel(NamedTuple):
    """What the cache keeps of a model."""

    header: Header
    #: The digests of the external data that it was read with.
    external: Mapping[ExternalRange, str]
    #: The same model, with its tensors apart. Its own files may have changed when it is needed.
    skeleton: bytes
    tensors: Mapping[str, np.ndarray]


class ModelFiles:
    """The bytes of a model and of its external data, as `tl.load` is given them.

    Its digests are of the very bytes that it has handed out, whatever the files hold by then.
    """

    keep = staticmethod(functools.partial(weights.keep, may_be_table=True))

    def __init__(
        self,
        source: object,
        name: str | None,
        external_data: Mapping[str, Any],
        selection: Selection,
    ) -> None:
        self.selection = selection
        path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
        self.name = name if name is not None else "the model" if path is None else path
        self._path = None if path is None else Path(path)
        self._files: dict[str, np.ndarray | UserFile] = {**_as_buffers(external_data)}
        self._external: dict[ExternalRange, str] = {}
        self._file = None if self._path is None else UserFile(self._path, self.name)
        self._contents: Any = None if self._file else source
        self._digest: str | None = None

    @property
    def contents(self) -> Any:
        """The model's bytes or `ModelProto`. A file is read only now, which a warm start avoids."""
        if self._file and self._contents is None:
            if self._file.size > _MOST_BYTES:
                self._refuse_large(self._file)
            self._contents, whole = self._file.read_all()
            self._digest = self._digest and self._selected(whole)
        return self._contents

    def look_up(self) -> StoredModel | None:
        """Returns what the cache has of a model with exactly these bytes, or None."""
        self._digest = self._selected(self._digest_of_contents())
        stored: StoredModel | None = objects.read(f"model {self._digest}") if self._digest else None
        if stored and all(self._holds(*pair) for pair in stored.external.items()):
            self._external = dict(stored.external)
            return stored
        return None

    def store(self, header: Header, skeleton: bytes, tensors: Mapping[str, np.ndarray]) -> None:
        if self._digest:
            stored = StoredModel(header, self._external, skeleton, tensors)
            objects.write(f"model {self._digest}", stored)

    def confirm(self) -> None:
        """Raises `ModelError` if the model or its external data changed while they were parsed."""
        files = {name: file for name, file in self._files.items() if isinstance(file, UserFile)}
        for where, expected in self._external.items():
            if where.file in files and not self._holds(where, expected):
                raise files[where.file].changed()
        if self._file and files:
            for file in self._file, *files.values():
                file.require_unchanged()

    @property
    def content(self) -> str | None:
        """A digest of all that has been looked up or read."""
        return self._digest and digest(self._digest, *self._external.values())

    def read_external(self, file: str, offset: int, size: int, location: str) -> np.ndarray:
        where = ExternalRange(file, offset, size)
        if isinstance(source := self._holder_of(where, location), UserFile):
            data = source.read(offset, size)
        elif not weights.entry_of(data := source[offset : offset + size]):
            data = data.copy()
        if self._digest or isinstance(source, UserFile):
            found = weights.digest_of(data)
            if self._external.setdefault(where, found) != found and isinstance(source, UserFile):
                raise source.changed()
        return data

    def close(self) -> None:
        """Releases the bytes, since some nodes keep their reader, and with it this object."""
        self._file, self._contents, self._files, self._digest = None, None, {}, None

    def _selected(self, whole: str | None) -> str | None:
        return whole and digest(whole, repr(self.selection))

    def _refuse_large(self, file: UserFile) -> NoReturn:
        raise ModelError(
            f"{self.name}: expected an ONNX model of at most 2 GiB, which is protobuf's limit, got "
            f"{file.size:,} bytes that begin with {file.read(0, _HEAD_BYTES).tobytes()!r}; "
            "if it is ONNX, save it with external data"
        )

    def _digest_of_contents(self) -> str | None:
        if (file := self._file) and file.is_regular:
            return file.digest(0, file.size) if file.size <= _MOST_BYTES else None
        contents = self.contents
        if isinstance(contents, bytes | bytearray | memoryview):
            return digest(bytes(contents))
        if type(contents).__name__ != "ModelProto":
            return None
        from google.protobuf.message import EncodeError

        try:
            return digest(contents.SerializeToString())
        except (EncodeError, ValueError):  # It is over 2 GiB.
            return None

    def _holds(self, where: ExternalRange, expected: str) -> bool:
        _, offset, size = where
        try:
            if isinstance(source := self._holder_of(where, ""), UserFile):
                return source.digest(offset, size) == expected
        except (ModelError, ValueError):  # Parsing will say which tensor that concerns.
            return False
        return weights.digest_of(source[offset : offset + size]) == expected

    def _holder_of(self, where: ExternalRange, location: str) -> np.ndarray | UserFile:
        """Returns the file or the given bytes that hold a range."""
        file, offset, size = where
        if file not in self._files:
            path = self._beside(file, location)
            self._files[file] = UserFile(path, f"{location}: {path}" if location else str(path))
        source = self._files[file]
        if not 0 <= offset <= source.size - size:
            count = min(source.size, 23)
            head = source.read(0, count) if isinstance(source, UserFile) else source[:count]
            is_pointer = head.tobytes() == b"version https://git-lfs"
            cause = "it is a Git LFS pointer" if is_pointer else "it may be cut short"
            raise ValueError(f"{file} does not hold that much at offset {offset}; {cause}")
        return source

    def _beside(self, file: str, location: str) -> Path:
        if (model := self._path) is None:
            raise ModelError(
                f"{location}: its data is in another file, so load the model by its path, "
                f"or give {file!r} in external_data="
            )
        misplaced = ModelError(f"{location}: expected a file in the model's folder, got {file!r}")
        if Path(file).drive:  # To resolve a share's name, Windows would log in to its server.
            raise misplaced
        path = (model.parent / file).resolve()
        folders = [model.parent.resolve(), *_linked_folders(model, file)]
        if not any(map(path.is_relative_to, folders)) or (path.exists() and not path.is_file()):
            raise misplaced
        if not path.exists():
            raise ModelError(
                f"{location}: its external data is missing: there is no {model.parent / file}; "
                "copy or download that file along with the model"
            )
        return path


def _linked_folders(model: Path, file: str) -> list[Path]:
    """Returns the folders besides the model's own into which a link at `file` may lead."""
    for folder in model.absolute().parents:
        if folder.name == "snapshots" and (repository := folder.parent).name.startswith("models--"):
            # Hugging Face's cache also has blobs of all its models. Only its links may name those.
            is_link = {os.pardir, os.sep}.isdisjoint(Path(file).parts)
            owners = [repository, repository.parent] if is_link else [repository]
            return [(owner / "blobs").resolve() for owner in owners]
    return [model.resolve().parent]


def _as_buffers(given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    try:
        return {file: np.frombuffer(data, np.uint8) for file, data in given.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"external_data=: expected a dict of file names to bytes, but: {error}"
        ) from error
