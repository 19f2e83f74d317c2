import contextlib
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder
from lstmc.ir.ops import OPS
from lstmc.ir.reading import load
from lstmc.ir.text import printer
from lstmc.ir.text.printer import FORMAT_VERSION
from lstmc.ir.types import DTYPES

STORED = Path(__file__).parent / "stored"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 512\n"


def with_weights(offset=0):
    b = Builder()
    return b.module({str(dtype): b.constant(np.arange(offset, offset + 70).astype(dtype)) for dtype in DTYPES})


@pytest.fixture
def saved(tmp_path):
    with_weights().save(tmp_path / "model.lir")
    return tmp_path / "model.lir", tmp_path / "model.lir.safetensors"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_version_still_gives_its_values(version, backend):
    """The stored files are what users have on disk, so they must never be regenerated."""
    model = lstmc.compile(STORED / f"version_{version}.lir", backend=backend)
    with np.load(STORED / f"version_{version}.npz") as arrays:
        for name, found in model.run({name: arrays[name] for name in model.inputs}).items():
            np.testing.assert_allclose(found, arrays[name], rtol=1e-5, atol=1e-6, err_msg=name, strict=True)


def test_every_op_has_a_version():
    """The stored files of version 1 have every op that its reader knew."""
    known = {node.op.name for name in ("version_1", "stop_gradient") for node in load(STORED / f"{name}.lir").walk()}
    assert set(OPS) - known == printer._OPS_ADDED.keys(), "add the op to _OPS_ADDED in ir/text/printer.py"
    assert max(printer._OPS_ADDED.values()) <= FORMAT_VERSION


def test_the_stated_version_is_the_earliest_that_holds_the_module():
    for name, version in {"version_1": 1, "stop_gradient": 1, "version_2": 2, "backward": 2}.items():
        assert str(load(STORED / f"{name}.lir")).startswith(f"lir {version}\n")
    assert str(with_weights()).startswith("lir 1\n")
    assert printer.print_with_weights(with_weights()).startswith("lir 2\n")


def test_the_stored_files_use_every_op():
    used = {node.op.name for path in STORED.glob("*.lir") for node in load(path).walk()}
    assert used == set(OPS), "save a module with the op as a new file in tests/ir/text/stored; change no old one"


@pytest.mark.parametrize("name", ["model.lir", "MODEL.LIR", 'un modèle "é".lir'])
def test_weights_of_every_type_come_back(tmp_path, name):
    with_weights().save(str(tmp_path / name))
    assert sorted(os.listdir(tmp_path)) == [name, f"{name}.safetensors"]
    assert lstmc.load(tmp_path / name) == with_weights()


def test_a_module_without_large_constants_is_one_file(tmp_path):
    module = lstmc.workloads.unrolled_lstm()[0]
    module.save(tmp_path / "model.lir")
    assert os.listdir(tmp_path) == ["model.lir"]
    assert (tmp_path / "model.lir").read_text() == str(module)


def test_a_checkpoint_of_the_same_stem_is_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"precious")
    with_weights().save(tmp_path / "model.lir")
    assert load(tmp_path / "model.lir") == with_weights()
    assert (tmp_path / "model.safetensors").read_bytes() == b"precious"


@pytest.mark.parametrize("weights_name", ["new.lir.safetensors", "model.lir.safetensors", "new.safetensors"])
def test_files_can_be_moved_and_renamed(saved, tmp_path, weights_name):
    (folder := tmp_path / "elsewhere").mkdir()
    shutil.move(saved[0], folder / "new.lir")
    shutil.move(saved[1], folder / weights_name)
    assert load(folder / "new.lir") == with_weights()


def test_a_link_to_a_module_finds_its_weights(saved, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "link.lir").symlink_to(saved[0])
    assert load(tmp_path / "elsewhere" / "link.lir") == with_weights()


def test_the_weights_of_another_module_are_never_used(saved, tmp_path):
    shutil.copy(saved[0], tmp_path / "backup.lir")
    with_weights(offset=1).save(saved[0])
    with pytest.raises(lstmc.Error, match="saved with this module"):
        load(tmp_path / "backup.lir")


def test_weights_can_be_named_by_hand(tmp_path):
    safetensors.numpy.save_file({"fc.bias": np.float32([1, 2])}, tmp_path / "checkpoint.safetensors")
    (tmp_path / "m.lir").write_text(
        'lir 1\nweights "checkpoint.safetensors"\nfunc @main() {\n%b = constant {value=weights("fc.bias")}\nreturn %b}'
    )
    assert interpret(load(tmp_path / "m.lir"), {})["b"].tolist() == [1, 2]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_nothing_outside_the_folder_is_read(saved, tmp_path, way):
    (folder := tmp_path / "inner").mkdir()
    name = {"relative": f"../{saved[1].name}", "absolute": str(saved[1]), "link": "link"}[way]
    (folder / "link").symlink_to(saved[1])
    (folder / "m.lir").write_text(saved[0].read_text().replace(saved[1].name, name))
    with pytest.raises(lstmc.Error, match="folder"):
        load(folder / "m.lir")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_writes_them(saved, encoding):
    saved[0].write_bytes(("# modèle\n" + saved[0].read_text()).rstrip().replace("\n", "\r\n").encode(encoding))
    assert load(saved[0]) == with_weights()


@pytest.mark.parametrize(
    ("which", "damage", "mention"),
    [
        (0, None, "no such file"),
        (0, lambda _: b"", "empty"),
        (0, lambda _: LFS_POINTER, "git lfs pull"),
        (0, lambda text: text[: len(text) // 2], r"model\.lir:\d+:\d+: "),
        (0, lambda _: b"\x08\x08\x12\x00\xff", "binary"),
        (0, lambda _: b"<html>Not found</html>", "lir 1"),
        (0, lambda text: text.replace(b"lir 1", b"lir 99", 1), "version 99.*upgrade"),
        (0, lambda text: text.replace(b"\n", b"\n# \xe9\n", 1), r"model\.lir:2: .*UTF-8"),
        (1, None, r"model\.lir\.safetensors' is missing"),
        (1, lambda _: b"", "empty"),
        (1, lambda _: LFS_POINTER, "git lfs pull"),
        (1, lambda content: content[:-1], "truncated"),
        (1, lambda _: b"PK\x03\x04" * 9, "not a safetensors file"),
    ],
)
def test_damaged_files_are_explained(saved, which, damage, mention):
    if damage:
        saved[which].write_bytes(damage(saved[which].read_bytes()))
    else:
        saved[which].unlink()
    with pytest.raises(lstmc.Error, match=mention):
        load(saved[0])


@pytest.mark.parametrize("name", ["folder.lir", "missing/model.lir", "model.txt"])
def test_a_failed_save_leaves_nothing(tmp_path, name):
    (tmp_path / "folder.lir").mkdir()
    with pytest.raises(lstmc.Error, match="cannot"):
        with_weights().save(tmp_path / name)
    assert os.listdir(tmp_path) == ["folder.lir"]


def mutated_text(rng, text):
    pieces = re.findall(r'[%@]?[\w.]+|"[^"]*"|\s+|.', text)
    oddities = ["-1", "0", "9" * 19, "9" * 5000, "T", "T//0", "T*T", "[]", '""', "nan", "é", "\0", "(", "\n"]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(pieces))
        kin = [piece for piece in pieces if piece[:1].isalpha() == pieces[at][:1].isalpha() and len(piece) > 1]
        pieces[at] = rng.choice(["", pieces[at] * 2, rng.choice(oddities), rng.choice(pieces), rng.choice(kin)])
    return "".join(pieces)


def test_a_mutated_file_gives_a_result_or_an_error(tmp_path):
    rng = random.Random(0)
    text, weights = (STORED / "version_1.lir").read_text(), (STORED / "version_1.lir.safetensors").read_bytes()
    with np.load(STORED / "version_1.npz") as archive:
        arrays = dict(archive)
    loaded = 0
    for trial in range(400 * int(os.environ.get("LSTMC_TEST_EFFORT", "1"))):
        damaged = bytearray(weights)
        if trial % 5 == 0:
            damaged[rng.randrange(200)] = rng.choice(b'0189",[]{}FIU\0\xff')
        (tmp_path / "m.lir.safetensors").write_bytes(damaged)
        (tmp_path / "m.lir").write_text(mutated_text(rng, text) if trial % 5 else text, encoding="utf-8")
        with contextlib.suppress(lstmc.Error):
            module = load(tmp_path / "m.lir")
            loaded += 1
            interpret(module, {name: arrays.get(name) for name in module.inputs})
    assert loaded > 10
