"""A builder for LLVM IR in which generators are written like array code."""
