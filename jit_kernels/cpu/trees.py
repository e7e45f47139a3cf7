"""Tree ensembles.

A *walk* takes one row down one tree. Each of its steps waits for a load, and no CPU can predict
its turns. So many walks advance in lockstep, with no jump that depends on the data, and their
loads overlap. A batch holds a tree's walks for many rows, or a row's walks for many trees.
"""

from __future__ import annotations

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Kernel, Pointer, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import field, pointer, row, stack_bytes, words
from ..layouts.trees import TREES, node_dtype

# The walks in a batch: enough to dwarf the cost of starting a loop, and few enough for L1.
_BATCH = 256
_BATCH_BYTES = 8 * _BATCH


def tree_ensemble(dtype: str, function: str, no_vote: float) -> Kernel:
    size, combine, node_type = np.dtype(dtype).itemsize, getattr(simd, function), node_dtype(dtype)

    @njit
    def successor(nodes: int, number: int, features: int) -> int:
        node = row(node_type, nodes, number)
        x, threshold = pointer(dtype, features)[node.feature], node.threshold
        # The successors are for greater, less, equal and NaN. This compiles to one comparison.
        is_at_least, differs = x >= threshold, (x < threshold) | (x > threshold)
        outcome = np.int64(not is_at_least) + 2 * np.int64(not differs)
        return pointer("uint32", field(node, "successors"))[outcome]

    @njit
    def descend(args: Record, reached: Pointer, features: Pointer, count: int) -> None:
        """Takes walks to their leaves. Every few steps, those that have arrived drop out."""
        nodes, branches, walking = args.nodes, args.branches, words(stack_bytes(_BATCH_BYTES))
        for walk in range(count):
            walking[walk] = walk
        while count:
            for _ in range(args.steps):
                for position in range(count):
                    walk = walking[position]
                    reached[walk] = successor(nodes, reached[walk], features[walk])
            kept = 0
            for position in range(count):
                walking[kept] = walk = walking[position]
                kept += reached[walk] < branches
            count = kept

    @njit
    def merge(total: int, weight: int) -> None:
        simd.write(combine(simd.read(dtype, 1, total), simd.read(dtype, 1, weight)), total)

    @njit
    def vote(args: Record, reached: Pointer, totals: Pointer, count: int) -> None:
        weights, branches, width = args.weights, args.branches, args.width * size
        first_targets = pointer("uint32", args.first_targets)
        for walk in range(count):
            leaf = reached[walk] - branches
            total, weight = totals[walk] + first_targets[leaf] * size, weights + leaf * width
            merge(total, weight)
            for offset in range(size, width, size):
                merge(total + offset, weight + offset)

    @njit
    def evaluate(args: Record, x: int, out: int, rows: int) -> None:
        """Evaluates all trees for up to `_BATCH` rows."""
        reached, features = words(stack_bytes(_BATCH_BYTES)), words(stack_bytes(_BATCH_BYTES))
        totals, roots = words(stack_bytes(_BATCH_BYTES)), pointer("uint32", args.roots)
        for position in range(rows * args.targets):
            pointer(dtype, out)[position] = no_vote
        trees_at_once = min(_BATCH // rows, args.trees)
        for tree in range(trees_at_once):
            for i in range(rows):
                features[tree * rows + i] = x + i * args.x_per_row
                totals[tree * rows + i] = out + i * args.targets * size
        for first in range(0, args.trees, trees_at_once):
            count = 0
            for tree in range(first, min(first + trees_at_once, args.trees)):
                root = roots[tree]
                for walk in range(count, count + rows):
                    reached[walk] = root
                count += rows
            descend(args, reached, features, count)
            vote(args, reached, totals, count)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(TREES, block, 0)
        stop = min(end * args.chunk, args.rows)
        for start in range(begin * args.chunk, stop, _BATCH):
            x, out = args.x + start * args.x_per_row, args.out + start * args.targets * size
            evaluate(args, x, out, min(stop - start, _BATCH))
        return 0

    return kernel
