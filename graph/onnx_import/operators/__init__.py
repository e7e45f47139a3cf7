"""A converter for each of ONNX's operators, which `@converts` registers.

May import: errors, graph, ops, builders, passes, format.
"""
