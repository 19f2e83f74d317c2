"""The PyTorch modules among the test cases, under `compile` and `accelerate`: `python -m tests.pytorch.module_cases`.

Arguments name the cases to run. All of them take some minutes, so the suite runs only the quick ones.
"""

import copy
import runpy
import sys
from unittest import mock

import torch

import lstmc.torch
from lstmc.torch import sizes
from tests.cases import CASES
from tests.pytorch.whole_models import assert_same_outputs_and_gradients

# These hold something that only PyTorch can run, around parts that `accelerate` compiles.
NOT_WHOLE = {"helper_object", "scripted", "ctc_inside", "sparse_embedding"}
# PyTorch's own float32 results are far from exact on these, so they are no oracle.
AMPLIFY_ROUNDING = {"rounding_fallback"}


def assert_as_exact_as_pytorch(ours, theirs, x):
    """Against float64, each output and gradient is within four times PyTorch's own error in float32."""

    def results(module, x):
        y = module(x)
        seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        return y, *torch.autograd.grad((y * seed).sum(), list(module.parameters()))

    exact = results(copy.deepcopy(theirs).double(), x.double())
    for found, own, expected in zip(results(ours, x), results(theirs, x), exact, strict=True):
        assert (found - expected).abs().max() <= 4 * (own - expected).abs().max()


def check(name, entry):
    """Gives the number of traces that served only the sizes of one call."""
    torch.manual_seed(0)
    module, *examples = runpy.run_path(CASES / "modules" / f"{name}.py")["build"]()
    twin = copy.deepcopy(module)
    compare = assert_as_exact_as_pytorch if name in AMPLIFY_ROUNDING else assert_same_outputs_and_gradients
    with mock.patch.object(sizes.Trace, "exact", wraps=sizes.Trace.exact) as exact:
        fast = lstmc.torch.compile(module, examples[0]) if entry == "compile" else lstmc.torch.accelerate(module)
        for inputs in examples * (2 if entry == "compile" else 3):
            compare(fast, twin, *inputs)
    return exact.call_count


if __name__ == "__main__":
    paths = [path for name in sys.argv[1:] or "*" for path in sorted(CASES.glob(f"modules/{name}.py"))]
    assert paths, f"no modules in {CASES}; set LSTMC_CASES"
    for path in paths:
        for entry in ["accelerate"] + ["compile"] * (path.stem not in NOT_WHOLE):
            count = check(path.stem, entry)
            print(f"{path.stem}, {entry}: PyTorch's outputs and gradients; {count} traces for one size", flush=True)
