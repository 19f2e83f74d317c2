"""PyTorch networks over [batch, time, 8], and their export.

The default exporter takes several seconds for each, so its files are stored. After changing a network, run

    python -m tests.frontend.onnx.networks
"""

import io
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import nn

STORED = Path(__file__).with_name("exported")


class SoundTagger(nn.Module):
    """Grouped 2-D convolution, pooling, a bidirectional GRU and pooled statistics."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.SiLU(),
            nn.MaxPool2d((1, 2)),
            nn.Conv2d(4, 6, (1, 3), padding="same", groups=2),
            nn.GroupNorm(2, 6),
        )
        self.gru, self.head = nn.GRU(24, 5, batch_first=True, bidirectional=True), nn.Linear(20, 3)

    def forward(self, x):
        y, _ = self.gru(self.front(x.unsqueeze(1)).permute(0, 2, 1, 3).flatten(2))
        return self.head(torch.cat([y.amax(1), y.std(1, correction=0)], -1)).log_softmax(-1)


class Denoiser(nn.Module):
    """A strided encoder and a transposed decoder about an LSTM, cropped to the input's length."""

    def __init__(self):
        super().__init__()
        self.encode, self.act = nn.Conv1d(8, 12, 4, stride=2), nn.PReLU()
        self.lstm, self.decode = nn.LSTM(6, 6), nn.ConvTranspose1d(6, 8, 4, stride=2)

    def forward(self, x):
        z = F.glu(self.act(self.encode(F.pad(x.transpose(1, 2), (2, 2), mode="replicate"))), 1)
        y, _ = self.lstm(z.permute(2, 0, 1))
        return self.decode(y.permute(1, 2, 0) + z)[..., : x.shape[1]].transpose(1, 2) * x


class CausalAttender(nn.Module):
    """Masked multi-head attention over a GRU, with positions from the length."""

    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(8, 8, batch_first=True), nn.LayerNorm(8)
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        steps = torch.arange(x.shape[1])
        y, _ = self.rnn(x + torch.sin(steps[:, None] / 10.0))
        q, k, v = self.project(y).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.gelu(self.norm(y + mixed.transpose(1, 2).flatten(2)))


class Forecaster(nn.Module):
    """Differences and running means into an LSTM, then a cell that feeds on its own output."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv1d(8, 8, 3, dilation=2, groups=8)
        self.encoder, self.cell, self.head = nn.LSTM(16, 7, batch_first=True), nn.GRUCell(2, 7), nn.Linear(7, 2)

    def forward(self, x):
        change = F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0))
        trend = self.depthwise(F.pad(x.cumsum(1).transpose(1, 2), (4, 0))).transpose(1, 2)
        _, (h, _) = self.encoder(torch.cat([change, trend.clamp(-1, 1)], -1))
        h, y, steps = h[-1], x[:, -1, :2], []
        for _ in range(3):
            h = self.cell(y, h)
            mean, scale = self.head(h).chunk(2, -1)
            y = torch.cat([mean, F.softplus(scale)], -1)
            steps.append(y)
        return torch.stack(steps, 1)


class Retriever(nn.Module):
    """Quantised features as tokens, a flipped pass, upsampling, an einsum and the best matches."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(8, 6), nn.LSTM(6, 6, num_layers=2, batch_first=True)
        self.keys = nn.Parameter(torch.randn(9, 6))

    def forward(self, x):
        y = self.embedding(x.argmax(-1))
        _, (h, _) = self.lstm(y.flip(1))
        y = y + h[-1, :, None]
        y = F.interpolate(torch.cat([y[:, -1:], y[:, :-1]], 1).transpose(1, 2), scale_factor=2.0, mode="linear")
        scores = torch.einsum("bct,kc->btk", F.normalize(F.avg_pool1d(y, 3, 2, 1), dim=1), self.keys)
        best, index = scores.topk(2)
        return best + scores.gather(-1, index).masked_fill(index == 0, 0.0)


class ScriptedLoops(nn.Module):
    """A backward loop that collects a list, and a loop that breaks."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 8)

    def forward(self, x):
        h, steps = torch.zeros(x.size(0), 8), []
        for t in range(x.size(1) - 1, -1, -1):
            h = self.mix(torch.cat([x[:, t], h], 1)).tanh()
            steps.append(h)
        y = torch.stack(steps, 1)
        for t in range(x.size(1)):
            h = h + y[:, t].abs()
            if bool(h.mean() > 2):
                break
        return y + h.unsqueeze(1)


TRACED = [SoundTagger, Denoiser, CausalAttender, Forecaster, Retriever]


def seeded(kind):
    torch.manual_seed(0)
    return kind().eval()


def torchscript_export(network):
    file, axes = io.BytesIO(), {"x": {0: "batch", 1: "time"}}
    torch.onnx.export(network, (torch.randn(3, 10, 8),), file, input_names=["x"], dynamo=False, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def dynamo_export(network):
    # After its first use of a recurrent op, PyTorch remembers a form of it that fixes the number of steps.
    for op in torch.ops.aten.lstm.input, torch.ops.aten.gru.input:
        op._dispatch_cache.clear()
    shapes = {"x": dict.fromkeys((0, 1), torch.export.Dim.AUTO)}
    program = torch.onnx.export(network, (torch.randn(3, 10, 8),), input_names=["x"], dynamic_shapes=shapes)
    model = program.model_proto
    graph = model.graph
    # The metadata is stack traces, which hold paths and make up most of the file.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        item.ClearField("metadata_props")
    return model


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for kind in TRACED:
        onnx.save(dynamo_export(seeded(kind)), STORED / f"{kind.__name__}.onnx")
