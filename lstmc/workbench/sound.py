"""Passing a sound file through a stream, a block at a time."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile  # type: ignore[import-untyped]

from lstmc.errors import Error
from lstmc.ir import TensorType
from lstmc.ir.calling.signature import name_list
from lstmc.ir.shapes import dims
from lstmc.ir.types import Array, is_float
from lstmc.runtime.model import Model
from lstmc.support.files import AMPLIFIER_SUFFIXES, note_reading, write_atomically

_BLOCK = 2**14
_FULL_SCALE = 1 + 2**-20  # with room for the rounding of a model that passes a sample through
_UNKNOWN_LENGTH = 0x7F000000  # a program that writes to a pipe states about this many bytes, or more
_LONG = 2**62  # samples, among which a model's padding and its last stride are as nothing


@dataclass(frozen=True)
class Played:
    """Describes the input, and how far the output trailed it, in the input's samples."""

    samples: int
    channels: int
    rate: int
    delay: int
    is_truncated: bool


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


class _Clips(Exception):
    """A sample lies beyond the range of the integers in which the file is being written."""


def _is_truncated(sound: soundfile.SoundFile, samples: int) -> bool:
    """libsndfile quietly cuts a header's length down to what the file holds, and says so only in its log."""
    lengths = re.findall(r"(?im)^ *(?:data|SSND|riff size|data size) *: (\d+) \(should be (\d+)\)", sound.extra_info)
    lacks_bytes = any(int(held) + 1 < int(stated) < _UNKNOWN_LENGTH for stated, held in lengths)
    lacks_last_page = re.search("lacks an end-of-stream|Junk after the last page", sound.extra_info) is not None  # Ogg
    # Without a header that counts its frames, the length of an MP3 is only an estimate.
    return lacks_bytes or lacks_last_page or samples < 0.95 * sound.frames


def trained_rate(model: Path) -> float | None:
    """The sample rate that the file of a model states, as those of amplifiers may."""
    notes = json.loads(model.read_bytes()) if model.suffix.lower() in AMPLIFIER_SUFFIXES else {}
    rate = notes.get("sample_rate", notes.get("samplerate"))
    return rate if isinstance(rate, int | float) and rate > 0 else None


@dataclass(frozen=True)
class Player:
    """A model from sound to sound, and the sample `rate` that it needs if that is known. `progress` is as click's."""

    model: Model
    along: str
    carry: Mapping[str, str]
    rate: float | None
    progress: Callable[..., Any]

    def play(self, source: Path, destination: Path) -> Played:
        """Keeps the encoding of `source`, unless that would clip the result. Then it starts again, with floats."""
        note_reading(source)
        try:
            try:
                return self._play(source, destination, None)
            except _Clips:
                if not soundfile.check_format(kind := destination.suffix[1:].upper(), "FLOAT"):
                    raise Error(f"the sound is too loud for a {kind} file, which would clip it; write a .wav") from None
                return self._play(source, destination, "FLOAT")
        except (OSError, soundfile.LibsndfileError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.error_string
            raise Error(f"cannot pass the sound in '{source}' to '{destination}': {reason}") from None

    def _play(self, source: Path, destination: Path, encoding: str | None) -> Played:
        """A model for one channel takes each of the file's by itself."""
        model, along, kind = self.model, self.along, destination.suffix[1:].upper()
        delay = model.stream(along=along, carry=self.carry).delay
        fed = _Port.among("input", {name: x for name, x in model.inputs.items() if name not in self.carry}, along)
        given = _Port.among("output", {name: x for name, x in model.outputs.items() if along in x.symbols}, along)
        with source.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            if fed.channels not in (1, sound.channels):
                raise Error(f"the model takes {fed.channels} channels, but '{source}' has {sound.channels}")
            if self.rate not in (None, sound.samplerate):
                raise Error(f"the model is for {self.rate:g} Hz, but '{source}' has {sound.samplerate}; resample it")
            rate = sound.samplerate * Fraction(given.steps, fed.steps).limit_denominator(2**20)
            if rate.denominator != 1 or rate < 1:
                raise Error(f"the output {given.name!r} has {float(rate):g} steps a second, so it is not sound")
            if sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE")) and soundfile.check_format(kind, sound.subtype):
                encoding = encoding or sound.subtype
            streams = [model.stream(along=along, carry=self.carry) for _ in range(sound.channels // fed.channels)]
            layout = int(rate), len(streams) * given.channels, encoding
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
                with (
                    soundfile.SoundFile(draft.fileno(), "w", *layout, format=kind, closefd=False) as out,
                    self.progress(length=sound.frames) as bar,
                ):
                    for outputs in results(bar.update):
                        block = np.concatenate(list(map(given.to_samples, outputs)), 1)
                        if out.subtype.startswith("PCM") and not (abs(block) <= _FULL_SCALE).all():
                            raise _Clips
                        out.write(block)
                if not os.fstat(draft.fileno()).st_size:
                    raise Error(f"there is no sound to write, and a {kind} file cannot be empty; write a .wav file")

            write_atomically({destination: write})
            return Played(samples, sound.channels, sound.samplerate, delay, _is_truncated(sound, samples))
