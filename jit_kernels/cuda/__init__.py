"""The CUDA kernels, and the host code that submits them.

Each kernel is written over a few primitives, which it is given as `simd`: the intrinsics of
`primitives.py` for a GPU, or the plain Python of `simulated.py` for Numba's simulator. So both
run the same alignment and tiling logic.

May import: layouts, compiler, runtime.
"""
