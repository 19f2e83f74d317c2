"""Runs work in a child process, so that a crash or a hang is reported as a failure and does not end the search."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from lstmc.errors import Error

T = TypeVar("T")

TIMED_OUT, CRASHED = "it does not end", "it ends the process"
_LONGEST_TIMEOUT = 86_400


class Died(NamedTuple):
    """How a child ended without an answer, with the latest value of each of its `notes`."""

    notes: dict[str, Any]
    cause: str


class _Notes(dict[str, Any]):
    """A message from a child that is not its answer."""


# In a child: the pipe to its parent, and the seconds for which a `time_limit` block may run.
_watch: ContextVar[tuple[Connection, float] | None] = ContextVar("watch", default=None)


def isolated(call: Callable[[], T], seconds: float) -> T | Died:
    """Makes a call in a forked process of its own, on systems that can fork. What it returns must pickle."""
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise Error(f"timeout must be a number of seconds above 0, and at most {_LONGEST_TIMEOUT:,}, not {seconds!r}")
    if "fork" not in multiprocessing.get_all_start_methods():
        return call()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child, notes = context.Process(target=_send_outcome, args=(call, sender, seconds)), _Notes()
    with receiver:
        with sender:  # the child's end alone stays open, so that its death ends the wait
            child.start()
        try:
            while isinstance(message := receiver.recv(), _Notes):
                notes |= message
        except (EOFError, OSError):
            child.join()
            return Died(notes, _cause(child.exitcode or 0, seconds))
        finally:
            child.kill()
            child.join()
    outcome: T | Exception = message
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def note(**notes: object) -> None:
    """Within `isolated`, tells the parent what it should know if this process dies."""
    if watch := _watch.get():
        watch[0].send(_Notes(notes))


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Within `isolated`, ends the process if the block takes too long."""
    if not (watch := _watch.get()):
        yield
        return
    # The signal's default action ends the process, even in native code and when its parent has gone.
    outer, _ = signal.setitimer(signal.ITIMER_REAL, watch[1])
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)


def _cause(status: int, seconds: float) -> str:
    if status == -signal.SIGALRM:
        return f"{TIMED_OUT} within {seconds:.3g} s; --timeout sets that limit"
    return f"{CRASHED} with {signal.Signals(-status).name if status < 0 else f'status {status}'}"


def _send_outcome(call: Callable[[], object], sender: Connection, seconds: float) -> None:
    faulthandler.disable()
    for number in (signal.SIGINT, signal.SIGALRM):  # the parent reports a Ctrl-C
        signal.signal(number, signal.SIG_DFL)
    _watch.set((sender, seconds))
    try:
        outcome = call()
    except Exception as error:
        outcome = error
    sys.stdout.flush()  # what a pass has printed, since the parent kills the child as soon as it has the answer
    sender.send(outcome)
