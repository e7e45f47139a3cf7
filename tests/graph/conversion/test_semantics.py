"""A traced function gives Python's answer or an error, never another answer."""

import copy
import dataclasses
import enum
import math
import numbers
import types
import warnings

import numba
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import thunkline as tl
from support import assert_same, defined, f32, floats, i64
from support.programs import agrees, behaves
from thunkline.errors import MismatchError, PythonTaskWarning, TraceError

A = np.arange(6.0).reshape(2, 3)
T = np.arange(24.0).reshape(2, 3, 4)
LAYOUTS = [A, np.asfortranarray(A), T[0, :2, :3], A[::-1], T[:, 0, ::2], A[:1], A[:, :1]]


def body(statements, parameters="A"):
    return defined(f"def case({parameters}):\n    {statements}", copy=copy)["case"]


@pytest.mark.parametrize(
    "statements",
    [
        "row = A[np.argmax(A[:, 0])]; row /= 2",
        "A[A.sum(1).argmin()][0] = 7",
        "for i in range(len(A)): np.add(A[i], 1, out=A[i]); A[i][0] = 7",
        "A[:, A[0].argmax()] *= 3; row = A[np.array(0)]; row += 1",
        "y = A[:, 0].ravel(); y -= y.mean(); return y",
        "y = copy.copy(A); y += 1; z = copy.deepcopy([A]); z[0] *= 2; return y, z",
        "y = A.reshape(-1); y += 1; return y",
        "y = A.T.reshape(-1); A += 1; return y",
        "y = A.ravel('K'); y[0] = 9; z = A.ravel('F'); z[-1] = 8; return y, z",
        "y = A.T.reshape(-1, order='F'); y[0] = 9",
        "B = A * 2; B.reshape(-1)[1:] = 0; return B",
        "B = A.T.astype(int); B.ravel()[0] = 9; return B",
        "B = np.zeros_like(A); B.ravel()[:] = 1; C = A.copy(); C.ravel()[:] = 1; return B, C",
        "y = np.ascontiguousarray(A); y += 1; z = np.asfortranarray(A); z *= 2",
        "y = np.asarray(A); y += 1; z = np.array(A); z += 1; w = A.astype(float, copy=False); w *= 2",
        "A[:, : A.shape[1]].reshape(-1)[0] = 9",
        "A.flat = 3",
        "A.flat[::2] = [1, 2]; return A.flat[1]",
        "A.real[0] = 5; z = A + 0j; z.imag = A; z.real[0] += 1; return z",
        "np.einsum('ij->ji', A)[0] = 1; np.flip(A)[0] = 2; np.fill_diagonal(A, 4)",
        "A.view(np.uint64)[0] = 0; B = A.copy(); B.shape = -1; return B",
        "np.copyto(A, 2, where=A > 1); np.put(A, [0], 7); np.putmask(A, A == 2, [3, 4])",
        "np.add.at(A, ([0, 0], 0), 1); np.put_along_axis(A, A.argmax(1)[:, None], -1, 1)",
    ],
)
def test_a_write_reaches_just_what_it_would_in_numpy(statements):
    agrees(body(statements), *((array,) for array in LAYOUTS), optimize=False)


def test_strides_guard_a_variant_only_if_one_side_is_written():
    agrees(lambda x: x.ravel() + x.T.reshape(-1), *((x,) for x in LAYOUTS), variants=1)


@numba.vectorize
def relu(x):
    return x if x > 0 else 0.1 * x


def test_a_function_is_found_by_identity():
    def sum(x):
        return x[0]

    agrees(lambda x: (relu(x), sum(x)), (np.array([-3.0, 2]),))
    with pytest.warns(PythonTaskWarning, match="sqrt"):
        calls = [(np.array([x]),) for x in (-4.0, 4.0, -9.0)]
        agrees(lambda x: np.emath.sqrt(x * 1), *calls, strict=False)


@pytest.mark.parametrize(
    "expression",
    [
        *("10**-n", "1 / 10**n", "2**n % 1000", "(n << 60) // 7 % 5", "n**n > 2**63", "-n // 2"),
        *("float(n * (n + 1) * 10**18)", "~n ^ 5 | n >> 1", "math.factorial(n) / 1e10"),
        *("n + True", "(n > 3) + (n > 1)", "n / 4", "round(n * 0.5)", "math.comb(n, 2)", "10**n"),
    ],
)
@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_pythons_integers_never_wrap(expression):
    function = defined(f"def case(n): return {expression}", math=math)["case"]
    executable = tl.jit(function, optimize=False)
    for n in 3, 20, 0, 25, 5:
        assert executable(n) == pytest.approx(function(n), rel=1e-15, abs=0)


def test_a_size_is_one_of_pythons_integers():
    def inverse(x):
        n = x.size
        return 1 / (n * (n + 1) * (2 * n + 1) // 6)

    agrees(inverse, (np.zeros(5, bool),), (np.zeros(2_000_000, bool),))


def test_integers_beyond_int64_act_as_in_numpy():
    words = np.uint64([1, 2**63 + 5])
    calls = [(words, n) for n in (2**64 - 1, 2**63, 2**63 + 9)]
    agrees(
        lambda x, n: (x * n, x < n, x ^ 0x9E3779B97F4A7C15, x / 10**30, x < 10**30),
        *calls,
        variants=1,
    )
    agrees(
        lambda x, n: (np.clip(x, -n, n), x.clip(None, 2**64)),
        (np.int8([-9, 9]), 1000),
        (np.uint8([9]), 3),
    )
    for function in lambda x: x + 2**63, lambda x: x.astype(np.int8) + len(x) * 100:
        with pytest.raises(OverflowError, match="out of bounds"):
            tl.jit(function)(i64([1, 2]))


def test_round_takes_the_exact_decimal():
    calls = [(x,) for x in (2.675, 0.125, 0.375, 1.005, -0.015, 1e300, 2.5e-3)]
    agrees(lambda x: round(x, 2), *calls, tolerance=1e-300)


@pytest.mark.parametrize("rate", [np.float32(1), 1.0, np.ones((), np.float32), 1 + 1j])
def test_a_scalar_is_immutable_and_an_array_without_axes_is_not(rate):
    def decay(lr):
        old = lr
        lr *= 0.5
        return old - lr, f32([1]) * lr

    agrees(decay, (rate,))


def test_changes_to_containers_reach_the_caller():
    def step(s, items):
        s["u"] += 1
        s["v"], s["old"] = s["v"] + 1, s["v"]
        s["t"] += 1
        del s["gone"]
        items.append(s["u"].sum())
        items[0], items[1] = items[1], items[0]
        return s["v"] * 2

    executable, u, v = tl.jit(step), floats(3), floats(4)
    for out in None, np.empty(4, np.float32):
        ours, theirs = (
            [{"u": x, "v": y, "t": 1, "gone": 0}, [y, "b"]] for x, y in ((u, v), (u * 1, v))
        )
        assert_same(executable(*ours, out=out), step(*theirs))
        assert_same(ours, theirs)
        assert (ours[0]["old"] is v, ours[1][1] is v, ours[0]["u"] is u) == (True,) * 3
        assert (type(ours[0]["t"]), type(ours[1][2])) == (int, np.float32)


def test_one_container_passed_twice_is_one():
    def fill(a, b):
        a["x"] = a["x"] * 2
        return b["x"]

    shared = {"x": f32([1])}
    assert_same([tl.jit(fill)(shared, shared), shared["x"]], [f32([2])] * 2)


@dataclasses.dataclass(slots=True)
class Particle:
    position: np.ndarray
    speed: float
    name: str = "a"


def test_a_dataclass_is_a_structure():
    def advance(p):
        p.position = p.position + p.speed
        return dataclasses.replace(p, speed=p.speed * 2)

    executable, particle = tl.jit(advance), Particle(f32([1]), 0.5)
    faster = [executable(particle) for _ in range(2)][-1]
    assert (type(faster), faster.speed, faster.name, len(executable._plans.loaded)) == (
        Particle,
        1,
        "a",
        1,
    )
    assert_same([particle.position, faster.position], [f32([2])] * 2)


class Smoother:
    DECAY = 0.5

    def __init__(self):
        self.level, self.steps, self.log, self.__gain = f32([0, 0]), 0, [], 2

    @property
    def scale(self):
        return self.__gain if self.steps > 1 else 1

    def update(self, x):
        for row in x:
            self.level = self.level * self.DECAY + row * self.scale
            self.steps += 1
        return self

    jitted = tl.jit(update)


def test_a_method_reads_and_changes_its_instance(monkeypatch):
    ours, theirs = Smoother(), Smoother()
    for rows in 3, 1, 4:
        assert ours.jitted(floats(rows, 2)) is ours
        theirs.update(floats(rows, 2))
        ours.log.append(rows)
    assert len(Smoother.jitted._plans.loaded) == 1
    monkeypatch.setattr(Smoother, "DECAY", 0.25)
    ours.jitted.check(floats(2, 2))
    assert_same(
        [ours.jitted(floats(2, 2)).level, ours.steps], [theirs.update(floats(2, 2)).level, 10]
    )


class Mode(enum.IntEnum):
    FAST = 1


@pytest.mark.parametrize("value", [2.0, 2, True, np.float32(2), np.ones(2), Mode.FAST, np.sin])
def test_a_type_test_takes_pythons_branch(value):
    def tests(x):
        kinds = np.ndarray, float, int, np.floating, numbers.Number, (bool, np.generic)
        answers = [isinstance(x, kind) for kind in kinds]
        answers += [np.isscalar(x), hasattr(x, "shape"), hasattr(x, "__len__"), np.iterable(x)]
        return [*answers, type(x) is float, x is True, x is Mode.FAST, callable(x), x is None]

    agrees(tests, (value,))


def test_is_tells_whether_two_arguments_are_one():
    executable, x = tl.jit(lambda a, b: a is b), floats(2)
    assert [executable(x, x), executable(x, x + 1), executable(x, x)] == [True, False, True]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.filterwarnings("ignore::thunkline.errors.PythonTaskWarning")
def test_a_subclass_keeps_its_rules():
    m, masked = np.matrix([[1, 2], [3, 4]]), np.ma.array([1, 2, 9], mask=[0, 0, 1])
    agrees(lambda m: (m * m, m**2 - m.T, 2 * m[0], m[:, 1], m.sum(0), m[1, 1]), (m,))
    assert type(tl.jit(lambda m: m * m)(m)) is np.matrix
    for function in lambda x: (x * masked).sum(), lambda x: np.sum(masked + x), lambda x: x[:2] * m:
        behaves(function, (i64([1, 1, 1]),))


@pytest.mark.parametrize("make", [pd.Series, xr.DataArray])
def test_labelled_arrays_keep_their_rules_and_warn_once(make):
    executable = tl.jit(lambda x: x.sum())
    with pytest.warns(PythonTaskWarning, match=f"sum of a {make.__name__}") as caught:
        assert [executable(make([1.0, np.nan])) for _ in range(2)] == [1, 1]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_rebound_variable_takes_effect_and_a_changing_number_compiles_once():
    names = defined("""
        SCALE, MODE, TABLE, CONFIG = 2, "add", np.ones(2), {"rates": [1.0]}
        def helper(x): return x * SCALE
        def apply(x):
            y = helper(x) * TABLE * CONFIG["rates"][0]
            return y + 1 if MODE == "add" else y
    """)
    executable, x = tl.jit(names["apply"]), floats(2, dtype=float)

    def after(**changes):
        names.update(changes)
        assert_same(executable(x), names["apply"](x))
        return len(executable._plans.loaded)

    assert [after(SCALE=scale) for scale in (2, 3, 4, 5)] == [1, 2, 2, 2]
    assert [after(MODE=mode) for mode in ("other", "add")] == [3, 3]
    assert [after(TABLE=np.full(2, fill)) for fill in (2.0, 3.0)] == [3, 3]
    names["CONFIG"]["rates"][0] = 7.0
    after()
    after(helper=np.negative)
    after(CONFIG={"rates": [0.5, 1]})


def test_closures_and_code_without_source_see_new_values():
    scale, weights = 2.0, [1, 2]
    namespace = {"OFFSET": 1}
    shift = eval("lambda x: x + OFFSET", namespace)
    executable = tl.jit(lambda x: shift(x) * scale * sum(weights))
    for scale, namespace["OFFSET"] in (2.0, 1), (3.0, 1), (3.0, 5):
        weights.append(1)
        assert executable(1.0) == (1 + namespace["OFFSET"]) * scale * sum(weights)


def test_a_function_may_set_outer_variables():
    names = defined("""
        STEP, LAST, CACHE = 0, None, {}
        def tick(x):
            global STEP, LAST
            if "ramp" not in CACHE:
                CACHE["ramp"] = np.arange(2.0)
            STEP += 1
            LAST = x * STEP + CACHE["ramp"]
            return STEP
    """)
    executable = tl.jit(names["tick"])
    assert [executable(np.ones(2)) for _ in range(4)] == [1, 2, 3, 4]
    assert_same([names["STEP"], names["LAST"]], [4, np.array([4.0, 5])])
    seen = []
    counting = tl.jit(lambda x: seen.append(1) or x * len(seen))
    assert [counting(1.0) for _ in range(3)] == [1, 2, 3]


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: float


@dataclasses.dataclass(unsafe_hash=True)
class Mutable:
    factor: float


class Plain:
    def __init__(self, factor):
        self.factor = factor


def test_a_static_object_is_seen_to_change():
    executable = tl.jit(lambda x, settings: x * settings.factor, static="settings")
    for settings in Frozen(2), Frozen(2.0):
        assert_same(executable(i64([1]), settings), i64([1]) * settings.factor)
    for settings in Mutable(2), Plain(2):
        for settings.factor in 2, 3, 4.5:
            assert_same(executable(i64([1]), settings), i64([1]) * settings.factor)
    assert executable(1, Mutable(2)) == 2
    assert tl.jit(lambda x, s: x * s.factor)(1, types.SimpleNamespace(factor=3)) == 3


def test_promotion_is_numpys():
    agrees(lambda x, h: (np.dot(x, 2.0), np.dot(x, h), x * h, np.outer(x, h)), (f32([1, 2]), 0.5))


def test_a_tensor_that_is_only_flagged_as_negated_keeps_its_sign():
    class Flagged:
        """As PyTorch's `z.conj().imag` is."""

        def __init__(self, stored, is_negated):
            self.__dlpack__, self.__dlpack_device__ = stored.__dlpack__, stored.__dlpack_device__
            self._stored, self._is_negated = stored, is_negated

        def is_neg(self):
            return self._is_negated

        def resolve_conj(self):
            return self

        def resolve_neg(self):
            return Flagged(-self._stored, False)

    assert_same(tl.jit(lambda x: x + 0)(Flagged(f32([1]), True)), f32([-1]))
    out = f32([0])
    target = Flagged(out, False)
    assert tl.jit(lambda x: x + 1)(f32([1]), out=target) is target
    assert out == 2


@pytest.mark.parametrize("function", [lambda x: x @ x, lambda x: (x.reshape(2, -1) @ x[::2])[0]])
def test_a_long_dot_product_does_not_drift(function):
    x = np.full(10**7, 0.1, np.float32)
    assert tl.jit(function)(x) == pytest.approx(function(x.astype(float)), rel=5e-4)


def _outcome(function, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return tl.jit(function, optimize=False, **options)(A.copy())
    except TraceError as error:
        return error


ARGUMENTS = {
    **dict.fromkeys(("argpartition", "partition", "repeat", "round", "fill", "take", "item"), "1"),
    "astype": "int",
    "choose": "[1]",
    "clip": "1, 2",
    "compress": "[1, 0]",
    "dot": "A.T",
    "put": "0, 1",
    "reshape": "3, 2",
    "swapaxes": "0, 1",
    "to_device": "'cpu'",
}


@pytest.mark.parametrize("name", [name for name in dir(np.ndarray) if name[0] != "_"])
def test_each_attribute_of_an_array_is_right_or_refused_by_name(name):
    receiver = {"searchsorted": "A[0]", "choose": "(A * 0).astype(int)"}.get(name, "A")
    call = f"({ARGUMENTS.get(name, '1' * (name == 'searchsorted'))})" * callable(getattr(A, name))
    function = body(f"return {receiver}.{name}{call}{'[:]' * (name == 'flat')}, A")
    if isinstance(result := _outcome(function, strict=True), TraceError):
        assert f".{name} " in str(result)
    else:
        assert_same(result, function(A.copy()))


@pytest.mark.parametrize(
    "expression",
    [
        *("2.0 in A", "list(reversed(A))", "divmod(7, A + 1)", "pow(A, 2)", "+A", "[1] * len(A)"),
        *("complex(A[0, 1], 2)", "bool(A[0, 0])", "sorted(A[0] * -1)", "A[0, 1] == None"),
        *("str(len(A))", "f'{A.size:03}'", "A.tolist()", "max(A[0], key=lambda x: -x)"),
        *("list(map(abs, A[0]))", "tuple(zip(*A))", "A[0, 1].is_integer()", "A.shape == (2, 3)"),
        *("np.sum(A, 0, None, A[0])", "np.sum(A, out=np.zeros((), int))", "np.pad(A, 1, 'mean')"),
        *("np.sort(A, order=None)", "np.take(A, 7, mode='wrap')", "np.add(A, 1, order='F')"),
        *("np.float32(len(A))", "np.linalg.eigvals(A @ A.T)", "A.__array_namespace__().sum(A)"),
    ],
)
def test_special_methods_builtins_and_rare_keywords_are_right(expression):
    function = body(f"return {expression}")
    assert_same(_outcome(function), function(A.copy()))


def test_check_runs_on_copies_and_raises_where_they_differ(tmp_path):
    x, state = np.ones((3, 2))[:, 0], {}

    def scale(x, state, factors):
        x[1] *= float(factors.readline())
        state["noise"] = np.random.rand()

    # An open file cannot be copied, so the second run reads on from the first.
    (tmp_path / "factors").write_text("2\n2\n3\n4\n")
    with open(tmp_path / "factors") as factors:
        (executable := tl.jit(scale)).check(x, state=state, factors=factors)
        with pytest.raises(MismatchError, match=r'"x" differs in 1 of 3 .* at \[1\] it is 4.0'):
            executable.check(x, state, factors)
    assert (state, list(x)) == ({}, [1, 1, 1])
