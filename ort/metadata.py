"""What a session says of its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..descriptors import Port
from ..engine.api.models import ModelFrontend
from ..engine.store import objects

UNKNOWN_TYPE = "tensor(undefined)"


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size that may vary is a name or None, and an unknown shape is []."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)

    @classmethod
    def of(cls, port: Port) -> Self:
        """From Thunkline's own description."""
        is_tensor = port.containers in ((), ("optional",))
        shape = port.shape if is_tensor else None
        return cls(port.name, port.type or UNKNOWN_TYPE, list(shape or ()))

    def _with_sizes(self, sizes: Mapping[Any, int]) -> Self:
        return replace(self, shape=[sizes.get(size, size) for size in self.shape])


@dataclass(frozen=True)
class ModelMetadata:
    """What the model says of itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str] = field(hash=False)


def _is_declared(port: Port) -> bool:
    """Whether there is nothing to infer. A container shows no shape."""
    return port.dtype is not None and (port.shape is not None or bool(port.containers))


def lacks_declarations(frontend: ModelFrontend) -> bool:
    """Whether an output of no declared type is more than numbers, which `tl.load` must be told."""
    has_only_numbers = frontend.is_numeric and not frontend.header.makes_containers
    if has_only_numbers or all(port.dtype is not None for port in frontend.outputs):
        return False
    pairs = zip(frontend.outputs, described_outputs(frontend), strict=True)
    types = [output.type for port, output in pairs if port.dtype is None]
    return any(text == "tensor(string)" or not text.startswith("tensor(") for text in types)


def described_outputs(frontend: ModelFrontend) -> list[NodeArg]:
    """What the model does not declare is inferred. The cache keeps that for a warm start."""
    if all(map(_is_declared, frontend.outputs)):
        return list(map(NodeArg.of, frontend.outputs))
    content = frontend._content and f"outputs {frontend._content}"
    outputs = content and objects.read(content)
    if not outputs:
        from .inference import inferred_outputs

        outputs = inferred_outputs(frontend)
        if content:
            objects.write(content, outputs)
    return list(outputs)
