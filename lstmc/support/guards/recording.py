"""What a trace did that no search of its code can foresee: which functions ran, and what else they read."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from inspect import CO_VARARGS
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from lstmc.support.guards.checks import Guard, equal_to_now
from lstmc.support.guards.files import existence_guard, file_guard, unstamped_write_guard
from lstmc.support.guards.values import is_library

_READS_OF_FILES = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}  # audit events that start with a path
_TALKS_TO_OTHERS = {"subprocess.Popen", "os.system", "socket.connect", "socket.sendto"}
_EVENTS = _READS_OF_FILES | _TALKS_TO_OTHERS
# The functions that bring a result from a worker, whose own reads go unseen, or from a mock.
_ASKS = {"Thread.join", "Future.result", "ApplyResult.get", "IMapIterator.next", "Queue.get", "CallableMixin.__call__"}
_KERNEL_FILES = ("/proc/", "/sys/", "/dev/stdin", "/dev/random", "/dev/urandom")  # which change with no sign of it
_TESTS_OF_FILES = {"exists", "isfile", "isdir", "is_file", "is_dir"}
_INCIDENTAL_MODULES = ("importlib._bootstrap", "linecache", "logging", "lstmc.support.guards.files")
_READ_NO_FILES = ("torch.nn.", "torch.overrides", "torch._tensor")  # and are called at each step of a loop
_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND


class Recording:
    def __init__(self) -> None:
        self._codes: set[CodeType] = set()
        self._is_partial = False  # whether a debugger or a profiler kept calls from being seen
        self.files: dict[Any, Guard] = {}  # by path, or by the name of a call and its path
        self.modules: set[str] = set()  # those whose functions the user's code has called
        self.classes: set[type] = set()  # the libraries' classes whose methods these may be
        self.has_asked_others = False  # whether it asked the kernel, a socket, a worker or another program

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Records what this thread does meanwhile, through whichever of Python's two hooks for calls is free."""
        _listen_for_files()
        get, install = (sys.gettrace, sys.settrace) if sys.gettrace() is None else (sys.getprofile, sys.setprofile)
        hook, token = self._note_call, _current.set(self)
        if get() is None:
            install(hook)
        try:
            yield
        finally:
            _current.reset(token)
            if get() is hook:
                install(None)
            else:
                self._is_partial = True

    @property
    def extent(self) -> Hashable:
        """It changes whenever something new is recorded."""
        return len(self._codes), len(self.modules), len(self.classes), frozenset(self.files), self.has_asked_others

    def may_have_run(self, code: CodeType) -> bool:
        return self._is_partial or self.has_run(code)

    def has_run(self, code: CodeType) -> bool:
        return code in self._codes

    def changed_files(self) -> set[Any]:
        """The keys of the files that have changed since they were last read."""
        return {key for key, guard in list(self.files.items()) if not guard.holds()}

    def accept_changes(self, keys: Iterable[Any]) -> None:
        """Guard these files as they are now."""
        self.files |= {key: equal_to_now(self.files[key].read) for key in keys}

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        """A library may open a file from C, with no audit event, so a file's name as an argument counts as a read."""
        if event != "call" or (module := str(frame.f_globals.get("__name__"))).startswith("lstmc."):
            return
        self._codes.add(code := frame.f_code)
        self.has_asked_others |= code.co_qualname in _ASKS and not _is_incidental(frame)
        caller = frame.f_back.f_globals if frame.f_back else frame.f_globals
        if not is_library(caller.get("__name__")):
            self.modules.add(module)
            if is_library((kind := type(_first_argument(frame))).__module__):
                self.classes.add(kind)
        if caller is not frame.f_globals and not module.startswith(_READ_NO_FILES):
            for value in map(frame.f_locals.get, code.co_varnames[: code.co_argcount]):
                if (path := _as_path(value)) is None:
                    continue
                if code.co_name in _TESTS_OF_FILES and not _is_incidental(frame):
                    self.files[code.co_name, path] = existence_guard(path)
                elif os.path.isfile(path):
                    self.note_read(path, frame)

    def note_read(self, path: str | bytes, frame: FrameType, *, is_opened: bool = False) -> None:
        if not _is_incidental(frame):
            if is_opened and (guard := unstamped_write_guard(path)):
                self.files["open", path] = guard
            self.files[path] = file_guard(path)
            self.has_asked_others |= os.fsdecode(path).startswith(_KERNEL_FILES)


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def _is_incidental(frame: FrameType | None) -> bool:
    """Whether this runs to import a module, to quote source in a warning, to log, or to guard a file."""
    while frame and frame.f_globals.get("__name__") not in _INCIDENTAL_MODULES:
        frame = frame.f_back
    return frame is not None


def _first_argument(frame: FrameType) -> Any:
    """A decorator's wrapper takes it in `*args`."""
    if (code := frame.f_code).co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    rest = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount]) if code.co_flags & CO_VARARGS else None
    return rest[0] if type(rest) is tuple and rest else None


def _as_path(value: Any) -> str | None:
    """The names of source files are passed about to say where something happened."""
    with contextlib.suppress(AttributeError):  # a path that is not yet initialised
        if issubclass(type(value), str | PurePath) and not str(value).endswith(".py"):
            return str(value)
    return None


@functools.cache
def _listen_for_files() -> None:
    """An audit hook can never be removed, so there is one, which does next to nothing outside a recording."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (recording := _current.get()) is None:
            return
        if event in _TALKS_TO_OTHERS:
            recording.has_asked_others |= not _is_incidental(sys._getframe())
        elif isinstance(path := "." if args[0] is None else args[0], str | bytes | os.PathLike):
            if event == "open" and args[2] & _WRITE_FLAGS:
                recording.files.pop(os.fspath(path), None)
                recording.files.pop(("open", os.fspath(path)), None)
            else:
                recording.note_read(os.fspath(path), sys._getframe(), is_opened=event == "open")

    sys.addaudithook(hook)
