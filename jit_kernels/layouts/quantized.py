"""The argument blocks of products with narrow weights, and the sizes of their register tiles."""

from ...abi import columns
from .host import ByteProducts, host

#: A product of `rows` windows with each group's packed words, `depth` for each column, a panel at a
#: time by the function `multiply`. A window is `runs` dense runs of `run_bytes`. `row_rank` `WALK`s
#: lead to each window, and `run_rank` more to its runs. Blocks are as for `CONVOLUTION`.
#: Each next group reads `group_stride` further on, and each next panel `panel_stride`.
#: The sums stay on the stack, where the `epilogue` finds them.
QUANTIZED_PRODUCT = columns(
    *("image", "words", "multiply", "width", "rows", "columns", "depth", "runs", "run_bytes"),
    *("groups", "group_stride", "panel_stride", "row_rank", "run_rank"),
    *("block_rows", "block_panels", "panels_first", "epilogue", "epilogue_offset"),
)
#: What `multiply` gets. Run `k` of window `i` is at `shift + starts[i] + offsets[k]`.
PANEL_SUMS = columns(
    *("starts", "offsets", "shift", "panel", "sums"),
    *("rows", "depth", "runs", "run_bytes", "sums_stride"),
)
MOST_RUNS = 1024

#: Rounds `count` blocks of `length` dense floats. A block of the task is `chunk` of those.
ROUND_BLOCKS = columns("source", "target", "count", "length", "chunk")

#: Looks up `count` dense bytes in `table`. The target may be the source.
LOOK_UP = columns("source", "table", "target", "count")
LOOKED_UP_PER_BLOCK = 16 << 10


def most_vectors() -> int:
    """Across a panel."""
    return host().registers // 8


def tile_rows(vectors: int, weights: str, activations: str) -> int:
    """As many as leave registers for a row of the panel, and for what it is unpacked from."""
    spare = vectors + 2
    if activations != "float32":
        spare += vectors + 4 if weights == "blocks" else 0
        spare += 0 if host().byte_products is ByteProducts.VNNI else vectors
    return min((host().registers - spare) // vectors, 6)
