"""Tree ensembles that are written node by node, beside ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import thunkline as tl
from support import assert_same, f32, floats, i64
from support.classical import check_ml, ml_node, run_ml
from support.graphs import assert_like_peer, peer_session
from thunkline.errors import InputError, ModelError, UnsupportedError

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
EDGES = [-np.inf, -2.0, -0.0, 0.0, 1e-45, 0.5, 1.0, 3.0, np.inf, np.nan]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
SIDES = f32([[-1], [1]])


def edge_rows(rows, dtype=np.float32):
    return np.random.default_rng(0).choice(EDGES, (rows, 4)).astype(dtype)


def random_trees(prefix, targets, count=7, modes=MODES, seed=0):
    """Ragged trees, some of them one leaf. Each leaf votes for some of the targets."""
    random, nodes, votes = np.random.default_rng(seed), [], []
    for tree in range(0, 3 * count, 3):
        size, node = 1, 0
        while node < size:
            if size < 40 and random.random() < 0.75:
                test = random.integers(4), random.choice(modes), random.choice(EDGES)
                nodes.append((tree, node, *test, size, size + 1, random.integers(2)))
                size += 2
            else:
                nodes.append((tree, node, 0, "LEAF", 0.0, 0, 0, 0))
                voted = random.permutation(targets)[: random.integers(1, 3)]
                votes += [(tree, node, target, random.uniform(-0.05, 0.1)) for target in voted]
            node += 1
    names = [*STUMP, "nodes_missing_value_tracks_true"]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = *zip(*nodes, strict=True), *zip(*votes, strict=True)
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


def stump(prefix, ids, weights):
    """The first half of the votes is the left leaf's."""
    leaves = [1 + 2 * position // len(ids) for position in range(len(ids))]
    votes = {"treeids": [0] * len(ids), "nodeids": leaves, "ids": ids, "weights": weights}
    return STUMP | {f"{prefix}_{name}": column for name, column in votes.items()}


@pytest.mark.parametrize("modes", [MODES, *([mode] for mode in MODES)], ids=" ".join)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_mode_at_its_threshold_and_on_missing_values(modes, dtype):
    trees = random_trees("target", 1, modes=modes)
    check_ml("TreeEnsembleRegressor", edge_rows(300, dtype), n_targets=1, **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 9])
def test_aggregates_also_of_targets_without_a_vote(aggregate, targets):
    x, base = edge_rows(50), floats(targets)
    trees = random_trees("target", targets) | {
        "n_targets": targets,
        "aggregate_function": aggregate,
    }
    check_ml("TreeEnsembleRegressor", x, **trees)
    found = run_ml("TreeEnsembleRegressor", x, base_values=base.tolist(), **trees)
    assert_same(found, run_ml("TreeEnsembleRegressor", x, **trees) + base)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 5])
def test_post_transforms(transform, targets):
    trees = random_trees("target", targets) | {"n_targets": targets, "post_transform": transform}
    check_ml("TreeEnsembleRegressor", edge_rows(50), **trees)


def test_results_depend_on_neither_the_batch_nor_the_threads():
    x = edge_rows(2500)
    model, _ = ml_node("TreeEnsembleRegressor", x, n_targets=3, **random_trees("target", 3, 300))
    [expected] = peer_session(model).run(None, {"x0": x[:1]})
    alone, shared = tl.load(model, threads=1), tl.load(model, threads=2)
    whole = alone(x)
    np.testing.assert_array_equal(whole[:1], expected)
    assert_like_peer(model, {"x0": x}, shared)
    for rows in 0, 1, 2, 17, 129, 257, 2500:
        np.testing.assert_array_equal(shared(x[len(x) - rows :]), whole[len(x) - rows :])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(alone))(x[::-2]), whole[::-2])


def test_trees_in_a_model_on_a_gpu_run_on_the_cpu():
    trees = random_trees("target", 3) | {"n_targets": 3, "post_transform": "LOGISTIC"}
    model, feeds = ml_node("TreeEnsembleRegressor", edge_rows(5), **trees)
    assert_like_peer(model, feeds, executable := tl.load(model, device="cuda"))
    assert "on the CPU" in str(executable.explain(**feeds))


def test_thresholds_in_float64_keep_their_digits():
    trees = stump("target", [0, 0], weights=None) | {
        "nodes_values": None,
        "nodes_values_as_tensor": from_array(np.array([0.1, 0, 0])),
        "target_weights_as_tensor": from_array(np.array([1e9 + 1, 1e9 + 2])),
        "base_values_as_tensor": from_array(np.array([-1e9])),
    }
    x = np.array([[0.1], [np.nextafter(0.1, 1)]])
    check_ml("TreeEnsembleRegressor", x, n_targets=1, **trees)
    assert_same(run_ml("TreeEnsembleRegressor", x, n_targets=1, **trees), f32([[1], [2]]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("base", [None, [0.0, 0.01, -0.01, 0.02]])
def test_a_class_without_a_vote_cannot_win(dtype, base):
    x = np.random.default_rng(0).integers(-3, 4, (200, 4)).astype(dtype)
    options = {"classlabels_int64s": [7, -1, 2**40, 3], "base_values": base}
    check_ml("TreeEnsembleClassifier", x, outputs=2, **random_trees("class", 4, 2), **options)


def test_a_vote_of_zero_counts():
    trees = stump("class", [0, 2, 1, 2], [-1.0, -0.0, 0.0, -1.0])
    check_ml("TreeEnsembleClassifier", SIDES, outputs=2, classlabels_int64s=[4, 5, 6], **trees)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("base", [None, [0.05], [0.05, 0.15]], ids=str)
@pytest.mark.parametrize("weights", [[0.2, 0.7, 0.9, 0.1], [-0.4, 0.3, 0.5, -0.2]], ids=str)
@pytest.mark.parametrize("ids", [[0, 0], [1, 1], [0, 1, 0, 1]], ids=str)
def test_the_rules_for_two_classes(ids, weights, base, transform):
    options = {"classlabels_int64s": [0, 1], "base_values": base, "post_transform": transform}
    trees = stump("class", ids, weights[: len(ids)])
    check_ml("TreeEnsembleClassifier", SIDES, outputs=2, **trees, **options)


def test_two_classes_whose_leaves_vote_for_either_get_their_own_labels():
    trees = stump("class", [0, 1], [-0.4, 0.3])
    check_ml("TreeEnsembleClassifier", SIDES, outputs=2, classlabels_int64s=[0, 1], **trees)
    found = run_ml("TreeEnsembleClassifier", SIDES, outputs=2, classlabels_int64s=[5, 7], **trees)
    assert_same(found[0], i64([5, 7]))


def positional_trees(dtype, targets=3, count=60):
    """Four full trees that share their leaves. Half of the branches test for a set."""
    random, attributes = np.random.default_rng(1), {}
    modes = np.where(random.random(count) < 0.5, 6, random.integers(0, 6, count))
    for side in "true", "false":
        children = 2 * np.arange(count) + 4 + (side == "true")
        attributes[f"nodes_{side}leafs"] = (children >= count).astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(
            children < count, children, children % 15
        ).tolist()
    sets = [[*random.integers(-9, 40, random.integers(1, 30)), np.nan] for _ in modes[modes == 6]]
    return attributes | {
        "n_targets": targets,
        "tree_roots": [0, 1, 2, 3],
        "nodes_modes": from_array(modes.astype(np.uint8)),
        "nodes_featureids": random.integers(0, 4, count).tolist(),
        "nodes_splits": from_array(random.integers(-9, 40, count).astype(dtype)),
        "nodes_missing_value_tracks_true": random.integers(0, 2, count).tolist(),
        "membership_values": from_array(np.concatenate(sets).astype(dtype)),
        "leaf_targetids": random.integers(0, targets, 15).tolist(),
        "leaf_weights": from_array(random.integers(-64, 64, 15).astype(dtype) / 8),
    }


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sets_of_categories(dtype):
    x = np.random.default_rng(0).choice([*range(-10, 41), *[np.nan] * 5], (300, 4))
    wide = np.result_type(dtype, np.float32)
    model, feeds = ml_node("TreeEnsemble", x.astype(wide), **positional_trees(wide))
    [expected] = peer_session(model).run(None, feeds)
    found = run_ml("TreeEnsemble", x.astype(dtype), **positional_trees(dtype))
    assert_same(found, expected.astype(dtype))


def positional_stumps(**changes):
    return {
        "n_targets": 2,
        "tree_roots": [0, 1],
        "nodes_modes": from_array(np.uint8([0, 6])),
        "nodes_featureids": [0, 0],
        "nodes_splits": from_array(f32([0, 0])),
        "membership_values": from_array(f32([1, 3, np.nan])),
        "nodes_truenodeids": [0, 2],
        "nodes_falsenodeids": [1, 3],
        "nodes_trueleafs": [1, 1],
        "nodes_falseleafs": [1, 1],
        "leaf_targetids": [0, 1, 1, 1],
        "leaf_weights": from_array(f32([0.1, 0.2, 0.4, 0.7])),
    } | changes


def test_a_fraction_is_in_no_set_of_integers():
    trees = positional_stumps(tree_roots=[1], membership_values=from_array(f32([0, 1, 32, np.nan])))
    found = run_ml("TreeEnsemble", f32([[0], [0.5], [1], [1.5]]), **trees)
    assert_same(found[:, 1], f32([0.4, 0.7, 0.4, 0.7]))


@pytest.mark.parametrize("number", range(5))
def test_aggregates_and_transforms_by_number(number):
    x, trees = f32([[-1], [1], [2], [3]]), positional_stumps(aggregate_function=number % 4)
    # ONNX Runtime has the numbers of SOFTMAX and LOGISTIC the wrong way round.
    model, feeds = ml_node("TreeEnsemble", x, post_transform=[0, 2, 1, 3, 4][number], **trees)
    [expected] = peer_session(model).run(None, feeds)
    assert_same(run_ml("TreeEnsemble", x, post_transform=number, **trees), expected, 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "leads back to itself"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_GT", "LEAF"]}, "leads back to itself"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "nodes_falsenodeids from 0"),
        ({"nodes_treeids": [0, 0, 1]}, "tree 0 has no node 2"),
        ({"nodes_nodeids": [0, 1, 1]}, "differ within a tree"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids from 0"),
        ({"nodes_featureids": [2**32, 0, 0]}, "nodes_featureids from 0"),
        ({"nodes_featureids": [0.5, 0.0, 0.0]}, "int64 in nodes_featureids"),
        ({"nodes_values": [0.0]}, "3 nodes_values, got 1"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "known nodes_modes"),
        ({"target_ids": [0, 1]}, "targets from 0 to 0"),
        ({"target_nodeids": [1, 9]}, "tree 0 has no node 9"),
        ({"n_targets": 0}, "positive number of targets"),
        ({"base_values": [1.0, 2.0]}, "0 or 1 base_values"),
    ],
    ids=str,
)
def test_a_damaged_ensemble_is_an_error(changes, message):
    trees = stump("target", [0, 0], [1.0, 2.0]) | {"n_targets": 1} | changes
    with pytest.raises(ModelError, match=message):
        run_ml("TreeEnsembleRegressor", SIDES, **trees)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 1]}, "leads back to itself"),
        ({"nodes_trueleafs": [1, 0]}, "nodes_truenodeids from 0 to 1"),
        ({"nodes_falsenodeids": [1, 4]}, "leaves in nodes_falsenodeids from 0 to 3"),
        ({"tree_roots": [2]}, "tree_roots from 0 to 1"),
        ({"nodes_modes": from_array(np.uint8([0, 7]))}, "nodes_modes from 0 to 6"),
        ({"membership_values": None}, "1 sets in membership_values, got 0"),
        ({"aggregate_function": -1}, "aggregate_function below 4"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_damaged_ensemble_of_opset_5_is_an_error(changes, message):
    with pytest.raises(ModelError, match=message):
        run_ml("TreeEnsemble", SIDES, **positional_stumps(**changes))


def test_each_call_must_have_the_features_that_the_trees_read():
    model, feeds = ml_node(
        "TreeEnsembleRegressor", edge_rows(2), n_targets=1, **random_trees("target", 1)
    )
    assert_like_peer(model, feeds, executable := tl.load(model))
    with pytest.raises(InputError, match="at least 4 features, got 3"):
        executable(edge_rows(2)[:, :3])


def test_what_has_no_defined_result_is_refused():
    options = {"classlabels_int64s": [0, 1], "post_transform": "PROBIT", "outputs": 2}
    with pytest.raises(UnsupportedError, match="one score for two classes"):
        run_ml("TreeEnsembleClassifier", SIDES, **stump("class", [0, 0], [0.1, 0.2]), **options)
