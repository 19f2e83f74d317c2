"""The shared cases: every recurrent attribute, real exports and pretrained models."""

import pytest

import lstmc
from tests.cases import Case, case_names

FOLDERS = "recurrent", "dnnc", "exports", "exporters", "models", "quantised", "decoders"


@pytest.mark.parametrize("name", case_names(*FOLDERS))
def test_a_case_gives_its_outputs_twice_and_at_other_sizes(name, backend):
    case = Case(name)
    model = lstmc.compile(case.model, backend=backend, threads=1, **case.options)
    for _ in range(2):
        case.assert_matches(model.run(case.arrays("inputs")))
        if case.has("inputs_alt"):
            case.assert_matches(model.run(case.arrays("inputs_alt")), "expected_alt")


@pytest.mark.parametrize("name", case_names("refused"))
def test_a_bad_case_is_refused_with_its_cause(name, backend):
    case = Case(name)
    with pytest.raises(lstmc.Error) as raised:
        lstmc.compile(case.model, backend=backend, **case.options).run(case.arrays("inputs"))
    assert any(word.lower() in str(raised.value).lower() for word in case.settings["mentions"])


def test_a_condition_on_an_input_asks_for_a_constant():
    with pytest.raises(lstmc.Error, match=r"If node .* input 'sr'.* --constant sr=VALUE"):
        lstmc.load(Case("models/silero").model)


def test_a_condition_on_a_size_asks_for_a_shape():
    with pytest.raises(lstmc.Error, match=r"If node .* input 'input'.* --shape 'input=batch,<sequence>'"):
        lstmc.load(Case("models/silero_half").model)


@pytest.mark.parametrize(
    "name",
    ["exports/keras_gru", "exports/keras_masking", "exports/keras_embed_maskzero_bilstm", "everyday/tf2onnx_loop"],
)
def test_a_keras_loop_is_a_plain_scan(name):
    case = Case(name)
    module = lstmc.load(case.model)
    case.assert_matches(lstmc.compile(module, backend="interpreter").run(case.arrays("inputs")))
    scans = [node for node in module.walk() if node.op == "scan"]
    assert scans
    for scan in scans:
        assert not [node for node in scan.body.walk() if node.op in ("gather", "check", "lt")]
        carries = scan.results[: scan.attrs["carries"]]
        assert all(carry.dtype == "float32" and carry.rank == 2 for carry in carries)
