"""The loop IR's printer and verifier, and how `explain` shows it."""

import numpy as np
import pytest

import thunkline as tl
from support import floats
from thunkline.engine.loop_ir import expressions as ir
from thunkline.engine.loop_ir.printer import Printer
from thunkline.engine.loop_ir.statements import Builder, Let, LoopJump, Set, StoreLanes, UpdateTotal
from thunkline.errors import InternalError

X, N, FLOAT = ir.Variable("x", ir.ADDRESS), ir.Variable("n"), ir.Type("float32")


def printed(body):
    return Printer([X, N]).function("kernel", body)


def summing():
    builder = Builder()
    total = builder.let(ir.neutral("add", ir.Type("float64")), "total", is_mutable=True)
    with builder.loop(0, N) as i:
        term = builder.let(ir.LoadLanes(ir.Linear(X, ((i, 4),), ir.ADDRESS), FLOAT))
        builder.emit(UpdateTotal(total, "add", term))
    builder.emit(StoreLanes(X + (N - 1) * 8, total))
    return builder.body


@pytest.mark.parametrize(("stride", "value"), [(ir.select(N < 0, 8, 16), 116), (N & 12, 104)])
def test_a_stride_that_is_taken_once_keeps_its_parentheses(stride, value):
    address = ir.Linear(X, ((1, stride),), ir.ADDRESS)
    assert eval(Printer([X, N]).text(address), {"x": 100, "n": 5}) == value


def test_equal_kernels_have_one_text_that_shows_their_types():
    assert printed(summing()) == printed(summing())
    assert printed(summing()).splitlines()[1:] == [
        '    total2: float64 = simd.start("float64", "add", 1)',
        "    for i3 in range(0, n):",
        '        v4: float32 = simd.read("float32", 1, x + i3 * 4)',
        '        total2 = simd.add(total2, simd.cast("float64", v4))',
        "    simd.write(total2, x + ((n - 1) * 8))",
    ]


ONE, WIDE = ir.number(1, FLOAT), ir.widened(ir.number(1, FLOAT), 4)
FAULTS = {
    "not in scope": [*(body := summing()), StoreLanes(X, body[1].body[0].variable)],
    "defined twice": [body[0], body[0]],
    "changes its type": [body[0], Set(body[0].variable, ONE)],
    "a constant is changed": [Set(N, 1)],
    "dtypes of add differ": [StoreLanes(X, ir.apply("add", ONE, ir.number(1)))],
    "lanes differ": [StoreLanes(X, ir.apply("add", WIDE, ir.widened(ONE, 8)))],
    "too few lanes": [body[0], UpdateTotal(body[0].variable, "add", WIDE)],
    "used as a word": [Let(ir.Variable("v"), N * ONE)],
    "outside any loop": [LoopJump("break")],
}


@pytest.mark.parametrize("problem", FAULTS)
def test_the_verifier_refuses(problem):
    with pytest.raises(InternalError, match=problem):
        printed(FAULTS[problem])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_explain_prints_the_ir_of_a_fusion_and_of_an_epilogue(device):
    executable = tl.jit(lambda x: np.tanh(np.exp(x) @ x), device=device)
    report = executable.explain(floats(8, 8))
    texts = {task.name: report.kernel(task.number) for task in report.tasks}
    assert "simd.exp(" in texts["exp"] and "float32" in texts["exp"]
    assert any("simd.tanh(" in text for text in texts.values())
    with pytest.raises(tl.ThunklineError, match="number of one of"):
        report.kernel(999)
