"""Operators on complex tensors, which are held as reals with a last axis of 2.

Most have no rule here. A linear operator's real rule is applied to each part, and a product's is expanded over the
parts of its factors. The rest are functions of the library, and the Fourier transforms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.library import complex_numbers as library
from lstmc.frontend.library import fourier
from lstmc.frontend.library.arithmetic import norm_root
from lstmc.frontend.library.butterflies import Complex
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.types import DType
from lstmc.torch.operators.movement import whole
from lstmc.torch.operators.table import built, cast, complex_rule, rule

# The operands of linear operators that say where and how much, and so are the same for both parts.
_SETTINGS = ("index", "indices", "mask", "condition", "alpha", "correction")


@dataclass(frozen=True)
class Paired:
    """Marks an operand as complex."""

    tensor: Any


@dataclass(frozen=True)
class ComplexCall:
    """An operator with a complex operand or result."""

    real_rule: Callable[..., Any] | None
    schema: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    dtype: DType  # of the parts
    result: torch.dtype | None

    def number(self, x: Any) -> Complex:
        """Any operand as a complex one of the call's type."""
        b = builder()
        if isinstance(x, Paired):
            return library.unpaired(b, whole(x.tensor).value).each(lambda part: b.cast(part, self.dtype))
        if isinstance(x, complex):
            return Complex(b, b.constant(x.real, self.dtype), b.constant(x.imag, self.dtype))
        return Complex(b, real := cast(x, self.dtype).value, b.zeros(real.type))

    def applied(self, change: Callable[[Any, Any], Any]) -> Any:
        """Gives the real rule's result, with `change(parameter, x)` for each argument and each item of a list."""
        assert self.real_rule
        named = {parameter.name: parameter for parameter in self.schema.arguments}

        def changed(parameter: Any, x: Any) -> Any:
            return [change(parameter, item) for item in x] if isinstance(x, list) else change(parameter, x)

        args = map(changed, self.schema.arguments, self.args)
        return self.real_rule(*args, **{name: changed(named[name], x) for name, x in self.kwargs.items()})


def _is_complex(x: Any) -> bool:
    return isinstance(x, Paired | complex)


def _is_data(parameter: Any, x: Any) -> bool:
    """Whether an argument holds numbers that the operator computes with."""
    is_number = any(kind in str(parameter.type) for kind in ("Tensor", "number")) or parameter.name == "value"
    return is_number and x is not None and parameter.name not in _SETTINGS


def _result(z: Complex | Value) -> Tracer:
    return Tracer(library.paired(z) if isinstance(z, Complex) else z)


def _joined(call: ComplexCall, real: Any, imag: Any) -> Any:
    """As in PyTorch, a real result is the real part, and a bool tells whether either part is not zero."""
    if call.result is torch.bool:
        return (real != 0) | (imag != 0)
    is_real = call.result and not call.result.is_complex
    return real if is_real else _result(Complex(builder(), whole(real).value, whole(imag).value))


@complex_rule(
    "add sub rsub neg sum mean cumsum where.self where.ScalarSelf where.ScalarOther where.Scalar masked_fill "
    "cat concat concatenate stack split split_with_sizes unsafe_split chunk unsafe_chunk unbind narrow "
    "squeeze unsqueeze flatten unflatten view.default reshape _unsafe_view view_as reshape_as expand expand_as "
    "broadcast_to permute t numpy_T mT transpose swapaxes movedim flip roll repeat tril triu unfold diagonal "
    "pad constant_pad_nd gather index.Tensor _unsafe_index index_select index_put scatter.src scatter.value "
    "scatter_add copy fill full new_full full_like scalar_tensor linspace zeros new_zeros zeros_like "
    "empty new_empty empty_like detach "
    "alias clone contiguous lift_fresh to _to_copy type_as resolve_conj resolve_neg"
)
def _linear(call: ComplexCall) -> Any:
    real, imag = _on_part(call, "real"), _on_part(call, "imag")
    return list(map(partial(_joined, call), real, imag)) if isinstance(real, list) else _joined(call, real, imag)


def _on_part(call: ComplexCall, name: str) -> Any:
    def part(parameter: Any, x: Any) -> Any:
        if not _is_data(parameter, x):
            return _real(x)
        return getattr(x, name) if isinstance(x, int | float | complex) else Tracer(getattr(call.number(x), name))

    return call.applied(part)


def _real(setting: Any) -> Any:
    if _is_complex(setting):
        raise Error("it takes a real number here; multiply by the complex one separately")
    return setting


@complex_rule("select select_scatter slice slice_scatter")
def _along_one_axis(call: ComplexCall) -> Any:
    """These act on the pairs as they lie, so that a loop that writes rows still becomes a stack."""
    pair = call.args[0].tensor

    def operand(parameter: Any, x: Any) -> Any:
        if parameter.name == "dim":
            return x % (len(pair.shape) - 1)
        return x.tensor if isinstance(x, Paired) else _result(call.number(x)) if _is_data(parameter, x) else x

    return call.applied(operand)


@complex_rule("mul matmul mm bmm mv dot outer einsum linear conv1d conv2d conv_transpose1d conv_transpose2d")
def _product(call: ComplexCall) -> Any:
    factors: list[Any] = []
    biases: list[Any] = []
    for parameter, given in zip(call.schema.arguments, call.args, strict=False):
        for x in [x for x in (given if isinstance(given, list) else [given]) if _is_data(parameter, x)]:
            z = call.number(x)
            (biases if parameter.name == "bias" else factors).append(z if _is_complex(x) else z.real)

    def term(*parts: Value) -> Any:
        given = map(Tracer, parts)
        return call.applied(lambda p, x: None if p.name == "bias" else next(given) if _is_data(p, x) else x).value

    z = library.multilinear(builder(), term, factors)
    for bias in biases:  # a convolution's channels are followed by the axes of its kernel
        z += bias.each(partial(builder().reshape, shape=(*bias.real.shape, *[1] * (factors[1].real.rank - 2))))
    return _result(z)


@complex_rule("ones new_ones ones_like eye")
def _real_valued(call: ComplexCall) -> Any:
    return _joined(call, real := _on_part(call, "real"), ops.zeros_like(real))


complex_rule("var")(lambda call: _on_part(call, "real") + _on_part(call, "imag"))
complex_rule("std")(lambda call: built(norm_root)(_on_part(call, "real") ** 2 + _on_part(call, "imag") ** 2))


def _elementwise(names: str, function: Callable[..., Complex | Value]) -> None:
    complex_rule(names)(lambda call: _result(function(*map(call.number, call.args))))


def _are_equal(z: Complex, w: Complex) -> Value:
    return z.b.and_(z.b.eq(z.real, w.real), z.b.eq(z.imag, w.imag))


def _polar(size: Complex, phase: Complex) -> Complex:
    """PyTorch takes the slope along the result's own direction, so it has the sign of the size."""
    x, fixed = Tracer(size.real), ops.stop_gradient(Tracer(size.real))
    return library.polar(size.b, ops.where(x > 0, x, ops.where(x < 0, 2 * fixed - x, fixed)).value, phase.real)


def _either_part(test: Callable[[Any], Any]) -> Callable[[Complex], Value]:
    return lambda z: z.b.or_(test(Tracer(z.real)).value, test(Tracer(z.imag)).value)


for _name in "angle cos cosh exp log reciprocal sigmoid sin sinc sinh sqrt tan tanh".split():  # noqa: SIM905
    _elementwise(_name, getattr(library, _name))
_elementwise("abs", library.absolute)
_elementwise("sgn", library.sign)
_elementwise("conj _conj conj_physical _conj_physical", library.conjugate)
_elementwise("square", lambda z: library.fixed_power(z, 2))
_elementwise("rsqrt", lambda z: library.reciprocal(library.sqrt(z)))
_elementwise("real", lambda z: z.real)
_elementwise("imag", lambda z: z.imag)
_elementwise("view_as_real", lambda z: z)
_elementwise("complex", lambda x, y: Complex(x.b, x.real, y.real))
_elementwise("polar", _polar)
_elementwise("eq", _are_equal)
_elementwise("ne", lambda z, w: z.b.not_(_are_equal(z, w)))
_elementwise("isnan", _either_part(ops.isnan))
_elementwise("isinf", _either_part(ops.isinf))
_elementwise("isfinite", lambda z: z.b.not_(_either_part(lambda x: ~ops.isfinite(x))(z)))
complex_rule("view_as_complex")(lambda call: call.args[0])
rule("_neg_view")(ops.negative)  # the imaginary part of a conjugate
rule("resolve_conj resolve_neg")(lambda x: x)


@complex_rule("div")
def _divide(call: ComplexCall) -> Any:
    z, w = map(call.number, call.args)
    return _result(library.divide(z, w) if _is_complex(call.args[1]) else z.each(lambda x: z.b.div(x, w.real)))


@complex_rule("pow")
def _power(call: ComplexCall) -> Any:
    z, exponent = call.number(call.args[0]), call.args[1]
    if isinstance(exponent, int | float | complex) and exponent == 0:
        return _result(call.number(ops.ones_like(Tracer(z.real))))
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        return _result(library.fixed_power(z, int(exponent)))
    return _result(library.power(z, call.number(exponent)))


@complex_rule("addmm baddbmm")
def _added_product(call: ComplexCall) -> Any:
    b, (x, *factors) = builder(), map(call.number, call.args)
    z = library.multilinear(b, lambda left, right: (Tracer(left) @ Tracer(right)).value, factors)
    alpha, beta = (call.kwargs.get(name, 1) for name in ("alpha", "beta"))
    z = z if alpha == 1 else library.multiply(z, call.number(alpha))
    return _result(z if beta == 0 else z + (x if beta == 1 else library.multiply(x, call.number(beta))))


@complex_rule("linalg_vector_norm")
def _norm(call: ComplexCall) -> Any:
    return call.applied(lambda _, x: _result(library.absolute(call.number(x))) if isinstance(x, Paired) else x)


def _on_pairs(names: str) -> Callable[[Callable[..., Any]], Any]:
    """For a rule that takes complex tensors as they are held. It refuses any beyond its first operand."""

    def adapted(function: Callable[..., Any], call: ComplexCall) -> Any:
        x, *others = call.args
        return function(whole(x.tensor) if isinstance(x, Paired) else x[..., None], *map(_real, others), **call.kwargs)

    def register(function: Callable[..., Any]) -> Any:
        complex_rule(names)(partial(adapted, function))
        return function

    return register


def _transformed(x: Any, axis: int, points: Any, normalization: int, **options: bool) -> Any:
    """PyTorch divides by the number of points to the power of half the `normalization`, in either direction."""
    if not isinstance(points, int):
        raise Error("a Fourier transform needs a fixed number of points")
    power = options.get("inverse", False) - normalization / 2
    y = built(fourier.transform)(x, axis % (x.ndim - 1), points, **options)
    return y * points**power if power else y


@_on_pairs("_fft_c2c")
def _complex_transform(x: Any, dim: Sequence[int], normalization: int, forward: bool) -> Any:
    for axis in dim:
        x = _transformed(x, axis, x.shape[:-1][axis], normalization, inverse=not forward, onesided=False)
    return x


@_on_pairs("_fft_r2c")
def _from_reals(x: Any, dim: Sequence[int], normalization: int, onesided: bool) -> Any:
    y = _transformed(x, dim[-1], x.shape[:-1][dim[-1]], normalization, onesided=onesided)
    return _complex_transform(y, dim[:-1], normalization, True)


@_on_pairs("_fft_c2r")
def _to_reals(x: Any, dim: Sequence[int], normalization: int, points: Any) -> Any:
    y = _complex_transform(x, dim[:-1], normalization, False)
    return _transformed(y, dim[-1], points, normalization, inverse=True)[..., 0]


@_on_pairs("istft lstmc::istft")
def _inverse_spectrogram(x: Any, *args: Any, **kwargs: Any) -> Any:
    return ops.fft.istft(x, *args, **kwargs)


@complex_rule("stft.default")
def _spectrogram(call: ComplexCall) -> Any:
    if any(map(_is_complex, call.args)):
        raise Error("it takes a real signal and a real window; transform the two parts separately")
    return call.applied(lambda _, x: x)
