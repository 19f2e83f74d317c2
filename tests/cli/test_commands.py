import ctypes
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.cli.commands import group
from lstmc.cli.literals import parse_constant, parse_shape
from lstmc.passes import registry
from tests.cases import ROOT, Case

WRONG_PASS = """
import lstmc

@lstmc.passes.register("wrong")
def wrong(module):
    return lstmc.ir.rewrite(module, lambda b, node, xs: b.sigmoid(*xs) if node.op == "tanh" else None)
"""


def assert_outputs(layer, path="out.npz"):
    with np.load(path) as written:
        assert list(written) == ["Y", "Y_h", "Y_c"]
        for found, expected in zip(written.values(), layer.expected(layer.inputs()), strict=True):
            np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-5)


def test_run_with_no_arguments(cli):
    out = cli("run").out
    for words in ("seeded random", "output: float32[1, 3]", "Native code: ", "Interpreter: ", "Largest difference"):
        assert words in out
    assert "\x1b" not in out


def test_the_workload_follows_its_options_and_the_seed(cli):
    def output(options):
        return cli(f"run --json --backend interpreter --hidden 4 --batch 2 {options}").json["outputs"]["output"]

    assert output("")["shape"] == [2, 4]
    assert output("") == output("--seed 0")
    assert all(output(options) != output("") for options in ("--seed 1", "--iterations 2", "--shared-weights"))


def test_run_writes_the_outputs(cli, layer, backend):
    outcome = cli(f"run model.onnx -i inputs.npz -o out.npz --backend {backend}")
    assert "random" not in outcome.out and not outcome.err
    assert_outputs(layer)


def test_files_as_people_name_them(cli, layer):
    Path("mes modèles").mkdir()
    shutil.move("model.onnx", "mes modèles/Réseau 1.ONNX")
    inputs = layer.inputs()
    np.save("a=b.npy", np.asfortranarray(inputs["X"].astype(">f8")))
    np.save("h.npy", inputs["h"])
    shutil.move("inputs.npz", "IN.NPZ")
    cli("run -i X=a=b.npy --constant h=h.npy -i c=IN.NPZ -o OUT.NPZ --shape X=6x2x4", "mes modèles/Réseau 1.ONNX")
    assert_outputs(layer, "OUT.NPZ")


def test_carry_feeds_a_recording_through_a_stream(cli, layer):
    inputs = layer.inputs()
    np.savez("recording.npz", **inputs | {"X": inputs["X"].reshape(3, 2, 2, 4)})
    cli("run model.onnx -i recording.npz --carry h=Y_h --carry c=Y_c -o y.npy")
    np.testing.assert_allclose(np.load("y.npy").reshape(6, 2, 5), layer.expected(inputs)[0], atol=1e-5)
    report = cli("verify model.onnx -i recording.npz --carry h=Y_h --carry c=Y_c --precision float16 --json").json
    assert report["ok"] and len(report["drift"]["Y"]) == 3


def test_a_pretrained_model_runs_once_and_as_a_stream(cli):
    case = Case("models/silero")
    cli("run -o out.npz --constant sr=16000", case.model, "-i", case.folder / "inputs.npz")
    case.assert_matches(np.load("out.npz"))
    cli("run -o out.npz --constant sr=16000 --carry state=stateN", case.model, "-i", case.folder / "stream_inputs.npz")
    case.assert_matches(np.load("out.npz"), "stream_expected")
    assert "--constant sr=" in cli("info", case.model).out


def test_a_weights_file_is_a_source(cli):
    layer = lstmc.nn.LSTM(3, 4, batch_first=True)
    params, x = layer.init(seed=1), np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    others = {f"decoder.{name}": -array for name, array in params.items()}
    lstmc.nn.save("w.safetensors", {f"encoder.{name}": array for name, array in params.items()} | others)
    np.save("x.npy", x)
    cli("run w.safetensors --prefix encoder --batch-first -i x.npy -o out.npz")
    np.testing.assert_allclose(next(iter(np.load("out.npz").values())), layer(params, x)[0], atol=1e-5)


def test_json_stays_valid_with_nan(cli, layer):
    np.savez("nan.npz", **layer.inputs() | {"X": np.full((1, 2, 4), np.nan)})
    assert cli("run model.onnx -i nan.npz --json").json["outputs"]["Y_h"]["values"][0][0][0] == "nan"


@pytest.mark.parametrize(
    ("stage", "words"),
    [("graph", "call @cell"), ("optimized", "fused"), ("plan", "product"), ("llvm", "define"), ("asm", "ret")],
)
def test_dump_prints_what_the_model_dumps(cli, stage, words):
    module, params = lstmc.workloads.unrolled_lstm()
    out = cli(f"dump --stage {stage} --precision float16" if stage != "graph" else "dump").out
    assert words in out
    assert out.strip() == lstmc.compile(module, constants=params, precision="float16").dump(stage).strip()


def test_dump_follows_passes(cli):
    assert "call" not in cli("dump --passes inline,dce").out
    assert "float16" in cli("dump --precision float16").out
    assert "grad_data1 = " in cli("dump --grad").out
    headings = re.findall(r"# after (\S+): \d+ nodes, [\d.]+ .?s\n", cli("dump --passes inline,dce --after-each").out)
    assert headings == ["inline", "dce"]
    passes = cli("dump --after-each --json").json["passes"]
    assert (passes[0]["name"], passes[-1]["name"]) == ("source", "fuse")


def test_a_dumped_lir_file_runs_with_its_weights(cli, layer):
    cli("dump model.onnx --stage optimized -o model.LIR")
    cli("run model.LIR -i inputs.npz -o out.npz")
    assert_outputs(layer)


def test_dump_draws(cli):
    assert cli("dump --format dot").out.startswith("digraph")
    assert "<svg" in cli("dump --format svg").out
    cli("dump -o graph.PNG")
    assert Path("graph.PNG").read_bytes().startswith(b"\x89PNG")


def test_verify_names_a_wrong_pass_from_a_plugin(cli, monkeypatch):
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))
    Path("plugins").mkdir()
    Path("plugins/wrong_pass.py").write_text(WRONG_PASS)
    Path("plugins/main.py").write_text("import wrong_pass")
    assert "OK: " in cli("verify --plugin plugins/main.py").out
    assert "FAILED: the pass 'wrong'" in cli("verify --plugin plugins/main.py --passes cse,wrong", status=1).out
    report = cli("verify --plugin plugins/main.py --passes wrong --json", status=1).json
    assert (report["ok"], report["stage"]) == (False, "wrong") and "sigmoid" in report["value"]


def test_verify_shows_the_cost_of_a_precision(cli, layer):
    out = cli("verify model.onnx -i inputs.npz --precision float16").out
    assert "Mean error" in out and "Error over time: LSTM node 'layer'" in out
    cli("verify model.onnx -i inputs.npz --precision float16 --rtol 0 --atol 1e-7", status=1)


def test_info_counts_weights_and_operations(cli, layer):
    facts = cli("info model.onnx --json").json
    assert facts["inputs"]["X"] == {"dtype": "float32", "shape": ["T", "B", 4]}
    assert facts["parameters"] == sum(array.size for array in layer.params.values())
    assert facts["flops"] == "360*B*T"
    assert f"{layer.flops:,}" in cli("info model.onnx --shape X=6,2,4").out


def test_info_lists_everything_unsupported(cli, layer):
    proto = layer.onnx()
    proto.graph.node.extend(onnx.helper.make_node(op, ["Y"], [op]) for op in ("Det", "Unique"))
    proto.graph.output.extend(onnx.helper.make_empty_tensor_value_info(op) for op in ("Det", "Unique"))
    onnx.save(proto, "odd.onnx")
    listed = cli("info odd.onnx").out.partition("Unsupported:")[2]
    assert "Det" in listed and "Unique" in listed
    assert len(cli("info odd.onnx --json").json["unsupported"]) == 2


def test_bench_accounts_for_every_product(cli, layer):
    results = cli("bench model.onnx -i inputs.npz --profile --seconds 0.01 --json").json
    assert results["flops"] == layer.flops
    assert results["gflops"] == pytest.approx(layer.flops / results["seconds"] / 1e9)
    assert sum(kernel["flops"] for kernel in results["kernels"]) >= layer.flops
    streamed = cli("bench model.onnx -i X=inputs.npz --carry h=Y_h --carry c=Y_c --profile --seconds 0.01")
    assert "LSTM node 'layer'" in streamed.out


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler to link with")
def test_compile_writes_a_library_and_its_header(cli, layer):
    assert "needs" in cli("compile model.onnx -o libnet.so --carry h=Y_h").out
    assert "net_run" in Path("libnet.h").read_text()
    assert ctypes.CDLL("./libnet.so").net_workspace_size
    written = cli("compile -o arm.o --name cell --target aarch64-linux-gnu --json").json
    assert (written["name"], written["header"]) == ("cell", "arm.h")
    assert Path("arm.o").read_bytes()[18] == 183  # ELF's number for aarch64


def test_vectors_are_written_and_checked(cli):
    assert cli("vectors --hidden 4 --random-state -o v.bin --json").json["bytes"] == 8 + 48 * 4 + 32 * 16
    assert "OK" in cli("vectors --check v.bin").out
    words = np.fromfile("v.bin", "<f4")
    words[-1] += 0.01
    words.tofile("v.bin")
    assert "at [3]" in cli("vectors --check v.bin", status=1).out
    assert cli("vectors --check v.bin --atol 0.02 --json").json["ok"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Usage"),
        ("rnu", "No such command"),
        ("run missing.onnx", "no such file"),
        ("info missing.onnx", "no such file"),
        ("run .", "directory"),
        ("run lfs.onnx", "Git LFS"),
        ("run model.onnx -i model.onnx", "not a .npy or .npz"),
        ("run model.onnx -i x=inputs.npz", "no array named 'x'"),
        ("run model.onnx --constant X=~no-such-user/one.npy", "cannot read"),
        ("run model.onnx -i one.npy", "-i NAME=one.npy"),
        ("run model.onnx -i x=one.npy", "did you mean 'X'"),
        ("run model.onnx -i inputs.npz -i X=one.npy", "given twice"),
        ("run model.onnx -o out.npy", "3 outputs"),
        ("run model.onnx -o ./model.onnx", "which this command reads"),
        ("dump model.onnx -o model.onnx", "which this command reads"),
        ("dump model.onnx -o model.npz", "end the name with .lir"),
        ("dump -o graph.lir --format dot", "end the name with .dot"),
        ("run model.onnx -i X=", "names no file"),
        ("run model.onnx -i X=narrow.npy", "save it as float32"),
        ("run --plugin leaving.py", "line 1: SystemExit"),
        ("run -o nowhere/out.npz", "cannot write"),
        ("run model.onnx --hidden 4", "built-in workload"),
        ("run model.onnx --batch-first", "weights files"),
        ("run model.onnx --shape X", "NAME=B,576"),
        ("run model.onnx --shape X=-1,2,4", "a number or a name"),
        ("info model.onnx --shape X=6,2,5", "[T, B, 4]"),
        ("run model.onnx --constant h=oops", "not a value"),
        ("run model.onnx --carry h=Y_x", "Y_x"),
        ("run --hidden 0", "at least 1"),
        ("run --threads 0", "--threads"),
        ("run --precision int4", "int8"),
        ("run --accumulate float16", "needs a precision"),
        ("run --plugin inputs.npz", "ends in .py"),
        ("run --plugin broken.py", "line 2: ZeroDivisionError"),
        ("verify --passes fuze", "did you mean 'fuse'"),
        ("verify --rtol nan", "rtol"),
        ("dump --stage asm --format dot", "plain text"),
        ("dump --format png", "-o"),
        ("bench --seconds nan", "--seconds"),
        ("compile -o x.o --cpu pentium9", "pentium9"),
        ("vectors --hidden 3", "give either"),
        ("vectors --hidden 9999999 -o v.bin", "limit"),
        ("vectors --check inputs.npz", "not a valid test vector"),
    ],
)
def test_bad_usage_is_explained_and_writes_nothing(cli, layer, line, words):
    np.save("one.npy", np.ones(3))
    np.save("narrow.npy", np.ones(3, lstmc.ir.types.BFLOAT16))
    Path("leaving.py").write_text("raise SystemExit(1)")
    Path("broken.py").write_text("\n1 / 0")
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    before = set(Path().iterdir())
    outcome = cli(line, status=2)
    assert words in outcome.err and not outcome.out
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("shape", "texts"),
    [
        ((1, 576), ["1,576", "1x576", "1X576", "1 x 576", "[1, 576]", "(1, 576)", "[1x576]", "1 576", "1\xd7576"]),
        (("batch", 576), ["batch,576", "batchx576", "('batch', 576)", '["batch", 576]']),
        (("T", "B", 16), ["TxBx16", "T, B, 16,"]),
        (("max_len", 3), ["max_len,3", "max_lenx3"]),
        (("2*T", "idx1"), ["2*T,idx1"]),
        ((7,), ["7", "(7,)", "[7]"]),
        ((), ["[]", "()"]),
    ],
)
def test_shapes_as_people_type_them(shape, texts):
    assert [parse_shape("x", text) for text in texts] == [shape] * len(texts)


@pytest.mark.parametrize("text", ["1,,2", "1.5", "?,3", "None,3", "[1,2", "1x", "0x10x"])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(lstmc.Error, match="not a shape"):
        parse_shape("x", text)


def test_only_an_optional_input_is_bound_to_none():
    with pytest.raises(lstmc.Error, match=r"'data' is None.*only optional ONNX inputs"):
        lstmc.load(lstmc.workloads.unrolled_lstm()[0], constants={"data": parse_constant("data", "None")})


def test_constants_as_people_type_them():
    texts = ["16000", "16_000", "-.5", "1E-3", "TRUE", "[[1, 2]]", "(1, 2)", "-inf"]
    assert [parse_constant("x", text) for text in texts] == [16000, 16000, -0.5, 1e-3, True, [[1, 2]], (1, 2), -np.inf]
    assert [parse_constant("x", text) for text in ("None", "none")] == [None, None]
    for text in ("0,5", "16k", "__import__('os')"):
        with pytest.raises(lstmc.Error, match="not a value"):
            parse_constant("x", text)


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_the_manuals_commands_run_and_it_names_every_option(cli, layer):
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    lines = re.findall(r"(?m)^lstmc ([^#\n]+)", page)
    assert {line.split()[0] for line in lines} == set(group.commands)
    Path("mine.py").write_text('import lstmc\nlstmc.passes.register("mine")(lambda module: None)')
    for line in lines:
        cli(line)
    options = [option.opts for command in group.commands.values() for option in command.params]
    assert [flags for flags in options if flags[0][0] == "-" and not any(f"`{x}" in page for x in flags)] == []
