"""The argument blocks of sparse products, and of calls of LAPACK."""

from ...base.abi import columns

#: `out = matrix @ x`, where `x` and `out` are dense and have `width` columns. `major` has the
#: pointers of CSR or CSC, or the rows of COO, and `minor` the other indices.
#: There are `parts` blocks. With CSC and COO, each but the first sums into its own of `partials`.
SPARSE = columns(
    *("data", "major", "minor", "x", "out", "partials"),
    *("rows", "columns", "entries", "width", "parts"),
)
MOST_LAPACK_ARGUMENTS = 10
