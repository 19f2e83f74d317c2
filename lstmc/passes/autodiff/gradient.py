"""Differentiation as a pass."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable

from lstmc.errors import Error, suggestion
from lstmc.ir import Module
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.calling.signature import name_list
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.types import is_float
from lstmc.passes.autodiff.reverse_mode import linearize
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.inline import CALLS, dissolved
from lstmc.passes.registry import register
from lstmc.passes.reroll import reroll
from lstmc.support.arguments import explained
from lstmc.support.concurrency import compiling


@register("gradient")
@explained
@compiling()
def gradient(module: Module, wrt: str | Iterable[str] | None = None) -> Module:
    """Add the backward pass: an input `seed_<output>` for each float output, and an output `grad_<input>`.

    `grad_x` is the gradient for `x` of the sum of all `seed * output`. `wrt` names the inputs to differentiate
    for, by default every float input. A new name that is taken, as in a second differentiation, gains a
    suffix: `_2`, `_3` and so on. The old outputs stay, though their rounding may change as in `batch`.
    """
    b = builder_for(module)
    names = _checked_names(module, wrt)
    # Unrolled steps become a loop first, so that their weight gradients become one product.
    main = dce(dissolved(reroll(module), CALLS)).main
    arguments = parameters_like(b, main)
    results, pullback = linearize(b, main, arguments, [param.name in names for param in main.params])

    outputs = module.named(results)
    inputs = dict(zip(module.inputs, arguments, strict=True))
    seeds = {}
    for name, result in outputs.items():
        if is_float(result.dtype):
            seed = _unused(f"seed_{name}", inputs)
            seeds[name] = inputs[seed] = b.input(seed, result.type)
    gradients = dict(zip(module.inputs, pullback(b, [seeds.get(name) for name in outputs]), strict=True))
    for name in names:
        outputs[_unused(f"grad_{name}", outputs)] = gradients[name] or b.zeros(inputs[name].type)
    return dce(b.module(outputs))


def _checked_names(module: Module, wrt: str | Iterable[str] | None) -> dict[str, None]:
    inputs = module.inputs
    if wrt is None:
        return dict.fromkeys(name for name, tensor in inputs.items() if is_float(tensor.dtype))
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    for name in names:
        if not isinstance(name, str) or name not in inputs:
            raise Error(
                f"wrt names {name!r}{suggestion(name, inputs)}, but the model takes {name_list(list(inputs))}; "
                "lstmc.load(..., trainable=[name]) makes an initializer an input"
            )
        if not is_float(inputs[name].dtype):
            raise Error(f"input {name!r} is {inputs[name]}, and only floats have gradients; leave it out of wrt")
    return dict.fromkeys(names)


def _unused(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)
