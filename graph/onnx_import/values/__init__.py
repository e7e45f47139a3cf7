"""ONNX's sequences, optionals and maps, in terms of the tensors that a graph holds.

May import: graph, ops, builders, format.
"""
