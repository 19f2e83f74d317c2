"""Hashable keys that compare graphs by structure, ignoring names and origins."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from lstmc.ir.graph import Function
from lstmc.ir.types import Array

_SAMPLED_ELEMENTS = 64


class _ArrayKey:
    """Compares bits, so NaN equals NaN and 0.0 differs from -0.0. Hashes a sample, as weights are large."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        sample = self.array.flat[:: max(1, self.array.size // _SAMPLED_ELEMENTS) | 1]
        return hash((self.array.shape, sample.tobytes()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ArrayKey):
            return False
        a, b, bits = self.array, other.array, f"u{self.array.itemsize}"
        return a is b or (a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits)))


class _FunctionKey:
    """Remembers its hash and its equals, so that a body with many callers is compared once."""

    def __init__(self, parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _FunctionKey) or self.hash != other.hash:
            return False
        if self.parts is not other.parts and self.parts == other.parts:
            other.parts = self.parts
        return self.parts is other.parts


_function_keys: weakref.WeakKeyDictionary[Function, _FunctionKey] = weakref.WeakKeyDictionary()


def attrs_key(attrs: Mapping[str, Any]) -> Hashable:
    def key(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _ArrayKey(value)
        return function_key(value) if isinstance(value, Function) else value

    return tuple((name, key(value)) for name, value in attrs.items())


def function_key(function: Function) -> Hashable:
    if function not in _function_keys:
        number = {value: index for index, value in enumerate(function.users)}
        nodes = tuple(
            (node.op, tuple(number[operand] for operand in node.operands), attrs_key(node.attrs))
            for node in function.nodes
        )
        params = tuple(param.type for param in function.params)
        _function_keys[function] = _FunctionKey((params, nodes, tuple(number[r] for r in function.results)))
    return _function_keys[function]
