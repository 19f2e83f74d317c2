"""Rows that step a pool of streams of a pretrained model."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

import lstmc
from benchmarks import contenders
from benchmarks.inference import CASES
from benchmarks.layers import Arrays
from benchmarks.race import Contender, Measurement, Settings, race

STREAMS = 64


def pool(name: str, settings: Settings, *, batch_axes: dict[str, int] | None = None) -> Measurement:
    """Against one call of ONNX Runtime if the file has `batch_axes`, and else against one for each stream."""
    folder = CASES / name
    if not folder.is_dir():
        return Measurement(None, notes=[f"not run: there is no {name} in the folder that LSTMC_CASES names"])
    case, proto = json.loads((folder / "case.json").read_text()), onnx.load(folder / "model.onnx")
    inputs, outputs = (dict(np.load(folder / f"{stem}.npz")) for stem in ("inputs", "expected"))
    carry, constants = case["carry"], {key: np.array(value) for key, value in case.get("constants", {}).items()}
    fed = {name: np.stack([x] * STREAMS) for name, x in inputs.items() if name not in carry}
    kept = [output.name for output in proto.graph.output if output.name not in carry.values()]

    # Both sides are told the sizes. Only the first call is checked, as the pool's states then move on.
    model = lstmc.compile(proto, constants=constants, shapes={name: x.shape for name, x in inputs.items()}, threads=1)
    streams = model.pool(STREAMS, carry=carry, initial={name: inputs[name] for name in carry})
    ours = Contender(partial(streams.run, fed), lambda found: list(found.values()))

    def batched() -> Contender:
        joined = {name: np.concatenate([x] * STREAMS, batch_axes[name]) for name, x in inputs.items()}
        return Contender(contenders.onnx_runtime(proto, joined | constants, 1).call, lambda found: found[: len(kept)])

    def one_by_one() -> Contender:
        call = contenders.onnx_runtime(proto, inputs | constants, 1).call
        return _call_for_each(call.func, [output.name for output in proto.graph.output], kept, inputs | constants)

    rivals = {"onnxruntime": batched if batch_axes else one_by_one} if "onnxruntime" in settings.peers else {}
    return race(settings, ours, rivals, [np.stack([outputs[name]] * STREAMS) for name in kept], tolerance=case["atol"])


def _call_for_each(run: Callable[..., list], names: list[str], kept: list[str], inputs: Arrays) -> Contender:
    """Each stream has arrays of its own, as it would in a server."""
    feeds = [{name: x.copy() for name, x in inputs.items()} for _ in range(STREAMS)]
    return Contender(
        lambda: [run(names, feed) for feed in feeds],
        lambda calls: [np.stack([call[names.index(name)] for call in calls]) for name in kept],
    )
