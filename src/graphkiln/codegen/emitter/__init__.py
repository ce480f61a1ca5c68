"""The emitter, which translates loop IR into LLVM IR."""
