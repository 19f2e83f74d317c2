"""Packed sequences as arguments and results. Their size depends on the data, so they cross a trace's border padded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


@dataclass(frozen=True)
class PaddedArgument:
    padded: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class PaddedResult:
    padded: Tensor
    like: int  # which of the packed arguments has the same lengths and order


def padded_arguments(arguments: Any) -> tuple[Any, list[PackedSequence]]:
    """Also gives the packed sequences that were among them."""
    return _converted(arguments, PackedSequence, lambda x: PaddedArgument(*pad_packed_sequence(x)))


def run_packed(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Call a function with its padded arguments packed, and pad the results that are packed as one of those is."""
    packed: list[PackedSequence] = []

    def pack(x: PaddedArgument) -> PackedSequence:
        packed.append(pack_padded_sequence(x.padded, x.lengths, enforce_sorted=False))
        return packed[-1]

    def pad(y: PackedSequence) -> Any:
        for place, x in enumerate(packed):
            if y.batch_sizes is x.batch_sizes and y.sorted_indices is x.sorted_indices:
                return PaddedResult(pad_packed_sequence(y, total_length=given[place].padded.shape[0])[0], place)
        return y

    (args, kwargs), given = _converted((args, kwargs), PaddedArgument, pack)
    return _mapped(function(*args, **kwargs), PackedSequence, pad)


def packed_results(result: Any, arguments: Sequence[PackedSequence]) -> Any:
    def pack(y: PaddedResult) -> PackedSequence:
        x = arguments[y.like]
        rows = y.padded if x.sorted_indices is None else y.padded.index_select(1, x.sorted_indices)
        return x._replace(data=rows[torch.arange(rows.shape[1]) < x.batch_sizes[:, None]])

    return _mapped(result, PaddedResult, pack)


def _converted(arguments: Any, kind: type, convert: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """Only whole arguments are converted, so a list or a dict that is given stays the caller's own."""
    args, kwargs = arguments
    if not (found := [x for x in (*args, *(x for _, x in sorted(kwargs.items()))) if isinstance(x, kind)]):
        return arguments, []
    args = tuple(convert(x) if isinstance(x, kind) else x for x in args)
    changed = {name: convert(x) for name, x in sorted(kwargs.items()) if isinstance(x, kind)}
    return (args, kwargs | changed), found


def _mapped(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    return optree.tree_map(lambda x: convert(x) if isinstance(x, kind) else x, tree, is_leaf=lambda x: type(x) is kind)
