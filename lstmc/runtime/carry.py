"""The pairing of state inputs with the outputs that feed them, for streams and for exported code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lstmc.errors import Error, suggestion
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.signature import name_list
from lstmc.ir.sizes import Sizes

if TYPE_CHECKING:
    from lstmc.ir import Module


def checked_carry(module: Module | Outline, carry: Mapping[str, str]) -> dict[str, str]:
    """`carry`, if each output could have the type of its input. Symbolic sizes are compared at run time."""
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
        raise Error(f"carry must map input names to output names, as in {{'state': 'new_state'}}, not {carry!r}")
    inputs, outputs = module.inputs, module.outputs
    sizes = Sizes(module.constraints, unify=True)
    for name, source in carry.items():
        for kind, given, known in (("input", name, inputs), ("output", source, outputs)):
            if given not in known:
                raise Error(
                    f"carry names the {kind} {given!r}, but there is none{suggestion(given, known)}; "
                    f"the model's {kind}s are {name_list(list(known))}"
                )
        if not set(module.found).isdisjoint(outputs[source].symbols):
            raise Error(f"the data decides the size of {source!r}, but a state must keep its shape; pad it")
        if not sizes.match_types(inputs[name], outputs[source]):
            raise Error(
                f"the output {source!r} is {outputs[source]}, so it cannot feed the input {name!r}, "
                f"which is {inputs[name]}; carry pairs an input with an output of the same type"
            )
    if len(set(carry.values())) < len(carry):
        raise Error("carry names one output twice; each output can feed only one input")
    return dict(carry)
