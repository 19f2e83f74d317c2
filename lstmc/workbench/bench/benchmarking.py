"""Timing a model and its kernels, against the limits of the machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from lstmc.compiler.compilation import compile
from lstmc.ir import TensorType, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.types import Array
from lstmc.runtime.model import Model
from lstmc.runtime.reports import KernelTime
from lstmc.workbench.bench import roofline
from lstmc.workbench.bench.timing import best_seconds
from lstmc.workbench.bench.work import Work, count_work
from lstmc.workbench.recordings import play

_CLOCK_SECONDS = 20e-9  # a kernel overlaps the readings of the clock around it, so no shorter time can be trusted


@dataclass(frozen=True)
class Speed:
    """For one call of the model. The limit is that of one core, so several threads can pass it."""

    seconds: float
    flops: int
    gflops: float
    share_of_limit: float


@dataclass(frozen=True, kw_only=True)
class KernelSpeed(KernelTime):
    """The limit is that of the cores that share the kernel, and unknown if it skips rows."""

    gflops: float
    share_of_limit: float | None


def with_state(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str]) -> dict[str, Array]:
    """The inputs of one call, with a state from the stream for each carried input that they lack."""
    if carry.keys() <= inputs.keys():
        return dict(inputs)
    recording = {name: array if name in carry else array[None] for name, array in inputs.items()}
    return play(model, recording, carry)[1] | dict(inputs)


def call_seconds(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], seconds: float) -> float:
    """The time of one call, after a first. With `carry`, it feeds a stream the same frame each time."""
    call = partial(model.run, inputs)
    if carry:
        stream = model.stream(carry=carry, initial={name: inputs[name] for name in carry})
        call = partial(stream.run, {name: array for name, array in inputs.items() if name not in carry})
    call()
    return best_seconds(call, seconds)


def model_speed(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], seconds: float) -> Speed:
    taken = call_seconds(model, inputs, carry, seconds)
    if any(node.binds or node.op is ops.WHILE for node in model.optimized.walk()):  # only a run tells its work
        products = [kernel for kernel in model.profile(inputs, seconds=0) if kernel.weight_bytes]
        totals = sum(x.flops for x in products), sum(x.flops / x.terms_per_lane for x in products)
        work = Work(*totals, list(map(_reads, products)))
    else:
        work = count_work(model.optimized, inputs)
    reads = [part for read in work.reads for part in roofline.through_caches(*read)]
    least = roofline.least_seconds(work.float_equivalent, reads)
    return Speed(taken, work.product_flops, work.product_flops / taken / 1e9, least / taken)


def fixed_seconds(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], seconds: float) -> float:
    """What a call costs outside its kernels: Python, the checks of its inputs, and the allocation of its outputs.

    It is measured on a model with the same interface, whose only kernels fill the outputs with zeros.
    """
    b, outputs = builder_for(model.optimized), model.run(inputs)
    parameters_like(b, model.optimized.main)
    empty = compile(b.module({name: b.zeros(TensorType.of(x)) for name, x in outputs.items()}), threads=1)
    filling = sum(kernel.seconds for kernel in empty.profile(inputs, seconds=seconds / 2))
    return max(0.0, call_seconds(empty, inputs, carry, seconds / 2) - filling)


def kernel_speeds(model: Model, inputs: Mapping[str, Array], seconds: float) -> list[KernelSpeed]:
    """In the plan's order."""
    kernels = model.profile(inputs, seconds=seconds)
    return [KernelSpeed(**vars(x), gflops=_gflops(x), share_of_limit=_share_of_limit(x)) for x in kernels]


def _share_of_limit(kernel: KernelTime) -> float | None:
    if kernel.skips_rows or not kernel.calls:
        return None
    if kernel.weight_bytes:
        flops, (size, held) = kernel.flops / kernel.terms_per_lane, _reads(kernel)
    else:
        # The peak counts two operations for each multiply-add, and a core has up to twice as many vector ports.
        flops = kernel.flops * kernel.instructions_per_flop
        size, held = kernel.moved_bytes, kernel.moved_bytes // kernel.calls
    least = roofline.least_seconds(flops, roofline.through_caches(size, held // kernel.threads)) / kernel.threads
    return least / max(kernel.seconds, kernel.calls * _CLOCK_SECONDS)


def _gflops(kernel: KernelTime) -> float:
    return kernel.flops / kernel.seconds / 1e9 if kernel.seconds > 0 else 0.0


def _reads(kernel: KernelTime) -> tuple[int, int]:
    return kernel.weight_bytes, kernel.weight_bytes // max(1, kernel.calls)
