"""What ONNX Runtime writes into a model that it optimises and saves, taken apart into the operators that it fused."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

from lstmc.errors import Error
from lstmc.frontend.library import activations, products
from lstmc.frontend.library.arithmetic import total
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.ops.convolution import Kernels, conv
from lstmc.frontend.onnx.ops.linear import Product, gemm
from lstmc.frontend.onnx.ops.normalization import Statistics, layer_normalization, rms_normalization
from lstmc.frontend.onnx.registry import OPERATORS, operator
from lstmc.ir import Value

_fused = functools.partial(operator, widen=True)

_GemmActivation = Literal[
    "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"
]
_ConvActivation = Literal["Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Silu", "Tanh"]

# What `activation_params` holds.
_CONV_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}

_SKIP_EPSILON = 9.999999960041972e-13  # 1e-12 as a float32 attribute


@_fused("com.microsoft.FusedGemm")
def fused_gemm(
    b: OnnxBuilder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    product: Product,
    beta: float = 1.0,
    activation: _GemmActivation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Any:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(b, left, right, bias, product=product, beta=beta)
    return OPERATORS[activation](b, y, **{name: x for name, x in parameters.items() if x is not None})


@_fused("com.microsoft.FusedConv")
def fused_conv(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    windows: Kernels,
    activation: _ConvActivation = "",  # type: ignore[assignment]
    activation_params: Sequence[float] = (),
) -> Any:
    y = total(b, conv(b, x, weight, bias, windows=windows), residual)
    names = _CONV_PARAMETERS.get(activation, ())
    if len(activation_params) != len(names):
        raise Error(f"activation_params has {len(activation_params)} values, but its activation takes {len(names)}")
    function = OPERATORS[{"": "Identity", "Silu": "Swish"}.get(activation, activation)]
    return function(b, y, **dict(zip(names, activation_params, strict=True)))


@_fused("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: OnnxBuilder, left: Value, right: Value, *, product: Product, transBatchA: int = 0, transBatchB: int = 0
) -> Value:
    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        x = b.move_axis(x, 0, -2) if rows_first else x
        return b.swap_axes(x, -1, -2) if transposed and x.rank > 1 else x

    if product.transA and left.rank > right.rank == 1:
        raise Error("ONNX Runtime gets a transposed matrix times a vector wrong; use the model that it optimised")
    y = products.matmul(b, arranged(left, product.transA, transBatchA), arranged(right, product.transB, transBatchB))
    return y if product.alpha == 1 else b.mul(y, product.alpha)


@_fused("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(b, total(b, x, bias))


@_fused("com.microsoft.FastGelu")
def fast_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(b, total(b, x, bias), "tanh")


@_fused("com.microsoft.QuickGelu")
def quick_gelu(b: OnnxBuilder, x: Value, *, alpha: float = 1.7020000219345093) -> Value:
    return activations.silu(b, x, alpha)


operator("SimplifiedLayerNormalization", standard=False, limits="no saved statistics")(rms_normalization)


@_fused("com.microsoft.SkipLayerNormalization", limits="no saved statistics")
def skip_layer_normalization(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _SKIP_EPSILON,
) -> list[Value | None]:
    summed = total(b, x, skip, bias)
    y, *_ = layer_normalization(b, summed, gamma, beta, statistics=Statistics(epsilon=epsilon))
    return [y, None, None, summed]


@_fused("com.microsoft.SkipSimplifiedLayerNormalization", limits="no saved statistics")
def skip_simplified_layer_normalization(
    b: OnnxBuilder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = _SKIP_EPSILON
) -> list[Value | None]:
    summed = total(b, x, skip, bias)
    return [rms_normalization(b, summed, gamma, statistics=Statistics(epsilon=epsilon)), None, None, summed]
