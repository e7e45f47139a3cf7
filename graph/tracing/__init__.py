"""The front end for Python: runs a function on stand-ins for its arrays, and records a graph.

May import: abi, errors, graph, ops, builders, format, operators, onnx_import.
"""
