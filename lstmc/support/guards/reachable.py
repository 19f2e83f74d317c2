"""The search for the state that a function can read.

It starts from the access paths in the function's bytecode, and guards each step of them. The value at the end of a
path escapes: a container with all its items, a function with its own paths, and any other object with the attributes
that some reached code names. No code of the user's is run, but for `__getattr__` and the reads of containers.

A library may be patched, so its names are guarded like the user's. Within it, only the code that has run is followed.
"""

from __future__ import annotations

import array
import builtins
import contextlib
import copy
import ctypes
import dataclasses
import importlib.util
import inspect
import io
import mmap
import os
import pickle
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, cached_property, partial, partialmethod, singledispatchmethod
from operator import attrgetter, eq, getitem
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lstmc.support.guards.bytecode import Path, Step, reads
from lstmc.support.guards.checks import (
    MISSING,
    NEVER_HOLDS,
    SCALARS,
    Guard,
    Guards,
    buffer_guard,
    content_guards,
    equal_to_now,
)
from lstmc.support.guards.files import file_guard
from lstmc.support.guards.libraries import UNFOLLOWED, callees, is_patch, methods_that_ran
from lstmc.support.guards.randomness import generator_state, global_generators, is_erratic
from lstmc.support.guards.recording import Recording
from lstmc.support.guards.settings import setting_guards
from lstmc.support.guards.values import (
    class_members,
    has_native_state,
    is_connection,
    is_frozen,
    is_library,
    is_mock,
    is_numpy_scalar,
    is_tally,
    is_tensor,
    own_attributes,
    package_of,
    patchable_classes,
    wrapped_by,
)

_INSTALLED = {"site-packages", "dist-packages"}
_MAX_OWN_MODULES = 16  # a package that has loaded more is searched like an installed one, wherever it lies
_REFLECTION = {"getattr", "hasattr", "vars", "attrgetter", "__dict__"}
_WRITES = {"append", "appendleft", "extend", "add"}
_LAYOUT = {"shape", "dtype", "ndim", "size", "__len__"}
_HOUSEKEEPING = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
_MAX_ITEM_GUARDS = 32


class Reachable:
    """The state that can be read from `roots`, as it is now. The search stops at values that are `opaque`.

    In a dependency, it goes only through the code that `recording` saw run.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        opaque: Callable[[Any], bool] = lambda value: False,
        recording: Recording | None = None,
    ) -> None:
        self._roots, self._opaque, self._recording = roots, opaque, recording or Recording()
        self._guards: dict[Hashable, Guard] = {}  # by the id of the holder, and the part of it
        self._seen: dict[Hashable, Any] = {}  # it keeps the values alive, so that no id is used again
        self._pending = [*roots, *self._recording.classes]
        self._content_keys: set[Hashable] = set()  # the keys of the guards on what arrays hold
        self._names: set[str] = set()
        self._strings: set[str] = set()  # those that were reached, by which `getattr` may pick a library's function
        self._used = set(self._recording.modules)  # the modules and the built-in names that the code uses
        self._library_functions: set[FunctionType] = set()  # those whose callees have been guarded
        self._reflects = False  # whether the user's code reads attributes by computed names
        self._objects: list[tuple[Any, set[str]]] = []  # each with the attributes that no code has named so far
        self._generators: list[tuple[Any, bytes | None]] = []
        self._global_generators = [(x, generator_state(x)) for x in global_generators()]
        self._members: Callable[[type], dict[str, Any]] = cache(class_members)
        self._is_erratic = self._reads_environment = self._has_connection = False
        while self._pending:
            while self._pending:
                self._escape(self._pending.pop())
            for holder, unnamed in self._objects:
                for name in self._readable(holder, unnamed):
                    unnamed.remove(name)
                    self._follow(holder, [("attribute", name)])
        used = {*self._names, *self._used, *map(package_of, self._used)}
        self._settings = {(id(setting_guards), name): guard for name, guard in setting_guards(used)}
        self._guards.update(self._settings.items())
        for name in self._names if self._reads_environment else ():
            if name.isidentifier() and (name.isupper() or name in os.environ):
                self._guards[id(os.environ), name] = equal_to_now(os.environ.get, name)
        if self._names & _REFLECTION:  # `getattr` and `hasattr` may look for an attribute that is not there yet
            for attributes in (own_attributes(x) for x, _ in self._objects if not isinstance(x, ModuleType | type)):
                self._guards[id(attributes), "size"] = equal_to_now(len, attributes)

    def has_drawn(self) -> bool:
        """Whether a random number generator that was reached has moved on since."""
        return any(generator_state(generator) != state for generator, state in self._generators)

    def may_vary(self) -> bool:
        """Whether a function that has run since may give something else next time, though no guard fails."""
        updated = (not guard.holds() for guard in self._guards.values())
        return self._is_erratic or any(updated) or any(generator_state(x) != old for x, old in self._global_generators)

    def goes_beyond(self, other: Reachable) -> bool:
        """Whether this search found state or sources of change that the other did not."""
        has_more_sources = self._is_erratic > other._is_erratic or len(self._generators) > len(other._generators)
        return has_more_sources or self._state_count() > other._state_count()

    def _state_count(self) -> int:
        """The guards on data. A run shows more of a library's code and settings, but is not taken to change them."""
        expected = (guard.expected for key, guard in self._guards.items() if key not in self._settings)
        return sum(not (x is None or x is MISSING or callable(x) or inspect.isdatadescriptor(x)) for x in expected)

    def steady_keys(self) -> set[Hashable]:
        """Those of the guards that still hold."""
        return {key for key, guard in self._guards.items() if guard.holds()}

    def guards_for_trace(self, steady: Container[Hashable] = ()) -> Guards:
        """Guards for a trace that has ended, and that began with the state that this search found.

        The counts and logs that each trace changes are left out, or each would undo the one before. If an earlier
        trace left a part `steady`, or if that is an array, another thread changed it, and so its guard fails.
        """
        if self._has_connection or self._recording.has_asked_others:
            return Guards([NEVER_HOLDS])
        now = Reachable(self._roots, self._opaque, self._recording)._guards
        changed = self._guards.keys() - self.steady_keys()
        tallies = {key for key in changed & now.keys() if now[key].by_value or is_tally(now[key].expected)}
        # A guard that fails at once reads something that is made anew each time.
        kept = {key: guard for key, guard in now.items() if key not in tallies and guard.holds()}
        kept |= {key: guard for key, guard in self._guards.items() if key in steady or key in self._content_keys}
        return Guards([*kept.values(), *self._recording.files.values()])

    def _readable(self, holder: Any, names: set[str]) -> set[str]:
        """Those of an object's attributes that the code may read."""
        reflects = not self._names.isdisjoint(_REFLECTION)
        # Most dependencies call `getattr` somewhere, and their modules and classes hold all their code.
        if isinstance(holder, ModuleType | type):
            home = vars(inspect.getmodule(holder) or holder)
            if is_library(home.get("__name__")):
                return names & self._names | (names & self._strings if self._reflects else set())
            reflects = self._reflects and not self.is_dependency(home)
        return set(names) if reflects else names & self._names

    def _is_new(self, key: Hashable, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _read(self, holder: Any, part: Hashable, read: Callable[..., Any], *args: Any) -> Any:
        """Guard the identity of `read(*args)`, and give it."""
        try:
            value = read(*args)
        except Exception:  # an empty cell, an index out of range, or a fault in the user's `__getattr__`
            return MISSING
        self._guards[id(holder), part] = Guard(partial(read, *args), value, by_value=isinstance(value, MethodType))
        return value

    def _entry(self, table: dict[Any, Any], key: Hashable) -> Any:
        return self._read(table, ("item", key), dict.get, table, key, MISSING)

    def _follow(self, value: Any, steps: Iterable[Step]) -> None:
        for kind, key in steps:
            if value is MISSING or self._opaque(value):
                return
            if kind == "attribute":
                value = self._attribute(value, key)
            elif type(value) is dict:
                value = self._entry(value, key)
            elif type(value) in (list, tuple):
                value = self._read(value, ("item", key), getitem, value, key)
            else:
                break
        self._pending.append(value)

    def _attribute(self, holder: Any, name: str) -> Any:
        """The attribute's value, or `MISSING` where there is nothing more for the path to follow."""
        if isinstance(holder, ModuleType):
            self._used.add(holder.__name__)
            return self._entry(vars(holder), name)
        if isinstance(holder, np.ndarray) and name in _LAYOUT:
            self._guard_layout(holder)
            return MISSING
        if isinstance(holder, list | set | deque) and name in _WRITES:
            return MISSING
        if type(holder) in (list, set, deque, dict) and name == "__len__":
            self._guards[id(holder), len] = equal_to_now(len, holder)
            return MISSING
        found = inspect.getattr_static(holder, name, MISSING)
        is_own = not isinstance(holder, type) and name in own_attributes(holder)
        if found is MISSING:
            self._pending.append(holder)
        elif not is_own and hasattr(type(found), "__get__") and not isinstance(found, MemberDescriptorType):
            self._descriptor(holder, found)
            if not isinstance(found, FunctionType):  # to read it could run code
                for base in patchable_classes(holder if isinstance(holder, type) else type(holder)):
                    self._read(base, ("member", name), vars(base).get, name)
                return MISSING
        return self._read(holder, name, getattr, holder, name, MISSING)

    def _descriptor(self, holder: Any, descriptor: Any) -> None:
        """Follow the function behind a method or a property. What a library's code reads of `holder` is unknown."""
        function = descriptor
        for kind, field in (
            (property, "fget"),
            (cached_property | partialmethod | singledispatchmethod, "func"),
            (classmethod, "__func__"),
        ):
            function = getattr(descriptor, field) if isinstance(descriptor, kind) else function
        if isinstance(function, FunctionType) and not is_library(function.__globals__.get("__name__")):
            is_unbound = isinstance(holder, type) and not isinstance(descriptor, classmethod)
            self._pending.append(function if is_unbound else MethodType(function, holder))
        else:
            self._pending += [holder, getattr(descriptor, "__func__", function)]

    def _escape(self, value: Any) -> None:
        if type(value) is str:
            self._strings.add(value)
        if value is MISSING or type(value) in SCALARS or is_numpy_scalar(value) or self._opaque(value):
            return
        if value is sys.modules or not self._is_new(id(value), value):  # that table leads to all the code there is
            return
        if is_mock(value) or is_connection(value):
            self._has_connection = True
        elif (state := generator_state(value)) is not None:
            self._generators.append((value, state))
        elif value is os.environ or value is os.getenv:
            self._reads_environment = True
        elif isinstance(value, ContextVar):
            self._pending.append(self._read(value, "value", value.get, MISSING))
        elif isinstance(value, io.FileIO | io.BufferedReader | io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):  # it is closed, or has no file
                if not value.writable():
                    self._guards[id(value), "content"] = file_guard(value.fileno())
        elif isinstance(value, io.BytesIO | io.StringIO):
            with contextlib.suppress(ValueError):  # it is closed
                self._guards[id(value), "content"] = equal_to_now(value.getvalue)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            self._function(value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            self._function(value, MISSING)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._is_erratic |= is_erratic(value)
            self._used.add(getattr(value, "__name__", ""))
            self._pending += [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, np.ndarray) or is_tensor(value):
            self._array(value)
        else:
            self._items(value)
            self._object(value)
            if has_native_state(value):
                self._native_state(value)

    def _function(self, function: FunctionType, instance: Any) -> None:
        if not self._is_new((id(function), id(instance)), (function, instance)):
            return
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_library(function.__globals__.get("__name__")):
            self._is_erratic |= is_erratic(function)
            self._used |= {function.__module__, function.__name__}
            if self._recording.may_have_run(code):
                self._library_function(function)
            self._pending += [instance, *wrapped_by(function)]
            return
        found = reads(code)
        is_dependency = self.is_dependency(function.__globals__)
        if is_dependency and not self._recording.may_have_run(code):
            # A search before the run must still find the generators, to tell whether they have drawn.
            named = (function.__globals__.get(path.name) for path in found.paths if path.scope == "global")
            self._pending += [x for x in named if generator_state(x) is not None]
            self._pending += [instance, *wrapped_by(function)]
            return
        names = found.names | {path.name for path in found.paths if path.name in _REFLECTION}
        self._names |= names
        self._reflects |= not is_dependency and not names.isdisjoint(_REFLECTION)
        for name in ("__code__", "__defaults__", "__kwdefaults__", *vars(function).keys() & found.names):
            if getattr(function, name) is not None:
                self._pending.append(self._read(function, name, getattr, function, name))
        if vars(function):
            self._objects.append((function, {name for name in vars(function) if not name.startswith("__")}))
        if not code.co_argcount or "__class__" in cells:  # `*args` and `super()` take the instance without its name
            self._pending.append(instance)
        by_text = found.names if Path("global", "globals") in found.paths else ()
        for path in (*found.paths, *(Path("global", name) for name in by_text)):
            if path.scope != "local":
                self._follow(self._variable(function.__globals__, path), path.steps)
            elif cell := cells.get(path.name):
                self._follow(self._read(cell, "contents", getattr, cell, "cell_contents"), path.steps)
            elif code.co_argcount and path.name == code.co_varnames[0]:
                self._follow(instance, path.steps)

    def _library_function(self, function: FunctionType) -> None:
        for namespace, name in callees(function, self._recording, self._library_functions):
            if is_patch(callee := self._entry(namespace, name)):
                self._pending.append(callee)

    def _variable(self, namespace: dict[str, Any], path: Path) -> Any:
        if path.scope == "import":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(path.name, namespace.get("__package__"))
                self._pending.append(sys.modules.get(name.partition(".")[0]))
                return sys.modules.get(name, MISSING)
        elif path.name in namespace:
            return self._entry(namespace, path.name)
        elif not self.is_dependency(namespace):
            self._used.add(path.name)
            self._entry(namespace, path.name)
            if is_patch(builtin := self._entry(vars(builtins), path.name)):
                return builtin
        return MISSING

    def is_dependency(self, namespace: Mapping[str, Any]) -> bool:
        """Whether these are the globals of an installed or a large package, other than those of the roots.

        Its code may lead to thousands of functions, most of which never run.
        """
        if (package := package_of(namespace.get("__name__"))) in self._packages:
            return False
        is_installed = not _INSTALLED.isdisjoint(str(namespace.get("__file__")).split(os.sep))
        return is_installed or self._module_counts[package] > _MAX_OWN_MODULES

    @cached_property
    def _module_counts(self) -> Counter[str]:
        return Counter(map(package_of, list(sys.modules)))

    @cached_property
    def _packages(self) -> set[str]:
        functions = (inspect.unwrap(getattr(root, "func", root)) for root in self._roots if callable(root))
        return {package_of(getattr(function, "__module__", None)) for function in functions}

    def _guard_layout(self, value: Any) -> None:
        self._guards[id(value), "layout"] = equal_to_now(attrgetter("shape", "dtype"), value)

    def _guard_content(self, holder: Any, array: NDArray[Any]) -> None:
        for number, guard in enumerate(content_guards(array)):
            self._content_keys.add(key := (id(holder), ("content", number)))
            self._guards[key] = guard

    def _array(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._guard_layout(value)
            self._guard_content(value, np.asarray(value))
            self._pending += value.flat if value.dtype == object else ()
            for name in (attributes := own_attributes(value)):  # such as the mask of a masked array
                self._pending.append(self._read(value, name, attributes.get, name))
            return
        self._guards[id(value), "address"] = equal_to_now(value.data_ptr)
        with contextlib.suppress(RuntimeError):  # a tensor from inference mode counts no versions
            self._guards[id(value), "version"] = equal_to_now(getattr, value, "_version")
        with contextlib.suppress(RuntimeError, TypeError):  # NumPy lacks its type or its device
            self._guard_content(value, value.detach().numpy())

    def _native_state(self, value: Any) -> None:
        """Only a pickle shows what C code holds. An object that has none is taken for a connection."""
        try:
            self._guards[id(value), "content"] = equal_to_now(pickle.dumps, value)
        except Exception:  # each extension fails in its own way
            self._has_connection = True

    def _items(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, memoryview):
            self._guards[id(value), "content"] = equal_to_now(value.tobytes)
        elif isinstance(value, set | bytearray | array.array):
            self._guards[id(value), "size"] = Guard(partial(eq, value, copy.copy(value)), True)
            self._pending += value if isinstance(value, set) else ()
        elif isinstance(value, np.void | mmap.mmap | ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
            with contextlib.suppress(ValueError):  # it is closed, or holds objects
                self._guards[id(value), "content"] = buffer_guard(value)
        elif isinstance(value, list | deque | Mapping):
            items = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
            self._guards[id(value), "size"] = equal_to_now(list if isinstance(value, Mapping) else len, value)
            if len(items) > _MAX_ITEM_GUARDS and all(isinstance(item, SCALARS) for item in items.values()):
                saved = items if isinstance(value, Mapping) else copy.copy(value)
                self._guards[id(value), "items"] = Guard(partial(eq, value, saved), True)
                return
            get = value.get if isinstance(value, dict) else partial(getitem, value)
            self._pending += [*items, *(self._read(value, ("item", key), get, key) for key in items)]
        elif package_of(type(value).__module__) == "pandas" and hasattr(type(value), "to_numpy"):
            self._guards[id(value), "content"] = Guard(partial(value.equals, value.copy()), True, by_value=True)

    def _object(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._is_erratic |= is_erratic(value)
            self._used.add(value.__name__)
            self._objects.append((value, {name for name in vars(value) if not name.startswith("__")}))
            self._pending += [value.random] if value.__name__ in ("random", "numpy.random") else []
            return
        kind = value if isinstance(value, type) else type(value)
        classes = [base for base in kind.__mro__ if not is_library(base.__module__)]
        self._is_erratic |= not classes and is_erratic(value)
        for base in patchable_classes(kind):
            if is_library(base.__module__) and self._is_new((id(base), "members"), base):
                self._library_class(base)
        self._used.add(kind.__module__)
        own = set() if value is kind else set(own_attributes(value))
        members = [(name, member) for base in classes for name, member in vars(base).items()]
        for name, member in members:
            # Operators are called with no name, and `super()` finds methods that the instance does not show.
            is_special = name.startswith("__") and (value is kind or name not in _HOUSEKEEPING)
            is_hidden = not name.startswith("__") and self._members(kind)[name] is not member
            if isinstance(member, FunctionType | property) and (is_special or is_hidden):
                self._descriptor(value, member)
        names = own | {name for name, _ in members if not name.startswith("__")}
        if package_of(kind.__module__) == "lstmc" and not callable(value):
            return
        if dataclasses.is_dataclass(kind) or (callable(value) and len(classes) < len(kind.__mro__) - 1):
            # A library may read any of these, as `tree_map` does a dataclass's and a layer does its own.
            fields = own | (names & getattr(kind, "__dataclass_fields__", {}).keys())
            for name in fields:
                if is_frozen(kind):
                    self._pending.append(getattr(value, name, None))
                else:
                    self._follow(value, [("attribute", name)])
            names -= fields
        elif own and package_of(kind.__module__) not in UNFOLLOWED:
            for name in own & self._read_by_library(kind):
                self._follow(value, [("attribute", name)])
        if classes or isinstance(value, SimpleNamespace) or package_of(kind.__module__) in ("argparse", "_thread"):
            self._objects.append((value, names))

    def _library_class(self, kind: type) -> None:
        """Any method that the code names may be patched, and so may what the methods call."""
        if package_of(kind.__module__) != "lstmc":
            self._objects.append((kind, {name for name in dir(kind) if not name.startswith("__")}))
            for method in methods_that_ran(kind, self._recording):
                self._library_function(method)

    def _read_by_library(self, kind: type) -> set[str]:
        """The attributes that are named by those of a library's methods which ran, as a sparse matrix's `data` is."""
        bases = (base for base in kind.__mro__ if is_library(base.__module__))
        methods = (x for base in bases for x in methods_that_ran(base, self._recording))
        return {name for method in methods for name in reads(method.__code__).names}
