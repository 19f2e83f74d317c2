"""ONNX's LSTM, GRU and RNN operators, over IR values. The onnx package is not needed for them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lstmc.errors import IRError, suggestion
from lstmc.frontend.library import activations, cells, logarithms
from lstmc.frontend.library.cells import Activation, CellWeights
from lstmc.frontend.library.settings import Settings, numbers
from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import is_float, shape_text

_SHARED = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout")
ATTRIBUTES = {"LSTM": (*_SHARED, "input_forget"), "GRU": (*_SHARED, "linear_before_reset"), "RNN": _SHARED}

# Where each of the cell's gates lies in ONNX's order, which is i, o, f, c for an LSTM and z, r, h for a GRU.
GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_PEEPHOLE_ORDER = (0, 2, 1)

_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# Each function with the defaults of the alpha and beta that it takes. None means that there is no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float | None, ...]]] = {
    "relu": (Builder.relu, ()),
    "tanh": (Builder.tanh, ()),
    "sigmoid": (Builder.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (logarithms.softplus, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (activations.thresholded_relu, (1.0,)),
    "elu": (activations.elu, (1.0,)),
    "affine": (activations.affine, (1.0, 0.0)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "scaledtanh": (activations.scaled_tanh, (None, None)),
}


def recurrent_operator(
    b: Builder,
    kind: str,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    *,
    state_outputs: Sequence[Collection[str]] = ((), ()),
    products: Callable[[CellWeights, int], Sequence[Activation]] | None = None,
) -> list[Value]:
    """(X, W, R, B, sequence_lens, initial_h, initial_c, P) -> (Y, Y_h, Y_c), the cell parts for an LSTM only.

    `kind` is "LSTM", "GRU" or "RNN". Optional inputs may be None or left off. An empty sequence gives a zero
    state, unless the caller carries one of the module outputs that `state_outputs` names for Y_h and for Y_c.
    For an LSTM, `products(weights, direction)` may give the two products, and W and R may then be of any type.
    """
    if unknown := [name for name in attributes if name not in ATTRIBUTES[kind]]:
        raise IRError(f"{kind} has no attribute {unknown[0]!r}{suggestion(unknown[0], ATTRIBUTES[kind])}")
    settings = Settings(dict(attributes))
    padded = [*inputs, *[None] * (8 - len(inputs))]
    x, w, r, bias, lengths, initial_h, initial_c, peepholes = padded
    if not (x and w and r):
        raise IRError(f"{kind} needs the inputs X, W and R")
    if not is_float(x.dtype) or x.rank != 3 or r.rank != 3:
        raise IRError(f"X and R must be floats with three axes, but are {x.type} and {r.type}")
    reverses = _REVERSED[settings.choice("direction", _REVERSED, "forward")]
    batch_first = settings.choice("layout", (0, 1), 0)
    x = b.swap_axes(x, 0, 1) if batch_first else x
    (steps, batch, features), directions = b.shape(x), len(reverses)
    units = settings.count("hidden_size", least=0) if "hidden_size" in settings else b.shape(r)[2]
    rows = cells.GATES[kind] * units
    state_shape = (batch, directions, units) if batch_first else (directions, batch, units)
    for name, value, shape in (
        ("R", r, (directions, rows, units)),
        ("W", w, (directions, rows, features)),
        ("B", bias, (directions, 2 * rows)),
        ("initial_h", initial_h, state_shape),
        ("initial_c", initial_c, state_shape),
        ("P", peepholes, (directions, 3 * units)),
    ):
        dtype = value.dtype if value and products and name in "WR" else x.dtype
        if value and not (value.dtype == dtype and b.sizes.match_shapes(b.shape(value), shape)):
            raise IRError(
                f"{name} is {value.type}, but must be {dtype}{shape_text(shape)} for an input size of {features}, "
                f"a hidden_size of {units} and {directions} direction{'s' * (directions > 1)}"
            )

    mask = cells.step_mask(b, lengths, x, "sequence_lens") if lengths else None
    initial = [initial_h, initial_c] if kind == "LSTM" else [initial_h]
    steppers, states = [], []
    for index, functions in enumerate(_activations(kind, settings, directions)):
        weights = direction_weights(b, kind, index, w, r, bias, peepholes)
        options = {"products": products(weights, index)} if products else {}
        steppers.append(cells.CELLS[kind](b, weights, **_cell_options(kind, settings, functions), **options))
        states.append([b.index(s, batch_first, index) if s else b.full((batch, units), 0, x.dtype) for s in initial])
    ys, *last = cells.run_directions(b, steppers, x, states, mask, reverses)

    y = b.stack(ys, 1)
    results = [b.move_axis(y, 2, 0) if batch_first else y]
    for finals, given, outputs in zip(last, initial, state_outputs, strict=False):
        if given:
            finals = [_zero_if_empty(b, final, steps, lengths, outputs) for final in finals]
        results.append(b.stack(finals, batch_first))
    return [b.cast(result, x.dtype) for result in results]


def name_carried_outputs(module: Module) -> Module:
    """Give each `carried` node the outputs that its state reaches with no computation on the way."""
    if not any(node.op is ops.CARRIED for node in module.main.nodes):
        return module
    reached: dict[Value, set[str]] = defaultdict(set)
    for name, result in zip(module.output_names, module.main.results, strict=True):
        reached[result].add(name)
    for node in reversed(module.main.nodes):
        moves = node.op.kind in (Kind.VIEW, Kind.CONCATENATION, Kind.INDEXING)
        # The `carried` node itself is behind the `or` in the condition of a `select`.
        if (moves or node.op in (ops.CAST, ops.SELECT, ops.OR)) and node.result in reached:
            for operand in node.operands:
                reached[operand] |= reached[node.result]

    def rule(b: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op is not ops.CARRIED:
            return None
        outputs = sorted(reached[node.result])
        return b.apply(ops.CARRIED, outputs=outputs) if outputs else b.constant(False)

    return rewrite(module, rule)


def _zero_if_empty(b: Builder, state: Value, steps: Dim, lengths: Value | None, outputs: Collection[str]) -> Value:
    if not lengths and b.sizes.at_least(steps, 1):
        return state
    keep = b.gt(b.expand_dims(lengths, 1) if lengths else b.dim(steps), 0)
    if outputs:
        keep = b.or_(keep, b.apply(ops.CARRIED, outputs=sorted(outputs)))
    return b.select(keep, state, 0)


def direction_weights(
    b: Builder, kind: str, direction: int, w: Value, r: Value, bias: Value | None, peepholes: Value | None = None
) -> CellWeights:
    """Take one direction's weights out of ONNX's layout."""

    def reordered(x: Value, order: Sequence[int] = GATE_ORDER[kind]) -> Value:
        return cells.reordered_gates(b, x, order)

    biases = [reordered(half) for half in b.split(b.index(bias, 0, direction), 0, 2)] if bias else []
    return CellWeights(
        reordered(b.index(w, 0, direction)),
        reordered(b.index(r, 0, direction)),
        *biases,
        **({"peepholes": reordered(b.index(peepholes, 0, direction), _PEEPHOLE_ORDER)} if peepholes else {}),
    )


def _cell_options(kind: str, settings: Settings, functions: list[Activation]) -> dict[str, Any]:
    limit = math.inf if settings.any("clip", math.inf) == math.inf else settings.number("clip")
    if limit <= 0:
        raise IRError(f"clip must be above zero, but is {limit}; leave it out for no clipping")

    def clipped(function: Activation) -> Activation:
        return function if limit == math.inf else lambda b, x: function(b, b.clip(x, -limit, limit))

    if kind == "RNN":
        return {"activation": clipped(functions[0])}
    gates = {"gate": clipped(functions[0]), "candidate": clipped(functions[1])}
    if kind == "GRU":
        return {**gates, "reset_after": settings.number("linear_before_reset", 0) != 0}
    return {**gates, "output": functions[2], "coupled": settings.number("input_forget", 0) != 0}


def _activations(kind: str, settings: Settings, directions: int) -> list[list[Activation]]:
    """The functions of each direction. Alphas and betas go, in order, to the functions that take one."""
    each = len(_DEFAULT_ACTIVATIONS[kind])
    names = settings.get("activations", list, []) or _DEFAULT_ACTIVATIONS[kind] * directions
    # The default in ONNX's own schema for RNN lists two, whatever the direction.
    if len(names) != each * directions and (kind, len(names)) != ("RNN", 2):
        raise IRError(f"activations must list {each} for each of {directions} directions, but lists {len(names)}")
    keys = ("activation_alpha", "activation_beta")
    supplies = [map(float, numbers(settings.get(key, list, []), key, float).flat) for key in keys]

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise IRError(f"the activation {name!r} is unknown; use one of {', '.join(_ACTIVATIONS)}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        if None in parameters:
            raise IRError(f"the activation {name} has no defaults; give activation_alpha and activation_beta")
        return lambda b, x: function(b, x, *parameters)

    functions = [bound(str(name)) for name in names]
    return [functions[index * each : (index + 1) * each] for index in range(directions)]
