"""Module to text. The parser reads it back to an equal module."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from lstmc.ir import ops
from lstmc.ir.graph import Function, Graph, Node, Value
from lstmc.ir.text.literals import array_text
from lstmc.ir.types import INT8, INT16, Array, TensorType

FORMAT_VERSION = 3
# The first version of the format with each op. A new op takes one that no released reader accepts.
_OPS_ADDED = dict.fromkeys(("atan", "barrier", "checkpoint", "custom_vjp", "rank", "size", "while"), 2)
_PRODUCTS_ADDED = {INT8: 2, INT16: 3}
_DATA_VERSION = 2  # the first with `data` lines
LARGEST_INLINE_CONSTANT = 64
_LONGEST_SHORT_CONSTANT = 80  # in characters

# Large constants print as a digest of their content. While such an array lives, text that names it parses
# without a weights file; as the key is the content, it cannot resolve to the wrong numbers.
printed_weights: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.]+")


class _TextWithWeights(str):
    """Keeps alive the arrays that it names, so that `parse(str(make_module()))` does not race the collector."""

    weights: dict[str, Array]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("".join([self, ""]),)


def print_module(module: Graph) -> str:
    printer = Printer(module, short=True)
    text = "\n".join(printer.lines()) + "\n"
    if printer.weights:
        text = _TextWithWeights(text)
        text.weights = printer.weights
    return text


def print_with_weights(module: Graph, *, short: bool = False) -> str:
    """A text that needs no other file, as it ends with the bytes of its large constants.

    If it is `short`, it ends only with those that a saved file would show in full, and so suits only a small module.
    """
    printer = Printer(module, short=short)
    lines = list(printer.lines())
    weights = {key: x for key, x in printer.weights.items() if not short or x.size <= LARGEST_INLINE_CONSTANT}
    if weights:
        lines[0] = f"lir {max(_DATA_VERSION, _version_needed(module))}"
    for key, array in weights.items():
        lines.append(f'data "{key}" {TensorType.of(array)} {base64.b64encode(array.tobytes()).decode()}')
    return "\n".join(lines) + "\n"


def weights_key(array: Array) -> str:
    """The digest that stands for a large constant, in the text and in the weights file."""
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def quoted(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)


class Names:
    """Distinct names within one function: the hint where there is one, and otherwise a number."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def define(self, hint: str, *, exact: bool = False) -> str:
        name = hint
        while not exact and (not name or name in self._taken):
            number = self._next.get(hint, 1 if hint else 0)
            self._next[hint] = number + 1
            name = f"{hint}.{number}" if hint else str(number)
        self._taken.add(name)
        return quoted(name)


def _version_needed(module: Graph) -> int:
    """The earliest, so that an older lstmc reads whatever it can."""
    products = (_PRODUCTS_ADDED.get(x.operands[0].dtype, 1) for x in module.walk() if x.op is ops.MATMUL)
    return max([1, *products, *(_OPS_ADDED.get(x.op.name, 1) for x in module.walk())])


class Printer:
    """Prints a module as text.

    After `lines`, `weights` holds the constants that the text refers to, and `values` each value's name.
    A `short` text gives a digest for every constant that would not fit a line, and not only for the large ones.
    """

    def __init__(self, module: Graph, *, short: bool = False) -> None:
        self.module, self._short = module, short
        self.node: Node | None = None  # the node to which the latest line belongs
        self.weights: dict[str, Array] = {}
        self.values: dict[Value, str] = {}
        self._functions: dict[Function | None, str] = {}

    def lines(self) -> Iterator[str]:
        yield f"lir {_version_needed(self.module)}"
        for constraint in self.module.constraints:
            yield f"require {constraint}"
        names = Names()
        names.define("main")
        for function in self.module.functions:
            is_main = function is self.module.main
            name = self._functions[function] = "main" if is_main else names.define(function.name)
            yield ""
            yield from self._function(function, f"func @{name}", "", Names(), is_main=is_main)

    def _function(
        self, function: Function, head: str, indent: str, names: Names, *, is_main: bool = False
    ) -> Iterator[str]:
        params = [f"{self._define(names, param, exact=is_main)}: {param.type}" for param in function.params]
        if sum(map(len, params)) > 100:
            yield f"{indent}{head}("
            yield from (f"{indent}    {param}," for param in params)
            yield f"{indent}) {{"
        else:
            yield f"{indent}{head}({', '.join(params)}) {{"
        owner = self.node
        for node in function.nodes:
            self.node = node
            yield from self._node(node, indent + "  ", names)
        self.node = owner
        results = [self.values[result] for result in function.results]
        if is_main:
            results = [f"{quoted(n)} = {r}" for n, r in zip(self.module.output_names, results, strict=True)]
        yield f"{indent}  return {', '.join(results)}".rstrip()
        yield f"{indent}}}"

    def _node(self, node: Node, indent: str, names: Names) -> Iterator[str]:
        operands = ", ".join(self.values[operand] for operand in node.operands)
        results = ", ".join(self._define(names, result) for result in node.results)
        attrs = ", ".join(f"{key}={self._attribute(x)}" for key, x in node.attrs.items() if key != "body")
        types = ", ".join(str(result.type) for result in node.results)
        callee = f"@{self._functions[node.body]}" if node.op is ops.CALL else ""
        parts = [results and f"{results} =", node.op.name, callee, operands, attrs and f"{{{attrs}}}"]
        line = " ".join(filter(None, [*parts, types and f": {types}"]))
        if node.body and not callee:
            yield from self._function(node.body, f"{line} body", indent, names)
        else:
            yield indent + line

    def _define(self, names: Names, value: Value, *, exact: bool = False) -> str:
        # A number is the printer's own name, not a hint: keeping it would leave gaps after a rewrite.
        hint = value.name if exact or not value.name.isdigit() else ""
        self.values[value] = f"%{names.define(hint, exact=exact)}"
        return self.values[value]

    def _attribute(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        return json.dumps(value) if isinstance(value, bool | str) else str(value)

    def _array(self, array: Array) -> str:
        if array.size <= LARGEST_INLINE_CONSTANT:
            text = array_text(array)
            if not self._short or len(text) <= _LONGEST_SHORT_CONSTANT:
                return text
        key = weights_key(array)
        self.weights[key] = printed_weights[key] = array
        return f'weights("{key}")'
