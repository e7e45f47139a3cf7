"""Linear algebra besides dense products: small matrices, sparse ones, and calls of LAPACK.

May import: jit_kernels, layouts, compiler.
"""
