"""Fit the constants of the native math functions. It needs mpmath.

python tools/fit_coefficients.py > lstmc/backend/llvm/math/coefficients.py
ruff format lstmc/backend/llvm/math/coefficients.py
"""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import mpmath as mp
import numpy as np

Floats = tuple[float, ...]
Function = Callable[[Any], Any]

mp.mp.prec = 1400

TANH_LIMIT = 8.0
ERF_LIMIT = {32: 4.0, 64: 6.0}
TURN_BITS = 1168  # the largest float64 is an integer times 2^971, and 192 bits follow that place


def rounded(values: Iterable[Any], width: int) -> Floats:
    """As the shortest decimals that give the same floats of that width."""
    return tuple(float(str(np.dtype(f"float{width}").type(float(value)))) for value in values)


def polynomials(function: Function, low: float, high: float, *, terms: tuple[int, int]) -> dict[int, Floats]:
    """Chebyshev fits, with the given numbers of terms for float32 and for float64."""
    with mp.workprec(200):
        fits = {width: mp.chebyfit(function, [low, high], count) for width, count in zip((32, 64), terms, strict=True)}
    return {width: rounded(reversed(fit), width) for width, fit in fits.items()}


def minimax(columns: list[np.ndarray], wanted: np.ndarray, divisor: Function) -> np.ndarray:
    """Lawson's iteration, for the c that makes the largest |columns c - wanted| / divisor(c) least."""
    columns = np.stack(columns, axis=1)
    sizes, weights, scale = np.abs(columns).max(axis=0), np.ones_like(wanted), np.ones_like(wanted)
    for step in range(2000):
        rows = np.sqrt(weights) / scale
        solution = np.linalg.lstsq(columns / sizes * rows[:, None], wanted * rows)[0] / sizes
        scale = divisor(solution)
        if step > 10:
            weights *= np.abs((columns @ solution - wanted) / scale)
            weights /= weights.max()
    return solution


def tanh(numerator_degree: int = 3, denominator_degree: int = 4) -> tuple[Floats, Floats]:
    """P and Q, both starting at 1, with P(x^2) / Q(x^2) near tanh(x) / x."""
    x = np.linspace(1e-3, TANH_LIMIT, 2000)
    ratio = np.tanh(x) / x
    above = [x ** (2 * power) for power in range(1, numerator_degree + 1)]
    below = [-ratio * x ** (2 * power) for power in range(1, denominator_degree + 1)]
    fit = minimax(above + below, ratio - 1, lambda c: ratio - c[numerator_degree:] @ below)
    return rounded([1, *fit[:numerator_degree]], 32), rounded([1, *fit[numerator_degree:]], 32)


def sigmoid() -> Floats:
    """c and s, with (c + sf + f^2) / (c - sf + f^2) near 2^f."""
    f = np.linspace(1e-3, 0.5, 1000)
    fit = minimax([1 - 2**f, f * (1 + 2**f)], f * f * (2**f - 1), lambda c: c[0] + c[1] * f + f * f)
    return rounded(fit, 32)


def ln2(width: int, bits: int) -> Floats:
    high = mp.nint(mp.ln2 * 2**bits) / 2**bits
    return float(high), *rounded([mp.ln2 - high], width)


def of_square(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def erfc_root(degree: int = 7) -> Floats:
    """The fit is weighted by its effect on erf, with a floor that keeps the far end from straying."""
    x = np.linspace(1, ERF_LIMIT[32], 2000)
    root = np.array([float(mp.erfc(each)) for each in x]) ** 0.25
    effect = np.maximum(root**3, 3e-4 * root[0] ** 3)
    return rounded(minimax([(x - 1) ** power for power in range(degree + 1)], root, lambda _: 1 / effect), 32)


def erf_far() -> Floats:
    def scaled(u: mp.mpf) -> mp.mpf:
        x = 2 * (1 + u) / (1 - u)
        return mp.erfc(x) * mp.exp(x * x)

    return polynomials(scaled, -1 / 3, (ERF_LIMIT[64] - 2) / (ERF_LIMIT[64] + 2), terms=(1, 16))[64]


def show(comment: str, **constants: object) -> None:
    print(f"\n# {comment}")
    for name, value in constants.items():
        print(f"{name} = {value}")


def main() -> None:
    print('"""Written by tools/fit_coefficients.py. Tables are keyed by the width of the float type."""')
    numerator, denominator = tanh()
    show("tanh(x) / x, in x^2", TANH_LIMIT=TANH_LIMIT, TANH_NUMERATOR=numerator, TANH_DENOMINATOR=denominator)
    show("2^f = (c + sf + f^2) / (c - sf + f^2), for |f| <= 1/2", SIGMOID=sigmoid())
    show(
        "A part short enough to multiply exactly by any exponent, and the rest", LN2={32: ln2(32, 15), 64: ln2(64, 40)}
    )
    exp = polynomials(lambda r: mp.hyp1f1(1, 3, r) / 2, -0.35, 0.35, terms=(5, 11))
    show("(exp(r) - 1 - r) / r^2, in r", EXP=exp)
    log = polynomials(of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3), 0, 0.0295, terms=(3, 7))
    show("(2 atanh(s) - 2s) / s^3, in s^2", LOG=log)
    sin = polynomials(of_square(lambda r: (mp.sin(r) - r) / r**3), 0, 0.62, terms=(3, 6))
    cos = polynomials(of_square(lambda r: (mp.cos(r) - 1) / r**2), 0, 0.62, terms=(4, 7))
    show("(sin(r) - r) / r^3 and (cos(r) - 1) / r^2, in r^2", SIN=sin, COS=cos)
    atan = polynomials(of_square(lambda t: (mp.atan(t) - t) / t**3), 0, 0.172, terms=(5, 11))
    show("(atan(t) - t) / t^3, in t^2", ATAN=atan)
    show("erf(x) / x below 1, in x^2", ERF_NEAR=polynomials(of_square(lambda x: mp.erf(x) / x), 0, 1, terms=(7, 12)))
    show("erfc(x)^(1/4) from 1 to the limit, in x - 1, for float32", ERF_LIMIT=ERF_LIMIT, ERFC_ROOT=erfc_root())
    show("erfc(x) exp(x^2) from 1 to the limit, in (x - 2) / (x + 2), for float64", ERF_FAR=erf_far())
    digits = textwrap.wrap(f"{int(2**TURN_BITS / (2 * mp.pi)):x}", 100)
    turns = f"int({' '.join(map(repr, digits))}, 16)"
    show("1 / 2 pi in fixed point", TURN_BITS=TURN_BITS, TURNS_PER_RADIAN=turns)


if __name__ == "__main__":
    main()
