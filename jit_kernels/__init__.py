"""Everything that Numba compiles.

Importing Numba takes longer than loading every kernel from the cache, so only `layouts`, which
does without it, is imported before something has to be compiled.

May import: no other folder.
"""
