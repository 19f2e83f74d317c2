"""One recurrent layer with seeded weights: as an ONNX file, as PyTorch parameters, and in float64 NumPy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from lstmc.ir.types import Array

Arrays = dict[str, Array]

# For each of ONNX's gates, its position in PyTorch's order.
_ONNX_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}


@dataclass(frozen=True)
class Layer:
    """The initial state is an input, so that no contender can skip the first step's recurrent product."""

    steps: int
    batch: int
    input_size: int
    hidden: int
    cell: str = "LSTM"
    bias: bool = True
    block: tuple[int, int] = (1, 1)  # outputs by inputs
    kept: float = 1  # the share of the blocks of weights that are not zero

    def __str__(self) -> str:
        pruning = f", {self.kept:.0%} of {self.block[0]}x{self.block[1]} blocks" if self.kept < 1 else ""
        return f"T={self.steps} B={self.batch} I={self.input_size} H={self.hidden}{pruning}"

    @property
    def rows(self) -> int:
        return len(_ONNX_GATES[self.cell]) * self.hidden

    @property
    def flops(self) -> int:
        return 2 * self.steps * self.batch * self.rows * (self.input_size + self.hidden)

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "LSTM" else ("h",)

    @cached_property
    def params(self) -> Arrays:
        rng, bound = np.random.default_rng(0), self.hidden**-0.5
        shapes = {"weight_ih_l0": (self.rows, self.input_size), "weight_hh_l0": (self.rows, self.hidden)}
        params = {name: rng.uniform(-bound, bound, shape) for name, shape in shapes.items()}
        params |= {name: rng.uniform(-bound, bound, self.rows) * self.bias for name in ("bias_ih_l0", "bias_hh_l0")}
        for name, shape in shapes.items():
            params[name] *= np.kron(rng.random(np.floor_divide(shape, self.block)) < self.kept, np.ones(self.block))
        return {name: array.astype(np.float32) for name, array in params.items()}

    def inputs(self) -> Arrays:
        rng = np.random.default_rng(1)
        shapes = self._input_shapes(self.steps, self.batch)
        return {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}

    def onnx(self, *, symbolic: bool = False) -> ModelProto:
        steps, batch = ("T", "B") if symbolic else (self.steps, self.batch)
        w, r, *biases = (self._in_onnx_order(array) for array in self.params.values())
        weights = {"W": w, "R": r, "B": np.concatenate(biases)}
        outputs = {"Y": (steps, 1, batch, self.hidden)} | {f"Y_{s}": (1, batch, self.hidden) for s in self.states}
        attributes = {"hidden_size": self.hidden} | ({"linear_before_reset": 1} if self.cell == "GRU" else {})
        node = helper.make_node(self.cell, ["X", *weights, "", *self.states], list(outputs), "layer", **attributes)
        declared = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
            for shapes in (self._input_shapes(steps, batch), outputs)
        ]
        initializers = [numpy_helper.from_array(array[None], name) for name, array in weights.items()]
        graph = helper.make_graph([node], "layer", *declared, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)

    def expected(self, inputs: Arrays) -> list[Array]:
        w, r, input_bias, hidden_bias = (array.astype(np.float64) for array in self.params.values())
        h, c, ys = inputs["h"][0], inputs.get("c", inputs["h"])[0], []
        for from_x in inputs["X"] @ w.T + input_bias:
            from_h = h @ r.T + hidden_bias
            if self.cell == "LSTM":
                i, f, g, o = np.split(from_x + from_h, 4, axis=1)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            else:
                reset, update, _ = np.split(sigmoid(from_x + from_h), 3, axis=1)
                new = np.tanh(from_x[:, -self.hidden :] + reset * from_h[:, -self.hidden :])
                h = new + update * (h - new)
            ys.append(h)
        return [np.stack(ys), h, c][: 1 + len(self.states)]

    def _input_shapes(self, steps: int | str, batch: int | str) -> dict[str, tuple[int | str, ...]]:
        return {"X": (steps, batch, self.input_size)} | dict.fromkeys(self.states, (1, batch, self.hidden))

    def _in_onnx_order(self, array: Array) -> Array:
        gates = np.split(array, len(_ONNX_GATES[self.cell]))
        return np.concatenate([gates[index] for index in _ONNX_GATES[self.cell]])


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)
