"""`passes=` on `compile`, `jit` and `verify`."""

import pickle

import numpy as np
import pytest

import lstmc
from lstmc.ir import rewrite

X = {"x": np.array([0.5, -1], "float32")}
TANH = lstmc.parse("func @main(%x: float32[2]) {\n%y = tanh %x\nreturn %y\n}")


def tanh_as(name):
    return lambda module: rewrite(module, lambda b, node, xs: b.apply(name, *xs) if node.op == "tanh" else None)


def as_sine(module):
    return tanh_as("sin")(module)


@pytest.mark.parametrize("place", [[], ["after=inline"], ["before=fuse"], ["after=simplify:2"]])
def test_a_pass_whose_code_changes_is_never_served_from_the_cache(place, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path / "cache"))
    TANH.save(path := tmp_path / "m.lir")
    for name in ("tanh", "sin", "cos"):
        model = lstmc.compile(path, passes=[*place, tanh_as(name)])
        np.testing.assert_allclose(model.run(X)["y"], getattr(np, name)(X["x"]), rtol=1e-6)
        many = model.stream(carry={}).run_many({"x": X["x"][None]})
        np.testing.assert_allclose(many["y"][0], getattr(np, name)(X["x"]), rtol=1e-6)
    np.testing.assert_allclose(lstmc.compile(path).run(X)["y"], np.tanh(X["x"]), rtol=1e-6)


def test_each_pass_runs_in_its_place():
    seen = []

    def look(module):
        seen.append(sorted({node.op.name for node in module.walk()} & {"call", "scan", "fused"}))
        return module

    module, params = lstmc.workloads.unrolled_lstm(shared_weights=True)
    lstmc.compile(module, constants=params, passes=[look, "before=fuse", look, "after=reroll", look])
    assert seen == [["call"], ["call", "scan"], ["scan"]]


def test_a_late_pass_may_leave_calls_and_dead_nodes():
    def outlined(module):
        def rule(b, node, xs):
            inner = b.detached()
            b.exp(*xs)
            return b.call(inner.function([inner.sin(inner.input("x", xs[0].type))], "f"), xs)

        return rewrite(module, rule)

    y = lstmc.compile(TANH, passes=["before=fuse", outlined]).run(X)["y"]
    np.testing.assert_allclose(y, np.sin(X["x"]), rtol=1e-6)


@pytest.mark.parametrize("passes", [as_sine, ["before=fuse", as_sine]])
def test_jit_takes_passes(passes):
    np.testing.assert_allclose(lstmc.jit(passes=passes)(lstmc.ops.tanh)(X["x"]), np.sin(X["x"]), rtol=1e-6)


def test_only_a_pass_that_comes_first_may_change_the_interface():
    assert "grad_x" in lstmc.compile(TANH, passes="gradient").outputs
    with pytest.raises(lstmc.Error, match="must keep the inputs"):
        lstmc.compile(TANH, passes="after=inline,gradient")
    with pytest.raises(lstmc.Error, match="must keep the inputs"):
        lstmc.jit(lstmc.ops.tanh, passes="gradient")(X["x"])


@pytest.mark.parametrize(
    ("place", "message"),
    [("after=fuse", "before=fuse"), ("before=fuze", "did you mean"), ("after=hoist:2", "no place"), ("after", "write")],
)
def test_a_wrong_place_is_refused(place, message, backend):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compile(TANH, passes=f"{place},cse", backend=backend)


@pytest.mark.parametrize("passes", ["cse,before=fuse", "after=inline,before=fuse,cse"])
def test_a_place_without_a_pass_is_refused(passes):
    with pytest.raises(lstmc.Error, match="a place comes first"):
        lstmc.compile(TANH, passes=passes)


def test_a_pickled_model_keeps_its_placed_passes():
    restore, (kind, _, source) = lstmc.compile(TANH, passes=["before=fuse", as_sine]).__reduce__()
    np.testing.assert_allclose(restore(kind, b"another process", source).run(X)["y"], np.sin(X["x"]), rtol=1e-6)
    with pytest.raises(lstmc.Error, match="top of a module"):
        pickle.dumps(lstmc.compile(TANH, passes=["before=fuse", tanh_as("sin")]))


def test_verify_blames_a_placed_pass():
    assert lstmc.verify(TANH, passes=["before=fuse", as_sine]).stage == "as_sine"
