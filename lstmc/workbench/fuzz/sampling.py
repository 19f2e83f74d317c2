"""The sequence of random modules that `lstmc.testing.modules` gives and `lstmc fuzz` tries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lstmc.ir import Module
from lstmc.passes import run
from lstmc.passes.rules.rule import Rule
from lstmc.support.arguments import checked_integer
from lstmc.workbench.fuzz.graphs import DECODING, TRAINING, random_module
from lstmc.workbench.fuzz.networks import random_network

_RARE_MOVES = (*DECODING, *TRAINING, "inert", "integral")


def samples(count: int, seed: int, rules: Sequence[Rule] = ()) -> Iterator[Module]:
    """Each module depends only on `seed` plus its index, so that it can be made again without the others.

    The patterns of `rules` are planted in them, as chance alone seldom builds a pattern of several ops.
    """
    count, seed = checked_integer("count", count), checked_integer("seed", seed)
    return (_sample(number, rules) for number in range(seed, seed + count))


def _sample(seed: int, rules: Sequence[Rule]) -> Module:
    if seed % (8 if rules else 4) == 1:
        return random_network(seed)
    module = random_module(seed, extra=_RARE_MOVES if seed % 4 == 3 else (), rules=rules)
    return run(module, "inline,fuse") if seed % 16 == 14 else module
