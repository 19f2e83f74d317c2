"""A pool in C, against one in Python."""

import ctypes

import numpy as np
import pytest

from tests.compiler.export.toolchain import EMULATED, HOST
from tests.runtime.test_pool import CARRY, frames, tagger

MACHINES = {"host": HOST, **EMULATED}

PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(void) {
    static float h[model_IN_h_COUNT(5)], y[model_OUT_y_COUNT(2, 1)], gain[2] = {0.5f, 2};
    int32_t count[5] = {0};
    int64_t rows[2] = {4, 1}, tokens[2] = {3, 8};
    void *workspace = malloc(model_workspace_size(2, 1, 5));
    for (int call = 0; call < 3; call++)
        if (model_run(2, 1, 5, rows, tokens, gain, h, count, y, workspace) != model_OK) return 1;
    fwrite(y, 1, sizeof y, stdout);
    fwrite(h, 1, sizeof h, stdout);
    free(workspace);
    return count[4] != 3 || count[1] != 3 || count[0] != 0;
}
"""


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_states_are_rows_of_the_callers_tables(machine, tmp_path):
    tagger().export(tmp_path / "model.o", target=machine.triple, cpu=machine.cpu, carry=CARRY, pool=True)
    pool = tagger().pool(5, carry=CARRY)
    for _ in range(3):
        y = pool.run({"tokens": [[[3]], [[8]]], "gain": [0.5, 2]}, [4, 1])["y"]
    found = np.frombuffer(machine.run_c(tmp_path, PROGRAM, "model.o"), "float32")
    np.testing.assert_allclose(found, np.concatenate([y.ravel(), pool.state["h"].ravel()]), atol=1e-5)


def test_a_call_that_fails_changes_no_state(tmp_path):
    library = ctypes.CDLL(str(tagger().export(tmp_path / "tagger.so", carry=CARRY, pool=True).path))
    h, count, y = np.zeros((5, 1, 64), "float32"), np.zeros(5, "int32"), np.zeros((2, 2, 1, 64), "float32")
    sizes = list(map(ctypes.c_int64, (2, 2, 5)))
    workspace = np.empty(library.tagger_workspace_size(*sizes), "uint8")

    def status(rows, inputs):
        arrays = np.array(rows), *inputs.values(), h, count, y, workspace
        return library.tagger_run(*sizes, *(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    assert status([3, 0], frames(2)) == 0
    before, index_error = h.copy(), 3
    assert f"tagger_ERROR_INDEX {index_error}" in (tmp_path / "tagger.h").read_text()
    for rows in ([1, 1], [0, 5], [-1, 0]):
        assert status(rows, frames(2)) == index_error
    assert status([0, 1], frames(2) | {"tokens": np.full((2, 2, 1), 9)}) == index_error
    np.testing.assert_array_equal(h, before)
    assert count.tolist() == [1, 0, 0, 1, 0]
