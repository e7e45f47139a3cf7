"""ONNX's node cases on the engine. As a program, it runs them all and writes docs/operators.md."""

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
PASSED, RANDOM, REFUSED, WRONG = "passed", "random", "refused", "wrong"
LEAST_PASSED = 1700

_PAGE = """\
# ONNX operators

`make conformance` writes this page. It runs the {total:,} node cases of onnx {version} through
`tl.onnx_backend` on the CPU, and compares the results as ONNX's own runner does.

| Outcome | Cases |
|---|---|
| Passed | {passed:,} |
| Refused with an error that names what is missing | {refused:,} |
| Ran, but the case expects NumPy's random numbers | {random:,} |
| A wrong answer or any other error | {wrong:,} |

A case of a function's expanded body counts for that function. An operator with no case is tested
elsewhere in `tests/`.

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
            actual, expected = model.run(list(map(_array, given))), list(map(_array, expected))
            if _is_random(case, given):
                assert [(x.dtype, x.shape) for x in actual] == [
                    (x.dtype, x.shape) for x in expected
                ]
                return Outcome(RANDOM, "NumPy's random numbers")
            Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    except UnsupportedError as error:
        return Outcome(REFUSED, _lacking(str(error)))
    except Exception:
        return Outcome(WRONG, traceback.format_exc(limit=-3))
    return Outcome(PASSED)


def _array(item):
    return (
        onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)
    )


def _is_random(case, given):
    operator = operator_of(case.name)
    is_dropping = operator == "Dropout" and len(given) == 3 and given[1] > 0 and given[2]
    return operator == "Bernoulli" or is_dropping


def _lacking(message):
    if found := re.search(r"of type (\w+)|got a (sequence|optional|map)", message):
        return (found[1] or f"{found[2]}s").lower()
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only these cases, and write nothing")
    parser.add_argument("--jobs", type=int, default=available_cores())
    arguments = parser.parse_args()
    names = [name for name in cases() if re.search(arguments.pattern or "", name)]
    outcomes = {}
    # The workers inherit the cases. One that crashes breaks the pool, and so fails the run.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(functools.partial(run_case, debug=True), names, chunksize=8)
        for name, outcome in zip(names, results, strict=True):
            outcomes[name] = outcome
            if outcome.kind == WRONG or (arguments.pattern and outcome.kind == REFUSED):
                print(f"{name}: {outcome.kind}: {outcome.detail}", flush=True)
    counts = Counter(outcome.kind for outcome in outcomes.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if arguments.pattern is None:
        TABLE.write_text(page(outcomes))
    return bool(counts[WRONG] or (arguments.pattern is None and counts[PASSED] < LEAST_PASSED))


if __name__ == "__main__":
    sys.exit(main())
