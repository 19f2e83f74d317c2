"""The gradients of imported pools and norms where they are not smooth."""

import numpy as np
import pytest

import lstmc
from tests.frontend.onnx.support import model_of


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("LpPool<kernel_shape=[2]>", [[0, 0], [0.6, 0.8], [0.5**0.5] * 2]),
        ("GlobalLpPool<p=1>", [[0, 0], [1, 1], [1, 1]]),
        ("LpNormalization", [[0, 0], [4 / 125, -3 / 125], [0, 0]]),
        ("LpNormalization<p=1>", [[0, 0], [0, 0], [0, 0]]),
        ("MaxPool<kernel_shape=[2]>", [[0.5, 0.5], [0, 1], [0.5, 0.5]]),
    ],
)
def test_at_zeros_and_ties(node, expected):
    module = lstmc.load(model_of(f"(double[1, 3, 2] x) => (y) {{ y = {node}(x) }}"))
    gradient = lstmc.grad(lambda x: module(x).sum())(np.float64([[[0, 0], [3, 4], [2, 2]]]))
    np.testing.assert_allclose(gradient[0], expected, atol=1e-12)
