"""The `lstmc` command. Ctrl-C may come during any import, so all of them wait until it can be caught."""

import sys

__all__ = ["main"]

_INTERRUPTED = 130  # what a shell reports for a command that SIGINT ended


def main(arguments: list[str] | tuple[str, ...] | None = None) -> int:
    try:
        from lstmc.cli.interrupts import dependable_interrupts

        with dependable_interrupts():
            from lstmc.cli.commands import execute

            return execute(arguments)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
