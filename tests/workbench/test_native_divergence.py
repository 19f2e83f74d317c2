"""What `verify` sees inside native code."""

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm import elementwise
from lstmc.compiler import pipeline
from lstmc.compiler.options import Options
from lstmc.ir import ops, rewrite
from lstmc.workbench.verify import native_divergence
from lstmc.workbench.verify.equivalence import Rewrite
from lstmc.workbench.verify.reference import references


@pytest.fixture
def wrong_sine(monkeypatch):
    table = next(x for x in vars(elementwise).values() if isinstance(x, dict) and ops.TANH in x)
    monkeypatch.setitem(table, ops.SIN, table[ops.TANH])


def recurrence(reverse):
    b = lstmc.ir.Builder()
    w = b.constant([[0.5, 0.1], [0.2, 0.3]], "float32")

    def step(b, states, rows):
        with b.at("the product"):
            mixed = b.matmul(states[0], w)
        with b.at("the gate"):
            state = b.sin(b.add(mixed, rows[0]))
        return [state], [state]

    start, x = (b.input(name, lstmc.TensorType(shape)) for name, shape in (("h", [2]), ("x", ["T", 2])))
    (last,), (states,) = b.scan(step, [start], [x], reverse=reverse)
    with b.at("the head"):
        return b.module({"y": b.reduce_sum(states), "last": last})


@pytest.mark.parametrize(("reverse", "step"), [(False, 2), (True, 4)])
def test_verify_names_the_first_wrong_value_in_native_code(wrong_sine, reverse, step):
    x = np.zeros((5, 2), "float32")
    x[1] = 1  # until then the sine and the hyperbolic tangent agree
    report = lstmc.verify(recurrence(reverse), {"h": x[0], "x": x})
    assert report.stage == "native"
    assert report.value.endswith(f"from the gate, in the kernel map [2] (sin), on step {step} of 5")
    assert report.value.split(" : ")[0] in str(lstmc.compile(recurrence(reverse)).optimized)


def test_verify_names_the_call_of_a_stream_too(wrong_sine):
    x = np.zeros((3, 4, 2), "float32")
    x[2, 0] = 1
    assert lstmc.verify(recurrence(False), {"x": x}, carry={"h": "last"}).value.endswith("step 1 of 4, in call 3")


def test_a_fault_that_hides_from_the_probe_is_called_so(monkeypatch):
    make_plan = pipeline.make_plan

    def wrong(module):
        return rewrite(module, lambda b, node, xs: b.sin(*xs) if node.op == "tanh" else None)

    def wrong_unless_probed(module, *arguments, **options):
        return make_plan(wrong(module) if len(module.outputs) == 1 else module, *arguments, **options)

    monkeypatch.setattr(pipeline, "make_plan", wrong_unless_probed)
    module = lstmc.parse("func @main(%x: float32[2]) {\n%y = tanh %x\nreturn %y\n}")
    assert "none differs once every value is stored" in lstmc.verify(module).value


@pytest.mark.parametrize("seed", range(8))
def test_any_module_can_be_probed(seed):
    optimized = lstmc.compile(next(lstmc.testing.modules(1, seed)), backend="interpreter").optimized
    reference, tolerance = references(optimized, None)[0], Rewrite(optimized, optimized).strict_tolerance
    assert "none differs" in native_divergence.first_native_divergence(optimized, reference, tolerance, Options())
