"""Runs of a module in PyTorch itself, which is the oracle for its translations."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lstmc.errors import Error
from lstmc.torch.aliasing import Sharing, WriteLog, copy_with_strides
from lstmc.torch.assumptions import Observer
from lstmc.torch.calls import Call, Layout
from lstmc.torch.generators import private_generator
from lstmc.torch.operators.random import STILL
from lstmc.torch.origins import RECORDING, current_line
from lstmc.torch.translation import as_pairs

# Relative to a tensor's largest element.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 2e-2}

# A module may amplify rounding, or jump at a tie. To see how much, its inputs are moved by this part of the tolerance,
# and a translation may then differ from PyTorch by some times as much as PyTorch differs from itself. A large model has
# many values near a corner, as of a ReLU, and it may take several runs to move the one that rounding has moved.
_NUDGE, _NUDGED_RUNS, _NUDGE_MARGIN = 0.05, 10, 4

# Draws, and their slopes, that give `STILL` itself whatever their parameters.
_ALWAYS_STILL = [
    f"aten::{name}"
    for name in ("_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad", "poisson")
]

_RESEEDED = (
    "forward seeds or restores PyTorch's random number generator, which compiled calls would not do; "
    "call torch.manual_seed outside forward, or keep fixed noise in a buffer"
)
_NESTED = (
    "PyTorch takes a path with nested tensors here, which leaves other values in the padding than a trace does; "
    "build TransformerEncoder with enable_nested_tensor=False"
)


def copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves that take the gradients, and copies of the tensors, which may be written to."""
    leaves = [x.detach().requires_grad_() if x.requires_grad else x for x in tensors]
    return leaves, list(map(copy_with_strides, leaves))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For runs of the module that its user did not ask for."""
    # Checkpointing would count what these runs save, and repeat the whole call to get it back.
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with (
        private_generator(),
        torch.autocast("cpu", enabled=False),
        unhooked if is_hooked else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def _explained(call: Call) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{type(call.module).__name__} fails in PyTorch on these inputs: {error}") from error


def recorded_run(call: Call, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Layout]:
    """The outputs of a run on these tensors, and its layout with the course. Nothing is kept for a backward pass."""
    forgetful = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
    with undisturbed(), _explained(call), forgetful:
        return call.run(copies(tensors)[1], is_recorded=True)


def observe(call: Call, observer: Observer) -> set[tuple[Any, ...]]:
    """Show the observer a run. Gives the paths of the numbers that the run has changed."""
    RECORDING.has_asked_others = False  # so that the guards that are made next tell of this call alone
    with undisturbed(), _explained(call), warnings.catch_warnings(action="ignore"):
        return call.assigned_numbers(copies(call.tensors)[1], observer)


def record_code(call: Call) -> None:
    """Note the functions that run. Python is slow meanwhile, so this is kept apart from the run that gives a course."""
    with undisturbed(), _explained(call), warnings.catch_warnings(action="ignore"):
        call.run_within(copies(call.tensors)[1], RECORDING.active())


def depends_on_strides(call: Call) -> bool:
    """Whether the call would go otherwise with contiguous tensors, as when it writes to the result of `reshape`."""

    def writes(tensors: Sequence[Tensor]) -> list[int]:
        log = WriteLog(given := copies(tensors)[1])
        with log:
            log.note([call.run(given)[0], given])
        return log.counts

    if all(x.is_contiguous() for x in call.tensors):
        return False
    has_autograd = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_autograd), undisturbed():
        with _explained(call):
            own = writes(call.tensors)
        try:
            plain = writes([x.contiguous() for x in call.tensors])
        except RuntimeError:  # `view` takes only some strides
            return True
    return any(own + plain) and own != plain


@dataclass(frozen=True)
class EagerOutcome:
    values: Sequence[Tensor]  # the outputs, and the inputs as the run left them
    gradients: Sequence[Tensor]

    @classmethod
    def of(cls, results: Sequence[Tensor], leaves: Sequence[Tensor], seeded: Sequence[bool]) -> Self:
        """The gradients are those of a random but fixed sum of the `seeded` results."""
        generator, leaves = torch.Generator().manual_seed(0), [x for x in leaves if x.requires_grad]
        terms = map(as_pairs, itertools.compress(results, seeded))
        total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in terms)
        if isinstance(total, Tensor) and total.requires_grad:
            return cls(results, torch.autograd.grad(total, leaves, materialize_grads=True))
        return cls(results, [torch.zeros_like(leaf) for leaf in leaves])

    def distances(self, expected: Self) -> list[float]:
        # Where PyTorch's own gradient has overflowed or met 0 * inf, any other is as good.
        pairs = zip(self.gradients, expected.gradients, strict=True)
        gradients = [_distance(found.where(wanted.isfinite(), wanted), wanted) for found, wanted in pairs]
        return [*map(_distance, self.values, expected.values), *gradients]

    def tolerances(self) -> list[float]:
        # A gradient that cancels to zero is all rounding, so it is measured against the others.
        floor = max(map(_largest, self.gradients), default=0.0) / 100
        scales = [*map(_largest, self.values), *(max(_largest(x), floor) for x in self.gradients)]
        types = [x.dtype.to_real() for x in (*self.values, *self.gradients)]
        return [_TOLERANCES.get(dtype, 0) * scale for dtype, scale in zip(types, scales, strict=True)]


class EagerReference:
    """PyTorch's results for a call on the given tensors, and where autograd is on, its gradients."""

    def __init__(self, call: Call, tensors: Sequence[Tensor], *, is_random: bool) -> None:
        self._call, self._is_random = call, is_random
        self.tensors = [*map(_telling, tensors[: call.held_count]), *tensors[call.held_count :]]
        self._expected, self.seeded, reached = self._run(self.tensors)
        count = len(self.seeded)
        self.sources = [frozenset(place - count for place in own if place >= count) for own in reached]
        # The pairs of outputs of which the second is computed from the first.
        self.chained = [(i, j) for j, own in enumerate(reached[:count]) for i in own if i < count]
        self.sharing = Sharing(self._expected.values[:count], tensors, self._expected.values[count:])

    def _run(self, tensors: Sequence[Tensor]) -> tuple[EagerOutcome, Sequence[bool], list[frozenset[int]]]:
        leaves, given = copies(tensors)
        with _explained(self._call):
            with _Watch(holds_still=self._is_random):
                outputs, layout = self._call.run(given)
            results = [*outputs, *given]
            for name in (name for x in results for name in vars(x)):
                raise Error(f"forward gives a tensor the attribute {name!r}, which would be lost; return the value too")
            reached = _reached(results, [*outputs, *leaves])
            slopes = _Watch(holds_still=True) if self._is_random else contextlib.nullcontext()  # of the draws
            with slopes, RECORDING.active():  # a backward pass may run the user's code too
                return EagerOutcome.of(results, leaves, layout.differentiable), layout.differentiable, reached

    def admits(self, found: EagerOutcome) -> bool:
        """Whether only rounding can have made the difference."""
        distances, allowed = found.distances(self._expected), self._expected.tolerances()
        for _ in range(_NUDGED_RUNS):
            if all(map(float.__le__, distances, allowed)):
                return True
            with contextlib.suppress(Error):  # the module may refuse, say, a probability above 1
                held, numbers = self.tensors[: self._call.held_count], self.tensors[self._call.held_count :]
                moved = self._run([*map(_nudged, held), *numbers])[0].distances(self._expected)
                allowed = [max(limit, _NUDGE_MARGIN * x) for limit, x in zip(allowed, moved, strict=True)]
        return all(map(float.__le__, distances, allowed))


def _reached(results: Sequence[Tensor], marked: Sequence[Tensor]) -> list[frozenset[int]]:
    """For each result, the places of the `marked` tensors that autograd reaches from it."""
    edges = {(x.grad_fn or id(x), x.output_nr): 1 << place for place, x in enumerate(marked) if x.requires_grad}
    reached: dict[Any, int] = {None: 0}  # from each node of the graph, as a set of bits
    pending: list[Any] = [x.grad_fn for x in results]
    while pending:
        if (node := pending.pop()) in reached:
            continue
        if unknown := [before for before, _ in node.next_functions if before not in reached]:
            pending += [node, *unknown]
            continue
        reached[node] = edges.get((id(getattr(node, "variable", None)), 0), 0)
        for edge in node.next_functions:
            reached[node] |= reached[edge[0]] | edges.get(edge, 0)
    return [frozenset(place for place in range(len(marked)) if reached[x.grad_fn] >> place & 1) for x in results]


def _telling(x: Tensor) -> Tensor:
    """Noise for zeros, such as those of a warm-up or of a last layer at first, which would hide a wrong result."""
    if not (x.is_floating_point() or x.is_complex()) or x.any():
        return x
    return copy_with_strides(x.detach()).uniform_(0, 1 / 8).requires_grad_(x.requires_grad)


def _nudged(x: Tensor) -> Tensor:
    if not (tolerance := _TOLERANCES.get(x.dtype.to_real())):
        return x
    return (x.detach() * (1 + _NUDGE * tolerance * torch.randn_like(x))).requires_grad_(x.requires_grad)


def _largest(x: Tensor) -> float:
    x = as_pairs(x)
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() and x.is_floating_point() else 0.0


def _distance(found: Tensor, expected: Tensor) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if torch.equal(found, expected):
        return 0.0
    found, expected = as_pairs(found.detach()).double(), as_pairs(expected.detach()).double()
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    return float((found - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max())


class _Watch(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses what a course does not show. With `holds_still`, PyTorch draws what we draw from a negative seed."""

    def __init__(self, *, holds_still: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._holds_still = holds_still
        torch.rand(())  # so that the state is not that which any seed gives
        self._state = torch.get_rng_state()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name().startswith("aten::_nested_tensor_from_mask"):
            raise Error(f"{current_line()}: {_NESTED}")
        if self._holds_still and func.name() in _ALWAYS_STILL:
            return torch.full_like(args[0], STILL)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        self._require_same_state()
        with private_generator():
            result = func(*args, **(kwargs or {}))
        self._state = torch.get_rng_state()
        is_own = (kwargs or {}).get("generator")  # as that of the gradients' seeds
        return _still(func, args, result) if self._holds_still and not is_own else result

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)  # type: ignore[no-untyped-call]
        if kind is None:
            self._require_same_state()

    def _require_same_state(self) -> None:
        if not torch.equal(self._state, torch.get_rng_state()):
            raise Error(f"{current_line()}: {_RESEEDED}")


def _still(func: Any, args: Any, result: Tensor) -> Tensor:
    name, settings = func.name().removeprefix("aten::").partition(".")[0].rstrip("_"), args[1:]
    if name == "bernoulli":
        kept = (settings[0] if settings else 0.5 if func._schema.is_mutable else args[0]) > STILL
        return result.copy_(torch.as_tensor(kept))
    if name == "native_dropout" and settings[1] is not False:
        kept = 1 - settings[0] > STILL
        result[0].copy_(args[0] / (1 - settings[0]) if kept else torch.zeros(()))
        result[1].fill_(kept)
    if name == "cauchy":
        return result.fill_(STILL)
    if name == "multinomial":
        return result.copy_(args[0].argmax(-1, keepdim=True))
    if name == "exponential":
        return result.fill_(-math.log1p(-STILL) / (settings[0] if settings else 1))
    if name == "normal" and not func._schema.is_mutable:
        return result.zero_().add_(args[0]).add_(settings[0] if settings else 1, alpha=STILL)
    if name in ("rand", "rand_like", "randn", "randn_like", "uniform", "normal"):
        start, other = settings[0] if settings else 0, settings[1] if settings[1:] else 1
        return result.fill_(start + STILL * (other - start if name == "uniform" else other))
    return result
