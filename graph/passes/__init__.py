"""The rewriter. A pass is a function of a graph that says whether it changed anything.

May import: graph, ops, builders, fusion, quantized.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...errors import InternalError
from ..builders.rewriting import remove_dead_nodes
from ..ir import Graph
from ..symbolic import Int
from .attention import find_attention, transpose_heads_first
from .borrowing import borrow_loops
from .cleanup import merge_common_nodes, remove_dead_state
from .dependences import count_trips
from .expansion import expand_off_cpu, split_complex, with_expansions
from .folding import ConstantEvaluator, fold_constants, fold_into_bodies, fold_shapes
from .fortran import transpose_inputs, transpose_outputs
from .fusion.epilogues import fuse_epilogues
from .fusion.loops import fuse_loops
from .fusion.masks import predicate_masks
from .fusion.products import sum_products
from .joins import sink_joins
from .log import PassLog
from .norms import split_long_norms
from .patterns import find_gelu, find_layer_norm, find_softmax
from .placement import Machine, place
from .products import join_products, narrow_products
from .quantized.layers import (
    keep_levels_in_floats,
    make_unsigned,
    merge_scales,
    pool_levels,
    quantize_parts,
    skip_requantizing,
)
from .quantized.operands import has_narrow_values
from .quantized.products import find_quantized_products, gather_narrow_rows
from .quantized.tables import tabulate
from .simplify import simplify_arithmetic, simplify_views
from .sliding import (
    allow_winograd,
    fold_into_convolutions,
    fold_padding,
    sink_interleaves,
)
from .swaps import inline_settled_branches, pair_swapping_trips
from .tiling import tile_chains
from .updates import compose_updates
from .verifier import verify

Pass = Callable[[Graph], bool]

# Each round carries a simplification through the whole graph, so real ones settle in two or three.
_MOST_ROUNDS = 8


def rewrite_graph(
    graph: Graph,
    machine: Machine,
    evaluate: ConstantEvaluator,
    *,
    optimize: bool,
    verified: bool,
    log: PassLog,
    follows_fortran: bool = False,
    tiling_threads: Int | None = None,
    after: Callable[[str], None] = lambda name: None,
) -> None:
    """Runs the passes that prepare `graph` for lowering, in place.

    With `verified`, the verifier runs after each pass. `after` is called after each pass with its
    name. `follows_fortran` says that the inputs and outputs are NumPy arrays, which may be in
    Fortran order. With `tiling_threads`, chains of layers are tiled for that many threads.
    """

    def run(*passes: Pass) -> bool:
        changed = False
        for step in passes:
            if log.run(name := getattr(step, "func", step).__name__, partial(step, graph)):
                changed = True
                remove_dead_nodes(graph)
            if verified and (fault := verify(graph)):
                raise InternalError(f"after pass {name}: {fault}")
            after(name)
        return changed

    machine = with_expansions(machine)
    if optimize and follows_fortran:
        run(transpose_inputs)
    run(remove_dead_nodes)
    if optimize:
        run(count_trips, remove_dead_state, pair_swapping_trips, inline_settled_branches)
    run(fold_shapes, partial(place, machine=machine), expand_off_cpu)
    if not optimize:
        return
    fold = partial(fold_constants, evaluate=evaluate)
    if is_narrow := has_narrow_values(graph):
        fold_narrow = partial(fold, widens=False)
        run(fold_narrow, make_unsigned, pool_levels, find_quantized_products, gather_narrow_rows)
        run(fold_narrow, merge_scales, skip_requantizing)
    else:
        run(find_quantized_products)
    run(predicate_masks, split_complex)
    simplifications = sink_joins, simplify_views, compose_updates, simplify_arithmetic
    for _ in range(_MOST_ROUNDS):
        if not run(*simplifications, fold_shapes, fold, merge_common_nodes):
            break
    if is_narrow and run(quantize_parts, tabulate, keep_levels_in_floats):
        run(fold)
    run(fold_into_bodies, remove_dead_state)
    if follows_fortran:
        run(transpose_outputs)
    run(sink_interleaves, fold_padding, fold_into_convolutions, allow_winograd)
    run(find_layer_norm, find_gelu, find_softmax, find_attention, transpose_heads_first)
    run(fold_shapes)
    if run(split_long_norms):
        run(simplify_views, fold)
    if run(join_products, narrow_products):
        run(fold, merge_common_nodes)
    if run(sum_products):
        run(simplify_views, merge_common_nodes)
    if tiling_threads is not None:
        run(partial(tile_chains, threads=tiling_threads))
    run(borrow_loops, fuse_loops, fuse_epilogues)
