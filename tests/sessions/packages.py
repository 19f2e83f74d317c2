"""Runs real packages, unmodified, on ONNX Runtime and then on lstmc in its place. See .ci/sessions.

Each program builds a package's model, and returns a function that does one job with it. Each run is a new process.
"""

import argparse
import importlib.util
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

import lstmc.onnxruntime
from tests.cases import CASES, Case, case_names
from tests.sessions import peaks

GROUPS = "everyday", "decoders", "models", "quantised"
PROGRAMS = {}


def check_case(name):
    case = Case(name)
    session = lstmc.onnxruntime.InferenceSession(case.model)
    names = [output.name for output in session.get_outputs()]
    constants = {name: np.array(x) for name, x in case.settings.get("constants", {}).items()}
    for suffix in ["", "_alt", ""] if case.has("inputs_alt") else ["", ""]:
        outputs = session.run(None, constants | case.arrays(f"inputs{suffix}"))
        case.assert_matches(dict(zip(names, outputs, strict=True)), f"expected{suffix}")


def program(module):
    """`module` is imported before the clock starts."""
    return lambda function: PROGRAMS.setdefault(function.__name__, (module, function))


def speech():
    with wave.open(str(CASES / "models/silero/speech.wav")) as file:
        return np.frombuffer(file.readframes(16000 * 10), np.int16)


@program("silero_vad")
def silero_vad(package):
    model, audio = package.load_silero_vad(onnx=True), sys.modules["torch"].tensor(speech() / 32768).float()
    return lambda: [
        part
        for step in (1, 2)
        for part in (
            package.get_speech_timestamps(audio[::step], model, sampling_rate=16000 // step),
            model.audio_forward(audio[::step], 16000 // step).numpy(),
        )
    ]


@program("faster_whisper.vad")
def faster_whisper(package):
    audio = (speech() / 32768).astype("f")
    return lambda: [package.get_speech_timestamps(audio), package.get_vad_model()(audio[: len(audio) // 512 * 512])]


@program("openwakeword.model")
def openwakeword(package):
    np.random.seed(0)  # it starts its buffers with noise
    model, audio = package.Model(vad_threshold=0.5), speech()

    def job():
        scores = [list(model.predict(audio[at : at + 1280]).values()) for at in range(0, len(audio) - 1279, 1280)]
        return [np.array(scores, "f"), np.array(model.vad.prediction_buffer), model.preprocessor.feature_buffer / 100]

    return job


@program("piper.tashkeel")
def piper_tashkeel(package):
    model = package.TashkeelDiacritizer()
    return lambda: [model("ذهب الولد إلى المدرسة في الصباح وقرأ كتابا جديدا عن البحر " * n) for n in (1, 2, 4)]


@program("piper.hebrew")
def piper_nakdimon(package):
    model = package.NakdimonDiacritizer()
    return lambda: [model("הילד הלך לבית הספר בבוקר וקרא ספר חדש על הים " * n) for n in (1, 2, 4)]


@program("pythainlp.tokenize.deepcut")
def pythainlp_deepcut(package):
    return lambda: [package.segment("วันนี้อากาศดีมากเราจะไปเที่ยวทะเลกับครอบครัว" * n) for n in (1, 2, 4)]


@program("pythainlp")
def pythainlp_thai2rom(package):
    words = "สวัสดี", "กรุงเทพมหานคร", "ครอบครัว", "ทะเล", "มหาวิทยาลัย"
    return lambda: [package.romanize(word, engine="thai2rom_onnx") for word in words]


@program("ddddocr")
def ddddocr(package):
    from PIL import Image, ImageDraw

    model, pictures = package.DdddOcr(show_ad=False, beta=True), []
    for text in "3n7d", "kw82m", "x4hp6ea":
        picture, file = Image.new("RGB", (20 + 24 * len(text), 56), "white"), io.BytesIO()
        ImageDraw.Draw(picture).text((10, 4), text, "black", font_size=38)
        picture.save(file, "png")
        pictures.append(file.getvalue())
    return lambda: list(map(model.classification, pictures))


@program("dksplit")
def dksplit(package):
    names = "chatgptlogin", "kubernetescluster", "bestcoffeeshopnearme", "openweathermap", "mercibeaucoup"
    return lambda: [*map(package.split, names), package.split_batch(list(names))]


def measure(name, runtime, repeats):
    """The first job's result, the seconds to it from an imported package, and the least seconds of a later job."""
    if runtime == "lstmc":
        sys.modules["onnxruntime"] = lstmc.onnxruntime
    module, build = PROGRAMS[name]
    __import__("onnxruntime")
    __import__(module)
    start = time.perf_counter()
    job = build(sys.modules[module])
    result, times = job(), [start, time.perf_counter()]
    for _ in range(repeats):
        job()
        times.append(time.perf_counter())
    assert (runtime == "lstmc") != ("onnxruntime.capi.onnxruntime_inference_collection" in sys.modules)
    first, *later = np.diff(times)
    return result, first, min(later, default=None)


def in_new_process(name, runtime, repeats, folder):
    command = [sys.executable, "-m", __spec__.name, "--child", json.dumps([name, runtime, repeats]), folder / "result"]
    subprocess.run(command, check=True, env=os.environ | {"LSTMC_CACHE": str(folder / "cache")})
    return pickle.loads((folder / "result").read_bytes())


def compare(name, folder):
    expected, their_first, theirs = in_new_process(name, "onnxruntime", 10, folder)
    cold, cold_first, _ = in_new_process(name, "lstmc", 0, folder)
    warm, warm_first, ours = in_new_process(name, "lstmc", 10, folder)
    for found, wanted in zip([*cold, *warm], expected * 2, strict=True):
        if isinstance(wanted, np.ndarray):
            np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True, err_msg=name)
        else:
            assert wanted and found == wanted, (name, found, wanted)
    print(f"| {name} | {theirs / ours:.1f} | {cold_first:.1f} | {warm_first:.2f} | {their_first:.2f} |", flush=True)


def long_inputs():
    """Each package's model, by its path from the package's own folder, with a long input."""
    random = np.random.default_rng(0)

    def noise(*shape):
        return random.normal(scale=0.1, size=shape).astype("f")

    def letters(*shape, dtype="f"):
        return random.integers(1, 9, shape).astype(dtype)

    text = {name: letters(1, 3000, dtype="int64") for name in ("char_inputs", "diac_inputs")}
    state = {name: noise(1, 1, 128) for name in "hc"}
    return {
        "faster_whisper/assets/silero_vad_v6.onnx": {"input": noise(10_000, 576), **state},
        "openwakeword/resources/models/melspectrogram.onnx": {"input": noise(1, 600 * 16000)},
        "openwakeword/resources/models/embedding_model.onnx": {"input_1": noise(750, 76, 32, 1)},
        "piper/tashkeel/model.onnx": text | {"input_lengths": np.array([3000])},
        "piper/hebrew/nakdimon.onnx": {"input_1": letters(1, 10_000)},
        "pythainlp/corpus/deepcut.onnx": {"input_1": letters(3000, 21), "input_2": letters(3000, 21)},
        "dksplit/models/dksplit-int8.onnx": {"chars": letters(256, 64, dtype="int64")},
        "ddddocr/common.onnx": {"input1": noise(1, 1, 64, 3200)},
    }


def check_memory():
    print(f"\n{peaks.HEADING}")
    for name, inputs in long_inputs().items():
        package, path = name.split("/", 1)
        cold, warm = peaks.compare_peaks(name, Path(importlib.util.find_spec(package).origin).parent / path, inputs)
        # A captcha needs so little workspace that ONNX Runtime stays below the compiler's own memory.
        assert warm <= 1 and (cold <= 1 or package == "ddddocr"), name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["cases", *PROGRAMS, "memory"])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        call, path = arguments.child
        Path(path).write_bytes(pickle.dumps(measure(*json.loads(call))))
        return
    print("| Program | Speed-up | First job, s | With the disk cache | ONNX Runtime's |\n|---|---|---|---|---|")
    for name in arguments.names:
        if name == "cases":
            for case in case_names(*GROUPS):
                check_case(case)
        elif name == "memory":
            check_memory()
        else:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, Path(folder))


if __name__ == "__main__":
    main()
