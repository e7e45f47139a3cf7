"""ONNX's operators whose results have sizes that depend on the data."""
