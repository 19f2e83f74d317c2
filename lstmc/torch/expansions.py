"""PyTorch's operators in terms of its other operators, for those that have no rule here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lstmc.torch.trees import mapped, tensors_in

aten = torch.ops.aten


@functools.cache
def expansion(func: Any) -> Callable[..., Any] | None:
    """It takes the operator's arguments, and may give `NotImplemented`."""
    if own := _OWN.get(func):
        return own
    if func._can_decompose():
        return func.decompose  # type: ignore[no-any-return]
    if func.namespace not in ("aten", "lstmc"):
        return functools.partial(_python_kernel, func)
    if torch.Tag.view_copy in func.tags and (
        view := getattr(aten, func.overloadpacket.__name__[: -len("_copy")], None)
    ):
        return lambda *args, **kwargs: mapped(Tensor.clone, view(*args, **kwargs))
    if not (formula := _formulas().get(func)) or func.is_view:
        return formula
    # A formula may give one of its operands, which a later write to the result must not reach.
    return lambda *args, **kwargs: mapped(Tensor.clone, formula(*args, **kwargs))


def _python_kernel(func: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator from `torch.library`. Its autograd kernel is a `Function`, which then calls the other one."""

    def has_kernel(*keys: str) -> bool:
        return any(f"{func.namespace}/{func._name.partition('::')[2]}/{key}" in torch.library._impls for key in keys)

    if not has_kernel("CPU", "CompositeExplicitAutograd"):
        return NotImplemented
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([args, kwargs])):
        if not has_kernel("Autograd"):
            return NotImplemented
        keys = keys.add(torch.DispatchKey.Python).add(torch.DispatchKey.AutogradCPU)
    return func.redispatch(keys, *args, **kwargs)


@functools.cache
def _formulas() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()


@functools.cache
def without_write(func: Any) -> Any:
    """For an operator that works in place or takes `out=`, the one that gives a new tensor in its place, if any."""
    if not func._schema.is_mutable or func.namespace != "aten":
        return None
    if func is aten.bernoulli_.float:
        return lambda x, p=0.5, **options: aten.bernoulli.p(x, p, **options)
    name, operands = func.overloadpacket.__name__, _operands(func)
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packets = [getattr(aten, x) for x in (f"{stem}_functional", stem) if hasattr(aten, x)]
    if stem == name and len(operands) == len(func._schema.arguments):
        return None
    overloads = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    return next((x for x in overloads if not x._schema.is_mutable and _operands(x) == operands), None)


def _operands(func: Any) -> list[str]:
    return [str(x.type) for x in func._schema.arguments if not x.is_out]


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: float) -> Any:
    """Its schema does not tell that it writes to the running statistics."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *settings)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, *settings
    )
    if training:
        mean.copy_(new_mean.detach())
        variance.copy_(new_variance.detach())
    return tuple(results)


def _bilinear(x: Tensor, *settings: Any) -> Any:
    if not x.is_floating_point():
        raise NotImplementedError("PyTorch interpolates integers in fixed point; convert them to floats")
    return aten.upsample_bilinear2d.vec.decompose(x, *settings)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten.upsample_bilinear2d.vec: _bilinear,
    aten.dropout.default: lambda x, rate, training: aten.native_dropout(x, rate, True)[0] if rate and training else x,
    aten.zero.default: torch.zeros_like,
}
