"""The limits of one core of this machine, measured once, and the least time that they allow some work."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from lstmc.backend.llvm.host import probes
from lstmc.backend.llvm.targets import host_target
from lstmc.workbench.bench.timing import best_seconds

_SMALLEST_WORKING_SET = 16 << 10  # fits any first-level cache
_LARGEST_WORKING_SET = 512 << 20  # fits no cache


def cpu_name() -> str:
    return host_target().cpu


@functools.cache
def fma_peak() -> float:
    """float32 operations a second."""
    call, flops = probes.arithmetic_probe()
    return flops / best_seconds(call, 0.4)


def read_bandwidth(working_set: int) -> float:
    """Bytes a second, from whichever cache holds that many bytes."""
    # Rounding down to a power of two saves measurements, and can only make the limit harder to reach.
    return _bandwidth(1 << min(max(working_set, _SMALLEST_WORKING_SET), _LARGEST_WORKING_SET).bit_length() - 1)


def least_seconds(flops: float, reads: Iterable[tuple[float, int]]) -> float:
    """The larger of the time to compute and the time to read. A read is its bytes, and the bytes held for it."""
    return max(flops / fma_peak(), sum(size / read_bandwidth(held) for size, held in reads if size))


def through_caches(size: float, held: int) -> list[tuple[float, int]]:
    """The reads for `size` bytes of a working set of `held`, if each cache serves as much of it as fits there.

    A kernel comes close to that by sweeping its weights in alternate directions.
    """
    target, reads, served = host_target(), [], 0
    for capacity in (target.l1_bytes, target.l2_bytes):
        fitting = max(served, min(held, capacity))
        reads.append((size * (fitting - served) / max(1, held), capacity // 2))  # half of it is measured with no miss
        served = fitting
    return [*reads, (size * (held - served) / max(1, held), held)]


@functools.cache
def _bandwidth(working_set: int) -> float:
    call, size = probes.read_probe(working_set)
    return size / best_seconds(call, 0.08)
