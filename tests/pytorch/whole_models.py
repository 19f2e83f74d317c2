"""Every whole model of the benchmark through `lstmc.torch.compile`: `python -m tests.pytorch.whole_models`.

It takes about a minute, so the suite runs only two of them.
"""

import optree
import torch

import lstmc.torch
from benchmarks.whole_models import MODELS


def assert_same_outputs_and_gradients(ours, theirs, *args):
    outputs, gradients = [], []
    for module in (ours, theirs):
        outputs.append(module(*args))
        generator = torch.Generator().manual_seed(1)
        parts = [y for y in optree.tree_leaves(outputs[-1]) if y.requires_grad]
        loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in parts)
        gradients.append([x.to_dense() for x in torch.autograd.grad(loss, list(module.parameters()))])
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
    # A bias before a softmax has a gradient of zero, which is all rounding.
    floor = max(gradient.abs().max() for gradient in gradients[1]) / 100
    for found, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(max(expected.abs().max(), floor)))


def check(name):
    module, x = MODELS[name]()
    assert_same_outputs_and_gradients(lstmc.torch.compile(module, x), module, x)


if __name__ == "__main__":
    for name in MODELS:
        check(name)
        print(f"{name}: PyTorch's outputs and gradients", flush=True)
