"""The random operators, by their distributions."""

import math

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, f32
from support.graphs import make_graph, make_model, node, one_node, run_node

COUNT = 100_000


def assert_follows(samples, distribution):
    """Kolmogorov and Smirnov's test, which a right generator fails once in a million seeds."""
    ordered = np.sort(samples.ravel().astype(np.float64))
    distance = abs(distribution(ordered) - np.arange(len(ordered)) / len(ordered)).max()
    assert distance < 2.7 / math.sqrt(len(ordered))
    assert abs(np.corrcoef(samples.ravel()[1:], samples.ravel()[:-1])[0, 1]) < 5 / math.sqrt(COUNT)


def assert_frequent(hits, chance):
    assert abs(hits.mean() - chance) <= 5 * math.sqrt(chance * (1 - chance) / hits.size)


def test_uniform_numbers_fill_their_range():
    samples = run_node("RandomUniform", shape=[4, COUNT // 4], low=-2.0, high=6.0, seed=1.0)
    assert (samples.dtype, samples.shape) == (np.float32, (4, COUNT // 4))
    assert_follows(samples, lambda x: (x + 2) / 8)


def test_narrow_uniform_numbers_stay_below_one():
    samples = run_node("RandomUniformLike", np.empty(COUNT, np.float16), seed=1.0)
    assert (samples.dtype, samples.min(), samples.max()) == (np.float16, 0, 1 - 2**-11)


@pytest.mark.parametrize("operator", ["RandomNormal", "RandomNormalLike"])
def test_normal_numbers_have_their_mean_and_scale(operator):
    given, shape = (
        ([np.empty(COUNT, np.int8)], {}) if "Like" in operator else ([], {"shape": [COUNT]})
    )
    samples = run_node(operator, *given, **shape, mean=3.0, scale=2.0, dtype=1, seed=2.0)
    assert_follows(samples, np.vectorize(lambda x: math.erfc((3 - x) / math.sqrt(8)) / 2))


def test_bernoulli_gives_one_with_each_elements_chance():
    chances = f32([0, 0.1, 0.75, 1])
    samples = run_node(
        "Bernoulli", np.tile(chances, (COUNT, 1)), dtype=onnx.TensorProto.BOOL, seed=3.0
    )
    for column, chance in zip(samples.T, chances, strict=True):
        assert_frequent(column, chance)


def test_multinomial_draws_classes_by_their_weights():
    chances = f32([[0.5, 0, 0.2, 0.3], [0, 0.9, 0.1, 0]])
    with np.errstate(divide="ignore"):
        samples = run_node("Multinomial", np.log(chances) + 500, sample_size=COUNT, seed=4.0)
    assert samples.dtype == np.int32
    for (row, label), chance in np.ndenumerate(chances):
        assert_frequent(samples[row] == label, chance)


def test_dropout_in_training_drops_its_ratio_and_keeps_the_mean():
    x = np.linspace(1, 2, COUNT, dtype=np.float32)
    result, kept = run_node("Dropout", x, f32(0.2), np.array(True), outputs=2, seed=5)
    assert_frequent(kept, 0.8)
    assert_same(result, x * kept / np.float32(0.8))


def test_a_seed_fixes_a_stream_that_goes_on_from_call_to_call(options):
    seeded, _ = one_node("RandomUniformLike", f32([]), seed=6.0)
    whole, parts = tl.load(seeded, **options), tl.load(seeded, **options)
    pieces = [parts(np.empty(size, np.float32)) for size in (3, 0, 40, 7)]
    assert_same(np.concatenate(pieces), whole(np.empty(50, np.float32)))


def test_each_trip_of_a_loop_draws_anew():
    nodes = [node("Identity", "on", "next"), node("RandomUniform", "", "row", shape=[4])]
    body = make_graph(nodes, {"trip": np.int64(0), "on": np.bool_(True)}, "next row")
    model = make_model([node("Loop", "count _", "rows", body=body)], {}, "rows", {"count": 5})
    assert len({row.tobytes() for row in tl.load(model)()}) == 5


def test_without_a_seed_no_two_nodes_or_loads_agree():
    model = make_model([node("RandomUniform", "", name, shape=[8]) for name in "ab"], {}, "a b")
    assert len({x.tobytes() for _ in range(2) for x in tl.load(model)()}) == 4


@pytest.mark.parametrize("seed", [{}, {"seed": 7.0}], ids=["unseeded", "seeded"])
def test_a_stored_plan_draws_from_the_stream_of_its_own_load(monkeypatch, seed):
    monkeypatch.delenv("THUNKLINE_VERIFY")
    model, _ = one_node("RandomUniformLike", f32([]), **seed)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    first = tl.load(model)(np.empty(16, np.float32))
    with monkeypatch.context() as patch:
        patch.delattr("thunkline.engine.compiler.Compiler.compile")
        head = (second := tl.load(model))(np.empty(8, np.float32))
    tail = second(np.empty((2, 4), np.float32))  # Another rank, so it is compiled.
    assert np.array_equal(np.concatenate([head, tail.ravel()]), first) == bool(seed)
