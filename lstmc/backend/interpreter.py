"""The oracle as a backend: it runs a module as written, in NumPy."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lstmc.ir import Module
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import Array


def interpret(module: Module, inputs: Mapping[str, Any], carried: Collection[str] = ()) -> dict[str, Array]:
    """Fresh output arrays. `carried` names the outputs that the caller feeds back as state."""
    arrays, sizes = Signature.of(module).bind(inputs)
    results = Evaluator(sizes, carried, constraints=module.constraints).function(module.main, list(arrays.values()))
    return {name: np.array(x, order="C") for name, x in zip(module.output_names, results, strict=True)}
