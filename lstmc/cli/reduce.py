"""`lstmc reduce`, and `lstmc fuzz`, which ends the same way."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.errors import Error
from lstmc.support.files import refuse_files_read

if TYPE_CHECKING:
    from lstmc.workbench.fuzz.faults import Fault
    from lstmc.workbench.source import Source
    from lstmc.workbench.verify.verification import Checker

_SECONDS, _NODES_PER_SECOND = 10, 20


def _checked_destination(_context: click.Context, _option: click.Parameter, path: Path) -> Path:
    """Now, and not after minutes of work."""
    if path.suffix.lower() != ".lir" or not path.parent.is_dir():
        raise click.BadParameter("name a .lir file in a folder that exists")
    return path


_destination = options.destination(
    "FILE.lir",
    "The small module. Its inputs go beside it.",
    default="reduced.lir",
    show_default=True,
    callback=_checked_destination,
)


@click.command(short_help="Shrink a model on which verify fails to a few lines.")
@_destination
@options.inputs
@options.checking("10, and 1 for each 20 nodes")
@options.source
def reduce(source: Source, destination: Path, input_files: Sequence[str]) -> output.Results:
    """Shrink a model on which a pass or the native code fails, to a few lines that fail in the same way.

    It takes the options of verify. With --carry or --stream, the inputs are those of one call.
    """
    from lstmc.cli.input_files import read_inputs
    from lstmc.workbench.fuzz.faults import smallest_fault
    from lstmc.workbench.listings import node_count
    from lstmc.workbench.reduce.files import inputs_beside

    with output.progress("Reducing"):
        module, inputs = source.loaded, read_inputs(source, input_files) if input_files else None
        refuse_files_read(destination, inputs_beside(destination))
        checker = options.checker(source, _SECONDS + node_count(module) // _NODES_PER_SECOND)
        fault = smallest_fault(checker, module, inputs)
    results = _saved(fault, destination, checker) | {"nodes_before": node_count(module)}
    output.say(f"Reduced {results['nodes_before']:,} nodes to {results['nodes']:,}.\n")
    _show(results)
    return results


@click.command(short_help="Try passes, or the whole compiler, on random modules.")
@click.option("--count", type=click.IntRange(1), default=100, show_default=True, metavar="N", help="How many modules.")
@_destination
@options.checking("10")
@options.compiling
def fuzz(source: Source, count: int, destination: Path) -> output.Results:
    """Try --passes on random modules, or without any, the compiler's own and the native code.

    It stops at the first module that fails, and reduces it.
    """
    from lstmc.workbench.fuzz.faults import campaign

    checker = options.checker(source, _SECONDS)
    with output.progress("Fuzzing"):
        tried, changed, refused, fault = campaign(checker, count)
    seed = source.seed + tried - 1
    try:
        failure = {"seed": seed, **_saved(fault, destination, checker)} if fault else {}
    except Error as error:
        raise Error(f"the module of --seed {seed} fails, but {error}") from None
    if fault:
        output.say(f"FAILED: the module of --seed {failure['seed']}, which reduces to this.\n", "red")
        _show(failure)
    else:
        counts = f"; the passes changed {changed:,} and refused {refused:,}" if source.passes or refused else ""
        output.say(f"OK: {tried:,} module{'s' * (tried > 1)}{counts}", "green")
        if source.passes and not changed:
            output.warn("the passes changed no module, so nothing of them was checked; try a larger --count")
    return {"ok": not fault, "tried": tried, "changed": changed, "refused": refused} | failure


def _saved(fault: Fault, destination: Path, checker: Checker) -> output.Results:
    from lstmc.workbench.listings import node_count
    from lstmc.workbench.reduce.files import inputs_beside, write_example

    module, inputs = fault.example.module, inputs_beside(destination)
    is_named = click.get_current_context().get_parameter_source("destination") != click.core.ParameterSource.DEFAULT
    write_example(destination, module, fault.example.inputs, is_named=is_named)
    given = options.given()
    settings = {name: given.get(name) for name in ("passes", *options.COMPILER_OPTIONS) if name != "keep_denormals"}
    # With a timeout, verify too survives a hang or a crash.
    settings |= {"rtol": checker.rtol, "atol": checker.atol, "timeout": checker.timeout if fault.is_fatal else None}
    flags = [*(("plugin", path) for path in given.get("plugin", ())), *settings.items()]
    words = [word for name, value in flags if value is not None for word in (f"--{name}", value)]
    words += ["--keep-denormals"] * checker.options.keep_denormals
    return {
        "file": destination,
        "inputs": inputs,
        "command": shlex.join(map(str, ["lstmc", "verify", destination, "-i", inputs, *words])),
        "nodes": node_count(module),
        "stage": fault.report.stage,
        "problem": str(dataclasses.replace(fault.report, notes=())),
        "text": str(module),
    }


def _show(results: output.Results) -> None:
    output.print_program(results["text"])
    output.say(f"\n{results['problem']}\n\nTo see it again:\n  {results['command']}")
