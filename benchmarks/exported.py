"""Rows for PyTorch modules, which every contender but PyTorch itself gets as the same ONNX file."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx

from benchmarks import contenders
from benchmarks.race import Contender, Measurement, Settings, race

WHOLE_MODELS = [
    "tagger",
    "keyword-spotter",
    "text-reader",
    "conv-lstm",
    "language-model",
    "dual-path",
    "attention-decoder",
    "denoiser",
    "filter-decoder",
    "narrow-stack",
    "forecaster",
    "sound-tagger",
]

# The layer, its input's shape, and its arguments.
CONVOLUTIONS = {
    "grouped": ("Conv2d", (1, 64, 104, 96), (64, 10, (5, 1)), {"groups": 2}),
    "grouped-wide": ("Conv1d", (1, 256, 200), (256, 256, 5), {"groups": 8, "padding": 2}),
    "depthwise": ("Conv2d", (1, 64, 100, 98), (64, 64, (1, 3)), {"groups": 64}),
    "depthwise-3x3": ("Conv2d", (1, 48, 40, 40), (48, 48, 3), {"groups": 48, "padding": 1}),
    "depthwise-long": ("Conv1d", (1, 256, 200), (256, 256, 15), {"groups": 256, "padding": 7}),
    "few-outputs": ("Conv2d", (1, 24, 40, 64), (24, 4, 5), {"padding": 2}),
    "depthwise-strided": ("Conv2d", (1, 56, 64, 64), (56, 56, 3, 2, 1), {"groups": 56}),
    "transposed": ("ConvTranspose1d", (1, 128, 100), (128, 64, 8, 4, 2), {}),
    "transposed-2d": ("ConvTranspose2d", (1, 32, 50, 33), (32, 16, (2, 5), (1, 2), (0, 2)), {}),
    "transposed-depthwise": ("ConvTranspose2d", (1, 64, 100, 16), (64, 64, (1, 3), (1, 2)), {"groups": 64}),
}


def whole_model(name: str) -> tuple[Any, Any]:
    from benchmarks.whole_models import MODELS

    return MODELS[name]()


def convolution(name: str) -> tuple[Any, Any]:
    import torch

    kind, shape, arguments, options = CONVOLUTIONS[name]
    torch.manual_seed(0)
    return getattr(torch.nn, kind)(*arguments, **options), torch.randn(shape)


def spectrogram(points: int) -> tuple[Any, Any]:
    """100 frames, each a quarter of a frame after the last."""
    import torch

    class Spectrogram(torch.nn.Module):
        window = torch.hann_window(points)

        def forward(self, wave: Any) -> Any:
            return torch.stft(wave, points, points // 4, window=self.window, center=False, return_complex=False)

    return Spectrogram(), torch.randn(1, points + 99 * (points // 4), generator=torch.Generator().manual_seed(0))


def as_onnx(module: Any, x: Any) -> onnx.ModelProto:
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return onnx.load_from_string(file.getvalue())


def against_peers(make: Callable[[], tuple[Any, Any]], settings: Settings) -> Measurement:
    module, x = make()
    proto, inputs, mode = as_onnx(module, x), {"x": x.numpy()}, partial(contenders.torch_mode, 1, inference=True)
    eager = Contender(partial(module, x), lambda y: [y.numpy()], mode)
    peers = contenders.peers(settings, proto, inputs) | ({"torch": lambda: eager} if "torch" in settings.peers else {})
    with mode(), warnings.catch_warnings(action="ignore"):
        return race(settings, contenders.ours(proto, inputs), peers, eager.arrays(eager.call()))
