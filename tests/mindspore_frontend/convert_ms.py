"""A script that records test cases with MindSpore Lite 2.0: each is an ``.npz`` of a model, its inputs and its outputs.

Run it under Python 3.7 with `mindspore-lite` and `onnx`: ``python convert_ms.py models/NAME.ms.npz ...``.
A case named in `GRAPHS` is converted from ONNX. Any other case comes from `write_ms.py` and is only run.
"""

import re
import sys
import tempfile
from pathlib import Path

import mindspore_lite as lite
import numpy as np
from onnx import helper, numpy_helper, parser

RNG = np.random.default_rng(0)

# In a graph, ``$2x3`` is a random weight: positive after ``$+``, 1 or -1 after ``$^``, and mostly zeros after ``$%``.
# ``#1,2#`` is a vector of integers, and ``@2@`` a float. Every tensor whose name starts with "y" is an output.
CLASSIFIER = """a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, $16x3x3x3, $16)  b = Relu(a)
    c = Conv<group=16, pads=[1,1,1,1]>(b, $16x1x3x3)  u = ConvTranspose<strides=[2,2]>(c, $16x16x2x2)
    d = GlobalAveragePool(u)  e = Flatten(d)  f = Gemm<transB=1>(e, $20x16, $20)  y = MatMul(f, $20x20)"""
ATTENTION = """e = Gather($20x16, x)  m = ReduceMean<axes=[-1]>(e)  c = Sub(e, m)  p = Pow(c, @2@)
    v = ReduceMean<axes=[-1]>(p)  w = Add(v, @0.00001@)  s = Sqrt(w)  n = Div(c, s)  g = Mul(n, $16)  h = Add(g, $16)
    j = MatMul(h, $16x48)  jb = Add(j, $48)  r = Reshape(jb, #0,0,6,8#)  t = Transpose<perm=[0,2,1,3]>(r)
    q, k, u = Split<axis=1>(t)  kt = Transpose<perm=[0,1,3,2]>(k)  l = MatMul(q, kt)  ls = Mul(l, @0.25@)
    a = Softmax<axis=3>(ls)  o = MatMul(a, u)  ot = Transpose<perm=[0,2,1,3]>(o)  size = Shape(e)  z = Reshape(ot, size)
    z1 = Div(z, @1.4142135@)  z2 = Erf(z1)  z3 = Add(z2, @1@)  z4 = Mul(z, z3)  y = Mul(z4, @0.5@)"""

#: For each case: the declared input type, the shape of the example input, and the nodes.
GRAPHS = {
    "convolutions": ("float[1,4,7,6]", (1, 4, 7, 6), """
        y1 = Conv<strides=[2,1], auto_pad="SAME_UPPER">(x, $3x4x3x2, $3)
        a = Conv<group=2, dilations=[2,2], pads=[1,2,0,1]>(x, $4x2x3x3)  y2 = Clip(a, @0@, @6@)
        y3 = ConvTranspose<strides=[2,2], pads=[1,0,1,1], output_padding=[1,0]>(x, $4x2x3x3, $2)
        y4 = ConvTranspose<strides=[2,2], group=4>(x, $4x1x2x2)
        y5 = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        y6 = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(x)
        y7 = BatchNormalization(x, $4, $4, $4, $+4)  y8 = PRelu(x, $4x1x1)  y9 = InstanceNormalization(x, $4, $4)
        y10 = GlobalMaxPool(x)  y11 = LRN<size=3, alpha=0.5>(x)"""),
    "resizing": ("float[1,4,4,4]", (1, 4, 4, 4), """
        y1 = Resize<mode="linear">(x, , , #1,4,7,6#)
        y2 = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , #1,4,7,3#)
        y3 = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , , #1,4,8,6#)
        y4 = Resize<mode="cubic">(x, , , #1,4,6,6#)  y5 = DepthToSpace<blocksize=2>(x)
        y6 = SpaceToDepth<blocksize=2>(x)  y7 = Pad<mode="reflect">(x, #0,0,1,2,0,0,0,1#)
        y8 = Pad(x, #0,0,1,2,0,0,0,1#, @1.5@)"""),
    "elementwise": ("float[3,4]", (3, 4), """
        y1 = LeakyRelu<alpha=0.2>(x)  y2 = Elu<alpha=0.7>(x)  y3 = HardSigmoid(x)  y4 = Softplus(x)  y5 = Tanh(x)
        s = Sigmoid(x)  y6 = Mul(x, s)  y7 = Clip(x, @-0.5@, @0.7@)  y8 = LogSoftmax<axis=1>(x)  y9 = Exp(x)
        a = Exp(x)  y10 = Log(a)  y11 = Pow(a, @1.5@)  g = Greater(x, $4)  y12 = Where(g, x, a)  y13 = Max(x, $4)
        y14 = ReduceSum<keepdims=0>(x, #1#)  y15 = ReduceMax<axes=[0]>(x)
        n = Neg(x)  y16 = ReduceSumSquare<axes=[1]>(n)
        i = ArgMax<axis=1>(x)  y17 = Cast<to=1>(i)  y18, indices = TopK(x, #2#)  y19 = CumSum(x, #1#)"""),
    "movement": ("float[2,3,4]", (2, 3, 4), """
        y1 = Slice(x, #1,-3#, #9,4#, #1,2#, #1,2#)  a, b = Split<axis=2>(x, #1,3#)  y2 = Concat<axis=2>(b, a)
        y3 = Expand(a, #2,2,3,5#)  y4 = Tile(x, #1,2,2#)  y5 = Unsqueeze(x, #0,3#)  y6 = Squeeze(a, #2#)
        y7 = Gather<axis=1>(x, #2,0#)  y8 = Flatten<axis=2>(x)  y9 = Reshape(x, #0,-1,2#)"""),
    "lstm": ("float[5,2,3]", (5, 2, 3), """
        y1, y2, y3 = LSTM<hidden_size=4, direction="bidirectional">(x, $2x16x3, $2x16x4, $2x32, , $2x2x4, $2x2x4)"""),
    "classifier_fp16": ("float[2,3,8,6]", (2, 3, 8, 6), CLASSIFIER),
    "classifier_int8": ("float[2,3,8,6]", (2, 3, 8, 6), CLASSIFIER),
    "classifier_dynamic": ("float[N,3,H,W]", (2, 3, 8, 6), CLASSIFIER),
    "table_int8": ("int32[2,5]", (2, 5), "y1 = Gather($20x32, x)  y2 = Gather<axis=1>($32x20, x)"),
    "table_int4": ("int32[2,5]", (2, 5), "y = Gather($20x32, x)"),
    "table_int12": ("int32[2,5]", (2, 5), "y = Gather($20x32, x)"),
    "table_fse": ("int32[2,5]", (2, 5), "y = Gather($20x64, x)"),
    "packed_int8": ("int32[2,5]", (2, 5), "y1 = Gather($^20x32, x)  y2 = Gather($%20x64, x)"),
    "attention_int8": ("int32[2,5]", (2, 5), ATTENTION),
    "attention_dynamic": ("int32[N,T]", (2, 5), ATTENTION),
}  # fmt: skip

#: Lite 2.0's Python package cannot run most quantized weights, so these cases record their float models' outputs.
FLOAT_REFERENCE_CASES = ("classifier_int8", "attention_int8", "table_int8")

WEIGHT_QUANT_CONFIG = """[common_quant_param]
quant_type=WEIGHT_QUANT
min_quant_weight_size=0
min_quant_weight_channel=1
bit_num="""
CONFIGURATIONS = {
    **{f"int{bits}": f"{WEIGHT_QUANT_CONFIG}{bits}" for bits in (4, 8, 12)},
    "fse": f"{WEIGHT_QUANT_CONFIG}0",
}


def generate_normal(shape):
    return RNG.standard_normal(shape, np.float32)


def build_onnx_model(input_type, nodes):
    weights = []

    def add_initializer(match):
        kind, text = match[0][0], match[0].strip("$+^%#@")
        if kind == "$":
            array = 0.4 * generate_normal([int(size) for size in text.split("x")])
            array = {"+": abs(array) + 0.5, "^": np.sign(array), "%": array * (array > 0.8)}.get(match[0][1], array)
        else:
            array = np.array(text.split(","), np.int64) if kind == "#" else np.array(text, np.float32)
        weights.append(numpy_helper.from_array(array, f"weight{len(weights)}"))
        return weights[-1].name

    nodes = re.sub(r"\$[+^%]?[\dx]+|#.*?#|@.*?@", add_initializer, nodes)
    outputs = ", ".join(f"float[] {name}" for name in re.findall(r"\by\d*\b", nodes))
    model = parser.parse_model(f'<ir_version: 7, opset_import: ["": 13]> g ({input_type} x) => ({outputs}) {{{nodes}}}')
    model.graph.initializer.extend(weights)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
        if node.op_type.startswith("Conv"):  # Lite has no defaults for these
            kernel_shape = next(weight.dims[2:] for weight in weights if weight.name == node.input[1])
            ones, declared = [1] * len(kernel_shape), {attribute.name for attribute in node.attribute}
            defaults = {"kernel_shape": kernel_shape, "strides": ones, "dilations": ones}
            node.attribute.extend(helper.make_attribute(*item) for item in defaults.items() if item[0] not in declared)
    return model


def convert_to_ms(source, target):
    """Convert the model `source` to `target`, whose name suffix selects the weight format."""
    converter = lite.Converter()
    converter.save_type = lite.ModelType.MINDIR_LITE
    converter.weight_fp16 = target.stem.endswith("fp16")
    config = target.with_suffix(".cfg")
    config.write_text(CONFIGURATIONS.get(target.stem.rpartition("_")[2], ""))
    kind = getattr(lite.FmkType, source.suffix[1:].upper())
    options = {"config_file": str(config)} if config.read_text() else {}
    converter.convert(kind, str(source), str(target.with_suffix("")), **options)


def run_lite(path, arrays):
    """Run the model at `path` on `arrays`, which are replaced in place if the converter made an input channels-last."""
    model, context = lite.Model(), lite.Context()
    context.target = ["cpu"]
    context.cpu.thread_num = 1  # with more threads, some kernels skip parts of small tensors
    model.build_from_file(str(path), lite.ModelType.MINDIR_LITE, context)
    inputs = model.get_inputs()
    for index, tensor in enumerate(inputs):
        if any(declared > 0 and declared != arrays[index].shape[axis] for axis, declared in enumerate(tensor.shape)):
            arrays[index] = np.ascontiguousarray(np.moveaxis(arrays[index], 1, -1))
    if any(-1 in tensor.shape for tensor in inputs):
        model.resize(inputs, [list(array.shape) for array in arrays])
    copies = [array.copy() for array in arrays]  # Lite may overwrite its inputs
    for index, tensor in enumerate(inputs):
        tensor.set_data_from_numpy(copies[index])
    return [tensor.get_data_to_numpy().copy() for tensor in model.predict(inputs)]


def record_case(case_path, directory):
    name = case_path.name.partition(".")[0]
    path = reference = directory / f"{name}.ms"
    if name in GRAPHS:
        input_type, shape, nodes = GRAPHS[name]
        source = directory / "source.onnx"
        source.write_bytes(build_onnx_model(input_type, nodes).SerializeToString())
        arrays = [RNG.integers(0, 20, shape, np.int32) if "int" in input_type else generate_normal(shape)]
        convert_to_ms(source, path)
        if name in FLOAT_REFERENCE_CASES:
            reference = directory / "floats.ms"
            convert_to_ms(source, reference)
    else:
        case_arrays = np.load(case_path)
        path.write_bytes(case_arrays["model"].tobytes())
        arrays = [case_arrays[key] for key in case_arrays if key.startswith("in")]
    outputs = run_lite(reference, arrays)
    named = {f"{prefix}{n}": x for prefix, group in (("in", arrays), ("out", outputs)) for n, x in enumerate(group)}
    np.savez_compressed(case_path, model=np.fromfile(path, np.uint8), **named)


if __name__ == "__main__":
    for case_path in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            record_case(Path(case_path), Path(directory))
