"""The long checks of exported code, which `.ci/platforms` runs. pytest does not collect this file by itself."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import lstmc
from tests.cases import ROOT, Case
from tests.compiler.export import test_values
from tests.compiler.export.test_platforms import check_silero
from tests.compiler.export.toolchain import SHIPPED, call_from_c, run, run_javascript
from tests.random_graphs import random_graph
from tests.rounding import Expected

everywhere = pytest.mark.parametrize("machine", SHIPPED)

BROWSE = """
import { chromium } from "playwright-core";

const { executablePath, url, files } = JSON.parse(process.env.SETTINGS);
const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
const page = await browser.newPage();
await page.goto(url);
await page.getByText("Ready.").waitFor();
await page.setInputFiles("input", files[0]);
await page.getByText("Cannot read").waitFor();
await page.setInputFiles("input", files[1]);
await page.getByText("Stretches of speech").waitFor();
await page.screenshot({ path: "page.png" });
console.log((await page.locator("li").allTextContents()).join("\\n").replace(/ to| s/g, ""));
await browser.close();
"""


@everywhere
@pytest.mark.parametrize("precision", [None, "int8"])
def test_silero(machine, precision, tmp_path):
    check_silero(machine, precision, tmp_path)


@everywhere
@pytest.mark.parametrize(
    "name", [*test_values.SPREAD, "speed/gtcrn", "quantised/qdq_static_gru", "quantised/quantize_dynamic_lstm"]
)
def test_cases(name, machine, tmp_path):
    test_values.test_cases(name, SHIPPED[machine], tmp_path)


# QEMU's F16C flushes float16 denormals, and a real CPU's does not. "portable" runs the same code natively.
@pytest.mark.parametrize("machine", [name for name in SHIPPED if name != "portable-Haswell"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 6e-6), ("float64", 1e-15)])
def test_math(dtype, tolerance, machine, tmp_path):
    test_values.test_math_and_conversions(dtype, tolerance, SHIPPED[machine], tmp_path)


@everywhere
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3)])
def test_narrow_precisions(precision, tolerance, machine, tmp_path):
    test_values.test_narrow_precisions(precision, tolerance, True, SHIPPED[machine], tmp_path)


@everywhere
@pytest.mark.parametrize("precision", [None, "int8"])
def test_pruned_weights(precision, machine, tmp_path):
    rng = np.random.default_rng(0)
    weights = (rng.normal(size=(128, 256)) * np.kron(rng.random((32, 16)) < 0.15, np.ones((4, 16)))).astype("float32")
    x = rng.normal(size=(3, 128)).astype("float32")
    model = lstmc.compile(lstmc.trace(lambda x: {"y": x @ weights}, x), precision=precision, backend="interpreter")
    found = call_from_c(model, tmp_path, {"x": x}, machine=SHIPPED[machine])
    np.testing.assert_allclose(found["y"], model.run({"x": x})["y"], atol=1e-4)


@everywhere
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, machine, tmp_path):
    graph = random_graph(seed)
    model = lstmc.compile(graph.module, backend="interpreter")
    inputs = graph.calls[0]
    Expected(graph.module, inputs).check(call_from_c(model, tmp_path, inputs, machine=SHIPPED[machine]))


@pytest.fixture
def site(tmp_path):
    """The example page and its model, beside the packages that LSTMC_NODE_MODULES names."""
    case = Case("models/silero")
    model = test_values.source_of(case, shapes=test_values.ONE_FRAME)
    model.export(tmp_path / "vad.wasm", carry=case.settings["carry"])
    shutil.copy(ROOT / "examples" / "speech_timestamps.html", tmp_path / "index.html")
    (tmp_path / "node_modules").symlink_to(Path(os.environ["LSTMC_NODE_MODULES"]))
    return tmp_path


def test_the_page_in_chromium(site, monkeypatch):
    case = Case("models/silero")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, files = f"http://127.0.0.1:{server.server_port}/", [str(site / "vad.mjs"), str(case.folder / "speech.wav")]
        monkeypatch.setenv(
            "SETTINGS", json.dumps({"executablePath": shutil.which("chromium"), "url": url, "files": files})
        )
        shown = run_javascript(site, BROWSE)
        server.shutdown()
    example = [sys.executable, ROOT / "examples" / "speech_timestamps.py", case.model, files[1]]
    printed = subprocess.check_output(example, cwd=ROOT)
    np.testing.assert_allclose(np.loadtxt(shown.splitlines()), np.loadtxt(printed.splitlines()), rtol=0, atol=0.006)


def test_typescript_finds_the_types(site):
    (site / "use.mts").write_text(
        'import { load } from "./vad.mjs";\n'
        "const stream = (await load()).stream();\n"
        "export const probability: number = stream.run({ input: new Float32Array(576) }).output[0];\n"
        "// @ts-expect-error\n"
        "stream.run({ input: new Int8Array(576) });\n"
    )
    options = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022"]
    assert run(str(site / "node_modules/.bin/tsc"), *options, "use.mts", cwd=site) == b""
