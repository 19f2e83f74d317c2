"""What people who write their own passes rely on."""

import subprocess
import sys
import tomllib

import numpy as np
import pytest

import lstmc
from lstmc.ir import rewrite
from lstmc.ir.text.differences import differences, renamed_like
from lstmc.passes.remarks import listening
from lstmc.passes.runner import stages
from tests.cases import ROOT

STEP = "%p = matmul %h, %w\n %s = mul %p, 0.5\n %y = tanh %s\n"
WEIGHTS = "%w = constant {value=[[1.0, 2.0], [3.0, 4.0]]}\n %v = constant {value=[[5.0, 6.0], [7.0, 8.0]]}\n"
PARAMS = "(%w: float32[2, 2], %h: float32[2])"
LOOP = f"%y = scan %w, %h {{consts=1, carries=1, length=3}} body{PARAMS} {{\n {STEP} return %y\n }}\n"
NESTED = f"%y = scan %w, %h {{consts=1, carries=1, length=2}} body{PARAMS} {{\n {LOOP} return %y\n }}\n"


def module_of(nodes):
    cell = f"func @cell{PARAMS} {{\n {STEP} return %y\n}}\n"
    return lstmc.parse(f"{cell}func @main(%h: float32[2], %u: float32[2, 2]) {{\n {WEIGHTS}{nodes} return %y\n}}")


def fold_scale(b, node, operands):
    product = operands[0].producer if node.op == "mul" else None
    if product and product.op == "matmul" and (weights := product.operands[1].constant) is not None:
        return b.matmul(product.operands[0], b.constant(weights * operands[1].constant))
    return None


@pytest.mark.parametrize("nodes", [LOOP, NESTED, "%a = call @cell %w, %h\n %y = call @cell %w, %a\n"])
def test_a_rule_sees_the_constant_behind_a_parameter(nodes):
    before = module_of(nodes)
    after = lstmc.passes.run(rewrite(before, fold_scale), "dce", verify=True)
    assert "mul" not in [node.op for node in after.walk()]
    lstmc.testing.assert_equivalent(before, after)


@pytest.mark.parametrize(
    "nodes",
    [
        LOOP.replace("scan %w", "scan %u"),
        "%a = call @cell %w, %h\n %y = call @cell %v, %a\n",
        f"%z, %y = scan %w, %h {{carries=2, length=3}} body{PARAMS} {{\n {STEP} %n = neg %w\n return %n, %y\n }}\n",
    ],
    ids=["an input", "callers that differ", "a carry"],
)
def test_a_parameter_that_varies_is_no_constant(nodes):
    module = module_of(nodes)
    assert rewrite(module, fold_scale) is module


def test_weights_that_a_rule_leaves_alone_stay_outside_the_loop():
    after = rewrite(module_of(NESTED), lambda b, node, xs: b.sigmoid(*xs) if node.op == "tanh" else None)
    assert after == lstmc.parse(str(module_of(NESTED)).replace("tanh", "sigmoid"))


def test_a_rule_sees_the_weights_as_it_has_rewritten_them():
    seen = []

    def rule(b, node, operands):
        if node.op == "matmul":
            seen.append(operands[1].constant)
        return b.constant(-node.result.constant) if node.op == "constant" and node.result.rank else None

    rewrite(module_of(LOOP), rule)
    np.testing.assert_array_equal(seen, [[[-1, -2], [-3, -4]]])


@pytest.mark.parametrize("mistake", [lambda b, x: x.no_such_field, lambda b, x: b.reshape(x, [7])])
def test_a_failing_pass_shows_its_own_line(mistake):
    def broken(module):
        return rewrite(module, lambda b, node, xs: mistake(b, *xs) if node.op == "tanh" else None)

    with pytest.raises(lstmc.Error, match=rf'test_own_passes.py", line {mistake.__code__.co_firstlineno}, in'):
        lstmc.passes.run(module_of(LOOP), [broken])


def test_a_built_in_pass_that_refuses_shows_no_line():
    with pytest.raises(lstmc.Error) as caught:
        lstmc.passes.run(module_of(LOOP.replace("length=3", "length=99999999")), "unroll")
    assert "File" not in str(caught.value)


def test_pytest_shows_a_diff_of_unequal_modules(tmp_path):
    (plugin,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
    text = "func @main(%x: float32[2]) {\n%0 = abs %x\n%1 = tanh %0\n%2 = neg %1\nreturn y = %2\n}"
    test = f"import lstmc\ndef test():\n assert lstmc.parse({text!r}) == lstmc.parse({text.replace('tanh', 'sin')!r})"
    (tmp_path / "test_it.py").write_text(test)
    command = [sys.executable, "-m", "pytest", "-c", "/dev/null", "-p", "no:cacheprovider", "-p", plugin, tmp_path]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "-  %1 = sin %0" in out
    assert "+  %1 = tanh %0" in out


def test_a_new_node_changes_no_other_line_of_a_diff():
    def lines(names):
        nodes = "".join(f"%{index + 1} = {name} %{index}\n" for index, name in enumerate(names))
        return str(lstmc.parse(f"func @main(%0: float32[2]) {{\n{nodes}return y = %{len(names)}\n}}")).splitlines()

    old = lines(["abs", "exp", "tanh", "sin", "cos", "erf"])
    hunks = differences(old, renamed_like(old, lines(["abs", "neg", "exp", "tanh", "sin", "cos", "erf"])))
    assert [line[0] + line.split()[3] for line in hunks if line[0] in "+-"] == ["-exp", "+neg", "+exp"]


@pytest.mark.parametrize("seed", range(8))
def test_a_renamed_text_is_the_same_module(seed):
    (module,) = lstmc.testing.modules(1, seed)
    lines = str(module).splitlines()
    for stage in stages(module, "reroll,inline,simplify,hoist,fuse"):
        lines = renamed_like(lines, str(stage.module).splitlines())
        assert lstmc.parse("\n".join(lines)) == stage.module


def remarks_on(module, passes):
    with listening() as heard:
        after = lstmc.passes.run(module, passes)
    assert after == lstmc.passes.run(module, passes)
    return [f"{x.author}: {x.text}" for x in heard]


def stack_of(hidden):
    b = lstmc.ir.Builder()
    weights = [b.constant(np.full((hidden, hidden), n / 100), "float32") for n in range(5)]

    def step(b, states, rows):
        lower = b.tanh(b.add(b.matmul(rows[0], b.neg(weights[0])), b.matmul(states[0], weights[1])))
        upper = b.tanh(b.add(b.matmul(lower, weights[2]), b.matmul(states[1], weights[3])))
        return [lower, upper], [b.matmul(upper, weights[4])]

    x = b.input("x", lstmc.TensorType(("T", 1, hidden)))
    return b.module({"y": b.scan(step, [b.full((1, hidden), 0, "float32")] * 2, [x])[1][0]})


@pytest.mark.parametrize(
    ("hidden", "passes", "expected"),
    [
        (4, "hoist", ["hoist: hoisted neg"]),
        (4, "fission", ["hoisted before its loop", "moved after its loop", "last step's state", "only from 2,048"]),
        (4, "fission", ["left whole: no product between its 2 recurrences gains"]),
        (64, "fission", ["fission: split in two", "left whole: it has one recurrence"]),
        (4, "quantize", ["quantize: left alone: int8 gains only from"]),
        (64, "quantize", ["quantize: quantised to int8"]),
        (4, "fuse", ["fuse: fused with add", "fuse: left alone"]),
    ],
)
def test_passes_say_what_they_did_and_why(hidden, passes, expected):
    remarks = "\n".join(remarks_on(stack_of(hidden), passes))
    assert [text for text in expected if text not in remarks] == []


@pytest.mark.parametrize(("hidden", "expected"), [(3, "rerolled into a loop"), (128, "left alone: steps with large")])
def test_reroll_makes_one_remark_on_a_run(hidden, expected):
    (remark,) = remarks_on(lstmc.workloads.unrolled_lstm(5, hidden)[0], "reroll")
    assert expected in remark


def test_a_users_pass_makes_remarks():
    def mine(module):
        return rewrite(module, lambda b, node, xs: lstmc.passes.remark(node, "seen") if node.op == "matmul" else None)

    assert remarks_on(module_of(LOOP), [mine]) == ["mine: seen"]


@pytest.mark.parametrize("place", ["after=fold", "after=fold:2", "after=fission", "before=fuse"])
@pytest.mark.parametrize("steps", [5, 12])
def test_a_placed_pass_sees_the_weights_of_each_step(place, steps):
    def doubled(module):
        def rule(builder, node, operands):
            if node.op != "matmul":
                return None
            return builder.matmul(operands[0], builder.constant(operands[1].constant * 2))

        return lstmc.ir.rewrite(module, rule)

    module, params = lstmc.workloads.unrolled_lstm(iterations=steps, hidden=4)
    module = lstmc.load(module, constants=params)
    model = lstmc.compile(module, passes=[place, doubled])
    assert "scan" in [node.op for node in model.optimized.walk()]
    lstmc.testing.assert_equivalent(doubled(lstmc.passes.run(module, "inline,fold")), model.optimized)
    idle = lstmc.compile(module, passes=[place, lambda module: module], backend="interpreter")
    assert idle.optimized == lstmc.compile(module, backend="interpreter").optimized
