"""PyTorch's modules as ONNX models, and the executable that is called as its module is.

May import: graph, native, variants, reports, api, models.
"""
