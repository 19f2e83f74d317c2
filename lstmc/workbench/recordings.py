"""Feeding a whole recording through a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array
from lstmc.runtime.model import Model


def play(
    model: Model, inputs: Mapping[str, Any], carry: Mapping[str, str]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs of every call, and the final state.

    The leading axis of an input counts calls. A carried input, if it is given, is the initial state.
    """
    if not isinstance(inputs, Mapping):
        raise Error(f"inputs are passed as a dict from names to arrays, not as {type(inputs).__name__}")
    initial = {name: array for name, array in inputs.items() if name in carry}
    stream = model.stream(carry=carry, initial=initial or None)
    return stream.run_many({name: array for name, array in inputs.items() if name not in carry}), stream.state


def play_to_end(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], along: str) -> dict[str, Array]:
    """Plays a recording through a whole-sequence model's stream, flushes it, and joins the pieces of each output."""
    stream = model.stream(along=along, carry=carry, initial={name: x for name, x in inputs.items() if name in carry})
    calls = stream.run_many({name: array for name, array in inputs.items() if name not in carry})
    outputs = stream.flush()
    for name, last in outputs.items():
        for axis in (axis for axis, size in enumerate(model.outputs[name].shape) if along in dims.symbols(size)):
            outputs[name] = np.concatenate([*calls[name], last], axis)
    return outputs
