"""A module as an ONNX file."""
