"""The block size of a model that ONNX Runtime has saved with its channels in blocks (NCHWc).

ONNX Runtime takes the size from the CPU and does not write it down. The order of a model's weights
depends on it, but only channel counts that were rounded up to whole blocks can give it away.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....base.block_sizes import BLOCK_SIZE_KEY, BLOCK_SIZES
from ....descriptors import Port
from ....errors import ModelError
from .source import SourceGraph, SourceNode

BLOCKED = "com.microsoft.nchwc::"
# The standard operators that the optimiser applies to images in blocks, and that keep the channels.
_ELEMENTWISE = frozenset(("Add", "Sum", "Mul", "Relu", "Sigmoid", "Tanh", "HardSigmoid"))


def blocked_nodes(graph: SourceGraph) -> list[SourceNode]:
    return [node for node in graph.all_nodes() if node.operator.startswith(BLOCKED)]


def possible_block_sizes(
    graph: SourceGraph, inputs: Sequence[Port], metadata: Mapping[str, str], name: str
) -> tuple[int, ...]:
    """Returns the block sizes that fit a blocked model's metadata and shapes."""
    stated, shapes = metadata.get(BLOCK_SIZE_KEY), {port.name: port.shape or () for port in inputs}
    sizes = [size for size in BLOCK_SIZES if stated in (None, str(size))]
    if not (fitting := tuple(size for size in sizes if _fits(graph, shapes, size))):
        expected = stated or " or ".join(map(str, BLOCK_SIZES))
        raise ModelError(f"{name}: its channel counts do not fit blocks of {expected}")
    return fitting


def _fits(graph: SourceGraph, declared: Mapping[str, Sequence[object]], block: int) -> bool:
    """Whether the optimiser can have written `graph` for blocks of this size."""
    #: The channels of each image in blocks, or 0 where they are unknown.
    images: dict[str, int] = {}
    for node in graph.nodes:
        if not all(_fits(inner, {}, block) for inner in node.subgraphs()):
            return False
        if not (node.inputs and node.outputs):
            continue
        source, result = node.inputs[0], node.outputs[0]
        channels, attributes = images.get(source), node.attributes
        operand = graph.constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if node.operator == f"{BLOCKED}Conv":
            if operand is None or operand.ndim != 4:
                continue
            (filters, depth), groups = operand.shape[:2], attributes.get("group", 1)
            if groups == 1:  # An ordinary image of less than a block is taken as it is.
                whole = [filters, 0 if depth < block and channels is None else depth]
            else:
                whole = [filters] if depth == 1 else [filters // groups, depth]
            if any(count % block for count in whole) or channels not in (None, 0, depth * groups):
                return False
            images[result] = filters
        elif node.operator == f"{BLOCKED}ReorderInput":
            shape = declared.get(source, ())
            count = shape[3 if attributes.get("channels_last") else 1] if len(shape) == 4 else 0
            images[result] = count + -count % block if isinstance(count, int) else 0
        elif node.operator == f"{BLOCKED}ReorderOutput":
            if channels and not 0 <= channels - attributes.get("channels", channels) < block:
                return False
        elif node.operator.startswith(BLOCKED):
            images[result] = channels or 0
        elif channels is not None and node.operator in _ELEMENTWISE:
            images[result] = channels
        elif channels is not None and node.operator == "Reshape" and operand is not None:
            # To broadcast over space, the optimiser gives an image its true five axes.
            stated = operand[4] if operand.shape == (5,) else 0
            if 0 < stated != block:
                return False
    return True
