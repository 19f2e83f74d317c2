"""Compares the speech synthesiser Kokoro-82M with ONNX Runtime: `python -m tests.frontend.onnx.kokoro model.onnx`.

Its waveform cannot be compared as it is. The vocoder takes the phase of a spectrum, which jumps by 2π where a number
near zero changes its sign, and so ONNX Runtime's own levels of optimisation give different samples. The model is
therefore cut at that spectrum: lstmc's must be close to ONNX Runtime's, and both then go on from the same one.
"""

import sys
import time

import numpy as np
import onnx
import onnxruntime

import lstmc.onnxruntime
from tests.sessions import peaks

INPUTS = {
    "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
    "style": np.random.default_rng(0).normal(scale=0.1, size=(1, 256)).astype("float32"),
    "speed": np.ones(1, "float32"),
}


def session_of(source, runtime=onnxruntime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(source, options)


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def assert_close(name, found, wanted, tolerance):
    assert found.shape == wanted.shape
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    print(f"{name}: the largest error is {error:.1e} of the largest value")
    assert error < tolerance


def check_whole(path):
    own, seconds = timed(lambda: session_of(path, lstmc.onnxruntime))
    ours = [timed(lambda: own.run(None, INPUTS)[0]) for _ in range(4)]
    print(f"the first result took {seconds + ours[0][1]:.1f} s")
    session = session_of(path)
    theirs = [timed(lambda: session.run(None, INPUTS)[0]) for _ in range(4)]
    for name, runs in (("lstmc", ours), ("ONNX Runtime", theirs)):
        print(f"{name}: {runs[0][0].size} samples in {min(seconds for _, seconds in runs):.2f} s")
    assert ours[0][0].shape == theirs[0][0].shape and np.isfinite(ours[0][0]).all()


def check_halves(path):
    proto = onnx.load(path)
    (transform,) = (node for node in proto.graph.node if node.op_type == "STFT")
    given, transform.output[0] = transform.output[0], "spectrum"
    for side, name in ((proto.graph.input, given), (proto.graph.output, "spectrum")):
        side.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, "windows", 11, 2]))
    first = onnx.utils.Extractor(proto).extract_model(list(INPUTS), ["spectrum"])
    (spectrum,) = session_of(first.SerializeToString()).run(None, INPUTS)
    inputs = INPUTS | {given: spectrum}
    (waveform,) = session_of(proto.SerializeToString()).run(["waveform"], inputs)
    found = session_of(proto.SerializeToString(), lstmc.onnxruntime).run(["spectrum", "waveform"], inputs)
    # The spectrum is of sines whose angles reach 10,000, where float32 has a step of 0.001.
    assert_close("spectrum", found[0], spectrum, 1e-2)
    assert_close("waveform", found[1], waveform, 1e-3)


def check_memory(path):
    print(peaks.HEADING)
    ten_seconds = INPUTS | {"input_ids": np.tile(INPUTS["input_ids"], 10)}
    assert max(peaks.compare_peaks("Kokoro-82M", path, ten_seconds)) <= 1


if __name__ == "__main__":
    check_whole(sys.argv[1])
    check_halves(sys.argv[1])
    check_memory(sys.argv[1])
