"""A whole compilation as one HTML file, which needs no server and no network.

`content.py` gathers what the page shows, as JSON, and `page.js` draws it. A model's names reach the browser only as
JSON strings, which become text nodes, and as the escaped labels of Graphviz's pictures.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def to_html(content: Mapping[str, Any]) -> str:
    template, style, script = (
        resources.files(__name__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    return Template(template).substitute(
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),  # no other script may run
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
