"""Damages small files at random. Each must then load and run, or be refused with an `lstmc.Error`.

python -m tests.frontend.tflite.mutations FIRST_SEED COUNT
"""

import contextlib
import copy
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

import lstmc
from tests.frontend.tflite import models
from tests.frontend.tflite.files import random_feed, schema
from tests.frontend.tflite.test_operators import CASES, PRODUCTS, single

NUMBERS = [0, 1, -1, 2, 3, 7, 127, 2**15, 2**31 - 1, -(2**31)]
MOST_ELEMENTS_RUN = 10_000


@functools.cache
def originals():
    """Two lists, so that the many small operators do not crowd out the few large ones."""
    parts = {"norm": True, "peepholes": True, "projection": 6}
    large = [models.lstm(dtype, **parts) for dtype in ("float32", "int8", "integer")]
    large += [models.bidirectional_lstm(auxiliary="weighted"), models.rnn("BIDIRECTIONAL_SEQUENCE_RNN", "int8")]
    large += [models.svdf("integer"), models.recurrence(), models.conditional(), models.doubling()]
    large += [models.convolution(kind, dtype, **x) for kind, x in PRODUCTS[::2] for dtype in ("int8", "integer")]
    return [g.file for g in large], [single(*case.values).file for case in CASES]


def with_changed_field(file, rng):
    """The result is a sound FlatBuffer, so the damage reaches the operators."""
    file = copy.deepcopy(file)

    def pick(items):
        return items[rng.integers(len(items))]

    graph = pick(file.model.subgraphs)
    op, tensor = pick(graph.operators), pick(graph.tensors)
    match rng.integers(8):
        case 0:
            pick([op.inputs, op.outputs]).insert(0, int(rng.integers(-1, len(graph.tensors))))
        case 1 if op.inputs:
            op.inputs[rng.integers(len(op.inputs))] = int(rng.integers(-1, len(graph.tensors)))
        case 2:
            code = pick(file.model.operatorCodes)
            code.builtinCode, code.deprecatedBuiltinCode = int(rng.integers(160)), 0
        case 3:
            tensor.type = int(rng.integers(19))
        case 4:
            tensor.shape, tensor.shapeSignature = [pick([0, 1, 1, 2, 3, 4]) for _ in range(rng.integers(5))], None
        case 5 if tensor.quantization:
            tensor.quantization.scale[0] = pick([0, -1, 1e-44, 1e-20, 1e38, np.nan])
        case 6 if op.builtinOptions:
            for name, value in vars(op.builtinOptions).items():
                if isinstance(value, int) and rng.random() < 0.4:
                    setattr(op.builtinOptions, name, type(value)(pick([0, 1, -1, 2, 5, 127])))
        case _ if tensor.buffer and tensor.type == schema.TensorType.INT32:
            data = file.model.buffers[tensor.buffer].data
            data.view("int32")[rng.integers(data.size // 4)] = pick(NUMBERS)
    return file


def mutated(seed):
    rng = np.random.default_rng(seed)
    files = originals()[seed % 2]
    file = files[rng.integers(len(files))]
    if seed % 3:
        return with_changed_field(with_changed_field(file, rng), rng).content()
    content = bytearray(file.content())
    for place in 4 * rng.integers(len(content) // 4, size=rng.integers(1, 4)):
        number = int(rng.choice(NUMBERS)).to_bytes(4, "little", signed=True)
        content[place : place + 4] = number if rng.integers(2) else rng.bytes(1) + content[place + 1 : place + 4]
    return bytes(content)


def is_accepted(seed, folder):
    (path := folder / "mutant.tflite").write_bytes(mutated(seed))
    try:
        module = lstmc.load(path, max_steps=20)
    except lstmc.Error:
        return False
    values = [*module.main.params, *(x for node in module.walk() for x in node.results)]
    if all(np.prod([n for n in x.shape if isinstance(n, int) and n], dtype=float) < MOST_ELEMENTS_RUN for x in values):
        with contextlib.suppress(lstmc.Error):
            module(**random_feed(module, np.random.default_rng(seed)))
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        accepted = 0
        for seed in range(first, first + count):
            try:
                accepted += is_accepted(seed, Path(name))
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
    print(f"{count} damaged files: {accepted} loaded, and the others were refused")
