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
from lstmc.frontend.onnx.registry import OPERATORS, expanded

__all__ = ["OPERATORS"]

expanded(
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
