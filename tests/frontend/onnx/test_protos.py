import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import lstmc
from lstmc.frontend.onnx import protos
from tests.frontend.onnx.support import model_of


def test_disordered_nodes_are_sorted_and_unneeded_ones_dropped():
    graph = model_of("(float x) => (y) { y = Add(a, c) dead = Neg(y) c = Neg(b) a = Neg(x) b = Neg(x) }").graph
    assert [node.output[0] for node in protos.schedule(graph.node, ["y"])] == ["a", "b", "c", "y"]


@pytest.mark.parametrize("cycle", ["a = Neg(a)", "a = Neg(b) b = Neg(a)"])
def test_a_cycle_is_named_by_a_node_on_it(cycle):
    with pytest.raises(lstmc.Error, match="node 'a' depends on itself"):
        lstmc.load(model_of(f"(float x) => (y) {{ y = Add(x, a) {cycle} }}"))


def test_a_file_in_order_loads_without_networkx_or_onnxs_knowledge_of_bfloat16(tmp_path):
    """onnx 1.18 has no code for the bfloat16 of ml_dtypes."""
    onnx.save(model_of("(bfloat16 x) => (y) { a = Neg(x) y = Neg(a) }"), tmp_path / "model.onnx")
    program = """if True:
        import sys, onnx
        code_of = onnx.helper.np_dtype_to_tensor_dtype
        onnx.helper.np_dtype_to_tensor_dtype = lambda dtype: code_of(None if dtype.name == "bfloat16" else dtype)
        import lstmc
        assert lstmc.load(sys.argv[1]).inputs["x"].dtype.name == "bfloat16"
        assert "networkx" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx"], check=True)


def test_bfloat16_weights_may_be_stored_as_integers():
    model = model_of("(bfloat16[2] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.BFLOAT16, dims=[2], int32_data=[0x3FC0, 0xC000])
    y = lstmc.compile(model, backend="interpreter").run({"x": np.zeros(2, ml_dtypes.bfloat16)})["y"]
    assert y.tolist() == [1.5, -2]
