"""ONNX's node cases on the engine. As a program, it holds them all to the expected list."""

import argparse
import functools
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from thunkline import onnx_backend
from thunkline.engine.native.cores import available_cores
from thunkline.errors import UnsupportedError
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

TABLE = Path(__file__).parents[2] / "docs" / "operators.md"
EXPECTED = Path(__file__).parents[1] / "node_cases.txt"
PASSED, RANDOM, REFUSED, WRONG = "passed", "random", "refused", "wrong"

_PAGE = """\
# ONNX operators

`make conformance` runs the {total:,} node cases of onnx {version} through `tl.onnx_backend` on the
CPU, and compares the results as ONNX's own runner does. It fails if any case has another outcome
than in `tests/node_cases.txt`. With `UPDATE=1` it writes that list, and this page.

| Outcome | Cases |
|---|---|
| Passed | {passed:,} |
| Refused with an error that names what is missing | {refused:,} |
| Ran, but the case expects NumPy's random numbers | {random:,} |
| A wrong answer or any other error | {wrong:,} |

A case of a function's expanded body counts for that function. An operator with no case is tested
elsewhere in `tests/`. Those in `com.microsoft`, and SimplifiedLayerNormalization, are ONNX
Runtime's own, and are tested beside it.

| Operator | Passed | Of | The rest need |
|---|---|---|---|
{rows}
"""


class Outcome(NamedTuple):
    kind: str
    #: What a refusal names, or what went wrong.
    detail: str = ""


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # Making their data overflows on purpose.
        return {case.name: case for case in load_model_tests(kind="node")}


def operator_of(name):
    """The operator that a case is about."""
    nodes = cases()[name.partition("_expanded")[0]].model.graph.node
    node = next((n for n in nodes if any(a.type == a.GRAPH for a in n.attribute)), nodes[-1])
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def run_case(name, **options):
    case = cases()[name]
    try:
        model = onnx_backend.prepare(case.model, **options)
        for given, expected in case.data_sets:
            actual, expected = model.run(as_value(list(given))), as_value(list(expected))
            if _is_random(case, given):
                assert [(x.dtype, x.shape) for x in actual] == [
                    (x.dtype, x.shape) for x in expected
                ]
                return Outcome(RANDOM, "NumPy's random numbers")
            _assert_similar(case, list(actual), expected)
    except UnsupportedError as error:
        return Outcome(REFUSED, _lacking(str(error)))
    except Exception:
        return Outcome(WRONG, traceback.format_exc(limit=-3))
    return Outcome(PASSED)


def as_value(item):
    """As a call takes it: an array, a list of them, or None."""
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    if isinstance(item, list):
        return list(map(as_value, item))
    return None if item is None else np.asarray(item)


def _assert_similar(case, actual, expected):
    """ONNX's runner compares the tensors. It cannot walk a sequence that holds a scalar."""
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            _assert_similar(case, *pair)
    elif expected is None:
        assert actual is None
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def _is_random(case, given):
    operator = operator_of(case.name)
    is_dropping = operator == "Dropout" and len(given) == 3 and given[1] > 0 and given[2]
    return operator == "Bernoulli" or is_dropping


def _lacking(message):
    if found := re.search(r"of type (\w+)", message):
        return found[1].lower()
    if "these operators" in message:
        return ", ".join(re.findall(r"([\w.:]+) \(\d+x\)", message))
    return message.rpartition('": ')[2].removeprefix("no kernel for ").replace(",", "")


def page(outcomes):
    by_operator = defaultdict(list, {name: [] for name in OPERATORS})
    for name, outcome in outcomes.items():
        by_operator[operator_of(name)].append(outcome)
    rows = []
    for operator, group in sorted(by_operator.items()):
        needs = {WRONG if o.kind == WRONG else o.detail for o in group if o.detail}
        needs = {"a kernel" if n == operator else n for need in needs for n in need.split(", ")}
        passed = sum(outcome.kind == PASSED for outcome in group)
        rows.append(f"| {operator} | {passed} | {len(group)} | {', '.join(sorted(needs))} |")
    counts = Counter(outcome.kind for outcome in outcomes.values())
    totals = {kind: counts[kind] for kind in (PASSED, RANDOM, REFUSED, WRONG)}
    return _PAGE.format(
        total=len(outcomes), version=onnx.__version__, rows="\n".join(rows), **totals
    )


def listed():
    """By operator, the cases that the manual says pass, and all of them."""
    rows = re.findall(r"^\| (\S+) \| (\d+) \| (\d+) \|", TABLE.read_text(), re.MULTILINE)
    return {operator: (int(passed), int(total)) for operator, passed, total in rows}


@functools.cache
def expected():
    """The version of onnx that the list is for, and each case's outcome."""
    version, *lines = EXPECTED.read_text().splitlines()
    rows = (line.split(" ", 2) for line in lines)
    return version.removeprefix("onnx "), {name: Outcome(*outcome) for name, *outcome in rows}


def differences(outcomes):
    """A line for each case that is wrong, or is not as listed.

    Another release of onnx has cases of its own, and gives old ones other types and opsets. So
    under it, only the cases that are listed as passing are held to the list.
    """
    version, listed = expected()
    for name, outcome in outcomes.items():
        wanted = listed.get(name)
        is_held = version == onnx.__version__ or wanted == Outcome(PASSED)
        if outcome.kind == WRONG or (is_held and outcome != wanted):
            yield f"{name}: expected {wanted}, got {outcome}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only these cases")
    parser.add_argument("--update", action="store_true", help="write the list and the manual")
    parser.add_argument("--jobs", type=int, default=available_cores())
    arguments = parser.parse_args()
    if arguments.pattern and arguments.update:
        parser.error("--update takes all cases")
    names = sorted(name for name in cases() if re.search(arguments.pattern, name))
    # The workers inherit the cases. One that crashes breaks the pool, and so fails the run.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(functools.partial(run_case, debug=True), names, chunksize=8)
        outcomes = dict(zip(names, results, strict=True))
    counts = Counter(outcome.kind for outcome in outcomes.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if arguments.update and not counts[WRONG]:
        lines = (" ".join([name, *outcome]).strip() for name, outcome in outcomes.items())
        EXPECTED.write_text("\n".join([f"onnx {onnx.__version__}", *lines, ""]))
        TABLE.write_text(page(outcomes))
    problems = list(differences(outcomes))
    print(*problems, sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
