"""Plan to LLVM, and LLVM to native code. No other package imports llvmlite."""
