"""That the harness runs and keeps to its method. The figures themselves mean nothing on a busy machine."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.race import Contender, Settings, WrongResult, race
from tests.cases import ROOT, Case

RIGHT = [np.ones(3)]
BRIEFLY = Settings(0, [])


def test_a_row_of_each_kind_runs_against_every_peer(tmp_path):
    if not all(map(importlib.util.find_spec, ["torch", "openvino", "matplotlib"])):
        pytest.skip("the peers are not installed; benchmarks/run installs them")
    Case("models/dtln_1")
    rows = (
        "layers:tiny-step,layers:small-batch,gru:detector-step,models:dtln_1,threads:tiny-step,training:forecast,"
        "layer-norm,symbolic:tiny-step,denormals:forecast,compile:tiny-step,memory:forecast,int8:forecast,pruned:gru"
    )
    command = [sys.executable, "-m", "benchmarks", "--only", rows, "--seconds", "0", "-o", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    records = [row for group in results["groups"].values() for row in group["rows"]]
    assert len(records) == len(rows.split(","))
    assert all(row["figure"] is not None for row in records)
    assert "left out" not in done.stdout
    first, second = results["groups"]["layers"]["rows"]
    ours, *peers = first["seconds"].values()
    assert list(first["seconds"]) == ["lstmc", "onnxruntime", "openvino", "torch"]
    assert first["figure"] == pytest.approx(min(peers) / ours)
    assert results["groups"]["layers"]["geometric_mean"] == pytest.approx((first["figure"] * second["figure"]) ** 0.5)
    assert results["groups"]["memory"]["rows"][0]["met"]
    errors = results["groups"]["int8"]["rows"][0]["errors"]
    assert errors["onnxruntime"] < errors["lstmc"] < 1.25 * errors["onnxruntime, int8"]
    assert "| tiny-step |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_our_wrong_result_is_never_timed(wrong):
    with pytest.raises(WrongResult):
        race(BRIEFLY, Contender(lambda: [np.full(3, wrong)]), {}, RIGHT)


def test_a_peers_wrong_result_is_left_out_with_a_note():
    rivals = {"wrong": lambda: Contender(lambda: [np.zeros(3)]), "right": lambda: Contender(lambda: RIGHT)}
    measurement = race(BRIEFLY, Contender(lambda: RIGHT), rivals, RIGHT)
    assert list(measurement.seconds) == ["lstmc", "right"]
    assert measurement.notes[0].startswith("wrong is left out")
