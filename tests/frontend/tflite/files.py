"""Writes small TFLite files operator by operator, and compares lstmc with LiteRT on them."""

import flatbuffers
import numpy as np
import pytest

import lstmc

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


def record(kind, **fields):
    """An object of the schema, with fields named as in the schema's own text."""
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        first, *rest = name.split("_")
        attribute = first + "".join(map(str.title, rest))
        assert hasattr(made, attribute), name
        setattr(made, attribute, value)
    return made


class File:
    def __init__(self):
        self.model = record("Model", version=3, operator_codes=[], subgraphs=[], buffers=[record("Buffer")])
        self.rng = np.random.default_rng(0)

    def graph(self):
        return Graph(self)

    def content(self):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class Graph:
    """Tensors are their numbers. A `steps` is a scale, or a list of them, with a zero point and perhaps an axis."""

    def __init__(self, file=None):
        self.file = file or File()
        self.model, self.rng, self.index = self.file.model, self.file.rng, len(self.file.model.subgraphs)
        self.table = record("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", steps=None, **fields):
        if steps:
            scales, zero, axis = np.ravel(steps[0]).tolist(), steps[1], (*steps, 0)[2]
            fields["quantization"] = record(
                "QuantizationParameters", scale=scales, zero_point=[zero] * len(scales), quantized_dimension=axis
            )
        if -1 in shape:
            fields["shape_signature"] = list(shape)
        fields = {"name": f"t{len(self.table.tensors)}", "shape": [abs(size) for size in shape]} | fields
        self.table.tensors.append(record("Tensor", type=getattr(schema.TensorType, str(dtype).upper()), **fields))
        return len(self.table.tensors) - 1

    def input(self, *args, **fields):
        self.table.inputs.append(self.tensor(*args, **fields))
        return self.table.inputs[-1]

    def constant(self, value, steps=None):
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype({"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind])
        self.model.buffers.append(record("Buffer", data=np.frombuffer(array.tobytes(), np.uint8).copy()))
        return self.tensor(array.shape, array.dtype, steps, buffer=len(self.model.buffers) - 1)

    def weights(self, *shape, dtype="float32", axis=None):
        """Random values below 1 in size, with a scale for each element along `axis`."""
        if dtype == "float32":
            return self.constant(self.rng.uniform(-0.7, 0.7, shape).astype(dtype))
        most = np.iinfo(dtype).max
        scales = self.rng.uniform(0.4, 1, 1 if axis is None else shape[axis]) / most
        return self.constant(self.rng.integers(-most, most, shape).astype(dtype), (scales, 0, axis or 0))

    def op(self, kind, inputs, outputs=None, table=None, *, intermediates=(), custom=None, **options):
        """Add an operator, by default with one float32 output. `table` names the kind of its options."""
        code, outputs = getattr(schema.BuiltinOperator, kind), [self.tensor()] if outputs is None else outputs
        self.model.operatorCodes.append(
            record("OperatorCode", builtin_code=code, deprecated_builtin_code=min(code, 127), custom_code=custom)
        )
        self.model.operatorCodes[-1].version = 1 + (kind == "BROADCAST_TO")  # it has no first version
        op = record("Operator", opcode_index=len(self.model.operatorCodes) - 1, intermediates=list(intermediates))
        op.inputs, op.outputs = [-1 if x is None else x for x in inputs], outputs
        if table:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            op.builtinOptions = record(f"{table}Options", **options)
        self.table.operators.append(op)
        return outputs[0] if len(outputs) == 1 else outputs

    def returning(self, *outputs):
        self.table.outputs = np.ravel(outputs).astype(int).tolist()
        return self

    def save(self, folder):
        (path := folder / "model.tflite").write_bytes(self.file.content())
        return path


def random_feed(module, rng, size=3):
    """Integers that are wider than 16 bits are taken for indices."""

    def values(shape, dtype):
        if dtype.kind in "fV":  # the second is bfloat16
            return rng.standard_normal(shape)
        is_index = dtype.kind == "b" or dtype.itemsize > 2
        return rng.integers(*((0, 2) if is_index else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)), shape)

    shapes = {name: [n if isinstance(n, int) else size for n in x.shape] for name, x in module.inputs.items()}
    return {name: np.asarray(values(shapes[name], x.dtype), x.dtype) for name, x in module.inputs.items()}


def litert_calls(path, feeds, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    """LiteRT's outputs for successive calls, between which it keeps its variables."""
    kernels = getattr(litert.OpResolverType, kernels)
    interpreter = litert.Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
    inputs = [x["index"] for x in interpreter.get_input_details()]
    for index, x in zip(inputs, feeds[0].values(), strict=True):
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    for feed in feeds:
        for index, x in zip(inputs, feed.values(), strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        yield [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]


def calls_of(model):
    """What keeps the model's variables between calls, as LiteRT does."""
    return model.stream() if model.module.stateful else model


def assert_close(found, expected, steps=0):
    for y, wanted in zip(found.values(), expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        tolerances = {"rtol": 1e-4, "atol": 1e-5} if y.dtype.kind == "f" else {"rtol": 0, "atol": steps}
        np.testing.assert_allclose(y.astype(float), wanted.astype(float), **tolerances)


def assert_as_litert(graph, folder, *, steps=0, backend="interpreter", **options):
    """One call must give LiteRT's first, twice. Where the file has variables, a stream must give its first three."""
    module = lstmc.load(path := graph.save(folder), **options)
    feeds = [random_feed(module, graph.rng) for _ in range(3)]
    expected, model = list(litert_calls(path, feeds)), lstmc.compile(module, backend=backend)
    for _ in range(2):
        assert_close(model.run(feeds[0]), expected[0], steps)
    stream = calls_of(model)
    for feed, wanted in zip(feeds, expected, strict=True):
        assert_close(stream.run(feed), wanted, steps)
    return model
