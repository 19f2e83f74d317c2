import numpy as np
import pytest

import lstmc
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
    assert (found["choices"][0]["dtype"], found["bytes"], found["unchanged"]) == ("float16", 32768, "")
    assert "The model is unchanged" in cli("compress dense.lir -i quiet.npz --atol 0 -o same.lir").out
    assert lstmc.load("same.lir") == lstmc.load("dense.lir")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--atol 0.1 -o small.lir", "Missing option '-i'"),
        ("-i quiet.npz --atol nan -o small.lir", "atol must be a finite number"),
        ("-i quiet.npz --atol 0.1 -o small.npz", "ends in .lir"),
        ("-i quiet.npz --atol 0.1 -o dense.lir", "would overwrite the model"),
        ("-i quiet.npz --atol 0.1 -o small.lir --precision int8", "leave out --precision"),
    ],
)
def test_what_compress_refuses(cli, dense, options, message, tmp_path):
    assert message in cli(f"compress dense.lir {options}", status=2).err
    assert not list(tmp_path.glob("small.*"))
