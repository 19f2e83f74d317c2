"""What a Keras file holds: the description of a model, the version that wrote it, and the weights."""

from __future__ import annotations

import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.library.settings import Settings, parse_json
from lstmc.ir.types import Array
from lstmc.support import limits

Version: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class KerasFile:
    model: Settings
    metadata: Settings
    arrays: Mapping[str, Array]
    # By group. Only the older format, which is HDF5 throughout, needs them to find the weights.
    attributes: Mapping[str, Mapping[str, Any]] | None

    @cached_property
    def version(self) -> Version:
        text = self.metadata.get("keras_version", str)
        found = re.match(r"([23])\.(\d{1,4})\.?(\d{0,4})", text)
        if not found:
            raise Error(f"it was saved by Keras {text}, but lstmc reads versions 2 and 3; save it again with one")
        return int(found[1]), int(found[2]), int(found[3] or 0)

    @property
    def is_standalone(self) -> bool:
        """Whether it is from the Keras that had a twin in TensorFlow. The two became one in 2.4."""
        return self.version < (2, 4) and not self.metadata.get("keras_version", str).endswith("-tf")

    @property
    def has_early_masking(self) -> bool:
        """Whether its recurrent layers mask as they did before TensorFlow 1.13."""
        return self.is_standalone or self.version < (2, 2, 4)


def read_keras(content: bytes) -> KerasFile:
    """The content decides the format, since TensorFlow before 2.13 wrote HDF5 under the name `.keras` too."""
    room = min(max(limits.FREE_EXPANSION_BYTES, limits.MAX_EXPANSION * len(content)), limits.MAX_TENSOR_BYTES)
    if content.startswith(b"PK"):
        metadata, config, weights = _members(content, room, "metadata.json", "config.json", "model.weights.h5")
        model = parse_json(config, "config.json")
        return KerasFile(model, parse_json(metadata, "metadata.json"), _hdf5(weights, room)[1], None)
    attributes, arrays = _hdf5(content, room)
    root = Settings(attributes[""])
    if "model_config" not in root:
        raise Error("it holds no model, at most the weights of one; use model.save in place of model.save_weights")
    return KerasFile(parse_json(root.get("model_config", str), "model_config"), root, arrays, attributes)


def _members(content: bytes, room: int, *names: str) -> list[bytes]:
    """Read into memory, so the names in the archive never become paths."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if missing := [name for name in names if name not in archive.namelist()]:
                raise Error(f"the archive has no {missing[0]}; save the model with model.save('model.keras')")
            members = [archive.getinfo(name) for name in names]
            if sum(member.file_size for member in members) > room:
                raise Error(f"it would unpack to more than the limit of {room:,} bytes; save it uncompressed")
            # zipfile does not bound what its other decompressors give.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise Error("it is compressed by a method other than deflate; save the model again with Keras")
            return [archive.open(member).read(member.file_size) for member in members]
    except Error:
        raise
    except Exception as error:  # zipfile and zlib each have their own kinds
        raise Error(f"the archive is damaged or truncated ({error}); copy or save it again") from None


def _hdf5(content: bytes, room: int) -> tuple[dict[str, Any], dict[str, Array]]:
    if not importlib.util.find_spec("h5py"):
        raise Error("its weights are in HDF5, which needs h5py; run `pip install h5py`")
    reader = Path(__file__).with_name("hdf5_reader.py")
    command = [sys.executable, "-P", str(reader), str(room), str(limits.MAX_HDF5_ENTRIES)]
    # "::" stops the library from loading the filter plugins that a file names.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HDF5_PLUGIN_PRELOAD": "::"}
    seconds = limits.HDF5_SECONDS + len(content) // limits.HDF5_BYTES_A_SECOND
    try:
        done = subprocess.run(command, input=content, capture_output=True, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Error(f"its HDF5 data was not read within the limit of {seconds} s; copy or save it again") from None
    except OSError as error:
        raise Error(f"cannot start '{sys.executable}' to read its HDF5 data: {error}") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines() if done.returncode == 1 else []
        raise Error(lines[-1] if lines else "it is damaged, and the HDF5 library crashed on it; copy or save it again")
    result = io.BytesIO(done.stdout)
    attributes, names = json.loads(result.readline())
    return attributes, {name: np.load(result, allow_pickle=False) for name in names}
