"""A trace changes what the calls of a module share, so other threads' calls wait for it. Calls may overlap freely."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 2.0

_gate = threading.RLock()
_calling: set[int] = set()  # the threads


class _Calling(threading.local):
    """Marks a block as a call. Every part of a model enters it, so it is no generator, which would be slower."""

    depth, is_admitted = 0, True

    def __enter__(self) -> bool:
        """False means that the call must run in PyTorch, as a trace goes on which may be waiting for this thread."""
        if not self.depth:
            self.is_admitted = _gate.acquire(timeout=_PATIENCE_SECONDS)
            if self.is_admitted:
                _calling.add(threading.get_ident())
                _gate.release()
        self.depth += 1
        return self.is_admitted

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            _calling.discard(threading.get_ident())


calling = _Calling()


@contextlib.contextmanager
def alone(patience: float = _PATIENCE_SECONDS) -> Iterator[bool]:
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
