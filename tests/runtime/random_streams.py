"""Random models that look a bounded way along time, from a seed: `random_stream(seed)`.

They are made of windows, strides, padding of every kind, scans, and joins of branches with different delays.
"""

from __future__ import annotations

import random

import numpy as np

from lstmc.errors import IRError
from lstmc.frontend.library import convolution, indexing, movement, ranking
from lstmc.ir import Builder, Module, TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Sizes

_WIDTH = 3


def random_stream(seed: int) -> Module:
    """Its input `x` is [2, T, 3]. Outputs whose names begin with `y` have time as axis 1, and any other has none."""
    return _Model(random.Random(seed)).module()


class _Model:
    def __init__(self, rng: random.Random) -> None:
        self.rng, self.b = rng, Builder(Sizes(unify=True))
        self.arrays = np.random.default_rng(rng.getrandbits(32))

    def module(self) -> Module:
        b, rng = self.b, self.rng
        signals = [b.input("x", TensorType((2, "T", _WIDTH)))]
        for _ in range(rng.randint(1, 4)):
            signals.append(self.move(signals[-1]))
        outputs = {"y": signals[-1]} | ({"y_early": rng.choice(signals[:-1])} if rng.random() < 0.2 else {})
        if rng.random() < 0.3 and b.sizes.assume_at_least(length := signals[-1].shape[1], 1):
            outputs["last"] = (
                b.slice(signals[-1], 1, length - 1, 1) if rng.random() < 0.5 else self.scan(signals[-1])[0]
            )
        return b.module(outputs)

    def move(self, x: Value) -> Value:
        b, rng = self.b, self.rng
        match rng.choice(["convolve", "convolve", "pad", "join", "join", "scan", "spread", "cut", "sort", "unfold"]):
            case "convolve":
                return self.convolve(
                    self.pad(x, rng.randint(0, 3), rng.randint(0, 3)), rng.randint(1, 4), rng.randint(1, 3)
                )
            case "pad":
                return self.pad(x, rng.randint(0, 3), rng.randint(0, 3))
            case "join":
                return b.add(self.same_length(x), self.same_length(x) if rng.random() < 0.5 else x)
            case "scan":
                return self.scan(x)[1]
            case "spread":
                size, stride = rng.randint(2, 5), rng.randint(2, 3)
                axis = convolution.Sliding(size, stride, before=rng.randint(0, 1), after=rng.randint(0, 1))
                y = convolution.conv_transpose(
                    b, b.swap_axes(x, 1, 2), self.weights(_WIDTH, _WIDTH, size), None, [axis]
                )
                return b.swap_axes(y, 1, 2)
            case "cut":
                return b.slice_range(x, 1, rng.randint(0, 3), rng.choice([None, -1, -2]), rng.randint(1, 2))
            case "sort":
                return indexing.take_along_axis(b, x, ranking.top_k(b, x, _WIDTH, 2), 2)
        reach = rng.randint(1, 3)
        if not b.sizes.assume_at_least(x.shape[1], reach + 1):
            raise IRError("the sequence is always too short")
        places = b.add(b.iota(x.shape[1] - reach), b.constant([[reach], [0]], "int64"))
        return b.reduce_sum(b.gather(x, places, 1), 1)

    def same_length(self, x: Value) -> Value:
        b, rng = self.b, self.rng
        before, after = rng.randint(0, 3), rng.randint(0, 3)
        if rng.random() < 0.7:
            return self.convolve(self.pad(x, before, after), before + after + 1, 1)
        stride, length = rng.randint(2, 3), b.shape(x)[1]
        coarse = self.convolve(b.pad(x, 1, before, after + -length % stride), before + after + stride, stride)
        count = dims.as_dim(coarse.shape[1])
        repeated = b.broadcast(b.expand_dims(coarse, 2), (2, count, stride, _WIDTH))
        return b.slice(b.reshape(repeated, (2, count * stride, _WIDTH)), 1, 0, length)

    def pad(self, x: Value, before: int, after: int) -> Value:
        mode = self.rng.choice(["constant", "constant", "edge", "reflect"])
        if mode == "reflect":
            self.b.sizes.assume_at_least(x.shape[1], max(before, after) + 1)
        return movement.pad(self.b, x, 1, before, after, mode, self.rng.choice([0, 0.5]))

    def convolve(self, x: Value, size: int, stride: int) -> Value:
        b = self.b
        windows = b.window(x, 1, size, stride)
        rows = b.reshape(windows, (*windows.shape[:2], size * _WIDTH))
        return b.tanh(b.add(b.matmul(rows, self.weights(size * _WIDTH, _WIDTH)), self.weights(_WIDTH)))

    def scan(self, x: Value) -> tuple[Value, Value]:
        def step(b: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            h = b.tanh(b.add(b.mul(carries[0], 0.7), b.add(rows[0], 0.1)))
            return [h], [h]

        b = self.b
        (final,), (ys,) = b.scan(step, [b.full((2, _WIDTH), self.rng.choice([0, 1]), x.dtype)], [b.swap_axes(x, 0, 1)])
        return final, b.swap_axes(ys, 0, 1)

    def weights(self, *shape: int) -> Value:
        return self.b.constant(self.arrays.standard_normal(shape) / 2, "float32")
