"""Random operators, from one seed that is an input of the module.

Each draw adds one to the seed, so the steps of a loop stay alike. With a negative seed every draw gives `STILL`,
which lets a random module be compared with PyTorch.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import random
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import dimensions
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import TensorType, Value
from lstmc.ir.types import FLOAT32
from lstmc.torch.operators.movement import with_gradient_to
from lstmc.torch.operators.table import Context, built, rule

STILL = 0.0625


def _next_key(context: Context) -> Value:
    b = builder()
    context.seed = b.add(context.seed or b.input("seed", TensorType((), "int64")), 1)
    return random.seeded(b, context.seed)


def _or_still(context: Context, drawn: Any) -> Any:
    assert context.seed
    return ops.where(Tracer(context.seed) < 0, STILL, drawn)


def _draw(context: Context, size: Any, dtype: Any = FLOAT32, *, normal: bool = False) -> Any:
    distribution = built(random.normal if normal else random.uniform)
    return _or_still(context, distribution(_next_key(context), tuple(dimensions(size, "a size")), dtype))


@rule("native_dropout", context=True)
def _dropout_and_mask(context: Context, x: Any, rate: float, training: bool | None) -> Any:
    if training is False or not rate:
        return x, ops.ones(x.shape, bool)
    kept = _draw(context, x.shape) < 1 - rate
    return ops.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0), kept


rule("rand.default", context=True)(lambda context, size: _draw(context, size, context.dtype))
rule("rand_like", context=True)(lambda context, x: _draw(context, x.shape, context.dtype))
rule("randn.default", context=True)(lambda context, size: _draw(context, size, normal=True))
rule("randn_like", context=True)(lambda context, x: _draw(context, x.shape, normal=True))
rule("bernoulli", context=True)(lambda context, x, p=None: _draw(context, x.shape) < (x if p is None else p))
rule("uniform", context=True)(lambda context, x, low=0, high=1: low + (high - low) * _draw(context, x.shape))
rule("normal_functional", context=True)(
    lambda context, x, mean=0, std=1: mean + std * _draw(context, x.shape, normal=True)
)


@rule("normal.Tensor_float normal.Tensor_Tensor normal.float_Tensor", context=True)
def _normal(context: Context, mean: Any, std: Any = 1) -> Any:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    return ops.stop_gradient(mean + std * _draw(context, (mean + std).shape, normal=True))


def _waiting_times(context: Context, size: Any) -> Any:
    """Exponential, and never zero, as Gumbel noise is their logarithm."""
    return -ops.log1p(-ops.maximum(_draw(context, size), 2.0**-25))


rule("exponential", context=True)(lambda context, x, rate=1: _waiting_times(context, x.shape) / rate)


@rule("multinomial", context=True)
def _categories(context: Context, weights: Any, count: int, replacement: bool = False) -> Any:
    """Each category waits for a time whose rate is its weight, and the first to arrive is drawn."""
    if count != 1 and not replacement:
        raise Error("it draws one sample, or several with replacement=True")
    b, totals = builder(), ops.sum(weights, -1, keepdims=True)
    valid = ops.all((weights >= 0) & (totals > 0) & ops.isfinite(totals))
    message = f"{b.origin}: the weights of multinomial must be finite and not negative, with a sum above zero"
    rates = Tracer(b.check(valid.value, weights.value, message=message))[..., None, :]
    return ops.argmax(rates / _waiting_times(context, (*weights.shape[:-1], count, weights.shape[-1])), -1)


def _log_gamma(context: Context, concentration: Any) -> Any:
    return built(random.log_gamma)(_next_key(context), ops.stop_gradient(concentration))


@rule("_standard_gamma", context=True)
def _gamma(context: Context, concentration: Any) -> Any:
    """As in PyTorch, a draw is never less than the smallest normal number."""
    drawn = ops.maximum(ops.exp(_log_gamma(context, concentration)), float(np.finfo(concentration.dtype).tiny))
    slope = _or_still(context, built(random.gamma_slope)(ops.stop_gradient(concentration), drawn))
    return with_gradient_to(_or_still(context, drawn), concentration * slope)


@rule("_sample_dirichlet", context=True)
def _dirichlet(context: Context, concentration: Any) -> Any:
    limits = np.finfo(concentration.dtype)
    drawn = ops.softmax(_log_gamma(context, concentration), -1)
    return _or_still(context, ops.clip(drawn, float(limits.tiny), 1 - float(limits.epsneg)))


@rule("_dirichlet_grad", context=True)
def _dirichlet_slope(context: Context, x: Any, concentration: Any, total: Any) -> Any:
    """A Dirichlet draw is gamma draws over their sum. That sum is independent of it, so it can be drawn afterwards.

    The gradient then has the mean of PyTorch's, which needs the derivative of the incomplete beta function.
    """
    scale = ops.maximum(ops.exp(_log_gamma(context, total)), 1e-200)
    return _or_still(context, built(random.gamma_slope)(concentration, x * scale) / scale)


@rule("poisson", context=True)
def _poisson(context: Context, rate: Any) -> Any:
    b = builder()
    rate = b.check((rate >= 0).value, rate.value, message=f"{b.origin}: a Poisson rate must not be negative or NaN")
    return _or_still(context, built(random.poisson)(_next_key(context), b.stop_gradient(rate)))


@rule("cauchy", context=True)
def _cauchy(context: Context, x: Any, median: float = 0, sigma: float = 1) -> Any:
    return _or_still(context, median + sigma * ops.tan(math.pi * (_draw(context, x.shape) - 0.5)))
