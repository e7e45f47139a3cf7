"""Records the calls of what a trace does not look into: kernels, host tasks and models.

May import: abi, errors, graph, ops, builders, format, operators, onnx_import, tracing.
"""
