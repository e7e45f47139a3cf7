"""The `onnx.backend` interface, and a fixed sample of ONNX's node cases through it."""

import zlib

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, conformance, floats
from support.graphs import make_model, node
from thunkline import onnx_backend

X, Y = floats(4, 6), floats(4, 6, seed=1)
ONE_CASE_IN = 32


def test_the_node_cases_do_what_the_list_says():
    """All that should be refused, which is quick, and a sample of the rest.

    It is one test, since every process that has the cases takes seconds to make them.
    """
    version, listed = conformance.expected()
    chosen = [
        name
        for name in conformance.cases()
        if zlib.crc32(name.encode()) % ONE_CASE_IN == 0
        or (name in listed and listed[name].kind == conformance.REFUSED)
    ]
    outcomes = {name: conformance.run_case(name, debug=True) for name in chosen}
    assert list(conformance.differences(outcomes)) == []
    if version == onnx.__version__:
        assert listed.keys() == conformance.cases().keys()
        assert conformance.page(listed) == conformance.TABLE.read_text()


def test_a_case_that_is_refused_for_another_reason_or_no_longer_passes_is_a_difference(monkeypatch):
    refused = conformance.Outcome(conformance.REFUSED, "strings")
    listed = {"a": conformance.Outcome(conformance.PASSED), "b": refused}
    monkeypatch.setattr(conformance, "expected", lambda: (onnx.__version__, listed))
    assert list(conformance.differences(listed)) == []
    assert (
        len(list(conformance.differences(dict.fromkeys("ab", refused._replace(detail="x"))))) == 2
    )


def test_inputs_and_outputs_go_by_position_or_by_name():
    model = make_model([node("Sub", "a b", "d"), node("Neg", "a", "0")], {"a": X, "b": Y}, "d 0")
    prepared = onnx_backend.prepare(model, threads=1, rtol=1e-3)
    for inputs in [X, Y], {"b": Y, "a": X}:
        results = prepared.run(inputs)
        assert_same([results[0], results["d"], results["0"]], [X - Y, X - Y, -X])
    assert_same(onnx_backend.run_model(model, [X, Y]).d, X - Y)


def test_a_node_runs_alone_in_the_opset_asked_for():
    [result] = onnx_backend.run_node(node("Clip", "x _ top", "y"), [X, np.float32(0)])
    assert_same(result, np.minimum(X, 0))
    [result] = onnx_backend.run_node(node("Hardmax", "x", "y", axis=0), [X], opset_version=11)
    assert result.sum() == 1
    with pytest.raises(tl.ThunklineError, match=r"expected inputs \['a', 'b'\], got 1"):
        onnx_backend.run_node(node("Add", "a b", "y"), [X])


def test_only_devices_that_exist_are_supported():
    assert [onnx_backend.supports_device(d) for d in ("CPU", "CUDA:15", "TPU")] == [1, 0, 0]
