"""Reading ncnn's .param and .bin files."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import checked, outputs, refusal, saved, verdicts
from ncnn_models import dense, ncnn_model, plain, tagged

import edgeproof
from edgeproof import example
from edgeproof.formats import ncnn_shapes, ncnn_weights
from edgeproof.worker.ncnn_param import layers_in

ONES = np.ones((2, 4))


def the_example(edit=lambda text: text, encoding="utf-8"):
    Path("m.ncnn.param").write_bytes(edit(example.NCNN.read_text()).encode(encoding))
    shutil.copyfile(example.NCNN.with_suffix(".bin"), "m.ncnn.bin")
    return "m.ncnn.param"


def without_shape(text):
    return text.replace(" 0=48 1=48 2=3", "")


def test_the_example_is_described_as_its_source_is():
    model, source = edgeproof.inspect(example.NCNN), edgeproof.inspect(example.ONNX)
    assert (model.format, model.precision) == ("ncnn", "fp32")
    assert (model.parameters, model.macs) == (source.parameters, source.macs)
    assert [t.shape for t in (*model.inputs, *model.outputs)] == [(1, 3, 48, 48), (1, 6)]
    assert list(model.hashes) == ["shapes_fp32.ncnn.param", "shapes_fp32.ncnn.bin"]


@pytest.mark.parametrize(
    ("stated", "shape"),
    [
        ("0=5", (1, 5)),
        ("0=5 1=4", (1, 4, 5)),
        ("0=5 1=4 2=3", (1, 3, 4, 5)),
        ("0=5 1=4 11=2 2=3", (1, 3, 2, 4, 5)),
        ("0=-1 1=-1 2=3", (1, 3, None, None)),
        ("", None),
    ],
)
def test_inputs_get_a_batch_axis(stated, shape):
    model = ncnn_model("m.param", f"Input x 0 1 x {stated}", "ReLU relu 1 1 x y")
    assert edgeproof.inspect(model).inputs[0].shape == shape


@pytest.mark.parametrize(
    ("traced", "feeding", "shape"),
    [
        (None, None, (1, 3, None, None)),
        ("1,3,48,48", None, (1, 3, 48, 48)),
        ("1,3,?,%w", None, (1, 3, None, None)),
        ("4,3,48,48", "in0.numpy(), batch_index=0", (1, 3, 48, 48)),
        ("3,1,48,48", "in0.squeeze(1).numpy()", (1, 3, 48, 48)),
        ("1,48,48", "in0.numpy()", (1, 1, 48, 48)),
        ("1,48,48", "in0.numpy(), batch_index=233", (1, 1, 48, 48)),
    ],
)
def test_an_unstated_shape_comes_from_pnnxs_files_or_the_first_convolution(traced, feeding, shape):
    if traced:
        Path("m.pnnx.param").write_text(f"7767517\n1 1\npnnx.Input  in0  0 1 0 #0=({traced})f32\n")
    if feeding:
        Path("m_ncnn.py").write_text(f'ex.input("in0", ncnn.Mat({feeding}).clone())\n')
    assert edgeproof.inspect(the_example(without_shape)).inputs[0].shape == shape


@pytest.mark.parametrize("baseline", [example.ONNX, example.TFLITE])
def test_the_baseline_settles_an_unstated_shape(baseline):
    with example.image_folder(8) as (folder, _):
        result = checked(baseline, the_example(without_shape), inputs=folder, normalize="unit")
    assert [row.verdict for row in result.rows if row.route.startswith("ncnn")] == ["pass"]


def test_outputs_are_in_the_sources_order():
    layers = ["Input in0 0 1 in0 0=4", "Slice parts 1 4 in0 out10 out2 7 out0 -23300=4,1,1,1,1"]
    assert [t.name for t in edgeproof.inspect(ncnn_model("m.param", *layers)).outputs] == ["out0", "out2", "out10"]
    layers = ["Input x 0 1 x 0=4", "Slice parts 1 3 x z 7 a -23300=3,1,1,2"]
    assert [t.name for t in edgeproof.inspect(ncnn_model("m.param", *layers)).outputs] == ["z", "7", "a"]


def test_the_precision_comes_from_the_weights():
    assert edgeproof.inspect(dense("half.param", ONES, "float16")).precision == "fp16-weights"
    layers = "Input x 0 1 x 0=4", "InnerProduct dense 1 1 x y 0=2 2=8 8=2"
    # ncnn quantizes float weights itself, if there are scales.
    for dtype in ("int8", "float32"):
        model = edgeproof.inspect(ncnn_model("q.param", *layers, weights=tagged(ONES, dtype) + plain([1, 1, 1])))
        assert (model.precision, model.parameters, model.macs) == ("int8", 8, 8)


def test_an_embedding_takes_integers():
    table = np.arange(12, dtype=np.float32).reshape(6, 2)
    model = ncnn_model("m.param", "Input x 0 1 x", "Embed table 1 1 x y 0=2 1=6 3=12", weights=tagged(table))
    (tensor,) = edgeproof.inspect(model).inputs
    assert (tensor.dtype, tensor.shape, tensor.valid_range) == ("int32", (1, None), (0, 5))
    result = checked(model, inputs=saved("x.npy", np.array([[5, 0, 3]])))
    np.testing.assert_array_equal(outputs(result)["y"][0, 0], table[[5, 0, 3]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    result = checked(example.NCNN, the_example(lambda text: text.replace("\n", "\r\n"), encoding))
    assert verdicts(result) == ["pass", "pass"]
    np.testing.assert_array_equal(outputs(result, 0)["out0"], outputs(result, 1)["out0"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], "is truncated: it has 188,264 bytes, and m.ncnn.param needs 188,268"),
        (lambda data: data[:1000], "is truncated: it has 1,000 bytes, and m.ncnn.param needs 188,268"),
        (lambda data: b"", "is empty"),
        (lambda data: data + bytes(4), "does not belong to m.ncnn.param"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    model, weights = the_example(), Path("m.ncnn.bin")
    weights.write_bytes(change(weights.read_bytes()))
    assert message in refusal(checked, model)


def test_the_wrong_file_of_a_pair():
    model = the_example()
    assert "Give m.ncnn.param" in refusal(edgeproof.inspect, "m.ncnn.bin")
    Path("m.pnnx.param").write_text("7767517\n1 1\npnnx.Input in0 0 1 0 #0=(1,3)f32\n")
    assert "Give the .ncnn.param file" in refusal(edgeproof.inspect, "m.pnnx.param")
    Path("m.ncnn.bin").unlink()
    assert "m.ncnn.bin is missing" in refusal(edgeproof.inspect, model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:8], "does not start with the numbers"),
        (lambda text: text[: text.index("Pooling")], "it has 5 layers, and its second line says 8"),
        (lambda text: text.replace("8 8", "7 8"), "it has 8 layers, and its second line says 7"),
        (lambda text: text.replace("8 8", "8 7"), "it has 8 blobs"),
        (lambda text: text[: text.index("out0")], "is not a whole layer"),
        (lambda text: text.replace("1 1 6 out0", "1 1 9 out0"), "no earlier layer makes"),
        (lambda text: text.replace("1 1 6 out0", "1 1 6 5"), "made twice"),
        (lambda text: text.replace("6=432", "6=4.32"), "not a whole number"),
        (lambda text: text.replace("6=432", "6=-432"), "negative number of weights"),
    ],
)
def test_damaged_layers_are_refused(edit, message):
    assert message in refusal(edgeproof.inspect, the_example(edit))


def in_ncnn(code):
    """Return what the code prints, in a process of its own as any runtime is."""
    done = subprocess.run([sys.executable, "-c", f"import ncnn, numpy\n{code}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


CONVOLUTIONS = [name for name in ncnn_weights.BLOCKS if "onvolution" in name]
WITH_WEIGHTS = [
    *(f"{name} 0=2 1=1 5=1 6=4" for name in (*CONVOLUTIONS, "DeformableConv2D")),
    *(f"ConvolutionDepthWise 0=2 1=1 6=2 7=2 8={term}" for term in (1, 2, 101, 102)),
    *("Convolution 0=2 1=1 6=6 8=2", "Convolution 0=2 1=1 6=6 8=102"),
    *("InnerProduct 0=2 1=1 2=6", "InnerProduct 0=2 2=6 8=2", "Embed 0=2 1=3 2=1 3=6", "Embed 0=2 1=3 3=6 18=2"),
    *("RNN 0=2 1=12 2=2", "GRU 0=2 1=18", "LSTM 0=2 1=48 2=2", "LSTM 0=2 1=60 3=5", "LSTM 0=2 1=24 8=2"),
    *(f"Gemm 4=1 5=1 6=1 7=2 8=3 9=5 10={broadcast}" for broadcast in range(-1, 5)),
    *("Gemm 5=1 8=3 9=5 18=2", "Gemm 3=1 5=1 8=3 9=40 18=400", "Gemm 3=1 5=1 8=3 9=70 18=611"),
    *(f"MultiHeadAttention 0=4 1=2 2=24 3=5 4=7 18={term}" for term in (0, 2, 410)),
    *("MemoryData 0=2 1=3 11=4 2=5", "MemoryData 0=3 21=0", "Scale 0=3 1=1", "BatchNorm 0=3", "Bias 0=3"),
    *("GroupNorm 0=1 1=3", "InstanceNorm 0=3", "LayerNorm 0=3", "RMSNorm 0=3", "Normalize 3=3", "PReLU 0=3"),
    *("Padding 6=3", "Quantize 0=3", "Dequantize 0=3 1=2", "Requantize 0=3 1=2 2=5"),
]


def test_ncnn_reads_exactly_the_bytes_that_are_counted():
    for number, layer in enumerate(WITH_WEIGHTS):
        kind, parameters = layer.split(maxsplit=1)
        model = ncnn_model(f"{number}.param", "Input x 0 1 x", f"{kind} layer 1 1 x y {parameters}")
        layers = layers_in(Path(model).read_text())
        dtype, data = "int8" if layers[1].quantize_term else "float32", b""
        for position, block in enumerate(ncnn_weights.blocks_of(layers[1])):
            values, is_bias = np.ones(block.values), (kind, position) == ("LSTM", 1)
            data += tagged(values, "float32" if is_bias else dtype) if block.tagged else plain(values)
        assert ncnn_weights.walk(layers, io.BytesIO(data), len(data))[1] == len(data)
        # A constant comes last, and has its value only if the layer read neither more nor less.
        ncnn_model(model, "Input x 0 1 x", f"{kind} layer 1 1 x y {parameters}", "MemoryData last 0 1 z 0=1")
        Path(f"{number}.bin").write_bytes(data + plain([42]))
    loading = f"""
for number in range({len(WITH_WEIGHTS)}):
    net = ncnn.Net()
    failed = net.load_param(f"{{number}}.param") or net.load_model(f"{{number}}.bin")
    with net.create_extractor() as extractor:
        print(failed or numpy.array(extractor.extract("z")[1])[0])
"""
    assert dict(zip(WITH_WEIGHTS, in_ncnn(loading), strict=True)) == dict.fromkeys(WITH_WEIGHTS, "42.0")


FOLLOWED = [
    *("Convolution 0=2 1=3 11=2 2=2 3=2 13=1 4=1 15=2 16=3 6=36", "Convolution 0=2 1=3 3=2 4=-233 6=54"),
    *("ConvolutionDepthWise 0=3 1=3 3=3 14=2 6=27 7=3", "InnerProduct 0=2 2=858"),
    *(f"Pooling 1=3 11=2 2=3 3=1 14=0 5={mode}" for mode in range(4)),
    *("Pooling 4=1", "Pooling 7=1 8=2 18=5", "Flatten", "Reshape 0=-1 1=3", "Reshape 0=1 1=11 11=3 2=-1"),
    *(f"Permute 0={order}" for order in range(6)),
    *("Interp 0=1 1=2.0 2=1.5", "Interp 0=2 3=5 4=7", "BinaryOp 0=2 1=1 2=2.0", "Concat 0=-1"),
]


def test_followed_shapes_are_ncnns():
    followed = []
    for number, layer in enumerate(FOLLOWED):
        kind, _, parameters = layer.partition(" ")
        model = ncnn_model(f"{number}.param", "Input x 0 1 x", f"{kind} layer 1 1 x y {parameters}")
        followed.append(str(ncnn_shapes.follow(layers_in(Path(model).read_text()), {"x": (3, 11, 13)})["y"]))
    running = f"""
for number in range({len(FOLLOWED)}):
    net = ncnn.Net()
    net.load_param(f"{{number}}.param")
    net.load_model(ncnn.DataReaderFromEmpty())
    with net.create_extractor() as extractor:
        sample = numpy.ones((3, 11, 13), numpy.float32)
        extractor.input("x", ncnn.Mat(sample).clone())
        print(numpy.array(extractor.extract("y")[1]).shape)
"""
    assert dict(zip(FOLLOWED, followed, strict=True)) == dict(zip(FOLLOWED, in_ncnn(running), strict=True))
