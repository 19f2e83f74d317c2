"""Recurrent layers, and the layers that wrap others along time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmc.errors import Error, within
from lstmc.frontend.keras.activations import activation
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds, call, tensors_in
from lstmc.frontend.keras.convolutions import channel_axis, kernel, kernel_axes
from lstmc.frontend.keras.description import CELLS, CONVOLUTIONAL, CUDNN, RECURRENT
from lstmc.frontend.keras.noise import rate_of
from lstmc.frontend.library import cells, convolution, reductions
from lstmc.frontend.library.cells import Activation, Cell, CellWeights
from lstmc.frontend.library.convolution import Sliding
from lstmc.ir import Builder, TensorType, Value
from lstmc.ir.shapes.dims import Dim, Shape

# From this version, recurrent layers, Bidirectional and TimeDistributed pass no mask on to the next layer.
_MASKS_END = (3, 16)
_CELL_SETTINGS = "activation use_bias recurrent_initializer"
_CELL_WEIGHTS = "kernel recurrent_kernel bias"


def _cell(c: LayerCall, step: Shape) -> tuple[Cell, list[Shape]]:
    """Make the cell that a layer or a cell describes, and give the shapes of its states. No shape has the batch."""
    c.config.skip("unit_forget_bias", "implementation", "use_cudnn")
    if rate_of(c, "dropout") + rate_of(c, "recurrent_dropout"):
        raise Error(
            "its own dropout is not supported with training=True, as its draws depend on the kernel that Keras picks; "
            "call Dropout layers around it with training=True instead"
        )
    if c.layer.kind in CONVOLUTIONAL:
        return _convolutional_cell(c, step)
    b, kind = c.b, c.layer.kind.removesuffix("Cell").removeprefix("Simple").removeprefix("CuDNN")
    units, candidate, is_cudnn = c.config.count("units"), activation(c, default="tanh"), c.layer.kind in CUDNN
    width, reset_after = cells.GATES[kind] * units, kind == "GRU" and c.config.get("reset_after", bool, is_cudnn)
    kernels = [c.weight("kernel", *step, width), c.weight("recurrent_kernel", units, width)]
    if is_cudnn:
        kernels = [_from_cudnn(b, matrix, units) for matrix in kernels]
        bias: Value | None = b.reshape(c.weight("bias", 2 * width), (2, width))
    else:
        bias = c.optional_weight("bias", "use_bias", *[2] * reset_after, width)
    weights = cells.keras_weights(b, kind, kernels[0], kernels[1], bias)
    if kind == "RNN":
        return cells.rnn_cell(b, weights, activation=candidate), [(units,)]
    gate = activation(c, "recurrent_activation", "sigmoid")
    if kind == "GRU":
        return cells.gru_cell(b, weights, gate=gate, candidate=candidate, reset_after=reset_after), [(units,)]
    return cells.lstm_cell(b, weights, gate=gate, candidate=candidate, output=candidate), [(units,)] * 2


def _from_cudnn(b: Builder, matrix: Value, units: int) -> Value:
    """cuDNN reads the elements of each gate's [inputs, units] block as a matrix of [units, inputs]."""
    inputs, width = matrix.shape
    gates = b.swap_axes(b.reshape(matrix, (inputs, width // units, units)), 0, 1)
    return b.transpose(b.reshape(gates, (width, inputs)))


def _convolutional_cell(c: LayerCall, step: Shape) -> tuple[Cell, list[Shape]]:
    """Make an LSTM cell whose products are convolutions. The gates lie along the last axis, as the cell needs."""
    filters, place = c.config.count("filters"), channel_axis(c)
    channels, lengths = (step[-1], step[:-1]) if place == -1 else (step[0], step[1:])
    axes = kernel_axes(c, lengths)
    recurrent_axes = [Sliding(axis.size).centred(axis.size - 1) for axis in axes]
    weights = CellWeights(
        kernel(c, "kernel", axes, channels, 4 * filters),
        kernel(c, "recurrent_kernel", axes, filters, 4 * filters),
        c.optional_weight("bias", "use_bias", 4 * filters),
    )

    def product(weight: Value, axes: Sequence[Sliding]) -> Activation:
        return lambda b, x: b.move_axis(convolution.conv(b, b.move_axis(x, -1, 1), weight, None, axes), 1, -1)

    products = product(weights.input, axes), product(weights.hidden, recurrent_axes)
    gate, candidate = activation(c, "recurrent_activation"), activation(c)
    cell = cells.lstm_cell(c.b, weights, gate=gate, candidate=candidate, output=candidate, products=products)

    def in_layout(b: Builder, x: Value, state: Sequence[Value]) -> list[Value]:
        x, *state = (b.move_axis(part, place, -1) for part in (x, *state))
        return [b.move_axis(part, -1, place) for part in cell(b, x, state)]

    sizes = [c.b.sizes.simplify(a.positions(n + a.before + a.after)) for a, n in zip(axes, lengths, strict=True)]
    return in_layout, [(*sizes, filters) if place == -1 else (filters, *sizes)] * 2


@builds(*CELLS, settings=_CELL_SETTINGS, weights=_CELL_WEIGHTS)
@builds("StackedRNNCells")
def _bare_cell(c: LayerCall) -> Tensor:
    raise Error("a cell that is called by itself is not supported; wrap it in keras.layers.RNN")


def _cells(c: LayerCall, step: Shape) -> list[tuple[Cell, list[Shape]]]:
    """One, unless the layer is an RNN around a stack of them."""
    if c.layer.function:
        raise Error(
            "a function cannot stand in for a cell or for one direction; give one for the whole layer around it"
        )
    if c.layer.kind in (*RECURRENT, *CELLS, *CONVOLUTIONAL, *CUDNN):
        return [_cell(c, step)]
    if c.layer.kind not in ("RNN", "StackedRNNCells") or not c.layer.inner:
        raise Error(f"it is not a recurrent cell; use one of {', '.join(CELLS)}")
    c.config.skip("cell", "cells")
    stack: list[tuple[Cell, list[Shape]]] = []
    for layer in c.layer.inner:
        with within(str(layer)):
            inner = LayerCall(c.context, layer, [], {})
            stack += _cells(inner, stack[-1][1][0] if stack else step)
            inner.finish()
    return stack


def _arguments(c: LayerCall) -> tuple[Tensor, list[Tensor], Value | None]:
    """Give the sequence with the mask that the layer reads, the initial states, and the mask that it passes on."""
    # Keras 2 lists the initial states among the inputs, and Keras 3 names them.
    x, *states = c.tensors()
    named = c.keywords.any("initial_state", None)
    states = states or ([] if named is None else tensors_in(named))
    kind = c.layer.inner[0].kind if c.layer.kind == "Bidirectional" else c.layer.kind
    spatial_rank = int(kind[-2]) if kind in CONVOLUTIONAL else 0
    (read,), (passed,) = c.masks_read([c.of_rank(x, 3 + spatial_rank)]), c.masks_passed([x])
    # Keras 3 hands a layer the mask of its input only if the call has no other tensor, though it passes it on.
    if states and c.version >= (3, 0) and "mask" not in c.keywords:
        read = None
    return Tensor(x.value, read), states, passed if c.version < _MASKS_END or c.layer.kind in CONVOLUTIONAL else None


def _initial_state(
    c: LayerCall, batch: Dim, shapes: Sequence[Shape], given: Sequence[Tensor]
) -> tuple[list[Value], list[str]]:
    """And the names of the inputs that hold it, if the layer is stateful."""
    b, stateful = c.b, c.config.get("stateful", bool, False)
    types = [TensorType((batch, *shape), c.dtype) for shape in shapes]
    if given:
        values = [c.floats(state) for state in given]
        if len(values) != len(types) or not all(map(b.sizes.match_types, (v.type for v in values), types)):
            found = ", ".join(str(value.type) for value in values)
            raise Error(f"its initial state is {found}, but must be {', '.join(map(str, types))}")
        return values, []
    if not stateful:
        return [b.zeros(tensor) for tensor in types], []
    names = [f"{c.layer.name}_state{index}" for index in range(len(shapes))]
    if f"{names[0]}_next" in c.context.next_states:
        raise Error("it is stateful and runs more than once, or shares its name; give each use a layer of its own")
    return list(map(b.input, names, types)), names


def _run(c: LayerCall, x: Tensor, given: Sequence[Tensor], *, in_pair: bool = False) -> tuple[Value, list[Value]]:
    """The output, with its steps in the order of the input whichever way the layer runs, and the final states."""
    b, backwards = c.b, c.config.get("go_backwards", bool, False)
    sequences = c.config.get("return_sequences", bool, False)
    zeroes = c.config.get("zero_output_for_mask", bool, False)
    zeroes = sequences if in_pair and not c.context.file.has_early_masking else zeroes
    zeroes &= c.layer.kind not in CONVOLUTIONAL or c.version >= (3, 0)
    if x.mask and c.layer.kind in CUDNN:
        raise Error("it is given a mask, which Keras does not allow either; remove the masking")
    c.config.skip("unroll", "return_state", "input_dim", "input_length")
    c.config.only(time_major=False)
    y, stack = b.swap_axes(c.floats(x), 0, 1), _cells(c, x.value.shape[2:])
    mask = b.expand_dims(b.transpose(c.fitting(x.mask, x.value.shape[:2])), *range(2, y.rank)) if x.mask else None
    initial, names = _initial_state(c, y.shape[1], [size for _, sizes in stack for size in sizes], given)
    if mask and c.context.file.has_early_masking and (given or names or len(stack) > 1):
        raise Error(
            "early versions of Keras disagree on a masked step after an initial state, or in a stack of cells; "
            "load the model with tf.keras, check its results, and save it there"
        )
    final: list[Value] = []
    for cell, sizes in stack:
        y, state = cells.run_cell(b, cell, y, initial[len(final) :][: len(sizes)], mask=mask, reverse=backwards)
        final, last = [*final, *state], state[0]
    c.context.next_states.update({f"{name}_next": value for name, value in zip(names, final, strict=False)})

    # The cells give zero at a masked step, and the state of the last step that counted.
    if mask and (not zeroes if sequences else zeroes or given or names):
        # A masked step repeats the output before it, which at first is zero and not the initial state.
        def hold(b: Builder, before: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
            output = row[0] if zeroes else b.select(row[1], row[0], before[0])
            return [output], [output]

        (last,), (y,) = b.scan(hold, [b.zeros(last.type)], [y, mask], reverse=backwards)
    return b.swap_axes(y, 0, 1) if sequences else last, final


@builds(*RECURRENT, settings=f"return_sequences {_CELL_SETTINGS}", weights=_CELL_WEIGHTS)
@builds(*CONVOLUTIONAL, settings=f"return_sequences dilation_rate {_CELL_SETTINGS}", weights=_CELL_WEIGHTS)
@builds(*CUDNN, settings="return_sequences recurrent_initializer", weights=_CELL_WEIGHTS)
@builds("RNN", settings="return_sequences")
def _recurrent(c: LayerCall) -> list[Tensor]:
    x, given, mask = _arguments(c)
    y, states = _run(c, x, given)
    is_sequence = y.rank == x.value.rank
    if is_sequence and c.config.get("go_backwards", bool, False):
        y = c.b.flip(y, 1)
    returned = states if c.config.get("return_state", bool, False) else []
    return [Tensor(y, mask if is_sequence else None), *map(Tensor, returned)]


@builds("Bidirectional", settings="merge_mode")
def _bidirectional(c: LayerCall) -> list[Tensor]:
    b, (x, given, mask) = c.b, _arguments(c)
    c.config.skip("layer", "backward_layer")
    halves, outputs, states = (given[: len(given) // 2], given[len(given) // 2 :]), [], []
    for index, layer in enumerate(c.layer.inner):
        with within(str(layer)):
            inner = LayerCall(c.context, layer, [], {})
            y, final = _run(inner, x, halves[index], in_pair=True)
            inner.finish()
        # Keras flips the second layer's steps, whichever of the two runs backwards.
        is_flipped = y.rank == x.value.rank and inner.config.get("go_backwards", bool, False) != (index == 1)
        outputs.append(b.flip(y, 1) if is_flipped else y)
        states += final if inner.config.get("return_state", bool, False) else []
    mode = c.config.choice("merge_mode", ("concat", "sum", "ave", "mul", None), None)
    if mode == "concat":
        outputs = [b.concat(outputs, -1)]
    elif mode:
        merged = b.mul(*outputs) if mode == "mul" else b.add(*outputs)
        outputs = [b.mul(merged, 0.5) if mode == "ave" else merged]
    return [*(Tensor(y, mask if y.rank == x.value.rank else None) for y in outputs), *map(Tensor, states)]


@builds("TimeDistributed")
def _time_distributed(c: LayerCall) -> Tensor:
    b, x, (layer,) = c.b, c.input(), c.layer.inner
    c.config.skip("layer")
    read = c.mask_read()
    if x.value.rank < 3 or any(mask and mask.rank < 2 for mask in (x.mask, read)):
        raise Error(f"it takes an input of 3 or more axes, not {x.value.type}")
    if any(inner.config.get("stateful") for inner in layer.walk()):
        raise Error("a stateful layer within it is not supported")
    steps = x.value.shape[:2]

    def folded(value: Value) -> Value:
        return b.reshape(value, (steps[0] * steps[1], *value.shape[2:]))

    def unfolded(value: Value) -> Value:
        return b.reshape(value, (*steps, *value.shape[1:]))

    # These treat every leading axis alike, and a stream can follow time only while it has an axis of its own.
    folds = layer.kind not in ("Dense", "Activation", "Dropout") or isinstance(layer.config.get("activation"), dict)
    folds |= bool(layer.function) or bool(c.training and layer.config.get("noise_shape"))
    row = Tensor(folded(x.value), folded(read) if read else None) if folds else x
    context = c.context if c.version < (3, 0) else replace(c.context, training=bool(c.training))
    y, *others = call(context, layer, [row], {})
    if others:
        raise Error("a layer of several outputs within it is not supported")
    mask = unfolded(y.mask) if folds and y.mask and c.version < (3, 0) else x.mask
    if c.version < (3, 0) and mask and mask is x.mask and mask.rank > 2:
        mask = reductions.any_true(b, mask, range(2, mask.rank))
    return Tensor(unfolded(y.value) if folds else y.value, mask if c.version < _MASKS_END else None)
