"""Small files with each kind of recurrence and control flow."""

import numpy as np

from tests.frontend.tflite.files import Graph, record

TANH = 4
FEATURES, UNITS, BATCH, STEPS = 5, 16, 2, 7


def _lstm_direction(g, dtype, features=FEATURES, *, coupled=False, peepholes=False, projection=0, diagonal=False):
    """A direction's 17 weights and two states. `dtype` is "float32", "int8" for weights alone, or "integer"."""
    is_integer, outputs = dtype == "integer", projection or UNITS
    matrices = "int8" if is_integer else dtype

    def gates(make):
        return [None if coupled else make(), make(), make(), make()]

    def bias(size=UNITS):
        return g.constant(g.rng.integers(-3000, 3000, size).astype("int32"), (1, 0)) if is_integer else g.weights(size)

    weights = gates(lambda: g.weights(UNITS, features, dtype=matrices))
    weights += gates(lambda: g.weights(*(UNITS,) if diagonal else (UNITS, outputs), dtype=matrices))
    weights += gates(lambda: g.weights(UNITS, dtype="int16" if is_integer else dtype) if peepholes else None)[:3]
    weights += gates(bias)
    weights += [g.weights(outputs, UNITS, dtype=matrices), bias(outputs)] if projection else [None, None]
    h, c = (("int8", (1 / 120, -3)), ("int16", (2**-11, 0))) if is_integer else ((), ())
    return weights, [g.tensor((BATCH, outputs), *h, is_variable=True), g.tensor((BATCH, UNITS), *c, is_variable=True)]


def lstm(dtype="float32", *, one_step=False, norm=False, options=None, **parts):
    g, is_integer = Graph(), dtype == "integer"
    options = {"fused_activation_function": TANH} | (options or {})
    rows = (BATCH,) if one_step else (STEPS, BATCH) if options.get("time_major") else (BATCH, STEPS)
    x = g.input((*rows, FEATURES), *("int8", (0.02, 7)) * is_integer)
    weights, states = _lstm_direction(g, dtype, **parts)
    norms = [g.weights(UNITS, dtype="int16" if is_integer else "float32") if norm and w else None for w in weights[:4]]
    y = g.tensor((), *("int8", (1 / 120, -3)) * is_integer)
    if is_integer:
        hidden = g.tensor((), "int8", (1 / 128, 2) if parts.get("projection") else (1 / 120, -3))
        options["intermediates"] = [*(g.tensor((), "int16", (n / 9000, 0)) for n in range(1, 5)), hidden]
    kind = ("LSTM", "LSTM") if one_step else ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    return g.returning(g.op(kind[0], [x, *weights, *states, *norms], [y], kind[1], **options))


def _two_way(g, kind, table, inputs, options):
    outputs = [g.tensor() for _ in range(1 if options.get("merge_outputs") else 2)]
    return g.returning(g.op(kind, inputs, outputs, table, **{"fused_activation_function": TANH} | options))


def bidirectional_lstm(dtype="float32", *, auxiliary=None, options=None, **parts):
    """`auxiliary` is "weighted" for a second input of both directions, or "backward" for that direction's own."""
    g, options = Graph(), options or {}
    shape = (*((STEPS, BATCH) if options.get("time_major", True) else (BATCH, STEPS)), FEATURES)
    x, second = g.input(shape), g.input(shape) if auxiliary else None
    (forward, forward_states), (backward, backward_states) = (_lstm_direction(g, dtype, **parts) for _ in range(2))
    more = [g.weights(UNITS, FEATURES, dtype=dtype) if auxiliary == "weighted" and w else None for w in forward[:4] * 2]
    inputs = [x, *forward, *backward, *forward_states, *backward_states, second, *more]
    return _two_way(g, "BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM", inputs, options)


def rnn(kind, dtype="float32", *, auxiliary=None, **options):
    g = Graph()
    rows = (BATCH,) if kind == "RNN" else (STEPS, BATCH) if options.get("time_major") else (BATCH, STEPS)

    def direction():
        matrices = (g.weights(UNITS, size, dtype=dtype) for size in (FEATURES, UNITS))
        return [*matrices, g.weights(UNITS), g.tensor((BATCH, UNITS), is_variable=True)]

    inputs = [g.input((*rows, FEATURES)), *direction()]
    if kind != "BIDIRECTIONAL_SEQUENCE_RNN":
        table = "RNN" if kind == "RNN" else "SequenceRNN"
        return g.returning(g.op(kind, inputs, None, table, **{"fused_activation_function": TANH} | options))
    inputs += [*direction(), g.input((*rows, FEATURES)) if auxiliary else None]
    inputs += [g.weights(UNITS, FEATURES, dtype=dtype) if auxiliary == "weighted" else None for _ in range(2)]
    return _two_way(g, kind, "BidirectionalSequenceRNN", inputs, options)


def svdf(dtype="float32"):
    g = Graph()
    if dtype == "integer":
        x, state = g.input((BATCH, FEATURES), "int8", (0.02, 7)), ("int16", (2**-11, 0))
        features, times = g.weights(8, FEATURES, dtype="int8"), g.weights(8, 3, dtype="int16")
        bias = g.constant([9**7, -(9**7), 0, 5], (2**-11 * g.table.tensors[times].quantization.scale[0], 0))
        y = g.tensor((), "int8", (0.03, -128))
    else:
        x, state, bias, y = g.input((BATCH, FEATURES)), (), g.weights(4), g.tensor()
        features, times = g.weights(8, FEATURES, dtype=dtype), g.weights(8, 3, dtype=dtype)
    inputs = [x, features, times, bias, g.tensor((BATCH, 24), *state, is_variable=True)]
    return g.returning(g.op("SVDF", inputs, [y], "SVDF", rank=2, fused_activation_function=1))


def integers(g, kind, *inputs, shape=(), **options):
    return g.op(kind, inputs, [g.tensor(shape, "int32")], **options)


def recurrence(steps=-1, gap=1):
    """A loop as the converter writes Keras's: it gathers row i, and joins two slices of a list around its result."""
    main = Graph()
    test, body = main.file.graph(), main.file.graph()

    def parameters(g):
        return g.input((), "int32"), g.input((), "int32"), *(g.input(s) for s in ((steps, 4), (4,), (steps, 4)))

    i, count, *_ = parameters(test)
    test.returning(test.op("LESS", [i, count], [test.tensor((), "bool")]))

    i, count, rows, h, x = parameters(body)
    h = body.op("TANH", [body.op("ADD", [body.op("GATHER", [x, i], None, "Gather"), h], None, "Add")])

    def followed_by(index, number):
        first = integers(body, "RESHAPE", index, body.constant([1]))
        return integers(body, "CONCATENATION", first, body.constant([number]), table="Concatenation")

    after, following = (integers(body, "ADD", i, body.constant(n), table="Add") for n in (gap, 1))
    head = body.op("SLICE", [rows, body.constant([0, 0]), followed_by(i, -1)])
    tail = body.op("SLICE", [rows, followed_by(after, 0), body.constant([-1, -1])])
    rows = body.op("CONCATENATION", [head, body.op("RESHAPE", [h, body.constant([1, 4])]), tail], None, "Concatenation")
    body.returning(following, count, rows, h, x)

    x, one = main.input((steps, 4), name="x"), main.constant([1])
    shape = integers(main, "SHAPE", x, table="Shape", out_type=2)
    count = integers(
        main, "STRIDED_SLICE", shape, main.constant([0]), one, one, table="StridedSlice", shrink_axis_mask=1
    )
    start = [main.constant(0), count, main.op("FILL", [shape, main.constant(0.0)]), main.weights(4), x]
    ends = [main.tensor((), "int32"), main.tensor((), "int32"), main.tensor(name="y"), main.tensor(), main.tensor()]
    main.op("WHILE", start, ends, "While", cond_subgraph_index=test.index, body_subgraph_index=body.index)
    return main.returning(ends[2])


def handle(g, name="total"):
    return g.op("VAR_HANDLE", [], [g.tensor((), "resource")], "VarHandle", shared_name=name, container="")


def _initialised(main, **values):
    init = main.file.graph()
    for name, value in values.items():
        init.op("ASSIGN_VARIABLE", [handle(init, name), init.constant(np.float32(value))], [])
    main.op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=init.index)


def _add_to_total(g, x):
    total = g.op("ADD", [g.op("READ_VARIABLE", [handle(g)], [g.tensor((2,))]), x], None, "Add")
    g.op("ASSIGN_VARIABLE", [handle(g), total], [])
    return total


def conditional(first=(1, 2)):
    """One branch adds its input to a resource variable, and the other multiplies it by one that never changes."""
    main = Graph()
    _initialised(main, total=first, factor=(3, 4))
    adding, scaling = main.file.graph(), main.file.graph()
    adding.returning(_add_to_total(adding, adding.input((2,))))
    factor = scaling.op("READ_VARIABLE", [handle(scaling, "factor")], [scaling.tensor((2,))])
    scaling.returning(scaling.op("MUL", [scaling.input((2,)), factor], None, "Mul"))
    inputs = [main.input((), "bool", name="adds"), main.input((2,), name="x")]
    branches = {"then_subgraph_index": adding.index, "else_subgraph_index": scaling.index}
    return main.returning(main.op("IF", inputs, [main.tensor((2,), name="y")], "If", **branches))


def running_total():
    """Adds `h` to a variable, and that to `x`. Its signature has another name for the result."""
    g = Graph()
    _initialised(g, total=(0, 0))
    x, h = g.input((3, 2), name="x"), g.input((2,), name="h")
    y = g.op("ADD", [x, _add_to_total(g, h)], None, "Add")
    *inputs, output = (record("TensorMap", name=name, tensor_index=i) for name, i in {"x": x, "h": h, "y": y}.items())
    g.model.signatureDefs = [record("SignatureDef", signature_key="add", inputs=inputs, outputs=[output])]
    return g.returning(y)


def doubling():
    """Doubles a number until it reaches 100, and adds each value to a resource variable."""
    main = Graph()
    _initialised(main, total=(0, 0))
    test, body = main.file.graph(), main.file.graph()
    test.returning(test.op("LESS", [test.input(()), test.constant(100.0)], [test.tensor((), "bool")]))
    _add_to_total(body, x := body.input(()))
    body.returning(body.op("ADD", [x, x], None, "Add"))
    start = main.op("ABS", [main.input((), name="x")])
    y = main.op("WHILE", [start], None, "While", cond_subgraph_index=test.index, body_subgraph_index=body.index)
    return main.returning(y, main.op("READ_VARIABLE", [handle(main)], [main.tensor((2,))]))


def convolution(kind, dtype, **options):
    """`dtype` is as for an LSTM. Weights have a scale for each output."""
    g, is_integer = Graph(), dtype == "integer"
    x, y = g.input((2, 7, 6, 4), *("int8", (0.02, 7)) * is_integer), g.tensor((), *("int8", (0.08, -9)) * is_integer)
    shape, axis, table = {
        "CONV_2D": ((8, 3, 2, 4 // options.pop("groups", 1)), 0, "Conv2D"),
        "DEPTHWISE_CONV_2D": ((1, 3, 2, 8), 3, "DepthwiseConv2D"),
        "TRANSPOSE_CONV": ((8, 3, 2, 4), 0, "TransposeConv"),
        "FULLY_CONNECTED": ((8, 4), 0, "FullyConnected"),
    }[kind]
    w = g.weights(*shape, dtype="int8" if is_integer else dtype, axis=None if options.pop("one_scale", False) else axis)
    steps = is_integer and (0.02 * np.array(g.table.tensors[w].quantization.scale), 0)
    bias = g.constant(g.rng.integers(-9000, 9000, 8).astype("int32"), steps) if steps else g.weights(8)
    inputs = [g.constant(options.pop("shape")), w, x, bias] if kind == "TRANSPOSE_CONV" else [x, w, bias]
    return g.returning(g.op(kind, inputs, [y], table, **options))
