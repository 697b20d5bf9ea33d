"""Compiles a jaxpr to machine code with LLVM, and calls it from XLA. It knows nothing of differential equations."""
