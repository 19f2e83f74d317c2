"""Timing a model and its kernels, against the limits of the machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from lstmc.ir import ops
from lstmc.ir.types import Array
from lstmc.runtime.model import Model
from lstmc.runtime.reports import KernelTime
from lstmc.workbench.bench import roofline
from lstmc.workbench.bench.timing import best_seconds
from lstmc.workbench.bench.work import count_work
from lstmc.workbench.recordings import play


@dataclass(frozen=True)
class Speed:
    """For one call of the model. The limit is that of one core, so several threads can pass it."""

    seconds: float
    flops: int
    gflops: float
    share_of_limit: float

    @classmethod
    def of(cls, seconds: float, flops: int, float_equivalent: float, reads: list[tuple[int, int]]) -> Speed:
        rate = 1 / seconds if seconds > 0 else 0.0
        return cls(seconds, flops, flops * rate / 1e9, roofline.least_seconds(float_equivalent, reads) * rate)


@dataclass(frozen=True)
class KernelSpeed:
    origin: str
    description: str
    calls: int
    speed: Speed


def with_state(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str]) -> dict[str, Array]:
    """The inputs of one call, with a state from the stream for each carried input that they lack."""
    if carry.keys() <= inputs.keys():
        return dict(inputs)
    recording = {name: array if name in carry else array[None] for name, array in inputs.items()}
    return play(model, recording, carry)[1] | dict(inputs)


def model_speed(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], seconds: float) -> Speed:
    """With `carry`, it times a stream that is fed the same frame again and again."""
    call = partial(model.run, inputs)
    if carry:
        stream = model.stream(carry=carry, initial={name: inputs[name] for name in carry})
        call = partial(stream.run, {name: array for name, array in inputs.items() if name not in carry})
    call()
    if any(node.binds or node.op is ops.WHILE for node in model.optimized.walk()):  # only a run tells its work
        products = [kernel for kernel in model.profile(inputs, seconds=0) if kernel.weight_bytes]
        totals = sum(x.flops for x in products), sum(x.flops / x.terms_per_lane for x in products)
        return Speed.of(best_seconds(call, seconds), *totals, list(map(_reads, products)))
    work = count_work(model.optimized, inputs)
    return Speed.of(best_seconds(call, seconds), work.product_flops, work.float_equivalent, work.reads)


def kernel_speeds(model: Model, inputs: Mapping[str, Array], seconds: float) -> list[KernelSpeed]:
    """The slowest first."""
    speeds = []
    for kernel in sorted(model.profile(inputs, seconds=seconds), key=lambda kernel: -kernel.seconds):
        if kernel.weight_bytes:
            limits = kernel.flops / kernel.terms_per_lane, [_reads(kernel)]
        else:  # any instruction takes the place of a multiply-add, which counts as two operations
            moved = kernel.moved_bytes, kernel.moved_bytes // max(1, kernel.calls)
            limits = 2 * kernel.flops * kernel.instructions_per_flop, [moved]
        speed = Speed.of(kernel.seconds, kernel.flops, *limits)
        speeds.append(KernelSpeed(kernel.origin, kernel.description, kernel.calls, speed))
    return speeds


def _reads(kernel: KernelTime) -> tuple[int, int]:
    return kernel.weight_bytes, kernel.weight_bytes // max(1, kernel.calls)
