"""Keras models that between them use every layer and setting that lstmc reads. Each has many outputs."""

from lstmc.frontend.keras.activations import BY_NAME
from tests.frontend.keras.support import L, keras


def cells():
    x, h, c = keras.Input((None, 3)), keras.Input((4,)), keras.Input((4,))
    outputs = []
    for source in (x, L.Masking()(x)):
        outputs += [
            L.LSTM(4, return_sequences=True, return_state=True)(source, initial_state=[h, c]),
            L.LSTM(4, activation="relu", recurrent_activation="hard_sigmoid", use_bias=False, dropout=0.5)(source),
            L.LSTM(4, go_backwards=True, return_sequences=True)(source),
            L.GRU(4, return_state=True, go_backwards=True)(source, initial_state=h),
            L.GRU(4, reset_after=False, return_sequences=True, zero_output_for_mask=True)(source),
            L.SimpleRNN(4, activation=None, zero_output_for_mask=True)(source),
            L.RNN(L.GRUCell(2), return_sequences=True)(source),
        ]
    outputs.append(L.GRU(4, return_sequences=True)(x, initial_state=h, mask=keras.ops.not_equal(x[..., 0], 0)))
    outputs.append(L.RNN([L.LSTMCell(2), L.LSTMCell(3), L.SimpleRNNCell(4)], return_sequences=True)(x))
    return keras.Model([x, h, c], keras.tree.flatten(outputs))


def bidirectional():
    tokens, h = keras.Input((None,), dtype="int32"), keras.Input((3,))
    x = L.Embedding(9, 2, mask_zero=True)(tokens)
    modes = ("concat", "sum", "ave", "mul", None)
    outputs = [L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode=mode)(x) for mode in modes]
    backward = L.SimpleRNN(3, return_sequences=True)
    outputs += [
        L.Bidirectional(L.LSTM(3, return_state=True))(x, initial_state=[h, h, L.Dense(3)(h), h]),
        L.Bidirectional(L.GRU(2, go_backwards=True, return_sequences=True), backward_layer=backward)(x),
        L.LSTM(2)(outputs[0]),
    ]
    return keras.Model([tokens, h], keras.tree.flatten(outputs))


def surroundings():
    x = keras.Input((None, 4))
    layers = [
        *map(L.Activation, BY_NAME),
        L.Dense(3, activation=L.LeakyReLU(0.1), use_bias=False),
        L.ReLU(1.0, 0.1, 0.3),
        L.ELU(0.5),
        L.PReLU(shared_axes=[1]),
        L.Softmax(axis=1),
        L.LayerNormalization(center=False),
        L.BatchNormalization(scale=False),
        L.Normalization(),
        L.Normalization(mean=[1, 2, 3, 4], variance=[1, 2, 3, 4], invert=True),
        L.Rescaling(2, 1),
        L.SpatialDropout1D(0.5),
        L.GaussianNoise(1.0),
        L.Conv1D(3, 4, padding="same", strides=2, activation="relu"),
        L.Conv1D(6, 3, padding="causal", dilation_rate=2, groups=2),
        L.MaxPooling1D(3, 2, "same"),
        L.AveragePooling1D(2),
        L.GlobalMaxPooling1D(keepdims=True),
        L.GlobalAveragePooling1D(data_format="channels_first"),
        L.Flatten(),
        L.Reshape((-1, 2)),
        L.Permute((2, 1)),
        L.UpSampling1D(3),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((2, 1)),
    ]
    return keras.Model(x, [layer(x) for layer in layers])


def frames():
    inner = [L.Conv2D(2, (2, 3), padding="same"), L.MaxPooling2D(), L.BatchNormalization(), L.Flatten()]
    around = [L.TimeDistributed(keras.Sequential(inner)), L.TimeDistributed(L.Dense(3)), L.GRU(2), L.RepeatVector(2)]
    return keras.Sequential([keras.Input((3, 4, 5, 2)), *around])


def merges():
    first, second = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embedding, plain = L.Embedding(9, 3, mask_zero=True), L.Embedding(9, 3)(second)
    x, y = embedding(first), embedding(second)
    kinds = (L.Add, L.Subtract, L.Average, L.Multiply, L.Maximum, L.Minimum, L.Concatenate)
    merged = [kind()(pair) for kind in kinds for pair in ([x, y], [plain, x])]
    pooled = L.GlobalAveragePooling1D()(x)
    others = [
        L.SimpleRNN(2)(L.Concatenate(axis=1)([x, plain])),
        L.Add()([plain, pooled]),
        L.Dot(2)([x, y]),
        L.Dot((2, 1), normalize=True)([plain, pooled]),
        L.Dot(1)([pooled, pooled]),
        *L.Attention(use_scale=True)([x, y], return_attention_scores=True),
        L.AdditiveAttention()([plain, plain, L.Dense(3)(plain)], use_causal_mask=True),
        (plain[:, -1, ::2] * 2 - 1) / keras.ops.mean(plain[..., None], axis=(1, 2)),
    ]
    return keras.Model([first, second], [*merged, *map(L.GlobalAveragePooling1D(), merged), *others])


def nested():
    row = keras.Input((None, 3))
    layers = [L.Dense(3, trainable=False), L.BatchNormalization(), L.Dense(3), L.GRU(3, return_sequences=True)]
    block, shared = keras.Model(row, keras.Sequential(layers)(row), name="block"), L.Dense(3)
    inputs = {"z": keras.Input((None, 3), name="z"), "a": keras.Input((None, 3), name="a")}
    once = block(shared(L.Masking()(inputs["z"])))
    return keras.Model(inputs, {"twice": block(shared(L.Dense(3)(once))), "other": shared(inputs["a"])})


def stacked():
    inner = keras.Sequential([L.Masking(), L.GRU(2, return_sequences=True)])
    later = [L.GRU(2, return_sequences=True), L.Masking(), L.TimeDistributed(L.Dense(2)), L.GRU(2)]
    first = [L.Masking(), L.Bidirectional(L.LSTM(2, return_sequences=True), merge_mode="sum")]
    return keras.Sequential([keras.Input((None, 2)), *first, inner, *later])


def convolutional():
    x, h = keras.Input((None, 5, 4, 2)), keras.Input((5, 4, 3))
    rows, image = x[:, :, 0], x[:, -1]
    mask = keras.ops.any(keras.ops.not_equal(x, 0), (2, 3, 4))
    outputs = [
        L.ConvLSTM2D(3, (2, 3), padding="same", return_state=True)(x, initial_state=[h, h]),
        L.ConvLSTM2D(2, 2, strides=2, return_sequences=True, go_backwards=True, use_bias=False)(x, mask=mask),
        L.Bidirectional(L.ConvLSTM1D(2, 2, dilation_rate=2, return_sequences=True))(rows),
        L.ConvLSTM1D(3, 2, data_format="channels_first")(rows),
        L.SeparableConv2D(3, 2, strides=2, padding="same", depth_multiplier=2, activation="tanh")(image),
        L.DepthwiseConv2D(2, depth_multiplier=3, dilation_rate=2)(image),
        L.ConvLSTM3D(1, 2, padding="same")(x[..., None]),
        L.MaxPooling3D((1, 2, 2), padding="same")(L.Conv3D(2, 3, padding="same")(x)),
        L.GlobalMaxPooling3D()(L.AveragePooling3D(2)(x)),
        L.SeparableConv1D(2, 2, use_bias=False)(rows[:, 0]),
        L.DepthwiseConv1D(2, data_format="channels_first")(rows[:, 0]),
    ]
    return keras.Model([x, h], keras.tree.flatten(outputs))


def heads():
    x, memory = keras.Input((None, 3)), keras.Input((5, 2))
    masked, allowed = L.Masking()(x), L.Dot(2)([x, L.Dense(3)(memory)]) > -0.5
    attended = L.MultiHeadAttention(2, 2, dropout=0.5)(masked, masked, use_causal_mask=True)
    outputs = [
        *map(L.GlobalAveragePooling1D(), (attended, L.Add()([masked, attended]))),
        *L.MultiHeadAttention(2, 3, 1, use_bias=False, output_shape=(2, 2))(
            query=x, value=memory, key=memory[..., :1], attention_mask=allowed, return_attention_scores=True
        ),
    ]
    return keras.Model([x, memory], outputs)


def double():
    layers = [L.Embedding(9, 3, dtype="float64"), L.Activation("tanh", dtype="float64")]
    return keras.Sequential([keras.Input((None,), dtype="int64"), *layers])


MODELS = [cells, bidirectional, surroundings, frames, merges, nested, stacked, convolutional, heads, double]
