"""A cell as a researcher writes it in PyTorch."""

import torch
from torch import Tensor, nn


class LayerNormLSTM(nn.Module):
    """An LSTM that normalises its gates and its cell. It takes the arguments of a one-layer `torch.nn.LSTM`."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_x, self.from_h = nn.Linear(inputs, 4 * hidden, bias=False), nn.Linear(hidden, 4 * hidden, bias=False)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * hidden), nn.LayerNorm(hidden)
        # Smaller gains keep rounding errors from growing along the sequence, so that results can be compared.
        for norm in (self.gate_norm, self.cell_norm):
            nn.init.uniform_(norm.weight, 0.3, 0.7)

    def forward(self, xs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        h, c, ys = state[0][0], state[1][0], []
        for x in xs:
            i, f, g, o = self.gate_norm(self.from_x(x) + self.from_h(h)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * self.cell_norm(c).tanh()
            ys.append(h)
        return torch.stack(ys), (h[None], c[None])
