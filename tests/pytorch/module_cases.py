"""The PyTorch modules among the test cases, under `compile` and `accelerate`: `python -m tests.pytorch.module_cases`.

They take some minutes, so the suite runs only the quick ones.
"""

import copy
import runpy
from unittest import mock

import torch

import lstmc.torch
from lstmc.torch import sizes
from tests.cases import CASES
from tests.pytorch.whole_models import assert_same_outputs_and_gradients

# These hold something that only PyTorch can run, around parts that `accelerate` compiles.
NOT_WHOLE = {"helper_object", "scripted", "ctc_inside", "sparse_embedding"}


def check(name, entry):
    """Gives the number of traces that served only the sizes of one call."""
    torch.manual_seed(0)
    module, *examples = runpy.run_path(CASES / "modules" / f"{name}.py")["build"]()
    twin = copy.deepcopy(module)
    with mock.patch.object(sizes, "exact_translation", wraps=sizes.exact_translation) as exact:
        fast = lstmc.torch.compile(module, examples[0]) if entry == "compile" else lstmc.torch.accelerate(module)
        for inputs in examples * (2 if entry == "compile" else 3):
            assert_same_outputs_and_gradients(fast, twin, *inputs)
    return exact.call_count


if __name__ == "__main__":
    paths = sorted(CASES.glob("modules/*.py"))
    assert paths, f"no modules in {CASES}; set LSTMC_CASES"
    for path in paths:
        for entry in ["accelerate"] + ["compile"] * (path.stem not in NOT_WHOLE):
            count = check(path.stem, entry)
            print(f"{path.stem}, {entry}: PyTorch's outputs and gradients; {count} traces for one size", flush=True)
