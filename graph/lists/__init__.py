"""Stand-ins for lists of like items, where a run decides their length or the index.

May import: graph, ops, builders, tracing, numpy_api.
"""
