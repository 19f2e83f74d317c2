"""Shows a diff where `assert a == b` fails for two modules. pytest loads it by itself, once lstmc is installed."""

from __future__ import annotations

import sys


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    if op != "==" or "lstmc.ir" not in sys.modules:  # other projects' tests need not wait for the compiler to load
        return None
    from lstmc.ir import Module
    from lstmc.ir.text.differences import differences, renamed_like

    if not (isinstance(left, Module) and isinstance(right, Module)):
        return None
    expected = str(right).splitlines()
    hunks = differences(expected, renamed_like(expected, str(left).splitlines()))
    return ["the modules differ (- right, + left)", *hunks]
