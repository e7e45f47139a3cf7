"""Traces the methods of NumPy's `Generator` and `RandomState`, and of `random.Random`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ...errors import InputError, also
from .. import symbolic as sym
from ..builders import build
from ..ir import Value, constant
from ..numpy_api.dispatch import Array, as_array, new_array
from ..numpy_api.operators import as_number
from ..ops.sequential import Sample
from ..shapes import TensorType, broadcast_shapes
from ..symbolic import Int, Shape
from ..tracing.mixed import Mixed
from ..tracing.operands import as_shape, as_size, as_target, as_tensor
from ..tracing.promotion import converted, require_true, speculate
from ..tracing.recorder import graph, require_native
from ..tracing.tensor import Tensor, size_number
from .streams import offsets_in

_FLOAT, _INT = np.dtype(np.float64), np.dtype(np.int64)
_VALUE_ERROR = also(InputError, ValueError)
#: How a kernel draws an index, by its third parameter.
_AS_PYTHON, _BY_MASK, _BY_LEMIRE = 0, 1, 2
_INDEX_FUNCTIONS = "", "random_interval", "random_bounded_uint64"
_REQUIRED: Any = object()
_MOST_POWER = 24

#: What a distribution asks of a parameter.
_CONSTRAINTS: dict[str, Callable[[Array], Array]] = {
    "any": lambda x: np.True_,
    "signless": lambda x: ~np.signbit(x),
    "positive": lambda x: x > 0,
    "finite": np.isfinite,
    "probability": lambda x: (x >= 0) & (x <= 1),
    "success": lambda x: (x > 0) & (x <= 1),
    "rate": lambda x: (x >= 0) & (x < 2.0**62),
}
_LOCATED = {"loc": (0.0, "any"), "scale": (1.0, "signless")}
#: By a distribution of floats: the default and the constraint of each parameter.
_DISTRIBUTIONS: dict[str, dict[str, tuple[float, str]]] = {
    **dict.fromkeys(["normal", "laplace", "logistic", "gumbel"], _LOCATED),
    "lognormal": {"mean": (0.0, "any"), "sigma": (1.0, "signless")},
    "exponential": {"scale": (1.0, "signless")},
    "rayleigh": {"scale": (1.0, "signless")},
    "gamma": {"shape": (_REQUIRED, "signless"), "scale": (1.0, "signless")},
    "beta": {"a": (_REQUIRED, "positive"), "b": (_REQUIRED, "positive")},
    "chisquare": {"df": (_REQUIRED, "positive")},
    "standard_t": {"df": (_REQUIRED, "positive")},
    "weibull": {"a": (_REQUIRED, "signless")},
    "pareto": {"a": (_REQUIRED, "positive")},
    "standard_cauchy": {},
}


class Lists(Protocol):
    """The operations on Python's sequences that draws need, which `conversion` provides."""

    def length(self, items: Any) -> Any: ...
    def item_at(self, items: Any, position: Any) -> Any: ...
    def gathered(self, items: Any, positions: Array) -> Any: ...
    def permute(self, items: Any, positions: Array) -> None: ...


def _checked(item: Any, constraint: str) -> Any:
    """Returns a distribution's parameter as floats, with a check of its `constraint`.

    A constant stays one, so that its check needs no task.
    """
    x = as_tensor(item.value if type(item) is Mixed else item)
    require_native(x.dtype.kind in "biuf", f"for a parameter of {x.dtype}")
    value = converted(x, _FLOAT)
    made = Tensor.of(value) if value.data is None else value.data
    _require(_CONSTRAINTS[constraint](made))
    return made


def _require(flags: Any, problem: str = "a parameter of the distribution is out of range") -> None:
    require_true(as_tensor(np.all(flags)).value, problem, _VALUE_ERROR)


def _integer(item: Any) -> Value:
    x = as_tensor(item.as_index() if type(item) is Mixed else item)
    require_native(x.dtype.kind in "iu" and x.dtype != np.uint64, f"for a number of {x.dtype}")
    return converted(x, _INT)


class _Stream:
    """One random generator in a trace. Each public method traces the generator's of that name."""

    def __init__(self, address: Value, kind: type, lists: Lists) -> None:
        self._address, self._offsets, self._lists = address, offsets_in(kind), lists

    def _sample(
        self, kernel: str, function: str, type_: TensorType, *given: Value, scratch: Int = 0
    ) -> Value:
        op = Sample(tuple(kernel.split()), function, self._offsets, type_, scratch)
        operands = (build.expand(graph(), x, type_.shape) if x.rank else x for x in given)
        return graph().add(op, self._address, *operands)

    def _draw(self, kernel: str, function: str, dtype: np.dtype, size: Any, *given: Any) -> Any:
        """Adds a draw, and returns a Python number unless a size or an array is given."""
        values = [x if isinstance(x, Value) else as_tensor(x).value for x in given]
        shapes = (value.shape for value in values)
        shape = _shape(size) if size is not None else broadcast_shapes(graph().require, (), *shapes)
        value = self._sample(kernel, function, TensorType(dtype, shape), *values)
        return Tensor.of(value, is_number=True) if size is None and not shape else new_array(value)

    def _filled(self, name: str, size: Any, dtype: Any = np.float64) -> Any:
        dtype = np.dtype(dtype)
        require_native(dtype in (np.float32, np.float64), f"for {dtype}")
        function = f"random_standard_{name}_fill" + "_f" * (dtype == np.float32)
        drawn = self._draw("fill", function, dtype, size)
        return as_number(as_array(drawn).astype(float)) if size is None else drawn

    def _permutation(self, count: Int, method: int) -> Array:
        parameters = [constant(number, _INT) for number in (0, 0, method)]
        type_ = TensorType(_INT, (count,))
        return new_array(self._sample("permutation", _INDEX_FUNCTIONS[method], type_, *parameters))

    def _subset(self, total: Int, count: Int, uses_pool: Int, method: int) -> Array:
        """Draws `count` distinct indices below `total`: from a shuffled pool, or with a set."""
        fits = sym.every(sym.at_most(0, count), sym.at_most(count, total))
        graph().require(fits, "cannot take {} of {} items", count, total, error=_VALUE_ERROR)
        count = sym.clamp(count, 0, sym.SIZE_LIMIT)
        parameters = (build.scalars(graph(), [number]) for number in (total, uses_pool, method))
        scratch = sym.clamp(sym.select(uses_pool, total, 2 * count + 1), 1, sym.SIZE_LIMIT)
        function, type_ = _INDEX_FUNCTIONS[method], TensorType(_INT, (count,))
        return new_array(self._sample("subset", function, type_, *parameters, scratch=scratch))


def _shape(size: Any) -> Shape:
    shape = as_shape(size)
    is_valid = sym.every(*(sym.at_most(0, number) for number in shape))
    graph().require(is_valid, "a size is negative", error=_VALUE_ERROR)
    return tuple(sym.clamp(number, 0, sym.SIZE_LIMIT) for number in shape)


class _NumpyStream(_Stream):
    """The methods that NumPy's `Generator` and `RandomState` share."""

    #: The kernel of each distribution that NumPy does not export as this generator draws it.
    _OWN: dict[str, str | None]
    _IS_MASKED: bool
    #: The dtype of the integers that the generator draws.
    _COUNT = _INT

    def _narrowed(self, drawn: Any, *bounds: Any) -> Any:
        """Returns drawn integers as `_COUNT`, and checks that `bounds` fit, as NumPy does."""
        if self._COUNT == _INT:
            return drawn
        for bound in bounds:
            _require((bound >= np.iinfo(self._COUNT).min) & (bound <= np.iinfo(self._COUNT).max))
        return drawn if drawn.is_number else drawn.astype(self._COUNT)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _DISTRIBUTIONS or self._OWN.get(name, "") is None:
            raise AttributeError(name)
        return functools.partial(self._distribution, name)

    def _distribution(self, name: str, /, *args: Any, **named: Any) -> Any:
        parameters = _DISTRIBUTIONS[name]
        names = [*parameters, "size"]
        given = dict(zip(names, args, strict=False)) | named
        is_bound = len(given) == len(args) + len(named) and given.keys() <= set(names)
        values = [given.get(key, default) for key, (default, _) in parameters.items()]
        require_native(is_bound and not any(x is _REQUIRED for x in values), "for this call")
        floats = map(_checked, values, (constraint for _, constraint in parameters.values()))
        kernel, function = (
            (own, "") if (own := self._OWN.get(name)) else ("exported", f"random_{name}")
        )
        return self._draw(f"reals {kernel}", function, _FLOAT, given.get("size"), *floats)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        low = _checked(low, "any")
        width = _checked(_checked(high, "any") - low, "finite")
        width = width if self._IS_MASKED else _checked(width, "signless")
        return self._draw("reals exported", "random_uniform", _FLOAT, size, low, width)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        rate = _checked(lam, "rate")
        drawn = self._draw("counts exported", "random_poisson", _INT, size, rate)
        return drawn if self._COUNT == _INT else self._narrowed(drawn, rate + 10 * np.sqrt(2**31))

    def _integers(self, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool = False) -> Any:
        first, last = (Tensor.of(_integer(x)) for x in ((0, low) if high is None else (low, high)))
        require_native(np.dtype(dtype) == _INT, f"for {np.dtype(dtype)}")
        require_native(not (first.ndim or last.ndim), "for bounds that are arrays")
        ends: list[Array] = [x if x.value.data is None else x.value.data for x in (first, last)]
        _require(ends[0] <= ends[1] if endpoint else ends[0] < ends[1], "the range is empty")
        span = ends[1] - ends[0] - (not endpoint)
        drawn = self._draw(
            "bounded", "random_bounded_uint64_fill", _INT, size, first, span, int(self._IS_MASKED)
        )
        if dtype is int and self._COUNT != _INT:
            return self._narrowed(drawn, ends[0], ends[1] - 1)
        return drawn if size is not None or dtype is int else as_array(drawn)

    def permutation(self, x: Any) -> Any:
        array = as_array(x)
        count = array.value.shape[0] if array.ndim else sym.maximum(as_size(array, "a count"), 0)
        order = self._permutation(count, _BY_MASK)
        if array.ndim:
            return array[order]
        is_wide = array.dtype.itemsize == 8 and not getattr(x, "is_number", type(x) is int)
        return order if is_wide else self._narrowed(order)

    def shuffle(self, x: Any) -> None:
        count = as_size(self._lists.length(x), "a length")
        if getattr(x, "ndim", 1) > 1:  # NumPy draws nothing for rows without elements.
            has_rows = build.scalars(
                graph(), [sym.less(0, sym.product(as_array(x).value.shape[1:]))]
            )
            speculate(build.cast(graph(), has_rows, bool), "the rows to shuffle are empty")
        self._lists.permute(x, self._permutation(count, _BY_MASK))

    def choice(self, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        items = as_array(a)
        require_native(items.ndim < 2 or not self._IS_MASKED, "for an array of several axes")
        total = items.value.shape[0] if items.ndim else as_size(items, "a count")
        graph().require(sym.less(0, total), "there is nothing to choose", error=_VALUE_ERROR)
        shape = () if size is None else _shape(size)
        sizes = tuple(map(size_number, shape))
        if p is not None:
            require_native(bool(replace), "with p= and without replacement")
            sums = self._cumulative(as_array(p), total)
            chosen = np.searchsorted(sums, self._filled("uniform", sizes), "right")
        elif replace:
            chosen = self._integers(size_number(total), None, sizes, np.int64)
        else:
            chosen = self._distinct(total, sym.product(shape)).reshape(sizes)
        require_native(size is None or shape, "for an empty tuple as the size")
        if not items.ndim:
            return chosen.item() if size is None else self._narrowed(chosen, size_number(total))
        taken = np.take(items, chosen, 0)
        return taken[()] if size is None else taken

    @staticmethod
    def _cumulative(p: Array, total: Int) -> Array:
        require_native(p.ndim == 1, "for p= of several axes")
        graph().require(sym.equal(p.value.size, total), "the sizes differ", error=_VALUE_ERROR)
        tolerance = np.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
        sums = _checked(p, "any").cumsum()
        is_valid = (p >= 0).all() & (abs(sums[-1] - 1) < 0.99 * float(tolerance))
        _require(is_valid, "the probabilities are negative, or do not sum to 1")
        return sums / sums[-1]

    def _distinct(self, total: Int, count: Int) -> Array:
        raise NotImplementedError

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None) -> Any:
        center, matrix = as_array(mean), as_array(cov).astype(float)
        require_native((center.ndim, matrix.ndim) == (1, 2), "but for a vector and a matrix")
        u, s, vh = np.linalg.svd(matrix)
        is_definite = np.isclose((vh.T * s) @ vh, matrix, 0.5e-8, 0.5e-8).all()
        speculate(is_definite.value, "the covariance is not positive semidefinite")
        fits = sym.equal(center.value.size, matrix.value.shape[0])
        graph().require(fits, "the mean and the covariance differ in size", error=_VALUE_ERROR)
        sizes = () if size is None else map(size_number, _shape(size))
        normals = self.standard_normal((*sizes, center.size))
        return center + normals @ (np.sqrt(s)[:, None] * (vh if self._IS_MASKED else u.T))


class GeneratorStream(_NumpyStream):
    """The traced methods of `np.random.Generator`."""

    _OWN, _IS_MASKED = {}, False

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._filled("uniform", size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._filled("normal", size, dtype)

    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._filled("exponential", size, dtype)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: Any = False,
    ) -> Any:
        return self._integers(low, high, size, dtype, bool(endpoint))

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        _require(as_array(Tensor.of(trials := _integer(n))) >= 0)
        chance = _checked(p, "probability")
        return self._draw("counts exported", "random_binomial", _INT, size, chance, trials)

    def geometric(self, p: Any, size: Any = None) -> Any:
        return self._draw("counts exported", "random_geometric", _INT, size, _checked(p, "success"))

    def _distinct(self, total: Int, count: Int) -> Array:
        is_many = sym.every(sym.less(10_000, total), sym.less(total // 50, count))
        return self._subset(total, count, is_many, _BY_LEMIRE)


class LegacyStream(_NumpyStream):
    """The traced methods of `np.random.RandomState`, and so the functions of `np.random`."""

    _IS_MASKED = True
    _COUNT = np.dtype("long")  # It has 32 bits on Windows.
    _OWN = {  # noqa: RUF012
        **dict.fromkeys(_DISTRIBUTIONS.keys() - {"laplace", "logistic", "gumbel"}),
        **{x: f"legacy_{x}" for x in ("normal", "lognormal", "exponential", "gamma", "beta")},
    }

    def random_sample(self, size: Any = None) -> Any:
        return self._filled("uniform", size)

    random = random_sample

    def rand(self, *sizes: Any) -> Any:
        require_native(not any(isinstance(size, tuple | list) for size in sizes), "for a tuple")
        return self.random_sample(sizes or None)

    def standard_normal(self, size: Any = None) -> Any:
        return self._draw("reals legacy_standard_normal", "", _FLOAT, size)

    def randn(self, *sizes: Any) -> Any:
        require_native(not any(isinstance(size, tuple | list) for size in sizes), "for a tuple")
        return self.standard_normal(sizes or None)

    def standard_exponential(self, size: Any = None) -> Any:
        return self._distribution("exponential", 1.0, size)

    def chisquare(self, df: Any, size: Any = None) -> Any:
        return self._distribution("gamma", _checked(df, "positive") / 2, 2.0, size)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return self._integers(low, high, size, dtype)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        chance, trials = _checked(p, "probability"), Tensor.of(_integer(n))
        _require(trials >= 0)  # type: ignore[operator]
        is_few = (np.minimum(chance, 1 - chance) * trials <= 30).all()
        speculate(is_few.value, "a binomial of RandomState is native only up to a mean of 30")
        drawn = self._draw("counts legacy_binomial", "", _INT, size, chance, trials)
        return self._narrowed(drawn, trials)

    def _distinct(self, total: Int, count: Int) -> Array:
        graph().require(sym.at_most(count, total), "too few items to take", error=_VALUE_ERROR)
        return self._permutation(total, _BY_MASK)[: size_number(count)]


class PythonStream(_Stream):
    """The traced methods of `random.Random`, and so the functions of `random`."""

    def _real(self, name: str, *given: Any) -> Any:
        for item in given:  # With NumPy's scalars the result would be one too.
            kinds = item.types if type(item) is Mixed else {as_tensor(item).plain_type}
            require_native(kinds <= {bool, int, float}, "but for Python's real numbers")
        return self._draw(f"reals {name}", "", _FLOAT, None, *(_checked(x, "any") for x in given))

    def _below(self, limit: Any) -> Any:
        _require(limit > 0, "the range is empty")
        return self._draw("counts below", "", _INT, None, 0.0, _integer(limit))

    def random(self) -> Any:
        return self._filled("uniform", None)

    def uniform(self, a: Any, b: Any) -> Any:
        return self._real("uniform", a, b - a)

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return self._real("gauss", mu, sigma)

    def normalvariate(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return self._real("normalvariate", mu, sigma)

    def lognormvariate(self, mu: Any, sigma: Any) -> Any:
        drawn = self._real("lognormvariate", mu, sigma)
        _require(np.isfinite(drawn), "the draw overflows")
        return drawn

    def expovariate(self, lambd: Any) -> Any:
        _require(lambd != 0)
        return self._real("expovariate", lambd)

    def randrange(self, start: Any, stop: Any = None, step: Any = 1) -> Any:
        require_native(stop is not None or (type(step) is int and step == 1), "without a stop")
        ends = (0, start) if stop is None else (start, stop)
        first, last, by = (
            size_number(as_size(Tensor.of(_integer(x)), "an end")) for x in (*ends, step)
        )
        return first + by * self._below(-((first - last) // by))

    def randint(self, a: Any, b: Any) -> Any:
        return self.randrange(a, b + 1)

    def choice(self, seq: Any) -> Any:
        require_native(not isinstance(seq, Tensor | np.ndarray) or np.ndim(seq) == 1, "for rows")
        return self._lists.item_at(seq, self._below(self._lists.length(seq)))

    def shuffle(self, x: Any) -> None:
        # Python swaps views of the rows, which loses some.
        require_native(not isinstance(x, Tensor | np.ndarray) or np.ndim(x) == 1, "for rows")
        count = as_size(self._lists.length(x), "a length")
        self._lists.permute(x, self._permutation(count, _AS_PYTHON))

    def sample(self, population: Any, k: Any) -> Any:
        kind = getattr(population, "plain_type", type(population))
        require_native(kind in (list, tuple, range), f"for a {kind.__name__}")
        total, count = as_size(self._lists.length(population), "a length"), as_size(k, "k")
        # A pool is used if it is smaller than the set would be, whose size is a power of 4.
        room = sum(3 * 4**power * sym.less(4**power, 3 * count) for power in range(_MOST_POWER)) + 1
        uses_pool = sym.at_most(total, 21 + sym.less(5, count) * room)
        return self._lists.gathered(population, self._subset(total, count, uses_pool, _AS_PYTHON))

    def choices(self, population: Any, weights: Any = None, *, k: Any = 1) -> Any:
        total, count = self._lists.length(population), size_number(sym.maximum(as_size(k, "k"), 0))
        _require(total > 0, "there is nothing to choose")
        if weights is None:
            positions = np.floor(self._filled("uniform", count) * total).astype(np.int64)
            return self._lists.gathered(population, positions)
        given = as_array(weights)
        require_native(given.ndim == 1 and given.dtype in (_FLOAT, _INT), "for these weights")
        sums = given.cumsum()
        _require((given >= 0).all() & (sums[-1] > 0) & (sums[-1] < 2**53) & (sums.size == total))
        found = np.searchsorted(sums[:-1], self._filled("uniform", count) * sums[-1], "right")
        return self._lists.gathered(population, found)


def permute_array(x: Any, positions: Array) -> None:
    target: Array = as_target(x)
    target[...] = target[positions]
