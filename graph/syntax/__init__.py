"""Python's source, rewritten in two ways: with hooks for the tracer, and as a driver of regions.

May import: graph.
"""
