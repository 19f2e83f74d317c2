"""`lstmc verify`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output

if TYPE_CHECKING:
    from lstmc.workbench.source import Source

_STEPS_SHOWN = 10


@click.command(short_help="Compare each pass and the native code with the interpreter.")
@options.inputs
@options.checking("none")
@options.source
@click.argument("other", metavar="[OTHER]", type=options.PATH, required=False)
def verify(source: Source, other: Path | None, input_files: Sequence[str]) -> output.Results:
    """Compare each pass, and then the native code, with the stage before it.

    OTHER is a second model, such as an edited .lir file, that must give the outputs of the first.
    With --precision it shows the error against the unconverted model, and how that grows over time steps.
    With --carry, the inputs are a recording for a stream: their leading axis counts calls.
    """
    import numpy as np

    from lstmc.cli.input_files import read_inputs
    from lstmc.cli.source import source_from
    from lstmc.passes.registry import NamedPass

    with output.progress("Verifying"):
        passes: list[str | NamedPass] = [source.passes or ""]
        if other:
            edited = source_from(options.given() | {"path": other}).loaded
            passes.insert(0, NamedPass(str(other), lambda _: edited))
        inputs = source.as_recording(read_inputs(source, input_files))
        checker = replace(options.checker(source), passes=passes, carry=source.carry)
        report = checker.check(source.loaded, inputs if input_files else None).report

    if not input_files:
        output.say(output.random_inputs_note(source.seed, inputs) + "; then others, of other scales and sizes\n")
    if report.stages:
        output.print_table(["Stage", "Largest error"], [(name, f"{error:.2e}") for name, error in report.stages])
        output.say()
        rows = [(name, f"{error.max:.2e}", f"{error.mean:.2e}") for name, error in report.errors.items()]
        output.print_table(["Output", "Largest error", "Mean error"], rows)
    unit = "Call" if source.carry else "Step"
    for name, errors in report.drift.items():
        output.say(f"\nError over time: {name}")
        steps = np.linspace(0, len(errors) - 1, min(len(errors), _STEPS_SHOWN)).round().astype(int)
        rows = [(str(step + 1), f"{errors[step]:.2e}", f"{max(errors[: step + 1]):.2e}") for step in steps]
        output.print_table([unit, "Largest error", "Largest so far"], rows, text_columns=0)
    verdict = str(report).replace(f"the pass {str(other)!r}", f"'{other}'")
    verdict = verdict.replace(f"'{other}' changed nothing, so nothing of it was checked", "the two modules are equal")
    output.say(f"\n{'OK' if report.ok else 'FAILED'}: {verdict}", "green" if report.ok else "red")
    stages = [{"name": name, "max": error} for name, error in report.stages]
    return {"ok": report.ok, "random_inputs": not input_files, **vars(report), "stages": stages}
