"""Models of ai.onnx.ml: single nodes, and what the converters make of fitted estimators."""

import numpy as np
import onnxmltools
import skl2onnx
from onnx import helper
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import ensemble, linear_model, svm
from sklearn.datasets import make_classification
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import thunkline as tl
from support.graphs import assert_like_peer, one_node

DOMAIN = "ai.onnx.ml"


def ml_node(operator, *operands, **attributes):
    """A model that imports no other domain, and its feeds."""
    model, feeds = one_node(operator, *operands, domain=DOMAIN, **attributes)
    model.opset_import[0].CopyFrom(
        helper.make_opsetid(DOMAIN, 5 if operator == "TreeEnsemble" else 3)
    )
    return model, feeds


def run_ml(operator, *operands, **attributes):
    model, feeds = ml_node(operator, *operands, **attributes)
    return tl.load(model, debug=True)(**feeds)


def check_ml(operator, *operands, tolerance=1e-5, **attributes):
    assert_like_peer(*ml_node(operator, *operands, **attributes), tolerance=tolerance)


def dataset(rows, classes=2, features=8):
    """With 0 classes, the target is a number."""
    x, y = make_classification(
        rows, features, n_informative=features * 2 // 3, n_classes=classes or 2, random_state=0
    )
    return x.astype(np.float32), y if classes else y + np.sin(x[:, 0]) + x[:, 1] * x[:, 2]


def converted(estimator, x, zipmap=False, **options):
    """A fitted estimator as ONNX, with the one input X. XGBoost's converter writes no ZipMap."""
    types = [("X", FloatTensorType([None, x.shape[1]]))]
    if (library := type(estimator).__module__.partition(".")[0]) == "xgboost":
        return onnxmltools.convert_xgboost(estimator, initial_types=types)
    if library == "lightgbm":
        return onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=zipmap)
    options |= {"zipmap": zipmap} if hasattr(estimator, "predict_proba") else {}
    return skl2onnx.to_onnx(estimator, x[:1], options=options, target_opset={"": 21, DOMAIN: 3})


def at_thresholds(model, x):
    """Rows of `x` with each feature at, just below or just above a threshold, or missing."""
    random, x = np.random.default_rng(0), x.copy()
    for node in model.graph.node:
        given = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        features = np.array(given.get("nodes_featureids", []))
        for feature in set(features):
            values = np.array(given["nodes_values"], x.dtype)[features == feature]
            near = [values, values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
            x[:, feature] = random.choice(np.concatenate(near), len(x))
    return np.where(random.random(x.shape) < 0.05, np.nan, x)


def seeds():
    """Small models and their feeds, for `mutations.py`."""
    x, y = dataset(24, 3, features=5)
    few = {"n_estimators": 2, "max_depth": 2, "random_state": 0}
    words = np.array(["oak", "ash", "yew"])[y]
    for estimator, target in [
        (ensemble.RandomForestClassifier(**few), words),
        (ensemble.GradientBoostingClassifier(**few), y % 2),
        (ensemble.RandomForestRegressor(**few), y),
        (make_pipeline(SimpleImputer(), StandardScaler(), linear_model.LogisticRegression()), y),
        (linear_model.Ridge(), y),
        (svm.SVC(probability=True, random_state=0), words),
        (svm.SVR(), y),
    ]:
        yield converted(estimator.fit(x, target), x, zipmap=True), {"X": x[:3]}
