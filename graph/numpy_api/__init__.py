"""NumPy's functions, operators and methods on stand-ins. Importing a module registers its own.

May import: graph, ops, builders, tracing.
"""

from . import (  # noqa: F401
    creation,
    fft,
    joining,
    linalg,
    methods,
    mixed_operators,
    networks,
    numerics,
    products,
    selection,
    statistics,
    ufunc_methods,
)
