"""Ways into the IR: the unrolled workload, ONNX files and traced Python functions."""
