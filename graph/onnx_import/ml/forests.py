"""Reads and checks the trees of an ensemble, in either of ONNX's two formats.

A forest may have millions of nodes, so nothing here loops over them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...ops.trees import NO_VOTE, Forest, Outcome
from ..format.limits import MOST_SPARSE_BYTES, require_at_most
from ..operators.conversion import OperatorCall
from .operands import expect, listed

#: The outcomes that take each mode to its true child, in the order of the modes' numbers.
_TRUE_ON = {
    "BRANCH_LEQ": {Outcome.LESS, Outcome.EQUAL},
    "BRANCH_LT": {Outcome.LESS},
    "BRANCH_GTE": {Outcome.GREATER, Outcome.EQUAL},
    "BRANCH_GT": {Outcome.GREATER},
    "BRANCH_EQ": {Outcome.EQUAL},
    "BRANCH_NEQ": {Outcome.LESS, Outcome.GREATER, Outcome.MISSING},
    "BRANCH_MEMBER": {Outcome.EQUAL},
}
_TRUTH = np.array([[outcome in true for outcome in Outcome] for true in _TRUE_ON.values()])
_MEMBER, _LEAF = len(_TRUE_ON) - 1, len(_TRUE_ON)
_NAMED_MODES = {name: mode for mode, name in enumerate([*_TRUE_ON, "LEAF"]) if mode != _MEMBER}
# Kernels hold the numbers of nodes and features in 32 bits.
_MOST_NUMBERS = 1 << 31


class _Branches(NamedTuple):
    """Branch nodes as in a `Forest`, but with leaf `n` numbered `~n`, so that more can be added."""

    features: np.ndarray
    thresholds: np.ndarray
    successors: np.ndarray


class _Votes(NamedTuple):
    """The weights that leaves give to targets. A leaf may have any number of them."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def read_by_ids(
    call: OperatorCall, prefix: str, dtype: np.dtype, targets: int, function: str
) -> Forest:
    """Reads a forest in the older format, whose nodes and votes have a tree id and a node id."""
    names = call.attribute("nodes_modes")
    unknown = set(names) - _NAMED_MODES.keys()
    expect(call, not unknown, f"known nodes_modes, got {sorted(unknown)}")
    modes = np.fromiter(map(_NAMED_MODES.get, names), np.int64, count := len(names))
    trees, ids = (listed(call, f"nodes_{x}ids", np.int64, count) for x in ("tree", "node"))
    nodes, is_branch = _NodeIndex(call, trees, ids), modes != _LEAF
    numbers = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())

    def children(name: str) -> np.ndarray:
        named = listed(call, name, np.int64, count)[is_branch]
        return numbers[nodes.find(trees[is_branch], named, name)]

    branches = _branches(
        modes[is_branch],
        listed(call, "nodes_featureids", np.int64, count)[is_branch],
        listed(call, "nodes_values", dtype, count)[is_branch],
        _missing_is_true(call, count)[is_branch],
        children("nodes_truenodeids"),
        children("nodes_falsenodeids"),
    )
    weights = listed(call, f"{prefix}_weights", dtype)
    voting_trees, voting_ids, voted = (
        listed(call, f"{prefix}_{name}", np.int64, len(weights))
        for name in ("treeids", "nodeids", "ids")
    )
    voters = numbers[nodes.find(voting_trees, voting_ids, f"{prefix}_nodeids")]
    # Old converters gave branches weights too, which count for nothing.
    votes = _Votes(*(column[voters < 0] for column in (~voters, voted, weights)))
    roots = numbers[np.sort(np.unique(trees, return_index=True)[1])]
    return _forest(call, roots, branches, count - int(is_branch.sum()), votes, targets, function)


def read_by_positions(call: OperatorCall, dtype: np.dtype, targets: int, function: str) -> Forest:
    """Reads a forest in the format of opset 5, with one list of branches and one of leaves."""
    modes, weights = listed(call, "nodes_modes", np.int64), listed(call, "leaf_weights", dtype)
    _expect_below(call, modes, len(_TRUE_ON), "nodes_modes")
    count, leaves = len(modes), len(weights)

    def children(side: str) -> np.ndarray:
        positions = listed(call, name := f"nodes_{side}nodeids", np.int64, count)
        is_leaf = listed(call, f"nodes_{side}leafs", np.int64, count) != 0
        _expect_below(call, positions[is_leaf], leaves, f"leaves in {name}")
        _expect_below(call, positions[~is_leaf], count, name)
        return np.where(is_leaf, ~positions, positions)

    branches = _branches(
        modes,
        listed(call, "nodes_featureids", np.int64, count),
        np.where(modes == _MEMBER, 0, listed(call, "nodes_splits", dtype, count)),
        _missing_is_true(call, count),
        children("true"),
        children("false"),
    )
    if (tests := np.flatnonzero(modes == _MEMBER)).size:
        branches = _with_searches(call, branches, tests)
    _expect_below(call, roots := listed(call, "tree_roots", np.int64), count, "tree_roots")
    votes = _Votes(np.arange(leaves), listed(call, "leaf_targetids", np.int64, leaves), weights)
    return _forest(call, roots, branches, leaves, votes, targets, function)


class _NodeIndex:
    """Finds the positions of nodes by their trees' ids and their own."""

    def __init__(self, call: OperatorCall, trees: np.ndarray, ids: np.ndarray) -> None:
        self._call = call
        keys = self._keys(trees, ids, "nodes_nodeids")
        self._sorted, self._positions = np.unique(keys, return_index=True)
        expect(call, keys.size, "at least one tree")
        expect(call, self._sorted.size == keys.size, "nodes_nodeids that differ within a tree")

    def find(self, trees: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
        keys = self._keys(trees, ids, name)
        ranks = np.searchsorted(self._sorted[:-1], keys)
        for absent in np.flatnonzero(self._sorted[ranks] != keys)[:1]:
            problem = f"nodes in {name}, but tree {trees[absent]} has no node {ids[absent]}"
            expect(self._call, False, problem)
        return self._positions[ranks]

    def _keys(self, trees: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
        _expect_below(self._call, trees, _MOST_NUMBERS, "ids of trees")
        _expect_below(self._call, ids, _MOST_NUMBERS, name)
        return trees * _MOST_NUMBERS + ids


def _expect_below(call: OperatorCall, numbers: np.ndarray, limit: int, name: str) -> None:
    outside = numbers[(numbers < 0) | (numbers >= limit)][:1].tolist()
    expect(call, not outside, f"{name} from 0 to {limit - 1}, got {outside}")


def _missing_is_true(call: OperatorCall, count: int) -> np.ndarray:
    flags = listed(call, "nodes_missing_value_tracks_true", np.int64, 0, count)
    return flags != 0 if flags.size else np.zeros(count, bool)


def _branches(
    modes: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    missing_is_true: np.ndarray,
    if_true: np.ndarray,
    if_false: np.ndarray,
) -> _Branches:
    truth, is_nan = _TRUTH[modes], np.isnan(thresholds)
    # Against NaN every number would seem to be missing. A 0 whose outcomes agree tells them apart.
    truth[is_nan] = truth[is_nan, Outcome.MISSING, None]
    truth[:, Outcome.MISSING] |= missing_is_true
    successors = np.where(truth, if_true[:, None], if_false[:, None])
    return _Branches(features, np.where(is_nan, 0, thresholds), successors)


def _with_searches(call: OperatorCall, branches: _Branches, tests: np.ndarray) -> _Branches:
    """Makes each of `tests` lead to a binary search of its set, with a branch for each member."""
    values = listed(call, "membership_values", branches.thresholds.dtype)
    is_end = np.isnan(values)
    sets = is_end.cumsum()[~is_end]
    count = int(is_end.sum() + (~is_end[-1:]).sum())
    expect(call, count == len(tests), f"{len(tests)} sets in membership_values, got {count}")
    members = values[~is_end][np.lexsort((values[~is_end], sets))]
    added, first = branches.successors[tests[sets]], len(branches.features)

    def search(low: np.ndarray, high: np.ndarray, if_absent: np.ndarray) -> np.ndarray:
        """Links the members of each range. Gives the branch in its middle, where it has one."""
        starts, has_any = if_absent.copy(), low < high
        if has_any.any():
            low, high, absent = low[has_any], high[has_any], starts[has_any]
            middle = (low + high) // 2
            halves = search(np.r_[low, middle + 1], np.r_[middle, high], np.r_[absent, absent])
            added[middle, Outcome.LESS], added[middle, Outcome.GREATER] = np.split(halves, 2)
            starts[has_any] = first + middle
        return starts

    bounds, successors = np.searchsorted(sets, np.arange(count + 1)), branches.successors.copy()
    starts = search(bounds[:-1], bounds[1:], successors[tests, Outcome.LESS])
    successors[tests, : Outcome.MISSING] = starts[:, None]
    return _Branches(
        np.concatenate([branches.features, branches.features[tests[sets]]]),
        np.concatenate([branches.thresholds, members]),
        np.concatenate([successors, added]),
    )


def _forest(
    call: OperatorCall,
    roots: np.ndarray,
    branches: _Branches,
    leaves: int,
    votes: _Votes,
    targets: int,
    function: str,
) -> Forest:
    expect(call, roots.size, "at least one tree")
    expect(call, 0 < targets < _MOST_NUMBERS, f"a positive number of targets, got {targets}")
    _expect_below(call, branches.features, _MOST_NUMBERS, "nodes_featureids")
    _expect_below(call, votes.targets, targets, "classes or targets")
    count = len(branches.features)
    roots, successors = (np.where(x < 0, count + ~x, x) for x in (roots, branches.successors))
    return Forest(
        roots,
        branches.features,
        branches.thresholds,
        successors,
        _depth(call, successors),
        *_weights(call, votes, leaves, targets, function),
        targets,
        function,
    )


def _depth(call: OperatorCall, successors: np.ndarray) -> int:
    """Returns the depth of the deepest tree, and refuses a cycle.

    It peels off the branches that nothing leads to, level by level.
    """
    count = len(successors)
    parents = np.bincount(successors[successors < count], minlength=count)
    level, depth = np.flatnonzero(parents == 0), 0
    while level.size:
        children = successors[level]
        children, edges = np.unique(children[children < count], return_counts=True)
        parents[children] -= edges
        level, depth = children[parents[children] == 0], depth + 1
    expect(call, not parents.any(), "trees, but a node leads back to itself")
    return depth


def _weights(
    call: OperatorCall, votes: _Votes, leaves: int, targets: int, function: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a row of weights for each leaf, and each row's first target.

    Rows are as narrow as the votes allow: a boosted tree has one target, however many there are.
    """
    firsts, blank = np.full(leaves, targets), NO_VOTE[function]
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, targets - width)
    size = leaves * width * votes.weights.itemsize
    require_at_most(call.node.location, size, MOST_SPARSE_BYTES, "bytes of weights")
    if np.isinf(blank) and blank in votes.weights:
        raise call.unsupported(f"a weight of {blank} in a {function}")
    weights = np.full((leaves, width), blank, votes.weights.dtype)
    with np.errstate(all="ignore"):
        # Adding 0 makes a weight of -0 count as a vote.
        positions = votes.leaves, votes.targets - firsts[votes.leaves]
        getattr(np, function).at(weights, positions, votes.weights + 0)
    return weights, firsts
