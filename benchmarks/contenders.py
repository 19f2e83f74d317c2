"""Each runtime, set up to be as fast as it can be when called from Python with NumPy arrays."""

import contextlib
from functools import partial
from typing import Any

from onnx import ModelProto

import lstmc
from benchmarks.layers import Arrays, Layer
from benchmarks.race import Contender, Maker, Settings
from lstmc.ir.types import Array

PEERS = ("onnxruntime", "openvino", "torch")


def ours(proto: ModelProto, inputs: Arrays, threads: int = 1, **options: Any) -> Contender:
    model = lstmc.compile(proto, threads=threads, **options)
    return Contender(partial(model.run, inputs), lambda outputs: list(outputs.values()))


def peers(
    settings: Settings, proto: ModelProto, inputs: Arrays, threads: int = 1, layer: Layer | None = None
) -> dict[str, Maker]:
    """Makers of the chosen peers. PyTorch does not read ONNX, so it enters only where there is a `layer`."""
    makers = {
        "onnxruntime": partial(onnx_runtime, proto, inputs, threads),
        "openvino": partial(open_vino, proto, inputs, threads),
        "torch": layer and partial(torch_inference, layer, inputs, threads),
    }
    return {name: makers[name] for name in settings.peers if makers[name]}


def onnx_runtime(proto: ModelProto, inputs: Arrays, threads: int) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    # Fixed sizes let it fold shape arithmetic.
    for declared in proto.graph.input:
        if declared.name in inputs:
            for dim, size in zip(declared.type.tensor_type.shape.dim, inputs[declared.name].shape, strict=False):
                if dim.dim_param:
                    options.add_free_dimension_override_by_name(dim.dim_param, size)
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return Contender(partial(session.run, [output.name for output in proto.graph.output], inputs))


def open_vino(proto: ModelProto, inputs: Arrays, threads: int, *, as_it_comes: bool = False) -> Contender:
    """As it comes, it computes in bfloat16 where the CPU can."""
    import openvino

    core = openvino.Core()
    model = core.read_model(proto.SerializeToString())
    if model.is_dynamic():
        # Fixed sizes are faster, but not every graph takes them.
        with contextlib.suppress(RuntimeError):
            model.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {} if as_it_comes else {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    call = partial(request.infer, inputs, share_inputs=True, share_outputs=True)
    return Contender(call, lambda outputs: [outputs[output.name] for output in proto.graph.output])


def torch_inference(layer: Layer, inputs: Arrays, threads: int) -> Contender:
    import torch

    module = torch_module(layer).eval()
    x, h, c = inputs["X"], inputs["h"], inputs.get("c")

    def lstm() -> tuple[Array, ...]:
        y, (last_h, last_c) = module(torch.from_numpy(x), (torch.from_numpy(h), torch.from_numpy(c)))
        return y.numpy(), last_h.numpy(), last_c.numpy()

    def gru() -> tuple[Array, ...]:
        y, last_h = module(torch.from_numpy(x), torch.from_numpy(h))
        return y.numpy(), last_h.numpy()

    return Contender(lstm if layer.cell == "LSTM" else gru, context=partial(torch_mode, threads, inference=True))


def torch_module(layer: Layer) -> Any:
    import torch

    module = getattr(torch.nn, layer.cell)(layer.input_size, layer.hidden)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in layer.params.items()})
    return module


def torch_mode(threads: int, *, inference: bool) -> contextlib.AbstractContextManager[object]:
    import torch

    torch.set_num_threads(threads)
    return torch.inference_mode(inference)
