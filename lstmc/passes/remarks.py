"""What passes decided about each loop and product, and why. Nothing is kept unless somebody listens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from lstmc.errors import Error
from lstmc.ir import Node, ops
from lstmc.ir.types import shape_text
from lstmc.support.arguments import explained
from lstmc.support.concurrency import setting


class Remark(NamedTuple):
    origin: str
    subject: str
    text: str
    author: str  # the pass


_heard: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)
AUTHOR: ContextVar[str] = ContextVar("author", default="")  # the pass that is running


@explained
def remark(node: Node, text: str) -> None:
    """Say what a pass does with a node, or why it leaves it alone, for `lstmc dump --remarks`."""
    if not isinstance(node, Node) or not isinstance(text, str):
        raise Error(f"remark takes a node and a string, not {type(node).__name__} and {type(text).__name__}")
    if is_heard():
        remark_at(node.origin, _subject(node), text)


def remark_at(origin: str, subject: str, text: str) -> None:
    if (remarks := _heard.get()) is not None:
        remarks.append(Remark(origin, subject, text, AUTHOR.get()))


def is_heard() -> bool:
    return _heard.get() is not None


def heard() -> list[Remark]:
    return _heard.get() or []


def listening() -> AbstractContextManager[list[Remark]]:
    return setting(_heard, [])


def tally(nodes: Iterable[Node]) -> str:
    """As `2 mul, add`."""
    counts = Counter(node.op.name for node in nodes)
    return ", ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items())


def _subject(node: Node) -> str:
    if node.op is ops.MATMUL:
        return f"product {' x '.join(shape_text(x.shape) for x in node.operands)}"
    return f"loop of {node.attrs['length']} steps" if node.op in ops.LOOPS else node.op.name
