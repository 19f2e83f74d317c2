"""A random number generator of their own for the runs that the user did not ask for.

To put the process's generator back after such a run would make other threads draw the same numbers twice. A dispatch
mode could supply another, but it would slow every operator, and would miss the draws within one such as `rand_like`. So
the random operators have kernels under a spare dispatch key, which one thread turns on and all other operators skip.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from lstmc.support.concurrency import COMPILER_LOCK

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)

_private: dict[int, torch.Generator] = {}  # by thread


class _ThreadsGenerator:
    """Stands for the default generator in `torch.manual_seed`, `torch.get_rng_state` and their like."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_private.get(threading.get_ident(), torch.default_generator), name)


@contextlib.contextmanager
def private_generator() -> Iterator[None]:
    """Within this block, the calling thread draws from a copy of PyTorch's default generator."""
    if (thread := threading.get_ident()) in _private:
        with torch._C._SetExcludeDispatchKeyGuard(_KEY, False):  # the handler of a dispatch mode runs without it
            yield
        return
    with COMPILER_LOCK:
        _kernels()
        _private[thread] = torch.default_generator.clone_state()
        vars(torch.random)["default_generator"] = _ThreadsGenerator()
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        with COMPILER_LOCK:
            del _private[thread]
            if not _private:
                vars(torch.random)["default_generator"] = torch.default_generator


@functools.cache
def _kernels() -> list[Any]:
    """Registers the kernels, which last as long as the result does."""
    others, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))  # type: ignore[no-untyped-call]
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)  # type: ignore[no-untyped-call]
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::") and "Generator? generator" in str(schema):
            operator = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
            aten.impl(operator, functools.partial(_draw, operator), _KEY_NAME, with_keyset=True)  # type: ignore[no-untyped-call]
    return [others, aten]


def _draw(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode must see the call as it was written, and may come here again when it runs it."""
    has_own = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
    if not has_own and not torch._C._len_torch_dispatch_stack():
        kwargs["generator"] = _private.get(threading.get_ident())
    return operator.redispatch(keys.remove(_KEY), *args, **kwargs)
