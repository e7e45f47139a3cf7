"""Records the calls of what a trace does not look into: kernels, host tasks and models.

May import: graph, ops, builders, operators, onnx_import, tracing.
"""
