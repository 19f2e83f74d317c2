"""Damage to model files. LSTMC_TEST_EFFORT multiplies the number of trials."""

import copy
import os
import random
import warnings

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.workbench.verify.random_inputs import random_inputs

EFFORT = int(os.environ.get("LSTMC_TEST_EFFORT", "1"))
ODD_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    2,
    3,
    2**31 - 1,
    10**400,
    1e39,
    0.5,
    "",
    "x",
    "\ud800",
    [],
    {},
    [[]],
    [1],
    [None, 1],
]


def _places(item):
    """A long list of numbers counts as its first few."""
    keys = list(item) if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else []
    for key in keys if not keys or isinstance(item, dict) or not isinstance(item[0], float) else keys[:1]:
        yield item, key
        if not str(key).endswith(("initializer", "build_config", "dtype")):
            yield from _places(item[key])


def mutated_json(content, seed):
    """One value is deleted, or replaced by an odd one or by another from the file."""
    rng, content = random.Random(seed), copy.deepcopy(content)
    (owner, key), (source, other) = rng.choices(list(_places(content)), k=2)
    if rng.random() < 0.15:
        del owner[key]
    else:
        owner[key] = copy.deepcopy(rng.choice(ODD_VALUES) if rng.random() < 0.75 else source[other])
    return content


def mutated_bytes(content, seed):
    rng, content = random.Random(seed), bytearray(content)
    for place in rng.sample([index for index, byte in enumerate(content) if byte], rng.choice([1, 2, 8])):
        content[place] = rng.choice([0, 255, rng.randrange(256)])
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.05 else content)


def loads(path):
    """Whether the file gives a result. Any failure but an lstmc.Error goes on to the test."""
    try:
        with warnings.catch_warnings(action="error"):
            module = lstmc.load(path)
        sizes = [n for node in module.walk() for x in node.results for n in x.shape if isinstance(n, int)]
        if max(sizes, default=0) < 10_000:
            interpret(module, random_inputs(module, 0, None))
    except lstmc.Error:
        return False
    return True
