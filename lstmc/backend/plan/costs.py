"""The cost model: every threshold of the planner that follows from the machine."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from lstmc.backend.target import Target
from lstmc.ir.shapes.estimates import STAND_INS

# In cycles. Handing a share to a core that spins costs about a microsecond, and waking one tens of them.
_HANDOVER, _WAKING = 6_250, 125_000


def _meaning(text: str) -> Any:
    return field(metadata={"meaning": text})


@dataclass(frozen=True)
class Costs:
    """The planner's thresholds for one machine.

    Work is `Kernel.work`: about one for each multiplication or load. Other sizes are in bytes.
    """

    least_shared_work: int = _meaning("a smaller kernel stays on one thread")
    least_work_to_wake: int = _meaning("a call stays on one thread until it has met this much")
    resident_weights: int = _meaning("larger weights are prefetched, and swept in alternate directions")
    swept_weights: int = _meaning("weights that a loop sweeps again need no prefetch up to here")
    far_weights: int = _meaning("larger weights come mostly from beyond L2")
    private_weights: int = _meaning("threads that divide a product's rows may each read this many")
    row_block: int = _meaning("the left operand's rows that meet each strip of weights together")
    loop_chunk: int = _meaning("the buffers of one chunk of a loop's steps")
    kernel_chunk: int = _meaning("the buffers of one chunk of kernels, which threads can still share")
    least_chunked: int = _meaning("a smaller buffer is not worth cutting")


def costs_of(target: Target) -> Costs:
    # A kernel near these thresholds waits for L2, so vectors beyond 32 bytes do not shorten it.
    work_per_cycle = target.fma_ports * min(target.vector_bytes, 32) // 4
    return Costs(
        least_shared_work=_HANDOVER * work_per_cycle,
        least_work_to_wake=_WAKING * work_per_cycle,
        resident_weights=target.l1_bytes,
        swept_weights=target.l2_bytes,
        far_weights=2 * target.l2_bytes,
        private_weights=target.l2_bytes // 4,
        row_block=target.l2_bytes // 4,
        loop_chunk=target.l1_bytes // 2,
        kernel_chunk=target.l2_bytes // 2,
        least_chunked=target.l1_bytes // 16,
    )


def print_costs(target: Target) -> str:
    properties = ("vector_bytes", "vector_registers", "fma_ports", "l1_bytes", "l2_bytes", "reads_one_stream_fastest")
    lines = [f"# The machine: {target.cpu}", *(f"{name} = {getattr(target, name)}" for name in properties)]
    for title, record in (("What follows, in work or bytes", costs_of(target)), ("Unknown sizes", STAND_INS)):
        lines += ["", f"# {title}"]
        lines += [
            f"{each.name} = {getattr(record, each.name)}  # {each.metadata['meaning']}" for each in fields(record)
        ]
    return "\n".join([*lines, ""])
