"""Serves 64 voice-detection streams that join and leave, and reports how many one core holds in real time.

    python serve_many_streams.py silero_vad.onnx speech.wav

The model is in the silero-vad Python package. The file must be 16-bit PCM at 16 kHz. Each caller plays a random
part of it, and a new one takes its row a moment after it hangs up.
"""

import argparse
import time
import wave
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

import lstmc

RATE = 16000
FRAME = 512  # new samples in each call
CONTEXT = 64  # samples repeated from the call before
ROWS = 64


@dataclass
class Caller:
    frames: np.ndarray
    probabilities: list[float] = field(default_factory=list)


class Server:
    """Each caller has a row of one pool for as long as it stays."""

    def __init__(self, model: lstmc.Model) -> None:
        self.pool = model.pool(ROWS, carry={"state": "stateN"})
        self.callers: dict[int, Caller] = {}
        self.seconds = 0.0

    def join(self, caller: Caller) -> None:
        row = next(row for row in range(ROWS) if row not in self.callers)
        self.pool.reset(row)
        self.callers[row] = caller

    def step(self) -> Iterator[Caller]:
        """One frame for every caller, in one call. It gives those who then leave."""
        rows = list(self.callers)
        frames = np.stack([caller.frames[len(caller.probabilities)] for caller in self.callers.values()])
        start = time.perf_counter()
        speech = self.pool.run({"input": frames}, rows)["output"]
        self.seconds += time.perf_counter() - start
        for row, probability in zip(rows, speech.ravel().tolist(), strict=True):
            (caller := self.callers[row]).probabilities.append(probability)
            if len(caller.probabilities) == len(caller.frames):
                yield self.callers.pop(row)


def serve(server: Server, audio: np.ndarray, count: int) -> Iterator[Caller]:
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, (CONTEXT, FRAME)), CONTEXT + FRAME)[::FRAME, None]
    rng = np.random.default_rng(0)
    waiting = [Caller(frames[rng.integers(len(frames)) :][: rng.integers(30, 300)]) for _ in range(count)]
    while waiting or server.callers:
        for _ in range(min(len(waiting), ROWS - len(server.callers), rng.integers(1, 9))):
            server.join(waiting.pop())
        yield from server.step()


def compiled(path: str) -> lstmc.Model:
    shapes = {"input": (1, CONTEXT + FRAME), "state": (2, 1, 128)}
    return lstmc.compile(path, constants={"sr": RATE}, shapes=shapes, threads=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("wav")
    parser.add_argument("--callers", type=int, default=500)
    arguments = parser.parse_args()
    try:
        with wave.open(arguments.wav) as recording:
            if (recording.getframerate(), recording.getsampwidth()) != (RATE, 2):
                parser.error(f"{arguments.wav} is not 16-bit PCM at 16 kHz; convert it, with sox or ffmpeg")
            samples = np.frombuffer(recording.readframes(recording.getnframes()), np.int16)
            audio = samples[:: recording.getnchannels()] / np.float32(32768)
        server = Server(compiled(arguments.model))
    except (EOFError, OSError, wave.Error, lstmc.Error) as error:
        parser.error(str(error) or f"{arguments.wav} ends too soon")
    heard = np.concatenate([caller.probabilities for caller in serve(server, audio, max(arguments.callers, 1))])
    seconds = len(heard) * FRAME / RATE
    print(f"Served {seconds:.0f} s of audio, {np.mean(heard > 0.5):.0%} of it speech, in {server.seconds:.3f} s.")
    print(f"One core holds {seconds / server.seconds:,.0f} real-time streams.")


if __name__ == "__main__":
    main()
