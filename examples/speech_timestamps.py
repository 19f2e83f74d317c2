"""Prints the start and end, in seconds, of each stretch of speech in a WAV file, using Silero VAD.

    python speech_timestamps.py silero_vad.onnx speech.wav

The model is in the silero-vad Python package. The file must be 16-bit PCM at 16 kHz.
"""

import argparse
import wave
from collections.abc import Iterable, Iterator

import numpy as np

import lstmc

RATE = 16000
FRAME = 512  # new samples in each call
CONTEXT = 64  # samples repeated from the call before
SHORTEST_SPEECH = RATE // 4
SHORTEST_PAUSE = RATE // 10
# Speech starts at the first probability, and a pause below the second.
STARTS, STOPS = 0.5, 0.35


def speech_probabilities(model: lstmc.Model, recording: wave.Wave_read) -> Iterator[tuple[int, float]]:
    """Each frame's number of samples and its probability, read as a live source would deliver them."""
    stream = model.stream(carry={"state": "stateN"})
    window = np.zeros((1, CONTEXT + FRAME), np.float32)
    channels = recording.getnchannels()
    while count := len(block := recording.readframes(FRAME)) // (2 * channels):
        samples = np.frombuffer(block, np.int16, count * channels).reshape(count, channels).mean(axis=1) / 32768
        window[0] = np.concatenate([window[0, -CONTEXT:], samples, np.zeros(FRAME - count)])
        yield count, stream.run({"input": window})["output"].item()


def stretches(frames: Iterable[tuple[int, float]]) -> Iterator[tuple[int, int]]:
    """The first and the last sample of each stretch of speech. A short pause does not end one."""
    now, start, pause = 0, None, None
    for count, probability in frames:
        if probability >= STARTS:
            start, pause = now if start is None else start, None
        elif start is not None and probability < STOPS:
            pause = now if pause is None else pause
            if now - pause >= SHORTEST_PAUSE:
                yield start, pause
                start = None
        now += count
    if start is not None:
        yield start, now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("wav")
    arguments = parser.parse_args()
    try:
        with wave.open(arguments.wav) as recording:
            if (recording.getframerate(), recording.getsampwidth()) != (RATE, 2):
                parser.error(f"{arguments.wav} is not 16-bit PCM at 16 kHz; convert it, with sox or ffmpeg")
            shapes = {"input": (1, CONTEXT + FRAME), "state": (2, 1, 128)}
            model = lstmc.compile(arguments.model, constants={"sr": RATE}, shapes=shapes)
            for start, end in stretches(speech_probabilities(model, recording)):
                if end - start > SHORTEST_SPEECH:
                    print(f"{start / RATE:.3f} {end / RATE:.3f}")
    except (EOFError, wave.Error) as error:
        parser.error(f"{arguments.wav} is not a PCM WAV file: {str(error) or 'it ends too soon'}")
    except (OSError, lstmc.Error) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
