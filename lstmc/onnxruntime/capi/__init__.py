"""The inner modules of ONNX Runtime that programs import from.

Under `sys.modules["onnxruntime"]`, Python loads these a second time, so they define nothing themselves.
"""

from lstmc.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
