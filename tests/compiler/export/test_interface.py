"""The C interface: the header, the error codes, and what the code leaves alone."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import lstmc
from lstmc import TensorType
from lstmc.ir.building.builder import Builder
from lstmc.ir.shapes import dims
from tests.cases import Case
from tests.compiler.export.toolchain import EMULATED, HOST, STRICT, call_from_c, run

SIZE_MAX = 2**64 - 1


def compiled(b, outputs):
    return lstmc.compile(b.module(outputs), backend="interpreter")


def scaling(factor):
    b = Builder()
    return compiled(b, {"y": b.mul(b.input("x", TensorType((3,))), b.constant(np.float32([1, 2, 3]) * factor))})


class Library:
    def __init__(self, model, folder, **options):
        run("gcc", "--version")
        export = model.export(folder / "libm0.so", **options)
        self.header, self._code = export.header.read_text(), ctypes.CDLL(str(export.path))
        self._code.m0_workspace_size.restype = ctypes.c_size_t

    def workspace_size(self, *sizes):
        return self._code.m0_workspace_size(*map(ctypes.c_int64, sizes))

    def run(self, sizes, *arrays):
        workspace = ctypes.create_string_buffer(self.workspace_size(*sizes) % SIZE_MAX + 1)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        return self._code.m0_run(*map(ctypes.c_int64, sizes), *pointers, workspace)

    def macro(self, name):
        return int(re.search(rf"#define m0_{name} (\d+)", self.header)[1])


@pytest.mark.parametrize(("compiler", "standard"), [("gcc", "c99"), ("g++", "c++11")])
def test_two_models_in_one_program(compiler, standard, tmp_path):
    run(compiler, "--version")
    assert scaling(1).export(tmp_path / "first-model.o").name == "first_model"
    assert scaling(10).export(tmp_path / "libsecond.so").name == "second"
    assert scaling(100).export(tmp_path / "third.o", name="Other").header == tmp_path / "third.h"
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first-model.h"
        #include "libsecond.h"
        #include "third.h"
        #include "third.h"
        int main(void) {
            static char workspace[first_model_WORKSPACE_SIZE];
            float x[first_model_IN_x_COUNT] = {1, 1, 1}, y[second_OUT_y_DIM0];
            if (sizeof workspace != first_model_workspace_size()) return 1;
            if (first_model_run(x, y, workspace) || second_run(y, x, workspace) != second_OK) return 2;
            if (Other_run(x, y, NULL) != Other_ERROR_WORKSPACE || Other_run(x, y, workspace) != Other_OK) return 3;
            printf("%g %g %g", y[0], y[1], y[2]);
            return 0;
        }
    """)
    libraries = ["first-model.o", "third.o", "-L.", "-lsecond", f"-Wl,-rpath,{tmp_path}"]
    run(compiler, f"-std={standard}", *STRICT, "main.c", *libraries, "-o", "main", cwd=tmp_path)
    assert run(str(tmp_path / "main")) == b"1000 8000 27000"


@pytest.mark.parametrize(
    ("stem", "prefix"), [("3 é */", "model_3"), ("lib", "lib"), ("é", "model"), ("int", "int"), ("llvm", "llvm")]
)
def test_any_names_give_a_valid_header(stem, prefix, tmp_path):
    names = ["a.b", "a_b", "a_b_2", "a/b", "int", "new", "workspace", "0", "é", "ü", "linux", "/* x", "??/", "x\\"]
    names += ["*/ #error escaped /*", "*\\\n/\n#error escaped", "*" * 300 + "/", "nul\0"]
    b = Builder()
    inputs = {name: b.input(name, TensorType(("t", "_t", "int"))) for name in names}
    outputs = {name: b.check(b.ge(x, 0), b.neg(x), message=name) for name, x in reversed(inputs.items())}
    export = compiled(b, {f"{name}'": y for name, y in outputs.items()}).export(tmp_path / "m.o", name=stem)
    assert export.name == prefix
    assert "The input 'a_b': float32[t, _t, int] */\n#define " + prefix + "_IN_a_b_RANK" in export.header.read_text()
    (tmp_path / "main.c").write_text('#include "m.h"\n')
    for compiler, standard in [("gcc", "c99"), ("gcc", "gnu11"), ("g++", "c++11")]:
        run(compiler, f"-std={standard}", *STRICT, "-fsyntax-only", "main.c", cwd=tmp_path)


def test_shape_macros_agree_with_the_model(tmp_path):
    b = Builder()
    b.input("x", TensorType(("T", 2, "B")))
    texts = ["max(0, (T-5)//2 + 3)", "min(T, 3*B) + 1", "T//B", "max(0, 9 - T*B)", "4 + max(-4, (B-T)//(B-2))"]
    sizes = list(map(dims.as_dim, texts))
    compiled(b, {"y": b.full(sizes, 1, "int8")}).export(tmp_path / "m.o")
    uses = [f"m_OUT_y_DIM{axis}({'T' if axis == 0 else 'T, B'})" for axis in range(len(sizes))]
    prints = "".join(f'printf("%d ", (int){use});' for use in [*uses, "m_OUT_y_COUNT(T, B)", "m_IN_x_COUNT(T, B)"])
    source = f"""
        #include <stdio.h>
        #include "m.h"
        static char constant_expression[m_OUT_y_DIM0(7) * m_IN_x_DIM1 * m_IN_x_RANK];
        int main(void) {{
            for (unsigned T = 0; T < 9; T++) for (unsigned B = 0; B < 5; B++) {{ {prints} }}
            return sizeof constant_expression != 24;
        }}
    """
    sizes += [dims.product(sizes), dims.as_dim("2*T*B")]
    expected = [dims.evaluate(size, {"T": t, "B": n}) for t in range(9) for n in range(5) for size in sizes]
    assert list(map(int, HOST.run_c(tmp_path, source).split())) == expected


def test_the_fixed_workspace_size_is_the_functions(tmp_path):
    case = Case("models/dtln_1")
    model = lstmc.compile(case.model, backend="interpreter")
    library = Library(model, tmp_path, carry=case.settings["carry"])
    assert library.macro("WORKSPACE_SIZE") == library.workspace_size() > 2048


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """An LSTM over (T, B), with lengths, whose two states are carried."""
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        layer (float[T, B, 3] x, int32[B] lengths, float[1, B, 5] h, float[1, B, 5] c, float[1, 20, 3] w,
               float[1, 20, 5] r) => (float[T, 1, B, 5] y, float[1, B, 5] hn, float[1, B, 5] cn) {
            y, hn, cn = LSTM <hidden_size = 5> (x, w, r, "", lengths, h, c)
        }
    """)
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(1, 20, 3)), "r": random.normal(size=(1, 20, 5))}
    model = lstmc.compile(source, constants=weights, backend="interpreter")
    library = Library(model, tmp_path_factory.mktemp("recurrent"), carry={"h": "hn", "c": "cn"})

    def call(x, lengths, h, c):
        arrays = {"x": x, "lengths": np.int32(lengths), "h": h, "c": c, "hn": h, "cn": c}
        arrays["y"] = np.empty((len(x), 1, x.shape[1], 5), "float32")
        return library.run(x.shape[:2], *(arrays[name] for name in (*model.inputs, *model.outputs))), arrays["y"]

    return model, library, call


def test_chunks_of_any_size_give_the_whole_sequences_result(recurrent):
    model, _, call = recurrent
    x = np.random.default_rng(1).normal(size=(20, 2, 3)).astype("float32")
    h, c = np.zeros((2, 1, 2, 5), "float32")
    whole = model.run({"x": x, "lengths": [20, 20], "h": h, "c": c})
    statuses, chunks = zip(*(call(part, [len(part)] * 2, h, c) for part in np.split(x, [1, 8, 8, 11])), strict=True)
    assert set(statuses) == {0}
    for found, name in [(np.concatenate(chunks), "y"), (h, "hn"), (c, "cn")]:
        np.testing.assert_allclose(found, whole[name], atol=1e-5)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_bad_length_leaves_the_state_untouched(recurrent, length):
    _, library, call = recurrent
    state = np.ones((2, 1, 2, 5), "float32")
    status, _ = call(np.ones((3, 2, 3), "float32"), [3, length], *state)
    assert status == library.macro("ERROR_LENGTH") == 2
    assert (state == 1).all()


def test_threads_share_one_library(recurrent):
    *_, call = recurrent

    def result(seed):
        x = np.random.default_rng(seed).normal(size=(500, 3, 3)).astype("float32")
        return call(x, [500] * 3, *np.zeros((2, 1, 3, 5), "float32"))[1]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(result, range(16))), list(map(result, range(16))))


def test_the_workspace_grows_with_the_dimensions(recurrent):
    _, library, _ = recurrent
    steps = [0, 1, 2, 3, 5, 16, 17, 100, 1000]
    sizes = np.array([[library.workspace_size(t, n) for n in steps] for t in steps])
    assert (np.diff(sizes, axis=0) >= 0).all() and (np.diff(sizes, axis=1) >= 0).all()


@pytest.mark.parametrize("sizes", [(-1, 1), (1, -(2**63)), (2**31, 1), (2**31 - 1, 2**31 - 1), (2**63 - 1, 2)])
def test_impossible_dimensions_are_refused_before_any_buffer_is_touched(recurrent, sizes):
    _, library, _ = recurrent
    assert library.workspace_size(*sizes) == SIZE_MAX
    assert library.run(sizes, *[np.empty(0)] * 7) == library.macro("ERROR_SIZE") == 1


def test_a_late_failure_leaves_the_state_untouched(tmp_path):
    b = Builder()
    state, index = b.input("state", TensorType(("N",), "int8")), b.input("index", TensorType((), "int64"))
    new = b.add(b.flip(state, 0), 1)
    picked = b.gather(new, b.checked_indices(b.add(index, b.cast(b.reduce_max(new), "int64")), 100, "no such element"))
    library = Library(compiled(b, {"new": new, "picked": picked}), tmp_path, carry={"state": "new"})
    state, picked = np.arange(101, dtype="int8"), np.empty(1, "int8")
    assert library.run([101], state, np.array(1000), state, picked) == library.macro("ERROR_INDEX") == 3
    np.testing.assert_array_equal(state, np.arange(101))
    assert library.run([101], state, np.array(-100), state, picked) == 0
    np.testing.assert_array_equal(state, np.arange(101, 0, -1))
    assert picked == 100


def test_a_state_must_keep_its_shape(tmp_path):
    b = Builder()
    state, x = b.input("state", TensorType(("N",))), b.input("x", TensorType(("M",)))
    model = compiled(b, {"new": b.add(x, b.reduce_sum(state))})
    library = Library(model, tmp_path, carry={"state": "new"})
    assert library.workspace_size(3, 3) < library.workspace_size(3, 4) == SIZE_MAX
    assert "N == M" in library.header


def test_a_model_with_a_thousand_inputs(tmp_path):
    module, params = lstmc.workloads.unrolled_lstm(1100, 3, shared_weights=True)
    model = lstmc.compile(module, constants=params, backend="interpreter")
    random = np.random.default_rng(0)
    inputs = {name: random.normal(size=(1, 3)).astype("float32") for name in model.inputs}
    np.testing.assert_allclose(call_from_c(model, tmp_path, inputs)["output"], model.run(inputs)["output"], atol=1e-5)


@pytest.mark.parametrize("machine", [HOST, EMULATED["aarch64"]], ids=["host", "aarch64"])
def test_the_callers_floating_point_mode_is_ignored_and_restored(machine, tmp_path):
    b = Builder()
    x = b.input("x", TensorType((2,)))
    compiled(b, {"y": b.div(b.check(b.ge(x, 0), x), 3)}).export(tmp_path / "m.o", target=machine.triple)
    source = """
        #include <fenv.h>
        #include "m.h"
        static volatile float small = 2e-38f, one = 1, three = 3;
        int main(void) {
            static char workspace[m_WORKSPACE_SIZE];
            float x[] = {1, small}, negative[] = {1, -1}, y[2];
            volatile float nearest = one / three;
            fesetround(FE_TOWARDZERO);
            if (m_run(x, y, workspace) != m_OK || y[0] != nearest || y[1] == 0) return 1;
            if (small / three == 0 || one / three == nearest) return 2;
            if (m_run(negative, y, workspace) != m_ERROR_CONDITION) return 3;
            return small / three == 0 || one / three == nearest ? 4 : 0;
        }
    """
    machine.run_c(tmp_path, source, "m.o")
