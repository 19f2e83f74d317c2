"""The fast forms of convolution and of the Fourier transform, against PyTorch and NumPy."""

import functools

import numpy as np
import onnx
import pytest

import lstmc
from lstmc import TensorType, ops
from tests.backend.llvm.test_bounds import TARGETS, run_guarded

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype("float32")


def products(model):
    return sum(node.op == "matmul" for node in model.optimized.walk())


@pytest.mark.parametrize(
    ("width", "kernel", "options", "count"),
    [
        (16, (3, 3), {"padding": 1}, 5),
        (13, (2, 3), {"stride": (2, 1), "dilation": (2, 1)}, 5),
        (16, (3, 3), {"stride": (1, 2)}, 1),
        (16, (3, 4), {}, 1),
        (5, (3, 3), {}, 1),
    ],
)
def test_winograd_takes_rows_of_three_taps_at_any_height(width, kernel, options, count):
    torch = pytest.importorskip("torch")
    weight, bias = normal(33, 17, *kernel) / 12, normal(33)
    module = lstmc.trace(lambda x: ops.conv2d(x, weight, bias, **options), TensorType((2, 17, "T", width)))
    model = lstmc.compile(module)
    assert products(model) == count
    for x in (normal(2, 17, height, width) for height in (3, 20)):
        right = torch.conv2d(*(torch.tensor(a, dtype=torch.float64) for a in (x, weight, bias)), **options)
        np.testing.assert_allclose(model.run({"x": x})["output"], right, atol=2e-5)


@pytest.mark.parametrize("height", [9, "T"])
def test_winograd_gives_what_pytorch_does_for_infinities_and_huge_numbers(height):
    torch = pytest.importorskip("torch")
    weight, x = normal(33, 17, 3, 3) / 12, normal(2, 17, 9, 13)
    weight[::2, :8, 1, 1] = 0
    module = lstmc.trace(lambda x: ops.conv2d(x, weight, padding=1), TensorType((2, 17, height, 13)))
    model = lstmc.compile(module)
    assert products(model) == (17 if height == 9 else 5)
    plain = model.run({"x": x})["output"]
    x[0, 3, 1, 2], x[0, 4, 2, 3], x[0, 5, 8, 12], x[0, 6, 5:7, 6:8] = np.inf, -np.inf, np.nan, 3e38
    patches = torch.nn.functional.unfold(torch.tensor(x, dtype=torch.float64), 3, padding=1)
    right = (torch.tensor(weight).reshape(33, -1, 1) * patches[:, None]).sum(2).reshape(2, 33, 9, 13).float()
    found = model.run({"x": x})["output"]
    is_huge = (right.abs() > 1e30).numpy() & right.isfinite().numpy()
    np.testing.assert_allclose(found[is_huge], right[is_huge], atol=1e33)
    np.testing.assert_allclose(found[~is_huge], right[~is_huge], atol=2e-5)
    np.testing.assert_array_equal(found[1], plain[1])


@pytest.mark.parametrize(
    ("shape", "dilation", "count"), [((2, 33, 37), 1, 5), ((1, 32, 61), 3, 5), ((1, 17, 13, 21), (2, 3), 17)]
)
@pytest.mark.parametrize("precision", [None, "int16"])
def test_winograd_takes_dilations_and_sequences(shape, dilation, count, precision):
    torch, name = pytest.importorskip("torch"), f"conv{len(shape) - 2}d"
    weight, x = normal(130, shape[1], *[3] * len(shape[2:])) / 12, normal(*shape)
    options = {"dilation": dilation, "padding": 1}
    model = lstmc.compile(lstmc.trace(lambda x: getattr(ops, name)(x, weight, **options), x), precision=precision)
    assert products(model) == count
    x[0, 1, ..., 5:7] = np.inf
    found, right = model.run({"x": x})["output"], getattr(torch, name)(torch.tensor(x), torch.tensor(weight), **options)
    is_checked = right.isfinite().numpy() | (precision is None)
    np.testing.assert_allclose(found[is_checked], right.numpy()[is_checked], atol=2e-3 if precision else 2e-5)
    np.testing.assert_array_equal(np.sign(found)[right.isinf()], right[right.isinf()].sign())


def test_winograd_serves_stacked_calls_and_pools():
    weight, x = normal(32, 16, 3, 3) / 12, normal(3, 1, 16, 8, 8)
    x[1, 0, 2, 3, 4] = np.inf
    module = lstmc.trace(lambda x, n: {"y": ops.conv2d(x, weight, padding=1), "m": n + 1}, x[0], normal(1))
    model, carry = lstmc.compile(module), {"n": "m"}
    alone = [model.run({"x": each, "n": normal(1)})["y"] for each in x]
    np.testing.assert_array_equal(model.stream(carry=carry).run_many({"x": x})["y"], alone)
    np.testing.assert_array_equal(model.pool(3, carry=carry).run({"x": x})["y"], alone)
    assert np.isinf(alone[1]).sum() == 32 * 9


@pytest.mark.parametrize("outlier", [-1e9, np.inf, np.nan])
@pytest.mark.parametrize(
    ("name", "weight", "options"),
    [
        ("conv2d", (32, 16, 3, 3), {"padding": 1}),
        ("conv2d", (2, 16, 3, 3), {"padding": 1}),
        ("conv2d", (16, 1, 3, 3), {"groups": 16, "stride": 2}),
        ("conv2d", (8, 4, 2, 3), {"groups": 4, "dilation": 2}),
        ("conv_transpose2d", (16, 32, 3, 3), {}),
        ("conv_transpose2d", (16, 8, 3, 5), {"stride": 2}),
        ("conv_transpose2d", (16, 8, 2, 2), {"stride": 3}),
    ],
)
def test_an_outlier_reaches_only_the_windows_that_hold_it(name, weight, options, outlier):
    weight = normal(*weight) / 12
    layer = functools.partial(getattr(ops, name), weight=weight, **options)
    fast, x = lstmc.jit(lambda x: layer(x)), normal(1, 16, 8, 32)
    for column in (18, 19):
        marker = np.zeros_like(x)
        marker[..., column] = 1
        is_clear = getattr(ops, name)(marker, np.ones_like(weight), **options) == 0
        np.testing.assert_array_equal(fast(np.where(marker, np.float32(outlier), x))[is_clear], fast(x)[is_clear])


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 6, 9, 13), (5, 6, 5, 5), {"padding": (2, 1)}),
        ((1, 6, 11, 9), (26, 3, 3, 4), {"groups": 2, "dilation": (2, 2)}),
        (("B", 4, 7, 71), (14, 2, 3, 2), {"groups": 2, "stride": 2, "padding": 1}),
        ((1, 5, 8, 35), (5, 1, 5, 3), {"groups": 5}),
        ((1, 9, 133), (7, 9, 15), {"stride": 2, "padding": 7}),
    ],
)
def test_few_output_channels_are_sums_over_windows(shape, weight, options):
    torch, name = pytest.importorskip("torch"), f"conv{len(shape) - 2}d"
    arrays = normal(*(3 if size == "B" else size for size in shape)), normal(*weight), normal(weight[0])
    layer = functools.partial(getattr(ops, name), **options)
    module = lstmc.trace(lambda x: layer(x, *arrays[1:]), TensorType(shape))
    assert products(lstmc.compile(module)) == 0
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    right = getattr(torch, name)(*tensors, **options)
    for target in TARGETS[:2]:
        np.testing.assert_allclose(
            run_guarded(module, [{"x": arrays[0]}], target)[0]["output"], right.detach(), atol=1e-4
        )
    found = lstmc.jit(lstmc.grad(lambda *arrays: ops.sin(layer(*arrays) / 9).sum(), (0, 1, 2)))(*arrays)
    for ours, theirs in zip(found, torch.autograd.grad((right / 9).sin().sum(), tensors), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "weight", "options"),
    [
        ("conv2d", (2, 6, 21, 13), (54, 3, 3, 2), {"groups": 2, "stride": 2, "padding": 1}),
        ("conv2d", (1, 6, 21, 13), (6, 2, 2, 3), {"groups": 3, "stride": (2, 1)}),
        ("conv2d", (1, 9, 7, 9), (3, 9, 1, 1), {}),
        ("conv_transpose2d", (1, 6, 9, 7), (6, 3, 2, 3), {"groups": 2, "stride": (2, 1), "padding": (0, 1)}),
        ("conv_transpose1d", (2, 5, 37), (5, 2, 6), {"stride": 6, "padding": 2}),
    ],
)
def test_constant_weights_with_few_outputs_keep_the_channels_first(name, shape, weight, options):
    torch, x, weight = pytest.importorskip("torch"), normal(*shape), normal(*weight)
    module = lstmc.trace(lambda x: getattr(ops, name)(x, weight, **options), x)
    assert not {"matmul", "scatter"} & {node.op.name for node in module.walk()}
    right = getattr(torch, name)(torch.tensor(x), torch.tensor(weight), **options)
    np.testing.assert_allclose(run_guarded(module, [{"x": x}])[0]["output"], right, atol=1e-5)


@pytest.mark.parametrize("faint", [0, 1e-6])
@pytest.mark.parametrize("filters", [slice(None), slice(1)])
def test_an_outlier_under_a_masked_tap_does_not_spoil_a_result(filters, faint):
    weight, x = normal(32, 16, 3, 3) / 12, normal(1, 16, 10, 10)
    weight[filters, :, :, 2] *= faint
    x[..., 6:] = -1e6
    found = lstmc.jit(lambda x: ops.conv2d(x, weight))(x)
    right = ops.conv2d(np.float64(x), np.float64(weight))
    np.testing.assert_allclose(found[:, filters, :, :5], right[:, filters, :, :5], atol=2e-5)


def test_winograd_leaves_narrow_and_pruned_weights_alone():
    def compiled(weight, **options):
        return lstmc.compile(lstmc.trace(lambda x: ops.conv2d(x, weight), TensorType((1, 32, 20, 20))), **options)

    weight = normal(64, 32, 3, 3)
    assert products(compiled(weight * (rng.random((64, 32, 1, 1)) < 0.2))) == 1
    assert [products(compiled(weight, precision=name)) for name in ("float16", "int8")] == [1, 1]


@pytest.mark.parametrize("seed", range(12))
def test_random_grouped_convolutions_before_and_after_a_dense_one(seed):
    torch, r = pytest.importorskip("torch"), np.random.default_rng(seed)
    groups, (inputs, outputs) = int(r.choice([2, 3, 8])), [(1, 1), (1, 3), (4, 1), (3, 9)][seed % 4]
    kernel, stride, dilation, padding = (
        tuple(r.integers(low, high, 2).tolist()) for low, high in [(1, 4), (1, 3), (1, 3), (0, 3)]
    )
    options = {"stride": stride if seed % 3 else 1, "dilation": dilation, "padding": padding, "groups": groups}
    x, bias = normal(2, groups * inputs, 9, int(r.choice([7, 21]))), normal(groups * outputs)
    arrays = x, normal(groups * inputs, groups * inputs, 1, 1), normal(groups * outputs, inputs, *kernel), bias

    def network(library, x, dense, weight, bias):
        ys = [library.conv2d(y, weight, bias, **options) for y in (x, library.conv2d(x, dense))]
        return *ys, library.conv_transpose2d(ys[0], weight, **options | {"padding": 0})

    found = lstmc.jit(lambda x: network(ops, x, *arrays[1:]))(x)
    for ours, right in zip(found, network(torch, *map(torch.tensor, arrays)), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5 * right.abs().max())


@pytest.mark.parametrize("points", [100, 128, 270, 320, 400, 480, 512, 960, 4096, 2**15])
def test_an_fft_is_as_accurate_as_the_type_allows_and_has_few_constants(points):
    def both(x):
        return (spectrum := ops.fft.rfft(x)), ops.fft.irfft(spectrum + np.float32([0, 1]), points)

    x = normal(3, points)
    module = lstmc.trace(both, TensorType(("B", points)))
    assert sum(node.result.type.size for node in module.walk() if node.op == "constant") < 12 * points + 500
    native = points in (270, 400, 512)
    spectrum, signal = lstmc.compile(module, backend="llvm" if native else "interpreter").run({"x": x}).values()
    right = np.fft.rfft(x.astype(float))
    np.testing.assert_allclose(spectrum.view("complex64")[..., 0], right, atol=1e-6 * points**0.5)
    np.testing.assert_allclose(signal, np.fft.irfft(right + 1j), atol=2e-6 * points**0.25)


def test_the_gradient_of_an_fft():
    torch, x, weights = pytest.importorskip("torch"), normal(2, 300), normal(61, 2)
    found = lstmc.grad(lambda x: (ops.fft.rfft(x, 120) ** 2 * weights).sum())(x)
    power = lambda x: (torch.view_as_real(torch.fft.rfft(x, 120)) ** 2 * torch.tensor(weights)).sum()  # noqa: E731
    np.testing.assert_allclose(found, torch.func.grad(power)(torch.tensor(x)), atol=2e-4)


@pytest.mark.parametrize(("parts", "inverse", "points"), [(1, 0, 200), (2, 0, 128), (2, 1, 120), (2, 1, 14)])
def test_two_sided_transforms_in_onnx(parts, inverse, points):
    x = normal(2, points, parts)
    graph = f"dft (float[2, {points}, {parts}] x) => (float[2, {points}, 2] y) {{ y = DFT<inverse={inverse}>(x) }}"
    y = lstmc.load(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph}'))(x)
    right = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float) @ [1, 1j][:parts])
    np.testing.assert_allclose(y.view("complex64")[..., 0], right, atol=2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_random_transposed_convolutions_with_strides_and_few_outputs(seed):
    torch, r = pytest.importorskip("torch"), np.random.default_rng(seed)
    groups, inputs, outputs = [(1, 3, 9), (4, 1, 1), (1, 6, 2), (2, 3, 8)][seed % 4]
    stride = [(1, 2), (2, 2), (3, 1), (1, 4), (1, 1)][seed % 5]
    options = {"stride": stride, "padding": r.integers(0, 4, 2).tolist(), "output_padding": r.integers(stride).tolist()}
    arrays = normal(2, groups * inputs, 7, 9), normal(groups * inputs, outputs, *r.integers(2, 7, 2))
    arrays += (normal(groups * outputs),)
    found = lstmc.jit(lambda x: ops.conv_transpose2d(x, *arrays[1:], groups=groups, **options))(arrays[0])
    np.testing.assert_allclose(
        found, torch.conv_transpose2d(*map(torch.tensor, arrays), groups=groups, **options), atol=2e-5
    )


def test_a_short_stride_needs_no_overlapping_additions():
    weight = normal(8, 8, 2, 5)
    module = lstmc.trace(lambda x: ops.conv_transpose2d(x, weight, stride=(1, 2)), TensorType((1, 8, "T", 20)))
    assert "scatter" not in {str(node.op) for node in module.walk()}


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 17, 33), (1, 3, 2), (4, 1, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_may_leave_nothing(groups, inputs, outputs, stride):
    torch, weight = pytest.importorskip("torch"), normal(groups * inputs, outputs, 3, 3) / 12
    options = {"stride": (1, stride), "padding": (2, 1), "groups": groups}
    module = lstmc.trace(lambda x: ops.conv_transpose2d(x, weight, **options), TensorType((1, len(weight), "T", 8)))
    model, x = lstmc.compile(module), normal(1, len(weight), 3, 8)
    right = torch.conv_transpose2d(torch.tensor(x), torch.tensor(weight), **options)
    np.testing.assert_allclose(model.run({"x": x})["output"], right, atol=2e-5)
    assert model.run({"x": x[:, :, :2]})["output"].shape == right[:, :, :0].shape
    with pytest.raises(lstmc.Error, match="T >= 2"):
        model.run({"x": x[:, :, :1]})
