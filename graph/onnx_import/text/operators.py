"""ONNX's operators on text, and ONNX Runtime's Tokenizer. Python does their work."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....base.dtypes import STRING_CODE
from ... import symbolic as sym
from ...builders import low_bits
from ...builders.terms import Term
from ...contents import reported_sizes
from ...ops.user import INT64, Collect, PythonCall, Returned
from ...shapes import TensorType, broadcast_shapes
from ...string_codes import StringCodes
from ...symbolic import Int
from ..format.types import STRING
from ..ml.operands import expect
from ..operators.conversion import OperatorCall, all_results, converts, converts_strings
from ..operators.strings import from_codes
from . import tasks


def _strings(call: OperatorCall, position: int = 0) -> Term:
    x = Term(call.graph, call.tensor(position))
    call.graph.require(int(x.dtype == STRING_CODE), f"expected strings as input {position}")
    return x


def _run(
    call: OperatorCall,
    task: Callable[..., Any],
    operands: list[Term],
    *shapes: tuple[Int | None, ...],
    dtype: DTypeLike = INT64,
) -> list[Term]:
    """Adds a task on the flattened operands. A size of None is one that the task decides."""
    graph, dtype = call.graph, np.dtype(dtype)
    returns = tuple(
        Returned(dtype, len(shape), None in shape, (number,) if shapes[1:] else ())
        for number, shape in enumerate(shapes)
    )
    fixed: list[Any] = [shape for shape in shapes if None not in shape]
    op = PythonCall(
        title=call.node.operator.rpartition("::")[2],
        function=partial(task, StringCodes(list(call.vocabulary))),
        arguments=tuple(range(len(operands))),
        keywords=(),
        updated=(),
        outputs=tuple(TensorType(dtype, shape) for shape in fixed),
        returns=returns,
        reports=sum(len(shape) for shape in shapes if None in shape),
    )
    results = graph.add_node(op, *(x.reshape(x.value.size).value for x in operands)).outputs
    stored, collected = iter(results), iter(results[:0])
    if op.allocated:
        reported = iter(reported_sizes(graph, results[-2]))
        sizes = (zip(shape, reported, strict=False) for shape in shapes if None in shape)
        types = (TensorType(dtype, tuple(m if n is None else n for n, m in x)) for x in sizes)
        collected = iter(graph.add_node(Collect(tuple(types)), results[-1]).outputs)
    return [Term(graph, next(collected if x.is_allocated else stored)) for x in returns]


def _map(
    call: OperatorCall, function: Callable[..., Any], dtype: DTypeLike, *operands: Term
) -> Term:
    """Adds a Python task that applies `function` to each element.

    A `dtype` of `str` gives strings.
    """
    task, x = partial(tasks.elementwise, function), operands[0]
    stored = INT64 if dtype is str else dtype
    [result] = _run(call, task, [*operands], (x.value.size,), dtype=stored)
    return (from_codes(result) if dtype is str else result).reshape(*x.shape)


def _split(call: OperatorCall, splitter: tasks.Splitter, padding: str) -> tuple[Term, Term]:
    x = _strings(call)
    task, count = partial(tasks.split, splitter, padding), x.value.size
    pieces, counts = _run(call, task, [x], (count, None), (count,))
    return from_codes(pieces).reshape(*x.shape, pieces.shape[1]), counts.reshape(*x.shape)


@converts("StringConcat", as_stored=True)
def _concatenate(call: OperatorCall) -> Term:
    a, b = _strings(call, 0), _strings(call, 1)
    shape = broadcast_shapes(call.graph.require, a.shape, b.shape)
    return _map(call, str.__add__, str, a.expand(*shape), b.expand(*shape))


@converts("RegexFullMatch", as_stored=True)
def _match(call: OperatorCall) -> Term:
    tasks.compiled(pattern := call.attribute("pattern"))
    return _map(call, partial(tasks.matches_whole, pattern), bool, _strings(call))


@converts("StringSplit", as_stored=True)
def _string_split(call: OperatorCall) -> tuple[Term, Term]:
    delimiter, most = call.attribute("delimiter", ""), call.attribute("maxsplit", -1)
    return _split(call, partial(tasks.at_delimiter, str(delimiter), operator.index(most)), "")


@converts("StringNormalizer", as_stored=True)
def _normalize(call: OperatorCall) -> Term:
    x, locale = _strings(call), call.attribute("locale", "")
    fits = x.rank == 1 or (x.rank == 2 and sym.equal(x.shape[0], 1))
    call.graph.require(fits, "expected a vector or one row")
    if locale.lower().startswith(("tr", "az")):  # Their I is not the capital of i.
        raise call.unsupported(f"the locale {locale!r}")
    changes: dict[str, Callable[[str], str]] = {"LOWER": tasks.lowercase, "UPPER": tasks.uppercase}
    if locale in ("C", "POSIX"):
        changes = {x: partial(tasks.in_ascii, getattr(bytes, x.lower())) for x in changes}
    if words := call.attribute("stopwords", ()):
        fold = str if call.attribute("is_case_sensitive", 0) else changes["LOWER"]
        task = partial(tasks.without, frozenset(map(fold, words)), fold)
        [kept] = _run(call, task, [x], (None,))
        x = from_codes(kept).reshape(*x.shape[:-1], *kept.shape)
    action = call.choice("case_change_action", "NONE", *changes)
    return x if action == "NONE" else _map(call, changes[action], str, x)


@converts("com.microsoft::Tokenizer", as_stored=True)
def _tokenize(call: OperatorCall) -> Term:
    separators, least = call.attribute("separators", None), call.attribute("mincharnum")
    patterns = separators or [call.attribute("tokenexp")]
    expect(call, least > 0, f"a positive mincharnum, got {least}")
    splitter: tasks.Splitter = list
    if patterns != ([""] if separators else ["."]):
        list(map(tasks.compiled, patterns))
        between, matches = partial(tasks.between, patterns), partial(tasks.matches, patterns[0])
        splitter = partial(between if separators else matches, least)
    if not call.attribute("mark"):
        return _split(call, splitter, call.attribute("pad_value"))[0]
    tokens, _ = _split(call, partial(tasks.marked, splitter), call.attribute("pad_value"))
    # If no string has a token, none gets the marks.
    return tokens.narrow(-1, 0, sym.select(sym.less(2, tokens.shape[-1]), tokens.shape[-1], 0))


@converts_strings("Cast", "CastLike")
def _cast(call: OperatorCall) -> Term:
    """Converts a cast from strings, to strings, or both."""
    x, is_like = Term(call.graph, call.tensor(0)), call.node.operator == "CastLike"
    if is_like:
        dtype = call.tensor(1).dtype
    else:
        dtype = STRING_CODE if call.attribute("to") == STRING else call.dtype("to")
    if x.dtype == dtype:
        return x
    if dtype == STRING_CODE:
        if is_like:  # Loading could not tell that the model makes strings.
            raise call.unsupported("numbers as input 0, with strings as input 1")
        return _map(call, tasks.spelled, str, low_bits.decoded(x).widened())
    if dtype.kind in "iub":
        return _map(call, tasks.integer, np.uint64 if dtype == np.uint64 else INT64, x).cast(dtype)
    return low_bits.converted(_map(call, float, np.float64, x), dtype)


@converts_strings("Unique")
def _unique(call: OperatorCall) -> list[Term]:
    x = _strings(call)
    ranks, codes = _run(call, tasks.ranked, [x], (x.value.size,), (None,))
    distinct, *others = all_results(call.with_inputs(ranks.reshape(*x.shape).value), "Unique")
    return [from_codes(codes.take(distinct, 0)), *others]
