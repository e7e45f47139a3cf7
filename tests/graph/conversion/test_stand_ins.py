"""The rarer operations of stand-ins for containers, objects and matrices, against plain Python."""

import cmath
import copy
import math
import types

import numpy as np
import pytest
import scipy.sparse

import thunkline as tl
from support import defined
from thunkline.errors import TraceError


class Point:
    def __init__(self):
        self.weight = 2.0


def program(body):
    source = "def f(x, n, short, long, table, point, matrix, sparse):\n    " + body
    names = {"cmath": cmath, "copy": copy, "math": math, "types": types}
    return defined(source.replace("; ", "\n    "), **names)["f"]


def arguments():
    x, square = np.array([0.5, 1.5, 2.0, 3.0]), np.arange(16.0).reshape(4, 4)
    containers = [1.0, 2.0], [0.5 * i for i in range(12)], {"a": 1.0, "b": 2.0}
    return x, 4, *containers, Point(), square.view(np.matrix), scipy.sparse.csr_array(square)


GRID = "grid = [[x[i] * k for k in range(10)] for i in range(n)]; "
NATIVE = [
    "import math as m; from math import sqrt; return x * m.pi * sqrt(x[0])",
    "del point.weight; return x * hasattr(point, 'weight')",
    "return x * (point == point), x * (point != None)",
    "return np.array(short.copy() + short * 2), np.array(long.copy()), np.array(long + [1.0])",
    "return np.sqrt(long), x[:2] * short, x * (short == [1.0, 2.0]), x * (short != [1.0])",
    "return x * sum(table.values()) * len(table) * bool(table), [x * table[k] for k in table]",
    "table = table.copy(); del table['a']; return x * len(table)",
    "del table['a']; return x * len(table.values())",
    "return x * bool(range(n)) * (range(n) == range(4)) * list(reversed(range(n)))[0]",
    "return math.gamma(x[0]), math.lgamma(x[1]), math.erf(x[0]), math.erfc(x[0])",
    "return math.isclose(x[0], 0.5), math.dist(x[:2], x[2:]), cmath.sqrt(-x[0]), cmath.phase(x[1])",
    "matrix[0, 1] = x[0]; matrix[1] = 2.0; matrix += 1; return (-matrix).A",
    "return (-sparse).transpose() @ x",
    GRID + "return grid[1].count(0.0), grid[1].index(3.0), np.array(grid[2]), np.sqrt(grid[1])",
    GRID + "return grid[1] + [1.0], [1.0] + grid[1]",
    GRID + "return [a for a, *rest in list(grid)[:2]]",
    "out = [v for v in x]; return [1.0] + out, out * 2, out != [], out.count(2.0), np.sqrt(out)",
    "out = [v for v in x]; out.clear(); out.append(x[0]); return out",
]
IN_PYTHON = [
    "return x * len(f'{short}')",
    "return x * len(f'{point}')",
    "return x * copy.deepcopy(point).weight",
    "short *= 2; return x",
    "return x * bool(matrix[:1, 1:2])",
    GRID + "return grid[1] == grid[1], grid[0] != grid[1]",
    "return x * (table.values() == table.values())",
    "return np.trace(matrix) * x",
    "return (sparse == sparse).sum() * x",
    "return copy.deepcopy([v for v in x])",
]


def outcome(function):
    given = arguments()
    return function(*given), given[2:5], vars(given[5]), given[6].A


def assert_close(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual == expected
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("body", NATIVE)
def test_a_native_operation_gives_pythons_result_and_effects(body):
    function = program(body)
    assert_close(outcome(tl.jit(function, strict=True)), outcome(function))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", IN_PYTHON)
def test_another_operation_is_a_graph_break_at_its_line(body):
    function = program(body)
    assert_close(outcome(tl.jit(function)), outcome(function))
    with pytest.raises(TraceError, match=r">:[23]: "):
        tl.jit(function, strict=True)(*arguments())
