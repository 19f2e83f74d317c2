"""Two oracles for gradients: PyTorch for elementwise functions, and finite differences for all others."""

import inspect

import numpy as np
import pytest

import lstmc

# Zero, one, every point at which a recipe changes its branch with a neighbour on each side, and both tails.
BRANCHES = [0.5, 1, 2.5, 3, 100, 2.0**28, 2.0**60]
SIZES = [1e-20, 1e-4, 0.3, 2, 20, 88, 1e30, *(point * side for point in BRANCHES for side in (0.999, 1, 1.001))]
POINTS = [0, *SIZES, *(-size for size in SIZES)]
# For each of two operands. The grid holds the origin, the axes and the diagonals.
PAIRED_POINTS = [0, 0.3, -0.3, 1, -1, 2, -2, 7.5, -7.5, 200, -200]

# The relative bound, and the absolute one. That shrinks as 1 / x, or a slope of zero would pass in any flat tail.
TOLERANCES = {"float64": (1e-10, 1e-14), "float32": (1e-4, 2e-5)}


def arity(twin):
    return len(inspect.signature(twin).parameters) if twin.__name__ == "<lambda>" else 1


def grid(twin, dtype):
    axes = [POINTS] if arity(twin) == 1 else [PAIRED_POINTS] * arity(twin)
    return [axis.ravel().astype("float32").astype(dtype) for axis in np.meshgrid(*axes)]


def slopes_of(function, operands):
    return lstmc.grad(lambda xs: function(*xs).sum())(operands)


def assert_slopes_are_pytorchs(name, found, twin, operands):
    """Wherever the function has a finite value in the operands' type, and PyTorch gives it a slope."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in operands]
    value, dtype = twin(*tensors), operands[0].dtype
    relative, absolute = TOLERANCES[dtype.name]
    absolute /= np.maximum(np.abs(operands).min(0), 1)
    for slope, right in zip(found, torch.autograd.grad(value.sum(), tensors), strict=True):
        with np.errstate(all="ignore"):
            right = right.numpy().astype(dtype)
            defined = np.isfinite(value.detach().numpy().astype(dtype)) & ~np.isnan(right)
            wrong = defined & ~np.isclose(slope, right, relative, absolute)
        assert defined.sum() > 10, name
        assert not wrong.any(), f"{name} at {[x[wrong] for x in operands]}: {slope[wrong]}, not {right[wrong]}"


# What fills the inputs of a function of arrays. Equal elements tie in every maximum, and have no variance.
FILLINGS = {
    "random": lambda normal: normal,
    "zeros": np.zeros_like,
    "ones": np.ones_like,
    "minus ones": lambda normal: -np.ones_like(normal),
    "zeros and ones": lambda normal: np.round(normal).clip(-1, 1),
    "high": lambda normal: normal + 800,
    "low": lambda normal: normal - 800,
    "spread": lambda normal: normal * 100,
}


def assert_slopes_are_differences(function, shapes, *, jumps_at=(), step=1e-6):
    """The slope along a random direction lies between the differences to either side.

    Those agree where the function is smooth. At the corner of a maximum or a norm, they span the right answers.
    """
    random = np.random.default_rng(0)
    normals, directions = ({name: random.normal(size=shape) for name, shape in shapes.items()} for _ in range(2))

    def loss(inputs):
        result = function(inputs)
        parts = result.values() if isinstance(result, dict) else result if isinstance(result, list) else [result]
        return sum((y * random.uniform(0.5, 1.5, y.shape)).sum() for y in parts)

    def both(inputs):
        value, gradients = lstmc.value_and_grad(loss)(inputs)
        return {"value": value, "slope": sum((gradients[name] * directions[name]).sum() for name in inputs)}

    module, slopes = lstmc.trace(both, normals), []
    for filling in [filling for filling in FILLINGS if filling not in jumps_at]:
        before, here, after = (
            module(*(FILLINGS[filling](x) + side * step * directions[name] for name, x in normals.items()))
            for side in (-1, 0, 1)
        )
        values = np.array([x["value"] for x in (before, here, after)])
        if np.isfinite(values).all():
            differences = np.diff(values) / step
            slack = step * (10 * abs(differences).max() + 10 + 0.01 * abs(here["value"]))
            assert differences.min() - slack <= here["slope"] <= differences.max() + slack, filling
            slopes.append(here["slope"])
    assert len(slopes) > 1 and any(slopes)
