"""A builder for small TFLite models, and helpers that compare graphkiln's outputs with LiteRT's."""

import re
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import graphkiln

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU_N1_TO_1, RELU6, TANH = range(1, 5)


def generate_normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def generate_integers(*shape, dtype=np.int32, low=None, high=None, seed=0):
    low, high = np.iinfo(dtype).min if low is None else low, np.iinfo(dtype).max + 1 if high is None else high
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), dtype)


def set_fields(table, **fields):
    for name, value in fields.items():
        name = re.sub("_(.)", lambda match: match[1].upper(), name)
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


def create_quantization(scale, zero_point=0, axis=0):
    scale = np.atleast_1d(scale).astype(np.float32)
    zero_point = np.broadcast_to(zero_point, scale.shape).astype(np.int64)
    return set_fields(schema.QuantizationParametersT(), scale=scale, zero_point=zero_point, quantized_dimension=axis)


@dataclass(frozen=True)
class TensorRef:
    """A reference to a tensor of a subgraph. An operand of any other type is added as a constant."""

    index: int


@dataclass
class SubgraphBuilder:
    """A builder for one subgraph of `model`. `feed` collects the example inputs."""

    model: schema.ModelT = field(default_factory=lambda: schema.ModelT(3, [], [], buffers=[schema.BufferT()]))

    def __post_init__(self):
        self.graph, self.index, self.feed = schema.SubGraphT([], [], [], []), len(self.model.subgraphs), []
        self.model.subgraphs.append(self.graph)

    def add_subgraph(self):
        return SubgraphBuilder(self.model)

    def add_tensor(self, dtype=np.float32, shape=(), quantization=None, **fields):
        code = getattr(schema.TensorType, (dtype if isinstance(dtype, str) else np.dtype(dtype).name).upper())
        fields = {"name": f"t{len(self.graph.tensors)}", "quantization": quantization, **fields}
        self.graph.tensors.append(set_fields(schema.TensorT(list(shape), code), **fields))
        return TensorRef(len(self.graph.tensors) - 1)

    def add_input(self, example, quantization=None, dynamic_axes=(), **fields):
        """Add an input with the shape of `example`, `quantization`, `dynamic_axes` and the extra tensor `fields`.

        Each of `dynamic_axes` is declared with dimension 1, as converters do.
        """
        example = np.asarray(example)
        signature = [-1 if axis in dynamic_axes else size for axis, size in enumerate(example.shape)]
        x = self.add_tensor(example.dtype, map(abs, signature), quantization, shape_signature=signature, **fields)
        self.graph.inputs.append(x.index)
        self.feed.append(example)
        return x

    def add_constant(self, data, quantization=None, dtype=None, shape=None, **fields):
        if not isinstance(data, np.ndarray | np.generic):
            data = np.asarray(data)
            data = data.astype({"i": np.int32, "f": np.float32, "b": bool}[data.dtype.kind])
        self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        shape, buffer = data.shape if shape is None else shape, len(self.model.buffers) - 1
        return self.add_tensor(dtype or data.dtype, shape, quantization, buffer=buffer, **fields)

    def add_op(self, name, /, *operands, options=None, out=np.float32, custom=None, **fields):
        """Add the operator `name` from `operands` to `out`, with `fields` in the table `options`, or `custom`.

        `out` is a dtype or a tensor, or a list of them. `custom` holds the options of a custom operator.
        """
        code = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        version = 2 if name == "BROADCAST_TO" else 1  # LiteRT does not implement version 1
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None if custom is None else name, version, code)
        )
        inputs = [
            -1 if x is None else (x if isinstance(x, TensorRef) else self.add_constant(x)).index for x in operands
        ]
        outputs = [
            x if isinstance(x, TensorRef) else self.add_tensor(x) for x in (out if isinstance(out, list) else [out])
        ]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, [x.index for x in outputs])
        operator.customOptions = None if custom is None else list(custom)
        if options:
            table, union = set_fields(getattr(schema, f"{options}OptionsT")(), **fields), f"{options}Options"
            if hasattr(schema.BuiltinOptions, union):
                operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, union), table
            else:
                operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, union), table
        self.graph.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def set_outputs(self, *outputs):
        self.graph.outputs = [x.index for group in outputs for x in (group if isinstance(group, list) else [group])]
        return self

    def serialize_model(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def run_litert(content, feed, use_delegates=False):
    """Run the model `content` on `feed` in LiteRT, with its default delegates if `use_delegates`.

    Unlike its delegates, its builtin kernels infer missing shapes.
    """
    resolver = OpResolverType.AUTO if use_delegates else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    indices = [tensor["index"] for tensor in interpreter.get_input_details()]
    for index, array in zip(indices, feed, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(indices, feed, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [interpreter.get_tensor(tensor["index"]) for tensor in interpreter.get_output_details()]


def run_graphkiln(content, feed, **options):
    model = graphkiln.load(content, threads=1, **options)
    return list(model.run({x.name: array for x, array in zip(model.inputs, feed, strict=True)}).values())


def assert_outputs_close(actual, expected, integer_tolerance=0, tolerance=1e-4):
    for output_index, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        assert (actual_array.dtype, actual_array.shape) == (expected_array.dtype, expected_array.shape), (
            f"output {output_index}"
        )
        rtol, atol = (tolerance, tolerance) if actual_array.dtype.kind == "f" else (0, integer_tolerance)
        np.testing.assert_allclose(
            *(x.astype(float) for x in (actual_array, expected_array)), rtol, atol, err_msg=f"output {output_index}"
        )


def compare_with_litert(net, *outputs, integer_tolerance=0, tolerance=1e-4, use_delegates=False):
    """Assert that `outputs` of `net` match LiteRT, run with `use_delegates`, within `tolerance` or `integer_tolerance`.

    Return graphkiln's results.
    """
    content = net.set_outputs(*outputs).serialize_model()
    actual = run_graphkiln(content, net.feed)
    assert_outputs_close(actual, run_litert(content, net.feed, use_delegates), integer_tolerance, tolerance)
    return actual
