"""ONNX's own node tests, run through `lstmc.onnx_backend`.

    python -m tests.frontend.onnx.node_suite [--backend interpreter] [--verbose] [PATTERN]

runs them all, and fails if any gives a wrong value or crashes.
"""

import argparse
import functools
import re
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import lstmc


@functools.cache
def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [_with_exact_values(case) for case in load_model_tests(kind="node")]


def _with_exact_values(case):
    """ONNX works out its inverse DFT in float32, and so expects 1.9e-7, within 1e-7, where the true value is 0."""
    if not case.name.startswith("test_dft_inverse"):
        return case
    ((inputs, (rounded,)),) = case.data_sets
    y = np.fft.ifft(inputs[0].astype("float64") @ [1, 1j], axis=1)
    exact = np.stack([y.real, y.imag], -1).astype("float32")
    np.testing.assert_allclose(exact, rounded, rtol=1e-6, atol=1e-6)
    return replace(case, data_sets=[(inputs, [exact])])


def _arrays(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def run_case(case, backend):
    """Returns if the case passes, and raises `lstmc.Error` if it is refused."""
    try:
        prepared = lstmc.onnx_backend.prepare(case.model, backend=backend)
        for inputs, expected in case.data_sets:
            Runner.assert_similar_outputs(_arrays(expected), prepared.run(_arrays(inputs)), case.rtol, case.atol)
    except lstmc.Error as error:
        # The importer reports a Python exception as a malformed node, but these nodes are all valid.
        if error.__cause__:
            raise error.__cause__ from None
        raise


def main():
    parser = argparse.ArgumentParser(description="Run ONNX's node tests against lstmc.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--backend", default="llvm")
    parser.add_argument("--verbose", action="store_true", help="show why each refused test is refused")
    options = parser.parse_args()
    outcomes = Counter()
    for case in (case for case in node_cases() if re.search(options.pattern, case.name)):
        try:
            run_case(case, options.backend)
            outcome, reason = "passed", ""
        except Exception as error:
            kinds = {lstmc.Error: "refused", AssertionError: "wrong", Exception: "crashed"}
            outcome = next(name for kind, name in kinds.items() if isinstance(error, kind))
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        outcomes[outcome] += 1
        if reason and (options.verbose or outcome != "refused"):
            print(outcome, case.name, reason, flush=True)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("passed", "refused", "wrong", "crashed")))
    raise SystemExit(1 if outcomes["wrong"] or outcomes["crashed"] else 0)


if __name__ == "__main__":
    main()
