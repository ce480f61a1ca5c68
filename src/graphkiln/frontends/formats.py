"""Detection of a model's file format, and dispatch to the importer of that format."""

import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.interface import ImportedModel, ModelFile
from graphkiln.options import Shapes

#: Each module defines ``import_file(file, shapes, keep)``. It is imported on demand, together with its dependencies.
_KILN = "graphkiln.frontends.kiln"
_MINDIR = "graphkiln.frontends.mindspore.mindir.importer"
_MINDSPORE_LITE = "graphkiln.frontends.mindspore.lite.importer"
_ONNX = "graphkiln.frontends.onnx.importer"
_TFLITE = "graphkiln.frontends.tflite.importer"


def _detect_importer(file: ModelFile) -> str:
    """Return the name of the importer module for `file`, based on the magic bytes in its content."""
    content = file.content
    # A safetensors file starts with the 64-bit length of its JSON header.
    if content.startswith(b'\0\0\0\0{"', 4):
        return _KILN
    if content.startswith(b"TFL3", 4):
        return _TFLITE
    # Files of Lite 1.0 have no file identifier: they start with a small offset, and end with the version string.
    is_lite_1_0 = content.startswith(b"\0\0\0", 1) and b"MindSpore Lite " in content[-256:]
    if is_lite_1_0 or content.startswith((b"MSL1", b"MSL2"), 4):
        return _MINDSPORE_LITE
    # A MindIR file starts with two strings: its version and its producer name.
    if re.match(rb"\n.[\d.]+\x12", content):
        return _MINDIR
    # Encrypted MindIR and Lite files have the same header.
    if re.match(rb"[\xd8-\xda]\^:\x7f", content):
        raise GraphkilnError(f"{file.display_name} is an encrypted MindSpore model: export or convert it without a key")
    return _ONNX  # which has no magic bytes


@limits.enforce_limits()
def import_model(
    source: object, *, shapes: Shapes | None = None, keep: Iterable[str] = (), signature: str | None = None
) -> ImportedModel:
    """Import the graph `signature` of the model `source`, specialized by `shapes` and with the extra outputs `keep`.

    `source` is a path, bytes or an ``onnx.ModelProto``. `shapes` specializes dynamic dimensions, `keep` adds
    intermediate tensors to the outputs, and `signature` selects one of the graphs of a TFLite model.
    """
    module = _ONNX
    # A caller that passes a ModelProto has already imported onnx.
    if not isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        source = file = dataclasses.replace(_read_file(source), signature=signature)
        module = _detect_importer(file)
    if signature is not None and module != _TFLITE:
        raise GraphkilnError(f"signature={signature!r} is not supported: only TFLite models have signatures")
    imported: ImportedModel = importlib.import_module(module).import_file(source, shapes, keep)
    return imported


def _read_file(source: object) -> ModelFile:
    if isinstance(source, bytes | bytearray | memoryview):
        return ModelFile(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise GraphkilnError(f"source must be a path, bytes or an onnx.ModelProto, got type {type(source).__name__}")
    path = Path(source)
    try:
        if path.is_char_device() or path.is_block_device():
            raise GraphkilnError(f"cannot read model file {str(path)!r}: it is a device")
        limits.check_file_size(repr(str(path)), path.stat().st_size)
        return ModelFile(path.read_bytes(), path)
    except (OSError, ValueError) as error:
        raise GraphkilnError(f"cannot read model file {str(path)!r}: {getattr(error, 'strerror', error)}") from None
