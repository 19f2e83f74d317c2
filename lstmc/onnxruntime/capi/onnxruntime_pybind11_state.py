"""Where programs find ONNX Runtime's exceptions."""

from lstmc.errors import Error as Fail
from lstmc.onnxruntime.errors import InvalidArgument, InvalidProtobuf, NoSuchFile

# Whatever else goes wrong, lstmc raises its one exception, which each of these must therefore catch.
InvalidGraph = NotImplemented = RuntimeException = EPFail = Fail

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]
