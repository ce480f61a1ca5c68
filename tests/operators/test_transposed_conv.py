"""ConvTranspose and Col2Im."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, Initializer, build_node_model, check_node, generate_floats, run_node

from graphkiln import GraphkilnError, frontends, ir


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((16,), {"strides": [8], "pads": [4, 4]}),
        ((3,), {"strides": [5], "output_padding": [4]}),
        ((4,), {"strides": [2], "pads": [5, 3], "group": 4}),
        ((3,), {"dilations": [3], "pads": [1, 2]}),
        ((2, 2), {"strides": [2, 2]}),
        ((3, 4), {"strides": [2, 3], "dilations": [2, 2], "pads": [1, 0, 2, 3], "group": 2}),
        ((3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((3, 4), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((3, 3), {"strides": [3, 2], "output_shape": [14, 12]}),
        ((2, 3, 1), {"strides": [2, 1, 2], "output_padding": [1, 0, 1]}),
    ],
)
@pytest.mark.parametrize("filters", [3, 8])
def test_conv_transpose_matches_onnxruntime(window, options, filters):
    x = DynamicInput(generate_floats(2, 4, *(5, 6, 3)[: len(window)]), "n." + "hwd"[: len(window)])
    weight, bias = generate_floats(4, filters, *window), generate_floats(filters * options.get("group", 1))
    check_node("ConvTranspose", [x, Initializer(weight), Initializer(bias)], **options)


def test_conv_transpose_imports_without_zero_insertion():
    model, _ = build_node_model(
        "ConvTranspose", [generate_floats(1, 4, 9, 9), Initializer(generate_floats(4, 3, 4, 4))], strides=[2, 2]
    )
    (conv,) = (node for node in frontends.import_model(model).graph.nodes if isinstance(node.op, ir.Conv))
    assert [x.size for x in conv.inputs] == [4 * 9 * 9, 4 * 3 * 4 * 4]


def test_col2im_sums_overlapping_blocks():
    operands = [
        DynamicInput(generate_floats(2, 18, 16), "n"),
        Initializer(np.int64([7, 6])),
        Initializer(np.int64([2, 3])),
    ]
    check_node("Col2Im", operands, strides=[2, 1], dilations=[1, 2], pads=[1, 1, 0, 1])


@pytest.mark.parametrize(
    ("extent", "stride", "dilation"), [(2, 5, 1), (4, 4, 1), (5, 2, 1), (3, 1, 4), (3, 2, 2), (9, 1, 1)]
)
def test_col2im_supports_strides_and_dilations(extent, stride, dilation):
    block_count = (24 - (extent - 1) * dilation - 1) // stride + 1
    operands = [
        generate_floats(2, 3 * extent**2, block_count**2),
        Initializer(np.int64([21, 23])),
        Initializer(np.int64([extent] * 2)),
    ]
    check_node("Col2Im", operands, strides=[stride] * 2, dilations=[dilation] * 2, pads=[1, 1, 2, 0])


@pytest.mark.parametrize("filters", [3, 8])
def test_conv_transpose_confines_nan_to_its_window(filters):
    x = generate_floats(1, 4, 5, 5)
    x[0, 0, 2, 2] = np.nan
    check_node("ConvTranspose", [x, Initializer(generate_floats(4, filters, 3, 3))], strides=[2, 2])


def test_col2im_rejects_wrong_block_count():
    with pytest.raises(GraphkilnError, match="got 5 blocks"):
        run_node("Col2Im", [generate_floats(1, 4, 5), np.int64([4, 4]), np.int64([2, 2])])
