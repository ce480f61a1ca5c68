"""Tests of the input formats that the command line and `Model.run` accept."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphkiln
from graphkiln import GraphkilnError

SUBTRACT = "(float[n, 3] a, float[3] b) => (float[n, 3] y) { y = Sub(a, b) }"
A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([10, 20, 30])


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "set=0").mkdir()
    for index, (name, array) in enumerate({"a": A, "b": B}.items()):
        np.save(f"{name}.npy", array)
        array.tofile(f"{name}.bin")
        onnx.save_tensor(numpy_helper.from_array(array, name), f"{name}.pb")
        onnx.save_tensor(numpy_helper.from_array(array), f"set=0/input_{index}.pb")
    onnx.save_tensor(numpy_helper.from_array(A - B), "set=0/output_0.pb")
    (A - B).tofile("y.bin")
    np.savez("numbered.npz", A, B)
    np.savez("b.npz", b=B)
    np.save("objects.npy", np.array([{}]))
    for name in ("corrupt.npy", "corrupt.pb", "corrupt.bin"):
        (tmp_path / name).write_bytes(b"\xff" * 7)
    return tmp_path


def format_input_flags(inputs):
    return [part for specification in inputs.split() for part in ("--input", specification)]


@pytest.mark.parametrize(
    "inputs",
    [
        "b=b.npy a=~/a.npy",
        "a.npy b.npy",
        "b.pb a.pb",
        "b=b.bin a=a.bin",
        "b.bin a=a.pb",
        "b.npz a.npy",
        "numbered.npz",
        "set=0",
    ],
)
def test_all_input_file_formats_give_same_output(cli, model_file, input_directory, output_path, inputs):
    cli.expect_success("run", model_file(SUBTRACT), *format_input_flags(inputs), "--output", output_path)
    np.testing.assert_array_equal(np.load(output_path)["y"], A - B, strict=True)


@pytest.mark.parametrize("expected", ["set=0", "y=y.bin"])
def test_expect_accepts_input_file_formats(cli, model_file, input_directory, expected):
    assert "passed" in cli.expect_success("verify", model_file(SUBTRACT), "--input", "set=0", "--expect", expected)


def test_input_name_may_contain_equals_sign(cli, model_file, input_directory, output_path):
    model = model_file(SUBTRACT, rename={"b": "a=b"})
    cli.expect_success("run", model, *format_input_flags("a=b=b.npy a=a.npy"), "--output", output_path)
    np.testing.assert_array_equal(np.load(output_path)["y"], A - B)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ("a.npy", "missing 'b'"),
        ("a.npy b.npy b.npy", "too many"),
        ("a.npy b=b.npy b.npz", "'b' twice"),
        ("c=a.bin", "unknown 'c'"),
        ("a=b.npz", "b.npz .npy"),
        ("a=absent.npy", "absent.npy"),
        ("a=corrupt.npy", "corrupt.npy"),
        ("a=objects.npy", "objects.npy pickled"),
        ("a=corrupt.pb", "corrupt.pb"),
        ("a=corrupt.bin", "7 multiple 12"),
        ("b=a.bin", "24 12"),
        (".", "input_0.pb"),
    ],
)
def test_invalid_input_file_error_names_cause(cli, model_file, input_directory, output_path, inputs, words):
    message = cli.expect_error("run", model_file(SUBTRACT), *format_input_flags(inputs), "--output", output_path)
    assert all(word in message for word in words.split()), message


def test_raw_file_cannot_determine_two_dynamic_dimensions(cli, model_file, input_directory, output_path):
    arguments = [
        "run",
        model_file("(float[m, n] a) => (y) { y = Neg(a) }"),
        "--input",
        "a.bin",
        "--output",
        output_path,
    ]
    assert "--shape" in cli.expect_error(*arguments)
    cli.expect_success(*arguments, "--shape", "a=3,2")
    np.testing.assert_array_equal(np.load(output_path)["y"], -A.reshape(3, 2))


class DlpackTensor:
    """A tensor that implements only DLPack and, like PyTorch, rejects the export while `requires_grad` is set."""

    def __init__(self, array, requires_grad=False):
        self.array, self.requires_grad = array, requires_grad

    def detach(self):
        return DlpackTensor(self.array)

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("cannot export a tensor with requires_grad=True")
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize(
    "wrap",
    [np.ndarray.tolist, tuple, DlpackTensor, lambda x: DlpackTensor(np.asfortranarray(x), requires_grad=True)],
    ids=["list", "tuple", "dlpack", "requires_grad"],
)
def test_run_accepts_lists_and_dlpack_tensors(model_file, wrap):
    outputs = graphkiln.load(model_file(SUBTRACT)).run({"a": wrap(A), "b": wrap(B)})
    np.testing.assert_array_equal(outputs["y"], A - B, strict=True)


@pytest.mark.parametrize("type_name", ["float32", "bfloat16", "int64", "bool"])
def test_run_accepts_pytorch_tensors(model_file, type_name):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    model = graphkiln.load(model_file(f"({type_name.removesuffix('32')}[m, n] x) => (y) {{ y = Cast<to = 1>(x) }}"))
    tensor = torch.from_numpy(A).to(getattr(torch, type_name)).requires_grad_("float" in type_name).T
    assert model.run({"x": tensor})["y"].tolist() == tensor.float().tolist()


def test_run_resolves_pytorch_lazy_negation(model_file):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    assert load_identity_model(model_file, "float").run({"x": torch.tensor([1 + 2j, 3 - 4j]).conj().imag})[
        "y"
    ].tolist() == [-2, 4]


def load_identity_model(model_file, type_name):
    return graphkiln.load(model_file(f"({type_name}[n] x) => (y) {{ y = Identity(x) }}"))


@pytest.mark.parametrize(
    ("type_name", "values", "expected"),
    [
        ("float", [1, 0.1, float("inf")], np.float32([1, 0.1, np.inf])),
        ("bfloat16", [0.5], np.array([0.5], ml_dtypes.bfloat16)),
        ("int4", [-8, 7], np.array([-8, 7], ml_dtypes.int4)),
        ("uint8", [255, 2.0], np.uint8([255, 2])),
        ("int64", [], np.int64([])),
        ("bool", [1, False], np.array([True, False])),
    ],
)
def test_list_is_converted_to_input_dtype(model_file, type_name, values, expected):
    np.testing.assert_array_equal(
        load_identity_model(model_file, type_name).run({"x": values})["y"], expected, strict=True
    )


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("int32", [1.5]), ("int32", [2**31]), ("uint8", [-1]), ("uint64", [-1]), ("int4", [8]), ("int64", [2**70]),
        ("int64", [float("nan")]), ("bool", [2]), ("float16", [1e6]), ("float", ["1"]), ("float", [1j]),
        ("float", [None]), ("float", DlpackTensor(np.zeros(1))),
    ],
    ids=lambda part: type(part).__name__ if isinstance(part, DlpackTensor) else str(part),
)  # fmt: skip
def test_lossy_conversion_is_rejected(model_file, type_name, values):
    with pytest.raises(GraphkilnError, match="input 'x'"):
        load_identity_model(model_file, type_name).run({"x": values})
