"""Pools, against a stream for each row."""

import copy
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.frontend.library.onnx_recurrent import recurrent_operator
from lstmc.ir import Builder
from tests.cases import Case

rng = np.random.default_rng(0)
CARRY = {"h": "next_h", "count": "next_count"}


def normal(*shape):
    return rng.standard_normal(shape).astype("float32")


TABLE, W, R = normal(9, 64), normal(64, 64) / 8, normal(64, 64) / 8


@functools.cache
def tagger(backend="llvm", precision=None, batch=1, threads=1):
    """Its lookup can fail after the count has been computed, and its loop has a reduction."""

    def f(tokens, gain, h, count):
        def step(h, x):
            h = ops.tanh(x @ W + h @ R)
            return h, h - ops.mean(h, axis=-1, keepdims=True)

        next_count = count + 1
        h, ys = ops.scan(step, h, ops.take(TABLE, tokens, axis=0) * gain)
        return {"next_count": next_count, "y": ys, "next_h": h}

    types = TensorType(("T", batch), "int64"), TensorType(()), TensorType((batch, 64)), TensorType((), "int32")
    return lstmc.compile(lstmc.trace(f, *types), backend=backend, precision=precision, threads=threads)


def frames(rows, steps=2, batch=1):
    return {"tokens": rng.integers(0, 9, (rows, steps, batch)), "gain": normal(rows)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


def row_of(arrays, index):
    return {name: array[index, ...] for name, array in arrays.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "interpreter"},
        {"batch": "B", "threads": 2},
        {"precision": "int8"},
        {"precision": "bfloat16"},
        {"precision": "float16", "backend": "interpreter"},
    ],
    ids=str,
)
def test_each_row_gives_the_bits_of_its_own_stream(options):
    model, batch = tagger(**options), 3 if "batch" in options else 1
    pool, streams = model.pool(20, carry=CARRY), [model.stream(carry=CARRY) for _ in range(20)]
    for rows, steps in [([3], 1), (None, 30), ([], 2), ([7, 0, 19], 0), (range(19, 2, -2), 3), (3, 1)]:
        listed = np.atleast_1d(range(20) if rows is None else rows)
        outputs = pool.run(inputs := frames(len(listed), steps, batch), rows)
        assert outputs["y"].shape == (len(listed), steps, batch, 64)
        for index, row in enumerate(listed):
            assert_same(row_of(outputs, index), streams[row].run(row_of(inputs, index)))
    for row in range(20):
        assert_same(row_of(pool.state, row), streams[row].state)


@pytest.mark.parametrize("name", ["models/silero", "models/dtln_1", "models/dtln_2", "speed/gtcrn"])
def test_pretrained_models(name):
    case = Case(name)
    model, carry = lstmc.compile(case.model, **case.options), case.settings["carry"]
    inputs = case.arrays("inputs")
    initial = {name: inputs.pop(name) for name in carry}
    pool, streams = model.pool(5, carry=carry, initial=initial), [model.stream(carry=carry, initial=initial)]
    case.assert_matches(
        row_of(pool.run({name: x[None] for name, x in inputs.items()}, [2]), 0)
        | {carry[name]: state[0] for name, state in pool.get_state([2]).items()}
    )
    pool.reset([2])
    streams += [copy.copy(streams[0]) for _ in range(4)]
    for rows in ([0, 1, 2, 3, 4], [4, 1], [2, 4, 0]):
        scaled = {name: np.stack([x * np.float32(rng.random()) for _ in rows]) for name, x in inputs.items()}
        outputs = pool.run(scaled, rows)
        for index, row in enumerate(rows):
            assert_same(row_of(outputs, index), streams[row].run(row_of(scaled, index)))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_nan_stays_in_its_row(precision):
    clean, spoilt = (tagger(precision=precision).pool(3, carry=CARRY) for _ in range(2))
    inputs = frames(3)
    for gain in (np.nan, 1):
        found = spoilt.run(inputs | {"gain": np.where([0, 1, 0], np.float32(gain), inputs["gain"])})["y"]
        np.testing.assert_array_equal(found[::2], clean.run(inputs)["y"][::2])
        assert np.isnan(found[1]).all()
    spoilt.reset(1)
    assert np.isfinite(spoilt.run(inputs)["y"]).all()


@pytest.mark.parametrize(
    ("change", "rows", "message"),
    [
        ({"tokens": np.array([[[1]], [[9]]])}, [0, 1], "out of range"),
        ({}, [1, 1], "row 1 is listed more than once"),
        ({}, [0, 3], "no row 3 in a pool of 3"),
        ({}, [-1, 0], "no row -1"),
        ({}, [True, False, True], "a mask"),
        ({}, [0.0, 1.0], "row numbers"),
        ({}, [[0, 1]], "row numbers"),
        ({}, None, r"has shape \[2, 2, 1\], but the model takes \[rows, T, 1\], with rows = 3"),
        ({"gain": 1.0}, [0, 1], r"takes \[rows\]"),
        ({"h": normal(2, 1, 64)}, [0, 1], "carries 'h' itself"),
        ({"gian": 1.0}, [0, 1], "no input 'gian'"),
    ],
)
def test_a_call_that_fails_changes_no_state(backend, change, rows, message):
    pool = tagger(backend).pool(3, carry=CARRY)
    pool.run(frames(3))
    before = pool.state
    with pytest.raises(lstmc.Error, match=message):
        pool.run(frames(2) | change, rows)
    assert_same(pool.state, before)


def test_rows_are_reset_read_and_restored_alone():
    start = normal(1, 64)
    pool = tagger().pool(3, carry=CARRY, initial={"h": start})
    pool.run(frames(3))
    before, saved = pool.state, pool.get_state([2])
    pool.reset([2])
    np.testing.assert_array_equal(pool.state["h"], [*before["h"][:2], start])
    assert pool.state["count"].tolist() == [1, 1, 0]
    pool.set_state(saved, [0])
    np.testing.assert_array_equal(pool.state["h"], [before["h"][2], before["h"][1], start])
    pool.state = before
    before["h"][:] = pool.state["count"][:] = 7  # both are copies
    assert (pool.state["count"].tolist(), (pool.state["h"] == 7).any()) == ([1, 1, 1], False)
    pool.reset()
    np.testing.assert_array_equal(pool.state["h"], [start] * 3)


def test_each_row_can_have_an_initial_state_of_its_own():
    pool = tagger().pool(3, carry=CARRY, initial={"count": [5, 6, 7]})
    pool.run(frames(3))
    pool.reset([2, 0])
    assert pool.state["count"].tolist() == [5, 7, 7]


@pytest.mark.parametrize(
    ("state", "rows", "message"),
    [
        ({"count": [9], "h": normal(1, 64)}, [0], r"one entry for each row: \[1, B, 64\]"),
        ({"count": [9], "h": normal(1, 3, 64)}, [0], "only a state for the whole pool"),
        ({"count": [9, 9], "h": normal(2, 2, 63)}, None, "'h' has shape"),
        ({"count": [9.5]}, [0], "dtype"),
        ({"hh": 0}, None, "not a carried input"),
    ],
)
def test_a_wrong_state_is_refused_whole(state, rows, message):
    pool = tagger(batch="B", threads=2).pool(2, carry=CARRY)
    pool.run(frames(2, batch=2))
    before = pool.state
    with pytest.raises(lstmc.Error, match=message):
        pool.set_state(state, rows)
    assert_same(pool.state, before)


def test_the_first_call_that_steps_a_row_settles_a_symbolic_state():
    pool = tagger(batch="B", threads=2).pool(2, carry=CARRY)
    pool.run(frames(0, batch=5), [])
    with pytest.raises(lstmc.Error, match="out of range"):
        pool.run({"tokens": np.full((1, 1, 4), 9), "gain": [1.0]}, [0])
    assert list(pool.state) == ["count"]
    pool.run(frames(1, batch=3), [1])
    assert pool.state["h"].shape == (2, 3, 64)
    with pytest.raises(lstmc.Error, match="B = "):
        pool.run(frames(2, batch=2))


def test_a_state_must_keep_its_shape(backend):
    module = lstmc.trace(lambda x, last: {"y": x[:, None] * last, "next": x}, TensorType(("T",)), TensorType(("S",)))
    pool = lstmc.compile(module, backend=backend).pool(2, carry={"last": "next"})
    pool.run({"x": [[1.0, 2.0]]}, [1])
    with pytest.raises(lstmc.Error, match="shape"):
        pool.run({"x": normal(2, 3)})
    assert pool.run({"x": [[1.0, 3.0]]}, [1])["y"].tolist() == [[[1, 2], [3, 6]]]


def test_states_that_change_places_and_names_that_the_pool_uses(backend):
    vector = TensorType(("rows",))
    module = lstmc.trace(lambda rows, pool: {"a": pool, "b": rows, "sum": rows + pool}, vector, vector)
    pool = lstmc.compile(module, backend=backend).pool(2, carry={"rows": "a", "pool": "b"}, initial={"rows": [1.0]})
    assert pool.run({}, [1])["sum"].tolist() == [[1]]
    assert [state.tolist() for state in pool.state.values()] == [[[1], [0]], [[0], [1]]]


def test_an_empty_sequence_keeps_an_onnx_state(backend):
    b = Builder()
    x, h = b.input("x", TensorType(("T", 1, 2))), b.input("h", TensorType((1, 1, 2)))
    weights = b.constant(normal(1, 2, 2))
    _, last = recurrent_operator(b, "RNN", [x, weights, weights, None, None, h], {}, state_outputs=[["last"]])
    pool = lstmc.compile(b.module({"last": last}), backend=backend).pool(2, carry={"h": "last"})
    pool.state = state = {"h": normal(2, 1, 1, 2)}
    pool.run({"x": normal(2, 0, 1, 2)})
    assert_same(pool.state, state)


def test_a_call_touches_no_memory_for_the_rows_that_it_leaves():
    pool, inputs = tagger().pool(100_000, carry=CARRY), frames(2)
    tracemalloc.start()
    pool.run(inputs, [99_999, 5])
    pool.reset(5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert pool.get_state([5, 99_999])["count"].tolist() == [0, 1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda pool: pickle.loads(pickle.dumps(pool))])
def test_a_copy_goes_on_independently(duplicate):
    pool, inputs = tagger().pool(2, carry=CARRY, initial={"count": 4}), frames(2)
    pool.run(inputs)
    other = duplicate(pool)
    assert_same(other.run(inputs), pool.run(inputs))
    other.reset([0])
    assert (other.state["count"].tolist(), pool.state["count"].tolist()) == ([4, 6], [6, 6])


def test_threads_with_a_pool_each_share_one_model():
    inputs = frames(8, steps=20)

    def final_state(_):
        pool = tagger().pool(8, carry=CARRY)
        for _ in range(20):
            pool.run(inputs)
        return pool.state

    with ThreadPoolExecutor(4) as threads:
        for state in threads.map(final_state, range(4)):
            assert_same(state, final_state(0))


@pytest.mark.parametrize("size", [-1, 1.5, True, 2**40])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(lstmc.Error, match="size"):
        tagger().pool(size, carry=CARRY)
