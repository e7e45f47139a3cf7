"""A strict stand-in for the CUDA driver and cuBLASLt, which runs kernels on Numba's simulator.

It defers all work until something waits for it, poisons new memory, and checks limits, bounds,
alignment and which device touches what. So a missing wait gives a wrong answer, as on a GPU.

May import: jit_kernels, native.
"""
