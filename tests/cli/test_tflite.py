import numpy as np
import pytest

import lstmc
from tests.frontend.tflite import models
from tests.frontend.tflite.test_control import signed


@pytest.mark.parametrize("line", ["info", "dump", "run", "verify", "compile -o a.o --pool", "verify --stateful"])
def test_a_command_takes_a_tflite_file(line, cli, tmp_path):
    assert not cli(line, models.rnn("RNN").save(tmp_path)).err


def test_variables_are_carried_by_an_export_and_never_dropped_unasked(cli, tmp_path):
    path, feed = models.conditional().save(tmp_path), {"adds": np.array(True), "x": np.float32([10, 20])}
    for command in ("dump", "compress --atol 1 -i x.npz"):
        assert "--stateless" in cli(f"{command} -o a.lir", path, status=2).err
    cli("dump --stateless -o a.lir", path)
    cli("compile --stateless -o fresh.so", path)
    assert lstmc.load_library("fresh.so").inputs.keys() == lstmc.load("a.lir").inputs.keys() == feed.keys()
    assert not cli("compile -o kept.so", path).err
    stream = lstmc.load_library("kept.so").stream()
    assert [stream.run(feed)["y"].tolist() for _ in range(2)] == [[11, 22], [21, 42]]


def test_an_onnx_file_has_no_signature(layer, tmp_path):
    with pytest.raises(lstmc.Error, match="signature of a TFLite file"):
        lstmc.compile(tmp_path / "model.onnx", signature="main")


def test_a_signature_is_chosen_by_name(cli, tmp_path):
    path = signed("ABS", "EXP").save(tmp_path)
    assert list(cli("info --json --signature EXP", path).json["outputs"]) == ["outputs"]
    for key, expected in (("ABS", 0), ("EXP", 1)):
        assert lstmc.compile(path, signature=key).run({"inputs": np.zeros(2)})["outputs"].tolist() == [expected] * 2
