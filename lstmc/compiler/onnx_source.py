"""An ONNX model that is kept, so that it can be compiled again after its file has been removed or replaced."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import mmap
import os
import pickle
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from lstmc.errors import Error
from lstmc.ir.calling.declaration import Declaration
from lstmc.support import disk_cache
from lstmc.support.concurrency import compiling
from lstmc.support.files import PathLike, file_digest, read_bytes
from lstmc.support.memory import release_garbage

if TYPE_CHECKING:
    import onnx

    from lstmc.frontend.onnx.reading import ModelFile
    from lstmc.ir import Module

MOST_HELD_BYTES = 1 << 24


class DataChanged(Error):
    """A file that is no longer what it was when its model was loaded."""

    @classmethod
    def of(cls, what: str, file: Path) -> DataChanged:
        return cls(
            f"this call needs the model compiled again, but its {what} '{file}' has changed "
            "or gone since it was loaded; put the file back, or load the model again"
        )


class _OpenFile:
    """A model too large to hold in memory. An open file outlasts its name, so only writing into it can lose it."""

    def __init__(self, path: Path, digest: str) -> None:
        self._path, self._digest, self._descriptor = path, digest, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __bytes__(self) -> bytes:
        # Forked processes share the file's position, which a mapping does not use. An empty file cannot be mapped.
        with contextlib.suppress(ValueError), mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as mapped:
            if hashlib.sha256(content := mapped[:]).hexdigest() == self._digest:
                return content
        raise DataChanged.of("file", self._path)


class OnnxSource(NamedTuple):
    """A model, and how to read it. Nothing here imports onnx unless the disk cache lacks the answer.

    digest: of `content`, for the disk cache. It is None if the cache is off.
    follows_runtime: whether ONNX Runtime's behaviour counts, where it differs from ONNX's definition.
    shapes: what to declare for these inputs, in place of what the file does.
    overridden: the inputs whose initializers are set aside.
    wrong_guesses: the messages of the reader's guesses that it must make the other way.
    data_digests: of each file of external data, which may be too large to hold.
    """

    content: bytes | _OpenFile | onnx.ModelProto
    digest: str | None
    path: Path | None = None
    follows_runtime: bool = False
    shapes: Mapping[str, tuple[int | str | None, ...]] = {}
    overridden: tuple[str, ...] = ()
    wrong_guesses: tuple[str, ...] = ()
    data_digests: Mapping[Path, str] = {}

    @classmethod
    def of(cls, source: PathLike | bytes | onnx.ModelProto, *, follows_runtime: bool = False) -> OnnxSource:
        if isinstance(source, str | os.PathLike):
            content, path = read_bytes(source, "an ONNX model"), Path(source).absolute()
            made = cls(content, digest := hashlib.sha256(content).hexdigest(), path, follows_runtime)
            # Each external tensor has an entry of this name, so most models need not be parsed.
            names = map(Path, made.declaration().external_files if b"location" in content else ())
            files = [path.parent / name for name in names if not name.is_absolute() and ".." not in name.parts]
            kept = _OpenFile(path, digest) if len(content) > MOST_HELD_BYTES and path.is_file() else content
            return made._replace(content=kept, data_digests={file: file_digest(file) for file in files})
        return cls(copy.deepcopy(source), disk_cache.key_of(source), None, follows_runtime)

    @property
    def description(self) -> object:
        """All that the disk cache's key must cover. The files that a link's model names may lie beside its target."""
        place = self.path and (self.path.name, os.path.islink(self.path) and os.path.realpath(self.path))
        reading = self.follows_runtime, sorted(self.shapes.items()), self.overridden, self.wrong_guesses
        return self.digest, place, repr(reading)

    @contextlib.contextmanager
    def with_its_own_data(self) -> Iterator[None]:
        """Refuses what was compiled meanwhile if the external data has changed, since it would be another model."""
        try:
            yield
        finally:
            for file, digest in self.data_digests.items():
                if file_digest(file) != digest:
                    raise DataChanged.of("external data file", file)

    def release_memory(self) -> None:
        """Gives back the copies of a large model's weights that reading or compiling it has left."""
        if isinstance(self.content, _OpenFile):
            release_garbage()

    def serialized(self) -> bytes:
        return bytes(self.content) if isinstance(self.content, bytes | _OpenFile) else self.content.SerializeToString()

    @compiling()
    def declaration(self) -> Declaration:
        key = self.digest and disk_cache.key_of("declaration", self.digest)
        if parts := disk_cache.read(key):
            return cast(Declaration, pickle.loads(parts[0]))
        from lstmc.frontend.onnx.declarations import declaration

        found = declaration(self._file().proto)
        disk_cache.write(key, [pickle.dumps(found)])
        return found

    @compiling()
    def load(self, **settings: Any) -> Module:
        """The `settings` are those of `lstmc.load`."""
        from lstmc.frontend.onnx import import_model
        from lstmc.frontend.onnx.declarations import redeclare

        file = replace(self._file(), follows_runtime=self.follows_runtime, wrong_guesses=self.wrong_guesses)
        redeclare(file.proto.graph, self.shapes, self.overridden)
        return import_model(file, **settings)

    def _file(self) -> ModelFile:
        """The model, in a message of its own."""
        from lstmc.frontend.onnx.reading import ModelFile

        self.release_memory()
        if isinstance(self.content, bytes | _OpenFile):
            return ModelFile.parse(self.serialized(), self.path)
        return ModelFile.read(copy.deepcopy(self.content))
