"""A session holds few copies of its weights while it is compiled, and one afterwards."""

import gc
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import lstmc.onnxruntime
from lstmc.compiler import onnx_source, pipeline
from tests.frontend.onnx.support import model_of, normal, runtime_outputs


def convolutions(channels):
    """The weights are transposed, and then packed."""
    nodes = "  ".join(f"x{n + 1} = Conv(x{n}, w{n})" for n in range(16))
    weights = {f"w{n}": normal(channels, channels, 2) * (n + 1) / channels for n in range(16)}
    return model_of(f"(float[1, {channels}, T] x0) => (x16) {{ {nodes} }}", **weights)


def test_two_copies_of_the_weights_are_the_most_and_one_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", "off")
    monkeypatch.setattr(onnx_source, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(pipeline, "weights_memory", lstmc.backend.target.aligned_bytes)  # which tracemalloc can see
    lstmc.onnxruntime.InferenceSession(convolutions(2).SerializeToString())  # for its imports
    onnx.save(proto := convolutions(384), path := tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        session = lstmc.onnxruntime.InferenceSession(path)
        held, most = np.array(tracemalloc.get_traced_memory()) / path.stat().st_size
    finally:
        tracemalloc.stop()
    assert 1 < held < 1.2 and most < 2.4
    inputs = {"x0": normal(1, 384, 20)}
    (found,), (expected,) = session.run(None, inputs), runtime_outputs(proto, inputs)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to unmap a library's pages")
def test_llvm_leaves_memory_and_can_compile_again(monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", "off")
    for channels in 2, 3:
        lstmc.onnxruntime.InferenceSession(convolutions(channels).SerializeToString())
        resident = re.findall(r"r-xp.*libllvmlite.*\n(?:.*\n)*?Rss: *(\d+)", Path("/proc/self/smaps").read_text())
        assert resident and sum(map(int, resident)) < 1024


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_objects_that_the_program_has_frozen_stay_so(is_frozen, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", "off")
    (gc.freeze if is_frozen else gc.unfreeze)()
    try:
        lstmc.onnxruntime.InferenceSession(convolutions(2).SerializeToString())
        assert (gc.get_freeze_count() > 10_000) == is_frozen
    finally:
        gc.unfreeze()
