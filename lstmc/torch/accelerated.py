"""`lstmc.torch.accelerate`, `explain` and `restore`.

Each module that could gain gets a `Part` in the place of its `forward`. The outermost part that is called is tried
first. Where it is refused, or does not gain, it runs in PyTorch, and so the parts within it are called and tried.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from lstmc import pickles
from lstmc.errors import Error
from lstmc.torch.compiled import Compiled
from lstmc.torch.dispatch import Dispatcher
from lstmc.torch.exclusion import alone
from lstmc.torch.parts import Part

M = TypeVar("M", bound=torch.nn.Module)


def accelerate(model: M, *, methods: Iterable[str] = (), precision: str | None = None, threads: int | None = None) -> M:
    """Make the model run native code wherever it can and gains by it, forward and backward. It is changed in place.

    methods: the names of the model's methods to cover besides `forward`.
    precision: as for `lstmc.compile`, but not "int8". Inputs, outputs and parameters keep their types.
    threads: at most this many. None means `torch.get_num_threads()`.
    """
    names = ["forward", *([methods] if isinstance(methods, str) else methods)]
    Dispatcher(precision, threads)  # a wrong option is refused before anything changes
    for name in names:
        method = getattr(_checked(model), name, None) if isinstance(name, str) else None
        if not callable(method) or isinstance(method, torch.nn.Module):
            raise Error(f"{type(model).__name__} has no method {name!r}; methods takes names, as in methods=['loss']")
    with alone():
        for module in restore(model).modules():
            if not isinstance(module, torch.jit.ScriptModule | Compiled) and (module is model or _may_gain(module)):
                parts = dict.fromkeys(names if module is model else names[:1], (precision, threads, module is model))
                _install(module, parts)
    return model


def restore(model: M) -> M:
    """Undo `accelerate`."""
    with alone():
        for module in _checked(model).modules():
            for part in _parts(module):
                part.remove()
                vars(module).pop("__reduce_ex__", None)
    return model


def explain(model: torch.nn.Module) -> str:
    """Which parts of an accelerated model have run natively so far, and why the others have run in PyTorch."""
    parts = [(name, part) for name, module in _checked(model).named_modules() for part in _parts(module)]
    lines = [line for name, part in parts for line in part.describe(name)]
    if not parts:
        return f"{type(model).__name__} runs in PyTorch: it is not accelerated, or it is all TorchScript"
    return "\n".join(lines) or f"{type(model).__name__} has not been called since it was accelerated"


def _checked(model: M) -> M:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model


def _may_gain(module: torch.nn.Module) -> bool:
    """One of PyTorch's own layers is a single operator, unless it is recurrent or holds other layers."""
    home = type(module).forward.__module__ or ""
    if not home.startswith("torch.") or isinstance(module, torch.nn.RNNBase):
        return not home.startswith("lstmc.")
    return type(module).forward is not torch.nn.Module.forward and next(module.children(), None) is not None


def _parts(module: torch.nn.Module) -> list[Part]:
    return [x for x in vars(module).values() if isinstance(x, Part)]


def _install(module: torch.nn.Module, settings: dict[str, Any]) -> None:
    vars(module).update({name: Part(module, name, *own) for name, own in settings.items()})
    vars(module)["__reduce_ex__"] = functools.partial(_reduced, module)


def _reduced(module: torch.nn.Module, protocol: int) -> Any:
    """A copy gets parts of its own. Those of a shallow one would otherwise run the original module."""
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    if reduced[0] is not copyreg.__newobj__ or not isinstance(reduced[2], dict):  # type: ignore[attr-defined]
        return reduced
    parts = {part.name: part.settings for part in _parts(module) if part.previous is None}
    state = {name: value for name, value in reduced[2].items() if name not in (*parts, "__reduce_ex__")}
    return pickles.restore, ("accelerated", type(module), parts), state


def unpickle(kind: Any, settings: dict[str, Any]) -> torch.nn.Module:
    """An empty module, which is then given its state."""
    module: torch.nn.Module = kind.__new__(kind)
    _install(module, settings)
    return module
