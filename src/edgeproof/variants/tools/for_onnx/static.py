"""int8 with calibrated ranges, as QuantizeLinear and DequantizeLinear around the operators."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from .balance import balanced, by_input_channel, overwrite
from .calibration import Calibration, Summary
from .graphs import all_types, copy_of, readers, separate_weights, unshare_weights
from .placement import FLOAT_RESULT, fused_activations, place
from .shields import shield

# The largest weight that ONNX Runtime's quantizer gives.
WEIGHT_STEPS = {"int8": 127, "int8-7bit": 64}


@lru_cache(maxsize=1)
def starting_point(calibration: Calibration) -> tuple[ModelProto, dict[str, Summary]]:
    model, seen = balanced(calibration.model, calibration.seen)
    typed = {name for name, kind in all_types(model.graph).items() if kind}
    untyped = [name for name in seen if name not in typed]
    model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in untyped)
    return model, seen


def to_int8(calibration: Calibration, precision: str, layers: Collection[str] | None) -> ModelProto | None:
    source, seen = starting_point(calibration)
    model = copy_of(source)
    chosen = place(model.graph, seen, layers)
    if not chosen:
        return None
    names = {node.name for node in chosen}
    # ONNX Runtime's switch against saturation rewrites a weight for each reader, and fails at the second.
    unshare_weights(model, [(node, 1) for node in chosen if node.op_type in FLOAT_RESULT])
    separate_weights(model, names)
    _correct_biases(model.graph, chosen, seen, WEIGHT_STEPS[precision])
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=precision == "int8-7bit",
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=_ranges(model.graph, chosen, seen),
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        extra_options={"OpTypesToExcludeOutputQuantization": FLOAT_RESULT},
    )
    result: ModelProto = quantizer.quantize_model()
    shield(result.graph, names, {node.name for node in source.graph.node} - names)
    return result


def _ranges(graph: GraphProto, chosen: list[NodeProto], seen: dict[str, Summary]) -> Any:
    names = {node.name for node in chosen}
    found = {name: seen[name] for node in chosen for name in (*node.input, *node.output) if name in seen}
    fused, users = fused_activations(graph), readers(graph)
    found |= {name: seen[node.output[0]] for name, node in fused.items() if node.name in names}
    # A pool keeps its input's range, so the activation after it can as well clamp before it.
    outputs = {value.name for value in graph.output}
    for node in chosen:
        alone = len(users[node.input[0]]) == 1 and node.input[0] not in outputs
        if node.op_type == "MaxPool" and node.output[0] in fused and alone:
            found[node.input[0]] = found[node.output[0]]
    data = {name: TensorData(lowest=np.float32(s.low), highest=np.float32(s.high)) for name, s in found.items()}
    return TensorsData(CalibrationMethod.MinMax, data)


def _correct_biases(graph: GraphProto, chosen: list[NodeProto], seen: dict[str, Summary], steps: int) -> None:
    """Rounded weights shift the mean of each output channel. The bias takes that shift back."""
    weights = {weight.name: weight for weight in graph.initializer}
    for node in chosen:
        if node.op_type != "Conv" or (channels := seen[node.input[0]].channels) is None:
            continue
        exact = numpy_helper.to_array(weights[node.input[1]])
        within = tuple(range(1, exact.ndim))
        step = np.maximum(np.abs(exact).max(axis=within, keepdims=True) / steps, np.finfo(np.float32).tiny)
        lost = exact - np.round(exact / step) * step
        shift = (lost * by_input_channel(channels.mean, node, exact.shape)).sum(axis=within)
        if len(node.input) > 2 and node.input[2]:
            overwrite(weights[node.input[2]], numpy_helper.to_array(weights[node.input[2]]) + shift)
        else:
            node.input[2:] = [f"{node.name}_bias"]
            graph.initializer.append(numpy_helper.from_array(shift.astype(np.float32), node.input[2]))
