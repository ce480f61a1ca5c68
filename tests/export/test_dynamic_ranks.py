"""Exported C code returns outputs whose rank varies between runs, and reads only files of the input's type."""

import numpy as np
import onnx
from export.programs import ExampleProgram, export_graph, requires_c_compiler
from onnx_frontend.text_models import generate_floats, parse_text_model


@requires_c_compiler
def test_example_program_with_dynamic_output_rank(tmp_path):
    onnx.save(parse_text_model("(float[n, m] x) => (y) { y = Squeeze(x) }"), source := tmp_path / "model.onnx")
    export_graph(source, tmp_path / "export")
    example = ExampleProgram(tmp_path / "export")
    for x in (generate_floats(1, 1), generate_floats(3, 1), generate_floats(2, 3)):
        np.testing.assert_array_equal(example.run_model(x)[0], x.squeeze(), strict=True)
    assert "does not have the input's element type" in example.capture_error(
        np.zeros((2, 3), [("a", "<i4"), ("b", "<f4")])
    )
