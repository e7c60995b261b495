"""The TFLite converter, in its own environment. Our LiteRT runs what it writes."""

import os
import zipfile
from pathlib import Path

import builders
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from edgeproof.formats.read import read_model
from edgeproof.formats.tflite.reader import operators_of
from edgeproof.microbench.tflite_writer import Graph, options
from edgeproof.progress import no_progress
from edgeproof.variants.converter import Converter, NotMade

STEPS = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
PRECISIONS = {"fp16": 55, "int8": 28, "int8-7bit": 25, "int8-dynamic": 30}  # with the least signal to noise, in dB


@pytest.fixture(scope="module")
def process():
    tool = Converter("for_tflite", no_progress)
    yield tool
    tool.close()


@pytest.fixture
def call(process, quantizer):
    def call(function, path, signature=None, shape=None, **arguments):
        model = read_model(path, signature)
        inputs = [{"name": t.name, "tensor": t.tensor, "dtype": t.dtype, "shape": shape} for t in model.inputs]
        described = {"path": os.path.abspath(path), "signature": signature, "subgraph": model.subgraph}
        return process.call("", function, 60, model=described | {"inputs": inputs}, **arguments)

    return call


@pytest.fixture
def convert(call):
    def convert(path, precision, layers=None, samples=None, signature=None):
        out = os.path.abspath(f"{precision}.tflite")
        arguments = {"precision": precision, "layers": layers, "calibration": calibration(samples)}
        call("convert", path, signature, out=out, **arguments)
        return out

    return convert


def images(count=16, seed=0, shape=(1, 8, 8, 4)):
    return np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)


def calibration(samples=None):
    np.savez("samples.npz", **{f"{k}/0": x for k, x in enumerate(images() if samples is None else samples)})
    return os.path.abspath("samples.npz")


def network(name=str, shape=(1, 8, 8, 4), stored=np.float32, gains=1.0):
    """Three convolutions and a softmax. `gains` scale the first one's channels, and the second undoes that."""
    graph, rng = Graph(), np.random.default_rng(1)
    graph.inputs = [graph.tensor(name("x"), shape, np.float32)]

    def layer(kind, settings, source, called, weights):
        constant = graph.constant(name(f"{called} weights"), weights.astype(stored))
        if stored != np.float32:
            narrow, constant = constant, graph.tensor(name(f"{called} wide"), weights.shape, np.float32)
            graph.op("DEQUANTIZE", [narrow], [constant], version=3)
        bias = graph.constant(name(f"{called} bias"), np.zeros(16, np.float32))
        result = graph.tensor(name(called), (*shape[:3], 16), np.float32)
        graph.op(kind, [source, constant, bias], [result], settings)
        return result

    plain, depthwise = options("Conv2D", **STEPS), options("DepthwiseConv2D", depthMultiplier=1, **STEPS)
    first = layer("CONV_2D", plain, 0, "first", rng.normal(0, 0.2, (16, 3, 3, 4)) * np.reshape(gains, (-1, 1, 1, 1)))
    middle = layer("DEPTHWISE_CONV_2D", depthwise, first, "middle", rng.normal(0, 0.3, (1, 3, 3, 16)) / gains)
    last = layer("CONV_2D", plain, middle, "last", rng.normal(0, 0.08, (16, 3, 3, 16)))
    scores = graph.tensor(name("scores"), (*shape[:3], 16), np.float32)
    graph.op("SOFTMAX", [last], [scores], options("Softmax", beta=1.0))
    graph.outputs = [scores, middle]
    return graph


def saved(*graphs):
    return builders.tflite_model("model.tflite", *(graphs or [network()]))


def answers(path, samples, resolver=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, samples[0].shape, strict=True)
    interpreter.allocate_tensors()
    found = []
    for sample in samples:
        interpreter.set_tensor(index, sample)
        interpreter.invoke()
        found.append([interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()])
    return [np.array(output) for output in zip(*found, strict=True)]


def snr(path, original="model.tflite", samples=None, resolver=OpResolverType.AUTO):
    samples = images(4, seed=9) if samples is None else samples
    pairs = zip(answers(path, samples, resolver), answers(original, samples), strict=True)
    return min(10 * np.log10(np.sum(b**2) / max(np.sum((a - b) ** 2), 1e-20)) for a, b in pairs)


def edges(path, signature=None):
    model = read_model(path, signature)
    return model.signatures, model.inputs, model.outputs


def weights(path, subgraph=0):
    return [op.inputs[1] for op in operators_of(Path(path), subgraph) if "CONV" in op.type]


@pytest.mark.parametrize("filler", [np.finfo(np.float32).min, -np.inf])
def test_padding_before_a_max_pooling_does_not_widen_the_range(convert, filler):
    graph, rng = Graph(), np.random.default_rng(1)
    x, first, padded, pooled, y = (
        graph.tensor(name, (1, side, side, 4), np.float32) for name, side in zip("abcde", (8, 8, 10, 8, 8), strict=True)
    )

    def convolve(source, result):
        weights = graph.constant(f"w{result}", np.float32(rng.normal(0, 0.2, (4, 3, 3, 4))))
        bias = graph.constant(f"b{result}", np.zeros(4, np.float32))
        graph.op("CONV_2D", [source, weights, bias], [result], options("Conv2D", **STEPS))

    convolve(x, first)
    margins = graph.constant("margins", np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    graph.op("PADV2", [first, margins, graph.constant("filler", np.float32([filler]))], [padded])
    graph.op(
        "MAX_POOL_2D",
        [padded],
        [pooled],
        options("Pool2D", padding=1, strideH=1, strideW=1, filterHeight=3, filterWidth=3),
    )
    convolve(pooled, y)
    graph.inputs, graph.outputs = [x], [y]
    out = convert(saved(graph), "int8")
    assert snr(out) > 25 and all(each.dtype == "int8" for each in weights(out))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", [str, lambda _: "", lambda _: "same"], ids=["named", "unnamed", "repeated"])
def test_a_variant_keeps_the_edges_and_about_the_answers(convert, precision, name):
    out = convert(saved(network(name, (-1, -1, -1, 4))), precision)
    assert edges(out) == edges("model.tflite")
    assert sum(t.data.nbytes for op in operators_of(Path(out)) for t in op.inputs if t) < 8000  # from 12,288
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
        assert PRECISIONS[precision] < snr(out, samples=images(3, 9, (2, 6, 10, 4)), resolver=resolver) < 100


def test_int8_leaves_the_tail_in_float_and_xnnpack_takes_it_whole(convert):
    out = convert(saved(), "int8")
    kinds = {op.type: op.outputs[0].dtype for op in operators_of(Path(out))}
    assert (kinds["CONV_2D"], kinds["DEPTHWISE_CONV_2D"], kinds["SOFTMAX"]) == ("int8", "int8", "float32")
    interpreter = Interpreter(out)
    interpreter.allocate_tensors()
    (delegated,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert set(delegated["outputs"]) == {each["index"] for each in interpreter.get_output_details()}


@pytest.mark.parametrize("precision", ["fp16", "int8-7bit"])
def test_openvino_runs_a_variant(convert, precision):
    import openvino

    compiled = openvino.Core().compile_model(convert(saved(), precision), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    (sample,) = images(1)
    assert np.abs(compiled(sample)[0] - answers("model.tflite", [sample])[0][0]).max() < 0.02


def test_seven_bits(convert):
    assert [np.abs(each.values).max() for each in weights(convert(saved(), "int8-7bit"))] == [63] * 3
    assert [np.abs(each.values).max() for each in weights(convert(saved(), "int8"))] == [127] * 3


@pytest.mark.parametrize("name", [str, lambda _: ""])
def test_only_the_chosen_layers_are_converted(convert, name):
    last = operators_of(Path(saved(network(name))))[2].outputs[0].name
    assert [each.dtype for each in weights(convert("model.tflite", "int8", [last]))] == ["float32", "float32", "int8"]


def test_faint_channels_do_not_drown_beside_a_loud_one(convert):
    out = convert(saved(network(gains=np.float32([16] + [1] * 15))), "int8")
    assert snr(out) > 26
    assert operators_of(Path(out))[1].outputs[0].name == "first/scaled"


def test_fp16_weights_become_int8_and_not_fp16_again(convert):
    saved(network(stored=np.float16))
    out = convert("model.tflite", "int8")
    assert [each.dtype for each in weights(out)] == ["int8"] * 3
    assert snr(out) > 28 and os.path.getsize(out) < os.path.getsize("model.tflite")
    with pytest.raises(NotMade, match="still to be converted to fp16"):
        convert("model.tflite", "fp16")


def test_the_chosen_signature_is_converted_and_the_other_is_left(convert):
    graphs = {"a": network(), "b": network()}
    for key, graph in graphs.items():
        graph.signature(key, {"image": 0}, dict(zip(("scores", "features"), graph.outputs, strict=True)))
    out = convert(saved(*graphs.values()), "int8", signature="b")
    assert [{each.dtype for each in weights(out, k)} for k in (0, 1)] == [{"float32"}, {"int8"}]
    assert edges(out, "b") == edges("model.tflite", "b")
    a, b = (Interpreter(out).get_signature_runner(key)(image=images()[0]) for key in "ab")
    assert 0 < np.abs(a["features"] - b["features"]).max() < 0.1


def test_nothing_is_written_when_nothing_is_converted(convert):
    for layers, words in ((["scores"], "none of the chosen"), ([], "none of the chosen"), (["what"], "no layer what")):
        with pytest.raises(NotMade, match=words):
            convert(saved(), "int8", layers)
    assert not os.path.exists("int8.tflite")
    with pytest.raises(NotMade, match="still to be converted"):
        convert(convert(saved(), "int8"), "int8-7bit")


def test_an_unknown_custom_operator_stops_only_calibration(convert):
    graph = network()
    graph.outputs.append(graph.tensor("mystery", (1,), np.float32))
    graph.op("CUSTOM", graph.outputs[:1], graph.outputs[-1:], custom="Mystery")
    assert operators_of(Path(convert(saved(graph), "fp16")))[-1].type == "Mystery"
    with pytest.raises(NotMade, match=r"cannot run the model.*Mystery"):
        convert("model.tflite", "int8")


def test_a_loop_is_left_as_it_is(convert):
    samples = images(shape=(1, 8))
    assert snr(convert(builders.dense_loop(), "int8", samples=samples), "loop.tflite", samples) > 30


def test_an_old_file_keeps_its_metadata_and_labels(convert, corpus):
    original = corpus / "tflite/mobilenet_v1_0.25_224_fp32.tflite"
    out = convert(original, "int8", samples=images(2, shape=(1, 224, 224, 3)))
    assert edges(out) == edges(original) and read_model(out).inputs[0].normalization.mean == (127.5,)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(out) as new:
        assert new.namelist() == old.namelist() and new.read("labels.txt") == old.read("labels.txt")
    assert {each.dtype for each in weights(out)} == {"int8"}


def flattening(shape):
    """Reshapes to (batch, -1), with the batch read from the input."""
    graph = Graph()
    x, sizes = graph.tensor("x", shape, np.float32), graph.tensor("sizes", (3,), np.int32)
    batch, target = graph.tensor("batch", (1,), np.int32), graph.tensor("target", (2,), np.int32)
    graph.inputs, graph.outputs = [x], [graph.tensor("y", (-1, -1), np.float32)]
    zero, one, rest = (graph.constant(str(k), np.int32([k])) for k in (0, 1, -1))
    graph.op("SHAPE", [x], [sizes], options("Shape", outType=2))
    graph.op("SLICE", [sizes, zero, one], [batch])
    graph.op("CONCATENATION", [batch, rest], [target], options("Concatenation"))
    graph.op("RESHAPE", [x, target], graph.outputs)
    return graph


def test_repair_fixes_sizes_and_folds_shapes(call):
    out = os.path.abspath("repaired.tflite")
    assert call("repair", saved(flattening((-1, -1, 3))), shape=[2, 5, 3], out=out, fix_shapes=False) == []
    assert call("repair", builders.tflite_model("fixed.tflite", network()), out=out, fix_shapes=True) == []
    assert not os.path.exists(out)
    changes = call("repair", "model.tflite", shape=[2, 5, 3], out=out, fix_shapes=True)
    assert changes == ["fixed the dynamic input dimensions", "folded 3 operators on shapes"]
    model, samples = read_model(out), images(2, shape=(2, 5, 3))
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((2, 5, 3), (2, 15))
    assert np.array_equal(answers(out, samples)[0], samples.reshape(2, 2, 15))


def test_repair_does_not_fold_a_shape_that_depends_on_values(call):
    graph = Graph()
    x, above = graph.tensor("x", (-1,), np.float32), graph.tensor("above", (-1,), np.bool_)
    places, sizes = graph.tensor("places", (-1, 1), np.int64), graph.tensor("sizes", (2,), np.int32)
    graph.inputs, graph.outputs = [x], [graph.tensor("y", (2,), np.float32)]
    graph.op("GREATER", [x, graph.constant("zero", np.float32(0))], [above])
    graph.op("WHERE", [above], [places])
    graph.op("SHAPE", [places], [sizes], options("Shape", outType=2))
    graph.op("CAST", [sizes], graph.outputs)
    call("repair", saved(graph), shape=[4], out=os.path.abspath("repaired.tflite"), fix_shapes=True)
    assert answers("repaired.tflite", np.float32([[1, -1, 1, 1]]))[0].tolist() == [[3, 1]]


def test_the_most_sensitive_layer_mends_the_result(call, convert):
    graph = Graph()
    graph.inputs = [graph.tensor("x", (1, 8), np.float32)]
    result = graph.inputs[0]
    # Only "picky" reads a tensor in which one large value leaves the others few steps.
    for name in ("picky", "second", "third", "fourth"):
        matrix = np.linalg.qr(np.random.default_rng(len(name)).normal(size=(8, 8)))[0].astype(np.float32)
        matrix[:, 0] *= name != "picky"
        source, result = result, graph.tensor(name, (1, 8), np.float32)
        inputs = [source, graph.constant(f"{name} weights", matrix), -1]
        graph.op("FULLY_CONNECTED", inputs, [result], options("FullyConnected"))
    graph.outputs, samples = [result], images(32, shape=(1, 8)) * np.float32([100] + [1] * 7)
    arguments = {"precision": "int8", "calibration": calibration(samples)}
    ranked = call("sensitivity", saved(graph), seconds=30, **arguments)
    assert ranked[0][0] == "picky" and ranked[0][1] > 100 * ranked[1][1]
    assert len(call("sensitivity", "model.tflite", seconds=0, **arguments)) == len(ranked) == 4
    assert snr(convert("model.tflite", "int8", samples=samples), samples=samples) < 15
    assert snr(convert("model.tflite", "int8", [name for name, _ in ranked[1:]], samples), samples=samples) > 33


def test_what_only_onnx_files_have_is_not_made(call, convert):
    with pytest.raises(NotMade, match="no 7-bit weights with dynamic ranges"):
        convert(saved(), "int8-dynamic-7bit")
    with pytest.raises(NotMade, match="only ONNX files can be smoothed"):
        call("convert", saved(), out="out", precision="int8", layers=None, calibration=calibration(), smoothed=True)


def test_clipped_ranges_from_samples_of_several_shapes_serve_another_shape(call):
    samples = [images(1, k, (1, 100 + k, 200, 4))[0] for k in range(6)]
    samples[0][0, 0, 0, 0] = 20
    path, found = saved(network(shape=(-1, -1, -1, 4))), []
    for clipped in (False, True):
        out = os.path.abspath(f"{clipped}.tflite")
        call("convert", path, out=out, precision="int8", layers=None, calibration=calibration(samples), clipped=clipped)
        found.append(snr(out, samples=images(2, 9, (1, 13, 7, 4))))
    assert found[1] > found[0] + 1
