"""What a run that lstmc makes finds in the place of a module's attributes, and of some global names."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch.nn import Module


@contextlib.contextmanager
def scratch_attributes(modules: Sequence[Module]) -> Iterator[None]:
    """Within this block, this thread works on copies of the modules' attributes, and others on the originals."""
    originals = {id(module): vars(module) for module in modules}
    with _diverted(originals) if len(sys._current_frames()) > 1 else contextlib.nullcontext():
        try:
            for module in modules:
                object.__setattr__(module, "__dict__", dict(originals[id(module)]))
            yield
        finally:
            for module in modules:
                object.__setattr__(module, "__dict__", originals[id(module)])


@contextlib.contextmanager
def rebound(bindings: Sequence[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Within this block, each namespace has the given value under the given name."""
    with contextlib.ExitStack() as stack:
        for table, name, value in bindings:
            stack.callback(table.update, {name: table[name]}) if name in table else stack.callback(table.pop, name)
            table[name] = value
        yield


def _diverted(originals: dict[int, dict[str, Any]]) -> contextlib.AbstractContextManager[Any]:
    """Other threads read and write these attributes, by the ids of their modules. The caller must be `alone`."""
    owner, own_get = threading.get_ident(), Module.__getattribute__

    def original(module: Module) -> dict[str, Any] | None:
        return None if threading.get_ident() == owner else originals.get(id(module))

    def get(module: Module, name: str) -> Any:
        if (attributes := original(module)) is None or _is_property(module, name):
            return attributes if name == "__dict__" and attributes is not None else own_get(module, name)
        return attributes[name] if name in attributes else class_attribute(module, name)

    def writing(write: Callable[..., None]) -> Callable[..., None]:
        def diverted(module: Module, name: str, *value: Any) -> None:
            if (attributes := original(module)) is not None and not _is_property(module, name):
                object.__setattr__(module := object.__new__(Module), "__dict__", attributes)
            write(module, name, *value)

        return diverted

    writers = {name: writing(getattr(Module, name)) for name in ("__setattr__", "__delattr__")}
    return mock.patch.multiple(Module, __getattribute__=get, **writers)  # type: ignore[call-overload,no-any-return]


def class_attribute(module: Module, name: str) -> Any:
    """What `getattr` would find in the module's class, whatever the module itself holds."""
    for base in type(module).__mro__:
        if name in vars(base):
            member = vars(base)[name]
            return member.__get__(module, type(module)) if hasattr(type(member), "__get__") else member
    raise AttributeError(name)  # so Python goes on to `Module.__getattr__`


def _is_property(module: Module, name: str) -> bool:
    return inspect.isdatadescriptor(inspect.getattr_static(type(module), name, None))
