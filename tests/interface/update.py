"""The snapshot updater, for an intended change of the interface: `PYTHONPATH=tests python -m interface.update`."""

from pathlib import Path

from interface import internal_names, public_names

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
GENERATORS = {
    "c_api.txt": public_names.list_c_names,
    "cli.txt": public_names.list_commands,
    "json_keys.txt": public_names.list_json_keys,
    "kiln_format.txt": internal_names.list_kiln_format,
    "mindspore_attributes.txt": internal_names.list_mindspore_attributes,
    "onnx_attributes.txt": internal_names.list_onnx_attributes,
    "op_kinds.txt": internal_names.list_op_kinds,
    "passes.txt": internal_names.list_passes,
    "python_api.txt": public_names.list_python_names,
    "tflite_options.txt": internal_names.list_tflite_options,
    "vectorized_functions.txt": internal_names.list_vectorized_functions,
}


def write_snapshots():
    for file_name, list_lines in GENERATORS.items():
        (SNAPSHOT_DIRECTORY / file_name).write_text("".join(f"{line}\n" for line in list_lines()))


if __name__ == "__main__":
    write_snapshots()
