import copy
import gc
import pickle

import numpy as np
import pytest

import lstmc
from tests.cases import Case, case_names
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer

CARRY = {"h": "h_n", "c": "c_n"}
LAYER = recurrent_layer(hidden=19, state=True)
X = random_floats(40, 2, 5)


@pytest.fixture(scope="module", params=["llvm", "interpreter"])
def model(request):
    return lstmc.compile(LAYER, backend=request.param)


@pytest.mark.parametrize("name", case_names("models", having="stream_inputs.npz"))
def test_recordings(name, backend):
    case = Case(name)
    stream = lstmc.compile(case.model, backend=backend, **case.options).stream(carry=case.settings["carry"])
    frames = case.arrays("stream_inputs")
    together = stream.run_many(frames)
    state = stream.state
    case.assert_matches(together, "stream_expected")

    stream.reset()
    calls = [stream.run(dict(zip(frames, frame, strict=True))) for frame in zip(*frames.values(), strict=True)]
    assert_identical({name: np.stack([call[name] for call in calls]) for name in together}, together)
    assert_identical(stream.state, state)


@pytest.mark.parametrize("cuts", [[], [1], [0, 0, 7, 7, 8, 31, 40], list(range(40))], ids=len)
def test_chunks_of_any_sizes_give_the_whole(model, cuts):
    inputs = {"x": X, "h": np.zeros((1, 2, 19), "float32"), "c": np.zeros((1, 2, 19), "float32")}
    stream = model.stream(carry=CARRY)
    y = np.concatenate([stream.run({"x": chunk})["y"] for chunk in np.split(X, cuts)])
    chunked = {"y": y, "h_n": stream.state["h"], "c_n": stream.state["c"]}
    assert_identical(chunked, model.run(inputs))
    assert_close(chunked, onnx_runtime(LAYER, inputs))


@pytest.mark.parametrize("calls", [0, 1, 2, 5])
def test_run_many_is_so_many_runs(model, calls):
    one, many = model.stream(carry=CARRY), model.stream(carry=CARRY)
    blocks = X[: 3 * calls].reshape(calls, 3, 2, 5)
    expected = np.array([one.run({"x": block})["y"] for block in blocks], "float32").reshape(calls, 3, 1, 2, 19)
    assert_identical(many.run_many({"x": blocks}), {"y": expected})
    assert_identical(many.state, one.state)


def test_state_is_a_copy_and_can_be_restored(model):
    initial = {"h": random_floats(1, 2, 19)}
    stream = model.stream(carry=CARRY, initial=initial)
    start = {"h": initial["h"].copy(), "c": np.zeros((1, 2, 19), "float32")}
    initial["h"][:] = stream.state["c"][:] = 9
    assert_identical(stream.state, start)
    stream.run({"x": X[:5]})
    saved, expected = stream.state, stream.run({"x": X[5:]})
    stream.state = saved
    assert_identical(stream.run({"x": X[5:]}), expected)
    stream.reset()
    assert_identical(stream.state, start)


def test_reset_forgets_a_size_that_the_first_call_gave(model):
    stream = model.stream(carry=CARRY)
    stream.run({"x": X})
    with pytest.raises(lstmc.Error, match="B = 1"):
        stream.run({"x": X[:, :1]})
    stream.reset()
    assert stream.run({"x": X[:, :1]})["y"].shape == (40, 1, 1, 19)


def test_an_empty_row_keeps_a_carried_state_and_a_failure_keeps_all(backend):
    model = lstmc.compile(recurrent_layer(state=True, lengths=True), backend=backend)
    initial = {"h": random_floats(1, 2, 7), "c": random_floats(1, 2, 7, seed=1)}
    inputs = {"x": X[:3], "lengths": np.array([0, 3], "int32")}
    assert not model.run(inputs | initial)["h_n"][0, 0].any()

    stream = model.stream(carry=CARRY, initial=initial)
    stream.run(inputs)
    state = stream.state
    assert_identical({name: state[name][:, 0] for name in state}, {name: initial[name][:, 0] for name in state})
    with pytest.raises(lstmc.Error, match="length"):
        stream.run({**inputs, "lengths": np.array([3, 4], "int32")})
    with pytest.raises(lstmc.Error, match="length"):
        stream.run_many({"x": [X[:3]] * 3, "lengths": [[3, 3], [3, 3], [3, 4]]})
    assert_identical(stream.state, state)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_of_a_stream_goes_on_independently(model, duplicate):
    stream = model.stream(carry=CARRY, initial={"h": random_floats(1, 2, 19)})
    start = stream.run({"x": X})
    twin = duplicate(stream)
    assert_identical(twin.run({"x": X}), stream.run({"x": X}))
    twin.reset()
    assert_identical(twin.run({"x": X}), start)


def test_a_stream_outlives_its_model():
    model = lstmc.compile(LAYER)
    first, second = model.stream(carry=CARRY), model.stream(carry=CARRY)
    expected = first.run({"x": X})
    del model, first
    gc.collect()
    assert_identical(second.run({"x": X}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"carry": {"hh": "h_n"}}, "did you mean 'h'"),
        ({"carry": {"h": "hn"}}, "did you mean 'h_n'"),
        ({"carry": {"h": "y"}}, "cannot feed"),
        ({"carry": {"h": "h_n", "c": "h_n"}}, "twice"),
        ({"carry": ["h"]}, "must map"),
        ({"carry": CARRY, "initial": {"x": X}}, "not a carried input"),
        ({"carry": CARRY, "initial": {"h": X}}, "has shape"),
    ],
)
def test_bad_streams_are_refused(model, options, message):
    with pytest.raises(lstmc.Error, match=message):
        model.stream(**options)


def test_bad_calls_are_refused(model):
    stream = model.stream(carry=CARRY)
    with pytest.raises(lstmc.Error, match=r"assign to stream\.state"):
        stream.run({"x": X, "h": X})
    with pytest.raises(lstmc.Error, match=r"run_many takes \[calls, T, B, 5\]"):
        stream.run_many({"x": X})


def test_a_state_that_would_grow_is_refused(backend):
    b = lstmc.ir.Builder()
    parts = [b.input("past", lstmc.TensorType(("P",))), b.input("x", lstmc.TensorType(("T",)))]
    stream = lstmc.compile(b.module({"all": b.concat(parts)}), backend=backend).stream(carry={"past": "all"})
    with pytest.raises(lstmc.Error, match="pass initial="):
        stream.run({"x": X[0, 0]})
    stream.state = {"past": X[0, 0]}
    with pytest.raises(lstmc.Error, match="must keep its shape"):
        stream.run({"x": X[0, 0]})
