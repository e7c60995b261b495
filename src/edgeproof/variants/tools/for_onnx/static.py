"""int8 with calibrated ranges, as QuantizeLinear and DequantizeLinear around the operators."""

from collections.abc import Collection

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from .calibration import Summary
from .graphs import all_types, copy_of
from .placement import ACTIVATIONS, ARITHMETIC, FLOAT_RESULT, MOVERS, fused_activations, place


def to_int8(
    source: ModelProto, seen: dict[str, Summary], layers: Collection[str] | None, bits: int
) -> ModelProto | None:
    chosen = place(source.graph, seen, layers)
    if not chosen:
        return None
    model = copy_of(source)
    typed = {name for name, kind in all_types(model.graph).items() if kind}
    model.graph.value_info.extend(
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in seen if n not in typed
    )
    ranges = {name: (summary.low, summary.high) for name, summary in seen.items()}
    names = {node.name for node in chosen}
    for name, activation in fused_activations(model.graph).items():
        if activation.name in names:
            ranges[name] = ranges[activation.output[0]]
    data = {name: TensorData(lowest=np.float32(low), highest=np.float32(high)) for name, (low, high) in ranges.items()}
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=bits == 7,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, data),
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        extra_options={"OpTypesToExcludeOutputQuantization": FLOAT_RESULT},
    )
    result: ModelProto = quantizer.quantize_model()
    _shield_float_layers(result.graph, names, {node.name for node in source.graph.node} - names)
    return result


def _shield_float_layers(graph: GraphProto, integer: set[str], floating: set[str]) -> None:
    maker = {name: node for node in graph.node for name in node.output}

    def unrounded(name: str) -> str:
        """The tensor before its quantizer, if a float layer made it."""
        last = maker.get(name)
        first = maker.get(last.input[0]) if last and last.op_type == "DequantizeLinear" else None
        if first is None or first.op_type != "QuantizeLinear" or first.name in floating:
            return name
        origin = maker.get(first.input[0])
        return name if origin and origin.name in integer and origin.op_type not in FLOAT_RESULT else str(first.input[0])

    for node in graph.node:
        if node.name in floating:
            node.input[:] = [unrounded(name) for name in node.input]
    # ONNX Runtime quantizes, as it loads, a float layer that it finds between two quantizers. A Sum of one tensor
    # changes nothing, but hides that pattern.
    for node in list(graph.node):
        origin = maker.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        while origin and origin.name in floating and origin.op_type in ACTIVATIONS | MOVERS:
            origin = maker.get(origin.input[0])
        if (
            origin
            and origin.name in floating
            and origin.op_type in {"Conv", "ConvTranspose", "Softmax", *FLOAT_RESULT, *ARITHMETIC}
        ):
            shield = f"{node.input[0]}_float"
            graph.node.append(helper.make_node("Sum", [node.input[0]], [shield], name=shield))
            node.input[0] = shield
