"""The colours of a line of IR, of a plan, of LLVM or of assembly."""

from __future__ import annotations

import functools
import itertools

from pygments.lexer import Lexer, RegexLexer
from pygments.lexers.asm import GasLexer, LlvmLexer
from pygments.token import Comment, Keyword, Name, Number, String, Text, _TokenType

_LONGEST_HIGHLIGHTED = 500

# The first kind that holds a token gives its class in page.css.
_CLASSES = (
    (Comment, "c"),
    (Keyword.Type, "t"),
    (Keyword, "k"),
    (Name.Function, "k"),
    (Name.Label, "l"),
    (Name.Variable, "v"),
    (Name.Attribute, "c"),
    (Number, "n"),
    (String, "s"),
)


class _ProgramLexer(RegexLexer):  # type: ignore[misc]
    """The IR and the plan, which have enough in common to share it."""

    tokens = {  # noqa: RUF012
        "root": [
            (r"#.*", Comment),
            (r'[%@$]([\w.]+|"(\\.|[^"\\])*")|\b(tmp|w)\d+\b', Name.Variable),
            (r'"(\\.|[^"\\])*"', String),
            (r"\b(b?float\d+|u?int\d+|bool)\b", Keyword.Type),
            (r"\b[a-z]+\d+(?=: )", Name.Label),
            (r"(?<= = )[a-z_]+(?= )|\b(func|return|body|require|for)\b", Keyword),
            (r"-?\d[\d.e]*", Number),
            (r"\w+|\s+|.", Text),
        ]
    }


_PROGRAM = _ProgramLexer()
_LEXERS: dict[str, Lexer] = {"ir": _PROGRAM, "plan": _PROGRAM, "llvm": LlvmLexer(), "asm": GasLexer()}


def colours(line: str, language: str) -> str:
    """A class and a length for each run of one colour, as in `p2v3p3k6`. What follows the last run is plain."""
    tokens = _LEXERS[language].get_tokens_unprocessed(line[:_LONGEST_HIGHLIGHTED] + "\n")
    runs = itertools.groupby(tokens, lambda token: _class_of(token[1]))
    return "".join(f"{name}{sum(len(text) for *_, text in run)}" for name, run in runs)


@functools.cache
def _class_of(token: _TokenType) -> str:
    return next((name for kind, name in _CLASSES if token in kind), "p")
