"""What the project adds to Numba: its `njit`, object code, raw memory, vectors and their maths.

May import: layouts.
"""
