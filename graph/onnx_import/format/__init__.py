"""Between ONNX's file format and plain Python objects, within limits on what a model may ask for.

May import: graph.
"""
