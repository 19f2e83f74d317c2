"""Activation functions and losses, each with the slope that PyTorch gives it at its corners."""

from __future__ import annotations

from typing import Any

from lstmc import ops
from lstmc.frontend.library import activations
from lstmc.frontend.tracing.backward import custom_vjp
from lstmc.ir import Builder
from lstmc.torch.operators.movement import checked_positions
from lstmc.torch.operators.table import built, rule, scaled

# The bounds that PyTorch puts on the logarithms of a cross entropy, and on the divisor of its derivative.
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12

_NO_REDUCTION, _MEAN = 0, 1

for _name in ("log_sigmoid", "relu", "sigmoid", "silu", "tanh", "gelu"):
    rule(_name, promotes=True)(getattr(ops, _name))
rule("mish", promotes=True)(built(activations.mish))
rule("leaky_relu _prelu_kernel", promotes=True)(lambda x, slope=0.01: built(activations.leaky_relu)(x, slope))
rule("celu", promotes=True)(lambda x, alpha=1: built(activations.elu)(x, alpha, alpha))


@rule("elu", promotes=True)
def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scaled(built(activations.elu)(x, alpha, 1 / input_scale), scale)


@rule("hardtanh")
def _hard_tanh(x: Any, low: float = -1, high: float = 1) -> Any:
    """Unlike `clamp`, it has a slope of zero at its bounds."""
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@rule("hardsigmoid", promotes=True)
def _hard_sigmoid(x: Any) -> Any:
    return (_hard_tanh(x, -3, 3) + 3) / 6


rule("hardswish", promotes=True)(lambda x: x * _hard_sigmoid(x))


@rule("softplus", promotes=True)
def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    steep = scaled(x, beta)
    return ops.where(steep > threshold, x, scaled(ops.softplus(steep), 1 / beta))


@rule("glu", promotes=True)
def _gated(x: Any, dim: int = -1) -> Any:
    value, gate = ops.split(x, 2, dim)
    return value * ops.sigmoid(gate)


def _logarithms(p: Any) -> list[Any]:
    """Of `p` and of one minus `p`. `ops.log` would look through a sigmoid, and not saturate where PyTorch does."""
    return [ops.maximum(x, _LEAST_LOGARITHM) for x in (built(Builder.log)(p), ops.log1p(-p))]


@custom_vjp
def _cross_entropy(p: Any, target: Any) -> Any:
    positive, negative = _logarithms(p)
    return (target - 1) * negative - target * positive


def _cross_entropy_backward(operands: Any, cotangent: Any) -> Any:
    p, target = operands
    positive, negative = _logarithms(p)
    return cotangent * (p - target) / ops.maximum(p * (1 - p), _LEAST_VARIANCE), cotangent * (negative - positive)


_cross_entropy.defvjp(lambda *operands: (_cross_entropy(*operands), operands), _cross_entropy_backward)


def _reduced(losses: Any, reduction: int) -> Any:
    return losses if reduction == _NO_REDUCTION else ops.mean(losses) if reduction == _MEAN else ops.sum(losses)


@rule("binary_cross_entropy", promotes=True)
def _binary_cross_entropy(p: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    return _reduced(scaled(_cross_entropy(p, target), 1 if weight is None else weight), reduction)


@rule("huber_loss", promotes=True)
def _huber_loss(x: Any, target: Any, reduction: int = _MEAN, delta: float = 1) -> Any:
    slope = ops.clip(x - target, -delta, delta)
    return _reduced(slope * (x - target - slope / 2), reduction)


@rule("smooth_l1_loss", promotes=True)
def _smooth_l1_loss(x: Any, target: Any, reduction: int = _MEAN, beta: float = 1) -> Any:
    return _huber_loss(x, target, reduction, beta) / beta if beta else _reduced(abs(x - target), reduction)


@rule("multi_margin_loss")
def _margin_loss(x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = _MEAN) -> Any:
    x = x if x.ndim else x[None]
    classes = ops.reshape(checked_positions(target, x.shape[-1]), (*x.shape[:-1], 1))
    hinges = ops.relu(margin - ops.take_along_axis(x, classes, -1) + x) ** p
    hinges = hinges if weight is None else hinges * weight[classes]
    losses = ops.mean(ops.where(classes == ops.arange(x.shape[-1]), 0, hinges), -1)
    return _reduced(ops.reshape(losses, target.shape), reduction)


@rule("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Any, target: Any, reduction: int) -> Any:
    """A row of `target` lists classes up to its first negative entry."""
    is_listed = ops.cumsum(target < 0, -1) == 0
    classes = checked_positions(ops.where(is_listed, target, 0), x.shape[-1])
    is_target = ops.any(is_listed[..., None] & (classes[..., None] == ops.arange(x.shape[-1])), -2)
    hinges = ops.relu(1 - ops.take_along_axis(x, classes, -1)[..., None] + x[..., None, :])
    losses = ops.sum(ops.where(is_listed[..., None] & ~is_target[..., None, :], hinges, 0), (-2, -1)) / x.shape[-1]
    return _reduced(losses, reduction), is_target
