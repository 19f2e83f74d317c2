"""Checkpoints as people save them."""

import numpy as np
import pytest

import lstmc
from tests.cases import Case, case_names

torch = pytest.importorskip("torch")
parametrizations, prune = torch.nn.utils.parametrizations, pytest.importorskip("torch.nn.utils.prune")
save_file = pytest.importorskip("safetensors.torch").save_file

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("name", case_names("checkpoints"))
def test_case(name):
    case = Case(name)
    layer, params = lstmc.nn.load(case.folder / "model.safetensors", prefix=case.settings["prefix"])
    case.assert_matches({"y": layer(params, case.arrays("inputs")["x"])[0]})


def saved(folder, content, **options):
    torch.save(content, folder / "model.pt", **options)
    return folder / "model.pt"


@pytest.mark.parametrize(
    "wrap",
    [
        *(lambda m, n, dim=dim: torch.nn.utils.weight_norm(m, n, dim) for dim in (0, 1, None)),
        *(lambda m, n, dim=dim: parametrizations.weight_norm(m, n, dim) for dim in (0, 1, None)),
        lambda m, n: prune.l1_unstructured(m, n, 0.5),
        lambda m, n: prune.l1_unstructured(torch.nn.utils.weight_norm(m, n), f"{n}_v", 0.1),
    ],
)
@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.GRU])
def test_reparametrised_weights_are_folded(kind, wrap, tmp_path):
    module, name = kind(3, 4), "weight_hh" + "_l0" * (kind is torch.nn.GRU)
    wrap(module, name)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1 + torch.rand_like(parameter))
        module(torch.zeros(1, 3))
        module(torch.zeros(1, 3))  # a hook may read what a later hook sets
    whole = torch.nn.ModuleDict({"rnn": module, "head": torch.nn.Linear(4, 1)})
    layer, params = lstmc.nn.load(saved(tmp_path, whole.state_dict()), prefix="rnn")
    assert layer == lstmc.nn.GRU(3, 4)
    np.testing.assert_allclose(params["weight_hh_l0"], getattr(module, name).detach(), rtol=1e-5)


@pytest.mark.parametrize("raw", ["weight_hh_l0_raw", "module.weight_hh_l0_raw"])
def test_weight_dropout_keeps_the_raw_matrix(raw, tmp_path):
    tensors = torch.nn.ModuleDict({"module": torch.nn.LSTM(3, 4)}).state_dict() | {raw: torch.rand(16, 4)}
    assert np.array_equal(lstmc.nn.load(saved(tmp_path, tensors))[1]["weight_hh_l0"], tensors[raw])


@pytest.mark.parametrize("wrap", [torch.nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_another_parametrization_is_named(wrap, tmp_path):
    with pytest.raises(lstmc.Error, match=r"'weight_hh' is stored as '.*orig"):
        lstmc.nn.load(saved(tmp_path, wrap(torch.nn.GRUCell(3, 4), "weight_hh").state_dict()))


def test_what_is_left_over_is_named(tmp_path):
    tensors = torch.nn.GRU(3, 4).state_dict() | {"weight_hh_l0_mask": torch.ones(12, 4)}
    with pytest.raises(lstmc.Error, match="'weight_hh_l0_mask' would be left unused"):
        lstmc.nn.load(saved(tmp_path, tensors))


def test_numpy_scalars_beside_the_weights(tmp_path):
    tensors = torch.nn.GRU(3, 4).state_dict()
    path = saved(tmp_path, {"state_dict": tensors, "auc": np.float64(0.9), "epoch": np.int64(3)})
    assert lstmc.nn.load(path)[0] == lstmc.nn.GRU(3, 4)
    np.savez(tmp_path / "model.npz", epoch=np.int64(3), **tensors)
    with pytest.warns(UserWarning, match="'epoch'"):
        assert lstmc.nn.load(tmp_path / "model.npz")[0] == lstmc.nn.GRU(3, 4)


def test_other_types_outside_the_prefix(tmp_path):
    tensors = dict(torch.nn.ModuleDict({"rnn": torch.nn.GRU(3, 4)}).state_dict())
    others = {"head.weight": torch.ones(2).to(torch.float8_e4m3fn), "head.phase": torch.ones(2, dtype=torch.complex64)}
    save_file(tensors | others, tmp_path / "model.safetensors")
    np.savez(tmp_path / "model.npz", **tensors, **{"head.weight": np.array([{}], object), "words": np.array(["a"])})
    for path in (tmp_path / "model.safetensors", tmp_path / "model.npz", saved(tmp_path, tensors | others)):
        assert lstmc.nn.load(path, prefix="rnn")[0] == lstmc.nn.GRU(3, 4)
        with pytest.raises(lstmc.Error, match=r"'head\.weight'.* would be left unused"):
            lstmc.nn.load(path)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_later_pickle_protocol_is_named(protocol, zipped, tmp_path):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    with pytest.raises(lstmc.Error, match="leaving out pickle_protocol"):
        lstmc.nn.load(saved(tmp_path, torch.nn.GRU(3, 4).state_dict(), **options))


def test_torchscript_is_named(tmp_path):
    torch.jit.trace(torch.nn.GRUCell(3, 4), torch.ones(1, 3)).save(tmp_path / "model.pt")
    with pytest.raises(lstmc.Error, match=r"TorchScript.*state_dict\(\)"):
        lstmc.nn.load(tmp_path / "model.pt")
