"""`lstmc.torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NoReturn, Self

import torch

from lstmc.errors import Error
from lstmc.torch.autograd import hidden_from_dynamo, in_pytorch, is_being_transformed
from lstmc.torch.calls import GLOBAL_HOOKS, OWN_HOOKS, Replacement, example_call
from lstmc.torch.dispatch import MISSED, Dispatcher
from lstmc.torch.exclusion import alone, calling
from lstmc.torch.execution import GuardFailure


def compile(
    module: torch.nn.Module, example_inputs: Any, *, precision: str | None = None, threads: int | None = None
) -> torch.nn.Module:
    """A module that computes the same in native code, forward and backward, and shares all that `module` holds.

    example_inputs: a tensor, a tuple of `forward`'s arguments, or a dict of them by name.
    precision: as for `lstmc.compile`, but not "int8". Inputs, outputs and parameters keep their types.
    threads: at most this many. None means `torch.get_num_threads()`.
    """
    with alone(math.inf):
        example = example_call(module, example_inputs)
        compiled = Compiled(module := example.module, precision, threads)
        dispatcher, (args, kwargs) = compiled._dispatchers[0], example.arguments
        dispatcher.prepare(dispatcher.sorted(module, args, kwargs, module)[0], is_checked=False)
    return compiled


class _Native(Replacement):
    """A module's `forward` as native code, with the module's own hooks or without them."""

    def __init__(self, module: torch.nn.Module, dispatcher: Dispatcher, *, has_hooks: bool) -> None:
        super().__init__(module, "forward")
        self.dispatcher, self._has_hooks = dispatcher, has_hooks

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calling as is_admitted:
            function = self.module if self._has_hooks else self.original
            if not is_admitted or is_being_transformed(args):
                return function(*args, **kwargs)
            call, kind = self.dispatcher.sorted(self.module, args, kwargs, function)
            if (result := kind.run(call)) is not MISSED:
                return result
            with alone() as is_alone:
                call, checked = self.dispatcher.prepare(call) if is_alone else (call, None)
            with contextlib.suppress(GuardFailure):  # rounding has decided a tie the other way
                if checked:
                    return checked(call)
            with in_pytorch():
                return function(*args, **kwargs)


class Compiled(torch.nn.Module):
    """It has the original's own tables of parameters, buffers and submodules, so the state dicts are the same."""

    _original: torch.nn.Module
    _options: tuple[str | None, int | None]

    def __init__(self, module: torch.nn.Module, precision: str | None, threads: int | None) -> None:
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        vars(self).update(vars(torch.nn.Module()), _original=module, _options=(precision, threads))
        vars(self).update({name: vars(module)[name] for name in shared})
        del vars(self)["training"]

    @functools.cached_property
    def _dispatchers(self) -> tuple[Dispatcher, Dispatcher]:
        """For calls with the original's hooks, and for its bare `forward`."""
        return Dispatcher(*self._options), Dispatcher(*self._options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            return self._original(*args, **kwargs)
        return _Native(self._original, self._dispatchers[0], has_hooks=True)(*args, **kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """A hook for all modules runs on the original, so it must not run on this one too."""
        if not any(OWN_HOOKS(self)):
            return self.forward(*args, **kwargs)
        if any(GLOBAL_HOOKS):
            raise Error("a hook for all modules would run twice; move the compiled module's own hooks to the original")
        return super()._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Within this block, the original's `forward` is native."""
        module = self._original
        with calling:
            has_hooks = any(OWN_HOOKS(module)) or any(GLOBAL_HOOKS)
            native = _Native(module, self._dispatchers[has_hooks], has_hooks=False)
            is_first = not isinstance(native.previous, _Native)
            if is_first:
                vars(module)["forward"] = native
        try:
            yield
        finally:
            with calling:
                if is_first:
                    native.remove()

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
        value = getattr(self._original, name)
        is_method = isinstance(value, MethodType) and value.__self__ is self._original
        return self._standing_in()(value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or name == "_compiled_call_impl"
        vars(self).update({name: value}) if is_own else setattr(self._original, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles its own code."""
        return {name: x for name, x in vars(self).items() if name not in ("_dispatchers", "_compiled_call_impl")}

    def __repr__(self) -> str:
        return f"Compiled({self._original!r})"

    def __prepare_scriptable__(self) -> NoReturn:
        raise Error("torch.jit.script cannot compile code that runs outside PyTorch; script the original module")
