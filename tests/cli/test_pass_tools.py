"""The commands and flags for people who write passes."""

import contextlib
import doctest
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from llvmlite import ir

import lstmc
from lstmc.backend.llvm import elementwise
from lstmc.ir import ops
from tests.cases import ROOT, Case


def test_a_redirected_dump_loads_again_and_a_log_stays_short(cli):
    for name in ("m.lir", "log.txt"):
        with open(name, "w") as file, contextlib.redirect_stdout(file):
            cli("dump --hidden 64")
    cli("dump --hidden 64 -o saved.lir")
    assert lstmc.load("m.lir") == lstmc.load("saved.lir")
    assert Path("log.txt").read_text() == cli("dump --hidden 64").out


def test_verify_compares_two_files(cli):
    text = "lir 1\nfunc @main(%x: float32[T]) {\n%a = tanh %x\n%b = add %a, %a\n%y = neg %b\nreturn %y\n}"
    for name, line in (("a", "add %a, %a"), ("same", "mul %a, 2"), ("wrong", "mul %a, 2.1")):
        Path(f"{name}.lir").write_text(text.replace("add %a, %a", line))
    assert "OK" in cli("verify a.lir same.lir --shape x=5").out
    assert "the two modules are equal" in cli("verify a.lir a.lir").out
    out = cli("verify a.lir wrong.lir", status=1).out
    assert "'wrong.lir' diverges" in out
    assert "from wrong.lir:4" in out
    assert "missing.lir" in cli("verify a.lir missing.lir", status=2).err


def test_a_diff_shows_only_what_each_pass_changed(cli):
    Path("a.lir").write_text("lir 1\nfunc @main(%x: float32[T]) {\n%0 = exp %x\n%1 = tanh %x\nreturn y = %1\n}")
    _, cse, dce = cli("dump a.lir --passes cse,dce --after-each --diff").out.split("# after ")
    assert "# no change" in cse
    assert [line for line in dce.splitlines() if line[:1] in ("+", "-")] == ["-  %0 = exp %x : float32[T]"]
    assert "plain text" in cli("dump --diff -o a.svg", status=2).err


def test_remarks_stand_under_their_origin(cli, layer):
    out = cli("dump model.onnx --remarks").out
    assert out.startswith("# LSTM node")
    assert "fission: product [B, 4] x [4, 20]: hoisted before its loop" in out
    assert {"fission", "fuse"} <= {x["pass"] for x in cli("dump model.onnx --remarks --json").json["remarks"]}


def test_a_profile_gives_every_kernel_a_share_of_the_limit(cli, layer):
    kernels = cli("bench model.onnx --shape X=50,8,4 --profile --seconds 0.02 --json").json["kernels"]
    assert {"product", "map", "copy"} <= {x["description"].split()[0] for x in kernels}
    assert all(x["share_of_limit"] > 0 for x in kernels if x["seconds"])


def plugin(rule):
    lines = ["import lstmc", "def rule(b, node, xs):", f"    {rule}", '@lstmc.passes.register("mine")']
    Path("mine.py").write_text("\n".join([*lines, "def mine(m): return lstmc.ir.rewrite(m, rule)"]))
    return "--plugin mine.py --passes mine"


def run_again(cli, found):
    return cli("", *shlex.split(found["command"])[1:], "--json", status=1).json


def test_a_bug_met_in_silero_reduces_to_files_that_show_it(cli):
    flags = plugin('return b.tanh(*xs) if node.op == "sigmoid" else None')
    found = cli(f"reduce {flags} --constant sr=16000 -o small.lir --json", Case("models/silero").model).json
    assert found["nodes_before"] > 150
    assert [node.op for node in lstmc.load("small.lir").walk()] == ["sigmoid"]
    assert run_again(cli, found)["stage"] == "mine"


def test_a_reduction_keeps_the_inputs_that_a_fault_needs(cli):
    flags = plugin('return b.neg(b.minimum(xs[0], 1000)) if node.op == "neg" else None')
    Path("a.lir").write_text("lir 1\nfunc @main(%x: float32[T]) {\n%0 = abs %x\n%1 = neg %0\n%y = sin %1\nreturn %y\n}")
    np.save("x.npy", np.array([1, 2, 3, 4, 5, 6, -1234.56], "float32"))
    assert "nothing to reduce" in cli(f"reduce a.lir {flags}", status=2).err
    assert "Reduced 3 nodes to 1" in cli(f"reduce a.lir {flags} -i x.npy").out
    assert [x.tolist() for x in np.load("reduced.inputs.npz").values()] == [[1235]]
    assert "overwrite" in cli(f"reduce a.lir {flags} -i x.npy -o a.lir", status=2).err
    assert "overwrite" in cli(f"reduce a.lir {flags} -i reduced.inputs.npz", status=2).err
    assert ".lir" in cli(f"reduce a.lir {flags} -o a.txt", status=2).err


def test_a_crash_reduces_to_the_same_crash_and_shows_its_line(cli, layer):
    flags = plugin('return {}[0] if node.op == "matmul" else [][0] if node.op == "tanh" else None')
    found = cli(f"reduce model.onnx {flags} --json").json
    assert [node.op for node in lstmc.load(found["file"]).walk()] == ["matmul"]
    assert 'KeyError: 0\n  File "mine.py", line 3, in rule' in run_again(cli, found)["problem"]


def test_a_fault_in_native_code_reduces(cli, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", "off")
    table = next(x for x in vars(elementwise).values() if isinstance(x, dict) and ops.TANH in x)
    monkeypatch.setitem(table, ops.TANH, table[ops.SIGMOID])
    found = cli("reduce --iterations 2 --json").json
    assert (found["stage"], found["nodes"]) == ("native", 1)
    assert "in the kernel map" in found["problem"]


def test_native_code_that_crashes_reduces(cli, monkeypatch):
    def trapping(x):
        x.builder.call(x.builder.module.declare_intrinsic("llvm.trap", fnty=ir.FunctionType(ir.VoidType(), [])), [])
        return x

    table = next(x for x in vars(elementwise).values() if isinstance(x, dict) and ops.TANH in x)
    monkeypatch.setitem(table, ops.TANH, trapping)
    found = cli("reduce --iterations 2 --json").json
    assert [node.op for node in lstmc.load(found["file"]).walk()] == ["tanh"]
    assert "the native code diverges: it ends the process with SIG" in found["problem"]


def test_fuzzing_hands_back_a_reduced_failure_with_its_seed(cli):
    flags = plugin('return b.copy(node, xs[::-1]) if node.op == "sub" else None')
    found = cli(f"fuzz {flags} --seed 2 --json", status=1).json
    assert found["nodes"] == 1
    assert run_again(cli, found)["stage"] == "mine"
    assert found["text"] in cli(f"fuzz {flags} --seed {found['seed']} --count 1", status=1).out


def test_fuzzing_says_how_much_it_checked(cli):
    assert cli("fuzz --count 2").out == "OK: 2 modules\n"
    assert "changed no module" in cli(f"fuzz --count 2 {plugin('return None')}").err
    picky = plugin('if node.op == "matmul": raise lstmc.Error("no products")')
    with_products = [any(node.op == "matmul" for node in x.walk()) for x in lstmc.testing.modules(4, seed=0)]
    assert cli(f"fuzz --count 4 {picky} --json").json["refused"] == sum(with_products)
    refusing = plugin('raise lstmc.Error("not today")')
    assert re.search("nothing was checked.*not today", cli(f"fuzz --count 2 {refusing}", status=2).err, re.DOTALL)
    assert "only if --passes" in cli(f"fuzz --count 1 {refusing.replace('--passes mine', '')}").err
    assert "there is no pass 'nothing'" in cli("fuzz --passes nothing", status=2).err


def test_the_commands_take_a_placed_pass(cli, layer):
    flags = plugin('return b.tanh(*xs) if node.op == "sigmoid" else None').replace("s mine", "s after=fission,mine")
    names = [x["name"] for x in cli(f"dump model.onnx {flags} --after-each --json").json["passes"]]
    assert names[names.index("fission") + 1] == "mine"
    assert cli(f"verify model.onnx {flags} --json", status=1).json["stage"] == "mine"
    assert "warning" in cli(f"run model.onnx {flags}").err
    assert "does not run here" in cli(f"dump model.onnx {flags}", status=2).err


def test_the_commands_take_skip_and_pipeline(cli, layer):
    assert "fused" in cli("dump --stage optimized").out
    assert "fused" not in cli("dump --skip fuse").out
    assert [x["name"] for x in cli("dump --pipeline fold --json").json["passes"]][:2] == ["source", "fold"]
    assert "fuse" not in [x["name"] for x in cli("verify --skip fuse --json").json["stages"]]
    assert "OK" in cli("fuzz --count 1 --pipeline fold").out
    for name, flags in (("a", ""), ("b", "--skip fuse")):
        cli(f"compile model.onnx --name net -o {name}.o {flags}")
    assert Path("a.o").read_bytes() != Path("b.o").read_bytes()
    for command in ("run", "info", "bench", "verify", "reduce", "fuzz", "dump", "compile -o a.o"):
        assert "no pass 'nothing' to skip" in cli(f"{command} --skip nothing", status=2).err
    assert "default pipeline" in cli("compress -i x.npy --atol 0 -o a.lir --skip fuse", status=2).err
    assert "comes before" in cli("dump --stage graph --skip fuse", status=2).err


def test_bench_times_the_model_without_each_pass_that_changes_it(cli):
    gains = cli("bench --iterations 2 --pipeline inline,hoist,fuse --per-pass --seconds 0.02 --json").json["passes"]
    assert [(x["name"], x["note"], bool(x["slowdown"])) for x in gains] == [
        ("hoist", "the same code", False),
        ("fuse", "", True),
    ]


def test_a_module_comes_through_a_pipe(cli, monkeypatch):
    def piped(text, command, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli(command, status=status)

    assert piped(cli("dump --hidden 16 --format lir").out, "dump -").out == cli("dump --hidden 16").out
    assert "--format lir" in piped(cli("dump --hidden 16").out, "run -", 2).err
    assert "standard input is empty" in piped("", "run -", 2).err
    assert "<stdin>:3" in piped("lir 1\nfunc @main(%x: float32[]) {\nreturn %y\n}", "dump -", 2).err


def test_the_workload_may_keep_its_weights_as_inputs(cli, layer):
    assert "i2h_0_weight" in lstmc.parse(cli("dump --weights inputs").out).inputs
    assert "--trainable" in cli("dump model.onnx --weights inputs", status=2).err


def test_dump_shows_the_code_for_another_machine(cli):
    assert "fmla" in cli("dump --target aarch64-linux-gnu").out
    assert "zmm" in cli("dump --hidden 16 --target x86_64-linux-gnu --cpu avx512").out
    assert "f32x4" in cli("dump --target wasm32").out
    assert "same for every target" in cli("dump --stage graph --cpu avx2", status=2).err


def test_the_tutorial_runs_as_written(cli, monkeypatch):
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    steps = (
        r"(?s)as `(?P<file>[\w.]+)`:\n\n```\w+\n(?P<content>.*?)```"
        r"|In `(?P<edited>[\w.]+)`, replace `(?P<old>[^`]+)` by `(?P<new>[^`]+)`"
        r"|\$ (?P<command>[^\n]+)\n(?P<shown>.*?)(?=\$ |```)"
    )
    found = list(re.finditer(steps, page))
    assert len(found) == page.count("\n$ ") + page.count("Save ") + 1
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    programs = {"python": [sys.executable], "filecheck": [Path(sys.executable).with_name("filecheck")]}
    for step in found:
        if step["file"]:
            Path(step["file"]).write_text(step["content"])
        elif step["edited"]:
            (path := Path(step["edited"])).write_text(path.read_text().replace(step["old"], step["new"]))
        else:
            out, status = "", int("FAILED" in step["shown"] or "Error" in step["shown"])
            for program, *words in map(str.split, step["command"].split("|")):
                if program == "lstmc":
                    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(out.encode())))
                    out = cli("", *words, status=status).out
                else:
                    done = subprocess.run([*programs[program], *words], input=out, capture_output=True, text=True)
                    out = done.stdout + done.stderr
                    assert done.returncode == status, out
            assert doctest.OutputChecker().check_output(step["shown"], out, doctest.ELLIPSIS), out


def test_a_pass_that_hangs_is_a_finding(cli):
    flags = plugin('while node.op == "tanh": pass')
    Path("a.lir").write_text("lir 1\nfunc @main(%x: float32[]) {\n%0 = tanh %x\n%y = sin %0\nreturn %y\n}")
    np.save("x.npy", np.float32(0))
    found = cli(f"reduce a.lir {flags} -i x.npy --timeout 0.5 --json").json
    assert [node.op for node in lstmc.load(found["file"]).walk()] == ["tanh"]
    assert "'mine' diverges: it does not end within 0.5 s" in found["problem"]
    assert run_again(cli, found)["stage"] == "mine"
    assert "above 0" in cli("fuzz --timeout nan", status=2).err


def test_a_pass_that_ends_the_process_is_a_finding(cli):
    flags = plugin('if node.op == "tanh": __import__("os")._exit(3)')
    found = cli(f"fuzz {flags} --json", status=1).json
    assert (found["stage"], found["nodes"]) == ("mine", 1)
    assert "ends the process with status 3" in run_again(cli, found)["problem"]


def test_a_crash_while_native_code_is_made_reduces(cli, monkeypatch):
    table = next(x for x in vars(elementwise).values() if isinstance(x, dict) and ops.TANH in x)
    monkeypatch.setitem(table, ops.TANH, lambda x: os.kill(os.getpid(), signal.SIGKILL))
    found = cli("reduce --iterations 1 --json").json
    assert (found["stage"], found["nodes"]) == ("native", 1)
    assert "ends the process with SIGKILL" in found["problem"]


def test_a_product_that_is_not_fused_gets_its_one_reason(cli):
    assert "left alone: the add that reads it is fused with another product" in cli("dump --remarks").out
    for lines, reason in {
        "return %p": "its result is returned",
        "%y = tanh %p\nreturn %y": "the tanh that reads it is too costly",
        "%y = transpose %p {perm=[1, 0]}\nreturn %y": "the transpose that reads it is not elementwise",
        "%y = add %p, %z\nreturn %y": "the add that reads it has a larger shape",
        "%y = neg %p\n%w = tanh %p\nreturn %y, %w": "its result has several readers",
    }.items():
        head = "lir 1\nfunc @main(%x: float32[2, 2], %z: float32[3, 2, 2]) {\n%p = matmul %x, %x"
        Path("a.lir").write_text(f"{head}\n{lines}\n}}")
        assert f"left alone: {reason}" in cli("dump a.lir --passes fuse --remarks").out
