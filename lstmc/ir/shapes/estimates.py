"""What cost decisions assume for a size that is known only at run time. No result depends on these beyond rounding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lstmc.ir.shapes import dims


def _stand_in(size: int, meaning: str) -> Any:
    return field(default=size, metadata={"meaning": meaning})


@dataclass(frozen=True)
class StandIns:
    batch: int = _stand_in(4, "a size within one step of a loop, which is usually the batch")
    trip_count: int = _stand_in(1024, "the steps of a loop whose gradient may need checkpoints")
    product_rows: int = _stand_in(100, "the rows of a matrix product, when its register tile is chosen")
    buffer_axis: int = _stand_in(1000, "an axis of a buffer, when buffers are ranked by size")


STAND_INS = StandIns()


def estimated(size: dims.Dim, stand_in: int = STAND_INS.batch) -> int:
    """Evaluate `size` with `stand_in` for each of its symbols."""
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), stand_in))
