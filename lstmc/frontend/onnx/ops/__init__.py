"""ONNX's operators. Importing these modules fills the registry."""

from lstmc.frontend.onnx.ops import (  # noqa: F401
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    loop,
    movement,
    normalization,
    recurrent,
    reductions,
    sources,
)
from lstmc.frontend.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
