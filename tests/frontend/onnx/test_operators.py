"""Operators over symbolic sizes and in older opsets, which ONNX's node tests leave out."""

import itertools

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from tests.frontend.onnx.support import assert_matches_runtime, model_of, normal

SIZES = {"B": 2, "T": 9}, {"B": 1, "T": 6}, {"B": 3, "T": 16}
WEIGHTS = {"w": normal(6, 4, 3), "grouped": normal(6, 2, 3), "depthwise": normal(4, 1, 2), "bias": normal(6)}
SMALL = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1}>"
LENGTH = "t = Shape<start=2>(x)"

# Each takes x, which is [B, 4, T].
GRAPHS = {
    "conv": "y = Conv<strides=[2], pads=[1, 2], dilations=[2]>(x, w, bias)",
    "conv_same": 'y = Conv<strides=[3], auto_pad="SAME_LOWER">(x, w)',
    "conv_groups": 'y = Conv<group=2, auto_pad="SAME_UPPER">(x, grouped, bias)',
    "conv_depthwise": "y = Conv<group=4>(x, depthwise)",
    "conv_transpose": "c = Conv(x, w) y = ConvTranspose<group=2, strides=[2], pads=[1, 0], output_padding=[1]>(c, w)",
    "conv_transpose_same": 'c = Conv(x, w) y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(c, w)',
    "max_pool": "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
    "mean_pool": "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)",
    "reflect": 'p = Constant<value_ints=[0, 0, 3, 0, 0, 2]>() y = Pad<mode="reflect">(x, p)',
    "wrap": 'p = Constant<value_ints=[0, 1, 3, 0, 0, 2]>() y = Pad<mode="wrap">(x, p)',
    "pad_to_even": f"{LENGTH} odd = Mod(t, two) p = Concat<axis=0>(zero, odd) y = Pad(x, p, , two)",
    "second_half": f"{LENGTH} h = Div(t, two) y = Slice(x, h, t, two)",
    "from_the_end": f"{LENGTH} h = Div(t, two) n = Neg(h) y = Slice(x, n, t, two)",
    "float_sizes": f"{LENGTH} f = Cast<to=1>(t) k = Constant<value_float=3.0>() q = Div(f, k) c = Ceil(q)"
    " n = Cast<to=7>(c) y = Slice(x, zero, n, two)",
    "last_by_size": f"{LENGTH} i = Sub(t, one) y = Gather<axis=2>(x, i)",
    "first_by_size": f"{LENGTH} i = Neg(t) y = Gather<axis=2>(x, i)",
    "index_of_either_sign": f"{LENGTH} k = Constant<value_ints=[9]>() i = Sub(t, k) y = Gather<axis=2>(x, i)",
    "negative_divisor": f"{LENGTH} d = Neg(two) n = Div(t, d) y = Slice(x, n, t, two)",
    "negative_float_divisor": f"{LENGTH} f = Cast<to=1>(t) k = Constant<value_float=-4.0>() q = Div(f, k) c = Ceil(q)"
    " n = Cast<to=7>(c) y = Slice(x, n, t, two)",
    "max_pool_indices": "m, y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
    "max_pool_ties": "u = Unsqueeze(x, one) r = Floor(u)"
    " m, y = MaxPool<kernel_shape=[2, 3], dilations=[2, 1], pads=[1, 2, 0, 1], storage_order=1>(r)",
    "unread_indices": "y, indices = MaxPool<kernel_shape=[2]>(x)",
    "tile": f"{LENGTH} r = Concat<axis=0>(two, t, one) y = Tile(x, r)",
    "expand_minus_one": "s = Shape(x) e = Equal(s, last) k = Where(e, one, s) m = ReduceMax(x, two) y = Expand(m, k)",
    "range": f"{LENGTH} s = Squeeze(t) z = Squeeze(zero) d = Constant<value_int=-2>() y = Range(s, z, d)",
    "size_as_data": "n = Size(x) f = Cast<to=1>(n) y = Div(x, f)",
    "fold_time": "s = Constant<value_ints=[0, -1, 2]>() y = Reshape(x, s)",
    "uneven_split": "y, rest = Split<axis=2, num_outputs=2>(x)",
    "sort": f"{LENGTH} r = Round(x) v, y = TopK<largest=0>(r, t)",
    "einsum": 'y = Einsum<equation="bct,bcu,kcl->btul">(x, x, w)',
    "broadcast_product": "u = Unsqueeze(x, one) v = Transpose<perm=[0, 2, 1]>(w) y = MatMul(v, u)",
    "resize": 's = Constant<value_floats=[1.0, 1.0, 1.5]>() y = Resize<mode="linear">(x, , s)',
    "stft": "r = ReduceSum<keepdims=0>(x, one) s = Unsqueeze(r, two) h = Squeeze(two) y = STFT(s, h, bias)",
    "sequence": "s = SplitToSequence<axis=1, keepdims=0>(x) i = Squeeze(one) a = SequenceAt(s, i)"
    " e = SequenceErase(s, i) n = SequenceInsert(e, a) y = ConcatFromSequence<axis=0, new_axis=1>(n)",
}
OLDER = {
    "softmax_flattens": (11, "y = Softmax(x)"),
    "slice": (9, "y = Slice<starts=[1, -4], ends=[1000, -1], axes=[1, 2]>(x)"),
    "pad": (7, "y = Pad<pads=[0, 1, 0, 0, 0, -2], value=1.5>(x)"),
    "clip": (7, "y = Clip<min=-0.5>(x)"),
    "split": (11, "a, y = Split<axis=1, split=[1, 3]>(x)"),
    "squeeze": (11, "s = ReduceSum<axes=[1]>(x) y = Squeeze<axes=[1]>(s)"),
    "top_k": (9, "y, i = TopK<k=2>(x)"),
    "upsample": (7, "y = Upsample<scales=[1.0, 1.0, 2.0]>(x)"),
    "dropout": (7, "y = Dropout<ratio=0.3>(x)"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_compilation_serves_every_size(name, backend):
    model = model_of(f"(float[B, 4, T] x) => (y) {SMALL} {{ {GRAPHS[name]} }}", **WEIGHTS)
    assert_matches_runtime(model, backend, *SIZES)


@pytest.mark.parametrize("name", OLDER)
def test_older_opsets_keep_their_meaning(name):
    opset, nodes = OLDER[name]
    assert_matches_runtime(model_of(f"(float[B, 4, T] x) => (y) {{ {nodes} }}", opset), "interpreter", *SIZES)


def test_an_old_batch_normalization_in_training_mode_is_refused():
    text = "(float[B, 4] x) => (y) { y, a, b, c, d = BatchNormalization(x, v, v, v, v) }"
    with pytest.raises(lstmc.Error, match="training mode"):
        lstmc.load(model_of(text, 9, v=normal(4)))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_at_every_length(step):
    for start, end in itertools.product([0, 2, -1, -4, 2**63 - 1, -(2**63)], [0, 3, -2, 2**31 - 2, -(2**63) + 1]):
        bounds = {"start": [start], "end": [end], "axis": [0], "step": [step]}
        model = model_of("(float[T] x) => (y) { y = Slice(x, start, end, axis, step) }", **bounds)
        assert_matches_runtime(model, "interpreter", *({"T": length} for length in (0, 1, 3, 7)))


@pytest.mark.parametrize("index", [3, -4, 2**40])
@pytest.mark.parametrize("op", ["Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, x)"])
def test_an_index_out_of_range_fails_the_run(op, index, backend):
    model = lstmc.compile(model_of(f"(float[3] x, int64[3] i) => (y) {{ y = {op} }}"), backend=backend)
    with pytest.raises(lstmc.Error, match="index is out of range"):
        model.run({"x": normal(3), "i": [0, index, 1]})
    assert np.array_equal(model.run({"x": [1, 2, 3], "i": [-1, 1, 0]})["y"], [3, 2, 1])


def test_a_constant_index_out_of_range_is_refused_at_once_or_on_entry():
    text = "(float[{}] x) => (y) <int64[2] i = {{0, 3}}> {{ y = Gather(x, i) }}"
    with pytest.raises(lstmc.Error, match="Gather node 'y': the index 3 is out of range"):
        lstmc.load(model_of(text.format(3)))
    with pytest.raises(lstmc.Error, match="T >= 4"):
        interpret(lstmc.load(model_of(text.format("T"))), {"x": normal(3)})


def test_a_squeeze_whose_rank_would_follow_a_size_refuses_that_size():
    module = lstmc.load(model_of("(float[B, 1] x) => (y) { y = Squeeze(x) }"))
    assert interpret(module, {"x": normal(2, 1)})["y"].shape == (2,)
    with pytest.raises(lstmc.Error, match=r"B >= 2 \(for Squeeze node.*give it axes.*--shape"):
        interpret(module, {"x": normal(1, 1)})


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float64", 4e-15)])
def test_composed_functions_are_accurate_everywhere(dtype, rtol, backend):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 61), np.linspace(0, 3, 301), [89.0, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    names = ["Atan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]
    nodes = " ".join(f"{name.lower()} = {name}(x)" for name in names)
    element = {"float32": "float", "float64": "double"}[dtype]
    model = model_of(f"({element}[N] x) => ({', '.join(names).lower()}) {{ {nodes} }}")
    for name, found in lstmc.compile(model, backend=backend).run({"x": x}).items():
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(found, expected, rtol=rtol, err_msg=name)


def test_integer_powers_are_exact(backend):
    model = lstmc.compile(model_of("(int64[N] x, int64[N] n) => (y) { y = Pow(x, n) }"), backend=backend)
    found = model.run({"x": [3, -7, 0, 2, -1], "n": [39, 21, 0, -1, -3]})["y"]
    assert found.tolist() == [3**39, -(7**21), 1, 0, -1]


def test_a_float_remainder_is_exact(backend):
    model = lstmc.compile(model_of("(float[N] x, float[N] d) => (y) { y = Mod<fmod=1>(x, d) }"), backend=backend)
    x, divisor = normal(200) * 1e5, np.abs(normal(200))[::-1] + np.float32(0.1)
    assert np.array_equal(model.run({"x": x, "d": divisor})["y"], np.fmod(x, divisor))
    assert model.run({"x": [-1e30], "d": [7.0]})["y"] == np.fmod(np.float32(-1e30), 7)


def test_an_empty_sequence_zeroes_the_state_unless_it_is_carried():
    text = """(float[T, 1, 2] x, float[1, 1, 3] h) => (state, doubled) {
        y, last = RNN(x, w, r, , , h)
        state = Transpose<perm=[1, 0, 2]>(last)
        doubled = Add(last, last)
    }"""
    module = lstmc.load(model_of(text, w=normal(1, 3, 2), r=normal(1, 3, 3)))
    inputs = {"x": normal(0, 1, 2), "h": normal(1, 1, 3)}
    assert not interpret(module, inputs)["state"].any()
    assert not interpret(module, inputs, carried=["doubled"])["state"].any()
    assert np.array_equal(interpret(module, inputs, carried=["state"])["state"], inputs["h"])


def test_local_functions_are_inlined_with_their_attributes(backend):
    text = """(float[T] x) => (float[T] y) { a = local.Twice<slope=0.5>(x) y = local.Leaky(a) }
        <domain: "local", opset_import: ["": 20]>
        Leaky <slope: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }
        <domain: "local", opset_import: ["": 20, "local": 1]>
        Twice <slope> (p) => (q) { a = local.Leaky<slope: float = @slope>(p) q = local.Leaky<slope: float = @slope>(a) }
    """
    assert lstmc.compile(model_of(text), backend=backend).run({"x": [-16, 3]})["y"].tolist() == [-1, 3]


def test_nodes_may_come_in_any_order_and_unused_ones_may_be_unsupported():
    model = model_of("(float[2] x) => (y) { y = Neg(a) unused = NonZero(x) a = Relu(x) }")
    before = onnx.ModelProto.FromString(model.SerializeToString())
    assert interpret(lstmc.load(model), {"x": [-1, 2]})["y"].tolist() == [0, -2]
    assert model == before


def test_squeeze_without_axes_takes_a_batch_that_is_fixed_at_one():
    model = lstmc.compile(model_of("(float[B, 1] x) => (y) { y = Squeeze(x) }"), shapes={"x": (1, 1)})
    assert model.run({"x": [[3.0]]})["y"].shape == ()


def test_max_pool_indices_never_point_into_the_padding(backend):
    model = model_of("(float[1, 1, T] x) => (y) { m, y = MaxPool<kernel_shape=[3], pads=[1, 1]>(x) }")
    x = np.float32([[[-np.inf, -np.inf, -np.inf, 0, np.nan, 0, 0]]])
    assert lstmc.compile(model, backend=backend).run({"x": x})["y"].ravel().tolist() == [0, 0, 3, 4, 4, 4, 5]


def masking(last, start=0, step=1):
    return model_of(f"""(float[B, T] x, int64[B] lengths) => (y)
        <int64 start = {{{start}}}, int64 step = {{{step}}}, int64[1] second = {{1}}, float nothing = {{0}}> {{
        longest = ReduceMax<keepdims=0>(lengths) times = Range(start, longest, step)
        ends = Unsqueeze(lengths, second) mask = Less(times, ends) {last} }}""")


@pytest.mark.parametrize(("start", "step", "steps"), [(0, 1, 5), (1, 3, 2), (12, -2, 4)])
def test_a_range_from_data_takes_the_size_of_the_axis_that_it_meets(start, step, steps, backend):
    call = {"B": 2, "T": steps, "lengths": [2, 5]}
    model = assert_matches_runtime(masking("y = Where(mask, x, nothing)", start, step), backend, call)
    assert model.outputs["y"].shape == ("B", "T")
    for wrong in (steps - 1, steps + 1):
        with pytest.raises(lstmc.Error, match=r"Range node.*does not fit the other sizes"):
            model.run({"x": normal(2, wrong), "lengths": [2, 5]})


@pytest.mark.parametrize("last", ["y = Not(mask)", "a, y = Split<axis=1, num_outputs=2>(mask)"])
def test_a_range_from_data_that_meets_no_axis_has_a_size_of_its_own(last, backend):
    assert_matches_runtime(masking(last), backend, {"B": 2, "T": 3, "lengths": [2, 6]})


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_division_by_zero_is_an_error(operator, backend):
    model = lstmc.compile(model_of(f"(int32[2] x, int32[2] d) => (y) {{ y = {operator}(x, d) }}"), backend=backend)
    assert model.run({"x": [7, 7], "d": [2, 3]})["y"][0] == (3 if operator == "Div" else 1)
    with pytest.raises(lstmc.Error, match="divided by zero"):
        model.run({"x": [7, 7], "d": [2, 0]})
