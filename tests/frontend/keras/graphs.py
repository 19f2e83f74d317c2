"""Random Keras models with masks, nesting, sharing and freezing, for any release of Keras.

It runs as a program where that release is installed, and so imports nothing of lstmc. Every tensor of a graph has
the shape [batch, time, 3], so any step can follow any other. To cover another layer, add a line to `STEPS`.
"""

import argparse
import contextlib
import importlib
import os
import random
import warnings
from pathlib import Path

import numpy as np

keras = importlib.import_module(os.environ.get("KERAS_MODULE", "keras"))
L = keras.layers

FORMATS = ("model.keras", "model.h5")
BATCH, LENGTH, WIDTH, WORDS = 4, 6, 3, 9


class Graph:
    """The tensors of one model that is being drawn. `reusable` holds the layers that a later step may call again."""

    def __init__(self, draw, tensors, depth=0, reusable=()):
        self.draw, self.tensors, self.depth, self.reusable = draw, list(tensors), depth, list(reusable)

    def one(self, *options):
        return self.draw.choice(options)

    def chance(self, probability=0.5):
        return self.draw.random() < probability

    def other(self):
        return self.one(*self.tensors)

    def grow(self, count):
        for _ in range(count):
            x = self.tensors[-1] if self.chance(0.6) else self.other()
            weights, steps = zip(*STEPS, strict=True)
            # Each release fails on some calls.
            with contextlib.suppress(Exception):
                self.tensors.append(self.draw.choices(steps, weights)[0](self, x))
        return self.tensors[-1]

    def layer(self, table=None):
        weights, makers = zip(*(table or LAYERS), strict=True)
        self.reusable.append(self.draw.choices(makers, weights)[0](self))
        return self.reusable[-1]

    def mask(self):
        ops = getattr(keras, "ops", None) or importlib.import_module("tensorflow")
        return ops.not_equal(self.tensors[0][..., 0], 0)


def recurrent(g, **settings):
    settings = {"return_sequences": True, "go_backwards": g.chance(0.2), **settings}
    if g.chance(0.15):
        settings["zero_output_for_mask"] = True
    gate = g.one("sigmoid", "sigmoid", "hard_sigmoid")
    return g.one(
        lambda: L.LSTM(WIDTH, recurrent_activation=gate, use_bias=g.chance(0.8), **settings),
        lambda: L.GRU(WIDTH, recurrent_activation=gate, reset_after=g.chance(), **settings),
        lambda: L.SimpleRNN(WIDTH, **settings),
        lambda: L.RNN(g.one(L.GRUCell, L.LSTMCell)(WIDTH), **settings),
    )()


def bidirectional(g, **settings):
    return L.Bidirectional(recurrent(g, go_backwards=False, **settings), merge_mode=g.one("sum", "ave", "mul"))


def dense(g):
    return L.Dense(WIDTH, g.one(None, "tanh", "softmax", "gelu"), g.chance(0.8), trainable=g.chance(0.9))


def sequential(g):
    first = [keras.Input((LENGTH, WIDTH))] * g.chance()
    return keras.Sequential([*first, *(Graph(g.draw, []).layer() for _ in range(g.one(1, 2, 3)))])


def rowwise(g):
    def gated():
        x = keras.Input((WIDTH,))
        return keras.Model(x, L.Multiply()([dense(g)(x), L.BatchNormalization()(x)]))

    return g.one(
        lambda: dense(g),
        lambda: L.Dense(WIDTH, activation=L.Softmax(axis=1)),
        lambda: keras.Sequential([dense(g), L.BatchNormalization(), dense(g)]),
        L.LayerNormalization,
        gated,
    )()


def with_state(g, x):
    layer = g.one(recurrent, bidirectional)(g, return_state=True)
    _, *state = layer(g.other())
    return (layer if g.chance(0.3) else type(layer).from_config(renamed(layer)))(x, initial_state=state)[0]


def renamed(layer):
    return layer.get_config() | {"name": f"{layer.name}_again"}


def with_mask(g, x):
    return g.one(recurrent, bidirectional, sequential)(g)(x, mask=g.mask())


def merge(g, x):
    kind = g.one(L.Add, L.Subtract, L.Average, L.Multiply, L.Maximum, L.Minimum)
    return kind()([x, g.other(), *[g.other()] * (kind is not L.Subtract and g.chance(0.3))])


def attention(g, x):
    layer = g.one(L.Attention, L.AdditiveAttention)(use_scale=g.chance())
    return layer([x, *(g.other() for _ in range(g.one(1, 2)))], use_causal_mask=g.chance())


def heads(g, x):
    layer = L.MultiHeadAttention(2, g.one(1, 2), g.one(None, 3), g.one(0.0, 0.5), g.chance(0.8))
    # From Keras 3.8 it takes the masks off its inputs, so it mostly gets tensors of its own.
    query, *others = (dense(g)(y) if g.chance(0.9) else y for y in (x, g.other(), g.other()))
    settings = {"use_causal_mask": g.chance(0.3), "return_attention_scores": g.chance(0.3)}
    if g.chance(0.2):
        settings["attention_mask"] = L.Dot(2)([x, x]) > 0
    y = layer(query, *g.one([query], others[:1], others), **settings)
    # Keras 3.0 leaves the scores out of a symbolic call, and indexing its one tensor would pick a sample.
    y = y[0] if isinstance(y, list | tuple) else y
    return g.one(lambda: y, lambda: L.Add()([query, y]))()


def convolutional(g, x):
    rank, first = g.one(1, 2), g.chance(0.2) and hasattr(keras, "ops")
    settings = g.one({}, {"strides": 2}, {"dilation_rate": 2}) | {
        "data_format": f"channels_{'first' if first else 'last'}"
    }
    kind = L.ConvLSTM1D if rank == 1 else L.ConvLSTM2D
    layer = kind(
        2, g.one(1, 2), padding=g.one("same", "valid"), return_sequences=True, go_backwards=g.chance(0.2), **settings
    )
    frames = L.Reshape((LENGTH, *[3] * (rank + 1)))(L.Dense(3 ** (rank + 1))(x))
    masked = {"mask": g.mask()} if g.chance() else {}
    y = (L.Bidirectional(layer) if g.chance(0.3) else layer)(frames, **masked)
    return dense(g)(L.TimeDistributed(L.Flatten())(y))


def depthwise(g):
    size, settings = g.one(2, 3), {"padding": "same", "dilation_rate": g.one(1, 2), "use_bias": g.chance(0.8)}
    image = g.one(L.SeparableConv2D(1, size, depth_multiplier=2, **settings), L.DepthwiseConv2D(size, **settings))
    return g.one(
        lambda: L.SeparableConv1D(WIDTH, size, depth_multiplier=g.one(1, 2), activation="tanh", **settings),
        lambda: keras.Sequential([L.DepthwiseConv1D(size, depth_multiplier=2, **settings), dense(g)]),
        lambda: keras.Sequential([L.Reshape((LENGTH, WIDTH, 1)), image, L.Reshape((LENGTH, WIDTH))]),
    )()


def operation(g, x):
    return g.one(keras_operation if hasattr(keras, "ops") else tensorflow_operation, python_operator)(g, x)


def python_operator(g, x):
    return g.one(
        lambda: 1 - x / 2 + x * g.other(),
        lambda: -(abs(x) ** 2) * np.float32([0.5, 1, 1.5]),
        lambda: x + g.other()[:, -1][:, None] - x[:, ::-1, 1:2],
        lambda: x @ np.float32(np.arange(9).reshape(3, 3) / 9),
    )()


def tensorflow_operation(g, x):
    tf = importlib.import_module("tensorflow")
    reduce = g.one(tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min)
    return g.one(
        lambda: x - reduce(g.other(), g.one(1, [1, 2]), keepdims=True),
        lambda: g.one(tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.softmax, tf.square, tf.sin, tf.cos, tf.identity)(x),
        lambda: tf.math.log(tf.sqrt(tf.exp(tf.clip_by_value(x, -1, 1)))) + tf.nn.l2_normalize(x, -1),
        lambda: tf.cast(x, "float32"),
        lambda: (
            tf.where(x > 0.1, tf.maximum(x, 0.5), tf.zeros_like(x)) * tf.cast(tf.cast(x * 4, "int32") // 2, "float32")
        ),
        lambda: tf.concat(tf.split(x, [1, -1], 2)[::-1], -1) + tf.stack(tf.unstack(x, axis=2)[::-1], 2),
        lambda: tf.reshape(tf.transpose(x, [0, 2, 1]), (tf.shape(x)[0], -1, WIDTH)),
        lambda: tf.pad(x, [[0, 0], [1, 0], [0, 0]], g.one("CONSTANT", "REFLECT"))[:, : tf.shape(x)[1]],
        lambda: tf.tile(tf.expand_dims(tf.squeeze(x[:, :1], 1), 1), [1, LENGTH, 1]) + tf.reverse(x, [1]),
        lambda: tf.matmul(tf.matmul(x, g.other(), transpose_b=True), tf.ones((tf.shape(x)[0], LENGTH, WIDTH))),
    )()


def keras_operation(g, x):
    ops = keras.ops
    return g.one(
        lambda: g.one(ops.tanh, ops.sigmoid, ops.relu, ops.softmax, ops.square, ops.sin, ops.softplus, ops.silu)(x),
        lambda: ops.where(x > 0.1, ops.maximum(x, 0.5), ops.exp(ops.clip(x, -1, 1))),
        lambda: ops.reshape(ops.transpose(x, [0, 2, 1]), (-1, LENGTH, WIDTH)) + ops.flip(x, 1),
        lambda: ops.squeeze(ops.stack(ops.split(x, WIDTH, 2)[::-1], 2), 3),
        lambda: x * 2 - g.other(),
        lambda: x[:, ::-1],
        lambda: ops.cast(x, "float32"),
        lambda: x - g.one(ops.mean, ops.max, ops.sum)(g.other(), axis=1, keepdims=True),
        lambda: ops.cast(x * 4, "int32") * np.float32([0.5, 1, 1.5]),
    )()


def nested(g, x):
    if g.depth > 1:
        return x
    names = [f"{letter}{g.draw.randrange(10**6)}" for letter in g.draw.sample("abc", g.one(1, 1, 2))]
    inputs = {name: keras.Input((LENGTH, WIDTH), x.shape[0], name=name) for name in names}
    inner = Graph(g.draw, inputs.values(), g.depth + 1, g.reusable * g.chance(0.3))
    if inner.reusable:
        inner.tensors.append(g.one(*inner.reusable)(inner.other()))
    if len(names) > 1:
        inner.tensors.append(L.Subtract()([inner.layer()(y) for y in inputs.values()]))
    y = dense(g)(inner.grow(g.one(1, 2, 3))) if g.chance() else inner.layer()(inner.grow(g.one(1, 2)))
    given = dict(zip(names, [g.layer()(x), L.Masking()(g.other())] if g.chance() else [x, g.other()], strict=False))
    if len(names) == 1:
        g.reusable.append(keras.Model(*inputs.values(), y))
        return g.reusable[-1](x)
    by_key = g.chance(0.3)
    model = keras.Model(inputs if by_key else list(inputs.values()), y)
    return model(given if by_key or g.chance() else list(given.values()))


# A weight, and what makes a layer that keeps the shape of its one input.
LAYERS = [
    (6, recurrent),
    (2, bidirectional),
    (3, dense),
    (3, lambda g: L.Masking(g.one(0.0, 0.0, 1.0))),
    (0.5, lambda g: L.RNN([L.GRUCell(2), L.LSTMCell(WIDTH)], return_sequences=True)),
    (3, lambda g: L.BatchNormalization(center=g.chance(0.8))),
    (2, lambda g: L.TimeDistributed(rowwise(g))),
    (3, sequential),
    (1, lambda g: L.LayerNormalization(axis=g.one(-1, -1, [1, 2]), scale=g.chance(0.8))),
    (1, lambda g: L.Normalization(mean=[1.0, 0.0, -1.0], variance=[1.0, 2.0, 3.0])),
    (1, lambda g: g.one(L.Dropout, L.SpatialDropout1D, L.AlphaDropout, L.GaussianNoise, L.GaussianDropout)(0.5)),
    (1, lambda g: g.one(L.Identity, L.ActivityRegularization)()),
    (0.5, lambda g: g.one(L.ELU, L.LeakyReLU, L.ReLU)(0.5)),
    (0.5, lambda g: keras.Sequential([L.ZeroPadding1D((1, 2)), L.UpSampling1D(), L.AveragePooling1D(3)])),
    (1, lambda g: L.Rescaling(0.5, 0.25)),
    (1, lambda g: g.one(L.ReLU, L.LeakyReLU, L.ELU, L.PReLU)()),
    (1, lambda g: L.Activation(g.one("linear", "tanh", "hard_sigmoid", "swish", "selu", "softsign"))),
    (1, lambda g: L.Conv1D(WIDTH, g.one(2, 3), padding=g.one("same", "causal"), dilation_rate=g.one(1, 2))),
    (1, lambda g: g.one(L.MaxPooling1D, L.AveragePooling1D)(g.one(2, 3), 1, "same")),
    (1.5, depthwise),
    (0.5, lambda g: L.Reshape((LENGTH, WIDTH))),
    (0.1, lambda g: L.Softmax()),
]

# A weight, and what makes a new tensor from a graph and one of its tensors.
STEPS = [
    (12, lambda g, x: g.layer()(x)),
    (2, lambda g, x: g.one(*g.reusable)(x) if g.reusable else x),
    (4, nested),
    (4, merge),
    (2, attention),
    (1, with_state),
    (1, with_mask),
    (4, operation),
    (2, heads),
    (1.5, convolutional),
    (1, lambda g, x: dense(g)(L.Concatenate()([x, g.other()]))),
    (0.5, lambda g, x: L.Cropping1D((2, LENGTH - 2))(recurrent(g)(L.Concatenate(axis=1)([x, g.other()])))),
    (0.5, lambda g, x: L.RepeatVector(LENGTH)(g.one(recurrent, bidirectional)(g, return_sequences=False)(x))),
    (0.5, lambda g, x: L.Dot((2, 1))([L.Dot(2, normalize=g.chance())([x, g.other()]), L.Activation("tanh")(x)])),
    (0.5, lambda g, x: g.layer()(L.Dense(WIDTH)(L.SimpleRNN(WIDTH, return_sequences=True, dtype="float64")(x)))),
]


def parts(layer):
    """A layer, and all the layers within it."""
    wrapped = [getattr(layer, name) for name in ("forward_layer", "backward_layer") if hasattr(layer, name)]
    inner = getattr(layer, "layers", wrapped or ([layer.layer] if hasattr(layer, "layer") else []))
    return [layer, *(part for each in inner for part in parts(each))]


def drawn(seed):
    """A model and its inputs, whose rows are padded at the end, at the start and in the middle."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    batch = draw.choice([None, BATCH])
    x, words = keras.Input((LENGTH, WIDTH), batch, name="x"), keras.Input((LENGTH,), batch, name="words", dtype="int32")
    g = Graph(draw, [x, L.Masking()(x), L.Embedding(WORDS, WIDTH, mask_zero=True)(words)])
    g.grow(draw.randint(4, 8))
    ends = list({id(y): y for y in g.tensors[2:]}.values())
    # The pooling shows which mask a tensor carries.
    model = keras.Model([x, words], [*ends, *(L.GlobalAveragePooling1D()(y) for y in ends)])
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -0.8
        weight.assign(numbers.uniform(low, low + 1.6, weight.shape).astype("float32").astype(dtype_of(weight)))
    for layer in draw.choices(parts(model), k=draw.choice([0, 2, 4, 8])):
        # The description does not record that a layer's own cell is frozen.
        (getattr(layer, "cell", layer) if draw.random() < 0.2 else layer).trainable = draw.random() < 0.3
    arrays = [numbers.normal(size=(BATCH, LENGTH, WIDTH)).astype("float32")]
    arrays.append(numbers.integers(1, WORDS, (BATCH, LENGTH), "int32"))
    for extra, array in enumerate(arrays):
        array[0, -2 - extra :] = array[1, : 1 + extra] = array[2, 2 + extra] = 0
    return model, arrays


def dtype_of(weight):
    return getattr(weight.dtype, "name", weight.dtype)


def predicted(model, arrays):
    to_numpy = keras.ops.convert_to_numpy if hasattr(keras, "ops") else np.asarray
    try:
        return list(map(to_numpy, model(arrays, training=False)))
    except Exception:  # Some releases can mask attention only in a batch of one.
        if model.inputs[0].shape[0]:
            raise
        rows = [model([x[row : row + 1] for x in arrays], training=False) for row in range(BATCH)]
        return [np.concatenate(list(map(to_numpy, column))) for column in zip(*rows, strict=True)]


def write(seed, folder):
    """Save a model in each format that Keras can, with its inputs and Keras's results."""
    model, arrays = drawn(seed)
    expected = predicted(model, arrays)
    folder.mkdir(parents=True)
    for name in FORMATS:
        try:
            model.save(str(folder / name))
        except Exception:  # HDF5 cannot hold two weights of one name, for one.
            (folder / name).unlink(missing_ok=True)
    np.savez(folder / "inputs.npz", *arrays)
    np.savez(folder / "expected.npz", *expected)


def reload(path):
    """Save the results of the model that Keras reads back from a file."""
    arrays = list(np.load(path.with_name("inputs.npz")).values())
    np.savez(f"{path}.npz", *predicted(keras.models.load_model(str(path), compile=False), arrays))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[])
    parser.add_argument("--reload", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for seed in options.seeds:
        try:
            write(seed, options.folder / str(seed))
        except Exception as error:
            print(f"Keras cannot run model {seed}: {' '.join(str(error).split())[-160:]}", flush=True)
    for path in options.reload:
        with contextlib.suppress(Exception):
            reload(path)


if __name__ == "__main__":
    main()
