"""Ctrl-C that always ends a command.

Python raises KeyboardInterrupt wherever it happens to be. A finalizer prints that and carries on, and an extension
module that is loading prints it and raises ImportError instead.
"""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def dependable_interrupts() -> Iterator[None]:
    """After a Ctrl-C the block soon ends, in silence, with KeyboardInterrupt. Its clean-ups run as usual."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    hooks, interrupted = (sys.excepthook, sys.unraisablehook), False
    retries: list[threading.Timer] = []

    def retry(_: object) -> None:
        # Raised from here, it would be lost as the first one was.
        retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
        retries[-1].start()

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        sys.excepthook, sys.unraisablehook = lambda *_: None, retry
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        for timer in retries:
            timer.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.excepthook, sys.unraisablehook = hooks
        if interrupted:
            raise KeyboardInterrupt
