"""How a module is to be compiled."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.ir.types import INT8, INT16, chosen_float
from lstmc.pickles import restore
from lstmc.support.arguments import comma_separated

if TYPE_CHECKING:
    from lstmc.passes.registry import Pass

BACKENDS = ("llvm", "interpreter")


@dataclass(frozen=True)
class Options:
    """The arguments of `lstmc.compile` that outlast loading."""

    precision: str | None = None
    accumulate: str | None = None
    threads: int | None = None
    backend: str = "llvm"
    keep_denormals: bool = False
    passes: tuple[str | Pass, ...] = ()  # a user's, with their places in the pipeline
    optimizes: bool = True  # false for a module that has been through the pipeline already
    skip: tuple[str, ...] = ()
    pipeline: tuple[str | Pass, ...] | None = None

    @classmethod
    def checked(
        cls,
        *,
        precision: Any = None,
        accumulate: Any = None,
        threads: Any = None,
        backend: Any = "llvm",
        keep_denormals: Any = False,
        skip: Any = None,
        pipeline: Any = None,
    ) -> Options:
        """The names in `skip` and `pipeline` are checked later, by `with_passes`, which needs the compiler loaded."""
        if not isinstance(backend, str) or backend not in BACKENDS:
            raise Error(f"there is no backend {backend!r}{suggestion(backend, BACKENDS)}; use 'llvm' or 'interpreter'")
        is_count = isinstance(threads, int | np.integer) and not isinstance(threads, bool) and threads >= 1
        if threads is not None and not is_count:
            raise Error(f"threads must be a positive integer, or None for the usable cores, not {threads!r}")
        if not isinstance(keep_denormals, bool | np.bool_):
            raise Error(f"keep_denormals must be True or False, not {keep_denormals!r}")
        precision = None if precision is None else str(chosen_float("precision", precision, INT8, INT16))
        if accumulate is not None and precision is None:
            raise Error("accumulate needs a precision; pass both, as in precision='float16', accumulate='float16'")
        if accumulate is not None and precision in (str(INT8), str(INT16)):
            raise Error(f"{precision} products always accumulate in int32; leave accumulate out")
        skipped = () if skip is None else comma_separated(skip)
        if not all(isinstance(name, str) for name in skipped):
            raise Error(f"skip takes the names of passes, as in skip='fuse,reroll', not {skip!r}")
        return cls(
            precision,
            None if accumulate is None else str(chosen_float("accumulate", accumulate)),
            None if threads is None else int(threads),
            backend,
            bool(keep_denormals),
            skip=tuple(sorted(set(skipped))),
            pipeline=None if pipeline is None else tuple(comma_separated(pipeline)),
        )

    def __reduce__(self) -> tuple[object, ...]:
        return partial(restore, "options", **vars(self)), ()
