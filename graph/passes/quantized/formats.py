"""The packed formats of quantised weights: how each column of a matmul becomes 32-bit words.

The first weight is in the lowest bits. `jit_kernels/cpu/quantized/panels.py` reads them.

| Format | The words of a column |
|---|---|
| int8 | Four signed bytes each |
| depthwise | One weight each, less its zero point |
| float16, bfloat16 | Two floats each |
| Blocks of 2, 4 or 8 bits | Before every fourth block, a word with four zero points. A block is its
scale and then its unsigned levels: shifting a word by `n * bits` leaves the `n`th four of them at
the bottom of its bytes. |
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...ops.quantized import QuantizedProduct, WeightFormat
from .operands import Weights

#: The sizes that a block may have. A model's larger one is cut into several.
BLOCKS = 256, 128, 64, 32, 16
_ZEROS_PER_WORD = 4


class PackedWeights(NamedTuple):
    format: WeightFormat
    words: np.ndarray
    #: The weights in a column, with those that fill up the last word or block.
    depth: int


def as_bytes(levels: np.ndarray) -> PackedWeights:
    """Packs int8 `levels` [columns, *window, depth], with the last axis padded to whole words."""
    levels = _filled_up(levels, 4)
    even, odd = (levels[..., start::2].astype(np.int16) for start in (0, 1))
    # The activations that a pair of weights meets may both be 255.
    pairs_fit = bool(np.abs(even + odd).max() <= 128)
    words = levels.reshape(len(levels), -1).view(np.int32)
    return PackedWeights(WeightFormat("int8", 8, pairs_fit=pairs_fit), words, levels.shape[-1])


def as_taps(levels: np.ndarray) -> PackedWeights:
    """Packs depthwise int16 `levels` [channels, *window, 1]. The depth counts the channels."""
    words, channels = levels.reshape(len(levels), -1).astype(np.int32), len(levels)
    depth = channels + -channels % QuantizedProduct.CHANNEL_STEP
    return PackedWeights(WeightFormat("depthwise", 16), words, depth)


def as_halves(weights: np.ndarray) -> PackedWeights | None:
    """Packs floats [columns, depth] as float16 or bfloat16. Returns None if neither is exact."""
    name = weights.dtype.name
    if name != "float32":
        bits: np.ndarray = weights.view(np.uint16)
    elif _lacks_low_bits(weights, 16):
        name, bits = "bfloat16", weights.view(np.uint32) >> 16
    elif _lacks_low_bits(weights, 13):
        with np.errstate(over="ignore", under="ignore"):
            name, halves = "float16", weights.astype(np.float16)
        if not np.array_equal(halves, weights):
            return None
        bits = halves.view(np.uint16)
    else:
        return None
    words = bits[:, ::2].astype(np.uint32)
    words[:, : bits.shape[1] // 2] |= np.left_shift(bits[:, 1::2], 16, dtype=np.uint32)
    return PackedWeights(WeightFormat(name, 16), words.view(np.int32), 2 * words.shape[1])


def _lacks_low_bits(floats: np.ndarray, count: int) -> bool:
    """Whether the lowest `count` bits of all `floats` are zero.

    The first row is tried alone, since that rules out most matrices.
    """
    bits, mask = floats.view(np.uint32), (1 << count) - 1
    return not any(np.bitwise_or.reduce(part, None) & mask for part in (bits[0], bits))


def as_blocks(weights: Weights, block: int) -> PackedWeights:
    """Packs `weights` [columns, depth] in blocks, with the fewest bits that hold them.

    `block` must divide the block size of `weights`.
    """
    (columns, depth), source = weights.levels.shape, weights.levels
    low = min(int(source.min()), int(weights.zero.min()))
    high = max(int(source.max()), int(weights.zero.max())) - low
    bits = next(bits for bits in (2, 4, 8) if high < 1 << bits)
    count, shift = -(-depth // block), np.uint8(low % 256)

    def per_block(numbers: np.ndarray) -> np.ndarray:
        if numbers.shape[1] > 1:
            numbers = numbers.repeat(weights.block // block, 1)[:, :count]
        return np.broadcast_to(numbers, (columns, count))

    # A block's padding is multiplied by activations of zero.
    levels = _filled_up(source.view(np.uint8) - shift, block).view(np.uint32)
    fours = levels.reshape(columns, count, -1, 8 // bits)
    blocks = np.zeros((columns, count, 1 + fours.shape[2]), np.uint32)
    blocks[..., 0] = per_block(weights.scale).view(np.uint32)
    for position in range(8 // bits):
        blocks[..., 1:] |= fours[..., position] << position * bits
    zeros = _filled_up(per_block(weights.zero - low).astype(np.uint8), _ZEROS_PER_WORD)
    starts = np.arange(0, count, _ZEROS_PER_WORD) * blocks.shape[2]
    words = np.insert(blocks.reshape(columns, -1), starts, zeros.view(np.uint32), axis=1)
    weight_format = WeightFormat("blocks", bits, block, pairs_fit=bits < 8)
    return PackedWeights(weight_format, words.view(np.int32), count * block)


def _filled_up(array: np.ndarray, multiple: int) -> np.ndarray:
    """Returns a dense copy of `array`, with its last axis zero-padded to a `multiple`."""
    length = array.shape[-1]
    result = np.zeros((*array.shape[:-1], length + -length % multiple), array.dtype)
    result[..., :length] = array
    return result
