"""Runs native code in a child process, so that a crash is reported as a failure and does not end the search."""

from __future__ import annotations

import faulthandler
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from lstmc.errors import Error

T = TypeVar("T")


class NativeCrash(Error):
    pass


def isolated(call: Callable[[], T]) -> T:
    """Makes a call in a forked process of its own, on systems that can fork."""
    if "fork" not in multiprocessing.get_all_start_methods():
        return call()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_outcome, args=(call, sender))
    with receiver:
        with sender:  # the child's end alone stays open, so that its death ends the wait
            child.start()
        try:
            outcome: T | Exception = receiver.recv()
        except (EOFError, OSError):
            child.join()
            status = child.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise NativeCrash(f"it ends the process with {cause}") from None
        finally:
            child.kill()
            child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _send_outcome(call: Callable[[], object], sender: Connection) -> None:
    faulthandler.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports a Ctrl-C
    try:
        sender.send(call())
    except Exception as error:
        sender.send(error)
