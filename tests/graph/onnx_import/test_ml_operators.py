"""Linear models, support vector machines and preprocessing, node by node beside ONNX Runtime."""

import numpy as np
import pytest

from support import assert_same, f32, floats, i64
from support.classical import check_ml, run_ml
from support.contrib import check_contrib
from thunkline.errors import InputError, ModelError

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
X = floats(40, 3)
ODD = f32([[-1, -2, -4], [0, 0, 0], [1, np.nan, -3], [1, 2, -4]])


def numbers(count, seed=1):
    return floats(count, seed=seed).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 3])
def test_linear_models(transform, scores):
    options = {"coefficients": numbers(3 * scores), "intercepts": numbers(scores)}
    options["post_transform"] = transform
    labels = [9, 4, 6][: max(scores, 2)]
    check_ml("LinearClassifier", X, outputs=2, classlabels_ints=labels, **options)
    check_ml("LinearRegressor", X, targets=scores, **options)


@pytest.mark.parametrize("x", [X.astype(np.float64), i64(X * 3), X[0], X[:0]], ids=np.shape)
def test_a_classifier_takes_other_dtypes_one_sample_and_none(x):
    options = {"coefficients": numbers(6), "intercepts": numbers(2), "classlabels_ints": [1, 0]}
    check_ml("LinearClassifier", x, outputs=2, **options)


def machine(counts, **changes):
    rivals, total = len(counts) - 1, sum(counts)
    return {
        "outputs": 2,
        "classlabels_ints": [9, 4, 6, 1][: len(counts)],
        "vectors_per_class": counts,
        "support_vectors": numbers(3 * total),
        "coefficients": numbers(rivals * total, 2),
        "rho": numbers(len(counts) * rivals // 2),
        "kernel_params": [0.3, 0.5, 3.0],
    } | changes


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_the_kernels_of_support_vector_machines(kernel):
    check_ml("SVMClassifier", X, **machine([2, 1, 0, 3], kernel_type=kernel))
    options = {"support_vectors": numbers(12), "coefficients": numbers(4), "n_supports": 4}
    options |= {"rho": [0.1], "kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    check_ml("SVMRegressor", X, **options)
    check_ml("SVMRegressor", X, one_class=1, **options)


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
def test_one_decision_for_two_classes(transform):
    check_ml("SVMClassifier", X, **machine([2, 3], post_transform=transform))


@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 2, 3]], ids=len)
def test_probabilities_are_coupled_until_each_sample_has_converged(counts):
    pairs = len(counts) * (len(counts) - 1) // 2
    options = machine(counts, prob_a=numbers(pairs, 3), prob_b=numbers(pairs, 4))
    check_ml("SVMClassifier", np.concatenate([X, X * 30, ODD]), **options)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sign", [np.abs, np.positive])
def test_machines_without_support_vectors(classes, sign):
    options = {"rho": [0.1], "kernel_params": [0.0, 0.0, 0.0]}
    weights, labels = sign(numbers(3 * classes)).tolist(), [9, 4, 6][:classes]
    check_ml(
        "SVMClassifier", X, outputs=2, classlabels_ints=labels, coefficients=weights, **options
    )
    check_ml("SVMRegressor", X, coefficients=weights[:3], **options)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pairwise_distances(metric, dtype):
    check_contrib("CDist", X.astype(dtype), floats(7, 3, dtype=dtype), metric=metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scaling_and_normalising(dtype):
    x = (np.concatenate([X, np.nan_to_num(ODD)]) * 5).astype(dtype)
    check_ml("Scaler", x, offset=numbers(3), scale=numbers(3, 2))
    check_ml("Scaler", x[0], offset=[1.0], scale=[3.0])
    for norm in "MAX", "L1", "L2":
        check_ml("Normalizer", x, norm=norm)


def test_the_maximum_that_normalises_is_no_nan():
    check_ml("Normalizer", ODD, norm="MAX")


def test_imputing_and_binarising():
    check_ml("Imputer", ODD, imputed_value_floats=[3.0, 4.0, 5.0], replaced_value_float=np.nan)
    check_ml("Imputer", ODD, imputed_value_floats=[3.0], replaced_value_float=1.0)
    check_ml("Imputer", i64(X * 2), imputed_value_int64s=[7, 8, 2**60 + 1], replaced_value_int64=-1)
    check_ml("Binarizer", np.nan_to_num(ODD), threshold=1.0)
    assert_same(run_ml("Binarizer", i64([-1, 0, 1]), threshold=-0.5), i64([0, 1, 1]))


@pytest.mark.parametrize("x", [X[0], X, i64(X * 9).reshape(2, 20, 3)], ids=np.ndim)
def test_picking_features(x):
    check_ml("ArrayFeatureExtractor", x, i64([[2, 0], [0, 1]]))
    for index in -1, 3:
        with pytest.raises(InputError, match="out of range"):
            run_ml("ArrayFeatureExtractor", x, i64([index]))


def test_joined_features_are_cut_or_filled():
    check_ml("FeatureVectorizer", X, X, floats(40, 2, 2), inputdimensions=[2, 5, 4])
    check_ml("FeatureVectorizer", i64([1, 2]), i64([[3]]), inputdimensions=[2, 1])


@pytest.mark.parametrize(
    ("operator", "attributes", "error", "message"),
    [
        ("LinearRegressor", {"coefficients": numbers(4)}, InputError, "4 features, got 3"),
        ("LinearRegressor", {"coefficients": numbers(3), "targets": 2}, ModelError, "2 rows"),
        ("LinearClassifier", {"coefficients": numbers(3)}, ModelError, "classlabels_ints"),
        ("SVMClassifier", machine([2, 3], rho=[1.0, 2.0]), ModelError, "1 rho, got 2"),
        ("SVMClassifier", machine([-1, 3]), ModelError, "support vectors of two classes"),
        ("Scaler", {"offset": numbers(2), "scale": numbers(2)}, InputError, "2 features, got 3"),
        ("Imputer", {"imputed_value_int64s": [1]}, ModelError, "imputed_value_floats"),
        ("FeatureVectorizer", {"inputdimensions": [-1]}, ModelError, "inputdimensions"),
    ],
)
def test_parameters_that_do_not_fit_are_an_error(operator, attributes, error, message):
    with pytest.raises(error, match=message):
        run_ml(operator, X, **attributes)
