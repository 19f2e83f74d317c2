"""The table of operators in docs/onnx.md. `python -m tests.frontend.onnx.operator_table` rewrites it."""

import re
from collections import defaultdict

from lstmc.frontend.onnx.ops import OPERATORS
from lstmc.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, schema_of
from tests.cases import ROOT

PAGE = ROOT / "docs" / "onnx.md"


def limits(name, operator):
    schemas = filter(None, (schema_of(name, opset) for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1)))
    parts = [operator.limits] if operator.function else ["compiled from ONNX's definition as a function"]
    for attribute in sorted({attribute for schema in schemas for attribute in schema.attributes}):
        if not operator.takes(attribute):
            parts.append(f"no `{attribute}`")
        elif choices := operator.choices(attribute):
            parts.append(f"`{attribute}`: {', '.join(map(str, choices))}")
    return "; ".join(filter(None, parts))


def current_page():
    groups = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        groups[limits(name, operator)].append(name)
    rows = "".join(f"| {', '.join(names)} | {text or 'none'} |\n" for text, names in groups.items())
    header = "| Operators | Limits |\n|---|---|\n"
    return re.sub(re.escape(header) + r"(\|.*\n)*", lambda _: header + rows, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
