"""The executables of ONNX models, with their state between calls and their non-numeric values.

May import: graph, native, store, runtime, variants, reports, api.
"""
