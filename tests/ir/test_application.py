import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from tests.cases import Case

X = np.arange(12, dtype="float32").reshape(4, 3)


def differences(params, x):
    return ops.scan(lambda last, row: (row, (row - last) * params["scale"]), x[0], x[1:])[1] / x.shape[0]


PARAMS = {"scale": np.float32(2)}
MODULE = lstmc.trace(differences, PARAMS, TensorType(("T", "B")))


def test_arguments_go_by_position_by_name_or_in_containers():
    for found in (
        MODULE(2, X),
        MODULE(PARAMS, X.tolist()),
        MODULE(x=X, params=PARAMS),
        MODULE({"x": X, "params.scale": 2}),
    ):
        np.testing.assert_array_equal(found, differences(PARAMS, X), strict=True)


def test_several_outputs_come_back_as_a_dict():
    assert list(lstmc.trace(lambda x: {"a": x, "b": -x}, X)(X)) == ["a", "b"]


def test_symbols_are_bound_to_the_callers_sizes(backend):
    def outer(x):
        return MODULE(2, x.T), MODULE(PARAMS, ops.concatenate([x, x]).astype("float64")), MODULE(x[0, 0], X)

    model = lstmc.compile(lstmc.trace(outer, TensorType(("T", "B"))), backend=backend)
    assert [t.shape for t in model.outputs.values()] == [("B-1", "T"), ("2*T-1", "B"), (3, 3)]
    for found, expected in zip(model.run({"x": X + 1}).values(), outer(X + 1), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_an_imported_model_can_be_called_under_jit():
    case = Case("recurrent/lens_bidir")
    module = lstmc.load(case.model)
    case.assert_matches(lstmc.jit(lambda inputs: module(**inputs))(case.arrays("inputs")))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: MODULE(x), "missing input 'x'"),
        (lambda x: MODULE(2, x, x), "3 arguments"),
        (lambda x: MODULE(2, x, x=x), "twice"),
        (lambda x: MODULE(2, X=x), "did you mean 'x'"),
        (lambda x: MODULE(2, x[0]), r"shape \[3\]"),
        (lambda x: MODULE(2, x[:0]), "T >= 1"),
        (lambda x: MODULE(2, x > 0), "dtype bool"),
    ],
)
def test_bad_arguments_are_refused(call, words, traced):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.trace(call, X) if traced else call(X)
