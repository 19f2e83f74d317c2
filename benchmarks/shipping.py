"""Rows for starting a process, for portable libraries and for WebAssembly, all with Silero."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import lstmc
from benchmarks.inference import CASES
from benchmarks.race import Contender, Measurement, Settings, race

SILERO = CASES / "models" / "silero"
WAYS = {"cache": "a warm cache", "library": "load_library"}

_ROOT = Path(__file__).resolve().parents[1]
_OPTIONS = {"constants": {"sr": 16000}, "shapes": {"input": (1, 576), "state": (2, 1, 128)}}
_PROCESS = """
import sys, numpy as np
inputs = {{name: np.load(f"{{name}}.npy") for name in ("input", "state")}}
{}
sys.stdout.buffer.write(output.tobytes())
"""
_FIRST_RESULT = {
    "cache": f"import lstmc; output = lstmc.compile(sys.argv[1], **{_OPTIONS}).run(inputs)['output']",
    "library": "import lstmc; output = lstmc.load_library('vad.so').run(inputs)['output']",
    "onnxruntime": "import onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1])\n"
    "output, _ = session.run(None, inputs | {'sr': np.array(16000)})",
}


def _in_a_folder(row: Callable[..., Measurement]) -> Callable[..., Measurement]:
    @functools.wraps(row)
    def measure(*args: Any) -> Measurement:
        if not SILERO.is_dir():
            return Measurement(None, notes=["not run: there is no models/silero in the folder that LSTMC_CASES names"])
        with tempfile.TemporaryDirectory() as folder:
            return row(Path(folder), *args)

    return measure


def _export(path: Path, precision: str = "float32", **options: Any) -> Path:
    model = lstmc.compile(SILERO / "model.onnx", **_OPTIONS, precision=precision, backend="interpreter")
    return model.export(path, **options).path


def _first_row(stem: str) -> dict[str, np.ndarray]:
    arrays = np.load(SILERO / f"{stem}.npz")
    return {name: np.ascontiguousarray(x[:, :1] if x.ndim == 3 else x[:1]) for name, x in arrays.items()}


@_in_a_folder
def starting(folder: Path, way: str, settings: Settings) -> Measurement:
    """Both sides have their bytecode compiled, as pip leaves it. The first run, which is not timed, fills the cache."""
    _export(folder / "vad.so")
    for name, array in _first_row("inputs").items():
        np.save(folder / name, array)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"LSTMC_CACHE": "cache", "PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONPATH": str(_ROOT)}

    def process(name: str) -> Contender:
        command = [sys.executable, "-c", _PROCESS.format(_FIRST_RESULT[name]), SILERO / "model.onnx"]
        call = functools.partial(subprocess.check_output, command, cwd=folder, env=environment)
        return Contender(call, lambda written: [np.frombuffer(written, "float32")])

    peer = functools.partial(process, "onnxruntime")
    return race(settings, process(way), {"onnxruntime": peer}, [_first_row("expected")["output"]])


@_in_a_folder
def portable_speed(folder: Path, precision: str, settings: Settings) -> Measurement:
    def library(cpu: str) -> Contender:
        model = lstmc.load_library(_export(folder / f"{cpu}.so", precision, cpu=cpu))
        return Contender(functools.partial(model.run, _first_row("inputs")), lambda outputs: [outputs["output"]])

    rivals, expected = {"lstmc, this CPU": functools.partial(library, "native")}, [_first_row("expected")["output"]]
    return race(
        settings, library("portable"), rivals, expected, tolerance=0.04 if precision == "int8" else 1e-4, lossy=True
    )


@_in_a_folder
def portable_size(folder: Path, precision: str, _: Settings) -> Measurement:
    portable, native = (_export(folder / f"{x}.so", precision, cpu=x).stat().st_size for x in ("portable", "native"))
    return Measurement(portable / native, notes=[f"{portable:,} bytes against {native:,}"])


@_in_a_folder
def web(folder: Path, settings: Settings) -> Measurement:
    if missing := [tool for tool in ("node", "npm", "wasm-ld") if not shutil.which(tool)]:
        return Measurement(None, notes=[f"not run: it needs {', '.join(missing)}"])
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True)
    _export(folder / "vad.wasm")
    shutil.copy(Path(__file__).with_name("web.mjs"), folder)
    task = {name: array.ravel().tolist() for name, array in _first_row("inputs").items()}
    task |= {"model": str(SILERO / "model.onnx"), "expected": _first_row("expected")["output"].item()}
    printed = subprocess.check_output(["node", "web.mjs", json.dumps(task | {"seconds": settings.seconds})], cwd=folder)
    seconds = json.loads(printed)
    return Measurement(seconds["onnxruntime-web"] / seconds["lstmc"], seconds)
