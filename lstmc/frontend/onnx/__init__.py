"""The ONNX importer. `ops/` holds one function for each operator, and `graph` applies them."""

from lstmc.frontend.onnx.model import import_model, obstacles
from lstmc.frontend.onnx.survey import Summary, summarize, unsupported

__all__ = ["Summary", "import_model", "obstacles", "summarize", "unsupported"]
