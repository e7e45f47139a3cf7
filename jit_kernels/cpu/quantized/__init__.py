"""Products whose weights stay narrow, and tables of bytes.

May import: jit_kernels, layouts, compiler, cpu.
"""
