"""An ONNX model held in memory, so that it can be compiled again whatever has since become of its file."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from lstmc.errors import Error
from lstmc.ir.calling.declaration import Declaration
from lstmc.support import disk_cache
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.files import PathLike, file_digest, read_bytes

if TYPE_CHECKING:
    import onnx

    from lstmc.frontend.onnx.reading import ModelFile
    from lstmc.ir import Module


class DataChanged(Error):
    """A file of external data that is no longer what it was when its model was loaded."""


class OnnxSource(NamedTuple):
    """A model, and how to read it. Nothing here imports onnx unless the disk cache lacks the answer.

    digest: of `content`, for the disk cache. It is None if the cache is off.
    follows_runtime: whether ONNX Runtime's behaviour counts, where it differs from ONNX's definition.
    shapes: what to declare for these inputs, in place of what the file does.
    overridden: the inputs whose initializers are set aside.
    data_digests: of each file of external data, which may be too large to hold.
    """

    content: bytes | onnx.ModelProto
    digest: str | None
    path: Path | None = None
    follows_runtime: bool = False
    shapes: Mapping[str, tuple[int | str | None, ...]] = {}
    overridden: tuple[str, ...] = ()
    data_digests: Mapping[Path, str] = {}

    @classmethod
    def of(cls, source: PathLike | bytes | onnx.ModelProto, *, follows_runtime: bool = False) -> OnnxSource:
        if isinstance(source, str | os.PathLike):
            content = read_bytes(source, "an ONNX model")
            made = cls(content, hashlib.sha256(content).hexdigest(), path := Path(source).absolute(), follows_runtime)
            # Each external tensor has an entry of this name, so most models need not be parsed.
            names = map(Path, made.declaration().external_files if b"location" in content else ())
            files = [path.parent / name for name in names if not name.is_absolute() and ".." not in name.parts]
            return made._replace(data_digests={file: file_digest(file) for file in files})
        return cls(copy.deepcopy(source), disk_cache.key_of(source), None, follows_runtime)

    @property
    def description(self) -> object:
        """All that the disk cache's key must cover. The files that a link's model names may lie beside its target."""
        place = self.path and (self.path.name, os.path.islink(self.path) and os.path.realpath(self.path))
        return self.digest, place, repr((self.follows_runtime, sorted(self.shapes.items()), self.overridden))

    @contextlib.contextmanager
    def with_its_own_data(self) -> Iterator[None]:
        """Refuses what was compiled meanwhile if the external data has changed, since it would be another model."""
        try:
            yield
        finally:
            for file, digest in self.data_digests.items():
                if file_digest(file) != digest:
                    raise DataChanged(
                        f"this call needs the model compiled again, but its external data file '{file}' has changed "
                        "or gone since it was loaded; put the file back, or load the model again"
                    )

    def declaration(self) -> Declaration:
        key = self.digest and disk_cache.key_of("declaration", self.digest)
        if parts := disk_cache.read(key):
            return cast(Declaration, pickle.loads(parts[0]))
        with COMPILER_LOCK:
            from lstmc.frontend.onnx.declarations import declaration

            found = declaration(self._file().proto)
        disk_cache.write(key, [pickle.dumps(found)])
        return found

    def load(self, **settings: Any) -> Module:
        """The `settings` are those of `lstmc.load`."""
        with COMPILER_LOCK:
            from lstmc.frontend.onnx import import_model
            from lstmc.frontend.onnx.declarations import redeclare

            file = self._file()
            redeclare(file.proto.graph, self.shapes, self.overridden)
            return import_model(file, **settings)

    def _file(self) -> ModelFile:
        """The model, in a message of its own."""
        from lstmc.frontend.onnx.reading import ModelFile

        if isinstance(self.content, bytes):
            return ModelFile.parse(self.content, self.path, follows_runtime=self.follows_runtime)
        return ModelFile.read(copy.deepcopy(self.content))
