"""Passing a sound file through a stream, a block at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile  # type: ignore[import-untyped]

from lstmc.errors import Error
from lstmc.ir import TensorType
from lstmc.ir.calling.signature import name_list
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array, is_float
from lstmc.runtime.model import Model
from lstmc.support.files import note_reading, write_atomically

_BLOCK = 2**14
_LONG = 2**62  # samples, among which a model's padding and its last stride are as nothing

# It takes the number of samples, and gives a function to tell of each block that is done.
Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]


@dataclass(frozen=True)
class Played:
    """Describes the input, and how far the output trailed it, in the input's samples."""

    samples: int
    channels: int
    rate: int
    delay: int


@dataclass(frozen=True)
class _Port:
    """The input or output of a model that holds sound. `shape` is that of its other axes, which count channels."""

    name: str
    axis: int
    shape: tuple[int, ...]
    steps: int  # in a sequence of `_LONG`

    @classmethod
    def among(cls, role: str, tensors: Mapping[str, TensorType], along: str) -> _Port:
        if len(tensors) != 1:
            raise Error(f"for sound, the model must have one {role} along {along}, but has {name_list(list(tensors))}")
        ((name, tensor),) = tensors.items()
        axes = [axis for axis, size in enumerate(tensor.shape) if along in dims.symbols(size)]
        long = dict.fromkeys(tensor.symbols, 1) | {along: _LONG}
        sizes = [dims.evaluate(size, long) for size in tensor.shape]
        steps = sizes.pop(axes[0]) if axes else 0
        if not axes or not is_float(tensor.dtype) or sum(size != 1 for size in sizes) > 1:
            raise Error(f"the {role} {name!r} is {tensor}, but sound is floats along {along}, and perhaps by channel")
        return cls(name, axes[0], tuple(sizes), steps)

    @property
    def channels(self) -> int:
        return math.prod(self.shape)

    def from_samples(self, samples: Array) -> dict[str, Array]:
        return {self.name: np.moveaxis(samples.reshape(len(samples), *self.shape), 0, self.axis)}

    def to_samples(self, outputs: Mapping[str, Array]) -> Array:
        return np.moveaxis(outputs[self.name], self.axis, 0).reshape(-1, self.channels).astype(np.float64)


def play_sound(
    model: Model, along: str, carry: Mapping[str, str], source: Path, destination: Path, progress: Progress
) -> Played:
    """Writes the sound that a model makes of a file. A model for one channel takes each of the file's by itself."""
    first = model.stream(along=along, carry=carry)
    fed = _Port.among("input", {name: x for name, x in model.inputs.items() if name not in carry}, along)
    given = _Port.among("output", {name: x for name, x in model.outputs.items() if along in x.symbols}, along)
    note_reading(source)
    try:
        with source.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            if fed.channels not in (1, sound.channels):
                raise Error(f"the model takes {fed.channels} channels, but '{source}' has {sound.channels}")
            rate = sound.samplerate * Fraction(given.steps, fed.steps).limit_denominator(2**20)
            if rate.denominator != 1 or rate < 1:
                raise Error(f"the output {given.name!r} has {float(rate):g} steps a second, so it is not sound")
            streams = [
                first,
                *(model.stream(along=along, carry=carry) for _ in range(sound.channels // fed.channels - 1)),
            ]

            samples = 0  # a file that was cut short may claim more than it has

            def results(advance: Callable[[int], None]) -> Iterator[list[dict[str, Array]]]:
                nonlocal samples
                while len(block := sound.read(_BLOCK, always_2d=True)):
                    parts = np.split(block, len(streams), 1)
                    yield [stream.run(fed.from_samples(part)) for stream, part in zip(streams, parts, strict=True)]
                    samples += len(block)
                    advance(len(block))
                yield [stream.flush() for stream in streams]

            def write(draft: BinaryIO) -> None:
                kind, channels = destination.suffix[1:].upper(), len(streams) * given.channels
                is_kept = sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE")) and soundfile.check_format(
                    kind, sound.subtype
                )
                encoding = sound.subtype if is_kept else None
                with (
                    soundfile.SoundFile(
                        draft.fileno(), "w", int(rate), channels, encoding, format=kind, closefd=False
                    ) as out,
                    progress(sound.frames) as advance,
                ):
                    for outputs in results(advance):
                        out.write(np.concatenate(list(map(given.to_samples, outputs)), 1))
                if not os.fstat(draft.fileno()).st_size:
                    raise Error(f"there is no sound to write, and a {kind} file cannot be empty; write a .wav file")

            write_atomically({destination: write})
            return Played(samples, sound.channels, sound.samplerate, first.delay)
    except (OSError, soundfile.LibsndfileError) as error:
        reason = error.strerror if isinstance(error, OSError) else error.error_string
        raise Error(f"cannot pass the sound in '{source}' to '{destination}': {reason}") from None
