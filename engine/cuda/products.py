"""Lowers matmul, to cuBLASLt where that takes it, and attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...base.abi import GPU_ALIGNMENT, record
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders.fusions import identity
from ...graph.formulas import Apply, Element, ScalarTerm
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.gpu import ATTENTION, MATMUL, MICRO_TILE
from ..codegen.gpu_loops import product_source
from ..codegen.kernels import KernelBuilder
from ..codegen.nests import pointwise_nest
from ..lowering.emitter import Emitter, lowers
from ..tasks.attention import MATRICES, attention_fields
from ..tasks.axes import StridedAxis, axes_of, lengthened, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from . import images
from .blas import DATA_TYPES, CublasLt, LibraryProduct, blas_on
from .driver import driver
from .launches import emit, grid_of, launch_of, scratch, words_of
from .loops import emit_loop

# The workspace that NVIDIA advises for its largest GPUs. A small matmul needs room only for a few
# partial sums.
_MOST_WORKSPACE, _PARTIAL_SUMS = 32 << 20, 4
_MOST_SIZE = 2**31 - 1


class _Finish(NamedTuple):
    """A matmul's fused epilogue with its operands. The matmul's result is operand `position`."""

    op: ops.Fused
    operands: Sequence[BufferSlice]
    position: int


class _LibraryEpilogue(NamedTuple):
    bias: BufferSlice | None = None
    has_relu: bool = False


@lowers(ops.MatMul)
def lower_matmul(
    emitter: Emitter, op: ops.MatMul, a: BufferSlice, b: BufferSlice, *others: BufferSlice
) -> BufferSlice:
    out = emitter.new_result()
    sums_type = TensorType(ops.MatMul.sum_dtype(a.dtype), out.shape)
    blas = blas_on(driver().gpu(emitter.device)) if a.dtype.name in DATA_TYPES else None
    if blas:
        a, b = (x if _is_matrix(x) != 0 else emitter.copy(x, "for dense rows") for x in (a, b))
    operands = [*others[: op.position], out, *others[op.position :]]
    finish = _Finish(op.epilogue or identity(sums_type), operands, op.position)
    epilogue = _library_epilogue(blas, finish, a.dtype, out) if blas else None
    if epilogue or not blas:
        _emit_product(emitter, op.name, a, b, finish, out, blas, epilogue)
        return out
    # cuBLASLt followed by an elementwise kernel is preferred to the built-in fused matmul.
    sums = out if out.dtype == sums_type.dtype else BufferSlice.new(sums_type, emitter.device)
    plain = _Finish(identity(sums_type), [sums], 0)
    _emit_product(emitter, op.own_name, a, b, plain, sums, blas, _LibraryEpilogue())
    operands[op.position] = sums
    emit_loop(emitter, finish.op, operands, [out])
    return out


def _library_epilogue(
    blas: CublasLt, finish: _Finish, operands: np.dtype, out: BufferSlice
) -> _LibraryEpilogue | None:
    """Returns `finish` as a cuBLASLt epilogue, or None if the library cannot compute it.

    The library adds a bias, applies ReLU and rounds to the operands' dtype, in this order.
    """
    formula, dtypes = finish.op.formula, (operands, ops.MatMul.sum_dtype(operands))
    if any(term.dtype not in dtypes for term in formula.terms if isinstance(term, Apply)):
        return None

    def uncast(term: ScalarTerm) -> ScalarTerm:
        return uncast(term.operands[0]) if getattr(term, "function", "") == "cast" else term

    def is_sums(term: ScalarTerm) -> bool:
        return isinstance(term, Element) and term.array == finish.position

    def pairs(term: ScalarTerm, function: str) -> Iterator[tuple[ScalarTerm, BufferSlice]]:
        """Yields each `(x, operand)` for which `term` is `function(x, operand)`, in any order."""
        sides = (
            list(map(uncast, term.operands)) if getattr(term, "function", "") == function else []
        )
        for x, other in zip(sides, sides[::-1], strict=True):
            if isinstance(other, Element) and not is_sums(other):
                yield x, finish.operands[other.array]

    value, epilogue = uncast(formula.stores[0].term), _LibraryEpilogue()
    for x, floor in pairs(value, "maximum"):
        if _is_zero(floor) and blas.relu_keeps_nan(operands):
            value, epilogue = x, _LibraryEpilogue(has_relu=True)
    for x, bias in pairs(value, "add"):
        if bias.dtype == out.dtype and math.prod(bias.shape[:-1]) == 1:
            value, epilogue = x, epilogue._replace(bias=bias)
    return epilogue if is_sums(value) else None


def _is_zero(x: BufferSlice) -> bool:
    return x.buffer.data is not None and not x.buffer.data.any()


def _emit_product(
    emitter: Emitter,
    name: str,
    a: BufferSlice,
    b: BufferSlice,
    finish: _Finish,
    out: BufferSlice,
    blas: CublasLt | None,
    epilogue: _LibraryEpilogue | None,
) -> None:
    *batch, rows, columns = out.shape
    depth, side = a.shape[-1], math.isqrt(grid_of(emitter.device).threads)
    a, b = a.broadcast_to((*batch, rows, depth)), b.broadcast_to((*batch, b.shape[-2], columns))
    (*a_batch, a_down, a_across), (*b_batch, b_down, b_across) = a.strides, b.strides
    # Batch axes that share `b` and continue the rows of `a` are just more rows.
    axes = merged(axes_of((*batch, rows), [(*a_batch, a_down), (*b_batch, 0)]))
    if rows != 1 or (axes and axes[-1].strides[1] == 0):
        rows, (a_down, _) = axes.pop()
    axes = lengthened(axes) or [StridedAxis(1, (0, 0))]
    matrices, tile = sym.product(axis.size for axis in axes), side * MICRO_TILE

    sizes = {"matrices": matrices, "rows": rows, "columns": columns, "depth": depth}
    steps = {"a_down": a_down, "a_across": a_across, "b_down": b_down, "b_across": b_across}
    kernel = KernelBuilder(record(MATMUL, a=a, b=b, **sizes, **steps), "args")
    formula, arrays = finish.op.formula, [*finish.operands, out]
    nest = pointwise_nest(formula, out.shape, [x.broadcast_to(out.shape).strides for x in arrays])
    body = f'"{a.dtype.name}", {side}'
    source = product_source(formula, nest, kernel, arrays, finish.position, body)
    image = images.generated(name, source, MATMUL.names or (), len(kernel.arguments), 3 * len(axes))
    arguments = [*kernel.arguments, *words_of(axes)]
    blocks = matrices * sym.ceil_divide(rows, tile) * sym.ceil_divide(columns, tile)
    reads = [a, b, *(x for x in finish.operands if x is not out)]
    if not (blas and epilogue):
        emit(emitter, name, image, arguments, blocks, reads, [out])
        return

    # cuBLASLt is column-major, so it computes the transposed result, `b.T @ a.T`.
    size, last = a.dtype.itemsize, axes[-1]
    left = _Operand.of(columns, depth, b_across // size, b_down // size)
    right = _Operand.of(depth, rows, a_across // size, a_down // size)
    bias_step = epilogue.bias.broadcast_to(out.shape).layout.strides[-1] if epilogue.bias else 1
    is_usable = sym.every(
        *(left.is_usable, right.is_usable, sym.less(0, depth), sym.equal(last.size, matrices)),
        *(sym.at_most(0, stride) for stride in last.strides),
        *(sym.at_most(n, _MOST_SIZE) for n in (*sizes.values(), left.leading, right.leading)),
        sym.either(sym.equal(bias_step, 1), sym.equal(columns, 1)),
    )
    wanted = (
        sym.ceil_divide(_PARTIAL_SUMS * out.count * max(size, 4), GPU_ALIGNMENT) * GPU_ALIGNMENT
    )
    workspace = scratch(emitter.device, is_usable * sym.minimum(wanted, _MOST_WORKSPACE))
    flags = nvidia.CUBLASLT_EPILOGUE_BIAS if epilogue.bias else 0
    flags |= nvidia.CUBLASLT_EPILOGUE_RELU if epilogue.has_relu else 0
    product: dict[str, Word] = {
        **blas.columns(a.dtype, out.dtype, emitter.context.allows_tf32),
        "m": columns,
        "n": rows,
        "k": depth,
        "batches": matrices,
        "is_usable": is_usable,
        "a": b,
        "transposes_a": left.is_transposed,
        "a_leading": left.leading,
        "b": a,
        "transposes_b": right.is_transposed,
        "b_leading": right.leading,
        "a_stride": last.strides[1] // size,
        "b_stride": last.strides[0] // size,
        "d": out,
        "d_leading": columns,
        "d_stride": rows * columns,
        "epilogue": flags or nvidia.CUBLASLT_EPILOGUE_DEFAULT,
        "bias": epilogue.bias or 0,
        "workspace": workspace,
        "workspace_size": workspace.size,
    }
    uses = {"name": name, "reads": reads, "writes": [out, workspace], "product": product}
    emitter.emit(launch_of(image, emitter.device, arguments, blocks, LibraryProduct, **uses))


class _Operand(NamedTuple):
    """A matrix as cuBLASLt takes it: column-major with a leading dimension, or transposed."""

    is_usable: Int
    is_transposed: Int
    leading: Int

    @staticmethod
    def of(rows: Int, columns: Int, down: Int, across: Int) -> _Operand:
        """Describes a strided matrix. Strides are in elements, and ignored on axes of size 1."""

        def fit(length: Int, step: Int, count: Int, stride: Int) -> tuple[Int, Int]:
            leading = sym.select(sym.equal(count, 1), length, stride)
            is_dense = sym.either(sym.equal(step, 1), sym.equal(length, 1))
            return sym.every(is_dense, sym.at_most(length, leading)), leading

        is_plain, plain = fit(rows, down, columns, across)
        is_turned, turned = fit(columns, across, rows, down)
        return _Operand(
            sym.either(is_plain, is_turned), 1 - is_plain, sym.select(is_plain, plain, turned)
        )


def _is_matrix(x: BufferSlice) -> Int:
    """Returns whether `x` may be contiguous along one of its last two axes."""
    pairs = zip(x.shape[-2:], x.layout.strides[-2:], strict=True)
    return int(any(size == 1 or step == 1 or sym.bounds(step) == (0, 1) for size, step in pairs))


@lowers(ops.Attention, dtypes=["float16", "bfloat16", "float32", "float64"])
def lower_attention(emitter: Emitter, op: ops.Attention, *operands: BufferSlice) -> BufferSlice:
    (queries, keys, values, scale, mask), out = operands, emitter.result_as_read()
    *batch, query_count, value_depth = out.shape
    dtype, (fields, axes) = queries.dtype, attention_fields(queries, keys, values, mask, out)
    axes = axes or [StridedAxis(1, (0,) * len(MATRICES))]
    heads, side = sym.product(batch), math.isqrt(grid_of(emitter.device).threads)
    arguments = record(ATTENTION, scale=scale, heads=heads, **fields)
    # A tile of float64 must fit the same shared memory.
    rows = MICRO_TILE * 4 // dtype.itemsize
    is_narrow = sym.bounds(value_depth)[1] <= side * MICRO_TILE // 2
    columns = MICRO_TILE // 2 if is_narrow else MICRO_TILE
    tail, shape = words_of(axes), (side, rows, columns)
    image = images.built_in(
        "products", "attention", ATTENTION, len(tail), dtype.name, out.dtype.name, *shape
    )
    tiles = sym.ceil_divide(query_count, side * rows) * sym.ceil_divide(value_depth, side * columns)
    emit(emitter, op.name, image, arguments + tail, heads * tiles, operands, [out])
    return out
