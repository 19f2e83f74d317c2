"""`lstmc compress`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import lstmc
from lstmc.cli import options, output
from lstmc.errors import Error
from lstmc.support.files import refuse_files_read

if TYPE_CHECKING:
    from lstmc.workbench.source import Source


@click.command(short_help="Make the weights as small as an error budget allows.")
@options.input_option(required=True, help="Real inputs to measure on. One that is given again starts another sample.")
@click.option("--atol", type=float, metavar="A", required=True, help="The largest absolute error of any output.")
@options.destination("FILE.lir", "The result.", required=True)
@options.source
def compress(source: Source, input_files: Sequence[str], atol: float, destination: Path) -> output.Results:
    """Run each product in int8, int16, float16 or float32: the quickest that --atol allows on your own data.

    With --carry, a sample is a recording for a stream, and the error is measured over all of it.
    """
    from lstmc.cli.input_files import read_samples
    from lstmc.ir.module import require_one_form
    from lstmc.workbench.compress.compress import compression

    if source.options.precision:
        raise Error("compress chooses each product's type itself; leave out --precision and --accumulate")
    if options.chooses_passes():
        raise Error("compress measures errors under the default pipeline; leave out --skip and --pipeline")
    if destination.suffix.lower() not in (".lir", ".onnx"):
        raise Error(f"cannot save a module as '{destination}'; give a file name that ends in .lir or .onnx")
    with output.progress("Measuring"):
        require_one_form(source.loaded, "add --stateful or --stateless")
        samples = read_samples(source, input_files)
        module = lstmc.passes.run(source.loaded, source.passes or ())
        refuse_files_read(destination)
        found = compression(module, samples, atol=atol, carry=source.carry, options=source.options)
    found.module.save(destination)
    output.say(f"{found}\nWrote {destination}")
    return {key: x for key, x in vars(found).items() if key != "module"} | {"file": destination}
