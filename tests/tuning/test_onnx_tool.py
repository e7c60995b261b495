import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from edgeproof.variants.tools.for_onnx import calibration, convert, graphs, repair, sensitivity

PRECISIONS = ["fp16", "int8", "int8-7bit", "int8-dynamic"]
IMAGE = [1, 4, 8, 8]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def value(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def tensors(weights):
    return [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()]


def build(nodes, weights, takes=IMAGE, gives=IMAGE, opset=13, listed=False, **saving):
    """Writes a model from x to y, and samples for it."""
    inputs = [value("x", takes)] + [value(name, values.shape) for name, values in weights.items() if listed]
    graph = helper.make_graph(nodes, "test", inputs, [value("y", gives)], tensors(weights))
    Path("user").mkdir()
    network = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    onnx.save(network, "user/model.onnx", **saving)
    shape = [size if isinstance(size, int) else 1 for size in takes]
    np.savez("samples.npz", **{f"{k}/0": noise(*shape, seed=k) for k in range(16)})
    inputs = [{"name": "x", "tensor": "x", "dtype": "float32", "shape": shape}]
    return {"path": str(Path("user/model.onnx").resolve()), "inputs": inputs}


def conv(source, weight, result):
    return make_node("Conv", [source, weight], [result], kernel_shape=[3, 3], pads=[1] * 4)


def three_convs(**options):
    nodes = [conv("x", "w1", "a"), make_node("Relu", ["a"], ["ar"]), conv("ar", "w2", "b")]
    nodes += [make_node("Relu", ["b"], ["br"]), conv("br", "w3", "y")]
    weights = {f"w{k}": noise(4, 4, 3, 3, seed=k) / 4 for k in (1, 2, 3)}
    return build(nodes, weights, **options)


def answers(path, options=None):
    session = onnxruntime.InferenceSession(path, options or exact_kernels())
    with np.load("samples.npz") as samples:
        return np.stack([session.run(["y"], {"x": sample})[0] for sample in samples.values()]), session


def exact_kernels():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without VNNI the fast kernels saturate, which is not the converter's doing.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def error(model, path="out.onnx"):
    onnx.checker.check_model(path, full_check=True)
    right, found = answers(model["path"])[0], answers(path)[0]
    return np.sqrt(np.mean((right - found) ** 2) / np.mean(right**2))


def kernels(path="out.onnx"):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    found, session = answers(path, options)
    events = json.loads(Path(session.end_profiling()).read_text())
    counts = Counter(event["args"]["op_name"] for event in events if event["cat"] == "Node")
    return Counter({name: count // len(found) for name, count in counts.items()})


def operators(path="out.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_repair_unlists_weights_fuses_norms_and_fixes_sizes():
    nodes = [conv("x", "w", "a"), make_node("BatchNormalization", ["a", "s", "b", "m", "v"], ["y"])]
    weights = {"w": noise(4, 4, 3, 3), "s": noise(4), "b": noise(4, seed=1), "m": noise(4), "v": noise(4) ** 2 + 1}
    model = build(nodes, weights, takes=["n", 4, 8, 8], gives=["n", 4, 8, 8], opset=9, listed=True)
    changes = repair(model, "out.onnx", True)
    assert changes == ["took 5 weights off the input list", "fixed the dynamic input dimensions", "fused 1 batch norm"]
    assert operators() == ["Conv"] and error(model) < 1e-5
    session = answers("out.onnx")[1]
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [IMAGE, IMAGE]
    repair(model, "open.onnx", False)
    assert answers("open.onnx")[1].get_inputs()[0].shape == ["n", 4, 8, 8]


def test_repair_writes_nothing_for_a_clean_or_converted_file():
    model = three_convs()
    assert repair(model, "out.onnx", True) == []
    for precision in PRECISIONS:
        convert(model, f"{precision}.onnx", precision, None, "samples.npz")
        assert repair(model | {"path": f"{precision}.onnx"}, "out.onnx", True) == []
        with pytest.raises(ValueError, match="already"):
            convert(model | {"path": f"{precision}.onnx"}, "out.onnx", "int8", None, "samples.npz")
    assert not Path("out.onnx").exists()


def test_repair_does_not_write_out_weights_that_are_stored_small():
    nodes = [make_node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT), make_node("MatMul", ["x", "wide"], ["y"])]
    model = build(nodes, {"w": np.ones((512, 512), np.int8)}, takes=["n", 512], gives=["n", 512])
    assert repair(model, "out.onnx", True) == ["fixed the dynamic input dimensions"]
    assert Path("out.onnx").stat().st_size < 300_000


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_old_open_model_with_external_weights_converts_the_same_twice(precision):
    shape = ["n", 4, 8, 8]
    model = three_convs(takes=shape, gives=shape, opset=7, listed=True, save_as_external_data=True, size_threshold=0)
    before = {path: path.read_bytes() for path in Path("user").iterdir()}
    convert(model, "out.onnx", precision, None, "samples.npz")
    convert(model, "again.onnx", precision, None, "samples.npz")
    assert Path("out.onnx").read_bytes() == Path("again.onnx").read_bytes()
    assert {path: path.read_bytes() for path in Path("user").iterdir()} == before
    assert 1e-5 < error(model) < (0.002 if precision == "fp16" else 0.04)
    graph = onnx.load("out.onnx").graph
    assert (list(graph.input), list(graph.output)) == ([value("x", shape)], [value("y", shape)])


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("int8-7bit", 64)])
def test_int8_runs_on_integer_kernels_from_end_to_end(precision, largest):
    convert(three_convs(), "out.onnx", precision, None, "samples.npz")
    ran = kernels()
    assert (ran["QLinearConv"], ran["QuantizeLinear"], ran["DequantizeLinear"], ran["Relu"]) == (3, 1, 1, 0)
    stored = [numpy_helper.to_array(weight) for weight in onnx.load("out.onnx").graph.initializer]
    assert {int(peak) for w in stored if w.ndim == 4 for peak in np.abs(w).max(axis=(1, 2, 3))} == {largest}


def test_a_pool_before_its_activation_stays_integer():
    pool = make_node("MaxPool", ["a"], ["p"], kernel_shape=[3, 3], pads=[1] * 4)
    nodes = [conv("x", "w", "a"), pool, make_node("Relu", ["p"], ["b"]), conv("b", "w", "y")]
    model = build(nodes, {"w": noise(4, 4, 3, 3)})
    convert(model, "out.onnx", "int8", None, "samples.npz")
    assert kernels()["DequantizeLinear"] == 1 and error(model) < 0.03


def test_nodes_of_one_name_are_told_apart():
    model = three_convs()
    network = onnx.load(model["path"])
    for node in network.graph.node:
        node.name = "same"
    onnx.save(network, "same.onnx")
    convert(model | {"path": "same.onnx"}, "out.onnx", "int8", ["b"], "samples.npz")
    assert kernels()["QLinearConv"] == 1 and error(model) < 0.04


def test_openvino_reads_the_int8_file():
    openvino = pytest.importorskip("openvino")
    model = three_convs(opset=9)
    convert(model, "out.onnx", "int8-7bit", ["a", "y"], "samples.npz")
    found = openvino.Core().compile_model("out.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(noise(*IMAGE))[0]
    right = answers(model["path"])[0][0]
    assert np.abs(found - right).max() < 0.05 * np.abs(right).max()


def test_a_layer_left_out_stays_float_between_integer_ones_and_calibration_runs_once(monkeypatch):
    model = three_convs(opset=9)
    convert(model, "all.onnx", "int8", None, "samples.npz")
    monkeypatch.setattr(calibration, "read_samples", None)
    convert(model, "out.onnx", "int8", ["a", "y"], "samples.npz")
    ran = kernels()
    assert (ran["QLinearConv"], ran["Conv"] + ran["FusedConv"]) == (2, 1)
    assert error(model) < 0.04


@pytest.mark.parametrize("shape", [[2, 16], [1, 5, 16], ["n", 5, 16]])
def test_a_matmul_with_a_bias_is_integer_and_the_softmax_after_it_is_not(shape):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["a", "b"], ["c"])]
    nodes.append(make_node("Softmax", ["c"], ["y"]))
    model = build(nodes, {"w": noise(16, 16) / 4, "b": noise(16)}, takes=shape, gives=shape)
    convert(model, "out.onnx", "int8", None, "samples.npz")
    ran = kernels()
    assert (ran["MatMulIntegerToFloat"], ran["Softmax"], ran["QuantizeLinear"], ran["Gemm"]) == (1, 1, 1, 0)
    assert error(model) < 0.03


def test_a_float_layer_does_not_get_the_rounded_weights_of_an_integer_one():
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("MatMul", ["a", "w"], ["y"])]
    convert(build(nodes, {"w": noise(8, 8)}, [1, 8], [1, 8]), "out.onnx", "int8", ["a"], "samples.npz")
    graph = onnx.load("out.onnx").graph
    stored = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    assert np.array_equal(stored[graph.node[-1].input[1]], noise(8, 8))


def test_channels_of_very_different_size_all_keep_their_precision():
    sizes = np.float32([1, 1, 30, 1]).reshape(4, 1, 1, 1)
    nodes = [conv("x", "w", "a"), make_node("Relu", ["a"], ["ar"]), make_node("Conv", ["ar", "d"], ["y"], group=4)]
    model = build(nodes, {"w": noise(4, 4, 3, 3) * sizes, "d": 1 / sizes})
    convert(model, "out.onnx", "int8", None, "samples.npz")
    assert error(model) < 0.025


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_to_convert_is_refused(precision):
    with pytest.raises(ValueError, match="none of the chosen layers"):
        convert(three_convs(), "out.onnx", precision, ["absent"], "samples.npz")
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
@pytest.mark.parametrize("seconds", [0, 60])
def test_the_layer_that_reads_an_outlier_ranks_first_and_keeping_it_mends_the_model(precision, seconds):
    nodes = [make_node("MatMul", ["x", "w1"], ["a"]), make_node("Add", ["a", "outlier"], ["ao"])]
    nodes += [make_node("MatMul", ["ao", "w2"], ["b"]), make_node("Gemm", ["b", "w3"], ["y"])]
    outlier = np.float32([1000] + [0] * 63)
    weights = {"w1": noise(64, 64) / 8, "outlier": outlier, "w2": noise(64, 64, seed=1) * (outlier == 0)[:, None]}
    model = build(nodes, weights | {"w3": noise(64, 64, seed=2)}, takes=[1, 64], gives=[1, 64])
    ranked = [name for name, _ in sensitivity(model, precision, "samples.npz", seconds)]
    assert ranked[0] == "b" and sorted(ranked) == ["a", "b", "y"]
    convert(model, "all.onnx", precision, None, "samples.npz")
    convert(model, "out.onnx", precision, ranked[1:], "samples.npz")
    assert error(model) < 0.03 and error(model, "all.onnx") > 0.3


def test_layers_that_overflow_fp16_rank_first_and_keep_their_values_in_float():
    nodes = [conv("x", "w", "a"), make_node("Mul", ["a", "big"], ["b"]), make_node("Div", ["b", "big"], ["c"])]
    model = build([*nodes, conv("c", "w", "y")], {"w": noise(4, 4, 3, 3), "big": np.float32(1e6)})
    ranked = [name for name, _ in sensitivity(model, "fp16", "samples.npz", 60)]
    assert set(ranked[:2]) == {"b", "c"}
    convert(model, "out.onnx", "fp16", ranked[2:], None)
    plain = exact_kernels()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert np.isfinite(answers("out.onnx", plain)[0]).all() and error(model) < 0.002
    assert operators().count("Cast") == 4


@pytest.mark.parametrize("layers", [None, ["inner"]])
@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic"])
def test_branches_convert_even_when_they_share_names(precision, layers):
    def branch(seed):
        nodes = [conv("x", "w", "inner"), make_node("Max", ["inner", "x"], ["high"]), conv("high", "w", "result")]
        weights = tensors({"w": noise(4, 4, 3, 3, seed=seed)})
        return helper.make_graph(nodes, "branch", [], [value("result", IMAGE)], weights)

    nodes = [make_node("ReduceSum", ["x"], ["sum"], keepdims=0), make_node("Greater", ["sum", "zero"], ["which"])]
    nodes.append(make_node("If", ["which"], ["y"], then_branch=branch(1), else_branch=branch(2)))
    model = build(nodes, {"zero": np.float32(0)})
    convert(model, "out.onnx", precision, layers, None)
    assert 1e-5 < error(model) < 0.03
    with pytest.raises(ValueError, match="Try int8-dynamic"):
        convert(model, "out.onnx", "int8", None, "samples.npz")


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
@pytest.mark.parametrize(("operator", "second"), [("MatMul", {}), ("Gemm", {}), ("Gemm", {"transB": 1})])
def test_layers_that_share_a_weight_load_with_the_switch_against_saturation(precision, operator, second):
    nodes = [make_node(operator, ["x", "w"], ["a"]), make_node(operator, ["a", "w"], ["y"], **second)]
    model = build(nodes, {"w": noise(32, 32)}, [1, 32], [1, 32])
    convert(model, "out.onnx", precision, None, "samples.npz")
    assert 1e-5 < error(model) < 0.03


@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_too_large_for_one_file_go_beside_it(precision, monkeypatch):
    monkeypatch.setattr(graphs, "LARGEST_SINGLE_FILE", 1000)
    model = build([make_node("MatMul", ["x", "w"], ["y"])], {"w": noise(64, 64)}, [1, 64], [1, 64], opset=9)
    convert(model, "out.onnx", precision, None, "samples.npz")
    assert Path("out.onnx.data").stat().st_size >= 64 * 64 > Path("out.onnx").stat().st_size
    assert error(model) < 0.03


def test_sizes_stay_open_where_fixing_them_would_stop_the_file_from_loading(corpus):
    shapes = {"input": [1, 576], "state": [2, 1, 128], "sr": []}
    inputs = [{"tensor": name, "shape": shape} for name, shape in shapes.items()]
    assert repair({"path": str(corpus / "onnx/silero_vad.onnx"), "inputs": inputs}, "out.onnx", True) == []


@pytest.mark.parametrize(("precision", "largest"), [("int8-dynamic", 127), ("int8-dynamic-7bit", 64)])
def test_dynamic_int8_is_one_kernel_with_its_bias(precision, largest):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["a", "b"], ["y"])]
    model = build(nodes, {"w": noise(64, 64), "b": noise(64)}, ["n", 5, 64], ["n", 5, 64])
    convert(model, "out.onnx", precision, None, None)
    assert kernels() == {"DynamicQuantizeMatMul": 1} and error(model) < 0.03
    stored = [numpy_helper.to_array(weight) for weight in onnx.load("out.onnx").graph.initializer]
    assert {int(peak) for w in stored if w.ndim == 2 for peak in np.abs(w).max(0)} == {largest}


def test_7_bit_dynamic_weights_cannot_saturate():
    model = build([make_node("MatMul", ["x", "w"], ["y"])], {"w": np.ones((64, 64), np.float32)}, [1, 64], [1, 64])
    convert(model, "out.onnx", "int8-dynamic-7bit", None, None)
    found = onnxruntime.InferenceSession("out.onnx").run(None, {"x": np.ones((1, 64), np.float32)})[0]
    assert np.allclose(found, 64, rtol=1e-4)


@pytest.mark.parametrize("precision", ["int8-7bit", "int8-dynamic-7bit"])
@pytest.mark.parametrize("source", ["norm", "layer", "residual"])
def test_smoothing_removes_an_outlying_channel_and_adds_a_mul_only_where_it_must(precision, source):
    sizes = np.float32([100] + [1] * 63)
    first = make_node("LayerNormalization", ["x", "s", "b"], ["a"])
    if source == "layer":
        first = make_node("Gemm", ["x", "v", "b"], ["a"])
    nodes = [first, make_node("MatMul", ["a", "w"], ["c"]), make_node("Identity", ["c"], ["y"])]
    if source == "residual":
        nodes[-1:] = [make_node("Div", ["a", "s"], ["d"]), make_node("Add", ["c", "d"], ["y"])]
    weights = {"s": sizes, "b": noise(64), "v": noise(64, 64, seed=1) * sizes, "w": noise(64, 64) / sizes[:, None]}
    model = build(nodes, weights, [8, 64], [8, 64], opset=17)
    convert(model, "plain.onnx", precision, ["c"], "samples.npz")
    convert(model, "out.onnx", precision, ["c"], "samples.npz", smoothed=True)
    assert error(model) < 0.05 < 0.15 < error(model, "plain.onnx")
    assert len(operators()) - len(operators("plain.onnx")) == (source == "residual")


def test_clipping_leaves_out_a_rare_outlier():
    shape = [8192, 32]
    model = build([make_node("MatMul", ["x", "w"], ["y"])], {"w": np.eye(32, dtype=np.float32)}, shape, shape)
    samples = [noise(*shape, seed=k) for k in range(4)]
    samples[0][0, 0] = 40
    np.savez("outlier.npz", **{f"{k}/0": sample for k, sample in enumerate(samples)})
    convert(model, "plain.onnx", "int8", None, "outlier.npz")
    convert(model, "out.onnx", "int8", None, "outlier.npz", clipped=True)
    assert error(model) < 0.8 * error(model, "plain.onnx")


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_a_patch_embedding_stays_float_unless_it_is_asked_for(precision):
    nodes = [conv("x", "w", "a"), make_node("MatMul", ["a", "m"], ["y"])]
    model = build(nodes, {"w": noise(4, 4, 3, 3), "m": noise(8, 512)}, gives=[1, 4, 8, 512])
    convert(model, "out.onnx", precision, None, "samples.npz")
    assert not {"QLinearConv", "ConvInteger"} & set(kernels())
    convert(model, "out.onnx", precision, ["a"], "samples.npz")
    assert {"QLinearConv", "ConvInteger"} & set(kernels())


def test_repair_shortens_a_hard_swish_and_folds_factors_but_no_offset_into_padding():
    steps = [("Mul", "a k b"), ("Add", "b o c"), ("Add", "c three d"), ("Clip", "d zero six e"), ("Mul", "c e f")]
    steps += [("Div", "f six g"), ("Mul", "k g h"), ("Add", "h o i"), ("Conv", "i p j"), ("Add", "j o l")]
    steps += [("Relu", "l m"), ("Add", "m o n")]
    nodes = [make_node(kind, names.split()[:-1], names.split()[-1:]) for kind, names in steps]
    weights = {"w": noise(4, 4, 3, 3), "p": noise(4, 4, 1, 1), "k": np.float32([0.7]), "o": np.float32([0.4])}
    weights |= {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
    model = build([conv("x", "w", "a"), *nodes, conv("n", "w", "y")], weights)
    assert repair(model, "out.onnx", False) == ["folded 8 operators"]
    assert operators() == ["Conv", "HardSwish", "Conv", "Relu", "Add", "Conv"] and error(model) < 1e-5


def test_a_smoothed_range_has_room_for_a_channel_that_calibration_never_saw_excited():
    def excited(channel):
        values = noise(8, 64, seed=channel)
        values[0, channel] = 60
        return values

    model = build([make_node("MatMul", ["x", "w"], ["y"])], {"w": noise(64, 64)}, [8, 64], [8, 64])
    np.savez("sparse.npz", **{f"{k}/0": excited(k) for k in range(8)})
    np.savez("samples.npz", **{f"{k}/0": excited(k + 8) for k in range(8)})
    convert(model, "out.onnx", "int8", None, "sparse.npz", smoothed=True)
    assert error(model) < 0.05
