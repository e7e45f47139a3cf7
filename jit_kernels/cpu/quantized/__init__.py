"""Products whose weights stay narrow.

May import: jit_kernels, layouts, compiler, cpu.
"""
