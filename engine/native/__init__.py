"""Machine code: its content keys, the disk cache, compiling, linking, and calling it from Python.

May import: jit_kernels.
"""
