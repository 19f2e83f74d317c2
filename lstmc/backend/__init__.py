"""Ways to run a module: the interpreter, and the planner with its LLVM emitter."""
