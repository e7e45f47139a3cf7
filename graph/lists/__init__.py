"""Python's lists of like items, where a run decides their length or which item is meant.

May import: graph, ops, builders, tracing, numpy_api.
"""
