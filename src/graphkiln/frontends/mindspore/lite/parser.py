"""Parsing and structural validation of a .ms file."""

import struct

from flatbuffers.table import Table

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.flatbuffer_tables import Record
from graphkiln.frontends.common.interface import ModelFile
from graphkiln.frontends.mindspore.lite.schema import OPERATOR_NAMES, SCHEMA


def parse_model(file: ModelFile) -> Record:
    """Decode and validate the `MetaGraph` table of `file`. Its "nodes" lists the main graph in execution order."""
    if not file.content.startswith(b"MSL2", 4):
        raise GraphkilnError(f"{file.display_name} has the schema of MindSpore Lite 1.0, expected identifier MSL2")
    try:
        model = SCHEMA.decode_table(file.content, Table(file.content, 0).Indirect(0), "MetaGraph")
        if model["obfuscated"]:
            raise GraphkilnError(f"{file.display_name} has obfuscated=true, which is not supported")
        return model | {"nodes": _list_main_nodes(model)}
    except (struct.error, TypeError, ValueError) as error:
        raise GraphkilnError(f"{file.display_name} is a truncated or corrupt .ms file: {error}") from None


def _list_main_nodes(model: Record) -> list[Record]:
    """Return the main graph's nodes in `model`. Raise ValueError for an invalid tensor index or node index."""
    nodes, tensor_count = model["nodes"], len(model["tensors"])
    order = model["subgraphs"][0]["nodes"].tolist() if model["subgraphs"] else range(len(nodes))
    indices = (index for user in (model, *nodes) for key in ("inputs", "outputs") for index in user[key].tolist())
    if not len(model["outputs"]) or len(set(model["inputs"].tolist())) < len(model["inputs"]):
        raise ValueError(f"inputs={model['inputs']} must be distinct and outputs={model['outputs']} non-empty")
    if (max_index := max(indices)) >= tensor_count:
        raise ValueError(f"tensor index {max_index} is out of range for {tensor_count} tensors")
    if invalid := [index for index in order if index >= len(nodes) or nodes[index]["primitive"] is None]:
        raise ValueError(f"node {invalid[0]} is missing or has no primitive")
    return [nodes[index] for index in order]


def get_op_type(node: Record) -> str:
    """Return the name of the primitive of `node`."""
    code = node["primitive"]["kind"]
    return OPERATOR_NAMES[code - 1] if 0 < code <= len(OPERATOR_NAMES) else f"operator {code}"
