"""Strings, sequences, optionals and maps, as inputs, outputs and the state of loops."""

import pickle

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64, run_python, values
from support.graphs import assert_like_peer, peer_session
from support.values import EXAMPLES, parsed, texts


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_variant_agrees_with_onnx_runtime(name, forbid_compiling):
    model, calls = EXAMPLES[name]
    executable = tl.load(model, debug=True)
    for feeds in calls:
        assert_like_peer(model, feeds, executable)
        forbid_compiling()


@pytest.mark.parametrize("name", EXAMPLES)
def test_types_are_spelled_as_in_onnx_runtime(name):
    ours, theirs = tl.load(EXAMPLES[name][0]), peer_session(EXAMPLES[name][0])
    pairs = zip(ours.inputs + ours.outputs, theirs.get_inputs() + theirs.get_outputs(), strict=True)
    for port, expected in pairs:
        assert port.type == (None if port.name == "undeclared" else expected.type)


@pytest.mark.parametrize("name", ["strings", "maps", "editing", "optionals"])
def test_a_pickle_keeps_types_and_strings(name):
    model, [feeds, *_] = EXAMPLES[name]
    copy = pickle.loads(pickle.dumps(original := tl.load(model, debug=True)))
    assert (copy.inputs, copy.outputs) == (original.inputs, original.outputs)
    assert_like_peer(model, feeds, copy)


def test_a_warm_start_parses_and_compiles_nothing(tmp_path):
    onnx.save(values.CLASSIFIER, tmp_path / "m.onnx")
    script = """
        import sys, thunkline as tl
        labels, chances = tl.load("m.onnx")([["blue"], ["red"]])
        print(*labels, *chances[0], "thunkline.graph.onnx_import" in sys.modules)
    """
    run_python(script, cwd=tmp_path, THUNKLINE_VERIFY="")
    assert run_python(script, cwd=tmp_path, THUNKLINE_VERIFY="") == "cold warm cold warm False"


@pytest.mark.parametrize("name", ["classifier", "appending"])
def test_on_a_gpu(name):
    model, [feeds, *_] = EXAMPLES[name]
    assert_like_peer(model, feeds, tl.load(model, device="cuda"))


def test_strings_come_in_any_of_numpys_forms():
    model, words = tl.load(values.STRINGS, debug=True), [["oak", "né"]]
    expected = model(texts(words))
    for given in words, np.array(words), np.char.encode(words), texts(words).T.copy().T:
        assert_same(model(given), expected)
    assert_same(model(texts([[None, np.nan]])), model([["None", "nan"]]))


def test_empty_batches_and_sequences():
    assert_same(tl.load(values.CLASSIFIER, debug=True)(np.empty((0, 1), object)), (texts([]), []))
    x = f32([1, 2])
    assert_same(tl.load(values.EDITING, debug=True)([], x, [2], 0), ([], x, [-x], [x]))


def test_a_sequence_may_mix_ranks_unless_the_run_picks_from_it():
    mixed = [f32(1), floats(2, 3), f32([])]
    passing = parsed("(seq(float) s) => (seq(float) t) { t = Identity(s) }")
    assert_same(tl.load(passing)(mixed), mixed)
    with pytest.raises(tl.errors.UnsupportedError, match=r"tensors of ranks \[0, 1, 2\]"):
        tl.load(values.EDITING)(mixed, f32([1]), [1], 0)


def test_reports_take_what_a_call_takes():
    model, [feeds] = EXAMPLES["classifier"]
    executable = tl.load(model, debug=True)
    executable.compile()
    assert executable.explain(**feeds).tasks
    assert_same(executable.profile(**feeds).result, executable(**feeds))


def test_a_default_of_strings_can_be_overridden():
    model = parsed("""(string[n] s, string[1] word) => (bool[n] y) <string[1] word = {"a"}> {
        y = Equal(s, word) }""")
    executable = tl.load(model)
    assert executable(["a", "b"]).tolist() == [True, False]
    assert executable(["a", "b"], word=["b"]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("strings", {"s": floats(1, 2)}, r"expected string\[n,2\], got float32\[1,2\]"),
        ("strings", {"s": ["a", "b"]}, r"expected string\[n,2\], got string\[2\]"),
        ("strings", {"s": [["a", b"\xff"]]}, "expected strings, got b'"),
        ("maps", {"words": [1.0]}, r"expected map\(string,tensor\(float\)\), got list"),
        ("maps", {"slots": {"a": 1.0}}, 'input "slots": expected int64'),
        ("maps", {"slots": {-1: 1.0}}, "expected keys of at least 0"),
        ("editing", {"s": floats(2)}, r"expected seq\(tensor\(float\)\), got ndarray"),
        ("editing", {"s": [i64([1])]}, r"expected float32, got int64\[1\]"),
        ("editing", {"at": 4}, "position 4 is out of range for a sequence of 3"),
        ("editing", {"sizes": [5, -1]}, "the parts do not add up"),
        ("appending", {"x": floats(0, 3)}, "the sequence is empty"),
    ],
)
def test_a_bad_input_is_named(name, changes, message):
    model, [feeds, *_] = EXAMPLES[name]
    with pytest.raises(tl.errors.InputError, match=message):
        tl.load(model, debug=True).run(feeds | changes)


@pytest.mark.parametrize(
    ("graph", "given", "message"),
    [
        ("(optional(float) x) => (y) { y = OptionalGetElement(x) }", None, "it is empty"),
        ("(string x) => (y) { y = Add(x, x) }", "a", "no kernel for strings as input 0"),
        (
            "(int64[1] x) => (y) { y = ai.onnx.ml.OneHotEncoder <cats_int64s=[1], zeros=0> (x) }",
            [2],
            "expected one of its categories",
        ),
        (
            "(seq(float[?]) x) => (y) { y = ConcatFromSequence <axis = 0, new_axis = 1> (x) }",
            [[1], [2, 3]],
            "the sizes of tensor 1 differ",
        ),
    ],
)
def test_what_has_no_answer_is_an_error(graph, given, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(parsed(graph))(given)


def test_what_needs_tensors_of_numbers_says_so():
    model, colours = tl.load(values.CLASSIFIER), [["red"]]
    attempts = {
        "take out=": lambda: model(colours, out=(texts([""]), [])),
        "be stateful": model.stateful,
        "be called from compiled code": lambda: tl.jit(lambda x: model(colours), strict=True)(
            f32(1)
        ),
    }
    for what, attempt in attempts.items():
        with pytest.raises(tl.errors.UnsupportedError, match=f'cannot {what}.*"colour" is tensor'):
            attempt()


def test_one_refusal_lists_operators_and_types_and_says_what_to_do():
    model = parsed("""(seq(seq(float)) x, string s) => (y, z) {
        y = Unheard(s, s)
        z = ImageDecoder(s) }""")
    with pytest.raises(tl.errors.UnsupportedError) as caught:
        tl.load(model)
    operators, advice, types = str(caught.value).splitlines()
    assert operators.endswith("ImageDecoder (1x), Unheard (1x)")
    assert 'ops={"ImageDecoder": kernel}' in advice
    assert types.startswith('input "x": values of type seq(seq(tensor(float))) are not')
