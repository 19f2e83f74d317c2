import random

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.frontend.library import cells
from lstmc.ir import Kind, TensorType, ops
from lstmc.ir.building.verifier import verify_module
from lstmc.passes.autodiff.gradient import gradient
from lstmc.passes.autodiff.reverse_mode import linearize
from lstmc.passes.fusion.fuse import fuse
from lstmc.passes.pipeline import optimize
from tests.cases import Case, case_names
from tests.passes.loop_helpers import build, outline, random_inputs, scans


def assert_matches_differences(module, backend=None, **sizes):
    """Along random directions, each gradient gives the central difference of sum(seed * output)."""
    backward = gradient(module)
    verify_module(backward)
    inputs = random_inputs(backward, **sizes)
    outputs = lstmc.compile(backward, backend=backend).run(inputs) if backend else interpret(backward, inputs)
    primal = {name: inputs[name] for name in module.inputs}
    floats = [name for name, tensor in module.outputs.items() if tensor.dtype.kind == "f"]
    seeds = dict(zip(floats, (inputs[name] for name in backward.inputs if name not in primal), strict=True))

    def loss(**changed):
        results = interpret(module, primal | changed)
        return sum(np.sum(seed * results[name]) for name, seed in seeds.items())

    rng, step = np.random.default_rng(1), 1e-6
    for name, expected in interpret(module, primal).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-9, atol=1e-12)
    differentiable = [name for name, x in primal.items() if x.dtype.kind == "f"]
    for name, grad in zip(differentiable, list(outputs.values())[len(module.outputs) :], strict=True):
        assert (grad.shape, grad.dtype) == (primal[name].shape, primal[name].dtype)
        direction = rng.normal(size=grad.shape)
        ahead, behind = (loss(**{name: primal[name] + sign * step * direction}) for sign in (1, -1))
        np.testing.assert_allclose(np.sum(grad * direction), (ahead - behind) / (2 * step), 1e-6, 1e-7, err_msg=name)


def indices(b, *values):
    return b.constant(np.array(values, np.int64))


def unary(op, shift=0):
    return lambda b, x, y: b.apply(op, b.add(x, shift))


def binary(op, shift=0):
    return lambda b, x, y: b.apply(op, b.add(x, shift), b.add(b.slice(y, 1, 0, 1), shift))


# Each takes x [T, 3, 4] and y [3, 4].
PROGRAMS = {
    **{
        op: unary(op)
        for op in ("neg", "abs", "floor", "round", "tanh", "sigmoid", "sin", "cos", "atan", "erf", "exp", "expm1")
    },
    **{op: unary(op, 2) for op in ("sqrt", "log", "log1p")},
    **{op: binary(op) for op in ("add", "sub", "mul", "maximum", "minimum")},
    **{op: binary(op, 2) for op in ("div", "pow")},
    **{op.name: lambda b, x, y, op=op: [b.reduce(op, x, [1, 2]), b.reduce(op, y, 0)] for op in ops.FOLDS},
    "select": lambda b, x, y: b.select(b.lt(x, 0), y, x),
    "cast": lambda b, x, y: b.mul(b.apply("cast", x, dtype="float64"), b.cast(b.cast(b.mul(y, 3), "int32"), x.dtype)),
    "reshape": lambda b, x, y: b.reshape(x, (x.shape[0] * 2, 6)),
    "transpose": lambda b, x, y: b.transpose(x, (1, 2, 0)),
    "broadcast": lambda b, x, y: b.broadcast(b.expand_dims(y, 1), (x.shape[0], 3, 2, 4)),
    "slice": lambda b, x, y: [
        b.slice_range(x, axis, *bounds)
        for axis in (0, 2)
        for bounds in [(1, None), (None, -1), (1, 3), (1, 3), (2, 2), (None, None, 2), (None, 0, -1), (-2, None, -2)]
    ],
    "window": lambda b, x, y: [b.window(x, 0, 2), b.window(y, 1, 2, 1, 2), b.window(y, 1, 2, 2)],
    "concat": lambda b, x, y: b.concat([x, b.expand_dims(y, 0), x]),
    "matmul": lambda b, x, y: [
        b.matmul(x, b.transpose(y)),
        b.matmul(b.index(y, 1, 0), y),
        b.matmul(x, b.swap_axes(x, 1, 2)),
    ],
    "gather": lambda b, x, y: b.gather(x, indices(b, [0, 2], [2, 7]), 1),
    "scatter": lambda b, x, y: [b.scatter(y, indices(b, 1, 9, 1, 0), b.tanh(y), 1, add=add) for add in (False, True)],
    "rem": lambda b, x, y: b.rem(b.mul(x, 5), b.add(y, 1)),
    "barrier": lambda b, x, y: b.apply("barrier", x),
    "check": lambda b, x, y: b.check(b.lt(x, 5), y),
}


def test_every_op_that_maps_floats_to_floats_is_listed():
    others = {name for name, op in ops.OPS.items() if op.kind not in (Kind.SOURCE, Kind.STRUCTURE)} - set(PROGRAMS)
    others.remove("stop_gradient")  # it differs from finite differences on purpose
    assert others - {"rank", "size"} == {
        "eq",
        "lt",
        "le",
        "and",
        "or",
        "xor",
        "not",
        "shift_left",
        "shift_right",
    }, "add the op to PROGRAMS, or to this set if it has no derivative"


@pytest.mark.parametrize("op", PROGRAMS)
def test_each_op(op, backend):
    assert_matches_differences(build(PROGRAMS[op], x=("T", 3, 4), y=(3, 4)), backend)


@pytest.mark.parametrize("op", PROGRAMS)
def test_each_op_twice_over(op):
    assert_matches_differences(gradient(build(PROGRAMS[op], x=("T", 3, 4), y=(3, 4))))


@pytest.mark.parametrize("op", PROGRAMS)
def test_each_op_in_a_loop(op):
    def program(b, xs, y):
        def step(b, carries, x):
            results = PROGRAMS[op](b, x[0], carries[0])
            return [b.tanh(b.add(carries[0], b.index(x[0], 0, 0)))], results if isinstance(results, list) else [results]

        return b.scan(step, [y], [xs])[1]

    assert_matches_differences(build(program, xs=("T", 4, 3, 4), y=(3, 4)))


@pytest.mark.parametrize(
    ("program", "x", "expected"),
    [
        (lambda b, x: b.reduce_max(x), [1.0, 3.0, 3.0], [0, 0.5, 0.5]),
        (lambda b, x: b.reduce_prod(x), [2.0, 0.0, 3.0], [0, 6, 0]),
        (lambda b, x: b.reduce_prod(x), [2.0, 0.0, 0.0], [0, 0, 0]),
        (lambda b, x: b.reduce_sum(b.abs(x)), [-1.0, 0.0, 2.0], [-1, 0, 1]),
        (lambda b, x: b.reduce_sum(b.pow(x, 2)), [-1.0, 0.0, 2.0], [-2, 0, 4]),
        (lambda b, x: b.reduce_sum(b.maximum(x, 0)), [-1.0, 0.0, 2.0], [0, 0.5, 1]),
    ],
)
def test_ties_and_zeros(program, x, expected):
    assert interpret(gradient(build(program, x=(3,))), {"x": x, "seed_y0": 1.0})["grad_x"].tolist() == expected


CELLS = {
    "lstm": (4, 2, cells.lstm_cell),
    "gru": (3, 1, cells.gru_cell),
    "gru_reset_before": (3, 1, lambda b, weights: cells.gru_cell(b, weights, reset_after=False)),
    "rnn": (1, 1, cells.rnn_cell),
}


def layer(kind, *, reverse=False, masked=False):
    gates, parts, make = CELLS[kind]

    def program(b, x, h, w, r, w_bias, r_bias, *mask):
        cell = make(b, cells.CellWeights(w, r, w_bias, r_bias))
        y, final = cells.run_cell(b, cell, x, [h] * parts, mask=mask[0] if mask else None, reverse=reverse)
        return [y, *final]

    mask = {"mask": TensorType(("T", "B", 1), "bool")} if masked else {}
    rows = gates * 3
    return build(program, x=("T", "B", 2), h=("B", 3), w=(rows, 2), r=(rows, 3), w_bias=(rows,), r_bias=(rows,), **mask)


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("kind", CELLS)
def test_layers(kind, steps, backend):
    assert_matches_differences(layer(kind, reverse=steps != 1, masked=steps != 1), backend, T=steps)


@pytest.mark.parametrize("kind", CELLS)
def test_layers_twice_over(kind):
    assert_matches_differences(gradient(layer(kind)))


def test_nan_in_the_padding_reaches_no_gradient(backend):
    model = lstmc.compile(gradient(layer("lstm", masked=True)), backend=backend)
    inputs = random_inputs(model)
    padded = inputs | {name: np.where(inputs["mask"], inputs[name], np.nan) for name in ("x", "seed_y0")}
    assert np.isnan(padded["x"]).any()
    np.testing.assert_equal(model.run(padded), model.run(inputs))


def test_the_backward_cell_is_one_map_and_one_product():
    forward, backward = scans(optimize(gradient(layer("lstm"))))
    assert [node.op for node in backward.body.nodes if node.op.kind is not Kind.VIEW] == ["fused", "concat", "matmul"]
    assert backward.attrs["carries"] == 2 and len(backward.results) == 3
    # The output, four gates, tanh(c), and the state that each step began with.
    assert len(forward.results) - forward.attrs["carries"] == 8


def test_inactive_inputs_cost_nothing():
    assert outline(gradient(layer("rnn"), ["h"])).count("matmul") == 3


@pytest.mark.parametrize("seed", range(40))
def test_random_nested_loops(seed):
    rng = random.Random(seed)

    def program(b, xs, h, w):
        def body(b, values, depth):
            def pick():
                return rng.choice(values[-3:] if rng.random() < 0.6 else values)

            def nested():
                def step(inner, carries, _):
                    made = body(inner, [*values, *carries], depth + 1)
                    return made[:2], made[2:]

                carries, ys = b.scan(step, [pick(), pick()], length=2, reverse=rng.random() < 0.5)
                return b.add(carries[0], b.index(ys[0], 0, 1))

            makers = [
                lambda: b.add(pick(), pick()),
                lambda: b.tanh(b.mul(pick(), pick())),
                lambda: b.sigmoid(b.matmul(pick(), rng.choice([w, pick()]))),
                lambda: b.transpose(pick()),
                lambda: b.full((2, 2), 0.5, w.dtype),
                lambda: b.concat([b.slice(pick(), 0, 1, 1), b.slice(pick(), 0, 0, 1)]),
                *[nested] * (depth < 2),
            ]
            for _ in range(rng.randrange(1, 6)):
                values.append(rng.choice(makers)())
            return [pick(), pick(), pick()]

        def step(b, carries, x):
            made = body(b, [w, *x, *carries], 0)
            return made[:2], made[2:]

        carries, ys = b.scan(step, [h, b.zeros(h.type)], [xs], reverse=seed % 2 == 1)
        return rng.sample([*carries, *ys], rng.randrange(1, 4))

    assert_matches_differences(build(program, xs=("T", 2, 2), h=(2, 2), w=(2, 2)), T=3)


def test_through_calls_and_fused_groups():
    module, _ = lstmc.workloads.unrolled_lstm(2, 2, dtype="float64")
    assert_matches_differences(fuse(module))


@pytest.mark.parametrize("shared", [False, True])
def test_unrolled_steps_are_differentiated_as_a_loop(shared):
    module, _ = lstmc.workloads.unrolled_lstm(6, 2, dtype="float64", shared_weights=shared)
    assert len(scans(gradient(module))) == 2
    assert_matches_differences(module)


def test_a_pullback_runs_in_a_nested_builder_and_more_than_once():
    function = build(lambda b, x, w: b.scan(lambda b, c, _: ([b.mul(c[0], w)], []), [x], length=3)[0], x=(), w=()).main

    def program(b, x, w, seeds):
        _, pullback = linearize(b, function, [x, w], [False, True])
        assert pullback(b, [None]) == [None, None] and pullback(b, [x])[0] is None
        return b.scan(lambda inner, _, seed: ([], pullback(inner, seed)[1:]), [], [seeds])[1]

    result = interpret(build(program, x=(), w=(), seeds=(2,)), {"x": 5.0, "w": 2.0, "seeds": [1.0, 10.0]})
    assert result["y0"].tolist() == [60, 600]


def test_narrow_gradients_accumulate_in_float32():
    def program(b, v, h):
        return b.scan(lambda b, c, _: ([b.add(c[0], v)], []), [h], length=3000)[0]

    assert interpret(gradient(build(program, "float16", v=(), h=())), {"v": 0, "h": 0, "seed_y0": 1})["grad_v"] == 3000


def test_the_interface():
    module = build(lambda b, x, unused, n: [b.exp(x), n], x=("T",), unused=(2,), n=TensorType((), "int32"))
    backward = gradient(module, wrt=["unused", "x"])
    assert list(backward.inputs) == ["x", "unused", "n", "seed_y0"]
    assert list(backward.outputs) == ["y0", "y1", "grad_unused", "grad_x"]
    assert interpret(backward, random_inputs(backward))["grad_unused"].tolist() == [0, 0]
    again = gradient(backward, "x")
    assert "seed_y0_2" in again.inputs and list(again.outputs)[-1] == "grad_x_2"
    for wrt, complaint in [(["X"], "did you mean 'x'"), (["n"], "only floats"), (0, "wrt names 0")]:
        with pytest.raises(lstmc.Error, match=complaint):
            gradient(module, wrt)


@pytest.mark.parametrize("name", case_names("recurrent", having="grad.npz"))
def test_cases(name, backend):
    case = Case(name)
    arrays, inputs = case.arrays("grad"), case.arrays("inputs")
    wrt = [key.removeprefix("grad_") for key in arrays if key.startswith("grad_")]
    trainable = [name for name in wrt if name not in inputs]
    initializers = onnx.load(case.model).graph.initializer
    inputs |= {x.name: onnx.numpy_helper.to_array(x) for x in initializers if x.name in trainable}
    inputs |= {key: seed for key, seed in arrays.items() if key.startswith("seed_")}
    module = gradient(lstmc.load(case.model, trainable=trainable, **case.options), wrt)
    outputs = lstmc.compile(module, backend=backend).run(inputs)
    case.assert_matches(outputs)
    for name in wrt:
        tolerances = {key: case.settings[key] for key in ("rtol", "atol")}
        np.testing.assert_allclose(outputs[f"grad_{name}"], arrays[f"grad_{name}"], err_msg=name, **tolerances)
