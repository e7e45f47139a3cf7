"""A sample of what `make fuzz` runs, and proof that it notices faults."""

import pytest

from support import gradient_fuzzing, loop_fuzzing, source_fuzzing
from support.fuzzing import check_program
from thunkline.engine.lowering import fusions
from thunkline.engine.schedule import streams
from thunkline.graph.autodiff import reverse
from thunkline.graph.passes import simplify
from thunkline.graph.tracing import memory_order


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_agrees_with_numpy(seed):
    check_program(seed)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_source_agrees_with_python(first):
    outcomes = map(source_fuzzing.outcome, range(first, first + 20))
    assert [text for kind, text in outcomes if kind != "agrees"] == []


@pytest.mark.parametrize(
    "seed", [11954, 61071], ids=["a long chain of chosen arrays", "debug, and sizes that fail"]
)
def test_a_program_that_is_hard_on_the_compiler(seed):
    assert source_fuzzing.outcome(seed) == ("agrees", "")


def test_random_idioms_agree_with_numpy():
    outcomes = map(loop_fuzzing.outcome, range(60))
    assert [text for kind, text in outcomes if kind == "wrong"] == []


def test_a_missed_overlap_is_noticed(monkeypatch):
    monkeypatch.setattr(fusions, "_is_read_first", lambda *operands: True)
    assert any(loop_fuzzing.outcome(seed)[0] == "wrong" for seed in range(200))


@pytest.mark.slow
def test_a_fault_in_the_tracer_is_noticed(monkeypatch):
    monkeypatch.setattr(memory_order, "is_view", lambda *reshape: True)
    assert any(source_fuzzing.outcome(seed)[0] == "wrong" for seed in range(120))


def check_until_one_fails():
    with pytest.raises(AssertionError, match=r"Not equal|not equal"):
        for seed in range(500):
            check_program(seed)


def test_a_fault_in_a_pass_is_noticed(monkeypatch):
    monkeypatch.setattr(simplify, "scalar_of", lambda value: 1)
    check_until_one_fails()


def test_a_fault_in_the_planner_is_noticed(monkeypatch):
    honest = streams.Timeline.lifetimes

    def short(timeline):
        return {key: range(life.start, life.start + 1) for key, life in honest(timeline).items()}

    monkeypatch.setattr(streams.Timeline, "lifetimes", short)
    monkeypatch.setattr("thunkline.engine.api.executable.is_verified", lambda options: False)
    check_until_one_fails()


def test_damaged_models_give_a_result_or_an_error():
    from support import mutations  # It needs converters, which the emulators do without.

    assert set(mutations.outcomes(100, 120).values()) == {"result", "refused"}


@pytest.mark.parametrize("first", [0, 15])
def test_derivatives_of_random_programs_agree_with_finite_differences(first):
    outcomes = list(map(gradient_fuzzing.outcome, range(first, first + 15)))
    assert [text for kind, text in outcomes if kind == "wrong"] == []
    assert sum(kind == "agrees" for kind, _ in outcomes) >= 10


def test_a_backward_loop_that_runs_forwards_is_noticed(monkeypatch):
    monkeypatch.setattr(reverse, "index_as", lambda index, last, back: {index: -back})
    assert any(gradient_fuzzing.outcome(seed)[0] == "wrong" for seed in range(60))
