"""What the tests of fusion, the loop passes and differentiation share."""

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, TensorType
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.shapes import dims
from lstmc.passes.cleanup.dce import dce


def build(program, dtype="float64", **shapes):
    """The module of `program(builder, *inputs)`. A TensorType may stand in place of a shape."""
    b = Builder()
    types = {name: s if isinstance(s, TensorType) else TensorType(s, dtype) for name, s in shapes.items()}
    results = program(b, *(b.input(name, tensor) for name, tensor in types.items()))
    results = results if isinstance(results, list | tuple) else [results]
    return b.module({f"y{index}": result for index, result in enumerate(results)})


def random_inputs(module, seed=0, **sizes):
    rng = np.random.default_rng(seed)
    sizes = {"T": 4, "B": 2, **sizes}

    def array(tensor):
        shape = [dims.evaluate(dim, sizes) for dim in tensor.shape]
        if tensor.dtype.kind in "iub":
            return rng.integers(0, 2 if tensor.dtype == bool else 3, shape).astype(tensor.dtype)
        return rng.uniform(-1, 1, shape).astype(tensor.dtype)

    return {name: array(tensor) for name, tensor in module.inputs.items()}


def applied(a_pass, module, tolerance=1e-12):
    """The pass's output without dead code, checked against its input at zero, one and several steps."""
    after = a_pass(module)
    verify_module(after)
    assert (after.inputs, after.outputs, after.constraints) == (module.inputs, module.outputs, module.constraints)
    for steps in (0, 1, 4) if "T" in module.symbols else (4,):
        inputs = random_inputs(module, T=steps)
        found = interpret(after, inputs)
        for name, expected in interpret(module, inputs).items():
            np.testing.assert_allclose(found[name], expected, rtol=tolerance, atol=tolerance, err_msg=name)
    return dce(after)


def outline(function):
    """The ops of a function as text, with bodies in brackets and without constants."""
    function = getattr(function, "main", function)
    nodes = (node for node in function.nodes if node.op != "constant")
    return " ".join(node.op.name + (f"[{outline(node.body)}]" if node.body else "") for node in nodes)


def scans(module):
    return [node for node in module.walk() if node.op == "scan"]
