"""The front end for Python: a pure tracer, which runs converted code on stand-ins.

Its world is closed. It runs only what `known.py` lists and functions that it can convert, and never
touches the user's objects: reads of them become guards, and writes go into a log that each call
applies. Anything else is a graph break, which leaves the statement to Python.

May import: graph, ops, builders, tracing, calls, numpy_api, lists, libraries, syntax.
"""
