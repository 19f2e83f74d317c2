"""Compares a compiled module with PyTorch."""

import runpy

import pytest
import torch

import lstmc.torch
from tests.cases import ABSENT, CASES


class Applied(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def built(name):
    if not CASES.is_dir():
        pytest.skip(ABSENT)
    return runpy.run_path(str(CASES / "modules" / f"{name}.py"))["build"]()


def outcome(module, args):
    results = torch.utils._pytree.tree_leaves(module(*args))
    generator = torch.Generator().manual_seed(0)
    live = [y for y in results if y.requires_grad]
    total = sum((y * torch.randn(y.shape, dtype=y.dtype, generator=generator)).real.sum() for y in live)
    leaves = [x for x in (*args, *module.parameters()) if x.requires_grad]
    return results, [y.requires_grad for y in results], torch.autograd.grad(total, leaves, materialize_grads=True)


def assert_agrees(module, *calls):
    fast = lstmc.torch.compile(module, calls[0])
    for args in calls:
        torch.testing.assert_close(outcome(fast, args), outcome(module, args), rtol=1e-4, atol=1e-4)
    return fast
