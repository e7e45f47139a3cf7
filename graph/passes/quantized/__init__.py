"""Finds quantised weights and activations before constant folding widens them.

May import: graph, ops, builders.
"""
