"""Resize picks the elements that ONNX Runtime picks, where a position is all but a whole number or a half."""

import itertools

import numpy as np
import pytest

import lstmc
from tests.frontend.onnx.support import model_of, normal, runtime_outputs

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = [0.1, 0.2, 0.3, 1 / 3, 0.4, 0.7, 0.9, 1.1, 1.2, 1.5, 1.6, 10 / 3]


def resizing(length, settings, operands, opset=19):
    """One output for each setting and each operand, which is a float scale or an integer size."""
    weights = {
        f"s{i}": np.array([1, s], "float32" if isinstance(s, float) else "int64") for i, s in enumerate(operands)
    }
    pairs = itertools.product(settings, weights.items())
    calls = [f"Resize<{setting}>(x, , {', ' * (s.dtype == 'int64')}{name})" for setting, (name, s) in pairs]
    nodes = " ".join(f"y{i} = {call}" for i, call in enumerate(calls))
    outputs = ", ".join(f"y{i}" for i in range(len(calls)))
    return model_of(f"(float[1, {length}] x) => ({outputs}) {{ {nodes} }}", opset, **weights)


def assert_same(model, lengths, atol=0, **options):
    compiled = lstmc.compile(model, **{"backend": "interpreter", **options})
    for length in lengths:
        inputs = {"x": normal(1, length)}
        results = zip(model.graph.node, compiled.run(inputs).values(), runtime_outputs(model, inputs), strict=True)
        for node, found, expected in results:
            np.testing.assert_allclose(found, expected, rtol=0, atol=atol, strict=True, err_msg=f"{length}: {node}")


def nearest(coordinates, rounding):
    return f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_nearest_at_every_length(coordinates):
    model = resizing("T", [nearest(coordinates, rounding) for rounding in ROUNDINGS], [*SCALES, 1, 6, 14, 44])
    assert_same(model, [1, 4, 10, 14, 20, 30, 999])


@pytest.mark.parametrize("precision", [None, "float16"])
def test_native_code_rounds_positions_alike(precision):
    model = resizing("T", map(nearest, COORDINATES, [*ROUNDINGS, "floor"]), [0.2, 1.6, 14])
    assert_same(model, [4, 30, 5000], atol=4e-3 if precision else 0, backend="llvm", precision=precision)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation_of_long_signals(mode):
    settings = [f'mode="{mode}", coordinate_transformation_mode="{coordinates}"' for coordinates in COORDINATES]
    assert_same(resizing("T", settings, [0.3, 1.2, 14]), [4, 30, 9000], atol=1e-5)


def test_a_long_hop_shrinks_a_symbolic_length():
    settings = ['mode="linear"', nearest("asymmetric", "floor")]
    assert_same(resizing("T", settings, [1 / 300, 1 / 512, 3 / 1000]), [512, 599, 600, 1000, 42600], atol=1e-5)


def test_a_fifth_takes_every_fifth_element(backend):
    model = lstmc.compile(resizing(30, [nearest("asymmetric", "floor")], [0.2]), backend=backend)
    assert model.run({"x": [list(range(30))]})["y0"].tolist() == [[0, 5, 10, 15, 20, 25]]


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_older_opsets(op, opset):
    assert_same(model_of(f"(float[1, T] x) => (y) {{ y = {op}(x, s) }}", opset, s=np.float32([1, 1.6])), [1, 5, 30])


def test_a_length_that_no_expression_follows_must_be_fixed():
    settings = [nearest("asymmetric", "floor")]
    with pytest.raises(lstmc.Error, match=r"scaled by 1\.3.*--shape"):
        lstmc.load(resizing("T", settings, [1.3]))
    for length in (10, 90):
        assert_same(resizing(length, settings, [1.3, 2**0.5]), [length])
