"""`lstmc.torch.compile`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Self

import torch
from cachetools import FIFOCache

from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.torch.autograd import is_being_transformed
from lstmc.torch.calls import GLOBAL_HOOKS, OWN_HOOKS, Call, example_call
from lstmc.torch.variants import MOST_KINDS, Variants, warn_at

# A trace puts stand-ins into the module, where no other thread's call must find them.
_lock = threading.RLock()


def compile(
    module: torch.nn.Module, example_inputs: Any, *, precision: str | None = None, threads: int | None = None
) -> torch.nn.Module:
    """A module that computes the same in native code, forward and backward, and shares all that `module` holds.

    example_inputs: a tensor, a tuple of `forward`'s arguments, or a dict of them by name.
    precision: as for `lstmc.compile`, but not "int8". Inputs, outputs and parameters keep their types.
    threads: at most this many. None means `torch.get_num_threads()`.
    """
    options = Options.checked(precision=precision, accumulate=None, threads=threads, backend="llvm")
    if options.precision == INT8_PRECISION:
        raise Error("int8 needs weights that never change; use lstmc.compile(lstmc.torch.trace(...), precision='int8')")
    with _lock:
        call = example_call(module, example_inputs)
        compiled = Compiled(call.module, precision, threads)
        compiled._variants(call).prepare(call)
    return compiled


class Compiled(torch.nn.Module):
    """It has the original's own tables of parameters, buffers and submodules, so the state dicts are the same."""

    _original: torch.nn.Module
    _options: tuple[str | None, int | None]
    _kinds: FIFOCache[Hashable, Variants]

    def __init__(self, module: torch.nn.Module, precision: str | None, threads: int | None) -> None:
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        vars(self).update(vars(torch.nn.Module()), _original=module, _options=(precision, threads))
        vars(self).update(_kinds=FIFOCache(MOST_KINDS))
        vars(self).update({name: vars(module)[name] for name in shared})
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed() or any(isinstance(x, torch.fx.Proxy) for x in args):
            return self._original(*args, **kwargs)
        return self._hidden_forward(args, kwargs) if "torch._dynamo" in sys.modules else self._forward(args, kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """A hook for all modules runs on the original, so it must not run on this one too."""
        if not any(OWN_HOOKS(self)):
            return self.forward(*args, **kwargs)
        if any(GLOBAL_HOOKS):
            raise Error("a hook for all modules would run twice; move the compiled module's own hooks to the original")
        return super()._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _lock:
            call = Call(self._original, args, kwargs)
            executable = self._variants(call).executable(call)
        return executable(call)

    _hidden_forward = torch._disable_dynamo(_forward)  # type: ignore[attr-defined]

    def _variants(self, call: Call) -> Variants:
        precision, threads = self._options
        key = call.kind, threads or torch.get_num_threads()
        if (variants := self._kinds.get(key)) is None:
            call.require_cpu()
            variants = self._kinds[key] = Variants(precision, key[1])
            warn_at(len(self._kinds), call, "its attributes or its other arguments keep changing; hold them in tensors")
        return variants

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self._original.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or name == "_compiled_call_impl"
        vars(self).update({name: value}) if is_own else setattr(self._original, name, value)

    def __repr__(self) -> str:
        return f"Compiled({self._original!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kinds": FIFOCache(MOST_KINDS)}

    def __prepare_scriptable__(self) -> NoReturn:
        raise Error("torch.jit.script cannot compile code that runs outside PyTorch; script the original module")
