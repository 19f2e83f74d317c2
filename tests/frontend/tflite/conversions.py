"""Converts random Keras models with TensorFlow's converter: `conversions.py FOLDER FIRST_SEED END_SEED`.

It runs as a program where TensorFlow is installed, and so imports nothing of lstmc. The seed also picks the
quantisation, and Keras 2 or 3. Each step keeps the shape [batch, time, features], so any can follow any other.
"""

import random
import sys
from pathlib import Path

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras as keras2

QUANTISATIONS = ("float32", "float16", "weights", "int8", "int16")
LENGTH, WIDTH, WORDS = 8, 32, 40  # the converter leaves a matrix of under 1,024 weights in floats


def recurrent(layers, draw, fused_only, **settings):
    """In integers, the converter handles only the LSTM that it fuses."""
    kinds = [layers.LSTM] * 2 + ([] if fused_only else [layers.GRU, layers.GRU, layers.SimpleRNN])
    settings |= {"go_backwards": draw.random() < 0.2}
    if not fused_only:
        settings |= {"stateful": draw.random() < 0.2, "unroll": draw.random() < 0.1}
    layer = draw.choice(kinds)(draw.choice([17, WIDTH]), **settings)
    merge = draw.choice(["concat", "sum", "ave"])
    return layers.Bidirectional(layer, merge_mode=merge) if draw.random() < 0.25 else layer


def steps(layers, draw, fused_only):
    def activation():
        return draw.choice([None, "relu", "tanh", "sigmoid", "elu", "swish"][: 4 if fused_only else 6])

    def convolution(x):
        dilation, padding = draw.choice([1, 1, 2]), draw.choice(["same", "causal"])
        return layers.Conv1D(WIDTH, 3, padding=padding, dilation_rate=dilation, activation=activation())(x)

    def merged(x):
        kind = draw.choice([layers.Add, layers.Multiply, layers.Concatenate, layers.Maximum, layers.Subtract])
        return kind()([x, layers.Dense(x.shape[-1], "sigmoid")(x)])

    return [
        *[lambda x: recurrent(layers, draw, fused_only, return_sequences=True)(x)] * 5,
        convolution,
        merged,
        lambda x: layers.Dense(WIDTH, activation())(x),
        lambda x: layers.SeparableConv1D(WIDTH, 3, padding="same")(x),
        lambda x: layers.Conv1DTranspose(WIDTH, 3, strides=2, padding="same")(x),
        lambda x: draw.choice([layers.MaxPooling1D, layers.AveragePooling1D])(2, padding="same")(x),
        lambda x: draw.choice([layers.BatchNormalization, layers.LayerNormalization, layers.LeakyReLU])()(x),
        lambda x: layers.Cropping1D((0, 1))(layers.ZeroPadding1D((1, 0))(x)),
        lambda x: layers.TimeDistributed(layers.Dense(WIDTH))(x),
        lambda x: layers.MultiHeadAttention(2, 16)(x, x),
    ]


def random_model(keras, draw, is_integer):
    layers, batch = keras.layers, draw.choice([1, 1, 2])
    length = LENGTH if is_integer or draw.random() < 0.8 else None
    if not is_integer and draw.random() < 0.25:
        first = keras.Input((length,), batch, dtype="int32")
        x = layers.Embedding(WORDS, WIDTH, mask_zero=draw.random() < 0.5)(first)
    else:
        x = first = keras.Input((length, WIDTH), batch)
    for _ in range(draw.randint(1, 3)):
        x = draw.choice(steps(layers, draw, is_integer))(x)
    ends = [layers.Identity(), layers.GlobalAveragePooling1D(), *[recurrent(layers, draw, is_integer)] * 2]
    model = keras.Model(first, layers.Dense(5, draw.choice([None, "softmax"]))(draw.choice(ends)(x)))
    model.set_weights([w + np.random.uniform(0, 0.2, w.shape) if w.ndim == 1 else w for w in model.get_weights()])
    return model


def converted(model, quantisation, draw):
    if draw.random() < 0.2 or any(getattr(layer, "stateful", False) for layer in model.layers):
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    else:  # this is several times as quick, but has no variables and no signature
        example = tf.TensorSpec(model.input_shape, model.inputs[0].dtype)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([tf.function(model).get_concrete_function(example)])
    if quantisation != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantisation == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if quantisation.startswith("int"):
        converter.representative_dataset = lambda: ([np.float32(np.random.randn(*model.input_shape))] for _ in range(9))
    if quantisation == "int8":
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    if quantisation == "int16":
        sets = tf.lite.OpsSet
        converter.target_spec.supported_ops = [
            sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
            sets.TFLITE_BUILTINS,
        ]
    return converter.convert()


if __name__ == "__main__":
    folder, first, end = Path(sys.argv[1]), *map(int, sys.argv[2:])
    for seed in range(first, end):
        quantisation, draw = QUANTISATIONS[seed % len(QUANTISATIONS)], random.Random(seed)
        is_integer = quantisation.startswith("int")
        keras = keras2 if is_integer or draw.random() < 0.5 else keras3  # only Keras 2's LSTM is fused
        # An empty file stands for a model on which the converter fails, which it may do by ending the process.
        (path := folder / f"{seed}-{quantisation}.tflite").write_bytes(b"")
        keras.utils.set_random_seed(seed)
        try:
            path.write_bytes(converted(random_model(keras, draw, is_integer), quantisation, draw))
        except Exception as error:
            print(f"{path.name} is not converted: {type(error).__name__}: {str(error)[-200:]!r}", flush=True)
