"""The CPU's compute and memcpy kernels. Each is `kernel(block, begin, end)`, and returns a status.

May import: layouts, compiler.
"""
