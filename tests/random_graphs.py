"""The fuzzer's modules, each with inputs for it."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from lstmc.ir import Module
from lstmc.ir.shapes import dims
from lstmc.workbench.fuzz.graphs import random_module
from lstmc.workbench.fuzz.networks import random_network
from lstmc.workbench.fuzz.operands import SYMBOL_VALUES, random_array


@dataclass(frozen=True)
class RandomGraph:
    module: Module
    seed: int

    @functools.cached_property
    def calls(self):
        """Inputs for one call, or for several at different sizes."""
        return random_calls(self.module, self.seed)


def random_graph(seed, **options):
    return RandomGraph(random_module(seed, **options), seed)


def random_loops(seed):
    return RandomGraph(random_network(seed), seed)


def random_calls(module, seed):
    rng = np.random.default_rng(seed)
    choices = [
        dict(zip(module.symbols, values, strict=True))
        for values in itertools.product(SYMBOL_VALUES, repeat=len(module.symbols))
    ]
    allowed = [sizes for sizes in choices if all(fact.holds(sizes) for fact in module.entry_constraints)]
    return [
        {
            name: random_array(rng, [dims.evaluate(size, allowed[index]) for size in tensor.shape], tensor.dtype, 0.02)
            for name, tensor in module.inputs.items()
        }
        for index in rng.permutation(len(allowed))[:3]
    ]
