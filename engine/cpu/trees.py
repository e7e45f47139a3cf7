"""Tree ensembles."""

from __future__ import annotations

import numpy as np

from ...base.abi import record
from ...graph import symbolic as sym
from ...graph.ops.trees import NO_VOTE, Forest, TreeEnsemble
from ...jit_kernels.layouts.trees import TREES, node_dtype
from ..lowering.emitter import Emitter, lowers
from ..native.routines import built_in
from ..targets.kernels import Format
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# A tree is fetched once for all rows of a block. Small calls have smaller blocks, to share them.
_MOST_ROWS, _LEAST_ROWS, _LEAST_BLOCKS = 256, 16, 8
# Dropping the walks that have ended costs half a step, and each step more wastes half of one.
_STEPS_PER_ROUND = 3
_CYCLES_PER_STEP = 3


@lowers(TreeEnsemble, dtypes=[np.float32, np.float64], formats=[Format.DENSE])
def lower_trees(emitter: Emitter, op: TreeEnsemble, x: BufferSlice) -> BufferSlice:
    forest, (rows, features), out = op.forest, x.shape, emitter.new_result()
    tables = {
        "nodes": BufferSlice.of_array(_nodes(forest).view(np.uint8)),
        "roots": BufferSlice.of_array(forest.roots.astype(np.uint32)),
        "weights": BufferSlice.of_array(forest.weights),
        "first_targets": BufferSlice.of_array(forest.first_targets.astype(np.uint32)),
    }
    trees, width = len(forest.roots), forest.weights.shape[1]
    chunk = sym.clamp(sym.ceil_divide(rows, _LEAST_BLOCKS), _LEAST_ROWS, _MOST_ROWS)
    arguments = record(
        TREES,
        x=x,
        out=out,
        rows=rows,
        x_per_row=features * x.dtype.itemsize,
        targets=forest.targets,
        trees=trees,
        branches=len(forest.features),
        width=width,
        steps=min(forest.depth, _STEPS_PER_ROUND),
        chunk=chunk,
        **tables,
    )
    task = Task(
        name=op.name,
        routine=built_in(
            "cpu.trees", "tree_ensemble", x.dtype.name, forest.function, NO_VOTE[forest.function]
        ),
        arguments=arguments,
        reads=[x, *tables.values()],
        writes=[out],
        blocks=sym.ceil_divide(rows, chunk),
        work=rows * trees * (forest.depth + width) * _CYCLES_PER_STEP,
    )
    emitter.emit(task)
    return out


def _nodes(forest: Forest) -> np.ndarray:
    count = len(forest.features)
    nodes = np.zeros(count + len(forest.weights), node_dtype(forest.thresholds.dtype.name))
    branches, leaves = nodes[:count], nodes[count:]
    branches["threshold"], branches["feature"] = forest.thresholds, forest.features
    branches["successors"] = forest.successors
    leaves["successors"] = np.arange(count, len(nodes))[:, None]
    return nodes
