"""Everything that Numba compiles.

Importing Numba takes longer than loading every kernel from the cache, so only `host` and
`arguments`, which do without it, are imported before something has to be compiled.
"""
