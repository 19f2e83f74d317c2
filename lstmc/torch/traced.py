"""`lstmc.torch.trace`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lstmc.errors import Error
from lstmc.ir import Builder, Module, Value, ops
from lstmc.ir.building.inlining import inline_module, resized
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.subgraphs import needed_nodes
from lstmc.support.names import numbered
from lstmc.torch import sizes
from lstmc.torch.assumptions import Observer
from lstmc.torch.calls import Call, example_call
from lstmc.torch.capture import BY_VALUES
from lstmc.torch.courses import Pattern
from lstmc.torch.escapes import refuse_changes
from lstmc.torch.exclusion import alone
from lstmc.torch.execution import CompiledTrace
from lstmc.torch.ranges import size_limits
from lstmc.torch.reference import copies, depends_on_strides, observe
from lstmc.torch.sizes import FreeSize, Trace
from lstmc.torch.translation import Translation, constant


def trace(module: torch.nn.Module, example_inputs: Any, *, max_length: int | None = None) -> Module:
    """The module as an `lstmc.Module`, with its present parameters as constants.

    example_inputs: a tensor, a tuple of `forward`'s arguments, or a dict of them by name.
    max_length: up to which length a Python loop is checked, and may then run. None means 4096, or four times the
        example's length if that is more.

    The inputs are named after `forward`'s arguments. A size is symbolic within the range in which the module has taken
    the course that was traced, and otherwise it is the example's. A tensor that the module keeps from call to call
    is an input too, and the output with "next_" before that name gives its new value.
    """
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise Error(f"max_length must be a positive integer or None, not {max_length!r}")
    with alone(math.inf):
        return _traced(example_call(module, example_inputs), max_length)


def _traced(call: Call, max_length: int | None) -> Module:
    call.require_cpu()
    call = _with_state(call)
    # So that the trace shows where gradients stop, for `lstmc.grad`.
    for place, x in enumerate(call.tensors[: call.argument_count]):
        if x.is_floating_point() and not x.is_inference():
            call.tensors[place] = x.detach().requires_grad_()
    observe(call, observer := Observer(has_sizes=False))
    call = call.assuming(observer.answers())
    free = {} if depends_on_strides(call) else sizes.free_sizes(call)
    refuse_changes(call, sizes.trial_sizes(free))
    choices = [free, *({name: size for name, size in free.items() if name != fixed} for fixed in free)]
    with sizes.tracing():
        for choice in filter(None, choices):
            guess = sizes.general_trace(call, choice)
            if guess and (limits := _limits(call, guess, choice, max_length)) is not None:
                return _with_constants(call, guess.translation, limits)
        exact = Trace.exact(call)
        traced = _with_constants(call, exact.translation, [])
        CompiledTrace(exact, None, 1).checked(call, call.tensors)
    return traced


def _with_state(call: Call) -> Call:
    """The second call, if the first one creates a state that later ones replace, as where `self.h` starts as None."""
    try:
        with sizes.tracing():
            outputs, layout = call.run(copies(call.tensors)[1], is_recorded=True)
            second = call.following([x.detach() for x in outputs], layout)
            later = second.run(copies(second.tensors)[1], is_recorded=True)[1]
    except Exception:  # tracing explains a failure better
        return call
    if len(second.tensors) > len(call.tensors):
        return second if len(second.successors(later)) > len(call.successors(layout)) else call
    if second.kind != call.kind and Pattern(layout.course, [], {}).departure(later.course, call.shapes):
        raise Error(
            f"{type(call.module).__name__} reads and changes an attribute that is not a tensor, such as a counter, "
            "which a traced module cannot carry; call eval(), hold it in a tensor, or use lstmc.torch.compile"
        )
    return call


def _refuse_branches(call: Call) -> None:
    """A traced module has one path. It can keep an assertion, whose other side is an error anyway."""
    for line, found in call.answers:
        opposite = tuple((x, tuple(not y for y in found) if x == line else own) for x, own in call.answers)
        if not all(type(answer) is bool for answer in found) or sizes.runs(call.assuming(opposite), {}):
            raise Error(f"{line}: {BY_VALUES}")


def _limits(call: Call, guess: Trace, free: Mapping[str, FreeSize], max_length: int | None) -> list[Constraint] | None:
    """Those of a guess that agrees with PyTorch at the example, and at sizes near those of its traces."""
    executable = CompiledTrace(guess, None, 1)
    near = {axis: size.size + 3 * size.stride for size in free.values() for axis in size.axes}
    try:
        for trial in ({}, near):
            executable.checked(call, sizes.resized(call.tensors, trial))
        return [limit for name in free for limit in size_limits(call, executable, free, name, max_length)]
    except Error:
        return None


def _sources(module: Module, results: Sequence[Value]) -> set[int]:
    """The places of the inputs whose values these results depend on."""
    read = {*results, *(x for node in needed_nodes(module.main, results) for x in node.operands)}
    return {place for place, param in enumerate(module.main.params) if param in read}


def _carried(call: Call, translation: Translation, wanted: Sequence[int]) -> dict[int, int]:
    """The state that the `wanted` outputs depend on, now or at a later call, with the outputs that renew it."""
    module, count = translation.module, len(translation.layout.differentiable)
    renewed = {place: count + i for i, place in enumerate(translation.written)} | call.successors(translation.layout)
    carried: dict[int, int] = {}
    while True:
        read = _sources(module, [module.main.results[i] for i in (*wanted, *carried.values())])
        if not (new := sorted(x for x in read & renewed.keys() if x >= call.argument_count and x not in carried)):
            return carried
        for place in new:
            output = renewed[place]
            if output is None or module.main.results[output].type != module.main.params[place].type:
                raise Error(
                    f"forward both reads and changes {call.names()[place]!r}, whose size or type does not stay the "
                    "same; pass the state in and return it, or use lstmc.torch.compile"
                )
            carried[place] = output


def _with_constants(call: Call, translation: Translation, limits: Sequence[Constraint]) -> Module:
    module, names, guard = translation.module, call.names(), translation.layout.guard_place
    outputs = {name: place for place, name in enumerate(translation.layout.result_names())}
    carried = _carried(call, translation, [*outputs.values(), *([] if guard is None else [guard])])
    outputs |= {f"next_{names[place]}": output for place, output in carried.items()}
    constants = set(range(call.argument_count, len(call.tensors))) - carried.keys()
    if guard is not None and not _sources(module, [module.main.results[guard]]) <= constants:
        _refuse_branches(call)
    b, symbols, arguments = Builder(), _symbol_names(module), []
    for place, param in enumerate(module.main.params):
        if place in constants:
            arguments.append(constant(b, call.tensors[place], names[place]))
        elif place < len(call.tensors):
            arguments.append(b.input(names[place], resized(param.type, symbols)))
        else:  # a negative seed would hold every draw still
            arguments.append(b.and_(b.input("seed", param.type), 2**62 - 1))
    for limit in limits:
        if (name := dims.symbol_name(limit.left)) in symbols:
            b.sizes.require(replace(limit, left=symbols[name]))
    results = inline_module(b, module, arguments)
    if guard is not None:
        message = f"{', '.join(dict(call.answers))}: a value that Python read here is not as it was in the trace"
        results = [b.check(results[guard], x, message=message) for x in results]
    return dce(b.module({name: results[place] for name, place in outputs.items()}))


def _symbol_names(module: Module) -> dict[str, Dim]:
    """T for a size that a loop runs over, and B for the others, with numbers for a second and a third."""
    lengths = {name for node in module.walk() if node.op in ops.LOOPS for name in dims.symbols(node.attrs["length"])}
    loops, others = numbered("T"), numbered("B")
    return {name: dims.symbol(next(loops if name in lengths else others)) for name in module.symbols}
