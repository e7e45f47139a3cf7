"""Decides which values share a loop, which are stored, and which are computed again.

May import: graph, ops, builders.
"""
