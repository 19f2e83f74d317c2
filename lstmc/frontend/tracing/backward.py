"""`checkpoint` and `custom_vjp`: functions with the usual values, and another backward pass."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import TraceFrame, active, builder, current, entered
from lstmc.frontend.tracing.modules import traced_apart
from lstmc.frontend.tracing.promotion import converted
from lstmc.frontend.tracing.staging import is_static, lift, operation
from lstmc.frontend.tracing.tracer import Tracer, traced_like
from lstmc.ir import Value, ops
from lstmc.ir.types import is_float
from lstmc.support.arguments import check_call, explained, function_name, require_functions, signature_of


@explained
def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose gradient keeps only its arguments from the forward pass, and computes everything else again."""
    require_functions(f=f)

    @operation
    @functools.wraps(f, updated=())
    def staged(*args: Any, **kwargs: Any) -> Any:
        body, captured, rebuild = traced_apart(lambda: f(*args, **kwargs))
        return rebuild(builder().emit(ops.CHECKPOINT, captured, {"body": body}))

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return (f if active.frame is None else staged)(*args, **kwargs)

    return checkpointed


@operation
def _without_gradient(compute: Callable[[], Any]) -> Any:
    """What `compute` gives, marked so that a derivative that would need its rule is refused."""
    function, captured, rebuild = traced_apart(compute)
    b, body = builder(), builder().detached()
    results = b.inline(function, captured)
    outputs, closed = ([x for x in values if is_float(x.dtype)] for values in (results, captured))
    params = [body.input("", x.type) for x in (*outputs, *closed)]
    attrs = {"outputs": len(outputs), "inputs": 0, "closed": len(closed), "body": body.function(params[: len(outputs)])}
    marked = dict(zip(outputs, b.emit(ops.CUSTOM_VJP, [*outputs, *closed], attrs) if outputs else (), strict=True))
    return rebuild([marked.get(x, x) for x in results])


@explained
def custom_vjp(f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVJP:
    """`f`, with the gradient that `.defvjp(fwd, bwd)` then gives it.

    `fwd(*args)` returns `(result, residuals)`. `bwd(residuals, cotangent)` returns a tuple of one gradient for each
    argument, where None means zeros. The arguments in `nondiff_argnums` have none, and `bwd` takes them first.
    """
    require_functions(f=f)
    if not isinstance(nondiff_argnums, tuple | list) or not all(type(n) is int and n >= 0 for n in nondiff_argnums):
        raise Error(f"nondiff_argnums must be a tuple of positions, not {nondiff_argnums!r}")
    return CustomVJP(f, sorted(set(nondiff_argnums)))


class CustomVJP:
    """A function with a user's own gradient rule, as `lstmc.custom_vjp` makes it."""

    def __init__(self, f: Callable[..., Any], fixed: Sequence[int]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._fixed = f, fixed
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        require_functions(fwd=fwd, bwd=bwd)
        self._rules = fwd, bwd

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A rule usually calls the function itself. Only a further derivative needs the rule for that call too.
        if active.frame is None:
            return self._f(*args, **kwargs)
        if active.open_rules.count(self) >= max(active.derivatives, 1):
            return _without_gradient(lambda: self._f(*args, **kwargs))
        check_call(self._f, args, kwargs)
        call = signature_of(self._f).bind(*args, **kwargs)
        call.apply_defaults()
        if call.kwargs or max(self._fixed, default=-1) >= len(call.args):
            raise self._error("must take all its arguments, and those in nondiff_argnums, by position")
        outer, active.open_rules = active.open_rules, (*active.open_rules, self)
        try:
            return self._staged(call.args)
        finally:
            active.open_rules = outer

    def _error(self, complaint: str) -> Error:
        return Error(f"the custom_vjp function {function_name(self._f)} {complaint}")

    @operation
    def _staged(self, args: tuple[Any, ...]) -> Any:
        if self._rules is None:
            raise self._error("has no rules yet; give them with .defvjp(fwd, bwd)")
        (fwd, bwd), b = self._rules, builder()
        fixed = [args[position] for position in self._fixed]
        free = tuple(x for position, x in enumerate(args) if position not in self._fixed)
        inputs = trees.partition(free, _is_float_array)[0]
        forward, captured, rebuild = traced_apart(lambda: self._forward(fwd, self._as_parameters(args)))
        result, residuals = rebuild(b.inline(forward, [*captured, *(x.value for x in inputs)]))
        outputs, template = trees.partition(result, _is_float_array)
        closed = [x for x in captured if is_float(x.dtype)]
        passed = [x.value for x in (*outputs, *inputs)]

        with entered(TraceFrame(b.nested(), current())) as inner:
            params = [inner.input("", x.type) for x in (*passed, *closed)]
            cotangent = template.holding_only(map(Tracer, params[: len(outputs)]))
            check_call(bwd, (*fixed, residuals, cotangent), {})
            gradients = self._gradients(free, bwd(*fixed, residuals, cotangent))
            backward = inner.function([*params[: len(outputs)], *gradients])
        # A builder puts what it captures first, and the op takes that last.
        body, operands = b.detached(), [*passed, *closed, *inner.captured]
        ordered = [body.input("", x.type) for x in operands]
        terms = body.inline(backward, [*ordered[len(params) :], *ordered[: len(params)]])
        counts = {"outputs": len(outputs), "inputs": len(inputs), "closed": len(closed)}
        values = b.emit(ops.CUSTOM_VJP, operands, {**counts, "body": body.function(terms)})
        return template.filled(traced_like(values[: len(outputs)], outputs))

    def _as_parameters(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """With a new value for each float that has a gradient, so that whatever else `fwd` reads is captured."""

        def parameter(x: Any) -> Any:
            return x.standing_as(builder().input("", x.type)) if _is_float_array(x) else x

        return tuple(x if place in self._fixed else trees.map_leaves(parameter, x) for place, x in enumerate(args))

    def _forward(self, fwd: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any]:
        check_call(fwd, args, {})
        pair = fwd(*args)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise self._error("needs a fwd that returns a pair (result, residuals); the residuals may be None")
        result = pair[0] if active.derivatives else self._f(*args)
        return trees.map_leaves(lambda x: x if is_static(x) else lift(x, "a result"), result), pair[1]

    def _gradients(self, free: tuple[Any, ...], given: Any) -> list[Value]:
        if not isinstance(given, tuple | list) or len(given) != len(free):
            raise self._error(f"needs a bwd that returns a tuple of {len(free)}: a gradient or None for each argument")
        b, (inputs, template), gradients = builder(), trees.partition(free, _is_float_array), []
        terms = template.at_holes(trees.leaves_or_none(template.structure, tuple(given), "what bwd returns"))
        for x, leaf in zip(inputs, terms, strict=True):
            term = Tracer(b.zeros(x.type)) if leaf is None else lift(leaf, "a gradient from bwd")
            if not b.sizes.match_shapes(term.type.shape, x.type.shape):
                raise self._error(f"has an argument of type {x.type}, for which bwd returns {term.type}")
            gradients.append(converted(term, x.dtype))
        return gradients


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and is_float(leaf.dtype)
