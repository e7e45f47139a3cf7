"""Loop fusion: decides which values share a loop, which are stored, and which recomputed.

May import: graph, ops, builders.
"""
