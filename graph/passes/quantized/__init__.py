"""Finds quantised weights before constant folding widens them, and keeps activations in bytes.

May import: graph, ops, builders.
"""
