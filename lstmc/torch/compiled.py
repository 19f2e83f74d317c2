"""`lstmc.torch.compile`."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Self, TypeVar

import torch

from lstmc.errors import Error
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.runtime.options import Options
from lstmc.torch.autograd import is_being_transformed
from lstmc.torch.calls import Call, example_call
from lstmc.torch.escapes import refuse_escapes
from lstmc.torch.execution import Checked, Executable
from lstmc.torch.sizes import Trace, free_sizes, general_trace

T = TypeVar("T")

# A guess from an example with a batch of one, or with two equal sizes, may be too narrow. Later calls get their own.
_MOST_GUESSES = 3

_TRACES_BEFORE_WARNING = 8
_MOST_KINDS, _MOST_SHAPES = 64, 4096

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
    _kinds: dict[Hashable, _Variants]

    def __init__(self, module: torch.nn.Module, precision: str | None, threads: int | None) -> None:
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        vars(self).update(vars(torch.nn.Module()), _original=module, _options=(precision, threads), _kinds={})
        vars(self).update({name: vars(module)[name] for name in shared})
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed() or any(isinstance(x, torch.fx.Proxy) for x in args):
            return self._original(*args, **kwargs)
        return self._hidden_forward(args, kwargs) if "torch._dynamo" in sys.modules else self._forward(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _lock:
            call = Call(self._original, args, kwargs)
            executable = self._variants(call).executable(call)
        return executable(call)

    _hidden_forward = torch._disable_dynamo(_forward)  # type: ignore[attr-defined]

    def _variants(self, call: Call) -> _Variants:
        precision, threads = self._options
        key = call.kind, threads or torch.get_num_threads()
        if (variants := self._kinds.get(key)) is None:
            call.require_cpu()
            variants = _remember(self._kinds, key, _Variants(precision, key[1]), _MOST_KINDS)
            _warn_at(
                len(self._kinds), call, "its attributes or its other arguments keep changing; hold them in tensors"
            )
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
        return {**vars(self), "_kinds": {}}

    def __prepare_scriptable__(self) -> NoReturn:
        raise Error("torch.jit.script cannot compile code that runs outside PyTorch; script the original module")


class _Variants:
    """The code for calls of one kind. A guess serves a size only once it has agreed with PyTorch at that size."""

    def __init__(self, precision: str | None, threads: int) -> None:
        self._options = precision, threads
        self._guesses: list[Executable | None] = []
        self._exact: dict[Hashable, Executable] = {}
        self._chosen: dict[Hashable, Checked] = {}

    def prepare(self, call: Call) -> None:
        """Trace, so that what is not supported is refused now."""
        if not self._guess(call):
            self._exactly(call)

    def executable(self, call: Call) -> Checked:
        key = _occasion(call)
        return self._chosen.get(key) or _remember(self._chosen, key, self._choose(call), _MOST_SHAPES)

    def _choose(self, call: Call) -> Checked:
        if exact := self._exact.get(_occasion(call)):
            return exact.checked(call, call.tensors)
        fitting = [guess for guess in self._guesses if guess and guess.fits(call)]
        if not fitting and None not in self._guesses and len(self._guesses) < _MOST_GUESSES:
            fitting = list(filter(None, [self._guess(call)]))
        for guess in fitting:
            with contextlib.suppress(Error):
                return guess.checked(call, call.tensors)
        return self._exactly(call).checked(call, call.tensors)

    def _guess(self, call: Call) -> Executable | None:
        free = free_sizes(call)
        refuse_escapes(call, {axis: size.size for size in free.values() for axis in size.axes})
        if not free:
            return None
        trace = general_trace(call, free)
        self._guesses.append(Executable(trace, *self._options) if trace else None)
        return self._guesses[-1]

    def _exactly(self, call: Call) -> Executable:
        executable = _remember(self._exact, _occasion(call), Executable(Trace.exact(call), *self._options), _MOST_KINDS)
        _warn_at(len(self._exact), call, "its code differs from size to size; pad the inputs to a few sizes")
        return executable


def _occasion(call: Call) -> Hashable:
    """A module may take another course without autograd."""
    return call.shapes, torch.is_grad_enabled()


def _remember(table: dict[Hashable, T], key: Hashable, value: T, most: int) -> T:
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
    return value


def _warn_at(count: int, call: Call, cause: str) -> None:
    if count == _TRACES_BEFORE_WARNING:
        warnings.warn(f"{type(call.module).__name__} has been compiled {count} times, as {cause}", stacklevel=2)
