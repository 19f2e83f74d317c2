"""Graph to plan: kernels over strided views, their tiles, and where every buffer lives. It holds no LLVM."""
