"""Small float networks with seeded weights, and inputs for them."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_frontend.text_models import parse_text_model, run_onnxruntime

from graphkiln.tools.common.measurement import compute_max_relative_error


def build_network(text, **weights):
    """Parse the ONNX `text` and add the initializers `weights`. A shape stands for random, fan-in-scaled weights."""
    proto = parse_text_model(text)
    for seed, (name, weight) in enumerate(weights.items()):
        if isinstance(weight, tuple):
            fan_in = weight[0] if len(weight) == 2 else np.prod(weight[1:]) if len(weight) > 2 else 25
            weight = np.float32(np.random.default_rng(seed).normal(size=weight) / np.sqrt(fan_in))
        proto.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in proto.graph.node:
        node.name = f"make_{node.output[0]}"
    return proto


def save_network(proto, directory):
    onnx.save(proto, path := directory / "float.onnx")
    return path


def build_convnet():
    text = """(float[n, 3, 16, 16] x) => (float[n, 10] y) {
        stem = Conv<pads=[1, 1, 1, 1]>(x, stem_w, stem_b)
        positive = Relu(stem)
        pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(positive)
        wide = Conv(pooled, wide_w, wide_b)
        active = Relu(wide)
        spatial = Conv<pads=[1, 1, 1, 1], group=64>(active, spatial_w)
        narrow = Conv(spatial, narrow_w, narrow_b)
        residual = Add(narrow, pooled)
        last = Conv<strides=[2, 2]>(residual, last_w)
        gate = Sigmoid(last)
        gated = Mul(last, gate)
        concatenated = Concat<axis=1>(gated, last)
        average = GlobalAveragePool(concatenated)
        flat = Flatten(average)
        y = Gemm(flat, y_w, y_b)
    }"""
    filters = {"stem_w": (32, 3, 3, 3), "wide_w": (64, 32, 1, 1), "spatial_w": (64, 1, 3, 3)}
    filters |= {"narrow_w": (32, 64, 1, 1), "last_w": (32, 32, 3, 3), "y_w": (64, 10)}
    return build_network(text, **filters, stem_b=(32,), wide_b=(64,), narrow_b=(32,), y_b=(10,))


def build_transformer(outlier_gain=1):
    """Return a transformer block in which one normalized channel is multiplied by `outlier_gain`.

    That channel's weights are divided by the same factor.
    """
    text = """(int64[n, length] ids) => (float[n, length, 64] y) {
        embedded = Gather(table, ids)
        x = LayerNormalization(embedded, gain)
        q_matmul = MatMul(x, q_w)
        q = Add(q_matmul, q_b)
        k = MatMul(x, k_w)
        v_matmul = MatMul(x, v_w)
        v = Add(v_b, v_matmul)
        k_transposed = Transpose<perm=[0, 2, 1]>(k)
        scores = MatMul(q, k_transposed)
        scaled = Mul(scores, eighth)
        probabilities = Softmax(scaled)
        context = MatMul(probabilities, v)
        residual = Add(context, embedded)
        up = MatMul(residual, up_w)
        active = Gelu(up)
        y = MatMul(active, down_w)
    }"""
    gain, random = np.float32([outlier_gain, *[1] * 63]), np.random.default_rng(7)
    projections = {name: np.float32(random.normal(size=(64, 64)) / 8 / gain[:, None]) for name in ("q_w", "k_w", "v_w")}
    others = {"table": (1000, 64), "q_b": (64,), "v_b": (64,), "up_w": (64, 160), "down_w": (160, 64)}
    return build_network(text, **projections, **others, gain=gain, eighth=np.array(0.125, np.float32))


def generate_images(count, seed=0):
    return [{"x": np.float32(image)} for image in np.random.default_rng(seed).normal(size=(count, 2, 3, 16, 16))]


def generate_token_ids(count, seed=0):
    return [{"ids": ids} for ids in np.random.default_rng(seed).integers(1000, size=(count, 2, 24))]


def measure_error(compiled, proto, feeds):
    """Return the maximum relative L2 error of `compiled` over `feeds`, against ONNX Runtime's results for `proto`."""
    names = [output.name for output in proto.graph.output]
    return max(
        compute_max_relative_error(compiled.run(x), dict(zip(names, run_onnxruntime(proto, x), strict=True)))
        for x in feeds
    )
