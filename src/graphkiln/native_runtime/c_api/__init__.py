"""The C API of an exported model, linked with its code into one object file. `tools.export` writes the header."""

from graphkiln.native_runtime.c_api.linking import CLibrary

__all__ = ["CLibrary"]
