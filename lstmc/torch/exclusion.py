"""A trace puts stand-ins into a module, so no other thread may be in a call meanwhile. Calls may overlap freely."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_gate = threading.RLock()
_calling: set[int] = set()  # the threads


class _Calling(threading.local):
    """Marks a block as a call. Every part of a model enters it, so it is no generator, which would be slower."""

    depth = 0

    def __enter__(self) -> None:
        if not self.depth:
            with _gate:
                _calling.add(threading.get_ident())
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            _calling.discard(threading.get_ident())


calling = _Calling()


@contextlib.contextmanager
def alone(patience: float = 2.0) -> Iterator[bool]:
    """Gives whether all other calls ended within `patience` seconds. One of them may be waiting for this thread."""
    own = _calling & {threading.get_ident()}
    _calling.difference_update(own)  # or two threads that both need a trace would wait for each other
    with _gate:
        _calling.update(own)
        deadline = time.monotonic() + patience
        while _calling - own and time.monotonic() < deadline:
            time.sleep(0.001)
        yield not _calling - own


def _in_child() -> None:
    _calling.intersection_update({threading.get_ident()})
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.acquire, after_in_parent=_gate.release, after_in_child=_in_child)
