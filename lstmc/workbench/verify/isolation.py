"""Runs native code in a child process, so that a crash is reported as a failure and does not end the search."""

from __future__ import annotations

import faulthandler
import multiprocessing
import signal
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.runtime.model import Model


class NativeCrash(Error):
    pass


class IsolatedModel(Model):
    """Each `run` has a forked process of its own, on systems that can fork."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if "fork" not in multiprocessing.get_all_start_methods():
            return super().run(inputs)
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=self._send_outputs, args=(inputs, sender))
        with receiver:
            with sender:  # the child's end alone stays open, so that its death ends the wait
                child.start()
            try:
                outcome: dict[str, Array] | Exception = receiver.recv()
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

    def _send_outputs(self, inputs: Mapping[str, Any], sender: Connection) -> None:
        faulthandler.disable()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports a Ctrl-C
        try:
            sender.send(super().run(inputs))
        except Exception as error:
            sender.send(error)
