"""Regions that may not pay are timed beside Python. Here the clock is made up."""

import importlib
import itertools

import numpy as np
import pytest

import thunkline as tl
from support.programs import assert_same_types
from thunkline.engine.jit import functions, regions
from thunkline.engine.jit.races import Race
from thunkline.errors import PythonTaskWarning

MILLISECOND = 1_000_000


def verdict(region, inside, python, estimate=0):
    """Who wins a race with these times, and how many turns Python gets."""
    race, turns = Race(estimate, handicap=0), 0
    while True:
        race.inside, turns = inside, turns + bool(race.to_beat)
        won = race.after_python(python) if race.to_beat else race.after_region(region)
        if won is not None:
            return "region" if won else "Python", turns


def test_a_wide_gap_ends_a_race_early():
    assert verdict(10_000, 1_000, python=100_000) == ("region", 2)
    assert verdict(10_000, 1_000, python=2 * MILLISECOND) == ("region", 1)
    assert verdict(10_000, 1_000, python=2_000) == ("Python", 3)
    assert verdict(10_000, 1_000, python=10_500) == ("region", 15)
    assert verdict(10_000, 1_000, python=9_500) == ("Python", 15)


def test_python_gets_no_turn_at_work_that_is_mostly_native_or_clearly_long():
    assert verdict(100_000, 90_000, python=1) == ("region", 0)
    assert verdict(10_000, 1_000, python=1, estimate=50_000) == ("region", 0)


@pytest.fixture
def runs(monkeypatch):
    """Lists the native runs. Each seems to take 1 ms outside native code, and Python 1 ns."""
    now, names, run = [0], [], regions.Region._run

    def slowly(self, *arguments):
        names.append(self._frontend.name)
        result = run(self, *arguments)
        now[0] += MILLISECOND
        return result

    monkeypatch.setattr(regions, "clock", lambda: now[0])
    monkeypatch.setattr(regions.Region, "_run", slowly)
    return names


def doubled(values):
    return [2 * v for v in values]


TOTAL = 0.0


def search(rows, limit):
    """Its regions end in each kind of jump."""
    global TOTAL
    for number, row in enumerate(rows):
        repr(row)
        found: list = [v for v in row if v > limit]
        TOTAL += len(found)
        if len(found) == 1:
            continue
        if len(found) == 2:
            break
        if len(found) == 3:
            return found
        limit = str(sum(v * v for v in row) + 1).count("1") / number if number else limit
    return limit, number


def test_a_function_that_loses_is_left_to_python_and_says_so(runs):
    executable, values = tl.jit(doubled), [0.5] * 20
    for _ in range(20):
        assert executable(values) == doubled(values)
    assert len(runs) < 10
    assert "it was timed" in str(executable.explain(values))


def test_strict_is_never_timed(runs):
    executable = tl.jit(doubled, strict=True)
    assert [executable([0.5] * 20) for _ in range(20)] == [[1.0] * 20] * len(runs)


def test_a_loser_gets_another_chance_once_a_call_is_much_longer(runs, monkeypatch):
    executable, values = tl.jit(doubled), [0.5] * 20
    monkeypatch.setattr(functions, "clock", itertools.count().__next__)
    for _ in range(20):
        executable(values)
    runs.clear()
    monkeypatch.setattr(functions, "clock", itertools.count(0, 100 * MILLISECOND).__next__)
    assert (executable(values), runs) == (doubled(values), [])
    assert (executable(values), runs) == (doubled(values), ["doubled"])


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_statements_do_the_same_in_pythons_turns(runs):
    global TOTAL
    executable, generator = tl.jit(search), np.random.default_rng(0)
    for _ in range(40):
        rows, outcomes = generator.normal(size=(5, 12)).tolist(), []
        for function in executable, search:
            TOTAL = 0.0
            outcomes.append((function(rows, 1.0), TOTAL))
        assert_same_types(*outcomes, 1e-12)
    assert 4 < len(runs) < 40


def test_a_region_whose_values_keep_needing_python_is_given_up(runs):
    def power(base, count):
        for _ in range(count):
            base *= 3
        return base, [count]

    executable = tl.jit(power)
    with pytest.warns(PythonTaskWarning):
        assert [executable(2, 100) for _ in range(10)] == [power(2, 100)] * 10
    assert len(runs) == 3


PACKAGE = """
import numpy as np

def relax(u, steps):
    print("relaxing")
    for _ in range(steps):
        u[1:-1] = np.tanh(u[2:] + u[:-2])
"""


def test_an_installed_package_of_pure_python_has_regions(runs, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "relaxation.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    relax, (ours, theirs) = importlib.import_module("relaxation").relax, np.ones((2, 9))
    tl.jit(lambda u: relax(u, 50))(ours), relax(theirs, 50)
    assert_same_types(ours, theirs)
    assert runs == ["relax, line 6"]
