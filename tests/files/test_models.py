"""Reading model files, and saying what is wrong with those that cannot be read."""

import pickle
import shutil
import zipfile
from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from helpers import checked, refusal, verdicts
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import edgeproof
from edgeproof import example

# 23 x 23 x 16 x 27, 11 x 11 x 32 x 144, 9 x 9 x 48 x 288, 7 x 7 x 64 x 432, and 64 x 6.
DEMO_MACS = 228_528 + 557_568 + 1_119_744 + 1_354_752 + 384
DEMO_PARAMETERS = 448 + 4640 + 13_872 + 27_712 + 390
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def test_one_network_has_the_same_counts_in_every_format():
    files = {example.TFLITE: "fp32", example.TFLITE_INT8: "int8", example.ONNX: "fp32"}
    files[builders.openvino_ir("shapes.xml", example.ONNX)] = "fp32"
    for file, precision in files.items():
        model = edgeproof.inspect(file)
        assert (model.macs, model.parameters, model.precision) == (DEMO_MACS, DEMO_PARAMETERS, precision)
        assert [tensor.name for tensor in (*model.inputs, *model.outputs)] == ["image", "probabilities"]


def test_macs_are_unknown_until_open_sizes_are_given():
    model = builders.open_convolution()
    assert edgeproof.inspect(model).macs is None
    assert edgeproof.inspect(model, shapes={"x": (1, 1, 4, 5)}).macs == 2 * 3 * 9
    assert edgeproof.inspect(model, shapes={"": (1, 1, 4, 5)}).macs == 2 * 3 * 9
    assert "no input" in refusal(edgeproof.inspect, model, shapes={"q": (1, 1, 4, 5)})


@pytest.mark.parametrize("suffix", [".tflite", ".onnx", ".xml"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html>", "saved web page"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (b"\x89HDF\r\n", "Keras"),
        (b"just some words", "damaged"),
    ],
)
def test_files_that_are_something_else(suffix, content, words):
    Path("model" + suffix).write_bytes(content)
    message = refusal(edgeproof.inspect, "model" + suffix)
    assert words in message
    assert "model" + suffix in message


def test_a_zipped_pytorch_checkpoint():
    with zipfile.ZipFile("best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"")
    assert "net.py:build" in refusal(edgeproof.inspect, "best.pt")


@pytest.mark.parametrize(
    ("source", "name"), [(example.TFLITE, "m.onnx"), (example.ONNX, "m.tflite"), (example.ONNX, "m")]
)
def test_a_wrong_extension(source, name):
    assert f"Rename it to m{source.suffix}" in refusal(edgeproof.inspect, shutil.copy(source, name))


@pytest.mark.parametrize("source", [example.TFLITE, example.ONNX])
@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.99])
def test_a_truncated_file(source, share):
    data = source.read_bytes()
    Path(source.name).write_bytes(data[: int(len(data) * share)])
    assert "truncated" in refusal(edgeproof.inspect, source.name)


def test_a_mistyped_name_or_a_folder():
    Path("models").mkdir()
    builders.double("models/double.onnx")
    assert "Did you mean double.onnx?" in refusal(edgeproof.inspect, "models/doubel.onnx")
    assert "models/double.onnx" in refusal(edgeproof.inspect, "models")


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_weights_in_a_file_of_their_own(kind):
    if kind == "onnx":
        model, weights = "m.onnx", Path("m.data")
        onnx.save(onnx.load(example.ONNX), model, save_as_external_data=True, location=weights.name)
    else:
        model, weights = builders.openvino_ir("m.xml", example.ONNX), Path("m.bin")
    assert set(verdicts(checked(model))) == {"pass"}
    assert list(edgeproof.inspect(model).hashes) == [model, weights.name]
    weights.write_bytes(weights.read_bytes()[:1000])
    assert f"{weights} is truncated" in refusal(checked, model)
    weights.write_bytes(LFS)
    assert "git lfs pull" in refusal(checked, model)
    weights.unlink()
    assert f"{weights} is missing" in refusal(checked, model)


@pytest.mark.parametrize("location", ["../outside.data", "/outside.data"])
def test_external_data_stays_in_the_models_folder(location):
    model = onnx.load(example.ONNX)
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value=location)
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert "outside its own folder" in refusal(edgeproof.inspect, "m.onnx")


@pytest.mark.parametrize(("code", "target"), [("edgetpu-custom-op", "Edge TPU"), ("ethos-u", "Ethos-U")])
def test_a_file_compiled_for_an_accelerator(code, target):
    model = builders.custom_operator("compiled.tflite", code)
    assert (edgeproof.inspect(model).compiled_for, edgeproof.inspect(model).macs) == (target, None)
    (row,) = checked(model, on=["litert:cpu", "litert:delegate,library=absent.so"]).rows[:1]
    assert row.status == "unsupported" and f"compiled for an {target}" in row.notes[0].message


@pytest.mark.parametrize("build", [builders.tokens, builders.accumulator, builders.saturating])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(changes=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused(build, changes):
    file = Path(build())
    data = np.frombuffer(file.read_bytes(), np.uint8).copy()
    for place, value in changes:
        data[place % len(data)] = value
    file.write_bytes(data)
    try:
        assert edgeproof.inspect(file).outputs
    except edgeproof.Refusal as refused:
        assert file.name in refused.problem


@pytest.mark.parametrize(("axis", "shape", "valid"), [(0, "1,3", (0, 1)), (1, "2,1", None)])
def test_an_irs_index_is_bounded_only_by_the_axis_that_it_indexes(axis, shape, valid):
    graph = f"""(int64[1] ids) => (float[{shape}] y) <float[2,3] table = {{1,2,3,4,5,6}}>
        {{ y = Gather<axis={axis}>(table, ids) }}"""
    file = builders.openvino_ir("lookup.xml", builders.onnx_model("lookup.onnx", graph))
    assert edgeproof.inspect(file).inputs[0].valid_range == valid
