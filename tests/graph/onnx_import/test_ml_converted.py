"""What skl2onnx and onnxmltools make of fitted estimators, beside ONNX Runtime."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, neighbors, neural_network, svm
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import thunkline as tl
from support import assert_same
from support.classical import at_thresholds, converted, dataset
from support.graphs import assert_like_peer

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::skl2onnx")

FEW = {"n_estimators": 8, "random_state": 0}
TREE_CLASSIFIERS = [
    ensemble.RandomForestClassifier(**FEW),
    ensemble.ExtraTreesClassifier(**FEW),
    ensemble.GradientBoostingClassifier(**FEW),
    ensemble.HistGradientBoostingClassifier(max_iter=8),
    XGBClassifier(**FEW, n_jobs=1),
    LGBMClassifier(**FEW, n_jobs=1, verbose=-1),
]
TREE_REGRESSORS = [
    ensemble.RandomForestRegressor(**FEW),
    ensemble.HistGradientBoostingRegressor(max_iter=8),
    XGBRegressor(**FEW, n_jobs=1),
    LGBMRegressor(**FEW, n_jobs=1, verbose=-1),
]
CLASSIFIERS = [
    linear_model.LogisticRegression(),
    svm.LinearSVC(),
    svm.SVC(probability=True, random_state=0),
    neighbors.KNeighborsClassifier(),
    GaussianNB(),
    neural_network.MLPClassifier(max_iter=20, random_state=0),
]
OTHERS = [linear_model.Ridge(), svm.SVR(), svm.OneClassSVM(), KMeans(3, random_state=0)]


def cases(classifiers, others):
    pairs = [(each, n) for each in classifiers for n in (2, 4)] + [(each, 0) for each in others]
    names = [f"{type(each).__name__}-{classes}" for each, classes in pairs]
    return pytest.mark.parametrize(("estimator", "classes"), pairs, ids=names)


def with_gaps(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x)


@cases(TREE_CLASSIFIERS, TREE_REGRESSORS)
def test_trees_at_their_thresholds_and_with_missing_values(estimator, classes):
    x, y = dataset(300, classes)
    takes_nan = not isinstance(estimator, ensemble.GradientBoostingClassifier)
    model = converted(estimator.fit(with_gaps(x) if takes_nan else x, y), x)
    assert_like_peer(model, {"X": np.concatenate([x, at_thresholds(model, x)])})


@cases(CLASSIFIERS, OTHERS)
def test_other_estimators(estimator, classes):
    x, y = dataset(300, classes)
    assert_like_peer(converted(estimator.fit(x[:200], y[:200]), x), {"X": x[200:]}, tolerance=1e-4)


def test_categorical_splits():
    x, y = dataset(600, 0)
    x[:, :2] = np.random.default_rng(0).integers(0, 12, (len(x), 2))
    y += np.isin(x[:, 0], [1, 4, 5, 9]) * 9 + x[:, 1] % 3 * 4
    estimator = LGBMRegressor(**FEW, n_jobs=1, verbose=-1, min_data_per_group=5)
    model = converted(estimator.fit(x, y, categorical_feature=[0, 1]), x)
    assert b"BRANCH_EQ" in model.SerializeToString()
    assert_like_peer(model, {"X": np.concatenate([x, with_gaps(x), x + 3])})
    assert_same(tl.load(model)(x)[:, 0], estimator.predict(x).astype(np.float32), 1e-5)


def test_a_pipeline():
    x, y = dataset(200, 3)
    steps = SimpleImputer(), StandardScaler(), PCA(4), Normalizer(), svm.SVC(probability=True)
    model = converted(make_pipeline(*steps).fit(x := with_gaps(x), y), x)
    assert_like_peer(model, {"X": x}, tolerance=1e-4)


def test_neighbours_by_pairwise_distances():
    x, y = dataset(200, 0)
    model = converted(neighbors.KNeighborsRegressor().fit(x[:100], y[:100]), x, optim="cdist")
    assert "CDist" in {node.op_type for node in model.graph.node}
    assert_like_peer(model, {"X": x[100:]})


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [TREE_CLASSIFIERS[0], TREE_CLASSIFIERS[-1], CLASSIFIERS[0], CLASSIFIERS[2]],
    ids=lambda estimator: type(estimator).__name__,
)
def test_string_labels_and_a_dict_of_probabilities_for_each_row(estimator, classes):
    x, y = dataset(120, classes)
    model = converted(estimator.fit(x, np.array(["oak", "ash", "yew"])[y]), x, zipmap=True)
    assert_like_peer(model, {"X": x}, tolerance=1e-4)


def test_an_isolation_forest():
    x, _ = dataset(200)
    model = converted(ensemble.IsolationForest(n_estimators=3, random_state=0).fit(x), x)
    assert_like_peer(model, {"X": np.concatenate([x, at_thresholds(model, x)])})


def test_a_pipeline_over_columns_of_strings_and_numbers():
    x, y = dataset(120, 3)
    choose = np.random.default_rng(0).choice
    table = pd.DataFrame({"size": x[:, 0], "floor": choose(4, len(x))})
    table["town"], table["kind"] = (choose(["a", "b", "é"], len(x)).astype(object) for _ in "ab")
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer(
        (StandardScaler(), ["size"]),
        (OneHotEncoder(handle_unknown="ignore"), ["town", "floor"]),
        (ordinal, ["kind"]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    model = to_onnx(pipeline.fit(table, np.array(["oak", "ash", "yew"])[y]), table[:1])
    table.loc[:9, ["town", "kind"]] = "unseen"
    feeds, executable = {name: table[[name]].to_numpy() for name in table}, tl.load(model)
    assert_like_peer(model, feeds, executable)
    assert executable(**feeds)[0].tolist() == pipeline.predict(table).tolist()
