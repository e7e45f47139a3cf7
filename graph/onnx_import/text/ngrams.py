"""TfIdfVectorizer, which counts the n-grams of a pool in each row of tokens.

The pool is a trie with a sorted table for each depth, so an n-gram takes n binary searches.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ....base.dtypes import STRING_CODE
from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ..ml.encoders import positions_in
from ..ml.operands import expect, fixed, listed
from ..operators.conversion import OperatorCall, converts

# Each length and each skip has tasks of its own.
_MOST_PATTERNS = 256


@converts("TfIdfVectorizer", as_stored=True)
def _count_ngrams(call: OperatorCall) -> Term:
    graph, x = call.graph, Term(call.graph, call.tensor(0))
    graph.require(int(x.rank <= 2), "expected at most 2 axes, got {}", x.rank)
    rows, length = (1, 1, *x.shape)[-2:]
    columns = listed(call, "ngram_indexes", np.int64)
    expect(call, columns.size and columns.min() >= 0, "ngram_indexes of at least 0")
    width = int(columns.max()) + 1
    counts = Term.number(graph, 0, np.float32).expand(rows * width)
    starts = Term.positions(graph, rows, 0, 2) * width
    for found in _columns_found(call, x.reshape(rows, length), columns):
        hits = (found >= 0).cast(np.float32)
        counts = counts.then(ops.Scatter(0, "add"), starts + found.apply("maximum", 0), hits)
    counts, mode = counts.reshape(*x.shape[:-1], width), call.choice("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = counts.apply("minimum", 1)
    weights = listed(call, "weights", np.float32, 0, len(columns))
    if mode == "TF" or not weights.size:
        return counts
    by_column = np.zeros(width, np.float32)
    by_column[columns] = weights
    if not np.array_equal(by_column[columns], weights, equal_nan=True):
        raise call.unsupported("n-grams that share a column and differ in weight")
    return counts * fixed(call, by_column)


def _columns_found(call: OperatorCall, x: Term, columns: np.ndarray) -> Iterator[Term]:
    """Yields for each length and skip the column of the n-gram that starts at each token, or -1."""
    if x.dtype == STRING_CODE:
        pool = np.array(call.attribute("pool_strings"), object)
    else:
        pool, x = listed(call, "pool_int64s", np.int64), x.cast(np.int64)
    words, pool = np.unique(pool, return_inverse=True)
    tokens, base = positions_in(call, words, x), len(words) + 1
    least, most = call.attribute("min_gram_length"), call.attribute("max_gram_length")
    steps = range(1, call.attribute("max_skip_count") + 2)
    bounds = [*call.attribute("ngram_counts"), len(pool)]
    expect(call, 0 < least <= most < len(bounds) and steps, "gram lengths that the pool has")
    if most * len(steps) > _MOST_PATTERNS:
        raise call.unsupported(f"more than {_MOST_PATTERNS} pairs of a length and a skip")
    for n, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
        grams = pool[start:stop].reshape(-1, n)
        own, columns = np.split(columns, [len(grams)])
        expect(call, len(own) == len(grams), "one of ngram_indexes for each n-gram of the pool")
        if not (least <= n <= most and len(grams)):
            continue
        # A prefix is numbered by its position among the distinct ones of its length.
        prefixes, levels = grams[:, 0], []
        for following in grams.T[1:]:
            keys, prefixes = np.unique(prefixes * base + following, return_inverse=True)
            levels.append(keys)
        table = np.full(len(levels[-1]) + 1 if levels else base, -1)
        table[prefixes] = own
        for step in steps if levels else [1]:
            count = sym.maximum(tokens.shape[1] - (n - 1) * step, 0)
            found = tokens.narrow(1, 0, count)
            for depth, keys in enumerate(levels, 1):
                first = sym.minimum(depth * step, tokens.shape[1])
                found = positions_in(call, keys, found * base + tokens.narrow(1, first, count))
            yield fixed(call, table).take(found, 0)
