"""Gradients of Python functions: each is traced, and the differentiation pass does the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import active, builder, current, differentiating
from lstmc.frontend.tracing.modules import Input, call_module, trace_leaves, traced_apart
from lstmc.frontend.tracing.promotion import converted
from lstmc.frontend.tracing.sizes import is_traced_array
from lstmc.frontend.tracing.staging import is_number, is_static, lift, numeric_array, operation
from lstmc.frontend.tracing.tracer import Tracer, traced_like
from lstmc.frontend.tracing.trees import Template
from lstmc.ir import TensorType, Value
from lstmc.ir.types import is_float
from lstmc.passes.autodiff.reverse_mode import linearize
from lstmc.support.arguments import check_call, explained, require_functions

Pullback: TypeAlias = Callable[[Any], tuple[Any, ...]]


@explained
def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `(f(...), gradient)`. See `grad`. With `has_aux` it gives `((value, aux), gradient)`."""
    require_functions(f=f)
    has_aux = bool(has_aux)
    chosen = tuple(argnums) if isinstance(argnums, tuple | list) else (argnums,)
    if not all(type(number) is int for number in chosen):
        raise Error(f"argnums must be an integer or a tuple of them, not {argnums!r}")

    @operation
    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = _positions(chosen, len(args))

        def of_chosen(*varied: Any) -> tuple[Tracer, Any]:
            replaced = dict(zip(positions, varied, strict=True))
            result = f(*(replaced.get(index, arg) for index, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise Error("with has_aux=True the function must return a pair (scalar, auxiliary results)")
            return (_scalar(result[0]), result[1]) if has_aux else (_scalar(result), None)

        (value, aux), pullback = _linearized(of_chosen, [args[position] for position in positions])
        gradients = pullback((1.0, None))
        return (value, aux) if has_aux else value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


@explained
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `f(...)` for the argument `argnums`, or a tuple for several.

    A gradient has the structure and the dtypes of its argument, with None for a leaf that is not a float. With
    `has_aux`, `f` returns `(scalar, aux)` and the result is `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


@explained
def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Pullback]:
    """`f(*args)`, and a function from a cotangent of that result to a tuple of one gradient for each argument.

    The cotangent has the structure of the result. None, for any part of it, means zeros.
    """
    require_functions(f=f)
    if active.frame is not None:
        return operation(_linearized)(lambda *args: trees.map_leaves(_lifted, f(*args)), args)  # type: ignore[no-any-return]
    # The pullback outlives this call, so it keeps a graph and copies of the arguments, and differentiates those.
    saved = trees.map_leaves(_copied, args)
    floats, template = trees.partition(saved, _is_float_leaf)
    inputs = [Input(str(index), TensorType.of(np.asarray(x)), is_number(x)) for index, x in enumerate(floats)]
    try:
        with differentiating():
            traced = trace_leaves(lambda leaves: f(*template.filled(leaves)), inputs)
    except TypeError:
        check_call(f, args, {})
        raise

    def outputs(*args: Any) -> Any:
        given = template.at_holes(trees.flatten(args)[0])
        return call_module(traced.module, dict(zip(traced.module.inputs, given, strict=True)))

    @operation
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return _linearized(outputs, saved)[1](_cotangents(traced.template, cotangent))

    return traced.result(outputs(*saved)), pullback


def _linearized(f: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Pullback]:
    """`vjp` within the current frame. Only the float leaves of `args` are traced; `f` gets the others as they are."""
    home, (floats, template) = current(), trees.partition(tuple(args), _is_float_leaf)
    varied = list(map(lift, floats))

    def on_parameters() -> Any:
        params = [builder().input(str(place), x.type) for place, x in zip(template.places, varied, strict=True)]
        with differentiating():
            return f(*template.filled(traced_like(params, varied)))

    function, captured, rebuild = traced_apart(on_parameters)
    arguments, fixed = [*captured, *(x.value for x in varied)], len(captured)
    values, backward = linearize(home.builder, function, arguments, [False] * fixed + [True] * len(varied))
    outputs, returned = trees.partition(rebuild(values), is_traced_array)

    @operation
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        if not current().sees(home):
            raise Error("this pullback has leaked out of the traced function that made it; call it in there")
        found = backward(b := builder(), list(map(_seed, _cotangents(returned, cotangent), outputs)))[fixed:]
        gradients = [gradient or b.zeros(x.type) for x, gradient in zip(varied, found, strict=True)]
        return tuple(template.holding_only(traced_like(gradients, varied)))

    return returned.filled(outputs), pullback


def _positions(argnums: Sequence[Any], count: int) -> list[int]:
    if missing := [number for number in argnums if not -count <= number < count]:
        raise Error(f"argnums names argument {missing[0]}, but {count} were passed by position; pass it by position")
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise Error(f"argnums {argnums} names an argument twice")
    return positions


def _is_float_leaf(leaf: Any) -> bool:
    if is_static(leaf):
        return False
    return is_float((leaf if isinstance(leaf, Tracer) else numeric_array(leaf, "an argument to differentiate")).dtype)


def _copied(leaf: Any) -> Any:
    return leaf if is_static(leaf) or is_number(leaf) else numeric_array(leaf, "an argument").copy()


def _lifted(leaf: Any) -> Any:
    return leaf if is_static(leaf) else lift(leaf, "a result")


def _scalar(result: Any) -> Tracer:
    if result is None or isinstance(result, tuple | list | dict):
        found, remedy = f"a {type(result).__name__}", "pass has_aux=True for extra results, take a sum, or use vjp"
    elif (x := lift(result, "the result")).ndim == 0 and is_float(x.dtype):
        return x
    else:
        found, remedy = str(x.type), "reduce it with sum or mean, or use vjp" if x.ndim else "convert it with astype"
    raise Error(f"grad needs a function that returns a float scalar, but this one returns {found}; {remedy}")


def _cotangents(result: Template, cotangent: Any) -> list[Any]:
    return result.at_holes(trees.leaves_or_none(result.structure, cotangent, "the cotangent, like the result,"))


def _seed(cotangent: Any, result: Tracer) -> Value | None:
    if cotangent is None or not is_float(result.dtype):
        return None
    seed = lift(cotangent, "a cotangent")
    if not builder().sizes.match_shapes(seed.type.shape, result.type.shape):
        raise Error(f"a cotangent is {seed.type}, but must have the shape of its result, {result.type}")
    return converted(seed, result.dtype)
