import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import TensorType
from lstmc.ir.building.verifier import verify_module
from lstmc.passes import mixed_precision
from lstmc.passes.pipeline import optimize
from lstmc.passes.specialize import specialize
from tests.passes.loop_helpers import build, outline, random_inputs, scans
from tests.passes.text_helpers import parse
from tests.work import calls_made

MODES = [
    ("float16", None, 0.01),
    ("float16", "float16", 0.01),
    ("bfloat16", None, 0.05),
    ("bfloat16", "bfloat16", 0.05),
    ("float64", None, 0.01),
]


def converted(module, *arguments, **options):
    """The result, checked for what every conversion promises."""
    after = mixed_precision(module, *arguments, **options)
    verify_module(after)
    assert mixed_precision(after, *arguments, **options) == after
    if options.get("keep_io_types", True):
        assert (after.inputs, after.outputs) == (module.inputs, module.outputs)
    for function in {after.main, *(node.body for node in after.walk() if node.body)}:
        casts = [(node.operands[0], node.result.dtype) for node in function.nodes if node.op == "cast"]
        assert len(set(casts)) == len(casts)
    return after


def dtypes(module, *names):
    return {str(node.result.dtype) for node in module.walk() if node.op.name in names}


def product_operands(module):
    return {str(operand.dtype) for node in module.walk() if node.op == "matmul" for operand in node.operands}


def workload(hidden, constant_weights):
    module, params = lstmc.workloads.unrolled_lstm(5, hidden)
    rng = np.random.default_rng(hidden)
    data = {name: rng.uniform(-10, 10, (1, hidden)).astype("float32") for name in module.inputs if name not in params}
    return (specialize(module, constants=params), data) if constant_weights else (module, data | params)


@pytest.mark.parametrize(("dtype", "accumulate", "tolerance"), MODES)
@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize("hidden", [3, 4])
def test_the_workload_agrees_with_float32(backend, hidden, constant_weights, dtype, accumulate, tolerance):
    module, inputs = workload(hidden, constant_weights)
    expected = interpret(module, inputs)["output"]
    found = lstmc.compile(converted(module, dtype, accumulate=accumulate), backend=backend).run(inputs)["output"]
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    assert found.dtype == "float32" and (dtype == "float64" or (found != expected).any())


@pytest.mark.parametrize(("dtype", "accumulate"), [mode[:2] for mode in MODES])
@pytest.mark.parametrize("constant_weights", [False, True])
def test_which_values_of_the_workload_change_type(constant_weights, dtype, accumulate):
    module, _ = workload(4, constant_weights)
    after, results = converted(module, dtype, accumulate=accumulate), accumulate or dtype
    assert [node.op.name for node in after.walk()].count("call") == 5 and len(after.functions) == 2
    assert product_operands(after) == product_operands(optimize(module, dtype, accumulate)) == {dtype}
    state = results if accumulate or dtype == "float64" else "float32"
    assert dtypes(after, "matmul", "add", "mul", "sigmoid", "tanh") == {state}
    matrices = {
        str(node.result.dtype) for node in after.walk() if node.op == "constant" and node.result.shape == (16, 4)
    }
    assert matrices == ({dtype} if constant_weights else set())


def test_text_in_text_out():
    before = """
    func @main(%h: float32[2], %w: float32[2, 2], %xs: float32[T, 2]) {
      %u = constant {value=[[0.1, 2.0], [3.0, 4.0]]} : float32[2, 2]
      %y = scan %w, %u, %h, %xs {consts=2, carries=1, length=T, reverse=false} : float32[2]
          body(%w: float32[2, 2], %u: float32[2, 2], %h: float32[2], %x: float32[2]) {
        %p = matmul %h, %w {dtype=float32} : float32[2]
        %q = matmul %x, %u {dtype=float32} : float32[2]
        %s = add %p, %q : float32[2]
        return %s
      }
      return y = %y
    }"""
    after = """
    func @main(%h: float32[2], %w: float32[2, 2], %xs: float32[T, 2]) {
      %w16 = cast %w {dtype=float16} : float16[2, 2]
      %u = constant {value=[[0.1, 2.0], [3.0, 4.0]]} : float16[2, 2]
      %y = scan %w16, %u, %h, %xs {consts=2, carries=1, length=T, reverse=false} : float32[2]
          body(%w: float16[2, 2], %u: float16[2, 2], %h: float32[2], %x: float32[2]) {
        %h16 = cast %h {dtype=float16} : float16[2]
        %p = matmul %h16, %w {dtype=float32} : float32[2]
        %x16 = cast %x {dtype=float16} : float16[2]
        %q = matmul %x16, %u {dtype=float32} : float32[2]
        %s = add %p, %q : float32[2]
        return %s
      }
      return y = %y
    }"""
    assert converted(parse(before)) == parse(after)


def recurrence(activation, reverse=False):
    def program(b, h, w, xs):
        def step(b, state, x):
            new = getattr(b, activation)(b.add(b.matmul(state[0], w), x[0]))
            return [new, state[0]], [state[1]]

        finals, ys = b.scan(step, [h, h], [xs], reverse=reverse)
        return [*finals, *ys]

    return build(program, "float32", h=("B", 2), w=(2, 2), xs=("T", "B", 2))


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("activation", "carried"), [("tanh", "float16"), ("expm1", "float32")])
def test_carries_take_the_type_of_their_updates(activation, carried, reverse, steps):
    module = recurrence(activation, reverse)
    after, inputs = converted(module, accumulate="float16"), random_inputs(module, T=steps)
    assert {str(result.dtype) for result in scans(after)[0].results} == {carried}
    for found, expected in zip(interpret(after, inputs).values(), interpret(module, inputs).values(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=0.01)


def softmax_of_product(b, x):
    scores = b.exp(b.tanh(b.matmul(x, x)))
    return b.div(scores, b.reduce_sum(scores, 1, keepdims=True))


SOFTMAX = build(softmax_of_product, "float32", x=(2, 2))


@pytest.mark.parametrize(
    ("policy", "narrow"),
    [
        (None, "matmul tanh"),
        ({"tanh": "never"}, "matmul"),
        ({"exp": "follow"}, "matmul tanh exp"),
        ({"div": "always", "matmul": "never"}, "div"),
        ({"matmul": "follow"}, ""),
        (lambda node: "follow" if node.op.kind is lstmc.ir.Kind.REDUCTION or node.op == "exp" else None, None),
    ],
)
def test_classes_and_overrides(policy, narrow):
    after = converted(SOFTMAX, accumulate="float16", policy=policy)
    found = " ".join(node.op.name for node in after.walk() if node.op != "cast" and node.result.dtype == "float16")
    assert found == (outline(SOFTMAX) if narrow is None else narrow)


def test_a_module_without_products_is_left_alone():
    module = build(lambda b, x: b.reduce_sum(b.tanh(b.mul(x, 1e30))), "float32", x=("T",))
    assert converted(module, accumulate="float16") == module


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_integers_are_never_touched(dtype):
    def program(b, x, ids):
        rows = b.gather(b.matmul(x, x), b.add(ids, 100_000))
        return b.select(b.lt(rows, 0), rows, b.cast(ids, "float32")), b.reduce_sum(ids)

    after = converted(build(program, "float32", x=(2, 2), ids=TensorType((2,), "int64")), dtype, keep_io_types=False)
    assert [str(tensor.dtype) for tensor in (*after.inputs.values(), *after.outputs.values())] == [dtype, "int64"] * 2
    assert dtypes(after, "add", "reduce_sum") == {"int64"}


def test_no_cast_is_undone():
    def program(b, x):
        return b.cast(b.matmul(*[b.cast(x, "float32")] * 2), "float16")

    assert outline(converted(build(program, "float16", x=(2, 2)), accumulate="float16")) == "matmul"


@pytest.mark.parametrize(("source", "target"), [("float32", "float64"), ("float16", "float32"), ("float64", "float32")])
def test_a_wide_target_takes_every_computation(source, target):
    def program(b, x):
        return b.exp(b.cast(b.cast(b.add(b.matmul(x, x), b.cast(b.iota(2), source)), "bfloat16"), source))

    after = converted(build(program, source, x=(2, 2)), target)
    assert dtypes(after, "matmul", "add", "exp") == {target} and dtypes(after, "cast") == {source, target}


def test_constant_arithmetic_is_widened_before_it_is_folded(backend):
    module = build(lambda b, x: b.sub(b.add(b.constant(1, "float32"), 1e-10), x), "float32", x=(1,))
    found = lstmc.compile(module, precision="float64", backend=backend).run({"x": [1.0]})["y0"]
    np.testing.assert_allclose(found, 1e-10, rtol=1e-5)


@pytest.mark.parametrize("name", ["h2h_3_weight", "i2h_2_bias"])
def test_an_overflowing_constant_is_named(backend, name):
    module, params = lstmc.workloads.unrolled_lstm(8, 3)
    params[name] = np.full_like(params[name], 7e4)
    options = {"constants": params, "backend": backend}
    with pytest.raises(lstmc.Error, match=f"constant '{name}'.* holds 70000, which overflows float16"):
        lstmc.compile(module, precision="float16", accumulate="float16", **options)
    assert "bfloat16" in str(mixed_precision(specialize(module, constants=params), "bfloat16"))


def test_an_overflow_is_found_through_constant_arithmetic_and_only_where_it_is_narrowed():
    def program(row):
        def body(b, x):
            table = b.constant([[1.0, np.inf], [4e4, np.nan]], "float32", name="table")
            return b.matmul(x, b.mul(b.slice(table, 0, row, 1), 2))

        return build(body, "float32", x=(1,))

    assert product_operands(converted(program(0))) == {"float16"}
    with pytest.raises(lstmc.Error, match="'table' holds 80000"):
        mixed_precision(program(1))


def after_the_folding_budget(b, table, x):
    spent = table
    for _ in range(100):
        spent = b.neg(spent)
    return b.matmul(x, b.transpose(table))


def through_a_call(b, table, x):
    inner = b.detached()
    return b.matmul(x, *b.call(inner.function([inner.flip(inner.input("w", table.type), 0)]), [table]))


ROUTES = {
    "after the folding budget": after_the_folding_budget,
    "through a call": through_a_call,
    "symbolic view": lambda b, table, x: b.matmul(b.broadcast(table, ("T", 2, 2)), b.transpose(x)),
    "concatenation": lambda b, table, x: b.matmul(b.concat([table, x]), b.transpose(x)),
    "gather": lambda b, table, x: b.matmul(b.gather(table, b.iota("T")), b.transpose(x)),
    "carry": lambda b, table, x: b.scan(lambda b, h, _: ([b.matmul(*h, *h)], []), [table], [x])[0][0],
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_is_found_where_the_constant_is_not_folded(route, monkeypatch):
    monkeypatch.setattr("lstmc.passes.cleanup.known._FIXED_WORK", 0)

    def module(largest):
        table = [[1.0, 2.0], [largest, np.inf]]
        return build(lambda b, x: ROUTES[route](b, b.constant(table, "float32", name="w"), x), "float32", x=("T", 2))

    assert product_operands(mixed_precision(module(65519))) == {"float16"}
    with pytest.raises(lstmc.Error, match="'w' holds -65520, which overflows"):
        mixed_precision(module(-65520))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "run the pass quantize"),
        ({"dtype": "int32"}, "must be one of float16"),
        ({"dtype": "flaot16"}, "did you mean 'float16'"),
        ({"accumulate": "bfloat16"}, "use float32 or float16"),
        ({"dtype": "float64", "accumulate": "float32"}, "use float64"),
        ({"policy": {"tahn": "never"}}, "did you mean 'tanh'"),
        ({"policy": {"tanh": "sometimes"}}, "always, follow and never"),
        ({"policy": {"scan": "never"}}, "no precision class"),
        ({"policy": ["tanh"]}, "a policy is a dict"),
        ({"keep_io_types": "no"}, "True or False"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(lstmc.Error, match=message):
        mixed_precision(SOFTMAX, **options)


def delay_line(length, through_a_call):
    """A product's type takes `length` steps to reach the last carry, and one node reads them all."""

    def shifted(b, x, *carries):
        return [b.matmul(x, b.constant(np.eye(2), "float32")), *map(b.tanh, carries[:-1])]

    def step(b, carries, x):
        if through_a_call:
            inner = b.detached()
            callee = inner.function(shifted(inner, *(inner.input("v", v.type) for v in [*x, *carries])))
            return b.call(callee, [*x, *carries]), [b.concat(carries)]
        return shifted(b, *x, *carries), [b.concat(carries)]

    return build(lambda b, x: b.scan(step, [b.full((2,), 0, "float32")] * length, [x])[1][0], "float32", x=("T", 2))


@pytest.mark.parametrize("through_a_call", [False, True])
def test_a_chain_of_carries_settles_in_linear_work(through_a_call):
    short, long = (delay_line(length, through_a_call) for length in (50, 400))
    (scan,) = scans(converted(short, accumulate="float16"))
    assert {str(carry.dtype) for carry in scan.results[:-1]} == {"float16"}
    assert calls_made(mixed_precision, long) < 9 * calls_made(mixed_precision, short)


def test_a_function_that_a_loop_calls_twice_settles_for_each_call():
    def step(b, carries, x):
        inner = b.detached()
        callee = inner.function([inner.neg(inner.input("v", x[0].type))])
        product = b.matmul(x[0], b.constant(np.eye(2), "float32"))
        return [product, b.exp(product), *b.call(callee, carries[:1]), *b.call(callee, carries[1:2])], []

    module = build(lambda b, x: b.concat(b.scan(step, [b.full((2,), 0, "float32")] * 4, [x])[0]), "float32", x=("T", 2))
    (scan,) = scans(converted(module, accumulate="float16"))
    assert [str(carry.dtype) for carry in scan.results] == ["float16", "float32"] * 2


def doubled_in_a_call(b, table, x):
    inner = b.detached()
    product = inner.matmul(inner.input("x", x.type), inner.mul(inner.input("w", table.type), 2))
    return b.call(inner.function([product]), [x, table])[0]


COMPUTED = {
    "past the budget": lambda b, table, x: b.matmul(x, b.transpose(b.mul(table, 2))),
    "in a call": doubled_in_a_call,
    "in a loop": lambda b, table, x: b.scan(lambda b, _, row: ([], [b.matmul(*row, b.mul(table, 2))]), [], [x])[1][0],
}


@pytest.mark.parametrize("route", COMPUTED)
def test_an_overflow_in_what_is_not_folded_is_an_error_at_run_time(route, backend, monkeypatch):
    for budget in ("_FIXED_WORK", "_WORK_PER_ELEMENT") if route == "past the budget" else ():
        monkeypatch.setattr(f"lstmc.passes.cleanup.known.{budget}", 0)

    def run(largest):
        table = [[1.0, 2.0], [largest, np.inf]]
        module = build(
            lambda b, x: COMPUTED[route](b, b.constant(table, "float32", name="w"), x), "float32", x=("T", 2)
        )
        model = lstmc.compile(module, precision="float16", backend=backend)
        assert mixed_precision(mixed_precision(module)) == mixed_precision(module)
        return model, *model.run({"x": np.float32([[1, 0]])}).values()

    model, y = run(32759.5)
    assert y[0, 0] == 2
    assert model.optimized.main.can_fail == (route == "past the budget")
    with pytest.raises(lstmc.Error, match="computed from the constant 'w' overflows float16"):
        run(-32760)


def test_what_a_call_computes_from_an_input_is_not_checked():
    module = build(doubled_in_a_call, "float32", w=(2, 2), x=("T", 2))
    assert not converted(module).main.can_fail


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_overflow_is_found_in_a_constant_that_is_folded_away(in_a_loop):
    def shifted(b, x):
        product = b.matmul(b.constant([1e-3, 0], "float32"), b.constant([[1e5, 0], [0, 0]], "float32", name="w"))
        return b.add(b.exp(x), product)

    def model(b, x):
        return b.scan(lambda b, _, row: ([], [shifted(b, *row)]), [], [x])[1][0] if in_a_loop else shifted(b, x)

    with pytest.raises(lstmc.Error, match=r"'w'.*overflows float16"):
        mixed_precision(build(model, "float32", x=("T", 2)), accumulate="float16")


def test_an_overflow_is_found_behind_stop_gradient():
    def model(b, x):
        return b.matmul(x, b.stop_gradient(b.broadcast(b.constant([[1e5], [0]], "float32", name="w"), (2, x.shape[0]))))

    with pytest.raises(lstmc.Error, match=r"'w'.*overflows float16"):
        mixed_precision(build(model, "float32", x=("T", 2)))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_cast_that_widening_removes_cannot_overflow(factor, backend, monkeypatch):
    for budget in ("_FIXED_WORK", "_WORK_PER_ELEMENT"):
        monkeypatch.setattr(f"lstmc.passes.cleanup.known.{budget}", 0)

    def model(b, x):
        table = b.constant([[1e5, 1]], "float32")
        rows = b.concat([x, table if factor == 1 else b.mul(table, factor)])
        return b.cast(b.cast(rows, "float16"), "float32")

    module = build(model, "float32", x=(1, 2))
    (y,) = lstmc.compile(module, precision="float64", backend=backend).run({"x": [[3.0, 4.0]]}).values()
    assert y.tolist() == [[3, 4], [1e5 * factor, factor]]


def test_what_is_unused_is_not_checked():
    def model(b, x):
        doubled_in_a_call(b, b.constant(np.full((2, 2), 4e4), "float32"), x)
        return b.neg(x)

    assert not converted(build(model, "float32", x=("T", 2))).main.can_fail


def test_an_output_that_returns_to_its_own_type_is_not_checked():
    def model(b, x):
        return b.scan(lambda b, h, _: ([b.tanh(*h)], []), [b.full((2,), 1, "float32")], [], length=3)[0][0]

    widened = mixed_precision(build(model, "float32", x=(2,)), "float64")
    assert not widened.main.can_fail
    assert mixed_precision(widened, "float64") == widened


@pytest.mark.parametrize("backend", ["interpreter", "llvm"])
def test_an_overflow_in_a_value_of_symbolic_size_is_an_error_at_run_time(backend):
    def body(b, x):
        ramp = b.mul(b.cast(b.iota(x.shape[0]), "float32"), b.constant(1000.0, "float32", name="slope"))
        return b.matmul(b.expand_dims(ramp, 0), x)

    model = lstmc.compile(build(body, "float32", x=("T", 2)), precision="float16", backend=backend)
    for steps in (0, 66):
        assert not any(y.any() for y in model.run({"x": np.zeros((steps, 2), "float32")}).values())
    with pytest.raises(lstmc.Error, match="overflows float16"):
        model.run({"x": np.zeros((67, 2), "float32")})
