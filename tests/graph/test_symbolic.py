import itertools
import random

import pytest

from thunkline.graph import symbolic as sym
from thunkline.graph.layout import Layout


def size():
    return sym.Symbol(0, sym.SIZE_LIMIT)


def test_polynomials_have_one_form():
    a, b = size(), size()
    assert (a + 1) * (b + 2) == 2 + b + a * 2 + b * a
    assert (a + b) - b is a
    assert (a * 12 + 5) // 4 == a * 3 + 1
    assert sym.exact_divide(a * b * 384, b * 12) == a * 32


def test_bounds_decide_comparisons():
    a = size()
    assert sym.less(a, 0) == 0
    assert sym.minimum(a, sym.INT_MAX) is a
    assert sym.equal(a + 1, 0) == 0
    with pytest.raises(TypeError):
        bool(sym.less(a, 5))


def test_broadcasting_absorbs_its_members():
    a, b, c = size(), size(), size()
    wide = sym.broadcast(sym.broadcast(a, b), c)
    assert sym.broadcast(c, sym.broadcast(b, a)) is wide
    assert sym.broadcast(wide, a) is wide


def test_simplifying_never_changes_a_value():
    operations = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        *(sym.floor_divide, sym.remainder, sym.minimum, sym.maximum, sym.equal, sym.less),
        lambda a, b: sym.select(sym.less(a, 2), a, b),
    ]
    generator, x, y = random.Random(0), size(), sym.Symbol(-9, 9)
    points = list(itertools.product([0, 1, 2, 7], [-9, -1, 0, 4]))
    for _ in range(300):
        pool = [(x, [p[0] for p in points]), (y, [p[1] for p in points])]
        pool += [(n, [n] * len(points)) for n in (-2, 0, 1, 3)]
        for _ in range(6):
            operation, (a, left), (b, right) = (
                generator.choice(operations),
                *generator.choices(pool, k=2),
            )
            pool.append((operation(a, b), list(map(operation, left, right))))
            number, expected = pool[-1]
            assert [sym.evaluate(number, {x: i, y: j}) for i, j in points] == expected
            low, high = sym.bounds(number)
            assert low <= min(expected) <= max(expected) <= high


def test_a_reshape_is_a_view_only_where_strides_allow():
    a, b = size(), size()
    columns = Layout((a, b, 6), (b * 12, 12, 1))
    assert columns.reshape((a * b, 2, 3)).strides == (12, 3, 1)
    assert columns.reshape((a, b * 6)) is None
