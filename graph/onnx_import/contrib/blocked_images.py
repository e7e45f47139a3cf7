"""Images whose channels are in blocks, as ONNX Runtime's optimiser lays them out for its kernels.

Such an image has the shape [N, C, H, W], but its elements are in the order of [N, C / B, H, W, B].
`blocked` gives just that, as views of an ordinary image. `unblocked` looks behind those views, and
behind the standard operators that do not mind the order, so no image is ever reordered.

Channels that only fill up the last block are joined on, and are computed apart from the others.
As nothing reads them in the end, they cost nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ...ir import Graph, Value
from ...symbolic import Int, Shape

_BLOCKING = ops.Transpose((0, 1, 3, 4, 2))


def require_blocks(graph: Graph, block: int, channels: Int, filled: Int | None = None) -> None:
    """Checks that `channels`, rounded up to whole blocks, are `filled`: by default, `channels`."""
    filled = channels if filled is None else filled
    graph.require(
        sym.equal(channels + -channels % block, filled),
        "{} channels in blocks of {} are not {}; was the model saved with another block size?",
        *(channels, block, filled),
    )


def used_channels(image: Term, block: int) -> Int:
    """Returns the number of channels before those that pad the last block."""
    parts = image.value.operands if image.value.op == ops.Concat(1) else ()
    is_filled = len(parts) == 2 and parts[1].shape[1] in range(1, block)
    return parts[0].shape[1] if is_filled else image.shape[1]


def first_channels(image: Term, count: Int) -> Term:
    if count == image.shape[1]:
        return image
    is_joined = image.value.op == ops.Concat(1) and image.value.operands[0].shape[1] == count
    return image.like(image.value.operands[0]) if is_joined else image.narrow(1, 0, count)


def other_channels(image: Term, first: Int) -> Term:
    return image.narrow(1, first, image.shape[1] - first)


def in_two_parts(function: Callable[..., Term], block: int, *operands: Term) -> Term:
    """Applies a per-channel `function` to images and scalars, with the padding channels apart."""
    images = [x for x in operands if x.rank]
    used = functools.reduce(sym.maximum, (used_channels(x, block) for x in images))
    if used == images[0].shape[1]:
        return function(*operands)
    first, rest = (
        function(*(part(x, used) if x.rank else x for x in operands))
        for part in (first_channels, other_channels)
    )
    return first.join(1, rest)


def blocked(image: Term, block: int) -> Term:
    batch, blocks, *space, _ = _in_blocks(image.shape, block)
    split = image.then(ops.Reshape((batch, blocks, block, *space)))
    return split.then(_BLOCKING).reshape(*image.shape)


def unblocked(x: Term, block: int) -> Term:
    require_blocks(x.graph, block, x.shape[1])
    images: dict[Value, Term] = {}
    waiting = [x.value]
    while waiting:
        sources = _blocked_sources(value := waiting[-1], block)
        if unknown := [source for source in sources if source not in images]:
            waiting += unknown
        elif waiting.pop() not in images:
            known = {source: images[source] for source in sources}
            image = x.like(value)
            images[value] = _repeated(image, known, block) if known else _viewed(image, block)
    return images[x.value]


def _in_blocks(shape: Shape, block: int) -> Shape:
    batch, channels, *space = shape
    return (batch, channels // block, *space, block)


def _blocked_sources(value: Value, block: int) -> list[Value]:
    """Returns the blocked operands of the op that made `value`, if it commutes with blocking."""
    op, tensors = value.op, [x for x in value.operands if x.size != 1]
    if isinstance(op, ops.Reshape):
        # To broadcast over space, the optimiser gives the operands their true five axes.
        short, long = sorted((value.shape, value.operands[0].shape), key=len)
        commutes = len(short) == 4 and long == _in_blocks(short, block)
    elif isinstance(op, ops.Concat):
        are_whole = all(x.shape[1] % block == 0 for x in value.operands)
        commutes = op.axis == 1 and are_whole
    elif isinstance(op, ops.Elementwise):
        commutes = all(_is_aligned(x.shape, value.shape) for x in tensors)
    else:
        commutes = False
    return tensors if commutes else []


def _is_aligned(operand: Shape, result: Shape) -> bool:
    if len(result) == 4:
        return len(operand) == 4 and operand[1:] == result[1:]
    return len(operand) == 5 and (operand[1], operand[4]) == (result[1], result[4])


def _repeated(x: Term, images: dict[Value, Term], block: int) -> Term:
    """Repeats the op that made `x` on the ordinary images of its `_blocked_sources`."""
    op = x.value.op
    first, *others = (images.get(value) or x.like(value).reshape() for value in x.value.operands)
    if isinstance(op, ops.Elementwise):
        return in_two_parts(lambda a, *rest: a.then(op, *rest), block, first, *others)
    return first.join(1, *others) if isinstance(op, ops.Concat) else first


def _viewed(x: Term, block: int) -> Term:
    """Returns the ordinary image behind the blocked `x`, which has 4 axes or 5."""
    batch, blocks, *space, lanes = split = _in_blocks(x.shape, block) if x.rank == 4 else x.shape
    if x.value.op == _BLOCKING and isinstance(x.value.operands[0].op, ops.Reshape):
        image = x.like(*x.value.operands[0].operands)
    else:
        image = x.reshape(*split).then(_BLOCKING.inverse)
    return image.reshape(batch, blocks * lanes, *space)
