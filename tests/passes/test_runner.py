import gc
import subprocess
import sys

import pytest

import lstmc
from lstmc.ir import Function, Module
from lstmc.passes import register, registry, run
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.runner import PassError, stages
from tests.passes.loop_helpers import build, outline

MODULE = build(lambda b, x: [b.exp(x), b.matmul(b.tanh(x), x)][1], "float32", x=(2, 2))


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))


@pytest.mark.parametrize("passes", ["inline,dce", " inline , dce, ", ["inline", dce], ("cse,dce",), dce])
def test_the_ways_to_list_passes(passes):
    assert outline(run(MODULE, passes)) == "tanh matmul"


def test_no_passes():
    assert run(MODULE, "") is run(MODULE, []) is MODULE


def test_stages_name_each_pass_and_keep_its_module():
    first, second = stages(MODULE, ["inline", dce])
    assert (first.name, first.module) == ("inline", MODULE)
    assert (second.name, outline(second.module)) == ("dce", "tanh matmul")


def test_arguments_in_a_list():
    expected = lstmc.passes.mixed_precision(MODULE, "bfloat16", accumulate="bfloat16")
    assert run(MODULE, "mixed-precision=bfloat16:accumulate=bfloat16") == expected != run(MODULE, "mixed-precision")
    assert run(MODULE, "mixed-precision:keep_io_types=false").inputs["x"].dtype == "float16"


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("mine,simplfy", "did you mean 'simplify'"),
        ("mine,dce=3", "cannot be run as 'dce=3'"),
        ("mine,mixed-precision:acumulate=float16", "acumulate"),
        (["mine", 3], "a name or a function"),
        (None, "a name or a function"),
    ],
)
def test_a_bad_list_is_refused_before_anything_runs(passes, message):
    register("mine")(lambda module: pytest.fail("it ran"))
    with pytest.raises(lstmc.Error, match=message):
        run(MODULE, passes)


def test_a_failure_names_the_pass_and_those_before_it():
    def broken(module):
        return {}["key"]

    with pytest.raises(PassError, match=r"'broken' \(after inline, dce\) failed: KeyError") as failure:
        run(MODULE, ["inline,dce", broken])
    assert failure.value.name == "broken" and isinstance(failure.value.__cause__, KeyError)


def test_a_pass_takes_and_gives_a_module():
    with pytest.raises(lstmc.Error, match="must return a Module, but returned NoneType"):
        run(MODULE, lambda module: None)
    with pytest.raises(lstmc.Error, match="takes a Module, not str"):
        run("model.onnx", "dce")


def test_verification_finds_a_module_made_around_the_builder():
    def reverse(module):
        main = module.main
        return Module(Function("main", main.params, main.nodes[::-1], main.results), module.output_names)

    with pytest.raises(PassError, match=r"'reverse' failed: .* not defined before it"):
        run(MODULE, reverse, verify=True)


def test_registering_again_replaces_a_pass_of_ones_own_only():
    register("mine")(lambda module: module)
    register("mine")(lambda module: dce(module))
    assert outline(run(MODULE, "mine")) == "tanh matmul"
    with pytest.raises(lstmc.Error, match="built-in"):
        register("dce")(lambda module: module)


@pytest.mark.parametrize("name", ["a,b", "a=b", "", dce])
def test_a_name_that_no_list_could_hold(name):
    with pytest.raises(lstmc.Error, match="cannot name a pass"):
        register(name)


def test_importing_the_passes_loads_no_heavy_library():
    code = "import sys, lstmc.passes; assert not {'networkx', 'onnx', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pass_that_exits_has_failed():
    def leaving(module):
        raise SystemExit(0)

    with pytest.raises(lstmc.Error, match="'leaving' failed: SystemExit"):
        lstmc.passes.run(lstmc.workloads.unrolled_lstm(1)[0], [leaving])


def test_compiling_leaves_the_garbage_collector_as_it_was():
    before, seen = gc.get_threshold(), []

    def failing(module):
        seen.append(gc.get_threshold())
        raise ValueError

    with pytest.raises(PassError):
        lstmc.compile(lstmc.workloads.unrolled_lstm(iterations=1, hidden=2)[0], passes=["before=fuse", failing])
    assert seen[0] > before == gc.get_threshold()
