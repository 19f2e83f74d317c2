"""The builder for formats that compute shapes, axes and positions as tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lstmc.ir import Builder, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes
from lstmc.passes.cleanup.statics import Statics


class StaticsBuilder(Builder):
    """Its `statics` tell what small values hold at compile time, including those that a body captures."""

    def __init__(self, sizes: Sizes | None = None, parent: StaticsBuilder | None = None) -> None:
        super().__init__(sizes, parent)
        self.statics: Statics = parent.statics if parent else Statics(self.sizes, self.captures)

    def vector(self, sizes: Sequence[Dim]) -> Value:
        """Sizes as an int64 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.stack([self.dim(size) for size in sizes])
