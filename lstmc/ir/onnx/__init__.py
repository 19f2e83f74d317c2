"""A module as an ONNX file."""

from lstmc.ir.onnx.model import save

__all__ = ["save"]
