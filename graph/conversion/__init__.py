"""The front end for Python. It rewrites a function so that each statement decides by value.

Where the operands are concrete the statement is plain Python, and where they are traced it adds to
the graph.

May import: graph, ops, builders, tracing, calls, numpy_api.
"""
