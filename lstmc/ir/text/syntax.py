"""Text to a syntax tree whose leaves are tokens, and errors that point into the text."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import lark
from lark import Token

from lstmc.errors import IRError
from lstmc.ir.text.printer import FORMAT_VERSION

_EXCERPT_WIDTH = 120
_VERSION_LINE = re.compile(r"(?:\s|#[^\n]*+)*+lir[^\S\n]+([\w.]+)")

_TERMINAL_DESCRIPTIONS = {
    "$END": "the end of the text",
    "_END": "the end of the line",
    "_WEIGHTS": 'weights("key")',
    "CALLEE": "a function such as @main",
    "BASE64": "bytes in base64",
    "NUMBER": "a number",
    "OP": "an op",
    "RELATION": "one of >=, <=, ==",
    "SIZE": "a size",
    "STRING": "a quoted string",
    "TEXT": "a number or a size",
    "TYPE": "a type such as float32[T, 4]",
    "VALUE": "a value such as %x",
    "WORD": "a name",
}


class WeightsKey(NamedTuple):
    """A reference to a stored array, written `weights("key")`."""

    key: Token


Literal: TypeAlias = "Token | WeightsKey | list[Literal]"


class Region(NamedTuple):
    params: list[tuple[Token, Token]]
    nodes: list[Statement]
    keyword: Token
    returns: list[tuple[Token | None, Token]]


class Statement(NamedTuple):
    results: list[Token] | None
    op: Token
    callee: Token | None
    operands: list[Token] | None
    attributes: list[tuple[Token, Literal]] | None
    types: list[Token] | None
    body: Region | None


class Definition(NamedTuple):
    name: Token
    block: Region


class Requirement(NamedTuple):
    left: Token
    relation: Token
    right: Token


class WeightsFile(NamedTuple):
    name: Token


class Data(NamedTuple):
    """An array that the text holds itself, for `weights("key")`."""

    key: Token
    type: Token
    content: Token


Item: TypeAlias = Data | Definition | Requirement | WeightsFile


class ParseError(IRError):
    """An error whose message already shows its place in the text."""


class SourceText:
    """A text with the name of its file."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n") + "\n"
        self.name, self.stated_version = name, _VERSION_LINE.match(self.text)

    def items(self) -> list[Item]:
        # Checked first, since a later version may have a syntax that this one cannot read.
        if (version := self.stated_version) and version[1] not in map(str, range(1, FORMAT_VERSION + 1)):
            problem = f"this is format version {version[1]}, but this lstmc reads up to version {FORMAT_VERSION}"
            raise self.error(version.start(1), f"{problem}; upgrade lstmc")
        try:
            items: Any = _parser().parse(self.text)
        except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
            raise self._syntax_error(error) from None
        return list(items)

    def origin(self, token: Token) -> str:
        return f"{self.name}:{token.line}"

    def error(self, place: Token | int, message: str) -> ParseError:
        """`place` is a token or an offset in the text."""
        offset = min(place if isinstance(place, int) else place.start_pos or 0, len(self.text) - 1)
        start = self.text.rfind("\n", 0, offset) + 1
        line, column = self.text[start : self.text.index("\n", offset)], offset - start
        skipped = column - _EXCERPT_WIDTH // 2 if column >= _EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in line[skipped : skipped + _EXCERPT_WIDTH])
        number = self.text.count("\n", 0, offset) + 1
        caret = " " * (column - skipped) + "^"
        return ParseError(f"{self.name}:{number}:{column + 1}: {message}\n    {excerpt}\n    {caret}")

    def unquoted(self, token: Token) -> str:
        """A name or a string, without its sigil and its quotes."""
        text = token[1:] if token[0] in "%@" else token[:]
        try:
            return str(json.loads(text, strict=False)) if text.startswith('"') else text
        except ValueError:
            raise self.error(token, "this string has an unknown escape; write a backslash as \\\\") from None

    def _syntax_error(self, error: lark.UnexpectedToken | lark.UnexpectedCharacters) -> ParseError:
        acceptable = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
        expected = " or ".join(sorted(map(_described, acceptable)))
        if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
            return self.error(len(self.text.rstrip()), f"the text ends too soon; expected {expected}")
        offset = error.pos_in_stream or 0
        found = re.compile(r"[%@]?\w{1,40}|.").match(self.text, offset)
        return self.error(
            offset, f"expected {expected}, but found {repr(found[0]) if found else 'the end of the line'}"
        )


class _Shapes(lark.Transformer[Token, Any]):
    """Runs as each rule is reduced, so that no tree is built and nothing recurses."""

    params = returns = nodes = results = operands = types = attributes = sequence = list
    param = returned = attribute = tuple
    function, block, node, data = Definition._make, Region._make, Statement._make, Data._make
    constraint, weights_file, reference = Requirement._make, WeightsFile._make, WeightsKey._make

    def start(self, children: Sequence[Any]) -> Sequence[Item]:
        return children[1:]

    def phrase(self, pieces: Sequence[Token]) -> Token:
        return pieces[0] if len(pieces) == 1 else pieces[0].update("TEXT", " ".join(pieces))


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_Shapes())


def _described(terminal: str) -> str:
    return _TERMINAL_DESCRIPTIONS.get(terminal) or repr(_parser().get_terminal(terminal).pattern.value)
