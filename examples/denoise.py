"""Exports a trained denoiser as a stream from samples to samples, for denoise.c.

    python denoise.py gtcrn.onnx denoiser.o

The model is GTCRN (https://github.com/Xiaobin-Rong/gtcrn, MIT licence), exported to ONNX for whole sequences: it
maps a spectrum [1, 257, T, 2] to a cleaner one. Nothing here is about blocks, since lstmc derives all of that.
"""

import argparse
from typing import Any

import numpy as np

import lstmc
from lstmc import ops

POINTS, HOP = 512, 256
WINDOW = np.sqrt(np.hanning(POINTS + 1)[:-1]).astype("float32")


def denoiser(path: str) -> lstmc.Module:
    """Puts the network between the transforms that it was trained with."""
    network = lstmc.load(path)

    def denoise(samples: Any) -> Any:
        spectrum = ops.fft.stft(samples[None], POINTS, HOP, window=WINDOW)
        return ops.fft.istft(network(spectrum), POINTS, HOP, window=WINDOW, length=samples.shape[0])[0]

    return lstmc.trace(denoise, lstmc.TensorType(("T",)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    arguments = parser.parse_args()
    # Only the exported code is wanted, so none is made for this process.
    model = lstmc.compile(denoiser(arguments.model), backend="interpreter")
    print(model.export(arguments.output, name="denoiser", along="T"))


if __name__ == "__main__":
    main()
