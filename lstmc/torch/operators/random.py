"""Random operators, from one seed that is an input of the module.

Each draw adds one to the seed, so the steps of a loop stay alike. With a negative seed every draw gives `STILL`,
which lets a random module be compared with PyTorch.
"""

from __future__ import annotations

from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import random
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import dimensions
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import TensorType
from lstmc.ir.types import FLOAT32
from lstmc.torch.operators.table import Context, rule

STILL = 0.0625


def _draw(context: Context, size: Any, dtype: Any = FLOAT32, *, normal: bool = False) -> Any:
    b = builder()
    context.seed = seed = b.add(context.seed or b.input("seed", TensorType((), "int64")), 1)
    distribution = random.normal if normal else random.uniform
    drawn = Tracer(distribution(b, random.seeded(b, seed), tuple(dimensions(size, "a size")), dtype))
    return ops.where(Tracer(seed) < 0, STILL, drawn)


@rule("native_dropout", context=True)
def _dropout_and_mask(context: Context, x: Any, rate: float, training: bool | None) -> Any:
    if training is False or not rate:
        return x, ops.ones(x.shape, bool)
    kept = _draw(context, x.shape) < 1 - rate
    return ops.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0), kept


rule("dropout", context=True)(lambda context, x, rate, training: _dropout_and_mask(context, x, rate, training)[0])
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
