"""Draws random shapes for each kind of layer, races each against the peers, and lists the worst."""

import math
import random
import statistics
from collections.abc import Callable
from functools import partial

import click
import torch
from torch import Tensor, nn

from benchmarks import exported
from benchmarks.contenders import PEERS
from benchmarks.race import Settings

Drawn = tuple[nn.Module, tuple[int, ...]]


class Sequence(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


class Method(nn.Module):
    def __init__(self, name: str, *arguments: int) -> None:
        super().__init__()
        self.name, self.arguments = name, arguments

    def forward(self, x: Tensor) -> Tensor:
        return getattr(x, self.name)(*self.arguments).contiguous()

    def extra_repr(self) -> str:
        return f"{self.name}{self.arguments}"


def size(r: random.Random, least: int, most: int) -> int:
    """Even on a log scale. Half are rounded to a multiple of 8, as most models' sizes are."""
    drawn = round(math.exp(r.uniform(math.log(least), math.log(most))))
    return drawn // 8 * 8 if drawn >= 16 and r.random() < 0.5 else drawn


def recurrent(r: random.Random) -> Drawn:
    kind, inputs = r.choice([nn.LSTM, nn.GRU]), size(r, 1, 400)
    layer = kind(inputs, size(r, 8, 400), r.choice([1, 1, 2]), bidirectional=r.random() < 0.3)
    return Sequence(layer), (size(r, 2, 100), r.choice([1, size(r, 1, 48)]), inputs)


def dense(r: random.Random) -> Drawn:
    layer = nn.Linear(size(r, 8, 1500), size(r, 1, 1500))
    return nn.Sequential(layer, r.choice([nn.ReLU, nn.Tanh, nn.GELU])()), (size(r, 1, 400), layer.in_features)


def convolution(r: random.Random, *, form: str, transposed: bool = False) -> Drawn:
    axes = r.choice([1, 2])
    groups = {"dense": 1, "grouped": r.choice([2, 4, 8]), "depthwise": size(r, 8, 256)}[form]
    inputs, outputs = (groups * (1 if form == "depthwise" else size(r, 1, 160 // groups)) for _ in range(2))
    kernel = [r.choice([1, 2, 3, 3, 5] if axes == 2 else [1, 3, 3, 5, 7, 8, 15]) for _ in range(axes)]
    stride = [min(k, r.choice([1, 1, 2] if axes == 2 else [1, 1, 2, 4])) for k in kernel]
    dilation = r.choice([1, 1, 1, 2]) if max(stride) == 1 else 1
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    padding = [r.choice([0, k // 2]) for k in kernel]
    layer = kind(inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups)
    return nn.Sequential(layer, nn.ReLU()), (1, inputs, *_image(r, axes))


def pooling(r: random.Random) -> Drawn:
    axes, kernel = r.choice([1, 2]), r.choice([2, 2, 3, 4])
    kind = getattr(nn, f"{r.choice(['Max', 'Avg'])}Pool{axes}d")
    return kind(kernel, r.choice([kernel, 2])), (1, size(r, 4, 128), *_image(r, axes))


def rows(r: random.Random) -> Drawn:
    shape, axis = (size(r, 1, 16), size(r, 4, 200), size(r, 4, 2000)), r.choice([2, 2, 1])
    methods = [Method(name, axis) for name in ("softmax", "log_softmax", "argmax", "mean", "amax")]
    return r.choice([nn.LayerNorm(shape[-1]), Method("transpose", axis - 1, axis), *methods]), shape


def _image(r: random.Random, axes: int) -> list[int]:
    return [size(r, 32, 2000)] if axes == 1 else [size(r, 12, 100) for _ in range(axes)]


KINDS: dict[str, Callable[[random.Random], Drawn]] = {
    "recurrent": recurrent,
    "dense": dense,
    "convolution": partial(convolution, form="dense"),
    "grouped": partial(convolution, form="grouped"),
    "depthwise": partial(convolution, form="depthwise"),
    "transposed": lambda r: convolution(r, form=r.choice(["dense", "dense", "grouped", "depthwise"]), transposed=True),
    "pooling": pooling,
    "rows": rows,
}


def drawn(kind: str, seed: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(seed)
    module, shape = KINDS[kind](random.Random(f"{kind} {seed}"))
    return module.eval(), torch.randn(shape)


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(KINDS)))
@click.option("--count", default=20, show_default=True, help="Shapes of each kind.")
@click.option("--seed", default=0, show_default=True, help="The first shape's seed.")
@click.option("--seconds", default=0.3, show_default=True, help="Time spent on one shape's rounds.")
def main(kinds: tuple[str, ...], count: int, seed: int, seconds: float) -> None:
    for kind in kinds or KINDS:
        figures = []
        for number in range(seed, seed + count):
            module, x = made = drawn(kind, number)
            found = exported.against_peers(partial(tuple, made), Settings(seconds, PEERS))
            figures.append(found.figure)
            if found.figure < 1:
                times = ", ".join(f"{name} {taken * 1e6:.0f}" for name, taken in found.seconds.items())
                click.echo(
                    f"  {found.figure:.2f} seed {number}: {' '.join(str(module).split())} {[*x.shape]}; {times} µs"
                )
        losses = sum(figure < 1 for figure in figures)
        click.echo(f"{kind}: mean {statistics.geometric_mean(figures):.2f}, least {min(figures):.2f}, {losses} below 1")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.hunt")
