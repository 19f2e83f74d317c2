"""`lstmc.onnxruntime`, with ONNX Runtime as its oracle."""

import copy
import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import lstmc
import lstmc.onnxruntime as ort
from lstmc.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile
from tests.cases import case_names
from tests.frontend.onnx.support import model_of, normal, runtime_outputs
from tests.sessions.packages import GROUPS, check_case

SLOW = "models/", "quantised/d", "everyday/plcmos"  # these run in .ci/sessions
ADD = model_of("(float[N] x, float[N] z) => (float[N] y, q) { y = Add(x, z)  q = Neg(x) }")
FEED = {"x": normal(3), "z": normal(3) + 1}


def session_of(model, options=None, runtime=ort):
    return runtime.InferenceSession(model.SerializeToString(), options)


def assert_same(found, expected):
    assert type(found) is list
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", [name for name in case_names(*GROUPS) if not str(name).startswith(SLOW)])
def test_a_case_runs_with_no_options(name):
    check_case(name)


def test_the_interface_is_described_as_onnx_runtime_does():
    model = model_of("(float[N, ?, 2] x, int64 n, double[1] w) => (y, v) { y = Abs(x)  v = Neg(w) }", w=np.ones(1))
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    model.producer_name, model.model_version = "me", 3
    ours, theirs = session_of(model), session_of(model, runtime=onnxruntime)
    for getter in "get_inputs", "get_overridable_initializers":
        assert [tuple(x) for x in getattr(ours, getter)()] == [
            (x.name, x.type, x.shape) for x in getattr(theirs, getter)()
        ]
    assert [(x.name, x.type, x.shape[::2]) for x in ours.get_outputs()] == [
        (x.name, x.type, x.shape[::2]) for x in theirs.get_outputs()
    ]
    assert ours.get_modelmeta() == tuple(getattr(theirs.get_modelmeta(), x) for x in ort.ModelMetadata._fields)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        ("(float[N] x, float[N] z) => (y) { y = Add(x, z) }", [{"x": [1, 2], "z": [0.5]}, {"x": [], "z": []}]),
        ("(int32[N] x, bool[N] z) => (y, q) { y = Abs(x)  q = Not(z) }", [{"x": [1.5, -2], "z": [2, 0, 1]}]),
        ("(float x) => (y) { y = Abs(x) }", [{"x": normal(1)}, {"x": normal(2, 3)}, {"x": np.array(1, "f")}]),
        ("(float[] x) => (y) { y = Abs(x) }", [{"x": normal(2)}, {"x": normal(2, 3)}]),
        ("(float[2, N] x) => (y) { y = Abs(x) }", [{"x": normal(3, 2).T}]),
        ("(float[N] x, float[N] w) => (y) { y = Mul(x, w) }", [{"x": normal(2)}, {"x": normal(3), "w": normal(3)}]),
        (
            "(float[2] x, optional(float[2]) h) => (y) { y = OptionalHasElement(h) }",
            [{"x": normal(2)}, {"x": normal(2), "h": normal(2)}],
        ),
    ],
)
def test_it_takes_the_inputs_that_onnx_runtime_takes(text, feeds):
    model = model_of(text, **({"w": normal(2)} if " w)" in text else {}))
    session = session_of(model)
    for feed in feeds * 2:
        assert_same(session.run(None, feed), runtime_outputs(model, feed))


SIGNAL = {"x": normal(1, 1, 7)}
INFINITE = {"x": np.array([[[-np.inf, -np.inf, np.inf, 1]]], "f")}


@pytest.mark.parametrize(
    ("nodes", "opset", "feed"),
    [
        ("y = Clip(x)", 20, INFINITE),
        ("y = Clip<min=0.0>(x)", 10, INFINITE),
        ("y = MaxPool<kernel_shape=[2]>(x)", 20, INFINITE),
        ("y = Slice(x, last, end, last, last)", 20, SIGNAL),
        ('y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1>(x)', 20, SIGNAL),
        ('y = AveragePool<kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1>(x)', 20, SIGNAL),
        ('y = LpPool<kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1>(x)', 20, SIGNAL),
        ('y = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)', 20, SIGNAL),
        ('y = MaxPool<kernel_shape=[3], dilations=[2], strides=[2], auto_pad="SAME_LOWER">(x)', 20, SIGNAL),
        ('y = ConvTranspose<strides=[4], auto_pad="SAME_UPPER">(x, kernel)', 20, SIGNAL),
        ('y = ConvTranspose<strides=[4], output_padding=[1], auto_pad="SAME_LOWER">(x, kernel)', 20, SIGNAL),
        ("y = Squeeze(x, none)", 20, SIGNAL),
        ("i = Cast<to=7>(x)  y = OneHot(i, depth, values)", 10, {"x": np.full((1, 1, 2), -1, "f")}),
        ("z, y = Dropout(x)", 11, SIGNAL),
        ("y = ReduceMean(x, last)", 20, {"x": normal(1, 1, 0)}),
    ],
)
def test_it_follows_onnx_runtime_where_onnx_differs(nodes, opset, feed):
    weights = {"last": [-1], "end": [2**31 - 1], "none": np.zeros(0, int), "depth": [3], "values": normal(2)}
    model = model_of(f"(float[1, 1, T] x) => (y) {{ {nodes} }}", opset, kernel=normal(1, 1, 2), **weights)
    expected = runtime_outputs(model, feed)
    assert_same(session_of(model).run(None, feed), expected)
    standard = lstmc.compile(model, backend="interpreter").run(feed)["y"]
    assert standard.shape != expected[0].shape or not np.allclose(standard, expected[0])


def test_outputs_come_in_the_order_asked_for():
    x, z = FEED.values()
    assert_same(session_of(ADD).run(["q", "y", "q"], FEED), [-x, x + z, -x])


def test_failures_have_onnx_runtimes_types(tmp_path):
    session = session_of(ADD)
    for names, feed, cause in (
        (["yy"], FEED, "no output 'yy'"),
        (None, {"x": [1]}, "missing input 'z'"),
        (None, FEED | {"u": [1]}, "no input 'u'"),
        (None, FEED | {"z": [[1], [1, 2]]}, "not a list of float32"),
        (None, FEED | {"z": normal(2)}, "has shape"),
        (None, [1, 2], "dict"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            session.run(names, feed)
    with pytest.raises(NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(InvalidProtobuf):
        ort.InferenceSession(b"no model")
    with pytest.raises(lstmc.Error, match="terminate"):
        session.run(None, FEED, ort.RunOptions(terminate=True))
    with pytest.raises(lstmc.Error, match="Det"):
        session_of(model_of("(float[2, 2] x) => (y) { y = Det(x) }"))


def test_settings_are_honoured_or_refused(tmp_path):
    for ours, theirs in (
        (ort.SessionOptions(), onnxruntime.SessionOptions()),
        (ort.RunOptions(), onnxruntime.RunOptions()),
    ):
        for name in dir(theirs):
            if not name.startswith("_") and not callable(default := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(default, "value", default), name
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "saved.bin")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 3)
    session = session_of(ADD, options)
    assert (session._executable.threads, session.get_inputs()[0].shape) == (1, [3])
    assert_same(session.run(None, FEED), ort.InferenceSession(tmp_path / "saved.bin").run(None, FEED))
    with pytest.raises(InvalidArgument, match=r"takes \[3\]"):
        session.run(None, {"x": [1], "z": [1]})
    with pytest.raises(lstmc.Error, match="initializers"):
        options.add_initializer("w", None)
    with pytest.raises(lstmc.Error, match="load_model_format"):
        options.add_session_config_entry("session.load_model_format", "ORT")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    with pytest.warns(UserWarning, match="CUDA"):
        ort.InferenceSession(ADD.SerializeToString(), providers=[("CUDAExecutionProvider", {})])


@pytest.mark.parametrize("runtime", [ort, onnxruntime])
def test_values_bindings_and_asynchronous_runs(runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 2
    session, (x, z) = session_of(ADD, options, runtime), FEED.values()
    values = {name: runtime.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_same([y.numpy() for y in session.run_with_ort_values(["y"], values)], [x + z])

    binding, target = session.io_binding(), np.zeros(3, "f")
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("z", values["z"])
    binding.bind_ortvalue_output("q", runtime.OrtValue.ortvalue_from_numpy(target))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same([target, *binding.copy_outputs_to_cpu()], [-x, -x, x + z])

    given, finished = [], threading.Event()
    session.run_async(["y"], FEED, lambda *arguments: (given.extend(arguments), finished.set()), "data")
    assert finished.wait(60)
    assert_same(given[0], [x + z])
    assert given[1:] == ["data", ""]


RESHAPE = model_of("(float[N] x, int64[2] s) => (y) { y = Reshape(x, s) }")


def test_threads_share_a_session_that_is_specialising():
    session, shapes = session_of(RESHAPE), [(2, 3), (3, 2), (6, 1)] * 50
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda s: session.run(None, {"x": normal(6), "s": np.array(s)})[0].shape, shapes)
    assert list(results) == shapes


PROGRAM = """
import importlib.util, json, os, sys
import lstmc.onnxruntime
sys.modules["onnxruntime"] = lstmc.onnxruntime

from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert importlib.util.find_spec("onnxruntime") and InvalidArgument is lstmc.onnxruntime.errors.InvalidArgument
session = InferenceSession(sys.argv[1])
shape = lambda *s: session.run(None, {"x": [0] * 6, "s": list(s)})[0].shape
assert shape(2, 3) == (2, 3)
if not (child := os.fork()):
    os._exit(shape(2, 3) + shape(3, 2) != (2, 3, 3, 2))
print(json.dumps([os.waitpid(child, 0)[1], "onnx" in sys.modules, "lstmc.compiler.driver" in sys.modules]))
"""


def test_it_stands_in_for_the_package_forks_and_starts_from_the_disk_cache(tmp_path):
    onnx.save(RESHAPE, tmp_path / "model.onnx")
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model.onnx"]
    environment = os.environ | {"LSTMC_CACHE": str(tmp_path / "cache")}
    reports = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]
    assert reports == [[0, True, True], [0, False, False]]


def test_none_leaves_an_initializer_as_it_is():
    model = model_of("(float[3] x, float[3] z) => (y) { y = Add(x, z) }", z=FEED["z"])
    feed = FEED | {"z": None}
    assert_same(session_of(model).run(None, feed), session_of(model, runtime=onnxruntime).run(None, feed))


@pytest.mark.parametrize("runtime", [ort, onnxruntime])
def test_a_session_has_a_shallow_copy_and_no_pickle(runtime):
    session = session_of(ADD, runtime=runtime)
    assert_same(copy.copy(session).run(None, FEED), runtime_outputs(ADD, FEED))
    for duplicate in pickle.dumps, copy.deepcopy:
        with pytest.raises(TypeError, match="cannot pickle"):
            duplicate(session)
