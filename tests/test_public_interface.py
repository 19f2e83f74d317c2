"""What the user docs show is public and stays supported, so a change to it must be made on purpose.

After documenting a name or an option, store the new list with `python -m tests.test_public_interface`.
"""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import lstmc
from lstmc.cli.commands import group
from lstmc.workbench.verify.comparison import Difference
from lstmc.workbench.verify.report import Report
from tests.cases import ROOT
from tools import reference

STORED = Path(__file__).with_name("public_interface.txt")
BUILT_BY_USERS = ("TensorType", "Builder", "LSTM", "GRU", "RNN")
MODULES = ["", ".ir", ".nn", ".onnx_backend", ".onnxruntime", ".ops", ".passes", ".testing", ".workloads"]
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md"}
DOCUMENTED = {"__call__", "__init__", *(word for page in PAGES for word in re.findall(r"\w+", page.read_text("utf-8")))}


def signature(function):
    """Names, kinds and defaults. Annotations are left out, as they can change without breaking a caller."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(inspect.Signature(parameters))


def described(name, thing):
    if thing is lstmc.ops.fft or thing is lstmc.ops.random:
        return [line for member in thing.__all__ for line in described(f"{name}.{member}", getattr(thing, member))]
    if not inspect.isclass(thing):
        return [name + signature(thing) if callable(thing) else name]
    members = (
        dict.fromkeys(field.name for field in dataclasses.fields(thing)) if dataclasses.is_dataclass(thing) else {}
    )
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("lstmc"):
            members |= vars(base)
    lines = [f"class {name}"]
    for member, value in sorted(members.items()):
        is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod | functools.partialmethod)
        is_private = member.startswith("_") and member != "__call__"
        if member in DOCUMENTED and (not is_private or (member == "__init__" and name.endswith(BUILT_BY_USERS))):
            lines.append(f"{name}.{member}{signature(getattr(thing, member)) if is_method else ''}")
    return lines


def names_in(module_name):
    module = importlib.import_module(module_name)
    names = sorted(DOCUMENTED.intersection(module.__all__))
    return [line for name in names for line in described(f"{module_name}.{name}", getattr(module, name))]


def without_torch():
    lines = [line for suffix in MODULES for line in names_in(f"lstmc{suffix}")]
    lines += described("Report", Report) + described("Difference", Difference)
    for name, command in sorted(group.commands.items()):
        lines.append(f"$ lstmc {name} {' '.join(sorted(flag for option in command.params for flag in option.opts))}")
    return lines


def stored(*, torch):
    return [line for line in STORED.read_text().splitlines() if ("lstmc.torch." in line) == torch]


def test_the_public_names_and_options_are_the_stored_ones():
    assert without_torch() == stored(torch=False)


def test_the_torch_modules_are_the_stored_ones():
    pytest.importorskip("torch")
    assert names_in("lstmc.torch") == stored(torch=True)


def test_the_version_heads_the_changelog():
    assert re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[0] == lstmc.__version__


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run python -m tools.reference"


@pytest.mark.parametrize("suffix", [*MODULES, ".ops.fft", ".ops.random"])
def test_each_public_name_has_a_docstring(suffix):
    module = functools.reduce(getattr, suffix.split(".")[1:], lstmc)
    things = {name: getattr(module, name) for name in module.__all__}
    # A dataclass with no docstring is given its own signature as one.
    assert [name for name, thing in things.items() if (thing.__doc__ or f"{name}(").startswith(f"{name}(")] == []


if __name__ == "__main__":
    STORED.write_text("".join(f"{line}\n" for line in without_torch() + names_in("lstmc.torch")))
