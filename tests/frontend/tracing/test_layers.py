"""Each expression is run by PyTorch and by lstmc.ops, for its value and its gradients."""

import types

import numpy as np
import pytest

import lstmc
from lstmc import ops

torch = pytest.importorskip("torch")


def padded(x, widths, mode):
    """NumPy says where each element comes from, and PyTorch differentiates that."""
    return x.flatten()[torch.from_numpy(np.pad(np.arange(x.numel()).reshape(x.shape), widths, mode))]


def inverse(spectrum, n=None, axis=-1, norm=None):
    return torch.fft.irfft(torch.view_as_complex(spectrum.contiguous()), n, axis, norm)


def short_time(x, *args, **options):
    return torch.view_as_real(torch.stft(x, *args, **options, return_complex=True))


def inverse_short_time(spectrum, *args, **options):
    return torch.istft(torch.view_as_complex(spectrum.contiguous()), *args, **options)


TORCH = types.SimpleNamespace(**vars(torch.nn.functional) | {"pad": padded})
TORCH.fft = types.SimpleNamespace(
    rfft=lambda x, n=None, axis=-1, norm=None: torch.view_as_real(torch.fft.rfft(x, n, axis, norm)),
    irfft=inverse,
    stft=short_time,
    istft=inverse_short_time,
)
pytestmark = pytest.mark.filterwarnings(
    "ignore:A window was not provided", "ignore:Using padding='same'", "ignore:The length of signal"
)

# `ties` and `grid` hold few values, so that most windows have several largest elements.
SHAPES = {
    "x": ("B", 4, "T"),
    "image": ("B", 4, 5, "T"),
    "ties": ("B", 2, "T"),
    "grid": ("B", 2, 5, "T"),
    "spectrum": ("B", "T", 2),
    "w": (6, 4, 3),
    "w2": (4, 2, 2, 3),
    "bias": (6,),
    "gain": (4, 5),
}
DYNAMIC = {name: {axis: n for axis, n in enumerate(shape) if isinstance(n, str)} for name, shape in SHAPES.items()}
EXPRESSIONS = {
    "convolution": """
        conv1d(x, w, bias, 2, 3, 2); conv1d(x[0], w, padding="valid"); conv1d(x, w[..., :2], None, 1, "same", 3)
        conv1d(x, w[:4, :1], groups=4); conv2d(image, w2, bias[:4], (1, 2), (0, 1), (2, 1), 2)
        conv2d(image[0], w2, padding="same", groups=2)
    """,
    "transposed": """
        conv_transpose1d(x, w[:4, :3], bias, 3, 1, 2, 2, 2); conv_transpose1d(x[0], w[:4], None, 1, 0, 1, 1, 2)
        conv_transpose2d(image, w2, bias[:2], (2, 1), (0, 2), (1, 0))
    """,
    "largest": """
        max_pool1d(ties, 2); max_pool1d(ties[0], 3, 2, 1, 2, True); max_pool1d(ties, ties.shape[-1])
        max_pool2d(grid, (2, 3), (1, 2), 1, (2, 1), True); max_pool2d(grid[0], 3, 2, 1, return_indices=True)[1] * 1.0
        max_pool2d(grid, 5, 2, 2)
    """,
    "average": """
        avg_pool1d(x, 3); avg_pool1d(x[0], 3, 2, 1, True); avg_pool1d(x, 4, 3, 2, True, False)
        avg_pool1d(x, x.shape[-1]); avg_pool2d(image, (2, 3), None, 1, True); avg_pool2d(image, 2, 2, 1, True, True, 5)
    """,
    "padding": """
        pad(x, ((0, 0), (3, 1), (2, 25)), "reflect"); pad(x, ((0, 0), (0, 4), (30, 1)), "symmetric")
        pad(x, ((1, 0), (0, 0), (0, 3)), "edge"); pad(x, ((0, 2), (9, 0), (12, 3)), "wrap"); pad(w[:1], 2, "reflect")
    """,
    "layer_norm": """
        layer_norm(x, (x.shape[-1],)); layer_norm(image.swapaxes(1, 3).swapaxes(2, 3), (4, 5), gain, gain * 2, 0.1)
        layer_norm(spectrum, [2], None, bias[:2], 0.5)
    """,
    "fourier": """
        fft.rfft(x, 12); fft.rfft(image, axis=2, norm="ortho"); fft.irfft(spectrum, 21, norm="forward")
        fft.irfft(fft.rfft(x, axis=1), axis=1); fft.stft(x[:, 0], 8); fft.stft(x[0, 0], 9, 3, 6, bias, normalized=True)
        fft.stft(x[:, 1], 6, 2, window=bias, center=False, onesided=False); fft.stft(x[0], 5, pad_mode="circular")
    """,
    "inverse": """
        fft.istft(image[..., :2], 6, 2, window=bias, length=7)
        fft.istft(image[0, :, :, :2], 4, 3, center=False, length=40)
        fft.istft(image[:, :2].swapaxes(1, 3).swapaxes(1, 2), 9, 2, 6, bias, normalized=True)
        fft.istft(fft.stft(x[:, 0], 8) ** 2, 8, length=x.shape[-1]); fft.istft(fft.stft(x[0, 0], 7, 3) ** 2, 7, 3)
    """,
}


def arrays(dtype, **sizes):
    generator = np.random.default_rng(0)
    drawn = {name: generator.normal(size=[sizes.get(n, n) for n in shape]) for name, shape in SHAPES.items()}
    return {name: (np.sign(x) if name in ("ties", "grid") else x).astype(dtype) for name, x in drawn.items()}


def listed(group):
    return [text.strip() for text in EXPRESSIONS[group].replace("\n", ";").split(";") if text.strip()]


def from_torch(group, inputs):
    """Each value, and the gradients of a sum in which every element counts differently."""
    tensors = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in inputs.items()}
    values = [eval(f"F.{text}", {"F": TORCH, "fft": TORCH.fft}, tensors) for text in listed(group)]
    sum((y.flatten() * (torch.arange(y.numel()) % 7 - 2)).sum() for y in values).backward()
    gradients = {name: np.zeros(x.shape) if x.grad is None else x.grad.numpy() for name, x in tensors.items()}
    return [y.detach().numpy() for y in values], gradients


def ours(group):
    def values(inputs):
        return [eval(f"F.{text}", {"F": ops, "fft": ops.fft}, inputs) for text in listed(group)]

    def loss(inputs):
        return sum((y.ravel() * (ops.arange(y.size) % 7 - 2).astype(y.dtype)).sum() for y in values(inputs))

    return lambda inputs: (values(inputs), lstmc.grad(loss)(inputs))


def assert_matches_torch(group, function, inputs, tolerance):
    (values, gradients), (right_values, right_gradients) = function(inputs), from_torch(group, inputs)
    pairs = [*zip(listed(group), values, right_values, strict=True)]
    for name, found, expected in pairs + [(name, gradients[name], right_gradients[name]) for name in inputs]:
        assert found.shape == expected.shape, name
        assert found.dtype == inputs["x"].dtype or "return_indices" in name
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max(), err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float16", 2e-3)])
@pytest.mark.parametrize("group", EXPRESSIONS)
def test_eagerly(group, dtype, tolerance):
    assert_matches_torch(group, ours(group), arrays(dtype, B=2, T=8), tolerance)


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_one_compilation_serves_every_size(group):
    fast = lstmc.jit(ours(group), dynamic={f"inputs.{name}": axes for name, axes in DYNAMIC.items() if axes})
    for batch, length in [(2, 9), (1, 6), (3, 40)]:
        assert_matches_torch(group, fast, arrays("float32", B=batch, T=length), 1e-5)


def test_float16_sums_are_wide():
    def sums(x):
        return (
            ops.conv1d(x, ops.full_like(x, 2**-12)),
            ops.avg_pool1d(x, x.shape[-1]),
            ops.layer_norm(x * ops.asarray([1, -1] * 2048, x.dtype), 4096)[..., :1],
            ops.fft.rfft(x, 1024, norm="forward")[:, :, :1, 0],
        )

    x = np.full((1, 1, 4096), 300, "float16")
    for results in (sums(x), lstmc.jit(sums)(x)):
        assert [(y.item(), y.dtype) for y in results] == [(value, "float16") for value in (300, 300, 1, 300)]


@pytest.mark.parametrize("window", [(3, 1, 1), (2, 1, 1, 2), (17, 1, 8)])
def test_max_pooling_of_infinities_nan_and_integers(window):
    x = np.float32([[*[-np.inf] * 12, 0, np.nan, np.nan, np.nan, 0, np.inf, np.inf]])
    tensor = torch.tensor(x, requires_grad=True)
    expected = TORCH.max_pool1d(tensor, *window)
    expected.sum().backward()
    np.testing.assert_array_equal(ops.max_pool1d(x, *window), expected.detach())
    np.testing.assert_array_equal(lstmc.grad(lambda x: ops.max_pool1d(x, *window).sum())(x), tensor.grad)
    assert ops.max_pool1d(np.int8([[-128, -128, 127, 127]]), 2, padding=1).tolist() == [[-128, 127, 127]]


def test_one_hot():
    fast, indices = lstmc.jit(lambda i: ops.one_hot(i, 3), dynamic={"i": {0: "T"}}), np.int8([[2, 0], [1, 1]])
    np.testing.assert_array_equal(fast(indices), np.eye(3, dtype="float32")[indices], strict=True)
    assert ops.one_hot([2, 0], 3, dtype=bool, axis=0).tolist() == [[False, True], [False, False], [True, False]]
    assert lstmc.grad(lambda w: (ops.one_hot(indices, 3) @ w).sum())(np.ones(3, "float32")).tolist() == [1, 2, 1]
    for wrong in (-1, 3):
        with pytest.raises(lstmc.Error, match="not below num_classes, 3"):
            fast(np.int8([[0, wrong]]))


def test_a_dynamic_length_that_is_too_short_is_refused_at_the_call():
    inputs = arrays("float32", B=1, T=5)
    fast = lstmc.jit(lambda x: ops.conv1d(x, inputs["w"]), dynamic={"x": {2: "T"}})
    with pytest.raises(lstmc.Error, match="T >= 3"):
        fast(inputs["x"][..., :2])
    with pytest.raises(lstmc.Error, match="dynamic length T; give `n`"):
        lstmc.jit(ops.fft.rfft, dynamic={"a": {2: "T"}})(inputs["x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conv1d(image, w)", r"must be \[batch, channels, length\]"),
        ("conv2d(image, w)", "2 for the kernel"),
        ("conv1d(x, w, groups=2)", r"in 2 groups; they must be \[outputs, channels / groups"),
        ("conv1d(x, w, groups=0)", "in 0 groups"),
        ("conv1d(x, w, bias[:2])", "6 output channels; give one for each"),
        ("conv1d(x, w, stride=0)", "stride is 0, but must be an integer of 1 or more"),
        ("conv1d(x, w, padding=(1, 2))", "one for each spatial axis"),
        ("conv1d(x, w, padding='full')", "must be 'same', 'valid'"),
        ("conv1d(x, w, None, 2, 'same')", "needs a stride of 1"),
        ("conv1d(x, w, dilation=4)", "spans 9 elements, but a padded axis has only 8; pad"),
        ("conv1d(x.astype(int), w.astype(int))", "must be of floats; convert"),
        ("conv_transpose1d(x, w)", r"must be \[channels, outputs / groups"),
        ("conv_transpose1d(x, w[:4], output_padding=1)", "less than the stride or the dilation"),
        ("conv_transpose1d(x, w[:4], padding=6)", "would leave -2 elements; use less"),
        ("max_pool1d(x, 2, padding=2)", "at most half of kernel_size"),
        ("max_pool1d(x, 0)", "kernel's size is 0"),
        ("max_pool1d(x[..., :0], 2, padding=1)", "nothing to pool"),
        ("avg_pool2d(image, 2, divisor_override=0)", "divisor_override is zero"),
        ("pad(x, 1, 'mean')", "use one of 'constant', 'edge'"),
        ("pad(x, -1, 'edge')", "cannot be negative"),
        ("pad(x[:0], 1, 'wrap')", "is empty"),
        ("pad(x, 1, 'edge', constant_values=2)", "for the mode 'constant'"),
        ("layer_norm(x, 4)", "last axes of float32"),
        ("layer_norm(x, 8, bias)", r"weight is float32\[6\], but must have normalized_shape, \[8\]"),
        ("one_hot(x, 3)", "must be integers"),
        ("one_hot([1], -1)", "must be positive"),
        ("fft.rfft(x, 2**20 + 1)", "1 to 1048576 points"),
        ("fft.rfft(x, norm='unit')", "must be 'backward'"),
        ("fft.irfft(x)", r"must be \[..., bins, 2\]"),
        ("fft.stft(x, 16)", "use pad_mode='constant'"),
        ("fft.stft(x, 16, center=False)", "fewer than one frame"),
        ("fft.istft(ops.fft.stft(x, 4), 8)", "5 complex bins"),
        ("fft.istft(ops.fft.stft(x, 4), 4, 5)", "from 1 to a frame's 4"),
        ("fft.istft(ops.fft.stft(x, 4), 4, 3, 2)", "no weight"),
        ("fft.stft(x, 4, 0)", "must be positive"),
        ("fft.stft(x, 4, window=bias)", "must have win_length elements"),
    ],
)
def test_errors_give_the_cause_and_the_remedy(text, message):
    with pytest.raises(lstmc.Error, match=message):
        eval(f"ops.{text}", {"ops": ops}, arrays("float32", B=2, T=8))
