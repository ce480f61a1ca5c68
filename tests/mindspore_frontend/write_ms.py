"""A writer for .ms files, for the operators and attributes that Lite's converter does not produce from ONNX.

``python write_ms.py`` writes each model of `NODES` with its inputs; `convert_ms.py` then adds Lite's outputs.
"""

from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np

from graphkiln.frontends.common.flatbuffer_tables import SCALAR_TYPES
from graphkiln.frontends.mindspore.lite.schema import OPERATOR_NAMES, SCHEMA

MODEL_DIRECTORY = Path(__file__).with_name("models")
RNG = np.random.default_rng(0)
QUANT_ALL = 5
TYPE_IDS = {"bool": 30, "int8": 32, "int32": 34, "float16": 42, "float32": 43}


def encode_model(model, signature=b"MSL2"):
    """Serialize the record `model` with the file identifier `signature`, omitting the fields that a record lacks."""
    builder = flatbuffers.Builder()

    def encode_field(field, value, record):
        if field.is_vector and field.type_name in SCALAR_TYPES:
            return builder.CreateNumpyVector(np.array(value, field.type_name))
        if field.is_vector:
            elements = [encode_table(field.type_name, element) for element in value]
            builder.StartVector(4, len(elements), 4)
            for element in reversed(elements):
                builder.PrependUOffsetTRelative(element)
            return builder.EndVector()
        if field.type_name == "str":
            return builder.CreateString(value)
        return encode_table(
            OPERATOR_NAMES[record["kind"] - 1] if field.type_name == "union" else field.type_name, value
        )

    def encode_table(table_name, record):
        present = {
            field: record[field.name] for field in SCHEMA.get_fields(table_name) if record.get(field.name) is not None
        }
        children = {
            f: encode_field(f, value, record)
            for f, value in present.items()
            if f.is_vector or f.type_name not in SCALAR_TYPES
        }
        builder.StartObject(max((field.slot + 1 for field in present), default=0))
        for field, value in present.items():
            if field in children:
                builder.PrependUOffsetTRelativeSlot(field.slot, children[field], 0)
            else:
                builder.PrependSlot(SCALAR_TYPES[field.type_name], field.slot, value, None)
        return builder.EndObject()

    builder.Finish(encode_table("MetaGraph", model), signature)
    return bytes(builder.Output())


class ModelInput(NamedTuple):
    """An operand that is an input of the model."""

    array: np.ndarray


class Quantized(NamedTuple):
    """A quantized operand, or the dtype of a quantized result."""

    item: object
    scales: list
    zero_point: int = 0


def create_node(op_type, *operands, results=("float32",), **attributes):
    return op_type, operands, results, attributes


def assemble_model(nodes):
    """Return a model record with `nodes`, and its inputs. Nodes share no operand, because Lite overwrites some."""
    model = {"version": "MindSpore Lite 2.0.0", "inputs": [], "outputs": [], "nodes": [], "tensors": []}
    arrays = []

    def add_tensor(name, dtype, **fields):
        model["tensors"].append({"name": name, "data_type": TYPE_IDS[dtype], "format": 1, "node_type": 2, **fields})
        return len(model["tensors"]) - 1

    def add_annotated_item(add_item, item):
        if not isinstance(item, Quantized):
            return add_item(item)
        index = add_item(item.item)
        channels = [{"scale": scale, "zero_point": item.zero_point, "inited": True} for scale in item.scales]
        model["tensors"][index]["quantization"] = channels
        return index

    def add_result(dtype):
        return add_tensor(f"{model['nodes'][-1]['name']}:{len(model['tensors'])}", dtype, dims=[])

    def add_operand(item):
        if isinstance(item, ModelInput):
            arrays.append(item.array)
            model["inputs"].append(add_tensor(f"x{len(arrays)}", item.array.dtype.name, dims=item.array.shape))
            return model["inputs"][-1]
        array = item if isinstance(item, np.ndarray) else np.array(item, np.int32)
        data = np.frombuffer(array.tobytes(), np.uint8)
        return add_tensor(f"c{len(model['tensors'])}", array.dtype.name, dims=array.shape, data=data, node_type=0)

    for node_index, (op_type, operands, results, attributes) in enumerate(nodes):
        primitive = {"kind": OPERATOR_NAMES.index(op_type) + 1, "attributes": attributes}
        is_quantized = any(isinstance(item, Quantized) for item in (*operands, *results))
        record = {"name": f"{op_type}_{node_index}", "primitive": primitive, "quant_type": QUANT_ALL * is_quantized}
        model["nodes"].append(record)
        record["inputs"] = [add_annotated_item(add_operand, item) for item in operands]
        record["outputs"] = [add_annotated_item(add_result, dtype) for dtype in results]
        model["outputs"] += record["outputs"]
    interface = {key: model[key] for key in ("inputs", "outputs")}
    model["subgraphs"] = [
        {"name": "main", "nodes": range(len(nodes)), "tensors": range(len(model["tensors"])), **interface}
    ]
    return model, arrays


def generate_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def generate_positive(*shape):
    return abs(generate_normal(*shape)) + 0.5


def generate_input(*shape):
    return ModelInput(2 * generate_normal(*shape))


def generate_bool_input(*shape):
    return ModelInput(generate_normal(*shape) > 0)


def generate_int8(*shape):
    return RNG.integers(-100, 100, shape, np.int8)


def create_floats(*values):
    return np.array(values, np.float32)


def create_rows_table(*rows):
    return {"rows": [{"values": values} for values in rows]}


BOOL_RESULT, INT_RESULT, INT8_RESULT = ("bool",), ("int32",), (Quantized("int8", [0.05], -10),)
TWO_RESULTS, THREE_RESULTS = ("float32",) * 2, ("float32",) * 3
WINDOW = {"kernel_size": [3, 2], "stride": [2, 2], "dilation": [1, 1], "in_channel": 2, "out_channel": 3, "group": 1}
POOL = {"kernel_size": [3, 2], "strides": [2, 2], "pad": [1, 1, 0, 1]}
BIDIRECTIONAL = {"has_bias": True, "bidirectional": True}
SLICE_OPERANDS = ([1, 0, -1], [2, 2, 3], [1, 1, 1])

NODES = {
    "scales": [
        create_node(
            "ScaleFusion", generate_input(2, 3, 4), generate_normal(4), generate_normal(4), axis=-1, activation_type=3
        ),
        create_node(
            "ScaleFusion", generate_input(2, 3, 4), generate_normal(3), generate_normal(3), axis=1, activation_type=1
        ),
        create_node("ScaleFusion", generate_input(2, 3, 4), generate_normal(2, 3), axis=0),
        create_node("ScaleFusion", generate_input(2, 3, 4), generate_input(3, 4), generate_input(3, 4), axis=-2),
        create_node("BiasAdd", generate_input(1, 2, 2, 3), generate_normal(3)),
        create_node("BatchNorm", generate_input(1, 2, 2, 3), generate_normal(3), generate_positive(3), epsilon=0.1),
        create_node(
            "FusedBatchNorm",
            generate_input(2, 3),
            generate_normal(3),
            generate_normal(3),
            generate_normal(3),
            generate_positive(3),
            epsilon=0.1,
        ),
        create_node(
            "LayerNormFusion",
            generate_input(2, 3, 4),
            generate_normal(4),
            generate_normal(4),
            begin_norm_axis=1,
            begin_params_axis=2,
        ),
        create_node("L2NormalizeFusion", generate_input(2, 4), axis=[1], epsilon=1e-6, activation_type=1),
        create_node("L2NormalizeFusion", generate_input(2, 4), axis=[], epsilon=1e-6),
        create_node("PReLUFusion", generate_input(1, 2, 2, 3), generate_normal(3)),
        create_node(
            "FullConnection",
            generate_input(2, 2, 3),
            generate_normal(4, 6),
            generate_normal(4),
            has_bias=True,
            activation_type=1,
        ),
        create_node("FullConnection", generate_input(2, 2, 3), generate_normal(4, 3), use_axis=True, axis=2),
        create_node(
            "MatMulFusion",
            generate_input(2, 3, 2),
            generate_input(4, 3),
            transpose_a=True,
            transpose_b=True,
            activation_type=3,
        ),
    ],
    "windows": [
        create_node("Conv2DFusion", generate_input(1, 5, 5, 2), generate_normal(3, 3, 2, 2), pad_mode=2, **WINDOW),
        create_node(
            "Conv2dTransposeFusion",
            generate_input(1, 2, 3, 2),
            generate_normal(2, 3, 2, 3),
            generate_normal(3),
            pad_mode=1,
            **WINDOW,
        ),
        create_node(
            "Conv2dTransposeFusion",
            generate_input(1, 2, 3, 2),
            generate_normal(2, 3, 2, 3),
            pad_mode=2,
            activation_type=1,
            **WINDOW,
        ),
        create_node("AvgPoolFusion", generate_input(1, 6, 5, 2), round_mode=1, activation_type=1, **POOL),
        create_node("AvgPoolFusion", generate_input(1, 6, 5, 2), pad_mode=1, **POOL),
        create_node("MaxPoolFusion", generate_input(1, 6, 5, 2), pad_mode=2, **POOL),
        create_node("Resize", generate_input(1, 3, 4, 1), method=0, new_height=5, new_width=6),
        create_node(
            "Resize", generate_input(1, 3, 4, 1), create_floats(1, 1.5, 2, 1), method=0, coordinate_transform_mode=2
        ),
        create_node("Resize", generate_input(1, 3, 4, 1), [2], method=0, coordinate_transform_mode=1),
        create_node("Resize", generate_input(1, 3, 4, 1), [5, 7], method=1, coordinate_transform_mode=1),
        create_node("Resize", generate_input(1, 3, 4, 1), [5, 7], method=1, coordinate_transform_mode=2),
        create_node("Resize", generate_input(1, 3, 4, 1), [5, 7], method=2, cubic_coeff=-0.5),
        create_node(
            "SpaceToBatchND", generate_input(1, 3, 4, 2), block_shape=[2, 2], paddings=create_rows_table([1, 0], [0, 2])
        ),
        create_node(
            "BatchToSpace", generate_input(4, 2, 3, 2), block_shape=[2, 2], crops=create_rows_table([1, 0], [0, 2])
        ),
        create_node("DepthToSpace", generate_input(1, 2, 2, 8), block_size=2),
        create_node("PadFusion", generate_input(1, 3, 3, 1), [[0, 0], [1, 2], [2, 0], [0, 0]], padding_mode=2),
        create_node("Crop", generate_input(1, 4, 4, 3), generate_input(1, 2, 3, 2), axis=1, offsets=[1, 0, 1]),
    ],
    "slices": [
        create_node("StridedSlice", generate_input(2, 3, 4), *SLICE_OPERANDS, begin_mask=4, end_mask=2),
        create_node("StridedSlice", generate_input(2, 3, 4), *SLICE_OPERANDS, end_mask=4, shrink_axis_mask=1),
        create_node("StridedSlice", generate_input(2, 3, 4), *SLICE_OPERANDS, end_mask=4, ellipsis_mask=2),
        create_node("StridedSlice", generate_input(3, 4), *SLICE_OPERANDS, begin_mask=4, new_axis_mask=2),
        create_node("StridedSlice", generate_input(3, 4), [2, 3], [0, 0], [-1, -2]),
        create_node("SliceFusion", generate_input(2, 3, 4), [0, 1, 1], [1, -1, 2], axes=[0, 1, 2]),
        create_node("Split", generate_input(2, 5), output_num=2, size_splits=[2, -1], axis=1, results=TWO_RESULTS),
        create_node("Stack", generate_input(2, 3), generate_input(2, 3), axis=1),
        create_node("Unstack", generate_input(3, 2), axis=1, results=TWO_RESULTS),
        create_node("ExpandDims", generate_input(2, 3), [-1]),
        create_node("Squeeze", generate_input(1, 3, 1), axis=[]),
        create_node("TileFusion", generate_input(2, 3), [1, 2], dims=[0, 1]),
        create_node("ReverseV2", generate_input(2, 3), axis=[1]),
        create_node("ReverseSequence", generate_input(2, 3, 2), [2, 3], seq_dim=1, batch_dim=0),
        create_node("GatherNd", generate_input(2, 3, 2), [[1, 2], [0, 1]]),
        create_node("GatherD", generate_input(2, 3), [1], [[2, 0], [1, 1]]),
        create_node("ScatterNdUpdate", generate_input(3, 2), [[2], [0]], generate_input(2, 2)),
        create_node("TensorScatterAdd", generate_input(3, 2), [[2], [2]], generate_input(2, 2)),
        create_node(
            "OneHot", ModelInput(np.array([2, 0], np.int32)), [3], create_floats(2), create_floats(-1), axis=-1
        ),
        create_node("OneHot", ModelInput(np.array([2, -3], np.int32)), [3], create_floats(-1, 2), axis=0),
        create_node("Fill", ModelInput(create_floats(1.5)), [2, 3]),
        create_node("ConstantOfShape", [2, 3], data_type=43, value=[1.5]),
        create_node("Range", [1], [8], [3], results=INT_RESULT),
        create_node("ZerosLike", generate_input(2, 3)),
        create_node("Size", generate_input(2, 3), results=INT_RESULT),
    ],
    "arithmetic": [
        *(
            create_node(name, generate_input(5))
            for name in ("Abs", "Ceil", "Erf", "Floor", "Neg", "Reciprocal", "Sin", "Square")
        ),
        *(create_node(name, ModelInput(generate_positive(5) / 2)) for name in ("Cos", "Log", "Log1p", "Rsqrt", "Sqrt")),
        *(
            create_node(name, generate_input(2, 3), generate_input(3))
            for name in ("FloorDiv", "FloorMod", "Minimum", "Mod", "SquaredDifference")
        ),
        *(
            create_node(f"{name}Fusion", generate_input(2, 3), generate_input(3), activation_type=3)
            for name in ("Add", "Mul")
        ),
        *(
            create_node(name, generate_input(5), generate_input(5), results=BOOL_RESULT)
            for name in ("Equal", "GreaterEqual", "Less", "LessEqual", "NotEqual")
        ),
        *(
            create_node(name, generate_bool_input(5), generate_bool_input(5), results=BOOL_RESULT)
            for name in ("LogicalAnd", "LogicalOr")
        ),
        *(create_node("Activation", generate_input(5), activation_type=kind, approximate=True) for kind in (2, 12, 19)),
        *(create_node("Eltwise", generate_input(5), generate_input(5), mode=mode) for mode in range(3)),
        *(create_node("ReduceFusion", generate_input(2, 3), [1], mode=mode) for mode in (0, 2, 3, 6, 8)),
        create_node("ReduceFusion", generate_input(2, 3, 2), [1], mode=4, reduce_to_end=True, coeff=2),
        create_node("ReduceFusion", generate_input(2, 3), mode=1, keep_dims=True),
        create_node("DivFusion", ModelInput(np.array([7, -7], np.int32)), [2], results=INT_RESULT),
        create_node("LogicalNot", generate_bool_input(5), results=BOOL_RESULT),
        create_node("Round", ModelInput(create_floats(0.5, 1.5, 2.5, -0.5, -2.4, 0.7, 3.2, -3.5))),
        create_node("RealDiv", generate_input(5), generate_input(5)),
        create_node("AddN", generate_input(5), generate_input(5), generate_input(5)),
        create_node("PowFusion", ModelInput(generate_positive(5)), create_floats(1.5), scale=2, shift=1),
        create_node("ExpFusion", generate_input(5), shift=1),
        create_node("SubFusion", generate_input(5), generate_input(1)),
        create_node("GLU", generate_input(2, 4), axis=1),
        create_node("Softmax", generate_input(2, 3, 2), axis=[1]),
        create_node("Select", generate_bool_input(5), generate_input(5), generate_input(5)),
        create_node("CumSum", generate_input(2, 4), [1], exclusive=True, reverse=True),
        create_node("ArgMinFusion", generate_input(2, 4), axis=1, top_k=1, keep_dims=True, results=INT_RESULT),
        create_node("ArgMaxFusion", generate_input(2, 4), axis=1, top_k=2, out_max_value=True),
        create_node("ArgMaxFusion", generate_input(2, 4), axis=0, top_k=1, results=("int32", "float32")),
        create_node("TopKFusion", generate_input(4, 2), [2], axis=0, results=("float32", "int32")),
    ],
    "quantized": [
        create_node("QuantDTypeCast", generate_input(2, 5), src_t=43, dst_t=32, results=INT8_RESULT),
        create_node("QuantDTypeCast", Quantized(ModelInput(generate_int8(2, 5)), [0.1], 7), src_t=32, dst_t=43),
        create_node(
            "AddFusion",
            Quantized(ModelInput(generate_int8(2, 5)), [0.02], 7),
            Quantized(generate_int8(2, 5), [0.01], -3),
            results=INT8_RESULT,
        ),
        create_node(
            "Conv2DFusion",
            Quantized(ModelInput(generate_int8(1, 5, 5, 2)), [0.02], 7),
            Quantized(generate_int8(3, 3, 2, 2), [0.01, 0.02, 0.005]),
            Quantized([900, -2000, 70], [0.0002, 0.0004, 0.0001]),
            pad_mode=1,
            activation_type=1,
            results=INT8_RESULT,
            **WINDOW,
        ),
    ],
    "recurrent": [
        create_node(
            "GRU",
            generate_input(3, 1, 3),
            generate_normal(2, 6, 3),
            generate_normal(2, 6, 2),
            generate_normal(2, 12),
            generate_input(2, 1, 2),
            **BIDIRECTIONAL,
            results=TWO_RESULTS,
        ),
        create_node(
            "LSTM",
            generate_input(3, 2, 3),
            generate_input(1, 2, 2),
            generate_input(1, 2, 2),
            generate_normal(48, 1, 1),
            has_bias=True,
            results=THREE_RESULTS,
        ),
        create_node(
            "LSTM",
            generate_input(3, 2, 3),
            generate_input(2, 2, 2),
            generate_input(2, 2, 2),
            generate_normal(96, 1, 1),
            **BIDIRECTIONAL,
            results=THREE_RESULTS,
        ),
        create_node(
            "LSTM",
            generate_input(3, 2, 3),
            generate_input(2, 2, 2),
            generate_input(2, 2, 2),
            generate_normal(112, 1, 1),
            **BIDIRECTIONAL,
            results=THREE_RESULTS,
        ),
    ],
    "layouts": [
        create_node("Transpose", generate_input(*shape), order)
        for shape in ((2, 3), (2, 3, 4))
        for order in ([0, 2, 3, 1], [0, 3, 1, 2])
    ],
}


def write_case(path, nodes):
    model, arrays = assemble_model(nodes)
    np.savez(path, model=np.frombuffer(encode_model(model), np.uint8), **{f"in{n}": x for n, x in enumerate(arrays)})


if __name__ == "__main__":
    for name, nodes in NODES.items():
        write_case(MODEL_DIRECTORY / f"{name}.ms.npz", nodes)
