"""What the pipeline hands to the planner, and the manual's pages about it."""

import re

import numpy as np
import pytest

import lstmc
from lstmc.cli import main
from lstmc.passes import registry
from lstmc.passes.pipeline import optimize
from tests.cases import ROOT, Case, case_names
from tests.work import calls_made


def outer_value(module, value):
    """What a parameter of a group or a scan's const stands for, outside all bodies."""
    passed = {
        param: operand
        for node in module.walk()
        if node.body
        for param, operand in list(zip(node.body.params, node.operands, strict=True))[: node.attrs.get("consts")]
    }
    while value in passed:
        value = passed[value]
    return value


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("name", case_names("models"))
def test_real_models_end_with_plain_weights_and_no_transposes(name, precision):
    case = Case(name)
    module = optimize(lstmc.load(case.model, **case.options), precision)
    assert not {"call", "transpose", "pow"} & {node.op.name for node in module.walk()}
    for product in (node for node in module.walk() if node.op == "matmul"):
        matrix = outer_value(module, product.operands[1])
        stored = matrix.producer.operands[0] if matrix.producer.op == "cast" else matrix
        assert stored.constant is not None and (precision is None or matrix.constant.dtype == np.float16)


def test_accumulate_needs_a_precision():
    with pytest.raises(lstmc.Error, match="needs a precision"):
        lstmc.compile("model.onnx", accumulate="float16")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))


def test_the_manual_lists_every_pass():
    section = (ROOT / "docs" / "passes.md").read_text().split("\n## ")[1]
    listed = re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE)
    assert set(listed) == set(registry.BUILT_IN), "give each pass a row in a table of docs/passes.md"
    assert len(listed) == len(set(listed))


def test_the_plugin_in_the_manual_works_from_the_command_line(own_registry, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (plugin,) = (block for block in blocks("passes.md", "python") if "@lstmc.passes.register" in block)
    (tmp_path / "sigmoid_as_tanh.py").write_text(plugin)
    dump, verify = (line.split()[1:] for line in blocks("passes.md", "sh")[-1].splitlines())
    assert main(dump) == 0 and "= sigmoid" not in capsys.readouterr().out
    assert main(verify) == 0 and "sigmoid-as-tanh" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bound", "precision", "most"),
    [(True, None, 1100), (True, "float16", 2600), (False, None, 1580), (False, "float16", 2800)],
)
def test_the_work_for_each_unrolled_step_is_small(bound, precision, most):
    """These bounds on function calls keep 1,000 steps well within 15 times the compile time of 10."""

    def work(steps):
        module, params = lstmc.workloads.unrolled_lstm(steps)
        return calls_made(lambda: optimize(lstmc.load(module, constants=params if bound else None), precision))

    assert (work(120) - work(40)) / 80 < most


def test_the_interpreter_backend_runs_a_placed_pass():
    def negated(module):
        return lstmc.ir.rewrite(module, lambda b, node, xs: b.neg(*xs) if node.op == "tanh" else None)

    x = np.float32([1, 2])
    module = lstmc.trace(lambda x: lstmc.ops.tanh(x), x)
    model = lstmc.compile(module, passes=["after=fission", negated], backend="interpreter")
    np.testing.assert_array_equal(model.run({"x": x})["output"], -x)
