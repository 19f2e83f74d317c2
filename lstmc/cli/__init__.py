"""The `lstmc` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from lstmc.cli.interrupts import dependable_interrupts

__all__ = ["main"]

_INTERRUPTED = 130  # what a shell reports for a command that SIGINT ended


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with dependable_interrupts():
            from lstmc.cli.commands import execute  # Ctrl-C may come while this loads

            return execute(arguments)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
