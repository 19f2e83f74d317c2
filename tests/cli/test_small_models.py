from pathlib import Path

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.dots import fastest_dot
from lstmc.ir.types import INT8
from lstmc.workbench.bench import benchmarking, roofline
from tests.layers import random_floats

W, X = random_floats(128, 128, seed=1) / 11, random_floats(2, 128)


@pytest.fixture
def dense(cli):
    lstmc.trace(lambda x: x @ W, lstmc.TensorType(("M", 128))).save("dense.lir")
    np.savez("quiet.npz", x=X)
    np.savez("loud.npz", x=30 * X)


def test_compress_prints_its_choices_and_writes_the_model(cli, dense):
    lines = cli("compress dense.lir -i quiet.npz --atol 0.1 -o small.lir").out.splitlines()
    assert lines[1].split()[-4:-1] == ["int8", "65,536", "16,896"]
    np.testing.assert_allclose(lstmc.load("small.lir")(X), X @ W, atol=0.1)
    found = cli("compress dense.lir -i quiet.npz -i loud.npz --atol 0.1 -o small.lir --json").json
    assert (found["choices"][0]["dtype"], found["bytes"], found["unchanged"]) == ("int16", 33280, "")
    assert "The model is unchanged" in cli("compress dense.lir -i quiet.npz --atol 0 -o same.lir").out
    assert lstmc.load("same.lir") == lstmc.load("dense.lir")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--atol 0.1 -o small.lir", "Missing option '-i'"),
        ("-i quiet.npz --atol nan -o small.lir", "atol must be a finite number"),
        ("-i quiet.npz --atol 0.1 -o small.npz", "ends in .lir"),
        ("-i quiet.npz --atol 0.1 -o dense.lir", "which this command reads"),
        ("-i quiet.npz --atol 0.1 -o small.lir --precision int8", "leave out --precision"),
    ],
)
def test_what_compress_refuses(cli, dense, options, message, tmp_path):
    assert message in cli(f"compress dense.lir {options}", status=2).err
    assert not list(tmp_path.glob("small.*"))


@pytest.fixture
def pruned_layer(cli):
    """A loop over weights in which one block of 16 outputs by 4 inputs in eight is left."""
    is_kept = (np.arange(32)[:, None] + np.arange(8)) % 8 == 0
    weights = W * np.kron(is_kept, np.ones((4, 16), "float32"))
    module = lstmc.trace(lambda x: lstmc.ops.scan(lambda h, row: (h @ weights + row, None), x[0], x)[0], X)
    module.save("pruned.lir")


@pytest.mark.parametrize(("options", "dtype", "size"), [("", "float32", 8192), ("--precision int8", "int8", 2048)])
def test_info_shows_the_blocks_that_the_plan_skips(cli, pruned_layer, options, dtype, size):
    (found,) = cli(f"info pruned.lir --json {options}").json["pruned"]
    assert (found["dtype"], found["block"], found["kept"], found["bytes"]) == (dtype, [16, 4], 1 / 8, size)
    assert f"{dtype}[128, 128] 16 x 4 12% {size:,}" in " ".join(cli(f"info pruned.lir {options}").out.split())
    assert "16x4" in cli(f"dump pruned.lir --stage plan {options}").out


def test_info_counts_int8_weights(cli, dense):
    out = cli("info dense.lir --precision int8").out
    assert "16,896 bytes (16,384 in int8, 512 in float32)" in out
    assert "Pruned" not in out


@pytest.mark.parametrize("name", ["dense.lir -i quiet.npz", "pruned.lir"])
def test_the_limit_in_bench_allows_for_int8_and_pruning(cli, dense, pruned_layer, name, monkeypatch):
    monkeypatch.setattr(roofline, "fma_peak", lambda: 1.0)
    monkeypatch.setattr(roofline, "read_bandwidth", lambda _: 1e9)
    found = cli(f"bench {name} --precision int8 --profile --seconds 0.01 --json").json
    (product,) = (kernel for kernel in found["kernels"] if "product" in kernel["description"])
    least = 4 * W.size / fastest_dot(host_target(), INT8, 128).depth / (8 if "pruned" in name else 1)
    assert found["flops"] == 4 * W.size
    assert found["share_of_limit"] * found["seconds"] == pytest.approx(least)
    seconds = max(product["seconds"], product["calls"] * benchmarking._CLOCK_SECONDS)
    assert least <= product["share_of_limit"] * seconds * 1.001 < 2 * least


def test_every_command_takes_int8(cli, dense):
    cli("run dense.lir -i quiet.npz --precision int8 -o out.npz")
    assert 1e-4 < np.abs(np.load("out.npz")["output"] - X @ W).max() < 0.1
    cli("dump dense.lir --precision INT8 -o small.lir")
    assert lstmc.load("small.lir") == lstmc.passes.run(lstmc.load("dense.lir"), "quantize")
    cli("compile dense.lir --precision int8 -o small.o")
    assert Path("small.o").stat().st_size < W.nbytes / 2
    assert "accumulate in int32" in cli("info dense.lir --precision int8 --accumulate float32", status=2).err
    assert "quantised product" in cli("run small.lir --grad", status=2).err
