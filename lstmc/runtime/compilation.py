"""`lstmc.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lstmc.runtime.loading import load
from lstmc.runtime.model import Model
from lstmc.runtime.options import Options


def compile(
    source: Any,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    accumulate: str | None = None,
    threads: int | None = None,
    backend: str = "llvm",
    max_steps: int | None = None,
) -> Model:
    """Compile a Module, a path or an `onnx.ModelProto`.

    constants, shapes, max_steps: as for `lstmc.load`.
    precision: "float16", "bfloat16", "float32", "float64", or "int8" for products with constant weights.
        None keeps the model's own.
    accumulate: with a narrow precision, that same type, to make the results of products narrow too.
    threads: at most this many. None means the usable cores, where they pay.
    backend: "interpreter" applies the options above and optimises nothing.
    """
    options = Options.checked(precision=precision, accumulate=accumulate, threads=threads, backend=backend)
    return Model(load(source, constants=constants, shapes=shapes, max_steps=max_steps), options)
