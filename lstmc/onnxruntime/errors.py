"""The failures that ONNX Runtime tells apart. Each is an `lstmc.Error` too."""

from lstmc.errors import Error


class InvalidArgument(Error, ValueError):
    """A call whose inputs or output names do not suit the model."""


class NoSuchFile(Error):
    """A model's file that does not exist."""


class InvalidProtobuf(Error):
    """Content that is not an ONNX model."""
