"""Real TFLite files: their results, their size, and the ways in which a user runs them."""

import numpy as np
import pytest

import lstmc
from tests.cases import Case, case_names
from tests.compiler.export.toolchain import SHIPPED, call_from_c


def path_of(case):
    return case.folder / case.settings["file"]


@pytest.mark.parametrize("backend", ["interpreter", "llvm"])
@pytest.mark.parametrize("name", case_names("tflite"))
def test_a_case(name, backend):
    case = Case(name)
    outputs = lstmc.compile(path_of(case), backend=backend).run(case.arrays("inputs"))
    assert {key: y.dtype for key, y in outputs.items()} == {key: y.dtype for key, y in case.arrays("expected").items()}
    case.assert_matches({key: y.astype(float) for key, y in outputs.items()})


def test_integer_weights_stay_bytes_in_exported_code(tmp_path):
    case = Case("tflite/dtln_quant_1")
    lstmc.compile(path_of(case), backend="interpreter").export(tmp_path / "a.o", target="thumbv7em-none-eabihf")
    assert (tmp_path / "a.o").stat().st_size < 1.1 * path_of(case).stat().st_size


def test_the_denoiser_streams_on_a_cortex_m(tmp_path):
    case = Case("tflite/dtln_int8")
    module, carry = lstmc.load(path_of(case)).stateful
    model = lstmc.compile(module, backend="interpreter")
    frames = {name: np.stack([x, x[..., ::-1], x]) for name, x in case.arrays("inputs").items()}
    found = call_from_c(model, tmp_path, frames, machine=SHIPPED["cortex-m4"], carry=carry)
    case.assert_matches({name: y[0].astype(float) for name, y in found.items()})
    for name, y in model.stream(carry=carry).run_many(frames).items():
        np.testing.assert_array_equal(found[name], y)
        assert not np.array_equal(y[0], y[2])
    assert (tmp_path / "model.o").stat().st_size < 1.1 * path_of(case).stat().st_size
