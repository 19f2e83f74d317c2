"""The table of rules. A rule takes its operator's arguments, with traced values for tensors and for symbolic sizes.

Its results are converted to the types that PyTorch gives, and it is not given the arguments that only choose those.
An operator also needs a rule where the derivative of PyTorch's decomposition is not that of its own formula.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import lift
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.types import DType, as_dtype, is_float, is_integer

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    promotes: bool = False  # whether its tensors are first converted to the type that its result is computed in
    compares: bool = False  # whether its two operands are first converted to their common type in PyTorch
    context: bool = False  # whether it takes a `Context` first
    rows: bool = False  # whether it takes `Rows` as they are, and not joined


@dataclass
class Context:
    """What a rule cannot tell from its arguments."""

    dtype: DType | None = None  # of the operator's first result
    seed: Value | None = None  # for the next random draw


_RULES: dict[Any, Rule] = {}
_COMPLEX_RULES: dict[Any, Rule] = {}


def rule(names: str, table: dict[Any, Rule] = _RULES, **options: bool) -> Callable[[F], F]:
    """For the operators with these names, such as "max", or for one overload, such as "max.dim"."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(names.split(), Rule(function, **options)))
        return function

    return register


def complex_rule(names: str) -> Callable[[F], F]:
    """For these operators where an operand or the result is complex. Such a rule takes a `ComplexCall`."""
    return rule(names, _COMPLEX_RULES)


def is_complex(node: torch.fx.Node) -> bool:
    """Whether a node needs a complex rule."""
    found = [node.meta["val"], *(x.meta["val"] for x in node.all_input_nodes)]
    return node.target is not operator.getitem and any(isinstance(x, torch.Tensor) and x.is_complex() for x in found)


@functools.cache
def rule_for(target: Any, *, is_complex: bool = False) -> Rule | None:
    table = _COMPLEX_RULES if is_complex else _RULES
    if not isinstance(target, torch._ops.OpOverload):
        return table.get(target.__name__)
    name, _, overload = target._name.removeprefix("aten::").partition(".")
    return None if target._schema.is_mutable else table.get(f"{name}.{overload or 'default'}") or table.get(name)


def our_dtype(dtype: torch.dtype) -> DType:
    """That of the parts, for a complex type."""
    return as_dtype(str(dtype.to_real()).removeprefix("torch."))


def cast(x: Any, dtype: Any) -> Tracer:
    """A tensor, a size or a number as a tensor of this type. As in PyTorch, narrow integers wrap."""
    b, value, dtype = builder(), lift(x).value, as_dtype(dtype)
    if is_float(value.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        value = b.cast(value, "int64")
    return Tracer(b.cast(value, dtype))


def built(recipe: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `frontend.library` as one on traced values."""

    def function(*args: Any, **kwargs: Any) -> Any:
        result = recipe(builder(), *(x.value if isinstance(x, Tracer) else x for x in args), **kwargs)
        return Tracer(result) if isinstance(result, Value) else list(map(Tracer, result))

    return function


def scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


rule("getitem")(operator.getitem)
rule("lstmc::cotangent lstmc::custom_vjp")(NotImplementedError)  # the translation reads these itself
