"""ONNX Runtime's wrappers around tensors, which here hold NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir.types import Array
from lstmc.onnxruntime.errors import InvalidArgument

_ONNX_NAMES = {"float32": "float", "float64": "double"}


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Error(f"lstmc runs on the device 'cpu', not on {device_type!r}")


class OrtValue:
    """A tensor. It shares its memory with the array that it was made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """Wraps an array."""
        _check_device(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Makes a tensor of zeros, of a NumPy type."""
        return cls.ortvalue_from_numpy(np.zeros(shape, element_type), device_type)

    def numpy(self) -> Array:
        """The array itself."""
        return self._array

    def shape(self) -> list[int]:
        """The array's shape."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """The type as ONNX writes it, such as "tensor(float)"."""
        return f"tensor({_ONNX_NAMES.get(self._array.dtype.name, self._array.dtype.name)})"

    def device_name(self) -> str:
        """The device that holds it."""
        return "cpu"

    def is_tensor(self) -> bool:
        """Whether it is a tensor, which it always is."""
        return True

    def update_inplace(self, np_arr: Array) -> None:
        """Overwrites the contents with those of an array of the same shape and type."""
        if (np_arr.shape, np_arr.dtype) != (own := (self._array.shape, self._array.dtype)):
            raise InvalidArgument(f"an array of {np_arr.shape} {np_arr.dtype} cannot fill one of {own[0]} {own[1]}")
        self._array[...] = np_arr


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Memory is bound by arrays, and never by its address."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Array] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an input to an array, which each run reads anew."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to a tensor, which each run reads anew."""
        self._inputs[name] = ortvalue.numpy()

    def bind_input(self, *args: object, **kwargs: object) -> None:
        """Refuses, since it would bind an address."""
        raise Error("lstmc binds no memory by its address; use bind_cpu_input, and bind_ortvalue_output")

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output, in memory that each run allocates."""
        _check_device(device_type)
        if buffer_ptr is not None:
            self.bind_input()
        self._targets[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output, which each run writes into this tensor."""
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the latest run, in the order in which they were bound."""
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Array]:
        """Copies of the outputs of the latest run."""
        return [x.numpy().copy() for x in self._outputs]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._targets, self._outputs = {}, []

    def synchronize_inputs(self) -> None:
        """Does nothing, since there is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _receive(self, arrays: Sequence[Array]) -> None:
        self._outputs = []
        for target, array in zip(self._targets.values(), arrays, strict=True):
            if target:
                target.update_inplace(array)
            self._outputs.append(target or OrtValue(array))
