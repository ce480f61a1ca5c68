"""A script that records test cases with MindSpore: each is an ``.npz`` of a model, its inputs and its outputs.

Run it where `mindspore` is installed: ``python export_mindir.py models/NAME.RELEASE.mindir.npz ...``.
"""

import sys
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

RNG = np.random.default_rng(0)


def generate_normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


class ParallelLayers(nn.Cell):
    """A cell that applies each of `layers` to the same input."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x):
        results = ()
        for layer in self.layers:
            results += (layer(x),)
        return results


def build_convolutions():
    return ParallelLayers(
        nn.Conv2d(4, 3, (3, 2), stride=2, has_bias=True),
        nn.Conv2d(4, 4, 3, pad_mode="pad", padding=(1, 0, 2, 1), dilation=2, group=2),
        nn.SequentialCell(nn.Conv2d(4, 4, 3, pad_mode="valid", group=4), nn.BatchNorm2d(4), nn.ReLU6()),
        nn.Conv2dTranspose(4, 2, 3, stride=2, has_bias=True),
        nn.Conv2dTranspose(4, 2, (2, 3), stride=2, pad_mode="pad", padding=(0, 1, 1, 0)),
        nn.Conv2dTranspose(4, 2, 2, stride=2, pad_mode="valid"),
        nn.MaxPool2d(3, 2, "same"),
        nn.AvgPool2d(3, 2, "same"),
        nn.AvgPool2d(2, 2),
        nn.PReLU(4),
    ), [generate_normal(1, 4, 7, 6)]


def build_window_layers():
    return ParallelLayers(
        nn.MaxPool2d(3, 2, "pad", padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, "pad", padding=1),
        nn.AvgPool2d(3, 2, "pad", padding=1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.GroupNorm(2, 4),
        nn.PixelShuffle(2),
        nn.ReflectionPad2d((1, 2, 0, 1)),
        nn.ZeroPad2d((1, 0, 2, 1)),
        nn.ReplicationPad2d((1, 0, 2, 1)),
    ), [generate_normal(1, 4, 8, 6)]


def build_1d_layers():
    return ParallelLayers(
        nn.Conv1d(3, 2, 3, stride=2, has_bias=True),
        nn.Conv1dTranspose(3, 2, 4, stride=2),
        nn.MaxPool1d(2, 2),
        nn.AvgPool1d(2, 2),
        nn.BatchNorm1d(3),
    ), [generate_normal(2, 3, 9)]


def build_3d_layers():
    return ParallelLayers(
        nn.Conv3d(2, 2, 2, has_bias=True),
        nn.Conv3dTranspose(2, 1, 3, 2),
        nn.Conv3dTranspose(2, 1, 3, 2, "pad", 1, output_padding=1),
        nn.MaxPool3d(2, 2),
        nn.BatchNorm3d(2),
    ), [generate_normal(1, 2, 3, 4, 4)]


def build_activations():
    names = "ReLU ReLU6 LeakyReLU ELU SeLU CELU Sigmoid HSigmoid HSwish Tanh Hardtanh SiLU Mish GELU FastGelu Softsign"
    layers = [getattr(nn, name)() for name in [*names.split(), "LogSigmoid", "Softmax", "LogSoftmax", "GLU"]]
    return ParallelLayers(*layers, nn.GELU(approximate=False), nn.Dropout(p=0.5)), [3 * generate_normal(2, 6)]


class Resizing(nn.Cell):
    def construct(self, x):
        return (
            ops.interpolate(x, size=(7, 6), mode="nearest"),
            ops.interpolate(x, size=(7, 6), mode="bilinear"),
            ops.interpolate(x, size=(7, 3), mode="bilinear", align_corners=True),
            ops.ResizeNearestNeighbor((6, 8), align_corners=True)(x),
            ops.ResizeBilinearV2()(x, (5, 9)),
            ops.DepthToSpace(2)(x),
            ops.SpaceToDepth(2)(x),
        )


class Arithmetic(nn.Cell):
    def construct(self, x, y):
        size = ops.abs(x) + 0.5
        return (
            (x - y) * 2 / size + ops.sqrt(size) - ops.rsqrt(size) + ops.square(y) + size**1.5,
            ops.exp(-x) + ops.log(size) + ops.sin(x) * ops.cos(y) + ops.erf(x) + ops.reciprocal(size),
            ops.floor(x) + ops.ceil(y) + ops.round(x) + ops.sign(y) + x // size + x % size,
            ops.maximum(x, y) - ops.minimum(x, 0.5) + ops.clamp(x, -0.5, 0.7) + ops.softplus(y),
            ops.where(ops.logical_or(ops.logical_and(x > y, x <= 1), ops.logical_not(y < 0)), x, y),
            ops.masked_fill(x, x >= y, -2.0) + (x != y).astype(ms.float32) + (x == y).astype(ms.float32),
            x.sum(1) + x.mean(1) + x.max(1) + x.min(1) + x.prod(1),
            x.mean(),
            ops.argmax(x, 1),
            ops.cumsum(x, 2),
            ops.L2Normalize(1)(x),
            ops.topk(x, 2)[0],
            ops.max(x, 1)[1],
            ops.matmul(x, y.T) + ops.bmm(x, x.swapaxes(1, 2)),
        )


class Movement(nn.Cell):
    def construct(self, x, indices):
        first, second = ops.split(x, 2, 2)
        return (
            x[1, ::-1, 1:3],
            x[..., None, -1],
            ops.StridedSlice(1, 4, 0, 0, 2)(x, (1, -1, 3), (2, 3, 0), (1, 1, -2)),
            ops.concat((second, first), 1),
            ops.stack(ops.unstack(x, 1), 0),
            ops.split(x, [1, 2], 1)[1],
            ops.slice(x, (0, 1, 1), (-1, 2, 2)),
            ops.tile(x[:1].squeeze(0).expand_dims(1), (1, 2, 2)),
            ops.broadcast_to(x[:, :1], (2, -1, 2, 4)),
            ops.gather(x, indices, 2),
            ops.gather_nd(x, indices % 2),
            ops.gather_elements(x[0, :2], 1, indices),
            ops.one_hot(indices, 4),
            ops.flatten(x) + ops.arange(12).astype(ms.float32),
            ops.tril(x) + ops.triu(ops.ones_like(x), 1) + ops.zeros_like(x) + ops.ones((3, 4)),
            ops.flip(x, (0, 2)),
            ops.pad(x, (1, 2), value=1.5),
        )


class Functions(nn.Cell):
    def construct(self, x, k):
        y = x[0]
        return (
            ops.atan2(x, y) + ops.tan(x) + ops.atan(x) + ops.sinh(x) + ops.cosh(x) + ops.asinh(x) + ops.expm1(x),
            ops.log1p(x * x) + ops.erfc(x) + ops.trunc(x) + ops.fmod(x, y) + ops.lerp(x, y, 0.3),
            ops.logical_xor(ops.isnan(x) | ops.isinf(x) | ops.isfinite(x), x > 0),
            (k & 1) + (k ^ 2) + k // 2 - k**2,
            k / 2 + k * 1.5,
            ops.hardshrink(x) + ops.softshrink(x) + ops.addn([x, x]) + ops.SquaredDifference()(x, y),
            ops.nan_to_num(x / ops.floor(y), 0.0, 5.0, -5.0) + ops.DivNoNan()(x, ops.floor(y)),
            ops.sort(x, 1, True),
            ops.argmin(x, 1),
            ops.cumprod(x, 1) + ops.CumSum(True, True)(x, 1),
            ops.norm(x, dim=1) + ops.std(x, 1),
            ops.all(x > -1, 1) | ops.any(x > 1),
            ops.gather(x, k, 2, 1),
            ops.EmbeddingLookup()(y, k, 1),
            ops.tensor_scatter_update(y, k, y[0, :2]) + ops.tensor_scatter_add(y, k, y[0, :2]),
            ops.scatter_nd(k, y[0, :2], (3, 4)) + ops.tensor_scatter_elements(y, k[:1], y[:1, :2], 0),
            ops.reverse_sequence(x, k[0] + 1, 1),
            ops.masked_select(x, x > 0),
            ops.nonzero(x > 0),
            ops.eye(3, 4) + ops.linspace(0, 1, 4) + y,
            ops.meshgrid(y[:, 0], y[0]),
        )


class Images(nn.Cell):
    def construct(self, x):
        return (
            ops.max_pool2d(x, 3, 2, 1),
            ops.adaptive_max_pool2d(x, (4, 2)),
            ops.adaptive_avg_pool2d(x, (4, 5)),
            ops.interpolate(x, size=(9, 5), mode="bicubic", align_corners=True),
            ops.interpolate(x, size=(9, 5), mode="nearest-exact"),
            ops.interpolate(x[0], size=7, mode="linear"),
            ops.grid_sample(x, ops.tanh(x[..., :2])),
            ops.LRN(2, 1.0, 0.5, 0.75)(x),
            ops.batch_to_space_nd(ops.space_to_batch_nd(x, [2, 2], [[0, 0], [1, 1]]), [2, 2], [[1, 0], [0, 1]]),
            ops.pad(x, (1, 2, 2, 1), mode="circular"),
            ops.channel_shuffle(x, 2),
        )


class Mint(nn.Cell):
    """A cell that covers the separate primitives of the `mint` API."""

    def construct(self, x, k):
        y, functional = x[0], ms.mint.nn.functional
        return (
            ms.mint.add(x, y, alpha=2) - ms.mint.sub(x, y, alpha=3) + ms.mint.div(x, y, rounding_mode="floor"),
            ms.mint.mean(x, 1, True) + ms.mint.sum(x, 2, True) + ms.mint.max(x),
            functional.log_softmax(x, 1) + functional.softplus(x, 2, 1),
            functional.embedding(k, y),
            functional.pad(x, (1, 2), value=1.5),
            functional.interpolate(ms.mint.unsqueeze(x, 1), scale_factor=2.0),
            functional.linear(x, y, y[:, 0]),
            ms.mint.baddbmm(x[:, :, :3], x, ms.mint.transpose(x, 1, 2), beta=2, alpha=3),
            ms.mint.split(x, 3, 2) + ms.mint.split(x, [1, 3], 2) + ms.mint.chunk(x, 2, 1),
            ms.mint.flatten(ms.mint.narrow(x, 1, 1, 2), 1),
            ms.mint.argmax(ms.mint.select(x, 1, 1), 1),
            ms.mint.max(x, 1),
        )


class Ascend(nn.Cell):
    """A cell of primitives that MindSpore can export but has no CPU kernels for. `AscendOnCpu` is its reference."""

    def construct(self, x, image):
        y, functional = x[0], ms.mint.nn.functional
        return (
            functional.layer_norm(x, (4,), y[0], y[1]),
            ops.rms_norm(x, y[0], 0.1)[0],
            functional.gelu(x) + functional.gelu(x, approximate="tanh") + functional.elu(x, 0.5),
            functional.leaky_relu(x, 0.1),
            ms.mint.stack([x, ms.mint.tril(x)], 1),
            ms.mint.index_select(x, 2, ms.mint.argmin(y, 1)),
            ms.mint.topk(x, 2, 1, False)[0],
            ms.mint.addmm(y[0, :3], y, y.T, beta=2) + ms.mint.mm(y, y.T),
            functional.conv2d(image, image[:, :, :3, :2], y[0, :2], 2, 1),
            functional.max_pool2d(image, 3, 2, 1),
            functional.avg_pool2d(image, 3, 2, 1),
            functional.adaptive_avg_pool2d(image, (1, 2)),
            functional.batch_norm(image, y[0], y[1] * y[1], y[2], y[0], eps=0.1),
            functional.interpolate(image, size=(7, 4), mode="bilinear"),
        )


class AscendOnCpu(nn.Cell):
    def construct(self, x, image):
        y = x[0]
        return (
            ops.LayerNorm(-1, -1, 1e-5)(x, y[0], y[1])[0],
            x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 0.1) * y[0],
            ops.gelu(x) + ops.gelu(x, "tanh") + ops.where(x < 0, 0.5 * ops.expm1(x), x),
            ops.maximum(x, 0.1 * x),
            ops.stack([x, ops.tril(x)], 1),
            ops.gather(x, ops.argmin(y, 1), 2),
            ops.sort(x, 1)[0][:, :2],
            2 * y[0, :3] + 2 * ops.matmul(y, y.T),
            ops.conv2d(image, image[:, :, :3, :2], y[0, :2], 2, "pad", 1),
            ops.max_pool2d(image, 3, 2, 1),
            ops.avg_pool2d(image, 3, 2, 1),
            ops.adaptive_avg_pool2d(image, (1, 2)),
            ops.batch_norm(image, y[0], y[1] * y[1], y[2], y[0], eps=0.1),
            ops.interpolate(image, size=(7, 4), mode="bilinear"),
        )


class ShapeArithmetic(nn.Cell):
    def construct(self, x):
        batch, length, _ = x.shape
        return (
            x.reshape(batch * length, -1) / length**0.5 + batch // 2 + length % 2,
            ops.arange(length).astype(ms.float32)[None, :, None] + x * x.size,
            x[:, -1] + ops.tile(x[0, 0], (batch, 1)),
            x[:, : length // 2],
            ops.broadcast_to(x[0, 0], x.shape) if batch > 1 else x + 1,
        )


class Branches(nn.Cell):
    def construct(self, x):
        first, second = (x, x + 1) if x.sum() > 0 else (x * 3, -x)
        if first.max() < 0:
            second = second * second
        return first, second


class Assertion(nn.Cell):
    def construct(self, x):
        if x.shape[0] < 2:
            raise ValueError("too short")
        return x[1:]


class Countdown(nn.Cell):
    def construct(self, x):
        remaining_iterations = x.shape[0]
        while remaining_iterations > 0:
            x, remaining_iterations = ops.tanh(x) + remaining_iterations, remaining_iterations - 1
        return x


class Recurrent(nn.Cell):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def construct(self, x):
        return self.layer(x)


class Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=True)

    def construct(self, tokens):
        x = self.embedding(tokens)
        causal_mask = ops.triu(ops.ones((tokens.shape[1], tokens.shape[1])), 1) > 0
        return self.decoder(x, self.encoder(x), tgt_mask=causal_mask)


class Classifier(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2, 2))
        self.head = nn.Dense(8, 5)

    def construct(self, image):
        x = self.body(image)
        batch, channels, height, width = x.shape
        return self.head(x.reshape(batch, channels, height * width).mean(2)), x[:, 1:, : height - 1]


def generate_tokens(*shape):
    return RNG.integers(0, 10, shape).astype(np.int32)


#: For each case, a function that returns the network, its inputs, and optionally the dynamic export shapes.
NETWORKS = {
    "convolutions": build_convolutions,
    "other_windows": build_window_layers,
    "signals": build_1d_layers,
    "volumes": build_3d_layers,
    "activations": build_activations,
    "resizing": lambda: (Resizing(), [generate_normal(1, 4, 4, 4)]),
    "arithmetic": lambda: (Arithmetic(), [generate_normal(2, 3, 4), generate_normal(3, 4)]),
    "movement": lambda: (Movement(), [generate_normal(2, 3, 4), generate_tokens(2, 2) % 4]),
    "functions": lambda: (Functions(), [generate_normal(2, 3, 4), np.array([[0, 2], [1, 1]], np.int32)]),
    "images": lambda: (Images(), [generate_normal(1, 4, 6, 6)]),
    "mint": lambda: (Mint(), [generate_normal(2, 3, 4), generate_tokens(2, 2) % 3]),
    "ascend": lambda: (Ascend(), [generate_normal(2, 3, 4), generate_normal(2, 4, 5, 6)]),
    "sizes": lambda: (ShapeArithmetic(), [generate_normal(2, 3, 4)], [(None, None, 4)]),
    "branches": lambda: (Branches(), [generate_normal(2, 3)]),
    "assertion": lambda: (Assertion(), [generate_normal(4, 3)], [(None, 3)]),
    "countdown": lambda: (Countdown(), [generate_normal(4, 3)], [(None, 3)]),
    "gru_dynamic": lambda: (Recurrent(nn.GRU(3, 4)), [generate_normal(2, 2, 3)], [(2, None, 3)]),
    "lstm": lambda: (Recurrent(nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)), [generate_normal(2, 5, 3)]),
    "gru": lambda: (Recurrent(nn.GRU(3, 4, bidirectional=True)), [generate_normal(3, 2, 3)]),
    "rnn": lambda: (Recurrent(nn.RNN(3, 4)), [generate_normal(5, 2, 3)]),
    "transformer": lambda: (Transformer(), [generate_tokens(2, 5)]),
    "classifier": lambda: (Classifier(), [generate_normal(2, 3, 12, 10)]),
    "classifier_fp16": lambda: (Classifier().to_float(ms.float16), [generate_normal(2, 3, 12, 10)]),
    "classifier_dynamic": lambda: (Classifier(), [generate_normal(2, 3, 12, 10)], [(None, 3, None, None)]),
    "transformer_dynamic": lambda: (Transformer(), [generate_tokens(2, 5)], [(None, None)]),
    "lstm_dynamic": lambda: (Recurrent(nn.LSTM(3, 4)), [generate_normal(5, 2, 3)], [(None, None, 3)]),
}


def flatten_outputs(result):
    return (
        [x for part in result for x in flatten_outputs(part)]
        if isinstance(result, (tuple, list))
        else [result.asnumpy()]
    )


def export_case(directory, network, arrays, shapes=None):
    network.set_train(False)
    for parameter in network.get_parameters():
        values = 0.4 * generate_normal(*parameter.shape)
        parameter.set_data(ms.Tensor(0.5 + abs(values) if "variance" in parameter.name else values, parameter.dtype))
    inputs = [ms.Tensor(array) for array in arrays]
    outputs = flatten_outputs((AscendOnCpu() if isinstance(network, Ascend) else network)(*inputs))
    if shapes:
        inputs = [ms.Tensor(shape=shape, dtype=inputs[index].dtype) for index, shape in enumerate(shapes)]
    ms.export(network, *inputs, file_name=str(directory / "model"), file_format="MINDIR")
    named = {f"{prefix}{n}": x for prefix, group in (("in", arrays), ("out", outputs)) for n, x in enumerate(group)}
    return {"model": np.fromfile(directory / "model.mindir", np.uint8), **named}


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    for case in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            np.savez_compressed(case, **export_case(Path(directory), *NETWORKS[Path(case).name.partition(".")[0]]()))
