"""The commands, and how each failure ends them. Each imports the compiler only when it runs, so `--help` is quick."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

import lstmc
from lstmc.cli import bench, cache, compile, compress, dump, info, reduce, run, vectors, verify
from lstmc.errors import Error
from lstmc.support.files import protecting_files_read

_BAD_INPUT = 2
_PIPE_CLOSED = 141  # what a shell reports for a command that SIGPIPE ended


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Left alone, click would end a broken pipe with status 1, which here means a failed comparison."""
        try:
            return super().invoke(context)
        except BrokenPipeError:
            _discard_output()
            return _PIPE_CLOSED


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        compile.compile,
        compress.compress,
        dump.dump,
        verify.verify,
        reduce.reduce,
        reduce.fuzz,
        bench.bench,
        info.info,
        vectors.vectors,
        cache.cache,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit status: 0 for success, 1 where a comparison fails, 2 for bad usage or bad input.",
)
@click.version_option(lstmc.__version__, message="lstmc %(version)s")
def group() -> None:
    """A compiler for LSTMs and other recurrent networks.

    SOURCE is a .onnx, .keras, .h5, .tflite, .nam, .json, .lir or weights file.
    Without one, a command uses a built-in unrolled LSTM, so
    `lstmc run` is a good first try.
    """


def execute(arguments: Sequence[str] | None) -> int:
    """The exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and units need not fit the terminal's encoding
    try:
        with protecting_files_read():
            return int(group.main(arguments, "lstmc", standalone_mode=False) or 0)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.ClickException as error:
        error.show()
    except Error as error:
        click.echo(f"error: {error}", err=True)
    except MemoryError:
        click.echo("error: out of memory; use smaller sizes, or pass the inputs in pieces", err=True)
    except OSError as error:
        click.echo(f"error: {error}", err=True)
        _discard_output()
    return _BAD_INPUT


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would fail a second time."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())
