"""A stream as one block of state, from C and from JavaScript."""

import ctypes
import json
import runpy
import wave

import numpy as np
import pytest

import lstmc
from lstmc import ops
from tests.cases import ROOT, Case, case_names
from tests.compiler.export.toolchain import EMULATED, HOST, STRICT, run, run_javascript
from tests.runtime.test_delayed_streams import KERNEL, X, compiled, random_cuts, spectral, time_axis

# It writes each result's count and its whole room. The state starts as NaN, ends at a fence, and moves at each step.
_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(void) {{
    static const int64_t lengths[] = {{{lengths}}}, longest = {longest};
    size_t size = model_state_size(longest);
    char *states[] = {{memset(malloc(size + 8), 255, size + 8), (char *)memset(malloc(size + 16), 255, size + 16) + 8}};
    float *x = malloc(4 * model_IN_{x}_COUNT(longest)), *y = malloc(4 * model_OUT_{y}_COUNT(longest + 64));
    if (model_reset(states[0], longest) != model_OK) return 100;
    for (size_t call = 0, calls = sizeof lengths / 8; call <= calls; call++) {{
        int64_t steps = call < calls ? lengths[call] : {flush_steps}, count = steps;
        char *state = states[call % 2];
        if (model_step(state, longest + 64, x, y {count}) != model_ERROR_SIZE) return 101;
        size_t wanted = call < calls ? model_IN_{x}_COUNT(steps) : 0;
        if (fread(x, 4, wanted, stdin) != wanted) return 102;
        if (call < calls ? model_step(state, steps, x, y {count}) : model_flush(state {flushed})) return 103;
        int64_t head[] = {{count, model_OUT_{y}_DIM{axis}(steps)}};
        fwrite(head, 8, 2, stdout);
        fwrite(y, 4, model_OUT_{y}_COUNT(steps), stdout);
        if (state[size] != (char)255) return 104;
        memcpy(states[1 - call % 2], state, size);
    }}
    return 0;
}}
"""


def stream_from_c(model, folder, x, machine=HOST):
    ((fed, x_type),), ((name, y_type),) = model.inputs.items(), model.outputs.items()
    export = model.export(folder / "model.o", along="T", target=machine.triple, cpu=machine.cpu)
    x_axis, axis, waits = time_axis(x_type), time_axis(y_type), "FLUSH_STEPS" in export.header.read_text()
    blocks = np.split(x, random_cuts(x.shape[x_axis]), x_axis)
    lengths = [block.shape[x_axis] for block in blocks]
    source = _PROGRAM.format(
        x=fed,
        y=name,
        axis=axis,
        lengths=str(lengths)[1:-1],
        longest=max(lengths),
        count=", &count" * waits,
        flushed=", steps, y, &count" * waits,
        flush_steps="model_FLUSH_STEPS" if waits else 0,
    )
    written, parts = machine.run_c(folder, source, "model.o", stdin=b"".join(x.tobytes() for x in blocks)), []
    while written:
        count, room = np.frombuffer(written, np.int64, 2)
        shape = [*y_type.shape[:axis], room, *y_type.shape[axis + 1 :]]
        parts.append(np.frombuffer(written, np.float32, np.prod(shape), 16).reshape(shape).take(range(count), axis))
        written = written[16 + 4 * np.prod(shape) :]
    return {name: np.concatenate(parts, axis)}


@pytest.mark.parametrize("name", case_names("delayed"))
def test_the_cases(name, tmp_path):
    case = Case(name)
    model = lstmc.compile(case.model, backend="interpreter")
    case.assert_matches(stream_from_c(model, tmp_path, *case.arrays("inputs").values()))


def test_a_centred_transform_on_another_architecture(tmp_path):
    found = stream_from_c(compiled(spectral, (1, 2, "T")), tmp_path, X, EMULATED["aarch64"])
    np.testing.assert_allclose(found["output"], spectral(X), atol=1e-5)


def test_a_causal_stride_takes_any_block_in_step_and_whole_strides_in_run(tmp_path):
    def halved(x):
        return ops.conv1d(ops.pad(x, ((0, 0), (0, 0), (4, 0))), KERNEL, stride=2)

    model, x = compiled(halved, (1, 2, "T")), X[..., :39]
    np.testing.assert_allclose(stream_from_c(model, tmp_path, x)["output"], halved(x), atol=1e-5)
    library = ctypes.CDLL(str(model.export(tmp_path / "halved.so", along="T").path))
    history, y = np.zeros((2, 4), "float32"), np.zeros((1, 2, 20), "float32")
    workspace = np.empty(library.halved_workspace_size(ctypes.c_int64(40)), "uint8")
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (X, history, y, history, workspace)]
    assert [library.halved_run(ctypes.c_int64(steps), *pointers) for steps in (39, 40)] == [1, 0]
    np.testing.assert_allclose(y, halved(X), atol=1e-5)


def test_carried_state_of_a_fixed_size_built_by_cmake(tmp_path):
    model = compiled(lambda x, total: {"y": ops.asarray(KERNEL[0, 0])[x.astype("int64")], "sum": total + x}, (), ())
    model.export(tmp_path / "a model.o", name="model", carry={"total": "sum"}, cmake=True, cpu="portable")
    (tmp_path / "main.c").write_text("""
        #include "a model.h"
        static int64_t state[(model_STATE_SIZE + 7) / 8];
        int main(void) {
            float good = 2, bad = 9, y;
            return model_state_size() != model_STATE_SIZE || model_reset((char *)state + 1) != model_ERROR_WORKSPACE
                || model_reset(state) || model_step(state, &good, &y)
                || model_step(state, &bad, &y) != model_ERROR_INDEX || model_flush(state);
        }""")
    (tmp_path / "CMakeLists.txt").write_text(
        'cmake_minimum_required(VERSION 3.13)\nproject(app C)\ninclude("a model.cmake")\n'
        "add_executable(app main.c)\ntarget_link_libraries(app lstmc::model)\n"
    )
    run("cmake", "-B", "build", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    run(str(tmp_path / "build" / "app"))
    (tmp_path / "mine.cmake").write_text("# mine\n")
    with pytest.raises(lstmc.Error, match="not a file that lstmc wrote"):
        model.export(tmp_path / "mine.o", cmake=True)


def test_javascript(tmp_path):
    compiled(lambda x, gain: spectral(x) * gain, (1, 2, "T"), ()).export(tmp_path / "model.wasm", along="T")
    blocks = [block.ravel().tolist() for block in np.split(X, random_cuts(40), 2)]
    script = f"""
        import {{ load }} from "./model.mjs";
        const stream = (await load()).stream();
        const gain = Float32Array.of(3);
        const calls = {json.dumps(blocks)}.map((x) => stream.run({{ x: Float32Array.from(x), gain }}));
        console.log(JSON.stringify([stream.delay, ...[...calls, stream.flush()].map(({{ output }}) => [...output])]));
    """
    delay, *parts = json.loads(run_javascript(tmp_path, script))
    np.testing.assert_allclose(
        np.concatenate([np.reshape(y, (1, 2, -1)) for y in parts], 2), 3 * spectral(X), atol=1e-5
    )
    assert delay == 16


def test_the_denoiser_example(tmp_path):
    def samples_of(path):
        with wave.open(str(path)) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)

    # The trained network takes long to compile, and `test_the_cases` streams it.
    lstmc.trace(lambda x: ops.tanh(ops.cumsum(x, 2)), lstmc.TensorType((1, 257, "T", 2))).save(tmp_path / "net.lir")
    module = runpy.run_path(ROOT / "examples" / "denoise.py")["denoiser"](tmp_path / "net.lir")
    model, noisy = lstmc.compile(module, backend="interpreter"), tmp_path / "noisy.wav"
    model.export(tmp_path / "denoiser.o", along="T")
    run("gcc", "-std=c99", *STRICT, "-I.", ROOT / "examples" / "denoise.c", "denoiser.o", "-o", "denoise", cwd=tmp_path)
    noisy.write_bytes((Case("models/silero").folder / "speech.wav").read_bytes()[:9000])
    assert b"delay: 512 samples" in run(str(tmp_path / "denoise"), noisy, tmp_path / "clean.wav")
    expected = model.run({"samples": samples_of(noisy)})["output"]
    np.testing.assert_allclose(samples_of(tmp_path / "clean.wav"), expected, atol=1 / 32768)
