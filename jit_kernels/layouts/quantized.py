"""The argument blocks of products with narrow weights, and the sizes of their register tiles."""

from ...base.abi import columns
from .host import ByteProducts, host

#: Rounds `count` blocks of `length` dense floats. A block of the task is `chunk` of those.
ROUND_BLOCKS = columns("source", "target", "count", "length", "chunk")

#: Looks up `count` dense bytes in `table`. The target may be the source.
LOOK_UP = columns("source", "table", "target", "count")
LOOKED_UP_PER_BLOCK = 16 << 10


def most_vectors() -> int:
    """Returns the most vectors across a panel of quantised weights."""
    return host().registers // 8


def tile_rows(vectors: int, weights: str, activations: str) -> int:
    """Returns the most rows in a tile that leave registers to load and unpack a panel's row."""
    spare = vectors + 2
    if activations != "float32":
        spare += vectors + 4 if weights == "blocks" else 0
        spare += 0 if host().byte_products is ByteProducts.VNNI else vectors
    return min((host().registers - spare) // vectors, 6)
