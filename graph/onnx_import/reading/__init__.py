"""Reads ONNX's file format into plain Python objects, within limits on what a model may ask for.

May import: errors, graph, builders.
"""
