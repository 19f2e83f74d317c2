"""`InferenceSession`: a model that is read as ONNX Runtime reads it, and compiled with no options."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lstmc.compiler.compilation import OnnxProgram
from lstmc.compiler.onnx_source import DataChanged, OnnxSource
from lstmc.compiler.options import Options
from lstmc.compiler.specializing import Settings
from lstmc.errors import ArgumentError, CheckError, Error, suggestion
from lstmc.ir.calling.declaration import Declared, ModelMetadata
from lstmc.ir.calling.signature import name_list
from lstmc.ir.types import Array
from lstmc.onnxruntime.errors import InvalidArgument, InvalidProtobuf, NoSuchFile
from lstmc.onnxruntime.settings import RunOptions, SessionOptions
from lstmc.onnxruntime.values import IOBinding, OrtValue
from lstmc.support.files import write_atomically

CPU = "CPUExecutionProvider"

Names = Sequence[str] | None


class NodeArg(NamedTuple):
    """An input or an output as the file declares it. A size is a number, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """A compiled ONNX model. Any number of threads may run one session at once, and so may a forked child."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[Any, Any]]] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise ArgumentError(f"sess_options must be lstmc.onnxruntime's SessionOptions, not {type(sess_options)}")
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        self.set_providers(providers)
        source = _source(path_or_bytes)
        try:
            declaration = source.declaration()
        except Error as error:
            raise InvalidProtobuf(str(error)) from None

        def sized(declared: Declared) -> Declared:
            sizes = (options._sizes.get(x, x) if isinstance(x, str) else x for x in declared.shape or ())
            return declared._replace(shape=declared.shape and tuple(sizes))

        self._inputs = {name: sized(x) for name, x in declaration.inputs.items()}
        self._outputs = [(name, sized(x)) for name, x in declaration.outputs]
        self._declaration, self._names = declaration, [name for name, _ in self._outputs]
        shapes = {name: x.shape for name, x in self._inputs.items() if x.shape and x != declaration.inputs[name]}
        threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self._executable = OnnxProgram(source._replace(shapes=shapes), Settings(), Options(threads=threads)).specializer
        self._shortcut = self._executable.shortcut
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if options.enable_profiling:
            warnings.warn("a session writes no profile; use lstmc.compile(path).profile(inputs)", stacklevel=2)
        if options.optimized_model_filepath:
            _save(source, Path(options.optimized_model_filepath), bool(declaration.external_files))

    def __getstate__(self) -> NoReturn:
        """As in ONNX Runtime, a session has neither a pickle nor a deep copy."""
        raise ArgumentError(
            "cannot pickle an InferenceSession; make one in each process, or pickle lstmc.compile(path)"
        )

    def __copy__(self) -> InferenceSession:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The outputs that are named, or else all of them in the model's order."""
        if run_options is not None and run_options.terminate:
            raise Error("the run is not made, since its RunOptions has terminate set")
        outputs = self._shortcut(input_feed)
        if outputs is None:
            outputs = self._run_checked(input_feed)
        # A comprehension is a call of its own before Python 3.12, which a model of 300 ns would notice.
        chosen = []
        try:
            for name in output_names or self._names:
                chosen.append(outputs[name])
        except KeyError as missing:
            hint = suggestion(missing.args[0], outputs)
            raise InvalidArgument(
                f"there is no output {missing}{hint}; the model gives {name_list(self._names)}"
            ) from None
        return chosen

    def _run_checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        try:
            if isinstance(feed, Mapping):
                absent = {name: None for name, x in self._inputs.items() if x.is_optional}
                kept = {name for name in self._declaration.overridable if feed.get(name) is None}
                feed = absent | {name: self._converted(name, x) for name, x in feed.items() if name not in kept}
            return self._executable.run(feed)
        except (CheckError, DataChanged):
            raise
        except Error as error:
            raise InvalidArgument(str(error)) from None

    def _converted(self, name: str, value: Any) -> Any:
        """ONNX Runtime casts a list to the input's type, whatever it holds."""
        if isinstance(value, OrtValue):
            return value.numpy()
        if isinstance(value, list) and (declared := self._inputs.get(name) or self._declaration.overridable.get(name)):
            try:
                return np.array(value, declared.dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise Error(f"input {name!r} is not a list of {declared.dtype} numbers: {error}") from None
        return value

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        """As `run`, with each tensor wrapped."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`. No error is ""."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the inputs that are bound, and leaves the outputs in the binding."""
        if not iobinding._targets:
            raise InvalidArgument("no output is bound; ask for one with bind_output")
        iobinding._receive(self.run(list(iobinding._targets), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must give."""
        return _node_args(self._inputs.items())

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the model's order."""
        return _node_args(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a value of their own, which a run may replace."""
        return _node_args(self._declaration.overridable.items())

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, description and custom properties."""
        return self._declaration.metadata

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """The CPU's provider, which is the only one."""
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider, of which there are none."""
        return {CPU: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Warns of each provider but the CPU's, as ONNX Runtime does of one that it lacks."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != CPU:
                warnings.warn(f"the provider {name!r} is not available, so lstmc runs on the CPU", stacklevel=2)

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty since none is written."""
        return ""

    def disable_fallback(self) -> None:
        """Does nothing, since there is no other provider to fall back to."""

    enable_fallback = disable_fallback


def _source(path_or_bytes: object) -> OnnxSource:
    if not isinstance(path_or_bytes, str | bytes | os.PathLike):
        raise ArgumentError(f"a session takes a path or the bytes of a model, not {type(path_or_bytes).__name__}")
    try:
        return OnnxSource.of(path_or_bytes, follows_runtime=True)
    except Error as error:
        raise (InvalidProtobuf if os.path.exists(path_or_bytes) else NoSuchFile)(str(error)) from None


def _save(source: OnnxSource, path: Path, has_external_data: bool) -> None:
    """Programs open the optimised model's file later. lstmc's own form is in the disk cache, so this is a copy."""
    if has_external_data or path.suffix == ".ort":
        raise Error("lstmc saves neither an .ort file nor external data; leave optimized_model_filepath empty")
    write_atomically({path: source.serialized()})


def _node_args(declared: Iterable[tuple[str, Declared]]) -> list[NodeArg]:
    return [NodeArg(name, x.type, list(x.shape or ())) for name, x in declared]
