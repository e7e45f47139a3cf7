"""A converter for each of ONNX's operators, which `@converts` registers.

May import: graph, ops, builders, format, values.
"""
