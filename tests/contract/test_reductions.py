"""The numerical contract for long sums and for norms."""

import numpy as np
import pytest
from contract.onnx_cases import PRECISIONS, UNIT_ROUNDOFF, OnnxCase, assert_within_bound

#: A lane adds 128 terms in sequence; combining the lanes and the blocks takes a few more roundings.
SUM_ERROR = 140 * UNIT_ROUNDOFF
ROW_COUNT = 7


def make_rows(length, seed):
    """Return rows of `length` from `seed`: constant, offset, partly zero, and with an outlier, NaN or infinity."""
    rows = np.random.default_rng(seed).uniform(0.5, 1.5, (ROW_COUNT, length))
    rows[0] = 0.1
    rows[1] += 1e4
    rows[2, length // 3 :] = 0
    rows[3:6, 0] = 1e7, np.nan, np.inf
    return rows.astype(np.float32)


def run_case_with_threads(case, x, precision):
    """Return the result of `case` on `x` in `precision`, asserting that it is bit-identical on 1 and 3 threads."""
    serial, parallel = (case.run_model(x, precision=precision, threads=count) for count in (1, 3))
    assert serial.tobytes() == parallel.tobytes()
    return serial


#: Each maps the rows to an input, and gives its reduced axes.
LAYOUTS = {
    "last axis": (lambda rows: rows, [1]),
    "first axis": (lambda rows: rows.T, [0]),
    "planes": (lambda rows: rows.reshape(1, ROW_COUNT, 20, -1), [2, 3]),
    "channels last": (lambda rows: rows.T.reshape(1, 20, -1, ROW_COUNT), [1, 2]),
    "separated axes": (lambda rows: rows.reshape(ROW_COUNT, -1, 3).swapaxes(0, 1), [0, 2]),
    "single row": (lambda rows: rows[:1], [1]),
}


def make_input(rows, layout):
    arrange, axes = LAYOUTS[layout]
    return np.ascontiguousarray(arrange(rows)), axes


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_long_mean_error_is_bounded(seed, layout, is_dynamic):
    x, axes = make_input(make_rows(300_060, seed), layout)
    case = OnnxCase(f"y = ReduceMean<axes={axes}>(x)", dynamic_axes=axes * is_dynamic)
    expected = case.evaluate_reference(x)
    assert_within_bound(run_case_with_threads(case, x, PRECISIONS[is_dynamic]), expected, SUM_ERROR * expected)


@pytest.mark.parametrize("layout", ["last axis", "first axis"])
def test_sum_covers_block_boundaries(layout):
    case, model = OnnxCase("y = ReduceSum(x, axes)", {"axes": LAYOUTS[layout][1]}, LAYOUTS[layout][1]), None
    for length in (0, 1, 127, 128, 129, 257, 4095, 4096, 4097, 8192, 8193, 16385):
        x, _ = make_input(np.random.default_rng(length).integers(1, 9, (ROW_COUNT, length)).astype(np.float32), layout)
        model = model or case.load_model(x)
        np.testing.assert_array_equal(model.run({"x": x})["y"], case.evaluate_reference(x))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceL2<axes=[{axis}]>(x)",
        "y = ReduceLogSumExp<axes=[{axis}]>(x)",
        "y = Softmax<axis={axis}>(x)",
        "y = CumSum(x, axis)",
        "s = Mul(x, x)  m = ReduceMean<axes=[{axis}]>(s)  r = Sqrt(m)  y = Div(x, r)",
    ],
)
def test_long_reduction_error_is_bounded(body, axis):
    rows = make_rows(400_000, axis)[[0, 2, 4]]
    rows[0, 0] = 1
    x = np.ascontiguousarray(rows if axis else rows.T)
    case = OnnxCase(body.format(axis=axis), {"axis": axis}, [axis])
    expected = case.evaluate_reference(x)
    assert_within_bound(run_case_with_threads(case, x, PRECISIONS[axis]), expected, SUM_ERROR * abs(expected))


CENTERING = "m = ReduceMean<axes={axes}>(x)  c = Sub(x, m)  s = Mul(c, c)  v = ReduceMean<axes={axes}>(s)"
LAYER_NORM = CENTERING + "  e = Add(v, epsilon)  d = Sqrt(e)  y = Div(c, d)"
#: Bodies for an input (1, 4, height, width) whose channels 0 and 1 are equal, and so are 2 and 3.
IMAGE_NORMS = {
    "layer": "y = LayerNormalization<axis=2, epsilon=1e-12>(x, one)",
    "instance": "y = InstanceNormalization<epsilon=1e-12>(x, ones, zeros)",
    "after a convolution": "p = Conv<group=4>(x, filters)  y = InstanceNormalization<epsilon=1e-12>(p, ones, zeros)",
    "group": """shape = Shape(x)  g = Reshape(x, grouped)  n = InstanceNormalization<epsilon=1e-12>(g, pair, no_pair)
        y = Reshape(n, shape)""",
    "mean-variance": "y = MeanVarianceNormalization(x)",
    "epsilon outside the root": CENTERING.format(axes=[2, 3]) + "  r = Sqrt(v)  d = Add(r, epsilon)  y = Div(c, d)",
    "mean of means": "h = ReduceMean<axes=[2]>(x)  m = ReduceMean<axes=[3]>(h)  c = Sub(m, x)  y = Div(c, epsilon)",
    "mean of squares": """m = ReduceMean<axes=[2,3]>(x)  s = Mul(x, x)  t = ReduceMean<axes=[2,3]>(s)  u = Mul(m, m)
        v = Sub(t, u)  e = Add(v, epsilon)  d = Sqrt(e)  c = Sub(x, m)  y = Div(c, d)""",
    "sum and count": """shape = Shape<start=2>(x)  size = ReduceProd(shape)  count = Cast<to=1>(size)
        t = ReduceSum(x, space)  m = Div(t, count)  c = Sub(x, m)  y = Div(c, epsilon)""",
    "global pool": "m = GlobalAveragePool(x)  c = Sub(x, m)  y = Div(c, epsilon)",
}
NORM_CONSTANTS = {"epsilon": 1e-12, "one": [1.0], "ones": np.ones(4), "zeros": np.zeros(4), "grouped": [1, 2, -1]}
NORM_CONSTANTS |= {"pair": np.ones(2), "no_pair": np.zeros(2), "space": [2, 3], "filters": np.ones((4, 1, 1, 1))}


@pytest.mark.parametrize(("size", "is_dynamic"), [((7, 11), False), ((301, 403), False), ((301, 403), True)])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(IMAGE_NORMS)))
def test_norm_of_constant_image_is_zero(seed, name, size, is_dynamic):
    generator, x = np.random.default_rng(seed), np.empty((1, 4, *size), np.float32)
    model = OnnxCase(IMAGE_NORMS[name], NORM_CONSTANTS, [2, 3] * is_dynamic).load_model(
        x, precision=PRECISIONS[seed % 2]
    )
    for magnitude in (1e-3, 1, -1e4, 1e12):
        x[:] = np.repeat(generator.uniform(1, 10, 2) * magnitude, 2)[:, None, None]
        np.testing.assert_array_equal(model.run({"x": x})["y"], 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_norm_of_constant_row_is_zero(axis, dtype):
    case, model = OnnxCase(LAYER_NORM.format(axes=[axis]), {"epsilon": 1e-7}, [axis]), None
    for length in (1, 3, 41, 768, 5001, 70_001):
        rows = np.repeat(np.random.default_rng(length).uniform(-3000, 3000, (19, 1)), length, 1).astype(dtype)
        x = np.ascontiguousarray(rows if axis else rows.T)
        model = model or case.load_model(x)
        np.testing.assert_array_equal(model.run({"x": x})["y"], 0)


def test_norm_of_one_long_static_row_is_zero():
    x = np.full((1, 1_000_003), 1000.1, np.float32)
    np.testing.assert_array_equal(OnnxCase(LAYER_NORM.format(axes=[1]), {"epsilon": 1e-12}).run_model(x), 0)


@pytest.mark.parametrize("length", [780, 120_000])
@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_norm_error_is_bounded(seed, layout, length):
    x, axes = make_input(make_rows(length, seed)[::-1], layout)
    case = OnnxCase(LAYER_NORM.format(axes=axes), {"epsilon": 1e-5}, axes * (seed % 2))
    expected, wide = case.evaluate_reference(x), x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        mean, deviation = wide.mean(tuple(axes), keepdims=True), wide.std(tuple(axes), keepdims=True) + 1e-3
        # Under a large common offset, the mean is off by little more than its own rounding.
        bound = SUM_ERROR * (abs(expected) + 1) + 2 * UNIT_ROUNDOFF * abs(mean) / deviation
    assert_within_bound(run_case_with_threads(case, x, PRECISIONS[seed % 2]), expected, bound)
