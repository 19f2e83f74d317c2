"""`lstmc bench`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.workbench.bench.timing import duration_text, timed

if TYPE_CHECKING:
    from lstmc.workbench.bench.ablation import Gain
    from lstmc.workbench.bench.benchmarking import KernelSpeed
    from lstmc.workbench.source import Source


@click.command()
@options.inputs
@click.option("--profile", is_flag=True, help="Also time each kernel.")
@click.option("--per-pass", is_flag=True, help="Also time the model without each pass, to show what that buys.")
@click.option(
    "--seconds", type=click.FloatRange(0, 3600, min_open=True), default=1.0, metavar="S", help="How long to measure."
)
@options.source
def bench(source: Source, input_files: Sequence[str], profile: bool, per_pass: bool, seconds: float) -> output.Results:
    """Time a model, and with --profile each of its kernels.

    The inputs are those of one call. With --carry it times one step of a stream.
    """
    if math.isnan(seconds):
        raise click.BadParameter("it must be a number", param_hint="--seconds")
    from lstmc.cli.input_files import read_inputs
    from lstmc.workbench.bench import roofline
    from lstmc.workbench.bench.ablation import pass_gains
    from lstmc.workbench.bench.benchmarking import fixed_seconds, kernel_speeds, model_speed, with_state

    with output.progress("Measuring"):
        inputs = read_inputs(source, input_files, recording=False)
        model, compile_seconds = timed(source.compile)
        inputs = with_state(model, inputs, source.carry)
        speed = model_speed(model, inputs, source.carry, seconds)
    results = {"shapes": {name: x.shape for name, x in inputs.items()}, "compile_seconds": compile_seconds}
    if not input_files:
        output.say(output.random_inputs_note(source.seed, inputs))
    output.say(f"Compile time: {duration_text(compile_seconds)}")
    output.say(f"Time per call: {duration_text(speed.seconds)}")
    output.say(f"Products: {speed.flops:,} operations, {speed.gflops:.3g} GFLOP/s")
    peak = f"{roofline.cpu_name()}, peak {roofline.fma_peak() / 1e9:.0f} GFLOP/s"
    output.say(f"Share of one core's limit: {speed.share_of_limit:.0%} ({peak})")
    if profile:
        with output.progress("Timing the kernels"):
            kernels = sorted(kernel_speeds(model, inputs, seconds), key=lambda x: -x.seconds)
            fixed = fixed_seconds(model, inputs, source.carry, seconds / 4)
        _print_kernels(kernels)
        output.say(f"Fixed cost of a call, outside its kernels: {duration_text(fixed)}")
        results |= {"kernels": kernels, "fixed_seconds": fixed}
    if per_pass:
        with output.progress("Timing the passes"):
            gains = list(pass_gains(model, source.placed_options, inputs, source.carry, seconds))
        _print_gains(gains)
        results["passes"] = gains
    return results | vars(speed)


def _print_gains(gains: Sequence[Gain]) -> None:
    rows = [
        (x.name, duration_text(x.seconds), f"{x.slowdown:.2f}x", duration_text(x.compile_seconds))
        for x in sorted(gains, key=lambda gain: -(gain.slowdown or 0))
        if x.seconds and x.compile_seconds
    ]
    output.say()
    if rows:
        output.print_table(["Without", "Time per call", "Slowdown", "Compile time"], rows)
    for note in dict.fromkeys(filter(None, (gain.note for gain in gains))):
        output.say(f"Without {', '.join(gain.name for gain in gains if gain.note == note)}: {note}")


def _print_kernels(kernels: Sequence[KernelSpeed]) -> None:
    total = sum(kernel.seconds for kernel in kernels) or 1
    rows = []
    for x in kernels:
        times = f"{x.calls:,}", duration_text(x.seconds), f"{x.seconds / total:.0%}"
        # The limit is timed too. A kernel that beats it has shown that the limit is its own speed.
        share = "" if x.share_of_limit is None else f"{min(x.share_of_limit, 1):.0%}"
        rates = f"{x.gflops:.1f}" if x.flops else "", share
        rows.append((x.name, x.origin or "-", x.description, *times, *rates))
    headings = ["Name", "Source", "Kernel", "Calls", "Time", "Of total", "GFLOP/s", "Of limit"]
    output.say()
    output.print_table(headings, rows, text_columns=3)
