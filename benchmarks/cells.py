"""Rows for the cells of examples/new_cells.py, against the same loops in PyTorch and against other spellings."""

from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import lstmc
from benchmarks.contenders import torch_mode
from benchmarks.race import Contender, Measurement, Settings, best_rounds, race
from examples import new_cells
from examples.new_cells import HEADS, Array, Cell, Params
from lstmc import ops

Shape = tuple[int, int, int]  # T, B, D


def in_torch(name: str, p: Params, x: Any) -> Any:
    """Each product with the input is made for all steps at once, as a careful user would."""
    import torch
    from torch.nn.functional import logsigmoid, softplus

    ys, (_, batch, size) = [], x.shape
    h = c = n = m = x.new_zeros(())
    if name == "slstm":
        h = x.new_zeros(batch, size)
        for gates in x @ p["w"] + p["b"]:
            z, i, f, o = torch.addmm(gates, h, p["r"]).chunk(4, -1)
            m = torch.maximum(f := logsigmoid(f) + m, i)
            i, f = torch.exp(i - m), torch.exp(f - m)
            c, n = f * c + i * torch.tanh(z), f * n + i
            ys.append(h := torch.sigmoid(o) * c / n)
        return torch.stack(ys)
    if name == "mlstm":
        q, k, v, i, f = ((x @ p[key]).unflatten(-1, (HEADS, -1, 1)) for key in "qkvif")
        for q_t, k_t, v_t, i_t, f_t in zip(q, k / (size / HEADS) ** 0.5, v, i, logsigmoid(f), strict=True):
            m = torch.maximum(kept := f_t + m, i_t)
            added, kept = torch.exp(i_t - m) * k_t, torch.exp(kept - m)
            c, n = kept * c + v_t * added.mT, kept * n + added
            ys.append(c @ q_t / torch.maximum((n * q_t).sum(-2, keepdim=True).abs(), torch.exp(-m)))
        return torch.sigmoid(x @ p["o"]) * torch.stack(ys).reshape(x.shape)
    if name == "min_gru":
        for z, candidate in zip(torch.sigmoid(x @ p["z"]), x @ p["h"], strict=True):
            ys.append(h := (1 - z) * h + z * candidate)
        return torch.stack(ys)
    a, deltas = -torch.exp(p["log_a"]).T, softplus(x @ p["delta"])
    for delta, drive, b_t, c_t in zip(deltas, deltas * x, x @ p["b"], x @ p["c"], strict=True):
        h = torch.exp(delta[..., None] * a) * h + drive[..., None] * b_t[:, None]
        ys.append((h * c_t[:, None]).sum(-1))
    return torch.stack(ys) + x * p["skip"]


def torch_gradients(name: str, params: Params, x: Array, dtype: str = "float32") -> list[Array]:
    """The loss sum(y**2) / B, and its gradients for the parameters and the input."""
    import torch

    *leaves, given = (torch.from_numpy(a.astype(dtype, copy=False)).requires_grad_() for a in (*params.values(), x))
    value = in_torch(name, dict(zip(params, leaves, strict=True)), given).square().sum() / x.shape[1]
    return [value.detach().numpy(), *(g.numpy() for g in torch.autograd.grad(value, [*leaves, given]))]


def gradients(cell: Cell) -> Any:
    """As `torch_gradients`, compiled."""

    def flattened(params: Params, x: Array) -> list[Array]:
        both = lstmc.value_and_grad(lambda params, x: ops.sum(cell(params, x) ** 2) / x.shape[1], (0, 1))
        value, (by_params, by_x) = both(params, x)
        return [value, *by_params.values(), by_x]

    return lstmc.jit(flattened, threads=1)


def arguments(name: str, shape: Shape) -> tuple[Params, Array]:
    return new_cells.init(name, shape[2]), np.random.default_rng(1).uniform(-1, 1, shape).astype("float32")


def training(name: str, shape: Shape, settings: Settings) -> Measurement:
    given, mode = arguments(name, shape), partial(torch_mode, 1, inference=False)
    ours = Contender(partial(gradients(new_cells.CELLS[name]), *given))
    peer = Contender(partial(torch_gradients, name, *given), context=mode)
    with mode():
        expected = torch_gradients(name, *given, "float64")
    return race(settings, ours, {"torch": lambda: peer} if "torch" in settings.peers else {}, expected)


def mamba_in_the_step(p: Params, x: Array) -> Array:
    def step(h: Array, inputs: Any) -> Any:
        delta, drive, b, c = inputs
        h = ops.exp(delta[:, None] * a) * h + drive[:, None] * b[..., None]
        return h, (h * c[..., None]).sum(1)

    a, deltas = -ops.exp(p["log_a"]), ops.softplus(x @ p["delta"])
    start = ops.zeros((x.shape[1], *a.shape), x.dtype)
    return ops.scan(step, start, (deltas, deltas * x, x @ p["b"], x @ p["c"]))[1] + x * p["skip"]


def mamba_as_its_reference(p: Params, x: Array) -> Array:
    """With the batch first and the states last."""

    def step(h: Array, inputs: Any) -> Any:
        h = inputs[0] * h + inputs[1]
        return h, ops.einsum("bdn,bn->bd", h, inputs[2])

    u = x.swapaxes(0, 1)
    delta = ops.softplus(u @ p["delta"])
    decays = ops.exp(ops.einsum("bld,dn->bldn", delta, -ops.exp(p["log_a"].T)))
    drives = ops.einsum("bld,bln,bld->bldn", delta, u @ p["b"], u)
    rows = [part.swapaxes(0, 1) for part in (decays, drives, u @ p["c"])]
    return ops.scan(step, ops.zeros(rows[0].shape[1:], x.dtype), rows)[1] + x * p["skip"]


def _mlstm(outer: Any, read: Any, p: Params, x: Array) -> Array:
    def step(state: Any, inputs: Any) -> Any:
        (c, n, m), (q, k, v, i, f) = state, inputs
        i, f, m = new_cells.stabilised(i, f, m)
        c, n = f[..., None] * c + outer(i * k, v), f * n + i * k
        return (c, n, m), read(c, q) / ops.maximum(abs(ops.sum(n * q, -1, keepdims=True)), ops.exp(-m))

    q, k, v, i, f = ((x @ p[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkvif")
    start = ops.zeros((*k.shape[1:], v.shape[-1]), x.dtype), ops.zeros_like(k[0]), ops.zeros_like(i[0])
    h = ops.scan(step, start, (q, k * k.shape[-1] ** -0.5, v, i, ops.log_sigmoid(f)))[1]
    return ops.sigmoid(x @ p["o"]) * h.reshape(x.shape)


def _by_broadcast(p: Params, x: Array) -> Array:
    return _mlstm(lambda k, v: k[..., None] * v[:, :, None], lambda c, q: (c * q[..., None]).sum(2), p, x)


def _by_matmul(p: Params, x: Array) -> Array:
    return _mlstm(lambda k, v: k[..., None] @ v[:, :, None], lambda c, q: (q[:, :, None] @ c)[:, :, 0], p, x)


def _transposed(p: Params, x: Array) -> Array:
    return _mlstm(lambda k, v: v[..., None] @ k[:, :, None], lambda c, q: (c @ q[..., None])[..., 0], p, x)


SPELLINGS: dict[str, dict[str, Cell]] = {
    "mamba": {"einsum": new_cells.mamba, "in the step": mamba_in_the_step, "reference": mamba_as_its_reference},
    "mlstm": {"einsum": new_cells.mlstm, "broadcast": _by_broadcast, "matmul": _by_matmul, "transposed": _transposed},
}


def spellings(name: str, shape: Shape, settings: Settings) -> Measurement:
    """The slowest way to write a cell, over the fastest."""
    given = arguments(name, shape)
    ways = {f"lstmc, {way}": Contender(partial(gradients(cell), *given)) for way, cell in SPELLINGS[name].items()}
    expected = gradients(new_cells.CELLS[name])(*given)
    for way in ways.values():
        way.check(expected, 1e-4)
    seconds = best_rounds(ways, settings.seconds, settle=False)
    return Measurement(max(seconds.values()) / min(seconds.values()), seconds)


def _chunked_and_whole(name: str, shape: Shape) -> tuple[Any, Any]:
    given = arguments(name, shape)
    with mock.patch("lstmc.passes.autodiff.reverse_mode.chunk_steps", return_value=None):
        whole = gradients(new_cells.CELLS[name]).inspect(*given)
    return gradients(new_cells.CELLS[name]).inspect(*given), whole


def long_memory(name: str, shape: Shape, _: Settings) -> Measurement:
    """Against the states alone. A gradient without chunks keeps several tensors of that size, which would flatter."""
    steps, batch, size = shape
    state = size * {"mlstm": size // HEADS, "mamba": new_cells.STATES}[name]
    ours = gradients(new_cells.CELLS[name]).inspect(*arguments(name, shape)).workspace_bytes
    whole = steps * batch * state * np.dtype("float32").itemsize
    return Measurement(ours / whole, notes=[f"{ours / 1e6:.0f} MB, against {whole / 1e6:.0f} MB"])


def long_time(name: str, shape: Shape, settings: Settings) -> Measurement:
    ours, whole = (
        Contender(partial(x.model.run, x.inputs), lambda found: list(found.values()))
        for x in _chunked_and_whole(name, shape)
    )
    measurement = race(settings, ours, {"lstmc, every step kept": lambda: whole}, whole.arrays(whole.call()))
    return replace(measurement, figure=measurement.figure and 1 / measurement.figure)
