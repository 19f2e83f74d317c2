"""Writes docs/reference.md from the docstrings of the public functions. Run it as `python -m tools.reference`."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = ("lstmc", "lstmc.nn", "lstmc.ir", "lstmc.passes", "lstmc.testing", "lstmc.workloads")
WITH_METHODS = ("lstmc.Model", "lstmc.Module", "lstmc.Pool", "lstmc.Stream", "lstmc.nn.LSTM")
INTRODUCTION = """# Reference

Each entry is the start of a docstring, and `help` shows the rest. See also [Operations](operations.md) for `lstmc.ops`,
[PyTorch](pytorch.md) for `lstmc.torch`, and [IR](ir.md) for the builder. `python -m tools.reference` writes this page.
"""


def entry(name: str, thing: Any, indent: str = "") -> str:
    """Give a list item with the call's parameters and the first paragraph of the docstring."""
    summary = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    if not summary:
        raise SystemExit(f"{name} has no docstring")
    if not inspect.isclass(thing):
        parameters = inspect.signature(thing).parameters.values()
        name += str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))
    return f"{indent}- `{name.replace('Ellipsis', '...')}`: {summary}"


def entries(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        if callable(thing := getattr(module, name)):
            yield entry(name, thing)
        if f"{module_name}.{name}" in WITH_METHODS:
            methods = inspect.getmembers(thing, inspect.isfunction)
            yield from (entry(key, method, "  ") for key, method in methods if key[0] != "_" or key == "__call__")


def page() -> str:
    sections = (f"## `{name}`\n\n" + "".join(f"{line}\n" for line in entries(name)) for name in MODULES)
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
