"""Every option of every command has an effect, so a new one fails here until it is passed on."""

import contextlib
import functools
import importlib.util
import re
from pathlib import Path

import click
import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.plan import planner
from lstmc.cli import commands
from lstmc.compiler import export, pipeline
from lstmc.compiler.driver import Compiler
from lstmc.compiler.options import Options
from lstmc.runtime.model import Model
from lstmc.workbench.bench import benchmarking
from lstmc.workbench.compress import compress
from lstmc.workbench.verify import verification

CELL = """<ir_version: 9, opset_import: ["": 18]>
g (float[T, 2] x, float[2] h) => (float[T, 2] y, float[2] next) <float[2, 2] w = {1, 2, 3, 4}> {
    product = MatMul(x, w)
    y = Add(product, h)
    next = Tanh(h)
}"""
LOOP = """<ir_version: 9, opset_import: ["": 18]>
g (float x) => (float[N] y) <bool yes = {1}, float zero = {0}> {
    y = Loop("", yes) <body = b (int64 i, bool on) => (bool more, float row) {
        more = Less(x, zero)
        row = Neg(x)
    }>
}"""
PLUGIN = """
import lstmc

@lstmc.passes.register("mine")
def mine(module):
    return lstmc.ir.rewrite(module, lambda b, node, xs: b.neg(b.neg(b.sin(*xs))) if node.op == "tanh" else None)

@lstmc.passes.register("crashing")
def crashing(module):
    return {}[0]
"""

# What each command needs besides the option, and the function to which it hands its settings.
COMMANDS = {
    "bench": ("--seconds 0.001", benchmarking, "model_speed"),
    "compile": ("-o out.o", export, "export"),
    "compress": ("-i inputs.npz --atol 0.1 -o out.lir", compress, "compression"),
    "dump": ("--stage llvm", Compiler, "dump"),
    "fuzz": ("--count 1", verification.Checker, "check"),
    "reduce": ("", verification.Checker, "check"),
    "verify": ("", verification.Checker, "check"),
}
# For each option, the arguments with which it matters, and then those that add it. The last of two values wins.
SHARED = {
    "path": ("", "cell.onnx"),
    "--precision": ("cell.onnx", "--precision float16"),
    "--accumulate": ("cell.onnx --precision float16", "--accumulate float16"),
    "--threads": ("cell.onnx --threads 1", "--threads 2"),
    "--keep-denormals": ("cell.onnx", "--keep-denormals"),
    "--seed": ("--iterations 1", "--seed 1"),
    "--passes": ("cell.onnx --plugin plugin.py", "--passes mine"),
    "--skip": ("cell.onnx", "--skip fuse"),
    "--pipeline": ("cell.onnx", "--pipeline fold"),
    "--plugin": ("cell.onnx", "--plugin plugin.py"),
    "--constant": ("cell.onnx", "--constant h=[1,2]"),
    "--shape": ("cell.onnx", "--shape x=3,2"),
    "--carry": ("cell.onnx", "--carry h=next"),
    "--stream": ("rnn.npz --nonlinearity tanh", "--stream T"),
    "--max-steps": ("loop.onnx --max-steps 2", "--max-steps 3"),
    "--stateful": ("total.tflite --stateless", "--stateful"),
    "--signature": ("total.tflite --stateful", "--signature add"),
    "--trainable": ("cell.onnx", "--trainable w"),
    "--grad": ("cell.onnx", "--grad"),
    "--prefix": ("two.npz --nonlinearity tanh --prefix a", "--prefix b"),
    "--batch-first": ("rnn.npz --nonlinearity tanh", "--batch-first"),
    "--nonlinearity": ("rnn.npz --nonlinearity tanh", "--nonlinearity relu"),
    "--iterations": ("--iterations 1", "--iterations 2"),
    "--hidden": ("--iterations 1", "--hidden 2"),
    "--batch": ("--iterations 1", "--batch 2"),
    "--shared-weights": ("--iterations 2", "--shared-weights"),
    "--weights": ("--iterations 1", "--weights inputs"),
    "--timeout": ("cell.onnx", "--timeout 99"),
    "--input": ("cell.onnx", "-i others.npz"),
    "--rtol": ("cell.onnx", "--rtol 0.5"),
    "--atol": ("cell.onnx", "--atol 0.5"),
}
OWN = {
    "bench --seconds": ("cell.onnx", "--seconds 0.002"),
    "compile --output": ("cell.onnx", "-o other.o"),
    "compile --name": ("cell.onnx", "--name other"),
    "compile --target": ("cell.onnx", "--target aarch64-linux-gnu"),
    "compile --cpu": ("cell.onnx", "--cpu portable"),
    "compile --cmake": ("cell.onnx", "--cmake"),
    "compile --pool": ("cell.onnx", "--pool"),
    "dump --stage": ("cell.onnx", "--stage asm"),
    "dump --target": ("cell.onnx", "--target aarch64-linux-gnu"),
    "dump --cpu": ("cell.onnx", "--cpu baseline"),
    "run --backend": ("cell.onnx", "--backend interpreter"),
    "run --no-compare": ("cell.onnx", "--no-compare"),
    "verify other": ("cell.onnx", "cell.onnx"),
    "vectors --hidden": ("--hidden 1 -o out.bin", "--hidden 2"),
    "vectors --random-state": ("--hidden 1 -o out.bin", "--random-state"),
    "vectors --seed": ("--hidden 1 -o out.bin", "--seed 1"),
    "vectors --output": ("--hidden 1 -o out.bin", "-o other.bin"),
    "vectors --check": ("--check right.bin", "--check wrong.bin"),
    "vectors --rtol": ("--check wrong.bin", "--rtol 1e9"),
    "vectors --atol": ("--check wrong.bin", "--atol 1e9"),
    "vectors --json": ("--check right.bin", "--json"),
    "cache --clear": ("", "--clear"),
    "cache --json": ("", "--json"),
}
# These show only once the command has run to its end.
CRASHING = "--plugin plugin.py --passes crashing"
LATE = {
    **{f"{name} --json": ("cell.onnx", "--json") for name in ("bench", "compile", "compress", "dump", "info", "run")},
    **{f"{name} --output": ("cell.onnx", "-o other.lir") for name in ("compress", "run")},
    **{f"dump {flag}": ("cell.onnx --stage graph", flag) for flag in ("--after-each", "--diff", "--remarks")},
    "bench --profile": ("cell.onnx", "--profile"),
    "bench --per-pass": ("cell.onnx --pipeline hoist", "--per-pass"),
    "dump --format": ("cell.onnx --stage graph", "--format dot"),
    "dump --output": ("cell.onnx --stage graph", "-o other.lir"),
    "fuzz --count": ("--passes dce", "--count 2"),
    "fuzz --json": ("--passes dce", "--json"),
    "fuzz --output": (CRASHING, "-o other.lir"),
    "reduce --json": (f"cell.onnx {CRASHING}", "--json"),
    "reduce --output": (f"cell.onnx {CRASHING}", "-o other.lir"),
    "verify --json": (f"cell.onnx {CRASHING}", "--json"),
}
NO_EFFECT = {
    "info --threads": "it runs nothing",
    "info --keep-denormals": "it runs nothing",
    "info --seed": "it shows no weight's value",
    "info --skip": "only its list of pruned weights follows the pipeline",
    "info --pipeline": "only its list of pruned weights follows the pipeline",
    "compress --skip": "it is refused",
    "compress --pipeline": "it is refused",
    "dump --input": "it is refused, except for a page, where test_page.py checks it",
    "dump --carry": "the code is the same for a stream",
    "reduce --carry": "it examines single calls",
    "compile --threads": "exported code has one thread",
    "compress --precision": "it is refused",
    "compress --accumulate": "it is refused",
}


class HandedOver(BaseException):
    pass


def described(value):
    if isinstance(value, Model):
        return described(value._program.compiler)
    if isinstance(value, Compiler):
        return described((value.module, value.options))
    if isinstance(value, dict):
        return described(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(described, value))
    return str(value)


def save_running_total(name):
    from tests.frontend.tflite.models import running_total

    (path := Path(name)).write_bytes(running_total().file.content())
    return path


@pytest.fixture
def files(cli, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    onnx.save(onnx.parser.parse_model(CELL), "cell.onnx")
    onnx.save(onnx.parser.parse_model(LOOP), "loop.onnx")
    Path("plugin.py").write_text(PLUGIN)
    layer = lstmc.nn.RNN(2, 3).init(seed=0)
    np.savez("rnn.npz", **layer)
    np.savez(
        "two.npz",
        **{f"a.{k}": x for k, x in layer.items()},
        **{f"b.{k}": x for k, x in lstmc.nn.RNN(3, 2).init(seed=1).items()},
    )
    for name, value in (("inputs.npz", 1), ("others.npz", 2)):
        np.savez(name, x=np.full((3, 2), value, "float32"), h=np.ones(2, "float32"))
    cli("vectors --hidden 1 -o right.bin")
    Path("wrong.bin").write_bytes(Path("right.bin").read_bytes()[:-4] + np.float32(9).tobytes())
    return set(Path().iterdir())


@pytest.mark.parametrize("name", commands.group.commands)
def test_every_option_has_an_effect(name, files, capsys, monkeypatch, tmp_path_factory):
    needed, owner, function = COMMANDS.get(name, ("", None, None))
    if name == "cache":
        monkeypatch.setenv("LSTMC_CACHE", str(tmp_path_factory.mktemp("cache")))
        lstmc.compile("cell.onnx")

    @functools.cache
    def observe(line, *, to_the_end):
        """What the command hands over, prints and writes. Figures that are timings are left out."""
        seen = set()

        def hand_over(*arguments, **settings):
            seen.add(described((arguments, settings)))
            raise HandedOver

        def interpreted(compiler, variant, executable=Compiler.executable):
            seen.add(described(compiler))
            return executable(Compiler(compiler.module, Options(backend="interpreter")), variant)

        with monkeypatch.context() as patch, contextlib.suppress(HandedOver):
            if not to_the_end:
                patch.setattr(Compiler, "executable", interpreted)
                if owner:
                    patch.setattr(owner, function, hand_over)
            assert commands.execute(line.split()) != 2, (line, capsys.readouterr().err)
        printed = "".join(capsys.readouterr())
        if name == "bench":
            printed = set(re.findall("[A-Za-z]{3,}", printed))
        elif name == "run":
            printed = re.sub(r"(?m)^(Compiled|Native code|Interpreter).*", r"\1", printed)
        written = {path: path.read_bytes() for path in set(Path().iterdir()) - files}
        for path in written:
            path.unlink()
        return seen, printed, written

    for parameter in commands.group.commands[name].params:
        option = max(parameter.opts, key=len)
        if (key := f"{name} {option}") in NO_EFFECT:
            continue
        context, added = LATE.get(key) or OWN.get(key) or SHARED[option]
        if not any(isinstance(x, click.Argument) for x in commands.group.commands[name].params) and key not in OWN:
            context = context.replace("cell.onnx", "").replace("--iterations 1", "")
        if "total.tflite" in context:
            if not importlib.util.find_spec("ai_edge_litert"):  # its schema writes the file
                continue
            files.add(save_running_total("total.tflite"))
        without, given = (observe(f"{name} {needed} {context} {x}", to_the_end=key in LATE) for x in ("", added))
        assert without != given, f"{key} changes nothing"


@pytest.mark.parametrize("line", ["compile -o m.so", "compress -i x.npy --atol 0 -o small.lir", "run -i x.npy"])
def test_denormals_are_kept_in_all_the_code_that_a_command_makes(cli, monkeypatch, line):
    w, kept = np.eye(64, dtype="float32"), []
    lstmc.trace(lambda x: x @ w, w[:1]).save("m.lir")
    np.save("x.npy", w[:1])

    def recording(*arguments, make_plan=planner.make_plan, **settings):
        kept.append(settings.get("keep_denormals"))
        return make_plan(*arguments, **settings)

    monkeypatch.setattr(pipeline, "make_plan", recording)
    cli(f"{line} m.lir --keep-denormals")
    assert kept and all(kept)


def test_dump_shows_the_plan_that_runs_where_data_decides_a_size(cli, files):
    expected = lstmc.compile("loop.onnx", max_steps=2).dump("plan")
    assert cli("dump loop.onnx --max-steps 2 --stage plan").out.strip() == expected.strip()
