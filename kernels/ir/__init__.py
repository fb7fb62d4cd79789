"""Writing LLVM IR from Python, and keeping its machine code."""
