"""The hot path of a call: the entry point, Bind, patching, the replay loop and the thread pool.

May import: layouts, compiler, planner.
"""
