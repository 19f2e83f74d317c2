"""Each page's Python blocks run as written, top to bottom, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import lstmc
from benchmarks.layers import Layer
from lstmc.passes import registry
from tests.cases import ROOT, Case

PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
LAYER = Layer(steps=6, batch=2, input_size=4, hidden=5)

# The files that a page may suppose its reader to have.
READERS_FILES = {
    "model.onnx": lambda name: onnx.save(LAYER.onnx(symbolic=True), name),
    "model.keras": lambda name: save_keras_model(name),
    "model.tflite": lambda name: shutil.copyfile(Case("tflite/dtln_int8").folder / name, name),
    "inputs.npz": lambda name: np.savez(name, **LAYER.inputs()),
    "model.safetensors": lambda name: lstmc.nn.save(name, LAYER.params),
    "silero_vad.onnx": lambda name: shutil.copyfile(Case("models/silero").model, name),
    "speech.wav": lambda name: shutil.copyfile(Case("models/silero").folder / name, name),
}


def save_keras_model(name):
    from tests.frontend.keras.support import L, keras

    keras.Sequential([keras.Input((None, 4), name="x"), L.GRU(3, return_sequences=True), L.Dense(1, name="y")]).save(
        name
    )


def python_of(page):
    """The blocks as one script, with each line where it is on the page, so that a traceback points there."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if python_of(page).strip()])
def test_the_python_runs(name, tmp_path, monkeypatch):
    script = python_of(PAGES[name])
    if re.search(r"\b(import |from |lstmc\.)torch\b", script):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    own_ops = dict(lstmc.ir.ops.OPS)
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))
    for table in ("lstmc.ir.op.OPS", "lstmc.ir.ops.OPS"):
        monkeypatch.setattr(table, own_ops)
    for file, write in READERS_FILES.items():
        if file in script:
            write(file)
    exec(compile(script, PAGES[name], "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_to_files(name):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", PAGES[name].read_text(encoding="utf-8"))
    links = re.findall(r"""(?:\]\(|src=")(?!\w+:)([^)"#]+)""", prose)
    assert [link for link in links if not Path(PAGES[name].parent, link).exists()] == []
