"""Ensembles of 100 trees beside ONNX Runtime, through the same interface."""

import functools

import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier

import thunkline.ort as ort
from support import assert_same
from support.classical import converted, dataset
from support.graphs import peer_session

ESTIMATORS = {
    "forest": RandomForestClassifier(100, random_state=0),
    "boosted": GradientBoostingClassifier(n_estimators=100, random_state=0),
    "xgboost": XGBClassifier(n_estimators=100),
    "lightgbm": LGBMClassifier(n_estimators=100, verbose=-1),
}
TRAINING_ROWS = 5000
X, Y = dataset(TRAINING_ROWS + 10_000, features=30)


@functools.cache
def model(name):
    estimator = ESTIMATORS[name.removesuffix("_zipmap")].fit(X[:TRAINING_ROWS], Y[:TRAINING_ROWS])
    return converted(estimator, X, zipmap=name.endswith("_zipmap"))


@pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
@pytest.mark.parametrize("rows", [1, 10_000])
@pytest.mark.parametrize("name", [*ESTIMATORS, "forest_zipmap", "lightgbm_zipmap"])
def test_trees(gate, name, rows, threads):
    """A classifier of 100 trees by threads and rows, beside ONNX Runtime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    feeds = {"X": X[TRAINING_ROWS:][:rows]}
    sessions = (
        ort.InferenceSession(model(name).SerializeToString(), options),
        peer_session(model(name), threads),
    )
    ours, peer = (functools.partial(session.run, None, feeds) for session in sessions)
    # Its threads sum in another order, which turns the label where the trees are split evenly.
    assert_same(ours(), peer_session(model(name)).run(None, feeds), 1e-5)
    gate.compare(ours, peer, at_most=0.8, calls=1000 if rows == 1 else 3, threaded=threads > 1)
