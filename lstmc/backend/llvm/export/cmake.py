"""The CMake file that makes an exported model a target to link."""

from __future__ import annotations

import re
from pathlib import Path

_NOTICE = "# Written by lstmc."


def is_generated_cmake(path: Path) -> bool:
    return path.read_bytes().startswith(_NOTICE.encode())


def cmake_text(prefix: str, file_name: str) -> str:
    """An interface library passes an object file on to every target that links it, however indirectly."""
    file, target = re.sub(r'[\\"$]', r"\\\g<0>", file_name), f"lstmc::{prefix}"
    return (
        f"{_NOTICE} Include this file, and link the target {target}.\n"
        f"if(NOT TARGET {target})\n"
        f"  add_library({target} INTERFACE IMPORTED GLOBAL)\n"
        f'  target_include_directories({target} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}")\n'
        f'  target_link_libraries({target} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}/{file}")\n'
        "endif()\n"
    )
