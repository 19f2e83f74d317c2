"""Fission, the unbundling of states that it needs, and the scan that `run_many` makes of a model."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.backend.interpreter import interpret
from lstmc.passes.loops import fission as fission_module
from lstmc.passes.loops.fission import fission
from lstmc.passes.loops.states import split_states
from lstmc.passes.pipeline import optimize
from lstmc.workbench.fuzz.operands import random_array
from tests.passes.loop_helpers import applied, build, outline, scans
from tests.random_graphs import random_graph, random_loops
from tests.rounding import Expected
from tests.test_random_graphs import assert_same_meaning, on_random_graphs


def stack(width, *, layers=3, reverse=False, joined=False, feedback=False):
    def program(b, xs, start, *weights):
        def step(b, states, row):
            x, following = b.add(row[0], states[-1]) if feedback else row[0], []
            for h, w in zip(states, weights, strict=True):
                halves = b.split(w, 0, [width] * 2)
                apart = b.add(b.matmul(x, halves[0]), b.matmul(h, halves[1]))
                following.append(x := b.tanh(b.matmul(b.concat([x, h], 1), w) if joined else apart))
            return following, [x]

        finals, ys = b.scan(step, [start] * layers, [xs], reverse=reverse)
        return [*finals, *ys]

    weights = {f"w{layer}": (2 * width, width) for layer in range(layers)}
    return lstmc.passes.run(build(program, xs=("T", "B", width), start=("B", width), **weights), "dce,hoist")


def products_in_loops(module):
    return [outline(scan.body).count("matmul") for scan in scans(module)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_stacked_layers_get_a_loop_each_with_only_their_recurrent_product(reverse, joined):
    after = applied(fission, stack(64, reverse=reverse, joined=joined), 1e-9)
    assert products_in_loops(after) == [1, 1, 1]
    assert all(scan.attrs["reverse"] == reverse for scan in scans(after))


def test_small_layers_stay_in_one_loop():
    assert products_in_loops(applied(fission, stack(16))) == [5]


def test_the_pipeline_does_not_roll_the_layers_of_a_step_into_a_loop_of_their_own():
    def network(xs):
        def step(states, x):
            return [x := ops.tanh(x @ w + h @ w.T) for h, w in zip(states, weights(4, 48, 48), strict=True)], x

        return ops.scan(step, [xs[0]] * 4, xs)[1]

    assert products_in_loops(optimize(lstmc.trace(network, TensorType(("T", 1, 48))))) == [1] * 4


def test_layers_on_one_recurrence_stay_in_one_loop():
    assert products_in_loops(applied(fission, stack(64, feedback=True), 1e-9)) == [6]


@on_random_graphs(25)
def test_random_loops_divided_at_every_product(seed):
    graph = random_loops(seed)
    expectations = [Expected(graph.module, inputs) for inputs in graph.calls]
    with mock.patch.object(fission_module, "_LEAST_WEIGHTS", 1):
        assert_same_meaning(lstmc.passes.run(graph.module, "dce,split-states,dce,fission"), expectations)
        exact = lstmc.passes.run(graph.module, "dce,fission:exact=true")
    assert_same_meaning(exact, expectations)


def test_the_random_loops_are_divided_and_run_no_step_one_step_and_in_reverse():
    graphs = [random_loops(seed) for seed in range(25)]
    with mock.patch.object(fission_module, "_LEAST_WEIGHTS", 1):
        divided = [x for x in graphs if len(scans(lstmc.passes.run(x.module, "dce,fission"))) > len(scans(x.module))]
    assert {scan.attrs["reverse"] for x in divided for scan in scans(x.module)} == {False, True}
    assert {0, 1} <= {size for x in divided for call in x.calls for array in call.values() for size in array.shape}


def bundled(queue=False):
    def program(b, xs, start):
        def step(b, states, row):
            h, c = (b.squeeze(part, 0) for part in b.split(states[0], 0, [1, 1]))
            first = b.expand_dims(b.tanh(b.add(h, row[0])), 0)
            second = b.slice(states[0], 0, 0, 1) if queue else b.expand_dims(b.mul(c, h), 0)
            return [b.concat([first, second], 0)], [c]

        finals, ys = b.scan(step, [start], [xs])
        return [*finals, *ys]

    return build(program, xs=("T", 3), start=(2, 3))


def test_a_bundle_of_states_becomes_a_carry_for_each():
    assert [scan.attrs["carries"] for scan in scans(applied(split_states, bundled()))] == [2]


def test_a_queue_stays_whole():
    assert [scan.attrs["carries"] for scan in scans(applied(split_states, bundled(queue=True)))] == [1]


@pytest.mark.parametrize("make", [random_graph, random_loops])
@on_random_graphs(5)
def test_run_many_and_pools_give_the_bits_of_single_calls(make, seed):
    graph, rng = make(seed), np.random.default_rng(seed)
    module, carry = graph.module, {}
    for name, tensor in list(module.inputs.items())[1:]:
        if fitting := [y for y, output in module.outputs.items() if output == tensor and y not in carry.values()]:
            carry[name] = fitting[0]
    model, first = lstmc.compile(module, threads=1), graph.calls[-1]
    initial = {name: first[name] for name in carry}
    fed = {name: x for name, x in first.items() if name not in carry}
    frames = {name: np.stack([x, random_array(rng, x.shape, x.dtype), x]) for name, x in fed.items()}
    single, many = (model.stream(carry=carry, initial=initial) for _ in range(2))
    if not fed:
        return
    calls = [single.run({name: x[call] for name, x in frames.items()}) for call in range(3)]
    for name, found in many.run_many(frames).items():
        np.testing.assert_array_equal(found, np.stack([call[name] for call in calls]), strict=True)
    np.testing.assert_equal(many.state, single.state)
    for name, found in model.pool(3, carry=carry, initial=initial).run(frames).items():
        np.testing.assert_array_equal(found[::2], np.stack([calls[0][name]] * 2), strict=True)


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def weights(*shape):
    return (np.random.default_rng(0).standard_normal(shape) / shape[0] ** 0.5).astype("float32")


def test_the_memory_of_run_many_does_not_grow_with_the_frames():
    def frame(x, h):
        h = ops.tanh(ops.relu(x @ weights(4, 512)) @ weights(512, 64) + h @ weights(64, 64))
        return {"y": ops.max(ops.tanh(h @ weights(64, 512))), "next": h}

    module = lstmc.trace(frame, TensorType((4,)), TensorType((64,)))
    stream = lstmc.compile(module, threads=1).stream(carry={"h": "next"})
    frames = weights(40_000, 4)
    stream.run_many({"x": frames[:1]})
    peaks = [peak_bytes(lambda x=x: stream.run_many({"x": x}))[1] - 4 * len(x) for x in (frames[:10_000], frames)]
    assert peaks[1] < peaks[0] + 10_000


def test_scores_that_a_step_reduces_are_never_all_built():
    def decode(xs):
        def step(h, x):
            h = ops.tanh(x + h @ weights(16, 16))
            return h, ops.argmax(h @ weights(16, 20_000), axis=-1)

        return ops.scan(step, xs[0], xs)[1]

    module, xs = lstmc.trace(decode, TensorType(("T", 8, 16))), weights(2000, 8, 16) * 40
    model = lstmc.compile(module, threads=1)
    found, peak = peak_bytes(lambda: model.run({"xs": xs})["output"])
    assert peak < 20 << 20
    np.testing.assert_array_equal(found[:20], interpret(module, {"xs": xs[:20]})["output"])


def test_a_long_calls_workspace_is_given_back():
    module = lstmc.trace(lambda x: ops.softmax(x[:, None] * x, axis=0).sum(1), TensorType(("T",)))
    model = lstmc.compile(module, threads=1)
    tracemalloc.start()
    try:
        model.run({"x": np.ones(4000, "float32")})
        model.run({"x": np.ones(10, "float32")})
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1 << 20 < 60 << 20 < peak


def test_scores_are_not_all_built_in_a_pool_or_by_run_many():
    def decode(xs):
        def step(h, x):
            return (h := ops.tanh(x + h @ weights(16, 16))), ops.argmax(h @ weights(16, 5000), axis=-1)

        return ops.scan(step, ops.zeros((8, 16), "float32"), xs)[1]

    model, xs = lstmc.compile(lstmc.trace(decode, TensorType(("T", 8, 16))), threads=1), weights(2, 1000, 8, 16)
    for run in (model.pool(2, along="T").run, model.stream(along="T").run_many):
        run({"xs": xs[:, :1]})
        assert peak_bytes(lambda run=run: run({"xs": xs}))[1] < 20 << 20
