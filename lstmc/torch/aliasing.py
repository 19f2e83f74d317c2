"""Which tensors share memory. A translation sees only values, so what a write in place reaches is settled here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lstmc.errors import Error
from lstmc.torch.calls import Call
from lstmc.torch.trees import is_mutable_container, nodes_of, tensors_in


def copy_with_strides(x: Tensor) -> Tensor:
    """The strides decide whether `reshape` or `contiguous` gives a view. They are kept unless elements overlap."""
    if x.is_contiguous() or _overlaps_itself(x):
        return x.clone(memory_format=torch.contiguous_format)
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _overlaps_itself(x: Tensor) -> bool:
    """Whether two elements may have one address, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def refuse_shared_writes(call: Call, written: Sequence[int], read: Iterable[int]) -> None:
    """The trace has a copy for each name, so a write under one would not show under another."""
    tensors = call.tensors
    storages = {place: tensors[place].untyped_storage() for place in {*written, *read} if place < call.held_count}
    spans = [(place, x.data_ptr(), x.data_ptr() + x.nbytes()) for place, x in storages.items()]
    for place in written:
        x, start = tensors[place], storages[place].data_ptr()
        if not x.is_contiguous() and _overlaps_itself(x):
            raise Error(f"forward writes to {call.names()[place]}, whose elements share memory; clone it")
        stop = start + storages[place].nbytes()
        for other in [other for other, first, last in spans if first < stop and start < last and other != place]:
            if np.shares_memory(x.numpy(force=True), tensors[other].numpy(force=True)):
                names = " and ".join(call.names()[i] for i in sorted((place, other)))
                raise Error(f"forward writes to one tensor that is known as {names}; clone it for each")


def refuse_shared_containers(call: Call, reused: Iterable[tuple[int, int, Any]]) -> None:
    """The trace has a copy of a list or a dict for each name too."""
    counts = Counter(map(id, nodes_of(call.contents())))
    for index, table, name in reused:
        nodes = nodes_of(call.tables(index)[table][name])
        if any(counts[id(x)] > 1 for x in nodes if is_mutable_container(x)):
            known = name if isinstance(name, str) else f"argument {name}"
            raise Error(f"forward changes {known}, which has two names; give it one, or return the values")


class WriteLog(torch.overrides.TorchFunctionMode):
    """For each use of a tensor, how often its memory has been written to since the tensor was made.

    Two runs of the same code whose logs are equal have not been affected by which of their tensors are views.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.counts: list[int] = []
        self._first_versions: Any = WeakTensorKeyDictionary({x: x._version for x in inputs})

    def note(self, tree: Any) -> None:
        tensors = [x for x in tensors_in(tree) if not x.is_inference()]
        self.counts += [x._version - self._first_versions.setdefault(x, x._version) for x in tensors]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note([args, kwargs])
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("contiguous", "to", "flatten") and result is args[0]:
            result = result.view_as(result)  # with other strides it would be a new tensor
        self.note(result)
        return result


class _View(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x.shape, x.stride(), int(x.storage_offset()))

    def into(self, base: Tensor) -> Tensor:
        if self == (base.shape, base.stride(), 0):
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True)
class _Group:
    """Results that are views of one piece of memory."""

    views: dict[int, _View]  # by the result's place, with the differentiable ones last
    size: int
    base: int | None  # the place, among the results and then the inputs, of a tensor that has them all


class Sharing:
    """The memory that the results of a run in PyTorch have in common with its inputs and with one another."""

    def __init__(self, results: Sequence[Tensor], inputs: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        """The run was given `copies` of the `inputs`."""
        owners = {
            (copy.data_ptr(), copy.dtype): place
            for place, (x, copy) in enumerate(zip(inputs, copies, strict=True), len(results))
            if not (_overlaps_itself(x) or x.is_conj() or x.is_neg())
        }
        members: dict[tuple[int, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for place, x in sorted(enumerate(results), key=lambda pair: pair[1].requires_grad):
            if x.numel() and not (_overlaps_itself(x) or x.is_conj() or x.is_neg()):
                members[x.untyped_storage().data_ptr(), x.dtype][place] = x
        self._groups: list[_Group] = []
        for address, tensors in members.items():
            views, last = {place: _View.of(x) for place, x in tensors.items()}, [*tensors.values()][-1]
            size = last.untyped_storage().nbytes() // last.itemsize
            if address in owners or (len(views) > 1 and _overlap(views.values(), size)):
                whole = (
                    place
                    for place, x in tensors.items()
                    if x.numel() == size and x.is_contiguous() and x.requires_grad == last.requires_grad
                )
                self._groups.append(_Group(views, size, owners.get(address, next(whole, None))))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def restored(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The separate results of a translation, as the views that PyTorch would have given."""
        tensors = [*results, *inputs]
        for group in self._groups:
            base = results[min(group.views)].new_empty(group.size) if group.base is None else tensors[group.base]
            for place, view in group.views.items() if group.base is None else ():
                view.into(base).copy_(results[place])
            for place, view in group.views.items():
                tensors[place] = view.into(base)
        return tensors[: len(results)]


def _overlap(views: Iterable[_View], size: int) -> bool:
    counts = torch.zeros(size, dtype=torch.uint8)
    return any(view.into(counts).add_(1).max() > 1 for view in views)
