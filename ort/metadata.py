"""What a session says of its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..descriptors import Port

UNKNOWN_TYPE = "tensor(undefined)"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a session's model.

    Attributes
    ----------
    name : str
    type : str
        The type as ONNX Runtime spells it, such as "tensor(float)".
    shape : list
        A size that may vary is a name or None. An unknown shape is [].
    """

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)

    @classmethod
    def of(cls, port: Port) -> Self:
        """Returns the description of one of an executable's ports."""
        is_tensor = port.containers in ((), ("optional",))
        shape = port.shape if is_tensor else None
        return cls(port.name, port.type or UNKNOWN_TYPE, list(shape or ()))

    def _with_sizes(self, sizes: Mapping[Any, int]) -> Self:
        return replace(self, shape=[sizes.get(size, size) for size in self.shape])


@dataclass(frozen=True)
class ModelMetadata:
    """A model's producer, description, version and custom entries."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str] = field(hash=False)
