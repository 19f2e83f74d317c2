"""The sources of values that differ from one call of a function to the next."""

from __future__ import annotations

import inspect
import io
import pickle
import random
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

_ERRATIC_MODULES = {"datetime", "random", "secrets", "time", "uuid"}
_ERRATIC_FUNCTIONS = {"urandom", "getrandom"}


def generator_state(value: Any) -> bytes | None:
    """The state of a random number generator of Python, NumPy or PyTorch, or None for anything else."""
    if isinstance(value, np.random.Generator):
        return generator_state(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return pickle.dumps((value.state, getattr(value.seed_seq, "n_children_spawned", 0)))
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value.getstate())
    if (torch := sys.modules.get("torch")) and type(value) is torch.Generator:
        return bytes(value.get_state().numpy())
    return None


def global_generators() -> list[Any]:
    """The generators behind `random.random`, `np.random.normal`, `torch.rand` and their like."""
    methods: list[Any] = [random.random, np.random.normal]
    return [*(method.__self__ for method in methods), getattr(sys.modules.get("torch"), "default_generator", None)]


def is_erratic(value: Any) -> bool:
    """Whether this is a clock, an iterator, or a way to make a generator that may have no seed."""
    if isinstance(value, Iterator):
        return not isinstance(value, io.IOBase) and not hasattr(value, "write")
    if isinstance(value, random.SystemRandom | np.random.SeedSequence):
        return True
    if isinstance(value, ModuleType):
        name = module = vars(value).get("__name__", "")
    elif isinstance(value, type) or inspect.isroutine(value):
        named = owner if isinstance(owner := getattr(value, "__self__", None), type) else value
        name, module = getattr(named, "__name__", ""), getattr(named, "__module__", None) or ""
    else:
        name, module = "", type(value).__module__  # an object's own `__getattr__` may do anything
    return module in _ERRATIC_MODULES or module.startswith("numpy.random") or name in _ERRATIC_FUNCTIONS
