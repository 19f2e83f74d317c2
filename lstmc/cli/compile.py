"""`lstmc compile`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output

if TYPE_CHECKING:
    from lstmc.workbench.source import Source

_EXPORT_OPTIONS = ("name", "target", "cpu", "pool", "cmake")


@click.command(short_help="Write a model as native code, with a C header.")
@options.destination("NAME.so|NAME.o|NAME.wasm", "The file to write.", required=True)
@click.option("--name", metavar="PREFIX", help="The prefix of the C names.  [default: NAME, less a leading lib]")
@click.option("--target", metavar="TRIPLE", help="As in aarch64-linux-gnu or wasm32.  [default: this machine]")
@click.option(
    "--cpu", metavar="CPU", help="As in portable, avx2 or cortex-a72.  [default: this one, or the target's baseline]"
)
@click.option("--pool", is_flag=True, help="Step many streams in one call, which takes a row count.")
@click.option("--cmake", is_flag=True, help="Write NAME.cmake too, which defines the target lstmc::NAME.")
@options.source
def compile(source: Source, destination: Path) -> output.Results:
    """Write a model as an object file or a shared library that needs no runtime, with a C header, NAME.h.

    NAME.wasm comes with an ES module, NAME.mjs, and its TypeScript types.
    """
    with output.progress("Compiling"):
        from lstmc.compiler.export import export as write

        if source.loaded.stateful:
            source = replace(source, stateful=True)
        settings = {name: x for name, x in options.given().items() if name in _EXPORT_OPTIONS}
        export = write(source.optimized(), destination, source.options, carry=source.carry, **settings)
    output.say(str(export))
    return vars(export)
