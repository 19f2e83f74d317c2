"""A damaged or hostile file gives `lstmc.Error`, quickly, and reads nothing outside its folder."""

import contextlib
import math
import os
import random

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.frontend.onnx import summarize
from lstmc.frontend.onnx.ops import OPERATORS
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.shapes import dims
from tests.frontend.onnx import test_control, test_operators
from tests.frontend.onnx.support import model_of, normal

WEIGHT = normal(4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n"


def small_model():
    return model_of("(float[4] x) => (y) { y = Add(x, w) }", w=WEIGHT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b"some notes", "not an ONNX model"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(tmp_path / "model.onnx")


def test_a_truncated_file_is_refused(tmp_path):
    content = small_model().SerializeToString()
    graph_end = content.index(small_model().graph.SerializeToString()) + small_model().graph.ByteSize()
    for length in range(1, graph_end + 1):
        (tmp_path / "model.onnx").write_bytes(content[:length])
        with pytest.raises(lstmc.Error, match="truncated"):
            lstmc.load(tmp_path / "model.onnx")


def with_external_data(folder, location="weights.bin", **entries):
    model = small_model()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_beside_the_model(tmp_path):
    path = with_external_data(tmp_path / "modèle à moi", offset=3, length=16)
    path.with_name("weights.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"more")
    assert np.array_equal(interpret(lstmc.load(path), {"x": np.zeros(4)})["y"], WEIGHT)
    with pytest.raises(lstmc.Error, match="has no folder"):
        lstmc.load(onnx.load(path, load_external_data=False))


def test_a_cache_may_link_the_model_and_its_data_into_one_other_folder(tmp_path):
    stored = with_external_data(tmp_path / "blobs")
    stored.with_name("1234").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(stored)
    (tmp_path / "snapshot/weights.bin").symlink_to(stored.with_name("1234"))
    assert np.array_equal(interpret(lstmc.load(tmp_path / "snapshot/model.onnx"), {"x": np.zeros(4)})["y"], WEIGHT)


@pytest.mark.parametrize("location", ["../other.bin", "inner/../../other.bin", "{}/other.bin", "link", "up/other.bin"])
def test_external_data_stays_within_the_folder(location, tmp_path):
    (tmp_path / "other.bin").write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    path.with_name("link").symlink_to(tmp_path / "other.bin")
    path.with_name("up").symlink_to(tmp_path)
    with pytest.raises(lstmc.Error, match="outside the model's folder"):
        lstmc.load(path)


@pytest.mark.parametrize(
    ("content", "entries", "message"),
    [
        (None, {}, "weights.bin', which holds the tensor 'w', is missing"),
        (b"", {}, "is empty"),
        (LFS_POINTER, {}, "Git LFS pointer"),
        (bytes(15), {}, "truncated"),
        (bytes(16), {"offset": 2**70}, "truncated"),
        (bytes(16), {"offset": -1}, "damaged"),
        (bytes(16), {"length": "many"}, "damaged"),
        (bytes(16), {"location": "a\0b"}, "damaged"),
    ],
)
def test_bad_external_data_is_named(content, entries, message, tmp_path):
    if content is not None:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(with_external_data(tmp_path, **entries))


@pytest.mark.parametrize(("shape", "message"), [([2**40], "limit"), ([2**30], "damaged"), ([-4], "negative")])
def test_a_tensor_is_not_believed_about_its_size(shape, message):
    model = small_model()
    model.graph.initializer[0].dims[:] = shape
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(model)


def test_a_huge_computed_tensor_is_refused_or_left_unevaluated():
    text = "(float[1] x) => (y) { c = ConstantOfShape(shape) y = Add(x, c) }"
    with pytest.raises(lstmc.Error, match="limit"):
        lstmc.load(model_of(text, shape=[2**20, 2**20]))
    constants = [
        node.attrs["value"] for node in lstmc.load(model_of(text, shape=[2**31])).walk() if node.op == "constant"
    ]
    assert sum(array.size for array in constants) == 1


def functions(*bodies):
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    definitions = " ".join(f"{header} F{index} (p) => (q) {{ {body} }}" for index, body in enumerate(bodies))
    return model_of(f"(float[1] x) => (y) {{ y = local.F0(x) }} {definitions}")


def test_functions_can_neither_recurse_nor_multiply_without_bound():
    with pytest.raises(lstmc.Error, match="nest deeper"):
        lstmc.load(functions("q = local.F0(p)"))
    doubling = [f"a = local.F{index}(p) q = local.F{index}(a)" for index in range(1, 30)]
    with pytest.raises(lstmc.Error, match="more nodes than the limit"):
        lstmc.load(functions(*doubling, "q = Relu(p)"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(y) y = Neg(a)", "depends on itself"),
        ("y = Neg(x) y = Abs(x)", "two nodes"),
        ("y = Neg(nothing)", "nothing gives the value 'nothing'"),
        ("y = Add(x)", "input B is missing"),
        ("y = Concat(x, x)", "attribute axis is missing"),
        ("y = Softmax<axis=1.5>(x)", "type other than int"),
        ("a, y = Relu(x)", "only 1 of its 2 outputs"),
        ("y = Slice(x, zero, zero, zero, zero)", "a step is zero"),
        ("y = CumSum(x, x)", r"its input axis is float32\[4\], but must hold integers"),
        ("y = DepthToSpace<blocksize=2>(x)", r"it takes \[batch, channels, height, width\]"),
        ("y = GlobalLpPool<p=0>(x)", "p is 0"),
        ("y = ReduceSum<axes=[0]>(x)", "the attribute axes of ReduceSum in opset 20"),
    ],
)
def test_an_invalid_graph_is_explained(nodes, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(model_of(f"(float[4] x) => (y) {{ {nodes} }}", zero=[0]))


def test_a_long_chain_of_shape_arithmetic_needs_no_recursion():
    chain = " ".join(f"s{index + 1} = Neg(s{index})" for index in range(2000))
    model = model_of(f"(float[T] x) => (y) {{ s0 = Shape(x) {chain} y = Reshape(x, s2000) }}")
    assert lstmc.load(model).outputs["y"].shape == ("T",)


def seed_models():
    for nodes in test_operators.GRAPHS.values():
        yield model_of(f"(float[B, 4, T] x) => (y) {test_operators.SMALL} {{ {nodes} }}", **test_operators.WEIGHTS)
    recurrent = '(float[T, B, 2] x, int32[B] n) => (y, h) { y, h = GRU<clip=2.0, direction="reverse">(x, w, r, , n) }'
    for _ in range(3):
        yield model_of(recurrent, w=normal(1, 3, 2), r=normal(1, 3, 1))
        yield test_control.loop(test_control.WHILE_SMALL, outputs="rows", scanned="row")
        yield test_control.appending()
        yield test_control.branching("Neg(x)")
        yield functions("q = local.F1(p)", "q = Elu<alpha=2.0>(p)")


def with_flipped_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 2)):
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return bytes(content)


def with_a_changed_field(original, rng):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    graph = rng.choice([model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))])
    node, number = rng.choice(graph.node), rng.choice([0, 1, -1, 2, 3, -5, 64, 2**31, 2**63 - 1, -(2**63)])
    names = ["", *(x.name for x in (*graph.input, *graph.initializer)), *(x for n in graph.node for x in n.output)]
    match rng.randrange(5):
        case 0:
            node.op_type = rng.choice(sorted(OPERATORS))
            del node.attribute[:]
        case 1:
            node.input[:] = [rng.choice(names) if rng.random() < 0.4 else name for name in node.input]
        case 2:
            for attribute in node.attribute:
                attribute.i, attribute.ints[:] = number, [rng.choice([x, x, number]) for x in attribute.ints]
        case 3:
            for tensor in graph.initializer:
                tensor.int64_data[:] = [rng.choice([x, number]) for x in tensor.int64_data]
        case 4:
            tensor = rng.choice(graph.input or model.graph.input).type.tensor_type
            tensor.elem_type = rng.choice([tensor.elem_type, rng.randrange(18)])
            tensor.shape.dim.add(dim_value=number)
            del tensor.shape.dim[: rng.randrange(4)]
    return model.SerializeToString()


def outcome(module, backend, inputs):
    try:
        return lstmc.compile(module, backend=backend, threads=1).run(inputs)
    except lstmc.Error:
        return None


def assert_backends_agree(module):
    """Both give the same results, or both refuse. A module that needs much memory is only compiled."""

    def shape_of(type):
        return [dims.evaluate(size, dict.fromkeys(dims.symbols(size), 8)) for size in type.shape]

    values = [*module.main.params, *(result for node in module.walk() for result in node.results)]
    lengths = [shape_of(lstmc.TensorType([node.attrs["length"]]))[0] for node in module.walk() if node.op == "scan"]
    if max(*lengths, 0, *(math.prod(filter(None, shape_of(value.type))) for value in values)) > 10**5:
        with contextlib.suppress(lstmc.Error):
            lstmc.compile(module, threads=1)
        return
    inputs = {name: np.abs(normal(*shape_of(type))).astype(type.dtype) for name, type in module.inputs.items()}
    expected, found = (outcome(module, backend, inputs) for backend in ("interpreter", "llvm"))
    assert (expected is None) == (found is None)
    for name, array in (expected or {}).items():
        np.testing.assert_allclose(found[name].astype(float), array.astype(float), rtol=2e-2, atol=2e-2, strict=True)


@pytest.mark.parametrize("mutated", [with_flipped_bytes, with_a_changed_field])
def test_a_mutated_model_runs_or_is_refused(mutated, tmp_path):
    rng, seeds = random.Random(0), list(seed_models())
    rounds, path = int(os.environ.get("LSTMC_FUZZ_ROUNDS", 300)), tmp_path / "model.onnx"
    seen, compiled = {str(lstmc.load(seed)) for seed in seeds}, 0
    for _ in range(rounds):
        path.write_bytes(mutated(rng.choice(seeds), rng))
        with contextlib.suppress(lstmc.Error):
            summarize(path)
        try:
            module = lstmc.load(path)
        except lstmc.Error:
            continue
        verify_module(module)
        # Many mutations change nothing that matters, and compiling is the slow part.
        if compiled < rounds // 20 and str(module) not in seen:
            seen.add(str(module))
            assert_backends_agree(module)
            compiled += 1
    assert compiled
