"""The fuzzer's seed corpus: for each format, small valid models and a function that mutates one field."""

import contextlib
import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from mindspore_frontend import cases as recorded
from onnx import numpy_helper
from runtime import mutators
from tflite_frontend.model_builder import (
    RELU6,
    SubgraphBuilder,
    create_quantization,
    generate_integers,
    generate_normal,
)

from graphkiln import GraphkilnError, frontends
from graphkiln.frontends.mindspore.mindir import schema as mindir
from graphkiln.passes import optimize
from graphkiln.serialization import writer

_ROOT = Path(__file__).parents[2]
_MAX_INITIALIZER_BYTES = 20_000
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def create_onnx_seeds(cases_per_operator=3):
    """Return a CNN, and up to `cases_per_operator` ONNX node tests per operator.

    Each test has three variants: unchanged, with constant operands, and with dynamic shapes.
    """
    from onnx_frontend.node_cases import CASES, EXPECTED_FAILURES, convert_to_arrays  # noqa: PLC0415 - the import takes seconds

    by_operator = {}
    for name, case in sorted(CASES.items()):
        if name not in EXPECTED_FAILURES and "_expanded" not in name:
            by_operator.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    models = [onnx.load(_ROOT / "examples/digits.onnx")] * 20
    for cases in by_operator.values():
        for case in cases[:: -(-len(cases) // cases_per_operator)]:
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for declared, array in list(zip(model.graph.input, convert_to_arrays(case.data_sets[0][0]), strict=True))[
                1:
            ]:
                if array.nbytes < _MAX_INITIALIZER_BYTES:
                    model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
            dynamic_model = onnx.ModelProto.FromString(model.SerializeToString())
            for declared in dynamic_model.graph.input[:1]:
                for axis, size in enumerate(declared.type.tensor_type.shape.dim):
                    size.dim_param = f"n{axis}"
            models += [case.model, model, dynamic_model]
    for model in models:  # graphkiln ignores these, so mutating them would test nothing
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.ClearField("type")
    return [model.SerializeToString() for model in models]


def mutate_onnx_field(random, content):
    model = onnx.ModelProto.FromString(content)
    mutators.mutate_protobuf_field(random, model if random.random() < 0.1 else model.graph, _OPERATORS)
    return model.SerializeToString()


def create_kiln_seeds():
    contents = []
    with tempfile.TemporaryDirectory() as directory:
        for content in dict.fromkeys(create_onnx_seeds(cases_per_operator=2)):
            with contextlib.suppress(GraphkilnError):  # a few operators do not support dynamic dimensions
                graph, _ = optimize(frontends.import_model(content).graph)
                writer.write_model(graph, path := Path(directory, "model.kiln"))
                contents.append(path.read_bytes())
    return contents


def _build_tflite_cnn(dynamic_axes):
    builder, window = SubgraphBuilder(), {"stride_h": 2, "stride_w": 1}
    x = builder.add_input(generate_normal(1, 7, 6, 3), dynamic_axes=dynamic_axes)
    x = builder.add_op("PAD", x, [[0, 0], [1, 1], [0, 2], [0, 0]])
    weights, bias = generate_normal(4, 3, 2, 3), generate_normal(4)
    x = builder.add_op("CONV_2D", x, weights, bias, options="Conv2D", fused_activation_function=RELU6, **window)
    weights, bias = generate_normal(1, 2, 2, 4), generate_normal(4)
    x = builder.add_op("DEPTHWISE_CONV_2D", x, weights, bias, options="DepthwiseConv2D", **window)
    x = builder.add_op("MAX_POOL_2D", x, options="Pool2D", filter_height=2, filter_width=2, **window)
    x = builder.add_op("RESIZE_BILINEAR", x, [3, 5], options="ResizeBilinear")
    x = builder.add_op("MEAN", x, [1, 2], options="Reducer")
    return builder.set_outputs(builder.add_op("SOFTMAX", x, options="Softmax", beta=1.0))


def _build_tflite_quantized_model():
    builder, quantization = SubgraphBuilder(), create_quantization(0.05)
    x = builder.add_input(generate_integers(2, 6, dtype=np.int8), quantization)
    weights = builder.add_constant(generate_integers(4, 6, dtype=np.int8), quantization)
    product = builder.add_tensor(np.int8, (), quantization)
    x = builder.add_op("FULLY_CONNECTED", x, weights, None, options="FullyConnected", out=product)
    x = builder.add_op("TRANSPOSE", builder.add_op("DEQUANTIZE", x), [1, 0])
    x = builder.add_op("RESHAPE", x, [-1, 4])
    return builder.set_outputs(builder.add_op("GATHER", x, builder.add_input(np.int32([1, 0])), options="Gather"))


def _build_tflite_loop():
    builder, examples = SubgraphBuilder(), [np.int32(0), generate_normal(2)]
    condition, body = builder.add_subgraph(), builder.add_subgraph()
    count, _ = map(condition.add_input, examples)
    condition.set_outputs(condition.add_op("LESS", count, 3, out=bool))
    count, state = map(body.add_input, examples)
    body.set_outputs(body.add_op("ADD", count, 1, options="Add", out=np.int32), body.add_op("TANH", state))
    x, subgraphs = builder.add_input(generate_normal(2)), {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    return builder.set_outputs(builder.add_op("WHILE", 0, x, options="While", out=[np.int32, np.float32], **subgraphs))


def create_tflite_seeds():
    builders = (*map(_build_tflite_cnn, ((), (0, 1, 2))), _build_tflite_quantized_model(), _build_tflite_loop())
    return [builder.serialize_model() for builder in builders]


def load_mindspore_seeds(suffix):
    return [recorded.load_case(name).model for name in recorded.CASE_NAMES if name.endswith(suffix)]


def mutate_mindir_field(random, content):
    model = mindir.Model.FromString(content)
    mutators.mutate_protobuf_field(random, model)
    return model.SerializeToString()


FORMATS = {
    "onnx": (create_onnx_seeds, mutate_onnx_field),
    "tflite": (create_tflite_seeds, mutators.mutate_int32),
    "mindir": (functools.partial(load_mindspore_seeds, ".mindir"), mutate_mindir_field),
    "ms": (functools.partial(load_mindspore_seeds, ".ms"), mutators.mutate_int32),
    "kiln": (create_kiln_seeds, mutators.mutate_kiln_field),
}
