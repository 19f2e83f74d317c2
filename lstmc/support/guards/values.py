"""What kind of Python value the search for a function's state has met, found without running the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from operator import attrgetter
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from lstmc.support.guards.checks import SCALARS

# The data that these packages keep for themselves is not searched, but for the settings in `settings.py`.
_LIBRARIES = sys.stdlib_module_names | {"lstmc", "matplotlib", "ml_dtypes", "numpy", "pandas", "scipy", "torch"}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_library(module: str | None) -> bool:
    return package_of(module) in _LIBRARIES or not isinstance(module, str | None) or str(module).startswith("_cython")


def is_mock(value: Any) -> bool:
    """It makes up attributes without end, and may pose as any class."""
    return issubclass(type(value), getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ()))


def class_members(kind: type) -> dict[str, Any]:
    """Those that a class defines or inherits, as they are stored."""
    return {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}


def patchable_classes(kind: type) -> list[type]:
    """The class and its bases, but for those that C code has made immutable."""
    return [base for base in kind.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE]


def wrapped_by(function: FunctionType) -> list[Any]:
    """What a function holds may include one of the user's, as with `grad` and decorators."""
    held = [vars(function).get("__wrapped__")]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return held


def is_numpy_scalar(value: Any) -> bool:
    """A record is a view of its array, and so can change."""
    return isinstance(value, np.generic) and not isinstance(value, np.void)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_connection(value: Any) -> bool:
    """Whether its answers come from outside Python, and may change: a socket, a database or a writable HDF5 file."""
    package = package_of(type(value).__module__)
    if package == "h5py" and hasattr(type(value), "file"):
        return bool(value) and value.file.mode != "r"
    return package in ("socket", "ssl", "sqlite3") and hasattr(type(value), "close")


def has_native_state(value: Any) -> bool:
    """Whether an extension module made it, as with a protobuf message. What h5py holds is guarded as a file."""
    makers = (base for base in type(value).__mro__ if isinstance(vars(base).get("__new__"), BuiltinMethodType))
    is_extension = any(not is_library(x.__module__) and package_of(x.__module__) != "h5py" for x in makers)
    return is_extension and not callable(value)


def is_frozen(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) and bool(attrgetter("__dataclass_params__.frozen")(kind))


def own_attributes(value: Any) -> Mapping[str, Any]:
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def is_tally(value: Any) -> bool:
    return isinstance(value, (*SCALARS, list, tuple))
