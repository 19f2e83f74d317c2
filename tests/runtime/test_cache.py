"""The disk cache: a hit is the same model, and whatever is wrong with an entry means a fresh compile."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import types

import numpy as np
import onnx
import pytest
import safetensors.numpy
from click.testing import CliRunner

import lstmc
from lstmc.cli.commands import group
from lstmc.compiler import pipeline
from lstmc.runtime import cache
from lstmc.support import disk_cache
from tests.cases import ROOT
from tests.layers import assert_identical

X = {"x": np.ones((2, 4), "float32")}
HEAD = '<ir_version: 9, opset_import: ["": 18]>'


def save(path, scale, **options):
    model = onnx.parser.parse_model(HEAD + "g (float[T, 4] x) => (float[T, 4] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype="float32") * scale, "w"))
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    made, compiled = [], pipeline.NativeBuild
    monkeypatch.setattr(pipeline, "NativeBuild", lambda *args: made.append(args) or compiled(*args))
    return made


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx", 2)


def scale_of(source, **options):
    return lstmc.compile(source, **options).run(X)["y"][0, 0]


def test_a_hit_does_all_that_the_model_did_even_once_the_file_is_gone(path, compiles, tmp_path):
    def results(model):
        many = {"x": X["x"][None]}
        blocks, pool = model.stream(along="T"), model.pool(1, carry={})
        return [model.run(X), model.stream(carry={}).run_many(many), blocks.run(X), pool.run(many)]

    first = lstmc.compile(path)
    expected, count = results(first), len(compiles)
    second = lstmc.compile(path)
    path.unlink()
    for found, wanted in zip(results(second), expected, strict=True):
        assert_identical(found, wanted)
    assert len(compiles) == count == 4
    assert (second.inputs, second.outputs, second.module) == (first.inputs, first.outputs, first.module)
    assert second._shortcut(X) is not None
    assert_identical(pickle.loads(pickle.dumps(second)).run(X), expected[0])
    assert second.export(tmp_path / "a.o").path.read_bytes() == first.export(tmp_path / "a.o").path.read_bytes()


def test_processes_may_race_and_a_hit_imports_no_compiler(path, folder):
    script = (
        "import sys, numpy, lstmc\n"
        "assert lstmc.compile(sys.argv[1]).stream(carry={}).run({'x': numpy.ones((1, 4))})['y'].sum() == 8\n"
        "print(*{'onnx', 'ml_dtypes', 'llvmlite.binding', 'llvmlite.ir', 'lstmc.passes'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, path]
    racers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "\n"
    assert {file.suffix for file in folder.iterdir()} == {".lstmc"}


def test_the_key_covers_content_options_and_the_machine(path, compiles, monkeypatch):
    options = [{}, {"precision": "float16"}, {"shapes": {"x": (2, 4)}}, {"threads": 1}, {"max_steps": 5}]
    options += [{"keep_denormals": True}, {"precision": "float16", "accumulate": "float16"}]
    assert [scale_of(path, **each) for each in options * 2] == [2] * 14
    assert len(compiles) == len(options)
    for value in (1, 3):
        assert lstmc.compile(path, constants={"x": X["x"] * value}).run({})["y"][0, 0] == 2 * value
    status = path.stat()
    os.utime(save(path, 3), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert scale_of(path) == 3
    compiles.clear()
    monkeypatch.setattr(cache, "host_identity", lambda: "another CPU")
    assert scale_of(path) == 3 and len(compiles) == 1


def test_the_key_covers_the_files_that_a_model_names(path, compiles, tmp_path):
    for scale in (2, 5):
        (tmp_path / "data").unlink(missing_ok=True)
        save(path, scale, save_as_external_data=True, location="data", size_threshold=0)
        for _ in range(2):
            assert lstmc.compile(path).stream(along="T").run(X)["y"][0, 0] == scale
    assert len(compiles) == 4
    (tmp_path / "data").unlink()
    with pytest.raises(lstmc.Error, match="is missing"):
        lstmc.compile(path)

    for scale in (2, 5):
        module = lstmc.trace(lambda x, scale=scale: {"y": x @ np.full((4, 999), scale / 4, "float32")}, X["x"])
        module.save(tmp_path / "model.lir")
        assert scale_of(tmp_path / "model.lir") == scale_of(module) == scale


def test_a_file_that_changes_while_it_is_compiled_is_not_kept(path, folder, monkeypatch):
    from lstmc.compiler import loading

    def written(scale, load=loading.load):
        load(save(path, scale)).save(text := path.with_suffix(".lir"))
        return text

    with monkeypatch.context() as patch:
        patch.setattr(loading, "load", lambda source, load=loading.load, **options: load(written(7), **options))
        assert scale_of(written(2)) == 7
    assert scale_of(written(2)) == 2


SPOILERS = {
    "truncated": lambda file, _: file.write_bytes(file.read_bytes()[:-9]),
    "changed": lambda file, _: file.write_bytes(file.read_bytes()[:-1] + b"\x01"),
    "zeroed": lambda file, _: file.write_bytes(bytes(99)),
    "vast": lambda file, _: file.write_bytes(file.read_bytes().replace(b"3 0\n", b"3 " + b"9" * 30 + b"\n")),
    "another's": lambda file, other: file.write_bytes(other),
    "writable by all": lambda file, _: file.chmod(0o666),
    "a pipe": lambda file, _: (file.unlink(), os.mkfifo(file)),
    "a folder": lambda file, _: (file.unlink(), file.mkdir()),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_spoilt_entry_is_a_miss(spoil, folder):
    key, other = disk_cache.key_of(1), disk_cache.key_of(2)
    disk_cache.write(key, [b"one", b""])
    disk_cache.write(other, [b"two"])
    assert disk_cache.read(key) == [b"one", b""]
    spoil(folder / f"{key}.lstmc", (folder / f"{other}.lstmc").read_bytes())
    assert disk_cache.read(key) is None
    disk_cache.write(key, [b"one"])
    assert len(list(folder.iterdir())) == 2


def test_another_users_entry_and_an_unusable_folder_mean_a_fresh_compile(path, compiles, monkeypatch):
    scale_of(path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert scale_of(path) == 2
    monkeypatch.setenv("LSTMC_CACHE", str(path / "cache"))
    assert scale_of(path) == 2 and len(compiles) == 3


def test_a_user_without_a_home_has_no_cache(path, tmp_path, monkeypatch):
    for name in ("LSTMC_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # as in a container that runs under an arbitrary user id
    monkeypatch.chdir(tmp_path)
    assert scale_of(path) == 2
    assert CliRunner().invoke(group, ["cache"]).exit_code == 0
    assert list(tmp_path.iterdir()) == [path]


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2500)
    keys = [disk_cache.key_of(number) for number in range(3)]
    for age, key in enumerate(keys[:2]):
        disk_cache.write(key, [bytes(1000)])
        os.utime(folder / f"{key}.lstmc", (age, age))
    (folder / "notes.lstmc").write_bytes(bytes(9000))
    assert disk_cache.read(keys[0])
    disk_cache.write(keys[2], [bytes(1000)])
    assert [bool(disk_cache.read(key)) for key in keys] == [True, False, True]

    assert "2 entries" in CliRunner().invoke(group, ["cache"]).output
    assert json.loads(CliRunner().invoke(group, ["cache", "--clear", "--json"]).output)["entries"] == 0
    assert [file.name for file in folder.iterdir()] == ["notes.lstmc"]


class OnDemand:
    """It pickles as a path, as the arrays of Zarr and Dask do."""

    def __init__(self, path):
        self.path = path

    def __array__(self, dtype=None, copy=None):
        return np.load(self.path)


def test_the_key_covers_the_values_of_constants(path, compiles, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(OnDemand=OnDemand))
    for value in (1, 3, 3):
        np.save(tmp_path / "x.npy", X["x"] * value)
        assert lstmc.compile(path, constants={"x": OnDemand(tmp_path / "x.npy")}).run({})["y"][0, 0] == 2 * value
    assert len(compiles) == 2
    for wrong in ([], {"x": [[1], []]}):
        with pytest.raises(lstmc.Error):
            lstmc.compile(path, constants=wrong)


def test_the_key_covers_which_weights_file_is_found(folder, tmp_path):
    def weights(file, scale):
        safetensors.numpy.save_file({key: np.full((4, 999), scale / 4, "float32")}, file)

    lstmc.trace(lambda x: {"y": x @ np.arange(3996, dtype="float32").reshape(4, 999)}, X["x"]).save(tmp_path / "a.lir")
    (key,) = safetensors.numpy.load_file(tmp_path / "a.lir.safetensors")
    text, link = (tmp_path / "a.lir").rename(tmp_path / "b.lir"), tmp_path / "latest.lir"
    for scale, name in enumerate(["a.lir.safetensors", "b.lir.safetensors"], 1):
        weights(tmp_path / name, scale)
        assert scale_of(text) == scale
    (tmp_path / "a.lir.safetensors").unlink()
    for scale in (3, 4):
        (version := tmp_path / str(scale)).mkdir()
        weights(version / "a.lir.safetensors", scale)
        link.unlink(missing_ok=True)
        link.symlink_to(shutil.copy(text, version))
        assert scale_of(link) == scale


USE = """
import pickle, sys, numpy as np, lstmc
model, x = eval(sys.argv[1]), {"x": np.ones((1, 4), "float32")}
unlocked = []
is_locked = lstmc.support.lazy.COMPILER_LOCK._is_owned
sys.addaudithook(lambda event, args: event == "import" and not is_locked() and unlocked.append(args[0]))
for use in sys.argv[2:]:
    eval(use)
print(*unlocked)
"""


@pytest.mark.parametrize(
    "uses",
    [
        ["model.pool(1, carry={}).run({'x': x['x'][None]})", "model.dump('costs')", "model.export('a.o')"],
        ["model.profile(x, seconds=0)", "model.module.save('a.lir')", "pickle.dumps(model)"],
    ],
)
def test_a_hit_imports_the_compiler_only_while_no_thread_can_fork(uses, path, folder, tmp_path):
    lstmc.compile(path)
    command = [sys.executable, "-c", USE, f"lstmc.compile({str(path)!r})", *uses]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "\n"
