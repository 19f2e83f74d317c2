"""The commands and flags for people who write passes."""

import contextlib
from pathlib import Path

import lstmc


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
