"""Parsing and rewriting of ONNX model files, and detection of files in other formats."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.interface import ModelFile
from graphkiln.frontends.onnx.parsed_graph import ParsedGraph, decode_name

#: The magic bytes, offset and description of each format that is commonly mistaken for an ONNX model.
_OTHER_FORMATS = (
    (b"version https://git-lfs", 0, "a Git LFS pointer; `git lfs pull` fetches the model itself"),
    (b"PK\x03\x04", 0, "a zip archive, such as a PyTorch or Keras checkpoint"),
    (b"\x80\x02", 0, "a pickle, such as an old PyTorch checkpoint"),
    (b"\x1f\x8b", 0, "a gzip archive"),
    (b"\x89HDF", 0, "an HDF5 file, such as a Keras checkpoint"),
    (b"\x93NUMPY", 0, "a NumPy array"),
    (b"GGUF", 0, "a GGUF file"),
    (b"ORTM", 4, "in ONNX Runtime's own format"),
    (b'\0\0\0{"', 5, "a safetensors file"),
    (b"<", 0, "a web page or an XML file"),
)


def parse_model(source: ModelFile | ModelProto) -> tuple[ModelProto, Path | None]:
    """Return the model in `source` without its external data, and its path if it has one."""
    if isinstance(source, ModelProto):
        if not source.graph.output:
            raise GraphkilnError(f"graph {source.graph.name!r} has no outputs")
        return source, None
    return _decode_model(source.content, source.display_name), source.path


def list_external_files(file: ModelFile) -> list[str]:
    """Return the external data files of the model in `file`, relative to its directory."""
    model = _decode_model(file.content, file.display_name)
    tensors = _walk_tensors([model.graph], [node for function in model.functions for node in function.node])
    entries = (entry for x in tensors if x.data_location == TensorProto.EXTERNAL for entry in x.external_data)
    return list(dict.fromkeys(decode_name(entry.value) for entry in entries if entry.key == "location"))


def expose_intermediate_tensors(source: Path, destination: Path) -> list[str]:
    """Copy the model `source` to `destination` with the first output of every node as a graph output.

    Return the names of those tensors in execution order.
    """
    model = onnx.load(source, format="protobuf", load_external_data=False)
    output_names = {output.name for output in model.graph.output}
    results = [name for node in ParsedGraph.from_graph(model.graph).nodes for name in node.outputs[:1] if name]
    types = {x.name: x.type for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
    names = [name for name in results if name not in types or types[name].HasField("tensor_type")]
    model.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in output_names)
    onnx.load_external_data_for_model(model, str(source.parent))
    onnx.save(model, destination, format="protobuf", save_as_external_data=True)
    return names


def _walk_tensors(graphs: list[GraphProto], nodes: Iterable[NodeProto] = ()) -> Iterator[TensorProto]:
    """Yield the tensors of `graphs` and `nodes`, including those of their subgraphs."""
    for graph in graphs:
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
        yield from _walk_tensors([], graph.node)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from _walk_tensors([attribute.g])


def _decode_model(content: bytes, display_name: str) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        cause = "truncated, corrupt or in another format"
    else:
        if model.graph.output:
            return model
        cause = "a protobuf without graph outputs" if content else "empty"
    cause = next((name for magic, offset, name in _OTHER_FORMATS if content.startswith(magic, offset)), cause)
    raise GraphkilnError(f"{display_name} is not an ONNX model: it is {cause}")
