"""Runs PyTorch's own samples of its operators (the OpInfo database) through the translation and the interpreter.

Each sample must be refused, or give PyTorch's types, shapes, values and gradients. Each is run again with its floats
replaced by corners, ties and saturating values, and then with infinities and NaN among them.
"""

import argparse
import collections
import fnmatch
import itertools
import re
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes.autodiff.gradient import gradient
from lstmc.torch.calls import Call
from lstmc.torch.translation import as_pairs, translate

CORNERS = [0, 0, 0, 1, 1, -1, 0.5, -0.5, 2, 3, -3, 6, 20, -20, 100, -100]
FILLINGS = {
    "corners": CORNERS,
    "probabilities": [0, 1, 0.5, 1e-20],
    "zeros": [0],
}
NOT_FINITE = {
    "masked": [-torch.inf, -torch.inf, 0, 1],
    "infinities": [*CORNERS[2:8], torch.inf, -torch.inf],
    "NaN": [*CORNERS[2:8], torch.nan],
}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2}
MIXED_TYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)

# PyTorch does not say what these hold.
UNINITIALISED = ("*empty*", "resize_*")

# Nor does it say which of several equal elements topk takes, or which of several NaNs a pool does.
WITHOUT_TIES, WITHOUT_NAN = ("topk",), ("*max_pool*",)

# Whether these multiply an infinity by zero, or subtract two, depends on the algorithm, also within PyTorch.
FINITE_ONLY = ("*.conv*", "stft", "fft.*", "polar", "l*space", "*quantile", "*prod", "*margin_loss", "*_backward*")
FINITE_ONLY += ("*.interpolate", "*.upsample_bilinear", "*.prelu")
FINITE_ONLY += ("byte", "char", "short", "int", "long")  # and C++ leaves these conversions undefined


@dataclass
class Sample:
    function: object
    arguments: tuple  # (args, kwargs)

    @property
    def tensors(self):
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        return [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    def __str__(self):
        return str(pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], self.arguments))


class Together(torch.nn.Module):
    """Several samples in one trace, as much of a trace's time does not depend on its size."""

    def __init__(self, samples):
        super().__init__()
        self.run = lambda tensors: [sample(own) for sample, own in zip(samples, tensors, strict=True)]

    def forward(self, tensors):
        return self.run(tensors)


def fresh(x, dtype=None):
    wanted = dtype if dtype and x.is_floating_point() else dtype.to_complex() if dtype and x.is_complex() else x.dtype
    return x.detach().to(wanted, copy=True, memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def filled(x, numbers):
    if x.is_complex():
        # What becomes of an infinity or a NaN in one part differs within PyTorch too.
        parts = filled(as_pairs(x.detach()), [n for n in numbers if abs(n) < 50])
        return torch.view_as_complex(parts).requires_grad_(x.requires_grad)
    if not x.is_floating_point():
        return x
    return torch.tensor(numbers, dtype=x.dtype)[torch.randint(len(numbers), x.shape)].requires_grad_(x.requires_grad)


def seed_for(y):
    return torch.linspace(0.5, 1.5, y.numel()).half().to(y.dtype).reshape(y.shape)


def in_pytorch(sample, tensors, dtype=None):
    """The results, and a gradient or None for each tensor. It gives None if PyTorch refuses the tensors."""
    leaves = [fresh(x, dtype) for x in tensors]
    try:
        results = [as_pairs(y) for y in sample([x.clone() for x in leaves])]
        if totals := [(y * seed_for(y)).sum() for y in results if y.requires_grad]:
            sum(totals).backward()
    except Exception:
        return None
    return [y.detach() for y in results], [None if x.grad is None else as_pairs(x.grad) for x in leaves]


def difference(found, expected, precise, *, is_gradient):
    """Where PyTorch's own rounding shows, its result in float64 is right too. A gradient counts where it is finite."""
    found = torch.from_numpy(np.array(found))
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    right = found == expected
    if found.is_floating_point() and found.numel():
        tolerance = TOLERANCES[found.dtype]
        floor = tolerance * max(0.1, float(expected.nan_to_num(0, 0, 0).abs().max()) / 100)
        for reference in (expected, precise):
            if reference is not None and reference.shape == found.shape:
                right |= torch.isclose(found, reference.to(found.dtype), tolerance, floor, equal_nan=True)
        right |= ~expected.isfinite() if is_gradient else expected.isnan() & found.isinf()
    return None if right.all() else f"{found[~right][:3].tolist()}, not {expected[~right][:3].tolist()}"


def differences(samples, fillings):
    """Yields each sample that differs from PyTorch, with how. It raises lstmc.Error if one is refused."""
    call = Call(Together(samples), [[sample.tensors for sample in samples]], {})
    translation = translate(call, [fresh(x).clone() for x in call.tensors], {})
    if translation.is_random:
        raise lstmc.Error("it is random")
    has_gradient = any(translation.layout.differentiable)
    module = gradient(translation.module) if has_gradient else translation.module
    for filling, numbers in {"as given": None, **fillings}.items():
        torch.manual_seed(0)
        inputs = {name: np.zeros(kind.shape, kind.dtype) for name, kind in module.inputs.items()}
        input_places, output_places, checks = itertools.count(), itertools.count(), []
        for sample in samples:
            tensors = sample.tensors
            if numbers:
                # What is passed by name, such as the weights of classes, stays finite.
                count = len(Sample(None, sample.arguments[0]).tensors) if filling in NOT_FINITE else len(tensors)
                tensors = [filled(x, numbers) for x in tensors[:count]] + tensors[count:]
            if not (expected := in_pytorch(sample, tensors)):
                tensors, expected = sample.tensors, in_pytorch(sample, sample.tensors)
            precise = in_pytorch(sample, tensors, torch.float64) or expected
            for y, exact in zip(expected[0], precise[0], strict=True):
                place = next(output_places)
                checks.append((sample, f"output{place}", y, exact))
                if translation.layout.differentiable[place]:
                    inputs[f"seed_output{place}"] = seed_for(y).numpy()
            for x, slope, exact in zip(tensors, expected[1], precise[1], strict=True):
                place = next(input_places)
                inputs[f"input{place}"] = as_pairs(x).numpy(force=True)
                if slope is not None and has_gradient and filling != "NaN":
                    # Where a function is not defined, neither is its slope.
                    undefined = expected[0][0].isnan()
                    slope = slope.masked_fill(
                        undefined if undefined.shape == slope.shape else undefined.any(), torch.nan
                    )
                    checks.append((sample, f"grad_input{place}", slope, exact))
        found = interpret(module, inputs)
        for sample, name, y, exact in checks:
            if how := difference(found[name], y, exact, is_gradient=name.startswith("grad")):
                yield sample, f"{'gradient' if name.startswith('grad') else 'value'}, {filling}: {how}"


def outcomes(samples, fillings):
    """Yields "right", "refused" or "wrong" for each sample, with the sample and the reason."""
    try:
        wrong = {id(sample): how for sample, how in reversed(list(differences(samples, fillings)))}
    except Exception as error:
        if len(samples) == 1:
            yield "refused" if isinstance(error, lstmc.Error) else "wrong", samples[0], repr(error)
        else:
            yield from outcomes(samples[: len(samples) // 2], fillings)
            yield from outcomes(samples[len(samples) // 2 :], fillings)
    else:
        yield from (("wrong" if id(x) in wrong else "right", x, wrong.get(id(x))) for x in samples)


def usable(samples, most):
    """At most so many of those that PyTorch itself takes, from all over the list."""

    def is_plain(x):
        return x.layout is torch.strided and x.numel() <= 5000

    plain = [x for x in samples if all(map(is_plain, x.tensors))]
    shuffled = (plain[index] for index in np.random.default_rng(0).permutation(len(plain)))
    return list(itertools.islice((x for x in shuffled if (in_pytorch(x, x.tensors) or [None])[0]), most))


def own_samples(info, dtype):
    if dtype in info.supported_dtypes("cpu"):
        differentiable = info.supports_autograd and dtype in (torch.float32, torch.float64, torch.complex64)
        for sample in info.sample_inputs_func(info, "cpu", dtype, differentiable):
            yield Sample(info.op, ((sample.input, *sample.args), sample.kwargs))


def mixed_samples(info):
    """Pairs of operands whose types differ: tensors, tensors with no axes, and numbers."""
    vectors = [torch.tensor([0.1, 1, 3, 100]).to(dtype) for dtype in MIXED_TYPES]
    scalars = [torch.tensor(value, dtype=torch.float64).to(dtype) for dtype in MIXED_TYPES for value in (0.1, 3)]
    others = [*vectors, *(x for x in scalars if x), torch.tensor(300), True, 3, 0.1, 1e5]
    pairs = [pair for x in vectors for y in others for pair in ((x, y), (y, x))]
    rounding = {"trunc_rounding": "trunc", "floor_rounding": "floor"}.get(info.variant_test_name)
    return [Sample(info.op, (pair, {"rounding_mode": rounding} if rounding else {})) for pair in pairs]


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def check(info, types, most):
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo

    fillings = FILLINGS if matches(info.name, FINITE_ONLY) else FILLINGS | NOT_FINITE
    if matches(info.name, WITHOUT_NAN):
        fillings = {name: numbers for name, numbers in fillings.items() if name != "NaN"}
    if matches(info.name, WITHOUT_TIES):
        fillings, types = {}, [name for name in types if name == "float32"]
    for index, name in enumerate(types):
        torch.manual_seed(0)
        if name == "mixed":
            samples = usable(mixed_samples(info), 8 * most) if isinstance(info, BinaryUfuncInfo) else []
        else:
            samples = usable(own_samples(info, getattr(torch, name)), most)
        if index == 0 and samples:
            # An operator that is refused would cost a trace for each sample, so two speak for the rest.
            ends = [outcome for sample in (samples[0], samples[-1]) for outcome in outcomes([sample], {})]
            if all(re.search("the operator|on the values|is random", str(reason)) for *_, reason in ends):
                yield from ends
                return
        finite = {key: numbers for key, numbers in fillings.items() if key in FILLINGS}
        own = fillings if "float" in name else finite if "complex" in name else {}
        yield from outcomes(samples, own) if samples else ()


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns of operators, such as 'nn.functional.*'")
    parser.add_argument("--samples", type=int, default=30, help="at most this many for each operator and type")
    parser.add_argument(
        "--types", default="float32,float16,complex64,int64,uint8,bool,mixed", help="with commas between"
    )
    parser.add_argument("--skip", type=int, default=0, help="start after this many operators")
    parser.add_argument("--refusals", action="store_true", help="print these too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    samples, operators = collections.Counter(), collections.Counter()
    for info in op_db[options.skip :]:
        if matches(info.full_name, options.names) and not matches(info.name, UNINITIALISED):
            found = list(check(info, options.types.split(","), options.samples))
            counts = collections.Counter(outcome for outcome, _, _ in found)
            samples += counts
            operators.update([verdict for verdict in ("wrong", "right", "refused") if counts[verdict]][:1])
            for verdict in ("wrong", "refused")[: 1 + options.refusals]:
                for _, sample, reason in [outcome for outcome in found if outcome[0] == verdict][:3]:
                    print(f"{verdict} {info.full_name} ({counts[verdict]}/{len(found)}) {sample}: {reason}", flush=True)
    print(f"operators: {dict(operators)}\nsamples: {dict(samples)}")
    return bool(samples["wrong"]) or not samples["right"]


if __name__ == "__main__":
    sys.exit(main())
