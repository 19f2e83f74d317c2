"""Printing results. Colour and progress appear only on a terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO, TypeAlias

import click

# What a command returns, and --json prints. An "ok" that is false gives the exit status 1.
Results: TypeAlias = dict[str, Any]

# Highlighting takes about a second for each megabyte.
_LONGEST_HIGHLIGHTED = 1_000_000


def is_terminal(stream: TextIO | None) -> bool:
    """Python has None for a stream that was closed before it started."""
    return stream is not None and stream.isatty()


def is_redirected() -> bool:
    """Whether standard output goes to a pipe or a file, from which another process may read it."""
    return stat.S_ISFIFO(mode := _output_mode()) or stat.S_ISREG(mode)


def _output_mode() -> int:
    try:
        return os.fstat(sys.stdout.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # it is closed, or has no descriptor
        return 0


def goes_to(suffix: str) -> bool:
    """Whether `>` sends standard output to such a file. Where the system does not tell its name, any file counts."""
    if not stat.S_ISREG(_output_mode()):
        return False
    link = f"/proc/self/fd/{sys.stdout.fileno()}"
    return not os.path.islink(link) or os.readlink(link).lower().endswith(suffix)


def wants_json() -> bool:
    return bool(click.get_current_context().params["as_json"])


def say(text: str = "", colour: str | None = None, *, newline: bool = True) -> None:
    """Prints text for a reader, unless the results go out as JSON."""
    if not wants_json():
        click.secho(text, fg=colour, nl=newline)


def warn(text: str) -> None:
    click.secho(f"warning: {text}", fg="yellow", err=True)


@contextlib.contextmanager
def diverted() -> Iterator[None]:
    """Sends what a plugin prints to standard error, whether it comes from Python, from C or from a child process."""
    with contextlib.ExitStack() as diversion:
        if (original := sys.__stdout__) and sys.__stderr__ and sys.stdout is original:
            descriptor = original.fileno()
            kept = os.dup(descriptor)
            diversion.callback(os.close, kept)
            diversion.callback(os.dup2, kept, descriptor)
            diversion.callback(_flush_every_buffer, original)
            os.dup2(sys.__stderr__.fileno(), descriptor)
        with contextlib.redirect_stdout(sys.stderr):
            yield


def _flush_every_buffer(stream: TextIO) -> None:
    import ctypes

    stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def print_json(results: Results) -> None:
    click.echo(json.dumps(_plain(results), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so those become the strings that `float` reads."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """The first columns are text, and the rest are figures, which align on the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    # A line that is wrapped for no terminal only gets in the way of grep.
    console = Console(width=None if is_terminal(sys.stdout) else 10_000, force_terminal=is_terminal(sys.stdout))
    with console.capture() as captured:
        console.print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_program(text: str, stage: str = "graph") -> None:
    if is_terminal(sys.stdout) and len(text) <= _LONGEST_HIGHLIGHTED:
        from lstmc.workbench.highlighting import for_terminal

        text = for_terminal(text.removesuffix("\n"), stage)
    say(text.removesuffix("\n"))


@contextlib.contextmanager
def progress(message: str) -> Iterator[None]:
    """A plain line, wiped afterwards. A spinner would need a thread, which would disturb the timings."""
    if is_terminal(sys.stderr):
        click.echo(f"{message}...", err=True, nl=False)
    try:
        yield
    finally:
        if is_terminal(sys.stderr):
            click.echo(f"\r{' ' * (len(message) + 3)}\r", err=True, nl=False)


def random_inputs_note(seed: int, inputs: Mapping[str, Any]) -> str:
    listed = [f"{name} {list(array.shape)}" for name, array in inputs.items()]
    shown = ", ".join(listed if len(listed) <= 6 else [*listed[:5], f"and {len(listed) - 5:,} more"])
    return f"No inputs given, so using seeded random ones (seed {seed}): {shown or 'the model takes none'}"
