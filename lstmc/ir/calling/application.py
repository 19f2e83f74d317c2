"""Calling a module like a function: on arrays, or on values of another graph that is being built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature, name_list
from lstmc.ir.graph import Graph


def apply_module(module: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Interpret the module, unless an argument takes the call over with `__apply_module__`, as traced values do."""
    signature, inputs = Signature.of(module), _named_inputs(list(module.inputs), args, kwargs)
    signature.check_names(inputs)
    if handler := next(filter(None, map(_handler, inputs.values())), None):
        results = handler(module, inputs)
    else:
        arrays, sizes = signature.bind(inputs)
        evaluator = Evaluator(sizes, constraints=module.constraints)
        results = [np.array(x, order="C") for x in evaluator.function(module.main, list(arrays.values()))]
    return results[0] if len(results) == 1 else module.named(results)


def _handler(argument: Any) -> Callable[[Graph, Mapping[str, Any]], Sequence[Any]] | None:
    if isinstance(argument, list | tuple):
        return next(filter(None, map(_handler, argument)), None)
    return getattr(argument, "__apply_module__", None)


def _named_inputs(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by input name. A container stands for the inputs `name.key`, undoing what tracing does to it."""
    known = set(names)
    inputs: dict[str, Any] = {}

    def leaves(name: str, argument: Any) -> Iterator[tuple[str, Any]]:
        if name in known or not isinstance(argument, Mapping | list | tuple):
            yield name, argument
            return
        for key, item in argument.items() if isinstance(argument, Mapping) else enumerate(argument):
            yield from leaves(f"{name}.{key}" if name else str(key), item)

    def assign(name: str, argument: Any) -> None:
        for path, leaf in leaves(name, argument):
            if path in inputs:
                raise Error(f"input {path!r} is given twice")
            inputs[path] = leaf

    unassigned = (name for name in names if name not in inputs)
    for argument in args:
        if (name := next(unassigned, None)) is None:
            raise Error(f"the module is given {len(args)} arguments, but takes {name_list(names)}")
        root = name.partition(".")[0]
        if isinstance(argument, Mapping) and argument.keys() <= known:
            name = ""
        elif isinstance(argument, Mapping | list | tuple) and all(path in known for path, _ in leaves(root, argument)):
            name = root
        assign(name, argument)
    for name, argument in kwargs.items():
        assign(name, argument)
    return inputs
