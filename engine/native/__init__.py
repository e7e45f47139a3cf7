"""Machine code: its content keys, the disk cache, compiling, linking, and calling it from Python.

May import: abi, errors, graph, jit_kernels.
"""
