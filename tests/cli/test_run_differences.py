"""`lstmc run` shows the error of a conversion, and says when there was none to make."""

import json
import re

import pytest


@pytest.mark.parametrize(
    "options",
    ["--precision int8", "--precision bfloat16", "--precision int8 --backend interpreter", "--passes quantize"],
)
def test_the_difference_includes_that_of_the_conversion(cli, options):
    exact = json.loads(cli("run --hidden 64 --json --no-compare").out)["outputs"]["output"]["values"][0]
    found = json.loads(cli(f"run --hidden 64 --json --no-compare {options}").out)["outputs"]["output"]["values"][0]
    outcome = cli(f"run --hidden 64 {options}")
    shown = float(re.search(r"Largest difference from the interpreter: (\S+)", outcome.out)[1])
    assert shown == pytest.approx(max(abs(a - b) for a, b in zip(exact, found, strict=True)), rel=0.01)
    assert shown > 1e-4 and not outcome.err


@pytest.mark.parametrize("precision", ["int8", "float16", "bfloat16", "float32"])
def test_a_precision_that_converts_nothing_is_a_warning(cli, tmp_path, precision):
    (tmp_path / "m.lir").write_text("lir 1\nfunc @main(%x: float32[2]) {\n%dead = neg %x\n%y = tanh %x\nreturn %y\n}")
    assert f"--precision {precision} converted nothing" in cli(f"run m.lir --precision {precision}").err
    assert "changed nothing" in cli(f"verify m.lir --precision {precision}").out
