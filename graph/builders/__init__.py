"""Functions that add an operation to a graph as primitive ops, for the front ends and the passes.

May import: graph, ops.
"""
