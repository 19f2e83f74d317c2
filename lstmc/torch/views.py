"""How a view is made from its parent, and what a write to the view makes of the parent."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstmc.torch.trees import mapped

aten = torch.ops.aten

SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}
_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_SELF_INVERSE = ("alias", "detach", "t", "transpose", "swapaxes", "numpy_T", "mT", "conj", "_conj", "_neg_view")


class View(NamedTuple):
    """The result of an operator, or the one at `index`, that shares the memory of its operand `source`."""

    func: Any
    args: Any
    kwargs: Any
    source: Tensor
    index: int | None  # type: ignore[assignment]
    has_autograd: bool

    def of(self, parent: Tensor) -> Tensor:
        result = self.func(*mapped(lambda x: parent if x is self.source else x, self.args), **self.kwargs)
        return result if self.index is None else result[self.index]  # type: ignore[no-any-return]

    def written(self, parent: Tensor, value: Tensor) -> Any:
        """A new tensor like `parent`, whose view holds `value`. Those in `SCATTERS` have an operator for that."""
        match name := self.func.overloadpacket.__name__:
            case "permute":
                order = [axis % parent.dim() for axis in self.args[1]]
                return value.permute(sorted(range(len(order)), key=order.__getitem__))
            case "real":
                return torch.complex(value, parent.imag)
            case "imag":
                return torch.complex(parent.real, value)
            case "view_as_real":
                return torch.complex(*value.unbind(-1))
            case "view_as_complex":
                return torch.view_as_real(value.resolve_conj())
        if name in _RESHAPES:
            return value.reshape(parent.shape)
        if name in _SELF_INVERSE:
            return self.of(value)
        positions = self.of(torch.arange(parent.numel()).reshape(parent.shape))
        return parent.flatten().index_put((positions,), value).reshape(parent.shape)
