"""ONNX's operators. Importing these modules fills the registry."""

from lstmc.frontend.onnx.ops import (  # noqa: F401
    branches,
    control,
    convolution,
    elementwise,
    fused,
    indexing,
    linear,
    loop,
    movement,
    normalization,
    quantised,
    recurrent,
    reductions,
    requantised,
    resizing,
    sequences,
    signal,
    sources,
)
from lstmc.frontend.onnx.registry import OPERATORS, Operator

__all__ = ["OPERATORS"]

_DEFINED_AS_FUNCTIONS = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)
OPERATORS.update(dict.fromkeys(_DEFINED_AS_FUNCTIONS, Operator(None)))
