"""Finds what `forward` leaves outside its modules, such as recorded activations or a count of its calls."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lstmc.errors import Error
from lstmc.torch.calls import Call
from lstmc.torch.courses import Axis
from lstmc.torch.origins import current_line
from lstmc.torch.reads import Reads
from lstmc.torch.sizes import resized, runs, tracing
from lstmc.torch.trees import tensors_in
from lstmc.torch.watching import AfterEachCall


def refuse_changes(call: Call, sizes: Mapping[Axis, int]) -> None:
    """A first run may fill caches. What a second one still changes, every call would."""
    runs(call, sizes)
    Reads(call).refuse_changes(lambda: runs(call, sizes))


def refuse_escapes(call: Call, sizes: Mapping[Axis, int]) -> None:
    """Native code would never store them again, so their reader would get those of an earlier call."""
    lines: Any = WeakTensorKeyDictionary()
    # Tracing explains a failure better.
    with contextlib.suppress(Exception), tracing():
        _run(call, resized(call.tensors, sizes), lines)
    for generation in (0, 2):  # a cycle may be all that holds them, and a full collection is slow
        if lines:
            gc.collect(generation)
    for line in lines.values():
        raise Error(
            f"{line}: a hook or other code keeps a tensor outside the module, where compiled calls would not renew it; "
            "return it, assign it to an attribute of a module, or call the original module while recording"
        )


def _run(call: Call, tensors: Sequence[Tensor], lines: Any) -> None:
    """Note where each tensor that depends on the call's is made. A cache of tables or masks holds none of them."""

    def follow(function: Any, arguments: Any, result: Any) -> Any:
        if any(x in lines for x in tensors_in(arguments)):
            lines.update({y: current_line() for y in tensors_in(result)})
        return result

    lines.update(dict.fromkeys(tensors, "forward"))
    with torch.no_grad(), AfterEachCall(follow):
        call.run(tensors)
