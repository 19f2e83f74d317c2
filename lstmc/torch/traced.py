"""`lstmc.torch.trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lstmc.errors import Error
from lstmc.ir import Builder, Module, ops
from lstmc.ir.building.inlining import inline_module, resized
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.subgraphs import needed_nodes
from lstmc.torch import sizes
from lstmc.torch.calls import Call, example_call
from lstmc.torch.escapes import refuse_changes
from lstmc.torch.execution import CompiledTrace
from lstmc.torch.ranges import size_limits
from lstmc.torch.reference import depends_on_strides
from lstmc.torch.sizes import FreeSize, Trace
from lstmc.torch.translation import Translation, constant


def trace(module: torch.nn.Module, example_inputs: Any, *, max_length: int | None = None) -> Module:
    """The module as an `lstmc.Module`, with its present parameters as constants.

    example_inputs: a tensor, a tuple of `forward`'s arguments, or a dict of them by name.
    max_length: up to which length a Python loop is checked, and may then run. None means 4096, or four times the
        example's length if that is more.

    The inputs are named after `forward`'s arguments. A size is symbolic within the range in which the module has taken
    the course that was traced, and otherwise it is the example's.
    """
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise Error(f"max_length must be a positive integer or None, not {max_length!r}")
    call = example_call(module, example_inputs)
    call.require_cpu()
    # So that the trace shows where gradients stop, for `lstmc.grad`.
    for place, x in enumerate(call.tensors[: call.argument_count]):
        if x.is_floating_point() and not x.is_inference():
            call.tensors[place] = x.detach().requires_grad_()
    free = {} if depends_on_strides(call) else sizes.free_sizes(call)
    refuse_changes(call, sizes.trial_sizes(free))
    choices = [free, *({name: size for name, size in free.items() if name != fixed} for fixed in free)]
    with sizes.tracing():
        for choice in filter(None, choices):
            guess = sizes.general_trace(call, choice)
            if guess and _is_confirmed(call, executable := CompiledTrace(guess, None, 1), choice):
                limits = [x for name in choice for x in size_limits(call, executable, choice, name, max_length)]
                return _with_constants(call, guess.translation, limits)
        exact = Trace.exact(call)
        traced = _with_constants(call, exact.translation, [])
        CompiledTrace(exact, None, 1).checked(call, call.tensors)
    return traced


def _is_confirmed(call: Call, executable: CompiledTrace, free: Mapping[str, FreeSize]) -> bool:
    """Whether a guess agrees with PyTorch at the example, and at sizes near those of its traces."""
    near = {axis: size.size + 3 * size.stride for size in free.values() for axis in size.axes}
    try:
        for trial in ({}, near):
            executable.checked(call, sizes.resized(call.tensors, trial))
    except Error:
        return False
    return True


def _with_constants(call: Call, translation: Translation, limits: Sequence[Constraint]) -> Module:
    module, names, outputs = translation.module, call.names(), translation.layout.result_names()
    returned = module.main.results[: len(outputs)]
    read = {*returned, *(x for node in needed_nodes(module.main, returned) for x in node.operands)}
    changed = {*translation.written, *call.places_of(translation.layout)}
    for place in changed:
        if place >= call.argument_count and module.main.params[place] in read:
            raise Error(
                f"forward both reads and changes {names[place]!r}, but a traced module holds no state; "
                "call eval(), pass the state in and return it, or use lstmc.torch.compile"
            )
    b, symbols, arguments = Builder(), _symbol_names(module), []
    for place, param in enumerate(module.main.params):
        if call.argument_count <= place < len(call.tensors):
            arguments.append(constant(b, call.tensors[place], names[place]))
        elif place < call.argument_count:
            arguments.append(b.input(names[place], resized(param.type, symbols)))
        else:  # a negative seed would hold every draw still
            arguments.append(b.and_(b.input("seed", param.type), 2**62 - 1))
    for limit in limits:
        if (name := dims.symbol_name(limit.left)) in symbols:
            b.sizes.require(replace(limit, left=symbols[name]))
    return dce(b.module(dict(zip(outputs, inline_module(b, module, arguments), strict=False))))


def _symbol_names(module: Module) -> dict[str, Dim]:
    """T for a size that a loop runs over, and B for the others, with numbers for a second and a third."""
    lengths = {name for node in module.walk() if node.op in ops.LOOPS for name in dims.symbols(node.attrs["length"])}
    names: dict[str, Dim] = {}
    for stem in "TB":
        members = [name for name in module.symbols if (name in lengths) == (stem == "T")]
        names |= {name: dims.symbol(stem + (str(i + 1) if i else "")) for i, name in enumerate(members)}
    return names
