"""Turns the trained demo network into float TFLite, full-integer TFLite and ONNX files."""

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from demo_network import KERNEL, Floats, Network
from onnx import helper, numpy_helper

from edgeproof.microbench.tflite_writer import Graph, options, serialize

INPUT_NAME = "image"
OUTPUT_NAME = "probabilities"

# The versions in which each operator gained int8 support.
_INT8_VERSIONS = {"CONV_2D": 3, "MEAN": 2, "FULLY_CONNECTED": 4, "SOFTMAX": 2}

Quantization = tuple[float, int]  # scale, zero point


def float_tflite(network: Network, side: int) -> bytes:
    return _tflite(network, side, None)


def int8_tflite(network: Network, calibration_images: Floats) -> bytes:
    """Quantize after training, with each activation's range taken from the calibration images."""
    seen = network.forward(calibration_images)
    quantizations = {
        INPUT_NAME: (1 / 255, -128),
        **{f"conv{number}": _covering(values) for number, values in enumerate(seen.maps[1:], 1)},
        "pooled": _covering(seen.pooled),
        "logits": _covering(seen.logits),
        OUTPUT_NAME: (1 / 256, -128),  # fixed by the TFLite specification for softmax
    }
    return _tflite(network, calibration_images.shape[1], quantizations)


def float_onnx(network: Network, side: int) -> bytes:
    nodes = []
    constants = {"logits/weights": network.dense_weights, "logits/bias": network.dense_bias}
    previous = INPUT_NAME
    for number, layer in enumerate(network.convolutions, 1):
        name = f"conv{number}"
        parameters = {f"{name}/weights": layer.weights.transpose(0, 3, 1, 2), f"{name}/bias": layer.bias}
        constants |= parameters
        nodes += [
            helper.make_node(
                "Conv",
                [previous, *parameters],
                [f"{name}/sums"],
                kernel_shape=[KERNEL, KERNEL],
                strides=[layer.stride, layer.stride],
            ),
            helper.make_node("Relu", [f"{name}/sums"], [name]),
        ]
        previous = name
    nodes += [
        helper.make_node("GlobalAveragePool", [previous], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["pooled"]),
        helper.make_node("Gemm", ["pooled", "logits/weights", "logits/bias"], ["logits"], transB=1),
        helper.make_node("Softmax", ["logits"], [OUTPUT_NAME], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "shapes",
        [helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(OUTPUT_NAME, onnx.TensorProto.FLOAT, [1, len(network.dense_bias)])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


def _covering(values: Floats) -> Quantization:
    # Zero has to be exactly representable, so the range always includes it.
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    scale = (high - low) / 255
    return scale, round(-128 - low / scale)


class _Chain:
    """A TFLite graph in which each operator feeds the next; int8 if given quantizations, else float."""

    def __init__(self, input_shape: list[int], quantizations: dict[str, Quantization] | None) -> None:
        self.graph = Graph()
        self._quantizations = quantizations
        self._last_name = INPUT_NAME
        self._last = self._activation(INPUT_NAME, input_shape)
        self.graph.inputs = [self._last]

    def append(self, kind: str, name: str, shape: list[int], constants: list[int], settings: object) -> None:
        output = self._activation(name, shape)
        version = 1 if self._quantizations is None else _INT8_VERSIONS[kind]
        self.graph.op(kind, [self._last, *constants], [output], settings, version=version)
        self._last_name, self._last = name, output
        self.graph.outputs = [output]

    def parameters(self, name: str, weights: Floats, bias: Floats) -> list[int]:
        """Add the weights and bias of the operator that is appended next."""
        if self._quantizations is None:
            return [self.graph.constant(f"{name}/weights", weights), self.graph.constant(f"{name}/bias", bias)]
        rows = weights.reshape(len(bias), -1)
        weight_scales = np.abs(rows).max(axis=1) / 127
        bias_scales = weight_scales * self._quantizations[self._last_name][0]
        int8_weights = np.round(rows / weight_scales[:, None]).astype(np.int8).reshape(weights.shape)
        int32_bias = np.round(bias / bias_scales).astype(np.int32)
        return [
            self.graph.constant(f"{name}/weights", int8_weights, scale=weight_scales),
            self.graph.constant(f"{name}/bias", int32_bias, scale=bias_scales),
        ]

    def _activation(self, name: str, shape: list[int]) -> int:
        if self._quantizations is None:
            return self.graph.tensor(name, shape, np.float32)
        scale, zero_point = self._quantizations[name]
        return self.graph.tensor(name, shape, np.int8, scale=scale, zero_point=zero_point)


def _tflite(network: Network, side: int, quantizations: dict[str, Quantization] | None) -> bytes:
    chain = _Chain([1, side, side, 3], quantizations)
    for number, layer in enumerate(network.convolutions, 1):
        name = f"conv{number}"
        side = layer.output_side(side)
        settings = options(
            "Conv2D",
            padding=schema.Padding.VALID,
            strideW=layer.stride,
            strideH=layer.stride,
            fusedActivationFunction=schema.ActivationFunctionType.RELU,
        )
        parameters = chain.parameters(name, layer.weights, layer.bias)
        chain.append("CONV_2D", name, [1, side, side, len(layer.bias)], parameters, settings)

    graph = chain.graph
    classes, channels = network.dense_weights.shape
    axes = graph.constant("pooled/axes", np.array([1, 2], np.int32))
    chain.append("MEAN", "pooled", [1, channels], [axes], options("Reducer", keepDims=False))
    parameters = chain.parameters("logits", network.dense_weights, network.dense_bias)
    chain.append("FULLY_CONNECTED", "logits", [1, classes], parameters, options("FullyConnected"))
    chain.append("SOFTMAX", OUTPUT_NAME, [1, classes], [], options("Softmax", beta=1.0))
    graph.signature("serving_default", {INPUT_NAME: graph.inputs[0]}, {OUTPUT_NAME: graph.outputs[0]})
    return serialize(graph)
