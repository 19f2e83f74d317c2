import json
import sys
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from benchmarks.layers import Layer
from lstmc.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder. The first argument is split at spaces, and any others are not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # plugins add to it

    def run(line, *arguments, status=0):
        outcome = Outcome(main([*line.split(), *map(str, arguments)]), *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture
def layer(tmp_path):
    """Writes model.onnx, which has symbolic sizes, and inputs.npz."""
    layer = Layer(6, 2, 4, 5)
    onnx.save(layer.onnx(symbolic=True), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **layer.inputs())
    return layer
