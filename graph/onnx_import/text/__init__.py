"""Converters for the operators that read or make the characters of strings.

May import: graph, ops, builders, format, operators, ml.
"""

# Importing them registers their operators.
from . import ngrams, operators  # noqa: F401
