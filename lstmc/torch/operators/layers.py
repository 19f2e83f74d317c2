"""The operators behind the layers of `torch.nn`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import cells, normalization, pooling, reductions
from lstmc.frontend.library.cells import Cell, CellWeights
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.staging import dimensions
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder
from lstmc.torch.operators.movement import checked_positions
from lstmc.torch.operators.table import built, rule

_rescaled = built(normalization.rescaled)

_CELLS: dict[str, Callable[[Builder, CellWeights], Cell]] = {
    "lstm": cells.lstm_cell,
    "gru": cells.gru_cell,
    "rnn_tanh": cells.rnn_cell,
    "rnn_relu": partial(cells.rnn_cell, activation=Builder.relu),
}

for _name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "avg_pool1d", "avg_pool2d"):
    rule(_name)(getattr(ops, _name))
rule("max_pool1d")(ops.max_pool1d)
rule("max_pool2d")(ops.max_pool2d)
rule("max_pool2d_with_indices")(partial(ops.max_pool2d, return_indices=True))
rule("linear")(lambda x, weight, bias=None: _rescaled(x @ ops.transpose(weight), None, bias))
rule("one_hot")(lambda x, count=-1: ops.one_hot(x, count, dtype="int64"))


def _cell(mode: str, weights: Sequence[Any]) -> Cell:
    return _CELLS[mode](builder(), CellWeights(*(None if w is None else w.value for w in weights)))  # type: ignore[arg-type]


@rule("lstmc::cell")
def _step(x: Any, state: Sequence[Any], weights: Sequence[Any], mode: str) -> Any:
    return list(map(Tracer, _cell(mode, weights)(builder(), x.value, [part.value for part in state])))


@rule("lstmc::recurrent")
def _recurrent(x: Any, state: Sequence[Any], weights: Sequence[Any], mode: str, bias: bool, lengths: Any) -> Any:
    b, directions = builder(), range(state[0].shape[0])
    count = len(weights) // len(directions)
    mask = None if lengths is None else cells.step_mask(b, lengths.value, x.value)
    groups = (weights[index * count : (index + 1) * count] for index in directions)
    steppers = [_cell(mode, own if bias else [*own[:2], None, None, *own[2:]]) for own in groups]
    states = [[b.index(part.value, 0, index) for part in state] for index in directions]
    ys, *finals = cells.run_directions(b, steppers, x.value, states, mask)
    return [Tracer(b.concat(ys, -1)), *(Tracer(b.stack(parts)) for parts in finals)]


@rule("lstmc::reaching_end")
def _reaching_end(x: Any, lengths: Any) -> Any:
    b, advice = builder(), "give pad_packed_sequence the input's number of steps as total_length"
    message = f"{b.origin}: the longest sequence does not end where the padded tensor does; {advice}"
    return Tracer(b.check((ops.max(lengths) == x.shape[0]).value, x.value, "length", message))


@rule("bilinear")
def _bilinear(x: Any, y: Any, weight: Any, bias: Any = None) -> Any:
    return _rescaled(ops.einsum("...i,oij,...j->...o", x, weight, y), None, bias)


@rule("embedding")
def _embedding(
    table: Any, indices: Any, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if by_frequency or sparse:
        raise Error("gradients here are dense and unscaled; set sparse=False and scale_grad_by_freq=False")
    b = builder()
    rows = b.gather(table.value, checked_positions(indices, table.shape[0]).value)
    if padding_idx < 0:
        return Tracer(rows)
    return Tracer(b.select(b.expand_dims(b.eq(indices.value, padding_idx), -1), b.stop_gradient(rows), rows))


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [None if vector is None else built(normalization.per_channel)(vector, x) for vector in vectors]


@rule("adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d", promotes=True)
def _adaptive_average(x: Any, sizes: Sequence[Any]) -> Any:
    for axis, size in enumerate(dimensions(sizes, "a size"), -len(sizes)):
        if size == 1:
            x = ops.mean(x, axis, keepdims=True)
        elif size != x.value.shape[axis]:
            x = built(pooling.adaptive_average)(x, axis, size)
    return x


rule("adaptive_max_pool2d")(lambda x, sizes: built(pooling.adaptive_largest)(x, dimensions(sizes, "a size")))


@rule("layer_norm")
def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True) -> Any:
    return ops.layer_norm(x, shape, weight, bias, eps)


@rule("group_norm", promotes=True)
def _group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    normal = ops.reshape(built(normalization.standardized_groups)(x, groups, eps), x.shape)
    return _rescaled(normal, *_by_channel(x, weight, bias))


def _stored_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    y = built(normalization.normalized)(x, *_by_channel(x, mean, variance), eps, *_by_channel(x, weight, bias))
    return y, mean[:0], variance[:0]


@rule("_native_batch_norm_legit.no_stats", promotes=True)
def _own_batch_norm(x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    mean, variance = map(ops.ravel, built(reductions.moments)(x, (0, *range(2, x.ndim))))
    y, _, _ = _stored_batch_norm(x, weight, bias, mean, variance, momentum, eps)
    return y, mean, built(normalization.inverse_deviation)(variance, eps)


@rule("_native_batch_norm_legit_functional", promotes=True)
def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return *_stored_batch_norm(x, weight, bias, mean, variance, momentum, eps), mean, variance
    results = _own_batch_norm(x, weight, bias, True, momentum, eps)
    pairs = ((mean, results[1]), (variance, ops.var(x, (0, *range(2, x.ndim)), ddof=1)))
    return *results, *((1 - momentum) * old + momentum * ops.stop_gradient(new) for old, new in pairs)


@rule("stft.default")
def _spectrogram(
    x: Any,
    n_fft: int,
    hop: Any = None,
    length: Any = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    """`torch.stft` has done the centring already."""
    return ops.fft.stft(x, n_fft, hop, length, window, False, normalized=normalized, onesided=onesided is not False)
