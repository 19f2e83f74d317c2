import functools
import pickle
import sys
import weakref

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.host import shortcut
from lstmc.ir.types import DTYPES
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer

LAYER = recurrent_layer(features=4, state=True, lengths=True)


@pytest.fixture(scope="module", params=["llvm", "interpreter"])
def model(request):
    return lstmc.compile(LAYER, backend=request.param)


@pytest.fixture
def inputs():
    state = {"h": random_floats(1, 3, 7, seed=1), "c": random_floats(1, 3, 7, seed=2)}
    return {"x": random_floats(6, 3, 4), "lengths": np.array([6, 2, 4], "int32"), **state}


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


FORMS = {
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "unaligned": unaligned,
    "read-only": read_only,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "list": lambda a: a.tolist(),
    "wider": lambda a: a.astype(f"{a.dtype.kind}8"),
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
    "subclass": np.ma.array,
    "tensor": lambda a: pytest.importorskip("torch").tensor(a, requires_grad=a.dtype.kind == "f"),
}


def test_it_agrees_with_onnx_runtime(model, inputs):
    assert_close(model.run(inputs), onnx_runtime(LAYER, inputs))
    assert model.inputs["x"] == lstmc.TensorType(("T", "B", 4), "float32")
    assert model.outputs["y"].shape == ("T", 1, "B", 7)


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_an_array_gives_the_clean_result(model, inputs, form):
    assert_identical(model.run({name: FORMS[form](array) for name, array in inputs.items()}), model.run(inputs))


def test_a_broadcast_array(model, inputs):
    stretched = np.broadcast_to(inputs["x"][0], inputs["x"].shape)
    assert_identical(model.run({**inputs, "x": stretched}), model.run({**inputs, "x": stretched.copy()}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": random_floats(6, 3, 5)}, r"input 'x' has shape \[6, 3, 5\], but the model takes \[T, B, 4\]"),
        ({"x": random_floats(6, 12)}, r"input 'x' has shape \[6, 12\]"),
        ({"h": random_floats(1, 2, 7)}, r"input 'h' has shape .* with B = 3 from input 'x'"),
        ({"lengths": np.array([1.0, 2, 3])}, "'lengths' has dtype float64, but the model takes int32"),
        ({"lengths": np.array([1, 2, 2**40])}, "does not fit"),
        ({"lengths": np.array([1, 7, 2], "int32")}, "length"),
        ({"lengths": np.array([1, -1, 2], "int32")}, "length"),
        ({"x": np.zeros((6, 3, 4), complex)}, "complex128"),
        ({"x": np.zeros((6, 3, 4), object)}, "object"),
        ({"x": np.zeros((6, 3, 4), "int32")}, "int32, but the model takes float32"),
        ({"x": None}, "'x'"),
        ({"lenghts": 0}, r"no input 'lenghts' \(did you mean 'lengths'\?\)"),
        ({3: 0}, "no input 3"),
    ],
)
def test_bad_inputs_are_refused(model, inputs, change, message):
    with pytest.raises(lstmc.Error, match=message):
        model.run({**inputs, **change})


def test_missing_inputs_and_a_bare_array_are_refused(model, inputs):
    with pytest.raises(lstmc.Error, match="missing inputs 'lengths', 'h', 'c'"):
        model.run({"x": inputs["x"]})
    with pytest.raises(lstmc.Error, match="dict from names to arrays"):
        model.run(inputs["x"])


def test_inputs_and_earlier_outputs_never_change(model, inputs):
    before, first = {name: array.copy() for name, array in inputs.items()}, model.run(inputs)
    kept = {name: array.copy() for name, array in first.items()}
    model.run({**inputs, "x": -inputs["x"]})
    assert_identical(inputs, before)
    assert_identical(first, kept)
    assert all(array.flags.writeable and array.flags.c_contiguous for array in first.values())


def test_an_output_that_is_an_input_or_a_constant_is_a_fresh_array(backend):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(()))
    model = lstmc.compile(b.module({"same": x, "again": x, "fixed": b.constant([1.0, 2.0])}), backend=backend)
    given = np.array(3, "float32")
    for array in model.run({"x": given}).values():
        array[...] = 0
    assert_identical(model.run({"x": given}), {"same": given, "again": given, "fixed": np.array([1.0, 2.0])})
    assert given == 3


def test_the_quick_path_takes_clean_inputs_and_keeps_no_references(inputs):
    model = lstmc.compile(LAYER)
    failing = {**inputs, "lengths": np.array([9, 9, 9], "int32")}
    assert_identical(model._shortcut(inputs), model._executable.run_checked(inputs))
    watched = [inputs, failing, *inputs.values(), np.dtype("float32")]
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        assert model._shortcut(inputs) is not None
        assert model._shortcut(failing) is None
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("reduced", [False, True])
def test_sizes_that_would_overflow_are_refused(backend, reduced):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(("N", 0)))
    huge = b.broadcast(b.iota(x.shape[0]), [x.shape[0]] * 4)
    model = lstmc.compile(b.module({"y": b.reduce_max(huge) if reduced else huge}), backend=backend)
    assert model.run({"x": np.empty((3, 0), "float32")})["y"].max() == 2
    for size in (2**16, 2**31 - 1, 2**40):
        with pytest.raises(lstmc.Error, match="limit"):
            model.run({"x": np.empty((size, 0), "float32")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "lvm"}, "did you mean 'llvm'"),
        ({"threads": 0}, "positive integer"),
        ({"threads": 1.5}, "positive integer"),
        ({"precision": "int4"}, "precision must be one of"),
        ({"accumulate": "float16"}, "needs a precision"),
        ({"constants": ["x"]}, "must be a dict"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compile(LAYER, **options)


def test_bad_sources_are_refused(tmp_path):
    (tmp_path / "model.txt").write_text("weights")
    for source, message in [(3, "not int"), (tmp_path / "absent", "no such file"), (tmp_path / "model.txt", r"\.onnx")]:
        with pytest.raises(lstmc.Error, match=message):
            lstmc.compile(source)


def test_each_stage_dumps(model):
    marks = {"graph": "scan", "optimized": "fused", "plan": "product", "llvm": "define", "asm": "ret"}
    for stage, mark in marks.items():
        assert mark in model.dump(stage)
    with pytest.raises(lstmc.Error, match="did you mean 'optimized'"):
        model.dump("optimised")


def test_the_profile_counts_each_kernels_work(inputs):
    # A narrower input's product would join the loop on some CPUs.
    model = lstmc.compile(recurrent_layer(features=30, state=True, lengths=True))
    kernels = model.profile(inputs | {"x": random_floats(6, 3, 30)}, seconds=0)
    products = [k for k in kernels if k.description.startswith("product")]
    assert [(k.calls, k.flops) for k in products] == [(1, 2 * 18 * 30 * 28), (6, 2 * 18 * 7 * 28)]
    assert all("layer" in k.origin and k.seconds >= 0 for k in products)


def test_a_pickled_model_compiles_once_in_a_process(inputs):
    model = lstmc.compile(LAYER, precision="float16")
    pickled, expected = pickle.dumps(model), model.run(inputs)
    del model
    restored = pickle.loads(pickled)
    assert_identical(restored.run(inputs), expected)
    identity = id(restored)
    del restored
    assert id(pickle.loads(pickled)) == identity


def test_the_unpickled_models_that_stay_are_those_used_last():
    module = lstmc.trace(lambda x: x, np.zeros(1))
    busy, idle, *others = (pickle.dumps(lstmc.compile(module, backend="interpreter")) for _ in range(20))
    kept, dropped = weakref.ref(pickle.loads(busy)), weakref.ref(pickle.loads(idle))
    for other in others:
        pickle.loads(other)
        assert pickle.loads(busy) is kept()
    assert dropped() is None


def test_a_copy_does_not_keep_the_original_alive():
    model = lstmc.compile(lstmc.trace(lambda x: x, np.zeros(1)), backend="interpreter")
    original = weakref.ref(pickle.loads(pickle.dumps(model)))
    assert original() is model
    del model
    assert original() is None


def test_the_quick_path_takes_equal_dtypes_and_no_others():
    arrays = {str(dtype): np.arange(3).astype(dtype) for dtype in DTYPES}
    quick = lstmc.compile(lstmc.trace(lambda **inputs: inputs, **arrays))._shortcut
    assert_identical(quick(pickle.loads(pickle.dumps(arrays))), arrays)
    assert_identical(quick(arrays | {"int64": np.arange(3, dtype=np.longlong)}), arrays)
    for name, array in arrays.items():
        swapped = array.dtype.newbyteorder()
        for other in (*DTYPES, swapped, f"V{array.itemsize}", [("field", array.dtype)], "m8[s]", object):
            if other is not array.dtype and (other is not swapped or array.itemsize > 1):
                assert quick(arrays | {name: np.zeros(3, other)}) is None, (name, other)


def test_an_unpickled_module_keeps_the_quick_path(inputs):
    module = pickle.loads(pickle.dumps(lstmc.load(LAYER)))
    assert lstmc.compile(module)._shortcut(inputs) is not None


def test_running_out_of_memory_is_an_error(model, inputs):
    class Unaffordable:
        def __array__(self, *args, **kwargs):
            raise MemoryError

    stream = model.stream(carry={})
    for call in (model.run, model.profile, stream.run, stream.run_many):
        with pytest.raises(lstmc.Error, match="not enough memory"):
            call({**inputs, "x": Unaffordable()})


@pytest.mark.parametrize(("name", "value"), [("DATA", 3), ("SHAPE", 5), ("_KNOWN_ABI", 0), ("_EQUIV_TYPES", 0)])
def test_where_the_quick_path_fails_its_self_test_the_general_one_serves(name, value, inputs, monkeypatch):
    expected = lstmc.compile(LAYER).run(inputs)
    monkeypatch.setattr(shortcut, name, value)
    for cached in ("_passes_self_test", "_imports"):
        monkeypatch.setattr(shortcut, cached, functools.cache(getattr(shortcut, cached).__wrapped__))
    model = lstmc.compile(LAYER)
    assert model._shortcut(inputs) is None
    shorter = {**inputs, "x": inputs["x"][:1], "lengths": np.ones(3, "int32")}
    for _ in range(2):
        assert_identical(model.run(inputs), expected)
        assert len(model.run(shorter)["y"]) == 1
