"""Lists whose length or index a run decides, and comprehensions, against plain Python."""

import copy
import itertools
import math
import operator
import tracemalloc

import numpy as np
import pytest

import thunkline as tl
from support import defined, floats, task_names
from support.programs import agrees, assert_same_types, behaves
from thunkline.errors import TraceError


def program(body):
    """A function of a vector, a count and a list of floats. "»" indents, and "«" goes back."""
    lines, depth = ["def f(x, n, values):"], 1
    for part in body.replace("»", "\n»").replace("«", "\n«").replace(";", "\n").split("\n"):
        depth += part.startswith("»") - part.startswith("«")
        lines.append("    " * depth + part.lstrip("»« "))
    return defined("\n".join(lines), itertools=itertools, math=math)["f"]


def calls(*lengths):
    return [(floats(n, dtype=float, seed=n), n, floats(n + 2).tolist()) for n in lengths]


#: Each is one variant, whatever the lengths.
NATIVE = [
    "out = []; for i in range(n):» out.append(x[i] * i)« return out",
    "out = []; for v in x:» if v > 0: out.append(float(v))« return out, len(out), bool(out)",
    "out = [0]; for v in x:» out.append(out[-1] + v)« return out, np.array(out)",
    "out = []; for i in range(n):» for j in range(i):» out.append((i, j, x[j]))«« return out",
    "out = []; while n > 1:» n = n // 2 if n % 2 == 0 else 3 * n + 1; out.append(n)« return out",
    "out = []; for i in range(n):» x = x * 0.5 + i; out.append(x)« return np.array(out), np.vstack(out)",
    "out = []; for i in range(n):» x += 1; out.append(x.copy())« return out, np.stack(out, 1)",
    "out = [x[:i] * 2 for i in range(n)]; return out, np.concatenate(out), out[3].sum()",
    "out = [x * i for i in range(n)]; return np.hstack(out), np.column_stack(out), np.mean(out, 0)",
    "log = {'a': [], 'b': []}; for v in x:» log['a'].append(v); log['b'].append([v, 1.0])« return log",
    "return [{'i': i, 'v': v} for i, v in enumerate(x)]",
    "return np.array([x[i:i + 5].max() for i in range(len(x) - 4)])",
    "return np.array([(v, i) for i, v in enumerate(x)]), [a * b for a, b in zip(x, values)]",
    "return sum(v * v for v in x), sum([i for i in range(n) if i % 3]), math.prod(v for v in x)",
    "return max(abs(v) for v in x), min(range(n), key=lambda i: x[i]), max(values, key=abs)",
    "return max((v for v in x if v > 9), default=-1.0), min((abs(v), i) for i, v in enumerate(x))",
    "return any(v > 1 for v in x), all(v > -1 for v in values), next((v for v in x if v > 1), x[0])",
    "return sorted(x), sorted(values, reverse=True), sorted(range(n), key=lambda i: -x[i])",
    "return sorted(range(n), key=lambda i: (i % 3, x[i] > 0), reverse=True)[:4]",
    "pairs = list(zip(x, range(n))); pairs.sort(key=lambda pair: pair[0]); return pairs",
    "return list(map(lambda v: v + n, x)), x.tolist(), np.fromiter((v * 2 for v in values), float)",
    "counts = [0] * 4; for v in x:» counts[int(abs(v) * 10) % 4] += 1« return counts",
    "sums = [0] * n; for i in range(1, n):» sums[i] = sums[i - 1] + values[i]« return sums",
    "is_prime = [True] * n; for i in range(2, n):» for j in range(i * i, n, i):» is_prime[j] = False««"
    "return [i for i in range(2, n) if is_prime[i]]",
    "stack = []; for v in x:» while stack and stack[-1] < v: stack.pop(); stack.append(v)« return stack",
    "queue, seen = [1], 0; while queue:» k = queue.pop(0); seen += k; if 2 * k < n: queue += [2 * k, 2 * k + 1]"
    "« return seen",
    "for i in range(n):» values[i] = values[i + 1] * x[i].item()« return values",
    "for v in x:» values.append(v.item())",
    "for v in x:» values.append(values[-2] + len(values))",
    "values.sort(); return values[::2] + [1.0], values[1] in values, values.index(values[2])",
    "out = [v for v in values]; out.extend(v * 2 for v in values); out.reverse(); return out",
    "total = 0.0; for a, b in zip([x] * n, [None] * n):» total += a.sum() if b is None else 0« return total",
    "a, b = [v * 2 for v in x[:2]]; return np.zeros([i + 1 for i in range(2)]) + a - b",
    "t = [[0] * (n + 1) for _ in range(n)]; for i in range(1, n):» for j in range(1, n + 1):»"
    "t[i][j] = max(t[i - 1][j], t[i][j - 1]) + (x[i] > x[j - 1])«« return t[-1][n], t",
    "t = [[v * w for w in x] for v in values]; return np.array(t), [sum(row) for row in t], t[1][2:]",
    "t = []; for i in range(n):» row = []; for v in x:» row.append(v + i)« t.append(row); row[0] = 0« return t",
    "t = [[0, 1, 2], [3, 4, 5]]; for v in x:» t[int(v > 0)][int(abs(v) * 9) % 3] += v« return t, len(t[0])",
    "return x[[i for i in range(n) if x[i] > 0]] * np.array(values).sum()",
]


@pytest.mark.parametrize("body", NATIVE, ids=range(len(NATIVE)))
def test_one_variant_takes_every_length(body):
    function = program(body)
    executable = agrees(function, *calls(12), tolerance=1e-12, optimize=False)
    assert variants_after(executable, function, *calls(31, 300)) == 1


def variants_after(executable, function, *given):
    for x, n, values in given:
        ours, theirs = ([x.copy(), n, list(values)] for _ in range(2))
        assert_same_types([executable(*ours), ours], [function(*theirs), theirs], 1e-12)
    return len(executable._plans.loaded)


#: Python shares or changes what a heap would hold a copy of, or the list is of another kind.
SUBTLE = [
    "out = []; for i in range(n):» x += 1; out.append(x)« return out",
    "out = []; for i in range(n):» out.append(x); x = x + 1; x *= 2« return out",
    "out = []; for i in range(n):» y = x + i; out.append(y); y[0] = 7« return out",
    "out, y = [], x * 1; for i in range(n):» y[0] = i; y = y + 1; out.append(y)« return out",
    "out = [x[i:] for i in range(n)]; out[1][0] = 9; return out",
    "out = [x + i for i in range(n)]; for y in out:» y *= 2« return out",
    "out = []; for i in range(n):» row = [i]; out.append(row); row.append(x[i])« return out",
    "out = [[0.0]] * n; out[1][0] = x[0]; return out",
    "out = [None] * n; for i in range(n):» out[i] = x[i] * 2« return out",
    "out = [1]; for v in out:» if len(out) < n: out.append(v + 1)« return out",
    "out = []; for i in range(n):» out.append('a' if x[i] > 0 else i)« return out",
    "return np.array([i for i in range(n) if x[i] > 9]), np.array([0 if v < 9 else v for v in x])",
    "return [v for v in x][n]",
    "both = [x, x * 2]; np.add.at(both, [0, 0], 1); return both",
    "np.negative(x[:2], out=values[:2]); return values",
    "return max(v for v in x if v > 9)",
    "return sorted([v if v < 0 else np.nan for v in x])",
    "makers = [lambda: i for i in range(n)]; return [make() for make in makers]",
    "a = []; b = [a]; for v in x:» a.append(v)« return b == [[]], len(list(itertools.chain.from_iterable(b)))",
    "last = []; for v in x:» new = [w + v for w in last] + [v]; last = new« return last",
    "t = [[0] * n] * n; for i in range(n):» t[i][i] = i« return t",
    "row = [0] * n; t = [row for i in range(n)]; for i in range(n):» t[i][i] = i« return t, row",
    "t = [[0] * i for i in range(n)]; for i in range(1, n):» t[i][i - 1] = i« return t",
    "t = [[i] * n for i in range(n)]; for i in range(1, n):» t[i], t[0] = t[0], t[i]« return t",
    "t = [[i] * n for i in range(n)]; row = t[1]; row.append(2); return t, row is t[1]",
    "t = [[i] * n for i in range(n)]; for i in range(n):» t[i][i + 1] = 1« return t",
    "best = [0.0, 0]; for i in range(n):» if x[i] > best[0]: old, best = best, [x[i], i]; old[1] = -1« return best",
    "values[1] = 2; return [v * 2 for v in values]",
]


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
@pytest.mark.parametrize("body", SUBTLE, ids=range(len(SUBTLE)))
def test_what_a_heap_cannot_hold_is_still_right(body):
    behaves(program(body), *calls(12, 0, 70), tolerance=1e-12, optimize=False)


def identities(result):
    last, items = result
    return [[a is b for b in (last, *items)] for a in items]


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
@pytest.mark.parametrize(
    ("body", "is_native"),
    [
        ("out = [x]; for i in range(n):» x = x + 1; out.append(x)« return x, out", True),
        ("out = []; x = x * 2; for i in range(n):» out.append(x); x = x + 1« return x, out", True),
        (
            "out = []; for v in values:» x = x + 1 if v > 0 else x; out.append(x)« return x, out",
            False,
        ),
        ("out = []; for v in values:» x = x + 1; if v > 0: out.append(x)« return x, out", False),
        (
            "out = []; x = x * 2; for v in values:» out.append(x); x = x + v« out.append(x); return 0, out",
            True,
        ),
        (
            "out = []; x = x * 2; for v in values:» out.append(x); x = x + v« out += [x, x]; return x, out",
            False,
        ),
        (
            "out = []; x = x * 2; for v in values:» out.append(x); x = x + v« out.append(x); return x, out",
            False,
        ),
        ("out = [x for i in range(n)]; return x, out", False),
        ("return x, [[x, x][int(values[0] > 0)]]", False),
        ("out = [x + i for i in range(n + 1)]; return out[0], out", False),
    ],
)
def test_an_item_is_the_very_array_that_it_is_in_python(body, is_native):
    function = program(body)
    executable = tl.jit(function, strict=is_native, optimize=False)
    for arguments in calls(70, 0):
        ours, theirs = executable(*arguments), function(*arguments)
        assert_same_types(ours, theirs, 1e-12)
        assert identities(ours) == identities(theirs)


def test_an_array_whose_order_is_unknown_is_still_the_last_item():
    def grow(x, n, out):
        for _ in range(n):
            x = x + 1
            out.append(x)
        return x

    for x in floats(3, 4), floats(4, 3).T:
        assert tl.jit(grow)(x, 2, out := []) is out[-1]


def test_a_write_to_a_listed_array_names_the_remedy():
    with pytest.raises(TraceError, match=r"put a \.copy\(\) in the list"):
        tl.jit(program(SUBTLE[0]), strict=True)(*calls(20_000)[0])


def test_a_loop_that_appends_is_one_kernel():
    assert "whole loop" in task_names(program(NATIVE[3]), *calls(12)[0], strict=True)


def test_a_list_of_arrays_from_outside_is_read_in_each_call():
    def total(rows, x):
        for row in rows:
            x = x * 0.5 + row
        return x

    agrees(total, *((list(floats(n, 3, seed=n)), floats(3)) for n in (20, 50)), variants=1)


def cheapest_path(costs, first):
    for i in range(1, len(costs)):
        for j in range(1, len(costs[0])):
            costs[i][j] += min(costs[i - 1][j], costs[i][j - 1])
    return costs[-1][-1], first[-1]


def test_a_list_of_lists_from_outside_is_changed_in_place():
    tables = [floats(n, n + 1, seed=n).tolist() for n in (20, 30)]
    executable = agrees(cheapest_path, *((table, [1.0]) for table in tables), variants=1)
    rows = list(table := tables[0])
    executable(table, [1.0])
    assert all(map(operator.is_, table, rows))


@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_rows_that_are_shared_or_uneven_are_still_right():
    def given():
        table = floats(20, 20).tolist()
        yield copy.deepcopy(table), [1.0]
        yield (own := copy.deepcopy(table)), own[-1]
        yield [table[0].copy()] * 20, [1.0]
        yield [*copy.deepcopy(table), [0.0] * 21], [1.0]
        yield [*copy.deepcopy(table), [2**60] * 20], [1.0]

    executable = tl.jit(cheapest_path)
    for ours, theirs in zip(given(), given(), strict=True):
        assert_same_types((executable(*ours), ours), (cheapest_path(*theirs), theirs))


def test_a_list_from_outside_may_mix_integers_and_floats():
    def doubled(values):
        return [2 * v for v in values], min(values)

    agrees(doubled, ([1, 2.5] * 10,), ([0.5, 3, -7] * 30,), variants=1)


def test_a_branch_may_replace_a_short_list():
    body = "best = [0.0, 0]; for i in range(n):» if x[i] > best[0]: best = [x[i], i]« return best"
    agrees(program(body), *calls(12, 40), variants=1)


def test_a_few_reads_do_not_copy_a_long_list():
    def find(items, wanted):
        low, high = 0, len(items)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if items[middle] < wanted else (low, middle)
        return low

    executable, items = tl.jit(find), list(range(100_000))
    assert executable(items, 777) == 777
    assert "too long to copy" in str(executable.explain(items, 777))


def test_no_call_leaves_a_heap_behind():
    executable = tl.jit(program("return [v for v in x][n]"), strict=True)
    x = np.zeros(100_000)
    executable(x, 0, [])
    tracemalloc.start()
    try:
        for _ in range(3):
            executable(x, 0, [])
            with pytest.raises(IndexError):
                executable(x, x.size, [])
        assert tracemalloc.get_traced_memory()[0] < x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "use",
    [
        "grid[j].sort()",
        "grid[j].sort(key=abs, reverse=True)",
        "grid.sort()",
        "grid = copy.copy(grid)",
        "x[j] = len(grid[j] * 2)",
        "x[j] = grid[j] < grid[0]",
        "x[j] = len(grid + grid)",
    ],
)
@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_use_of_a_list_of_lists_without_a_native_form_is_a_graph_break(use):
    function = program(
        "import copy; grid = [[x[i] * k for k in range(10, 0, -1)] for i in range(n)];"
        f"for j in range(n):» {use}« return grid, x"
    )
    [(x, n, values)] = calls(4)
    np.testing.assert_equal(tl.jit(function)(x.copy(), n, values), function(x.copy(), n, values))
    with pytest.raises(TraceError, match=r":\d+: .*list"):
        tl.jit(function, strict=True)(x, n, values)
