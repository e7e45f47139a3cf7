"""Matmuls whose weights stay quantised, and lookup tables of bytes.

May import: jit_kernels, layouts, compiler, cpu.
"""
