"""Tiny models whose right answers follow from arithmetic."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from edgeproof.microbench.tflite_writer import Graph, options, serialize


def onnx_model(name, text, opset=17, ir_version=8, **weights):
    """`text` is a graph in ONNX's own text form, without its name."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), key) for key, value in weights.items())
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(model.SerializeToString())
    return name


def tflite_model(name, *graphs):
    Path(name).write_bytes(serialize(*graphs))
    return name


def double(name="double.onnx"):
    return onnx_model(name, "(float[1,2] x) => (float[1,2] y) { y = Add(x, x) }")


def scaled(name, factor, shape="1,8"):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Mul(x, w) }}"
    return onnx_model(name, text, w=np.float32(factor))


def identity(name, shape, dtype="float"):
    return onnx_model(name, f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def tokens(name="tokens.onnx"):
    text = """(int64[1,3] ids, int64[1,3] type_ids, int64[1,3] attention_mask) => (float[1,3,1] y) {
        narrow = Cast<to = 6>(ids)
        w = Gather(words, narrow)
        s = Gather(segments, type_ids)
        y = Add(w, s)
    }"""
    words, segments = np.arange(1, 11, dtype=np.float32)[:, None], np.float32([[100], [200]])
    return onnx_model(name, text, words=words, segments=segments)


def open_convolution(name="open.onnx"):
    text = "(float[n,1,h,w] x) => (float[n,1,oh,ow] y) { y = Conv(x, k) }"
    return onnx_model(name, text, k=np.ones((1, 1, 3, 3), np.float32))


def saturating(name="saturating.onnx"):
    text = "(uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }"
    return onnx_model(name, text, w=np.full((64, 16), 127, np.int8))


def dequantizer(name, shape=(1, 3), dtype=np.int8, scale=1 / 255, zero_point=-128):
    graph = Graph()
    graph.inputs = [graph.tensor("x", shape, dtype, scale=scale, zero_point=zero_point)]
    graph.outputs = [graph.tensor("y", shape, np.float32)]
    graph.op("DEQUANTIZE", graph.inputs, graph.outputs, version=2)
    return tflite_model(name, graph)


def multiplier(factors, shape=(1, 4)):
    """A graph with an output x * factor for each name in `factors`."""
    graph = Graph()
    graph.inputs = [graph.tensor("x", shape, np.float32)]
    for name, factor in factors.items():
        graph.outputs.append(graph.tensor(name, shape, np.float32))
        weight = graph.constant(f"{name} factor", np.float32([factor]))
        graph.op("MUL", [*graph.inputs, weight], graph.outputs[-1:], options("Mul"))
    return graph


def channel_means():
    nchw = onnx_model(
        "nchw.onnx", "(float[1,3,4,4] x) => (float[1,3] y) { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
    )
    graph = Graph()
    graph.inputs, graph.outputs = [graph.tensor("x", (1, 4, 4, 3), np.float32)], [graph.tensor("y", (1, 3), np.float32)]
    graph.op("MEAN", [*graph.inputs, graph.constant("axes", np.int32([1, 2]))], graph.outputs, options("Reducer"))
    return nchw, tflite_model("nhwc.tflite", graph)


def accumulator(name="state.tflite"):
    """Gives the sum of all inputs since it was loaded."""
    graph = Graph()
    graph.inputs, graph.outputs = [graph.tensor("x", (1, 1), np.float32)], [graph.tensor("y", (1, 1), np.float32)]
    weights = [graph.constant(key, np.ones((1, 1), np.float32)) for key in ("input weight", "state weight")]
    bias, state = graph.constant("bias", np.float32([0])), graph.tensor("state", (1, 1), np.float32, variable=True)
    graph.op("RNN", [*graph.inputs, *weights, bias, state], graph.outputs, options("RNN"))
    return tflite_model(name, graph)


def split_by_cumsum(name="split.tflite"):
    graph = Graph()
    x, doubled, summed, y = (graph.tensor(key, (1, 3), np.float32) for key in ("x", "doubled", "summed", "y"))
    graph.op("ADD", [x, x], [doubled], options("Add"))
    graph.op("CUMSUM", [doubled, graph.constant("axis", np.int32(1))], [summed], options("Cumsum"))
    graph.op("ADD", [summed, summed], [y], options("Add"))
    graph.inputs, graph.outputs = [x], [y]
    return tflite_model(name, graph)


def custom_operator(name, code):
    graph = Graph()
    graph.inputs, graph.outputs = ([graph.tensor(key, (1, 4), np.uint8, scale=0.5)] for key in "xy")
    graph.op("CUSTOM", graph.inputs, graph.outputs, custom=code)
    return tflite_model(name, graph)


def openvino_ir(name, source):
    import openvino

    openvino.save_model(openvino.Core().read_model(source), name, compress_to_fp16=False)
    return name


def three_products(name="three.onnx"):
    """Matrix products of 32, 128 and 32 MACs."""
    text = "(float[1,4] x) => (float[1,2] y) { p = MatMul(x, u) q = MatMul(p, v) y = MatMul(q, w) }"
    rng = np.random.default_rng(0)
    shapes = {"u": (4, 8), "v": (8, 16), "w": (16, 2)}
    model = onnx.load(onnx_model(name, text, **{k: rng.random(shape, np.float32) for k, shape in shapes.items()}))
    for node, called in zip(model.graph.node, ("first", "middle", "last"), strict=True):
        node.name = called
    onnx.save(model, name)
    return name


def dense(graph, source, width, outputs, name):
    weights = np.random.default_rng(outputs).random((outputs, width), np.float32)
    result = graph.tensor(name, (1, outputs), np.float32)
    graph.op(
        "FULLY_CONNECTED", [source, graph.constant(f"{name} weights", weights), -1], [result], options("FullyConnected")
    )
    return result


def split_by_normalization(name="normalized.tflite"):
    """Dense layers of 96 and 32 MACs, with an operator between them that neither the GPU nor XNNPACK takes."""
    graph = Graph()
    graph.inputs, middle = [graph.tensor("x", (1, 12), np.float32)], graph.tensor("middle", (1, 8), np.float32)
    graph.op("L2_NORMALIZATION", [dense(graph, graph.inputs[0], 12, 8, "first")], [middle], options("L2Norm"))
    graph.outputs = [dense(graph, middle, 8, 4, "last")]
    return tflite_model(name, graph)


def edgetpu_pair(stem="model", compiled_name=None):
    """A plain model, and a twin in which the Edge TPU's operator stands for all but the last of its three."""

    def build(name, compiled):
        graph = Graph()
        x, a, b = (graph.tensor(key, (1, 16), np.uint8, scale=0.5) for key in "xab")
        graph.inputs, graph.outputs = [x], [graph.tensor("y", (1, 16), np.float32)]
        if compiled:
            graph.op("CUSTOM", [x], [b], custom="edgetpu-custom-op")
        else:
            graph.op("MAXIMUM", [x, x], [a], options("MaximumMinimum"), version=2)
            graph.op("MINIMUM", [a, a], [b], options("MaximumMinimum"), version=2)
        graph.op("DEQUANTIZE", [b], graph.outputs)
        return tflite_model(name, graph)

    return build(f"{stem}.tflite", False), build(compiled_name or f"{stem}_edgetpu.tflite", True)


def dense_loop(name="loop.tflite"):
    """A dense layer three times in a loop, and another after it."""
    main, condition, body = Graph(), Graph(), Graph()
    for graph in (condition, body):
        graph.inputs = [graph.tensor("count", (1,), np.int32), graph.tensor("value", (1, 8), np.float32)]
    condition.outputs = [condition.tensor("more", (1,), np.bool_)]
    condition.op("LESS", [condition.inputs[0], condition.constant("three", np.int32([3]))], condition.outputs)
    body.outputs = [body.tensor("next", (1,), np.int32), dense(body, body.inputs[1], 8, 8, "inner")]
    body.op("ADD", [body.inputs[0], body.constant("one", np.int32([1]))], body.outputs[:1], options("Add"))
    main.inputs = [main.tensor("x", (1, 8), np.float32)]
    ends = [main.tensor("count", (1,), np.int32), main.tensor("looped", (1, 8), np.float32)]
    loop = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    main.op("WHILE", [main.constant("zero", np.int32([0])), *main.inputs], ends, loop)
    main.outputs = [dense(main, ends[1], 8, 4, "y")]
    return tflite_model(name, main, condition, body)
