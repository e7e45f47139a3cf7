"""A model's own functions, and the bodies that ONNX defines."""

import numpy as np
import onnx.parser
import pytest

import thunkline as tl
from support import assert_same, floats, run_python
from support.graphs import one_node

X = floats(4, 6)
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def model_of(graph, *functions):
    header = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
    parts = [f"{header} main (float[n, m] x) => (y) {{ {graph} }}"]
    return onnx.parser.parse_model("\n".join(parts + [f"{HEADER} {body}" for body in functions]))


def test_attributes_and_their_defaults_reach_nested_functions(options):
    model = model_of(
        "a = local.Outer <slope = 0.5> (x)  b = local.Outer (x)  y = Add (a, b)",
        "Outer <slope> (a) => (b) { x = Neg (a)  b = local.Inner <alpha: float = @slope> (x) }",
        "Inner <alpha: float = 3.0> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }",
    )
    assert_same(tl.load(model, **options)(X), np.where(X > 0, -3.5 * X, -2 * X))


def test_inputs_and_outputs_may_be_left_out():
    model = model_of(
        'top = Constant <value_float = 0.5> ()  "", y = local.Bound (x, "", top)',
        "Bound (x, low, high) => (other, y) { other = Neg (x)  y = Clip (x, low, high) }",
    )
    assert_same(tl.load(model)(X), np.minimum(X, 0.5))


def test_a_standard_body_takes_the_attributes_of_the_function_around_it():
    model = model_of(
        "y = local.Cut <at = 0.25> (x)",
        "Cut <at> (x) => (y) { y = ThresholdedRelu <alpha: float = @at> (x) }",
    )
    assert_same(tl.load(model)(X), X * (X > 0.25))


def test_a_custom_kernel_goes_before_a_function():
    model = model_of("y = local.F (x)", "F (x) => (y) { y = ImageDecoder (x) }")
    assert_same(tl.load(model, ops={"local::F": lambda x: -x})(X), -X)


def test_a_custom_kernel_has_operators_in_a_process_that_traces_nothing_else(tmp_path):
    onnx.save(model_of("y = local.F (x)"), tmp_path / "model.onnx")
    script = """
        import thunkline as tl
        print(tl.load("model.onnx", ops={"local::F": lambda x: -x})([[1, 2]]))
    """
    assert run_python(script, cwd=tmp_path) == "[[-1. -2.]]"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            "F (x) => (y) { y = local.F (x) }",
            'local::F "y", local::F "y": the function calls itself',
        ),
        (
            "F (x) => (y) { y = ImageDecoder (x) }",
            r"no kernel for these operators: ImageDecoder \(1x\)",
        ),
        ("F (x) => (y) { y = MatMul (x, x) }", 'local::F "y", MatMul "y": inner sizes differ'),
        ("F () => (y) { y = Constant <value_int = 1> () }", "expected at most 0 inputs"),
    ],
)
def test_an_error_says_in_which_function_it_is(function, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(model_of("y = local.F (x)", function))(X)


def test_only_a_standard_body_imports_the_onnx_package(tmp_path):
    onnx.save(model_of("y = local.F (x)", "F (x) => (y) { y = Neg (x) }"), tmp_path / "own.onnx")
    onnx.save(one_node("Celu", X)[0], tmp_path / "standard.onnx")
    script = """
        import sys, thunkline as tl
        for name in "own", "standard":
            tl.load(f"{name}.onnx")
            print("onnx.defs" in sys.modules)
    """
    assert run_python(script, cwd=tmp_path).split() == ["False", "True"]
