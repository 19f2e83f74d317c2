"""Whole models of the kinds that people deploy, in PyTorch, with random weights."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 100), nn.Linear(256, 17)
        self.lstm = nn.LSTM(100, 128, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(words))[0]).log_softmax(-1)


class KeywordSpotter(nn.Module):
    """Separable convolutions before a GRU."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(1, 64, (10, 4), 2, (4, 1)), nn.BatchNorm2d(64), nn.ReLU()]
        for _ in range(2):
            layers += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU()]
        self.front, self.gru, self.head = nn.Sequential(*layers), nn.GRU(64, 64, batch_first=True), nn.Linear(64, 12)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(self.front(x).mean(3).transpose(1, 2))[1][0]).softmax(-1)


class TextReader(nn.Module):
    """3x3 convolutions before a bidirectional LSTM."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for channels, outputs, pool in ((1, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (2, 1))):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)]
        self.front, self.head = nn.Sequential(*layers), nn.Linear(192, 80)
        self.lstm = nn.LSTM(256, 96, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.front(x).flatten(1, 2).transpose(1, 2))[0]).log_softmax(-1)


class ConvolutionalLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.Conv2d(40, 128, 3, padding=1)

    def forward(self, frames: Tensor) -> Tensor:
        h = c = frames.new_zeros(1, 32, 16, 16)
        for frame in frames:
            i, f, g, o = self.gates(torch.cat([frame, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(8000, 128), nn.LSTM(128, 128), nn.Linear(128, 8000)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(words))[0]).log_softmax(-1)


class DualPathSeparator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, 64, 16, 8), nn.ConvTranspose1d(64, 1, 16, 8)
        self.paths = nn.ModuleList(nn.LSTM(64, 64, batch_first=True, bidirectional=True) for _ in range(2))
        self.mixes = nn.ModuleList(nn.Sequential(nn.Linear(128, 64), nn.LayerNorm(64)) for _ in range(2))

    def forward(self, wave: Tensor) -> Tensor:
        features = self.encode(wave).relu()
        x = features[0].T.reshape(-1, 20, 64)
        for path, mix in zip(self.paths, self.mixes, strict=True):
            x = (x + mix(path(x)[0])).transpose(0, 1)
        return self.decode(features * x.reshape(1, -1, 64).transpose(1, 2).sigmoid())


class AttentionDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.cell = nn.GRU(40, 96, batch_first=True), nn.GRUCell(96, 96)
        self.query, self.key, self.score = nn.Linear(96, 96), nn.Linear(96, 96), nn.Linear(96, 1)
        self.head = nn.Linear(96, 50)

    def forward(self, x: Tensor) -> Tensor:
        memory, (h,) = self.encoder(x)
        keys, outputs = self.key(memory), []
        for _ in range(12):
            weights = self.score((keys + self.query(h)[:, None]).tanh()).softmax(1)
            h = self.cell((weights.transpose(1, 2) @ memory)[:, 0], h)
            outputs.append(self.head(h))
        return torch.stack(outputs, 1)


class Denoiser(nn.Module):
    """A strided encoder and a transposed decoder around an LSTM."""

    def __init__(self) -> None:
        super().__init__()
        widths = [(1, 32), (32, 64), (64, 128)]
        self.down = nn.ModuleList(nn.Conv1d(a, 2 * b, 8, 4, 2) for a, b in widths)
        self.up = nn.ModuleList(nn.ConvTranspose1d(b, a, 8, 4, 2) for a, b in reversed(widths))
        self.lstm = nn.LSTM(128, 128)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            skips.append(x := F.glu(layer(x), 1))
        x = self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)
        for layer in self.up:
            x = layer((x + skips.pop()).relu())
        return x


class FilterDecoder(nn.Module):
    """Grouped, depthwise and transposed convolutions over time and frequency, after DeepFilterNet."""

    def __init__(self) -> None:
        super().__init__()
        self.path = nn.Sequential(nn.Conv2d(64, 10, (5, 1), groups=2), nn.Conv2d(10, 10, 1), nn.ReLU())
        self.smooth = nn.Sequential(nn.Conv2d(64, 64, (1, 3), padding=(0, 1), groups=64), nn.Conv2d(64, 64, 1))
        self.widen = nn.ConvTranspose2d(64, 64, (1, 3), (1, 2), (0, 1), (0, 1), groups=64)
        self.gru, self.head = nn.GRU(64, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        y = self.widen(self.smooth(x).relu()).relu()
        return (
            self.path(F.pad(y, (0, 0, 4, 0)))
            + self.head(self.gru(x.mean(3).transpose(1, 2))[0]).transpose(1, 2)[..., None].tanh()
        )


class NarrowStack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 24, 4), nn.Linear(24, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0]) + x


class Forecaster(nn.Module):
    """Dilated causal convolutions before a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.enter, self.gru, self.head = nn.Conv1d(7, 48, 1), nn.GRU(48, 48, batch_first=True), nn.Linear(48, 24)
        self.layers = nn.ModuleList(nn.Conv1d(48, 48, 3, dilation=2**level) for level in range(4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        for layer in self.layers:
            x = x + F.gelu(layer(F.pad(x, (2 * layer.dilation[0], 0))))
        return self.head(self.gru(x.transpose(1, 2))[1][0])


class SoundTagger(nn.Module):
    """A spectrogram and mel bands, a GRU, and pooling by attention."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(1024))
        self.register_buffer("bands", torch.rand(513, 64) / 500)
        self.gru, self.score, self.head = nn.GRU(64, 96, batch_first=True), nn.Linear(96, 1), nn.Linear(96, 50)

    def forward(self, wave: Tensor) -> Tensor:
        spectrum = torch.stft(wave, 1024, 256, window=self.window, center=False, return_complex=False)
        y = self.gru((spectrum.square().sum(-1).transpose(1, 2) @ self.bands + 1).log())[0]
        return self.head((self.score(y).softmax(1) * y).sum(1)).sigmoid()


def _made(kind: type[nn.Module], *shape: int, words: int = 0) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    return kind().eval(), torch.randint(words, shape) if words else torch.randn(shape)


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "tagger": partial(_made, Tagger, 1, 40, words=5000),
    "keyword-spotter": partial(_made, KeywordSpotter, 1, 1, 49, 40),
    "text-reader": partial(_made, TextReader, 1, 1, 32, 128),
    "conv-lstm": partial(_made, ConvolutionalLSTM, 6, 1, 8, 16, 16),
    "language-model": partial(_made, LanguageModel, 35, 1, words=8000),
    "dual-path": partial(_made, DualPathSeparator, 1, 1, 3208),
    "attention-decoder": partial(_made, AttentionDecoder, 1, 50, 40),
    "denoiser": partial(_made, Denoiser, 1, 1, 4096),
    "filter-decoder": partial(_made, FilterDecoder, 1, 64, 100, 48),
    "narrow-stack": partial(_made, NarrowStack, 512, 1, 1),
    "forecaster": partial(_made, Forecaster, 4, 7, 96),
    "sound-tagger": partial(_made, SoundTagger, 1, 16000),
}
