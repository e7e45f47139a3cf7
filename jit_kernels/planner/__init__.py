"""The memory planner: offsets for buffers with known lifetimes. It knows nothing of graphs.

May import: layouts, compiler.
"""
