"""The stand-ins that a function runs on while it is traced, and the branches and loops of a trace.

May import: graph, ops, builders.
"""
