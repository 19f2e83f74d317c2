import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, TensorType
from lstmc.ir.building.verifier import verify_module
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.loops.unroll import unroll
from lstmc.passes.pipeline import optimize
from lstmc.passes.reroll import reroll
from lstmc.passes.specialize import specialize
from lstmc.workloads import unrolled_lstm
from tests.cases import Case
from tests.random_graphs import random_calls
from tests.rounding import Expected

STATE = TensorType(("B", 4))


def rerolled(module):
    after = reroll(module)
    verify_module(after)
    for inputs in random_calls(module, 0):
        Expected(module, inputs).check(interpret(after, inputs))
    return after


def count(module, op):
    return sum(node.op == op for node in module.walk())


def lengths(module):
    return [node.attrs["length"] for node in module.walk() if node.op == "scan"]


def weight(b, seed, size=4):
    return b.constant(np.random.default_rng(seed).uniform(-0.5, 0.5, (size, size)), "float32")


def cell(b, x, h, w):
    return b.tanh(b.add(x, b.matmul(h, w)))


def test_a_chain_of_calls_becomes_a_scan():
    step = """
        func @step(%w: float32[2], %h: float32[2], %x: float32[2]) {
          %scaled = mul %w, %h
          %next = add %scaled, %x
          return %next
        }"""
    before = """
        func @main(%w: float32[2], %h0: float32[2], %a: float32[2], %b: float32[2], %c: float32[2]) {
          %h1 = call @step %w, %h0, %a
          %h2 = call @step %w, %h1, %b
          %h3 = call @step %w, %h2, %c
          return %h3
        }"""
    after = """
        func @main(%w: float32[2], %h0: float32[2], %a: float32[2], %b: float32[2], %c: float32[2]) {
          %joined = concat %a, %b, %c {axis=0}
          %xs = reshape %joined {shape=[3, 2]}
          %h3 = scan %w, %h0, %xs {consts=1, carries=1} body(%w: float32[2], %h: float32[2], %x: float32[2]) {
            %next = call @step %w, %h, %x
            return %next
          }
          return %h3
        }"""
    assert rerolled(lstmc.parse(step + before)) == lstmc.parse(step + after)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_the_workload_keeps_one_copy_of_its_cell(flat, as_constants, shared):
    module, params = unrolled_lstm(6, 5, batch="B", shared_weights=shared)
    module = specialize(module, constants=params if as_constants else None)
    after = rerolled(inline(module) if flat else module)
    assert lengths(after) == [6]
    assert count(after, "matmul") == 2
    assert reroll(after) == after


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("dtype", "accumulate"), [("float16", None), ("bfloat16", "bfloat16"), ("float64", None)])
def test_the_workload_keeps_one_copy_in_another_precision(flat, as_constants, shared, dtype, accumulate):
    module, params = unrolled_lstm(5, 3, shared_weights=shared)
    module = specialize(module, constants=params if as_constants else None)
    after = rerolled(lstmc.passes.mixed_precision(inline(module) if flat else module, dtype, accumulate=accumulate))
    assert (lengths(after), count(after, "matmul")) == ([5], 2)


def test_narrow_weights_that_each_step_widens_stay_narrow():
    b = Builder()
    h = b.input("h", STATE)
    for matrix in np.random.default_rng(0).uniform(-0.5, 0.5, (5, 4, 4)):
        h = b.tanh(b.matmul(h, b.transpose(b.cast(b.constant(matrix, "float16"), "float32"))))
    module = b.module({"h": h})
    after, inputs = optimize(module), {"h": np.ones((2, 4))}
    assert [str(node.result.type) for node in after.walk() if node.op == "constant"] == ["float16[5, 4, 4]"]
    Expected(module, inputs).check(lstmc.compile(module).run(inputs))


@pytest.mark.parametrize("at_front", [False, True])
def test_outputs_that_grow_step_by_step_are_stacked(at_front):
    b = Builder()
    x, h, w = b.input("x", TensorType((6, "B", 4))), b.input("h", STATE), weight(b, 0)
    outputs = b.zeros(TensorType(("B", 0, 4)))
    for t in range(6):
        h = cell(b, b.index(x, 0, t), h, w)
        outputs = b.concat([outputs, b.expand_dims(h, 1)][:: -1 if at_front else 1], 1)
    after = rerolled(b.module({"y": outputs}))
    assert (lengths(after), count(after, "concat")) == ([6], 1)


@pytest.mark.parametrize("flat", [False, True])
def test_constant_weights_are_transposed_as_one_stack(flat):
    module, params = unrolled_lstm(6, 5)
    module = specialize(module, constants=params)
    after = rerolled(inline(module) if flat else module)
    transposed = [node.operands[0].constant.shape for node in after.main.nodes if node.op == "transpose"]
    assert transposed == [(6, 20, 5)] * 2
    assert count(after, "transpose") == 2
    assert count(optimize(module), "transpose") == 0


@pytest.mark.parametrize("order", [range(6), range(5, -1, -1), range(0, 6, 2), range(-1, -5, -1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_one_input_and_stacked_outputs_need_no_copy(order, axis):
    b = Builder()
    x, h, w = b.input("x", TensorType(("T", "B", 4) if axis == 0 else ("B", "T", 4))), b.input("h", STATE), weight(b, 0)
    outputs = [h := cell(b, b.index(x, axis, t), h, w) for t in order]
    after = rerolled(b.module({"y": b.stack(outputs[:: order.step // abs(order.step)], axis), "h": h}))
    assert lengths(after) == [len(order)]
    assert count(after, "concat") == 0


@pytest.mark.parametrize("starts", [(0, 4, 8, 12), (0, 2, 4, 6), (9, 6, 3, 0)])
def test_evenly_spaced_slices_become_windows(starts):
    b = Builder()
    x, h, w = b.input("x", TensorType(("B", 16))), b.input("h", STATE), weight(b, 0)
    for start in starts:
        h = cell(b, b.slice(x, 1, start, 4), h, w)
    after = rerolled(b.module({"h": h}))
    assert (lengths(after), count(after, "window"), count(after, "concat")) == ([4], 1, 0)


def test_unevenly_spaced_slices_are_copied():
    b = Builder()
    x, h, w = b.input("x", TensorType((9, "B", 4))), b.input("h", STATE), weight(b, 0)
    for t in (0, 1, 2, 7):
        h = cell(b, b.index(x, 0, t), h, w)
    after = rerolled(b.module({"h": h}))
    assert (lengths(after), count(after, "concat")) == ([4], 1)


def test_a_first_step_that_differs_stays_outside():
    b = Builder()
    x, w = b.input("x", TensorType((6, "B", 4))), weight(b, 0)
    outputs = [b.tanh(b.index(x, 0, 0))]
    for t in range(1, 6):
        outputs.append(cell(b, b.index(x, 0, t), outputs[-1], w))
    after = rerolled(b.module({"y": b.stack(outputs), "third": outputs[2]}))
    assert lengths(after) == [5]
    assert [len(node.operands) for node in after.walk() if node.op == "concat"] == [2]


def test_a_value_used_only_from_the_last_step_is_not_stacked():
    b = Builder()
    x, h, w = b.input("x", TensorType((5, "B", 4))), b.input("h", STATE), weight(b, 0)
    for t in range(5):
        product = b.matmul(h, w)
        h = b.tanh(b.add(product, b.index(x, 0, t)))
    (scan,) = (node for node in rerolled(b.module({"h": h, "product": product})).walk() if node.op == "scan")
    assert [result.type for result in scan.results] == [STATE, STATE]


@pytest.mark.parametrize("layers", [2, 4])
def test_interleaved_layers_form_one_step(layers):
    b = Builder()
    x, states = b.input("x", TensorType((7, "B", 4))), [b.zeros(STATE)] * layers
    weights = [weight(b, layer) for layer in range(layers)]
    for t in range(7):
        below = b.index(x, 0, t)
        for layer in range(layers):
            below = states[layer] = cell(b, below, states[layer], weights[layer])
    after = rerolled(b.module({"h": below}))
    assert (lengths(after), count(after, "matmul")) == ([7], layers)


def test_loops_in_a_row_each_become_a_scan():
    b = Builder()
    x = b.input("x", TensorType((7, "B", 4)))
    rows = [b.index(x, 0, t) for t in range(7)]
    for layer in range(3):
        h, w = b.zeros(STATE), weight(b, layer)
        rows = [h := cell(b, row, h, w) for row in rows]
    after = rerolled(b.module({"y": b.stack(rows)}))
    assert (lengths(after), count(after, "concat")) == ([7, 7, 7], 0)


def test_a_step_that_reads_two_steps_back_is_rolled_in_pairs():
    b = Builder()
    older, newer, w = b.input("a", STATE), b.input("b", STATE), weight(b, 0)
    for _ in range(12):
        older, newer = newer, cell(b, older, newer, w)
    assert lengths(rerolled(b.module({"h": newer}))) == [6]


def test_large_weights_that_alternate_are_not_copied_for_each_step():
    b = Builder()
    h, weights = b.input("h", TensorType((1, 200))), [weight(b, 0, 200), weight(b, 1, 200)]
    for step in range(40):
        h = b.mul(b.tanh(b.matmul(h, weights[step % 2])), 0.1)
    after = rerolled(b.module({"h": h}))
    assert lengths(after) == [20]
    assert sum(node.result.constant.size for node in after.walk() if node.op == "constant") < 3 * 200 * 200


def test_it_undoes_unroll_inside_another_loop():
    b = Builder()
    x, w = b.input("x", TensorType(("T", 5, "B", 4))), weight(b, 0)

    def inner(b, carries, xs):
        return [h := cell(b, *xs, *carries, w)], [h]

    (h,), (y,) = b.scan(lambda b, carries, xs: b.scan(inner, carries, xs, reverse=True), [b.zeros(STATE)], [x])
    after = rerolled(unroll(b.module({"h": h, "y": y})))
    assert (lengths(after), count(after, "concat")) == (["T", 5], 0)


def test_a_failing_check_in_a_step_still_fails():
    b = Builder()
    x, h, w = b.input("x", TensorType((4, 1, 4))), b.input("h", TensorType((1, 4))), weight(b, 0)
    for t in range(4):
        row = b.index(x, 0, t)
        b.check(b.ge(row, 0), row, message="negative")
        h = cell(b, row, h, w)
    after = reroll(b.module({"h": h}))
    assert lengths(after) == [4]
    with pytest.raises(lstmc.Error, match="negative"):
        interpret(after, {"x": np.arange(14.0, -2, -1).reshape(4, 1, 4), "h": np.ones((1, 4))})


def few_large_layers(b):
    h = b.input("h", TensorType((1, 200)))
    for layer in range(4):
        h = cell(b, h, h, weight(b, layer, 200))
    return h


def two_steps(b):
    h, w = b.input("h", STATE), weight(b, 0)
    return cell(b, h, cell(b, h, h, w), w)


def short_polynomial(b):
    x = total = b.input("x", STATE)
    for coefficient in range(6):
        total = b.add(b.mul(total, x), coefficient)
    return total


def independent_gates(b):
    x = b.input("x", STATE)
    return b.concat([cell(b, x, x, weight(b, gate)) for gate in range(4)])


def stacked_recurrent_layers(b):
    x = b.input("x", TensorType(("T", "B", 4)))
    for w in [weight(b, layer) for layer in range(4)]:
        _, (x,) = b.scan(lambda b, h, row, w=w: ([cell(b, *row, *h, w)],) * 2, [b.zeros(STATE)], [x])
    return x


def changing_wiring(b):
    states, w = [b.input("h", STATE)], weight(b, 0)
    for earlier in (0, 0, 2, 1, 4, 1, 6, 3):
        states.append(cell(b, states[-1], states[earlier], w))
    return states[-1]


@pytest.mark.parametrize(
    "build",
    [few_large_layers, two_steps, short_polynomial, independent_gates, stacked_recurrent_layers, changing_wiring],
)
def test_near_misses_stay(build):
    b = Builder()
    module = b.module({"y": build(b)})
    assert reroll(module) is module


def test_a_loop_that_pytorch_exported_step_by_step():
    case = Case("exports/torch_legacy_cell_unrolled")
    after = reroll(lstmc.load(case.model, **case.options))
    assert lengths(after) == [7]
    assert count(after, "matmul") == 3
    case.assert_matches(interpret(after, case.arrays("inputs")))


def test_ten_thousand_steps_compile_and_run():
    steps = 10_000
    module, params = unrolled_lstm(steps, 3, shared_weights=True)
    data = np.random.default_rng(0).normal(size=(steps, 1, 3)).astype("float32")
    inputs = {f"data{step or ''}": row for step, row in enumerate(data)}
    found = lstmc.compile(module, constants=params).run(inputs)["output"]

    # The cell forgets, so the last steps alone give the same state.
    tail = {f"data{step or ''}": row for step, row in enumerate(data[-200:])}
    wanted = interpret(unrolled_lstm(200, 3, shared_weights=True)[0], params | tail)["output"]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("is_same_check", [True, False])
def test_checks_are_one_step_if_only_the_nodes_that_they_name_differ(is_same_check):
    b = Builder()
    h, w = b.input("h", STATE), b.input("w", TensorType((4, 4)))
    for step in range(6):
        with b.at(f"Gather node 'step{step}'"):
            fault = "too large" if is_same_check else f"fault {step}"
            h = b.tanh(b.matmul(b.check(b.lt(h, 1e9), h, message=f"{b.origin}: {fault}"), w))
    assert count(rerolled(b.module({"h": h})), "matmul") == (1 if is_same_check else 6)


def shuffled(module, seed):
    """The same nodes in a random order in which they can run."""
    rng, b = np.random.default_rng(seed), Builder()
    values = {param: b.input(param.name, param.type) for param in module.main.params}
    waiting = list(module.main.nodes)
    while waiting:
        ready = [node for node in waiting if all(x in values for x in node.operands)]
        waiting.remove(node := ready[rng.integers(len(ready))])
        values.update(zip(node.results, b.copy(node, [values[x] for x in node.operands]), strict=True))
    return b.module({name: values[x] for name, x in zip(module.output_names, module.main.results, strict=True)})


def written_out(steps, *, layers=1, both_ways=False, collects=True, ragged=False):
    """Gated steps with a head. With `ragged`, the first step has no state, and the last has another activation."""
    b = Builder()
    xs, start = b.input("xs", TensorType((steps, "B", 4))), b.input("h", STATE)
    w, outputs = [weight(b, seed) for seed in range(3 * layers + 1)], {}
    for way, order in enumerate([range(steps), range(steps)[::-1]][: 1 + both_ways]):
        states, ys = [(start, start)] * layers, []
        for t in order:
            x = b.index(xs, 0, t)
            for depth, (h, c) in enumerate(states):
                given, is_first = b.matmul(x, w[3 * depth]), ragged and t == order[0]
                gate = b.sigmoid(given if is_first else b.add(given, b.matmul(h, w[3 * depth + 1])))
                c = b.tanh(given) if is_first else b.add(b.mul(gate, c), b.matmul(x, w[3 * depth + 2]))
                x = b.mul(gate, b.sin(c) if ragged and t == order[-1] else b.tanh(c))
                states[depth] = x, c
            ys += [b.matmul(x, w[-1])] if collects else []
        outputs |= {f"h{way}": x} | ({f"ys{way}": b.stack(ys)} if collects else {})
    return b.module(outputs)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("collects", [False, True])
@pytest.mark.parametrize("form", [{}, {"layers": 2}, {"both_ways": True}])
def test_steps_are_found_whatever_the_order_of_their_nodes(form, collects, ragged):
    short, long = (written_out(steps, **form, collects=collects, ragged=ragged) for steps in (10, 15))
    found = [rerolled(shuffled(short, 0)), reroll(shuffled(short, 1)), reroll(shuffled(long, 2))]
    assert found[0] == found[1]
    assert len(list(found[0].walk())) == len(list(found[2].walk())) < len(short.main.nodes)
    assert min(lengths(found[2])) >= 15 - form.get("layers", 1) - ragged


@pytest.mark.parametrize(("size", "is_rolled"), [(4, True), (1000, False)])
def test_an_optimiser_does_not_stack_large_parameters(size, is_rolled):
    def update(weights, gradients):
        return [w - 0.1 * g / (abs(g) + 1e-8) for w, g in zip(weights, gradients, strict=True)]

    arrays = [lstmc.TensorType((size,))] * 20
    rolled = lstmc.passes.run(lstmc.trace(update, arrays, arrays), "reroll")
    assert any(node.op == "scan" for node in rolled.walk()) == is_rolled


@pytest.mark.parametrize(
    ("size", "degree", "is_rolled"), [(1000, 30, False), ("T", 30, False), (4, 30, True), (1000, 150, True)]
)
def test_a_polynomial_of_a_large_array_is_left_to_fuse(size, degree, is_rolled):
    def polynomial(x):
        y = x
        for k in range(degree):
            y = y * x + 1 / (k + 2)
        return y

    module = lstmc.trace(polynomial, TensorType((size,)))
    assert bool(count(reroll(module), "scan")) == is_rolled
