"""Argument blocks, and the CPU's vector width: what the engine and the kernels must agree on.

This is pure Python, and imports no Numba.

May import: no other folder.
"""
