"""The types and shapes of a session's outputs, whether the model declares them or not."""

from __future__ import annotations

from ..descriptors import Port
from ..engine.models.frontend import ModelFrontend
from ..engine.store import objects
from .metadata import NodeArg


def _is_declared(port: Port) -> bool:
    """Whether a port's type and shape need no inference. A container shows no shape."""
    return port.dtype is not None and (port.shape is not None or bool(port.containers))


def lacks_declarations(frontend: ModelFrontend) -> bool:
    """Whether an output without a declared type is a string or a container.

    `tl.load` must be told the types of such outputs.
    """
    has_only_numbers = frontend.is_numeric and not frontend.header.makes_containers
    if has_only_numbers or all(port.dtype is not None for port in frontend.outputs):
        return False
    pairs = zip(frontend.outputs, described_outputs(frontend), strict=True)
    types = [output.type for port, output in pairs if port.dtype is None]
    return any(text == "tensor(string)" or not text.startswith("tensor(") for text in types)


def described_outputs(frontend: ModelFrontend) -> list[NodeArg]:
    """Returns the outputs, with what the model does not declare inferred and cached."""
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
