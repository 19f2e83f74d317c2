"""`lstmc.compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lstmc.errors import Error
from lstmc.ir.calling.signature import to_numpy
from lstmc.runtime.caching import model_key
from lstmc.runtime.model import Model
from lstmc.runtime.options import Options
from lstmc.support import disk_cache
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.files import file_digest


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
    keep_denormals: bool = False,
    passes: Any = None,
) -> Model:
    """Compile a Module, a path or an `onnx.ModelProto`.

    constants, shapes, max_steps: as for `lstmc.load`.
    precision: "float16", "bfloat16", "float32", "float64", or "int16" or "int8" for the matrix products alone.
        None keeps the model's own.
    accumulate: with a narrow precision, that same type, to make the results of products narrow too.
    threads: at most this many. None means the usable cores, where they pay.
    backend: "interpreter" applies the options above and optimises nothing.
    keep_denormals: compute with denormal numbers, as NumPy does, and not with zero in their place. It can be slow.
    passes: as for `lstmc.passes.run`. They run first, or from a place in the list, such as "before=fuse".

    Native code is kept in a disk cache, whose folder LSTMC_CACHE names. It may also be "off".
    """
    options = Options.checked(
        precision=precision, accumulate=accumulate, threads=threads, backend=backend, keep_denormals=keep_denormals
    )

    if passes is not None:
        with COMPILER_LOCK:
            from lstmc.compiler.loading import load
            from lstmc.passes.placement import split
            from lstmc.passes.runner import run

        # No key can stand for a pass's code. So those that come first always run, and their result is the source.
        leading, placed = split(passes)
        options = options.with_passes(placed)
        source = run(load(source, constants=constants, shapes=shapes, max_steps=max_steps), leading)
        constants = shapes = max_steps = None

    def make() -> Model:
        with COMPILER_LOCK:
            from lstmc.compiler.loading import load

        return Model(load(source, constants=constants, shapes=shapes, max_steps=max_steps), options)

    if options.backend != "llvm" or options.passes or disk_cache.folder() is None:
        return make()
    folder, files, content = Path(), {}, source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        folder, files = path.parent, {path: file_digest(path)}
        # The files that a link's model names may lie beside its target.
        content = path.name, files[path], os.path.islink(path) and os.path.realpath(path)
    elif type(source).__name__ not in ("Module", "ModelProto"):
        return make()
    try:
        # An array that is read on demand may pickle as no more than its file's name.
        values = constants if constants is None else [(n, type(x), to_numpy(x, n)) for n, x in constants.items()]
    except (Error, AttributeError):
        return make()  # which says what is wrong
    return Model._cached(model_key((content, values, shapes, max_steps), options), options, make, folder, files)
