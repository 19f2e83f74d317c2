"""Outputs that overwrite inputs."""

import numpy as np
import pytest

import lstmc
from lstmc.backend.plan.printer import print_plan
from lstmc.compiler import pipeline
from lstmc.compiler.options import Options
from lstmc.passes.pipeline import optimize
from lstmc.runtime.executable import Variant
from tests.runtime.test_pool import CARRY, tagger

BODIES = {
    "a scatter": "%next = scatter %t, %i, %u {axis=0, add=true}\n%y = neg %t",
    "a scatter that is read": "%next = scatter %t, %i, %u {axis=0, add=false}\n%y = neg %next",
    "any other value": "%next = tanh %t\n%y = neg %t",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_an_aliased_output_is_stored_in_its_input_after_every_read(body):
    head = "func @main(%t: float32[N, 3], %i: int64[2], %u: float32[2, 3])"
    module = lstmc.parse(f"{head} {{\n{body}\nreturn next = %next, y = %y\n}}")
    inputs = {"t": np.linspace(0, 1, 12, dtype="float32").reshape(4, 3), "i": np.array([3, 1])}
    inputs["u"] = inputs["t"][:2] + 5
    expected = module(inputs)
    outputs = pipeline.NativeBuild(pipeline.Lowered(optimize(module), {"t": "next"}), Options()).finish().run(inputs)
    assert list(outputs) == ["y"]
    np.testing.assert_allclose(outputs["y"], expected["y"])
    np.testing.assert_allclose(inputs["t"], expected["next"], atol=1e-6)


def test_the_work_of_a_pool_does_not_grow_with_its_size():
    lowered = pipeline.lower(tagger("interpreter").optimized, Variant("pooled", tuple(CARRY.items())), Options())
    plan = pipeline.plan_for(lowered, Options(threads=1))
    assert "scatter" in print_plan(plan) and "pool" in plan.module.symbols
    assert not any("pool" in str(step.work) for step in plan.steps)
