"""The cases of sweep.py: single operators and short chains, with dimensions that are not multiples of a tile size."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import numpy_helper, parser

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """A benchmark model. `body` is in ONNX's text syntax, and its last statement's results are the outputs.

    In `inputs` and `constants`, a shape stands for random floats. `dynamic_axes` applies to the first input.
    """

    name: str
    body: str
    inputs: dict[str, Shape | np.ndarray]
    constants: dict[str, Shape | np.ndarray] = field(default_factory=dict)
    dynamic_axes: tuple[int, ...] = ()
    #: The maximum relative L2 distance from ONNX Runtime's result.
    tolerance: float = 1e-4

    def build_model(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        random = np.random.default_rng(0)

        def create_array(spec: Shape | np.ndarray, std: float) -> np.ndarray:
            return random.standard_normal(spec, np.float32) * std if isinstance(spec, tuple) else spec

        feed = {name: create_array(spec, 1.0) for name, spec in self.inputs.items()}
        nodes = [parser.parse_node(statement) for statement in self.body.split(";")]
        graph = onnx.helper.make_graph(
            nodes,
            "case",
            [
                onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in feed.items()
            ],
            [onnx.helper.make_empty_tensor_value_info(name) for name in nodes[-1].output],
            [numpy_helper.from_array(create_array(spec, 0.1), name) for name, spec in self.constants.items()],
        )
        for axis in self.dynamic_axes:
            graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
        return onnx.shape_inference.infer_shapes(model), feed


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def create_case(shape: Shape, name: str, body: str, **constants: Shape | np.ndarray) -> Case:
    """Return the case `name` whose `body` has one input, ``x``, of `shape`, and the initializers `constants`."""
    return Case(f"{name}/{format_shape(shape)}", body, {"x": shape}, constants)


def pack_int64(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def generate_indices(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(limit, size=shape)


SMALL_SHAPE, LARGE_SHAPE = (7, 33, 65), (61, 129, 255)
SMALL_IMAGE, LARGE_IMAGE = (1, 19, 15, 17), (2, 67, 113, 111)


def generate_elementwise_cases() -> Iterator[Case]:
    for operator in ("Sigmoid", "Tanh", "Gelu"):
        yield create_case(LARGE_SHAPE, operator.lower(), f"y = {operator}(x)")
    for operator in ("Log", "Sin", "Softplus", "Mish", "HardSwish", "Atan"):
        yield create_case(LARGE_SHAPE, operator.lower(), f"a = Abs(x); y = {operator}(a)")
    yield create_case(LARGE_SHAPE, "pow", "a = Abs(x); y = Pow(a, e)", e=np.array(1.7, np.float32))
    yield create_case((200003, 3), "add-short-rows", "y = Add(x, b)", b=(3,))
    yield create_case((100003, 7), "add-short-rows", "y = Add(x, b)", b=(7,))
    yield create_case(LARGE_SHAPE, "cast-int64", "y = Cast<to=7>(x)")
    yield Case("mod/500009", "y = Mod(i, n)", {"i": generate_indices(10**6, 500009)}, {"n": np.array(97)})
    for shape in (SMALL_SHAPE, LARGE_SHAPE):
        yield Case(f"add-broadcast/{format_shape(shape)}", "y = Add(x, z)", {"x": shape, "z": (shape[1], 1)})
        yield create_case(
            shape, "chain", "a = Abs(x); s = Sqrt(a); n = Neg(s); e = Exp(n); c = Less(x, e); y = Where(c, x, e)"
        )


def generate_scale_cases() -> Iterator[Case]:
    activations = {"none": "Identity(s)", "relu": "Relu(s)", "relu6": "Clip(s, low, high)"}
    bounds = {"low": np.array(0, np.float32), "high": np.array(6, np.float32)}
    for shape in (SMALL_SHAPE, LARGE_SHAPE):
        for axis, axis_name in enumerate(("first", "middle", "last")):
            broadcast_shape = (shape[axis], *[1] * (2 - axis))
            for name, activation in activations.items():
                body = f"m = Mul(x, factor); s = Add(m, offset); y = {activation}"
                yield create_case(
                    shape, f"scale-{name}-{axis_name}", body, factor=broadcast_shape, offset=broadcast_shape, **bounds
                )


def generate_reduction_cases() -> Iterator[Case]:
    for axis in range(3):
        for shape in (SMALL_SHAPE, LARGE_SHAPE):
            yield create_case(shape, f"reduce-sum-axis{axis}", "y = ReduceSum(x, axes)", axes=pack_int64(axis))
        yield create_case(LARGE_SHAPE, f"reduce-max-axis{axis}", "y = ReduceMax(x, axes)", axes=pack_int64(axis))
        yield create_case(LARGE_SHAPE, f"argmax-axis{axis}", f"y = ArgMax<axis={axis}>(x)")
        yield create_case(LARGE_SHAPE, f"cumsum-axis{axis}", "y = CumSum(x, axis)", axis=np.array(axis))
    yield create_case(LARGE_SHAPE, "reduce-l2-all", "y = ReduceL2(x)")
    yield create_case(LARGE_SHAPE, "reduce-mean-axes02", "y = ReduceMean(x, axes)", axes=pack_int64(0, 2))
    yield create_case((200003, 3), "reduce-sum-axis1", "y = ReduceSum(x, axes)", axes=pack_int64(1))
    yield create_case((200003, 3), "reduce-sum-axis0", "y = ReduceSum(x, axes)", axes=pack_int64(0))
    yield create_case((50021, 10), "argmax-axis1", "y = ArgMax<axis=1>(x)")
    yield create_case((1000003,), "cumsum-axis0", "y = CumSum(x, axis)", axis=np.array(0))
    yield create_case((1, 50257), "argmax-axis1", "y = ArgMax<axis=1>(x)")
    for shape, k in (
        ((1, 1001), 5),
        ((1, 50257), 40),
        ((257, 1001), 5),
        ((33, 1001), 500),
        ((1, 25201), 300),
        ((1, 20011), 20011),
        ((4099, 8), 2),
    ):
        yield create_case(shape, f"topk-{k}", "y, positions = TopK(x, k)", k=pack_int64(k))


def generate_normalization_cases() -> Iterator[Case]:
    for shape in (SMALL_SHAPE, LARGE_SHAPE):
        for axis in (1, 2):
            yield create_case(shape, f"softmax-axis{axis}", f"y = Softmax<axis={axis}>(x)")
        row = shape[-1:]
        yield create_case(shape, "layer-norm", "y = LayerNormalization(x, g, b)", g=row, b=row)
        rms = "q = Mul(x, x); m = ReduceMean(q, axes); e = Add(m, eps); r = Sqrt(e); n = Div(x, r); y = Mul(n, g)"
        yield create_case(shape, "rms-norm", rms, axes=pack_int64(-1), eps=np.array(1e-6, np.float32), g=row)
    for shape, axis in (((50021, 2), 1), ((20011, 10), 1), ((1, 21, 129, 127), 1), ((1, 4, 16, 8401), 2)):
        yield create_case(shape, f"softmax-axis{axis}", f"y = Softmax<axis={axis}>(x)")
    yield create_case((1, 67, 57, 55), "local-response-norm", "y = LRN<size=5>(x)")
    yield create_case((1, 50257), "log-softmax", "y = LogSoftmax(x)")
    yield create_case(LARGE_IMAGE, "instance-norm", "y = InstanceNormalization(x, g, b)", g=(67,), b=(67,))
    yield create_case((2, 66, 57, 55), "group-norm", "y = GroupNormalization<num_groups=6>(x, g, b)", g=(66,), b=(66,))


def generate_data_movement_cases() -> Iterator[Case]:
    for shape, order in (
        (SMALL_SHAPE, [0, 2, 1]), (LARGE_SHAPE, [0, 2, 1]), (LARGE_SHAPE, [1, 0, 2]), (LARGE_SHAPE, [2, 1, 0]),
        ((1023, 1025), [1, 0]), (LARGE_IMAGE, [0, 2, 3, 1]), ((1, 481, 641, 3), [0, 3, 1, 2]),
    ):  # fmt: skip
        yield create_case(shape, f"transpose-{''.join(map(str, order))}", f"y = Transpose<perm={order}>(x)")
    for axis in range(3):
        inputs = {"x": LARGE_SHAPE, "i": generate_indices(LARGE_SHAPE[axis], 77)}
        yield Case(f"gather-axis{axis}/{format_shape(LARGE_SHAPE)}", f"y = Gather<axis={axis}>(x, i)", inputs)
        yield Case(
            f"concat-axis{axis}/{format_shape(LARGE_SHAPE)}",
            f"y = Concat<axis={axis}>(x, z)",
            {"x": LARGE_SHAPE, "z": LARGE_SHAPE},
        )
    yield Case(
        f"concat-axis2/{format_shape(SMALL_SHAPE)}", "y = Concat<axis=2>(x, z, x)", {"x": SMALL_SHAPE, "z": SMALL_SHAPE}
    )
    yield Case(
        "gather-embedding/131x385", "y = Gather(w, i)", {"i": generate_indices(10007, 1, 131)}, {"w": (10007, 385)}
    )
    inputs = {"x": LARGE_SHAPE, "i": generate_indices(255, 61, 129, 31)}
    yield Case(f"gather-elements/{format_shape(LARGE_SHAPE)}", "y = GatherElements<axis=2>(x, i)", inputs)
    yield create_case(
        LARGE_SHAPE,
        "slice-step2",
        "y = Slice(x, a, b, axes, s)",
        a=pack_int64(1),
        b=pack_int64(255),
        axes=pack_int64(2),
        s=pack_int64(2),
    )
    for shape, mode in ((SMALL_IMAGE, "constant"), *((LARGE_IMAGE, mode) for mode in ("constant", "reflect", "edge"))):
        yield create_case(
            shape, f"pad-{mode}", f'y = Pad<mode="{mode}">(x, pads)', pads=pack_int64(0, 0, 1, 2, 0, 0, 3, 1)
        )


def generate_resampling_cases() -> Iterator[Case]:
    for shape, mode, factor in (
        (SMALL_IMAGE, "nearest", 2), ((1, 67, 57, 55), "nearest", 2), (SMALL_IMAGE, "linear", 2),
        ((1, 67, 57, 55), "linear", 2), ((1, 3, 481, 641), "linear", 0.37), ((1, 3, 113, 111), "cubic", 1.5),
    ):  # fmt: skip
        body = f'y = Resize<mode="{mode}">(x, "", scales)'
        yield create_case(shape, f"resize-{mode}-{factor}", body, scales=np.float32([1, 1, factor, factor]))
    window = "kernel_shape=[3,3], pads=[1,1,1,1]"
    for shape in (SMALL_IMAGE, LARGE_IMAGE):
        yield create_case(shape, "pool-max-3s2", f"y = MaxPool<{window}, strides=[2,2]>(x)")
        yield create_case(shape, "pool-average-3", f"y = AveragePool<{window}>(x)")
        yield create_case(shape, "pool-global", "y = GlobalAveragePool(x)")
    yield create_case(LARGE_IMAGE, "pool-max-2s2", "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)")
    yield create_case((1, 257, 21, 19), "pool-max-5", "y = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)")
    yield create_case((1, 257, 21, 19), "pool-max-13", "y = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)")
    yield create_case(LARGE_IMAGE, "pool-average-8s8", "y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)")
    yield create_case((1, 2049, 7, 7), "pool-global", "y = GlobalAveragePool(x)")
    yield create_case((1, 17, 15, 29, 27), "pool-max-3d", "y = MaxPool<kernel_shape=[3,3,3], strides=[2,2,2]>(x)")


def generate_rearrangement_cases() -> Iterator[Case]:
    image, split_sizes = (1, 68, 58, 54), pack_int64(100, 155)
    for mode in ("DCR", "CRD"):
        yield create_case(image, f"depth-to-space-{mode}", f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)')
    yield create_case(image, "space-to-depth", "y = SpaceToDepth<blocksize=2>(x)")
    yield create_case((129, 257, 3), "tile", "y = Tile(x, counts)", counts=pack_int64(2, 1, 3))
    yield create_case((129, 1, 255), "expand", "y = Expand(x, sizes)", sizes=pack_int64(129, 33, 255))
    yield create_case(LARGE_SHAPE, "split", "y, z = Split<axis=2>(x, sizes)", sizes=split_sizes)
    yield Case("stack/200003", "y = Concat<axis=1>(x, z, x)", {"x": (200003, 1), "z": (200003, 1)})
    yield create_case((9, 255, 257), "trilu", "y = Trilu(x)")
    yield Case(
        "one-hot/2003x101", "y = OneHot(i, n, v)", {"i": generate_indices(101, 2003)}, {"n": np.array(101), "v": (2,)}
    )
    yield Case("gather-nd/1001x255", "y = GatherND(x, i)", {"x": LARGE_SHAPE, "i": generate_indices(61, 1001, 2)})
    rows = {"x": (2003, 255), "i": np.arange(0, 2003, 3)[:, None], "u": (668, 255)}
    yield Case("scatter-nd/2003x255", "y = ScatterND(x, i, u)", rows)
    scatter_inputs = {"x": (257, 1001), "i": generate_indices(1001, 257, 99), "u": (257, 99)}
    yield Case("scatter-elements/257x1001", 'y = ScatterElements<axis=1, reduction="add">(x, i, u)', scatter_inputs)
    yield Case("non-zero/513x511", "y = NonZero(i)", {"i": generate_indices(2, 513, 511) > 0})
    yield Case("grid-sample/1x19x113x111", "y = GridSample(x, g)", {"x": (1, 19, 113, 111), "g": (1, 113, 111, 2)})


def create_conv_case(name: str, x: Shape, w: Shape, stride: int = 1, dilation: int = 1) -> Case:
    rank, pads = len(x) - 2, [dilation * (size // 2) for size in w[2:]] * 2
    attributes = f"strides={[stride] * rank}, dilations={[dilation] * rank}, pads={pads}, group={x[1] // w[1]}"
    return create_case(
        x, f"conv-{name}-{format_shape(w)}", f"c = Conv<{attributes}>(x, w, b); y = Relu(c)", w=w, b=w[:1]
    )


def generate_convolution_cases() -> Iterator[Case]:
    image = (1, 67, 57, 55)
    yield create_conv_case("dense", SMALL_IMAGE, (21, 19, 3, 3))
    yield create_conv_case("dense", image, (69, 67, 3, 3))
    yield create_conv_case("dense", (1, 259, 7, 9), (261, 259, 3, 3))
    yield create_conv_case("pointwise", image, (131, 67, 1, 1))
    yield create_conv_case("strided", image, (69, 67, 3, 3), stride=2)
    yield create_conv_case("stem", (1, 3, 225, 223), (33, 3, 7, 7), stride=2)
    yield create_conv_case("to-image", image, (3, 67, 3, 3))
    to_wave = "h = Conv(x, w); c = Conv<pads=[3,3]>(h, v); y = Tanh(c)"
    yield create_case((1, 9, 50001), "conv-to-wave", to_wave, w=(32, 9, 1), v=(1, 32, 7))
    yield create_conv_case("dilated", image, (69, 67, 3, 3), dilation=3)
    yield create_conv_case("grouped", (1, 132, 29, 27), (132, 4, 3, 3))
    yield create_conv_case("grouped", (1, 66, 57, 55), (70, 33, 3, 3))
    yield create_conv_case("depthwise", SMALL_IMAGE, (19, 1, 3, 3))
    yield create_conv_case("depthwise", image, (67, 1, 3, 3))
    yield create_conv_case("depthwise", (1, 195, 29, 27), (195, 1, 7, 7))
    yield create_conv_case("depthwise-strided", image, (67, 1, 5, 5), stride=2)
    yield create_conv_case("1d", (1, 67, 2001), (69, 67, 5))
    yield create_conv_case("1d-dilated", (1, 33, 4001), (33, 33, 7), dilation=5)
    yield create_conv_case("1d-depthwise", (1, 257, 501), (257, 1, 31))
    yield create_conv_case("3d", (1, 17, 11, 29, 27), (35, 17, 3, 3, 3))
    for x, w, stride in ((image, (67, 33, 2, 2), 2), (image, (67, 33, 4, 4), 2), ((1, 129, 251), (129, 65, 16), 8)):
        body = f"y = ConvTranspose<strides={[stride] * (len(x) - 2)}>(x, w)"
        yield create_case(x, f"conv-transposed-{format_shape(w)}", body, w=w)


def generate_matmul_cases() -> Iterator[Case]:
    for rows, depth, columns in (
        (7, 33, 65), (131, 769, 771), (509, 511, 513), (1, 2049, 2047), (3, 2049, 2047), (4099, 513, 1),
        (4099, 513, 5), (2053, 7, 515), (9, 20011, 11),
    ):  # fmt: skip
        yield create_case((rows, depth), f"matmul-weights-{columns}", "y = MatMul(x, w)", w=(depth, columns))
    for a, b in (
        ((509, 511), (511, 513)), ((1, 2049), (2049, 1023)), ((13, 131, 65), (13, 65, 131)),
        ((1001, 5, 7), (1001, 7, 3)), ((13, 1, 65), (13, 65, 1025)),
    ):  # fmt: skip
        yield Case(f"matmul-inputs/{format_shape(a)}@{format_shape(b)}", "y = MatMul(a, b)", {"a": a, "b": b})
    mlp = "h = Gemm<transB=1>(x, up, b); g = Gelu(h); o = MatMul(g, down); y = Add(o, x)"
    yield create_case((131, 385), "matmul-mlp", mlp, up=(1537, 385), b=(1537,), down=(1537, 385))
    attention = "t = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, t); p = Softmax(s); y = MatMul(p, v)"
    for shape in ((1, 3, 17, 33), (1, 5, 517, 65)):
        yield Case(f"attention/{format_shape(shape)}", attention, dict.fromkeys("qkv", shape))


def generate_recurrent_cases() -> Iterator[Case]:
    for operator, gates, shape, hidden, directions in (
        ("LSTM", 4, (17, 1, 33), 35, 1), ("LSTM", 4, (101, 1, 129), 257, 1), ("LSTM", 4, (51, 9, 129), 131, 2),
        ("GRU", 3, (51, 9, 129), 131, 1),
    ):  # fmt: skip
        direction = ("forward", "bidirectional")[directions - 1]
        body = f'y = {operator}<hidden_size={hidden}, direction="{direction}">(x, w, r)'
        w, r = ((directions, gates * hidden, depth) for depth in (shape[2], hidden))
        yield create_case(shape, f"{operator.lower()}-{direction}-{hidden}", body, w=w, r=r)


def generate_large_transform_cases() -> Iterator[Case]:
    for shape in ((1, 16000, 1), (1, 16001, 1), (1, 160001, 1), (3001, 400, 1), (257, 1021, 1), (100003, 8, 1)):
        # ONNX Runtime's own error grows in proportion to a length that is not a power of two.
        case = replace(create_case(shape, "dft", "y = DFT<onesided=1>(x)"), tolerance=1e-4 + shape[1] * 2e-7)
        yield from (case, replace(case, name=f"dynamic-{case.name}", dynamic_axes=(1,)))
    yield create_case((1, 262144, 2), "inverse-dft", "y = DFT<inverse=1>(x)")
    yield create_case((8, 256, 256, 1), "dft-2d", 'r = DFT(x); y = DFT(r, "", axis)', axis=np.array(1))
    for length in (400, 4096):
        body = "y = STFT(x, step, window)"
        yield create_case((1, 480000, 1), f"stft-{length}", body, step=np.array(length // 4), window=(length,))
    sizes = {"bands": np.array(1280), "length": np.array(20480), "rate": np.array(48000)}
    edges = {"low": np.array(20, np.float32), "high": np.array(20000, np.float32)}
    yield Case("mel-matrix/10241x1280", "y = MelWeightMatrix(bands, length, rate, low, high)", sizes | edges)


def create_boxes(count: int, image_size: float, min_size: float, max_size: float) -> np.ndarray:
    random = np.random.default_rng(2)
    sizes = random.uniform(min_size, max_size, (count, 2))
    corners = random.uniform(0, image_size - sizes)
    return np.float32(np.concatenate([corners, corners + sizes], 1))


def generate_large_detection_cases() -> Iterator[Case]:
    for box_count, class_count, limit, score_threshold in (
        (200000, 1, 100, None), (200000, 1, 5000, None), (200000, 1, 200000, 2.0), (20000, 1, 20000, None),
        (25200, 80, 100, None), (25200, 80, 100, 3.0), (25200, 80, 2**40, 2.5),
    ):  # fmt: skip
        constants = {"limit": pack_int64(limit), "iou": np.float32([0.5])}
        constants |= {} if score_threshold is None else {"score": np.float32([score_threshold])}
        inputs = {"boxes": create_boxes(box_count, 640, 20, 200)[None], "scores": (1, class_count, box_count)}
        body = f"y = NonMaxSuppression(boxes, scores, {', '.join(constants)})"
        yield Case(f"nms-{limit}-above-{score_threshold}/{class_count}x{box_count}", body, inputs, constants)
    image = (1, 64, 200, 200)
    regions = np.concatenate([create_boxes(999, 200, 4, 20), np.float32([[0, 0, 199, 199]])])
    for sampling_ratio in (0, 2):
        body = f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={sampling_ratio}>(x, r, i)"
        yield Case(f"roi-align-{sampling_ratio}/1000", body, {"x": image, "r": regions, "i": generate_indices(1, 1000)})
    inputs = {"x": image, "r": np.pad(regions, ((0, 0), (1, 0)))}
    yield Case("roi-max-pool/1000", "y = MaxRoiPool<pooled_shape=[7,7]>(x, r)", inputs)


def generate_large_window_cases() -> Iterator[Case]:
    for shape, mode, antialias, factor in (
        ((1, 3, 2160, 3840), "linear", 1, 0.1), ((1, 3, 2160, 3840), "cubic", 1, 0.1),
        ((1, 3, 2160, 3840), "cubic", 0, 0.1), ((1, 3, 224, 224), "cubic", 1, 7.5), ((1, 3, 224, 224), "linear", 0, 10),
    ):  # fmt: skip
        body = f'y = Resize<mode="{mode}", antialias={antialias}>(x, "", scales)'
        yield create_case(
            shape, f"resize-{mode}-antialias{antialias}-{factor}", body, scales=np.float32([1, 1, factor, factor])
        )
    image, window = (1, 16, 256, 256), "kernel_shape=[31,31], pads=[15,15,15,15]"
    yield create_case(image, "pool-max-31", f"y = MaxPool<{window}>(x)")
    yield create_case((1, 4, 128, 128), "pool-max-indices-31", f"y, i = MaxPool<{window}>(x)")
    yield create_case(image, "pool-average-31", f"y = AveragePool<{window}>(x)")
    yield create_case((1, 4, 48000), "pool-average-1001", "y = AveragePool<kernel_shape=[1001], pads=[500,500]>(x)")
    yield create_case((1, 4, 48000), "pool-max-1001", "y = MaxPool<kernel_shape=[1001]>(x)")
    yield create_case((1, 640, 57, 55), "local-response-norm-51", "y = LRN<size=51>(x)")
    tiles = "kernel_shape=[2,2], strides=[2,2]"
    yield create_case((1, 64, 360, 480), "unpool", f"p, i = MaxPool<{tiles}>(x); y = MaxUnpool<{tiles}>(p, i)")
    for side, step in ((3, 1), (16, 16)):
        shape = (1, 32 * side**2, ((256 - side) // step + 1) ** 2)
        body = f"y = Col2Im<strides=[{step},{step}]>(x, image, block)"
        yield create_case(shape, "col2im", body, image=pack_int64(256, 256), block=pack_int64(side, side))
    for x, w, attributes in (
        ((1, 21, 32, 32), (21, 21, 64, 64), "strides=[32,32]"),
        ((1, 1026, 1000), (1026, 1, 1024), "strides=[256]"),
        ((1, 32, 64, 64), (32, 32, 3, 3), "strides=[2,2], dilations=[12,12]"),
        ((1, 32, 64, 64), (32, 32, 3, 3), "strides=[2,2], dilations=[13,13]"),
        ((1, 128, 32, 32), (128, 128, 2, 2), "strides=[8,8]"),
        ((1, 128, 64, 64), (128, 64, 3, 3), "strides=[2,2]"),
    ):
        name = f"conv-transposed-{format_shape(w)}-{attributes.replace(' ', '')}"
        yield create_case(x, name, f"y = ConvTranspose<{attributes}>(x, w)", w=w)


def generate_large_selection_cases() -> Iterator[Case]:
    for k in (10, 10000, 1000003):
        yield create_case((1, 1000003), f"topk-{k}", "y, positions = TopK(x, k)", k=pack_int64(k))
    yield Case(
        "topk-ascending-1000/1000003",
        "y, p = TopK(x, k)",
        {"x": np.arange(1000003.0, dtype="f4")},
        {"k": pack_int64(1000)},
    )
    yield Case("unique/1000003", "y, first, inverse, counts = Unique(i)", {"i": generate_indices(1000, 1000003)})
    yield Case("unique-rows/2003x1001", "y = Unique<axis=0>(i)", {"i": generate_indices(1000, 2003, 1001)})
    yield Case("compress/4000037", "y = Compress(x, c)", {"x": (4000037,), "c": generate_indices(100, 4000037) == 0})
    yield Case("non-zero-sparse/2003x2001", "y = NonZero(c)", {"c": generate_indices(1000, 2003, 2001) == 0})
    yield Case(
        "one-hot/503x30011",
        "y = OneHot(i, n, v)",
        {"i": generate_indices(30011, 503)},
        {"n": np.array(30011), "v": (2,)},
    )
    edges = {"x": (10007, 64), "i": generate_indices(10007, 200003, 1), "u": (200003, 64)}
    # On several threads, ONNX Runtime's sums for repeated indices differ from NumPy's by about 5e-3.
    yield Case("segment-sum/200003x64", 'y = ScatterND<reduction="add">(x, i, u)', edges, tolerance=0.02)
    edges = edges | {"i": edges["i"].repeat(64, 1)}
    yield Case("scatter-elements/200003x64", 'y = ScatterElements<reduction="add">(x, i, u)', edges)
    case = create_case((10000019,), "cumsum", "y = CumSum<reverse=1, exclusive=1>(x, axis)", axis=np.array(0))
    yield replace(case, tolerance=1e-3)  # ONNX Runtime accumulates in float32
    # Random numbers differ between runtimes, so only the mean of the samples is compared.
    body = "s = Multinomial<sample_size=10000>(x); f = Cast<to=1>(s); y = ReduceMean(f)"
    yield replace(create_case((4, 50257), "multinomial-10000", body), tolerance=0.02)


def generate_large_algebra_cases() -> Iterator[Case]:
    for count, size in ((1, 500), (100, 50), (100003, 3)):
        noise = np.random.default_rng(3).standard_normal((count, size, size)) / size
        yield Case(f"det/{count}x{size}x{size}", "y = Det(x)", {"x": np.float32(np.eye(size) + noise)})
    for equation, shapes in (
        ("ij,jk,k->i", [(1001, 1001), (1001, 1001), (1001,)]),
        ("bi,bj,oij->bo", [(257, 257), (257, 257), (3, 257, 257)]),
        ("ij,kl,jk->il", [(65, 65)] * 3),
        ("bi,bi->b", [(100003, 65)] * 2),
    ):
        inputs = dict(zip("xzw", shapes, strict=False))
        yield Case(f"einsum-{equation}", f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs)
    signature = "(int64 i, bool c, seq(float[1024]) s) => (bool d, seq(float[1024]) t)"
    step = "{ d = Identity(c) f = Cast<to=1>(i) v = Mul(x, f) t = SequenceInsert(s, v) }"
    loop = f'all = Loop<body = step {signature} {step}>(n, "", e)'
    body = f"e = SequenceEmpty(); {loop}; y = ConcatFromSequence<axis=0>(all)"
    yield Case("sequence-append/2000x1024", body, {"x": (1024,), "n": np.array(2000)})
    signature = "(int64 i, bool c, float[1024] s) => (bool d, float[1024] t)"
    step = "{ d = Identity(c) v = SequenceAt(rows, i) t = Add(s, v) }"
    body = f'rows = SplitToSequence<keepdims=0>(x); y = Loop<body = step {signature} {step}>(n, "", z)'
    yield Case("sequence-at/1000x1024", body, {"x": (1000, 1024), "z": (1024,), "n": np.array(1000)})
    inputs, weights = {"x": (2000, 2, 64), "n": np.int32([200, 100])}, dict.fromkeys("wr", (1, 256, 64))
    yield Case("lstm-padded/2000x2x64", 'y = LSTM<hidden_size=64>(x, w, r, "", n)', inputs, weights)


def generate_large_cases() -> Iterator[Case]:
    """Yield operators at ten or more times their usual size, which exposes decompositions of excess complexity."""
    for family in (
        generate_large_transform_cases, generate_large_detection_cases, generate_large_window_cases,
        generate_large_selection_cases, generate_large_algebra_cases,
    ):  # fmt: skip
        yield from (replace(case, name=f"large-{case.name}") for case in family())


FAMILIES = (
    generate_elementwise_cases,
    generate_scale_cases,
    generate_reduction_cases,
    generate_normalization_cases,
    generate_data_movement_cases,
    generate_rearrangement_cases,
    generate_resampling_cases,
    generate_convolution_cases,
    generate_matmul_cases,
    generate_recurrent_cases,
    generate_large_cases,
)
CASES = [case for family in FAMILIES for case in family()]
