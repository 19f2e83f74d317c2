"""The state that a call of a module can read beyond its `Call`: globals, classes, arrays and other objects.

A trace holds such values as constants, so they are guarded. The search goes through the functions that have run. It
errs on the side of too many guards, since one that fails only has the existing traces checked again.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lstmc.errors import Error
from lstmc.support.guards import Guards, Reachable
from lstmc.support.guards.bytecode import Step
from lstmc.support.guards.checks import NEVER_HOLDS, Guard, content_guard
from lstmc.support.guards.randomness import is_erratic
from lstmc.support.guards.values import is_library
from lstmc.torch.calls import BOOKKEEPING, Call, Replacement
from lstmc.torch.origins import RECORDING
from lstmc.torch.trees import nodes_of

DRAWS = (
    "it draws from a generator whose numbers would be the same at every compiled call; "
    "draw with PyTorch's default one, as in torch.where(torch.rand(()) < ratio, target, guess)"
)
_SEEDING = {"manual_seed", "set_state"}
_COPYING = {"__getstate__", "__setstate__", "__deepcopy__", "__reduce__", "__reduce_ex__"}
_CONTAINERS = (tuple, list, set, frozenset, dict)
_MOST_GUARDS = 50_000
_TABLES = ("_parameters", "_buffers", "_modules")


class Reads(Reachable):
    """The state as it is now. What `Call.kind` tells apart, and the tensors of the call, get no guards."""

    def __init__(self, call: Call) -> None:
        self._module_name = type(call.module).__name__
        self._modules, self._leaves = call.modules, call.leaves
        self._left_out = {id(call.modules[i]): names for i, names in call.changes.unread.items() if call.modules[i:]}
        self._tensors = set(map(id, call.tensors))
        self._nodes = nodes_of(call.contents())  # kept alive, so that no id is used again
        self._containers = set(map(id, self._nodes)) - set(map(id, call.leaves))
        self._shared: set[int] = set()
        self._unread: dict[int, set[str]] = {id(module): set() for module in call.modules}
        self._texts = {leaf for leaf in call.leaves if isinstance(leaf, str)}
        self._labels: dict[int, str] = {}  # the name by which each cell and each container was reached
        self._logs: list[tuple[Any, int]] = []  # the containers that are only added to, with their lengths
        self._scanned: Any = self  # the module whose class is being searched, if one is
        self._codes: set[CodeType] = set()
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of that code
        self._classes = {base for module in call.modules for base in type(module).__mro__[:-1]}
        self._packages = {x.partition(".")[0] for m in call.modules for x in _homes(type(m))}
        modules = call.modules
        if isinstance(call.function, FunctionType):  # a static method reaches only the modules that it is given
            modules = [m for x in call.argument_leaves if isinstance(x, torch.nn.Module) for m in x.modules()]
        roots = [*modules, call.function, *(m.forward for m in modules), *call.hooks(), *call.argument_leaves]
        roots += [torch.Tensor, *self._texts]
        super().__init__(roots, lambda value: id(value) in self._tensors, RECORDING)
        # A class may gain an attribute that hides a base's, and PyTorch's own classes may be patched.
        for kind in self._classes:
            members = vars(kind)
            self._guards[id(kind), "members"] = Guard(functools.partial(_are, members, tuple(members.values())), True)
        # A guard that fails at once reads something that is made anew each time.
        guards: Any = self._guards.items()
        self._containers -= self._shared
        self._held = {key: guard for key, guard in guards if key[0] not in self._containers and guard.holds()}

    def guards(self) -> Guards:
        if self._has_connection or self._recording.has_asked_others:
            return Guards([NEVER_HOLDS])
        return Guards([*self._held.values(), *self._recording.files.values()])

    def may_read(self, index: int, name: str) -> bool:
        """Whether the code may read this attribute of one of the call's modules."""
        return index < len(self._modules) and self._may_read(self._modules[index], name)

    def tests_identity(self) -> bool:
        """Whether the code may ask if two tensors are one."""
        return any(map(_tests_identity, self._codes))

    def refuse_tensor_attributes(self) -> None:
        """A trace's tensors lack what the user has attached to the real ones, so `hasattr` would mislead the code."""
        attached = {name for x in self._leaves if isinstance(x, torch.Tensor) for name in vars(x)}
        for name in sorted(attached & self._names):
            raise Error(
                f"{self._module_name} may read the attribute {name!r} of a tensor, which a compiled call does not see; "
                "pass it as an argument, or keep it in the module"
            )

    def integers(self) -> set[int]:
        """Those that the code names or can read, alone or in a container."""
        found = [*self._leaves, *self._seen.values(), *(x.expected for x in self._guards.values())]
        found += [constant for code in self._codes for constant in code.co_consts]
        items = (x for own in found for x in (own if isinstance(own, _CONTAINERS) else [own]))
        return {int(x) for x in items if isinstance(x, int | np.integer)}

    def changed(self) -> list[str]:
        """The names of what has changed since the search."""
        return sorted({self._label(*key) or "an object" for key, guard in self._held.items() if not guard.holds()})

    def grown(self) -> list[str]:
        """The names of the logs that have been added to since the search."""
        return [
            self._labels.get(id(log)) or "a list"
            for log, length in self._logs
            if len(log) != length and id(log) not in self._containers
        ]

    def refuse_changes(self, run: Callable[[], object]) -> None:
        """Compiled calls would not repeat a change that `run` makes, which matters if the module also reads it."""
        run()
        if self.has_drawn() or (id(torch.default_generator) in self._seen and self._names & _SEEDING):
            raise Error(f"cannot compile {self._module_name}: {DRAWS}")
        instructions = (x for code in self._codes for x in dis.get_instructions(code))
        loads = Counter(x.argval for x in instructions if x.opname.startswith("LOAD") and "FAST" not in x.opname)
        # An iterator does not show whether it has moved on.
        iterators = (x for x in self._seen.values() if isinstance(x, Iterator) and is_erratic(x) and loads["next"])
        read = [self._labels.get(id(x), "an iterator") for x in iterators if not _is_unstarted(x)]
        # A counter that is loaded only to be raised has no bearing on the results.
        for name in read + [name for name in self.changed() if loads[name] > 1]:
            raise Error(
                f"{self._module_name} both reads and changes {name!r}, which compiled calls would leave as it is; "
                "keep it in a buffer, or as a number or a tensor in an attribute of a module"
            )

    def _label(self, holder: int, part: Hashable) -> str | None:
        """The name of an attribute, a variable or a key, or else that of its container."""
        name = part[1] if isinstance(part, tuple) else part
        is_named = isinstance(name, str) and part not in ("contents", "content", "size", "items", "version")
        return str(name) if is_named else self._labels.get(holder)

    def _read(self, holder: Any, part: Hashable, read: Callable[..., Any], *args: Any) -> Any:
        value = super()._read(holder, part, read, *args)
        self._labels[id(value)] = self._label(id(holder), part) or ""
        if id(holder) not in self._containers and id(holder) not in self._unread:
            self._share(value)
        if id(value) in self._tensors and value.requires_grad and isinstance(holder, list | tuple | dict):
            del self._guards[id(holder), part]
        return value

    def _share(self, value: Any) -> None:
        """Code that finds a part of the call in another way than through its module gets no stand-in for it."""
        if id(value) in self._containers or id(value) in self._tensors:
            self._shared.update(map(id, nodes_of(value)))
            for x in nodes_of(value):
                if isinstance(x, torch.Tensor) and not x.requires_grad:
                    self._array(x)

    def _follow(self, value: Any, steps: Iterable[Step]) -> None:
        kind, name = next(iter(steps := list(steps)), (None, ""))
        if id(value) in self._unread and kind == "attribute" and not self._may_read(value, name):
            self._unread[id(value)].add(name)
        else:
            super()._follow(value, steps)

    def _attribute(self, holder: Any, name: str) -> Any:
        if isinstance(holder, list | set | deque):
            self._logs.append((holder, len(holder)))
        if id(holder) not in self._unread or isinstance(holder, ModuleType):
            return super()._attribute(holder, name)
        for base in type(holder).__mro__:  # `super()` finds the methods that the instance does not show
            if isinstance(member := vars(base).get(name), FunctionType | property):
                super()._descriptor(holder, member)
        tables = (vars(holder), *(vars(holder)[table] for table in _TABLES))
        table = next((table for table in tables if name in table), None)
        if table is None or name in self._left_out.get(id(holder), ()):
            return super()._attribute(holder, name)
        self._labels[id(table[name])] = name
        return None if name in BOOKKEEPING else table[name]

    def _may_read(self, module: Any, name: str) -> bool:
        """A module often holds much that `forward` leaves alone, such as a trainer with its data."""
        if name in self._names or name in self._texts:
            return True
        if isinstance(module, ModuleType):
            return False
        member = self._members(type(module)).get(name)
        if isinstance(member, FunctionType | property | classmethod | staticmethod):
            return any(name[: end + 1] in self._names for end in range(1, len(name)) if name[end] == "_")
        # PyTorch's own layers call what they are given, and `getattr` may be given any name.
        is_called = isinstance(vars(module).get(name), FunctionType) or type(module).__module__.startswith("torch.")
        return is_called or (not name.startswith("_") and not self._names.isdisjoint(("getattr", "vars", "__dict__")))

    def _escape(self, value: Any) -> None:
        if len(self._guards) > _MOST_GUARDS:
            raise Error(f"the code of {self._module_name} can reach too many values outside it to check them all")
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):  # PyTorch calls these
            self._pending += [getattr(value, name) for name in ("forward", "setup_context", "backward", "vjp")]
        # A class of another installed package is followed only to the attributes that are read from it by name.
        home = value.__module__ if isinstance(value, type) else "builtins"
        if not is_library(home) and self.is_dependency(getattr(sys.modules.get(home), "__dict__", {})):
            return
        super()._escape(value.original if isinstance(value, Replacement) else value)

    def _descriptor(self, holder: Any, descriptor: Any) -> None:
        """A module's overridden methods wait until code names them, and it is not copied or pickled in a call."""
        name = getattr(getattr(descriptor, "fget", descriptor), "__name__", "")
        if holder is not self._scanned or (name.startswith("__") and name not in _COPYING):
            super()._descriptor(holder, descriptor)

    def _object(self, value: Any) -> None:
        self._scanned = value if isinstance(value, torch.nn.Module) and id(value) in self._unread else self
        super()._object(value)
        self._scanned = self
        if isinstance(value, ModuleType):
            self._unread.setdefault(id(value), set())
        if id(value) in self._unread:  # code that is reached later may name one of these
            self._objects.append((value, self._unread[id(value)]))

    def _function(self, function: FunctionType, instance: Any) -> None:
        if not self._recording.may_have_run(function.__code__):
            return
        self._labels |= zip(map(id, function.__closure__ or ()), function.__code__.co_freevars, strict=True)
        super()._function(function, instance)
        if (id(function), "__code__") in self._guards:
            self._codes.update(_nested(function.__code__))
            self.namespaces[id(function.__globals__)] = function.__globals__

    def _guard_content(self, holder: Any, array: Any) -> None:
        try:
            super()._guard_content(holder, array)
        except Error:  # the system cannot watch it, and PyTorch would take it all the same
            self._guards[id(holder), "content"] = content_guard(array)


def _homes(kind: type) -> set[str]:
    """The Python modules that define a class and the `forward` of its bases."""
    return {kind.__module__, *(base.__module__ for base in kind.__mro__ if "forward" in vars(base))}


def _is_unstarted(iterator: Any) -> bool:
    """Each decorator that `contextlib.contextmanager` makes holds such a generator."""
    return inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED


def _are(members: Any, before: tuple[Any, ...]) -> bool:
    return len(members) == len(before) and all(map(operator.is_, members.values(), before))


def _nested(code: CodeType) -> list[CodeType]:
    """The code itself, and that of the functions that are defined in it at any depth."""
    return [code, *(x for inner in code.co_consts if isinstance(inner, CodeType) for x in _nested(inner))]


@functools.lru_cache(maxsize=4096)
def _tests_identity(code: CodeType) -> bool:
    """Whether it has an `is` with something other than a constant such as None, or calls `id`."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    has_test = any(second.opname == "IS_OP" and first.opname != "LOAD_CONST" for first, second in pairs)
    return has_test or "id" in code.co_names
