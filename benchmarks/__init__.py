"""lstmc against ONNX Runtime, OpenVINO and PyTorch. `benchmarks/run` installs the peers and runs it all."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO reports usage if it can import this package, and carries on without it if it cannot.
sys.modules["openvino_telemetry"] = None
# NumPy only computes the expected values, and its BLAS workers would spin on into the first rounds.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compile times are those of a first run.
os.environ["LSTMC_CACHE"] = "off"
