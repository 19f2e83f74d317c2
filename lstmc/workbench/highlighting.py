"""The colours of IR, of a plan, of LLVM or of assembly, for a terminal or for the page."""

from __future__ import annotations

import functools
import itertools

from pygments import format as formatted
from pygments.formatters import TerminalFormatter
from pygments.lexer import Lexer, RegexLexer
from pygments.lexers.asm import GasLexer, LlvmLexer
from pygments.token import Comment, Generic, Keyword, Name, Number, String, Text, _TokenType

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
            (r"^-.*", Generic.Deleted),
            (r"^\+.*", Generic.Inserted),
            (r"#.*", Comment),
            (r'[%@$]([\w.]+|"(\\.|[^"\\])*")|\b(tmp|w)\d+\b', Name.Variable),
            (r'"(\\.|[^"\\])*"', String),
            (r"\b(b?float\d+|u?int\d+|bool)\b", Keyword.Type),
            (r"\b[a-z]+\d+(?=: )", Name.Label),
            (r"(?<= = )[a-z_]+(?= )|\b(func|return|body|require|for)\b", Keyword),
            (r"-?\d[\d.e]*", Number),
            (r"\w+| +|\n|.", Text),
        ]
    }


_PROGRAM = _ProgramLexer()
_LEXERS: dict[str, Lexer] = {"ir": _PROGRAM, "plan": _PROGRAM, "llvm": LlvmLexer(), "asm": GasLexer()}


def for_terminal(text: str, language: str) -> str:
    """The text with a terminal's escape codes. Any stage without a language of its own is coloured as IR."""
    tokens = _LEXERS.get(language, _PROGRAM).get_tokens_unprocessed(text)
    return str(formatted((token[1:] for token in tokens), TerminalFormatter()))


def colours(line: str, language: str) -> str:
    """A class and a length for each run of one colour, as in `p2v3p3k6`. What follows the last run is plain."""
    tokens = _LEXERS[language].get_tokens_unprocessed(line[:_LONGEST_HIGHLIGHTED] + "\n")
    runs = itertools.groupby(tokens, lambda token: _class_of(token[1]))
    return "".join(f"{name}{sum(len(text) for *_, text in run)}" for name, run in runs)


@functools.cache
def _class_of(token: _TokenType) -> str:
    return next((name for kind, name in _CLASSES if token in kind), "p")
