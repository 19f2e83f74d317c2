"""No command replaces a file that it reads, nor a file of the user's that was not named."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import lstmc
from lstmc.workbench.reduce.files import write_example

W = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
PLUGIN = """
import lstmc
import helper_of_plugin

@lstmc.passes.register("wrong")
def wrong(module):
    return lstmc.trace(lambda x: module(x) + 1, module.inputs["x"])

@lstmc.passes.register("crashing")
def crashing(module):
    return {}[0]
"""
WRONG = "--plugin plugin.py --passes wrong"


def product(scale=1):
    return lstmc.trace(lambda x: x @ (W * scale), W[:1])


def snapshot():
    return {path: (path.is_symlink(), path.is_file() and path.read_bytes()) for path in Path().iterdir()}


@pytest.fixture(autouse=True)
def folder(cli, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "helper_of_plugin", raising=False)
    product().save("m.lir")
    product().save("m.onnx")
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="data.o", size_threshold=0)
    np.savez("in.npz", x=W[:1])
    np.save("x.npy", W[:1])
    Path("plugin.py").write_text(PLUGIN)
    Path("helper_of_plugin.py").write_text("# mine\n")


def assert_refused(cli, line, message):
    before = snapshot()
    assert message in cli(line, status=2).err
    assert snapshot() == before


@pytest.mark.parametrize(
    "line",
    [
        "run m.lir -i in.npz -o in.npz",
        "run m.lir -i x=x.npy -o ./x.npy",
        "run m.lir --constant x=x.npy -o x.npy",
        "run m.lir -o m.lir.safetensors",
        "run m.lir -i in.npz -o symbolic.npz",
        "run m.lir -i symbolic.npz -o in.npz",
        "run m.lir -i in.npz -o hard.npz",
        "run m.onnx -o data.o",
        "compile m.onnx -o data.o",
        "dump m.lir -o m.lir",
        "dump m.onnx --stage plan -o data.o",
        "dump renamed.lir --precision float16 -o m.lir",
        "dump m.lir --plugin plugin.py -o plugin.py",
        "dump m.lir --plugin plugin.py -o helper_of_plugin.py",
        "compress renamed.lir -i in.npz --atol 1 -o m.lir",
        f"reduce m.lir {WRONG} -o m.lir",
    ],
)
def test_a_file_that_is_read_stays(cli, line):
    os.symlink("in.npz", "symbolic.npz")
    os.link("in.npz", "hard.npz")
    Path("renamed.lir").write_bytes(Path("m.lir").read_bytes())
    assert_refused(cli, line, "which this command reads")


@pytest.mark.parametrize(
    ("line", "side_files"),
    [
        ("compile m.lir -o out.o", ["out.h"]),
        (f"compile m.lir -o out.so --name {'long' * 30}", ["out.h"]),
        ("compile m.lir -o out.wasm", ["out.mjs", "out.d.ts", "out.d.mts"]),
        ("dump m.lir -o out.lir", ["out.lir.safetensors"]),
        ("compress m.lir -i in.npz --atol 0 -o out.lir", ["out.lir.safetensors"]),
    ],
)
def test_a_side_file_is_replaced_only_if_lstmc_wrote_it(cli, line, side_files):
    for name in side_files:
        Path(name).write_text("// Mine, for the model that was compiled by lstmc for me.\n")
        assert_refused(cli, line, f"'{name}', which is not a file that lstmc wrote")
        Path(name).unlink()
    cli(line)
    cli(line)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: save_file({"weight": W}, path),
        lambda path: save_file(dict.fromkeys(load_file("m.lir.safetensors"), W + 1), path),
        lambda path: os.symlink("in.npz", path),
        lambda path: os.symlink("out.lir", path),
        lambda path: os.link("in.npz", path),
        os.mkfifo,
    ],
    ids=["checkpoint", "tuned weights", "symbolic link", "link to the module", "hard link", "pipe"],
)
def test_saving_from_python_spares_what_is_in_the_place_of_the_weights(make):
    make("out.lir.safetensors")
    before = snapshot()
    with pytest.raises(lstmc.Error, match=r"not a file that lstmc wrote|remove the link"):
        product().save("out.lir")
    assert snapshot() == before


def test_python_saves_over_a_module_that_it_loaded():
    assert lstmc.load("m.lir") == product()
    product(2).save("m.lir")
    assert lstmc.load("m.lir") == product(2)


def test_reduce_and_fuzz_spare_the_users_files(cli):
    product().save("reduced.lir")
    assert_refused(cli, f"reduce m.lir {WRONG}", "'reduced.lir', which is not")
    assert_refused(cli, "fuzz --plugin plugin.py --passes crashing --seed 3", "--seed 3 fails, but the output would")
    cli(f"reduce m.lir {WRONG} -o reduced.lir")
    cli(f"reduce m.lir {WRONG}")
    np.savez("reduced.inputs.npz", **dict(np.load("reduced.inputs.npz")))
    assert_refused(cli, f"reduce m.lir {WRONG} -o reduced.lir", "'reduced.inputs.npz', which is not")


def test_an_earlier_example_is_replaced_unless_it_was_edited():
    write_example(path := Path("reduced.lir"), product(), {"x": W[:1]}, is_named=False)
    text = path.read_text()
    path.write_text(text.replace("func", "# My notes.\nfunc"))
    with pytest.raises(lstmc.Error, match="not a file that lstmc wrote"):
        write_example(path, product(2), {"x": W[:1]}, is_named=False)
    path.write_text(text)
    write_example(path, product(2), {"x": W[:1]}, is_named=False)
    assert lstmc.load(path) == product(2)
