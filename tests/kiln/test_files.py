"""Tests that files of every format version load, and that corrupt files are rejected before code generation."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from kiln import all_operations

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import interpret_graph
from graphkiln.serialization.schema import DTYPES, FORMAT_VERSION, OP_SCHEMAS

SAMPLE_DIRECTORY = Path(__file__).parent
SAMPLE = SAMPLE_DIRECTORY / f"version{FORMAT_VERSION}.kiln"
TENSORS = safetensors.numpy.load(SAMPLE.read_bytes())
DESCRIPTION = json.loads(TENSORS.pop("model.json").tobytes())
del TENSORS["checksum"]


def serialize_description(description, tensors=TENSORS, version="1"):
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    return safetensors.numpy.save(tensors | {"model.json": text}, {"graphkiln_format": version})


def serialize_node(op, operands=(0,), input_shape=(4, 6), checks=(), **attributes):
    nodes = [{"op": op, "operands": operands, "attributes": attributes}]
    inputs = [{"name": "x", "dtype": "float32", "shape": input_shape}]
    return serialize_description(
        {"main": {"inputs": inputs, "nodes": nodes, "outputs": [1], "names": ["y"], "checks": checks}}
    )


def serialize_view(size, count, step, start):
    return serialize_node("reindex", input_shape=[size], shape=[count], axes=[0], steps=[step], starts=[start])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_sample_of_each_version_matches_recorded_outputs(version):
    """Check that the sample file of format `version` reproduces its recorded outputs.

    The sample files represent files that users already have, so they must never be regenerated.
    """
    outputs = graphkiln.load(SAMPLE_DIRECTORY / f"version{version}.kiln").run(all_operations.create_feed())
    expected = np.load(SAMPLE_DIRECTORY / f"version{version}.out.npz")
    assert list(outputs) == list(expected)
    for name, output in outputs.items():
        tolerance = 2e-3 if name == "convolved" else 1e-5
        np.testing.assert_allclose(output, expected[name], tolerance, tolerance, err_msg=name, strict=True)


def test_format_doc_lists_all_operations_and_dtypes(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "format.md").read_text()
    assert [name for name in (*OP_SCHEMAS, *DTYPES) if f"`{name}`" not in page] == []


def test_reader_rejects_unknown_version_operation_and_attribute():
    with pytest.raises(GraphkilnError, match="format version 99, but this release reads up to"):
        import_model(serialize_description(DESCRIPTION, version="99"))
    with pytest.raises(GraphkilnError, match="the operation 'unknown_op', which this release does not support"):
        import_model(serialize_node("unknown_op"))
    for content in (
        serialize_node("silu", unknown_key=1),
        serialize_node("constant", (), array={"tensor": "0", "unknown_key": 1}),
    ):
        with pytest.raises(GraphkilnError, match="the attribute 'unknown_key', which this release does not support"):
            import_model(content)


def test_reader_rejects_safetensors_without_graph():
    with pytest.raises(GraphkilnError, match="weights only"):
        import_model(safetensors.numpy.save(TENSORS))


def test_reader_rejects_truncated_file():
    content = SAMPLE.read_bytes()
    for length in range(10, len(content), 97):
        with pytest.raises(GraphkilnError, match=r"corrupt \.kiln file"):
            import_model(content[:length])


def test_flipped_bit_is_rejected_in_header_graph_and_weights():
    content = SAMPLE.read_bytes()
    for offset in range(len(content)):
        corrupt = bytearray(content)
        corrupt[offset] ^= 1 << offset % 8
        with pytest.raises(GraphkilnError):
            import_model(corrupt)


def test_corrupt_version_field_does_not_disable_checksum():
    content = SAMPLE.read_bytes().replace(f'"graphkiln_format":"{FORMAT_VERSION}"'.encode(), b'"graphkiln_format":"1"')
    with pytest.raises(GraphkilnError, match="checksum does not match"):
        import_model(content)


def test_checksum_is_required_from_version_2():
    with pytest.raises(GraphkilnError, match="checksum is missing"):
        import_model(serialize_description(DESCRIPTION, version="2"))


def create_guard_records(message):
    return [{"subject": 0, "exact": True, "message": message, "shown": [1], "node": ""}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (serialize_node("reindex", axes=[0]), "missing"),
        (serialize_view(24, 25, 1, 0), "out of the bounds"),
        (serialize_view(24, 2, -1, 0), "out of the bounds"),
        (serialize_view(24, 1, 1, 24), "out of the bounds"),
        (serialize_node("concat", (0, 0), axis=-1), "not sorted, distinct axes"),
        (serialize_node("softmax", axis=2), "corrupt|out of range"),
        (serialize_node("reduce", combine="add", axes=[1, 1]), "not sorted, distinct axes"),
        (serialize_node("reduce", combine="add", axes=None), "must list its axes"),
        (serialize_node("scan", combine="pow", axis=0), "combine='pow' is not valid"),
        (
            serialize_description(
                json.loads(json.dumps(DESCRIPTION).replace('1, "combine": "add"', '1, "combine": "where"'))
            ),
            "combine",
        ),
        (serialize_node("sizes", (), elements=[1], shape=[2]), "does not match shape"),
        (serialize_node("measure", symbol="n", low=0), "'high' is missing"),
        (serialize_node("silu", checks=[create_guard_records("")[0] | {"subject": "m"}]), "undefined dimension 'm'"),
        (serialize_node("gelu", (0, 0)), "cannot have 2 operands"),
        (serialize_node("gelu", (1,)), "1 is missing"),
        (serialize_node("gelu", approximate="yes"), "'approximate' must have type bool, got 'yes'"),
        (serialize_node("cast", dtype="object"), "'object' is missing or unknown"),
        (serialize_node("iota", (), length="undefined"), "'undefined' is missing"),
        (serialize_node("iota", (), length=2**70), "must be a 64-bit integer"),
        (serialize_node("constant", (), array={"tensor": "0", "dtype": "uint32"}), "does not encode uint32"),
        (serialize_node("silu", checks=create_guard_records("{0.__class__}")), "not a plain format string"),
        (serialize_node("silu", checks=create_guard_records("{} {}")), "not a plain format string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reader_rejects_malformed_node(content, message):
    with pytest.raises(GraphkilnError, match=message):
        import_model(content)


@pytest.mark.parametrize(
    ("count", "step", "start"),
    [(3, 1, 0), ("n", 2, 0), (1, 1, 2), ("n", -1, 0), (5, {"sum": [[2**62, {"floordiv": ["n", 2]}]]}, 0)],
)
def test_dynamic_view_bounds_are_guarded_at_run_time(count, step, start):
    model = graphkiln.load(serialize_view("n", count, step, start))
    with pytest.raises(GraphkilnError, match="out of the bounds"):
        model.run({"x": np.zeros(2, np.float32)})


def walk_json(data):
    """Yield the parent and the key of each value in the JSON `data`, at any depth."""
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from walk_json(data[key])


def serialize_mutation(seed):
    generator, description = random.Random(seed), copy.deepcopy(DESCRIPTION)
    locations = list(walk_json(description))
    parent, key = generator.choice(locations)
    other, other_key = generator.choice([(h, k) for h, k in locations if k == key or type(h[k]) is type(parent[key])])
    replacement = generator.choice([None, -1, 0, 1, 2, 7, 1.5, "n", [], {}, True])
    parent[key] = copy.deepcopy(generator.choice([replacement, other[other_key]]))
    return serialize_description(description)


def test_mutated_description_is_rejected_or_well_typed():
    outcomes = set()
    for seed in range(150):
        try:
            graph = import_model(serialize_mutation(seed)).graph
            graph.verify_invariants()
            interpret_graph(graph, list(all_operations.create_feed().values()))
            outcomes.add("runs")
        except GraphkilnError:
            outcomes.add("rejected")
    assert outcomes == {"runs", "rejected"}
