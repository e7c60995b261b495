"""Converts an ONNX model to fp16 or to a kind of int8."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from ..ranges import Seen, Span
from .balancing import balance, smooth
from .calibration import Calibration, calibrated
from .graphs import all_graphs, all_nodes, all_types, all_weights, bodies, keep_only, save, separate_weights, tidy
from .layers import DENSE, LARGEST_WEIGHT, is_conv, is_dense, is_table, weight_index
from .network import Network
from .packing import BITS, pack_weights
from .planning import place, spans_of, static_layers, without_minor_convs
from .quantizing import Static, quantize_dynamic, quantize_tables
from .repairs import is_quantized, prepared


@dataclass(frozen=True)
class Method:
    precision: str
    clipped: bool
    smoothed: bool

    @property
    def static(self) -> bool:
        return self.precision in ("int8", "int8-7bit")


def convert(
    model: dict[str, Any],
    out: str,
    precision: str,
    layers: list[str] | None,
    calibration: str | None,
    clipped: bool = False,
    smoothed: bool = False,
) -> None:
    if precision in BITS:
        pack_weights(model["path"], out, BITS[precision], layers)
        return
    source, method = float_network(model, precision), Method(precision, clipped, smoothed)
    chosen = None if layers is None else set(layers)
    if precision == "fp16":
        variant = to_fp16(source, chosen)
    else:
        variant = to_int8(planned(model, method, chosen, calibration), method)
    if variant is None:
        if method.static and any(bodies(node) for node in source.graph.node):
            raise ValueError(f"{precision} cannot calibrate layers inside If, Loop or Scan. Try int8-dynamic or fp16")
        which = "the model has no layer" if layers is None else "none of the chosen layers is one"
        raise ValueError(f"{which} that can be converted to {precision}")
    tidy(variant.graph)
    domains = {"", "ai.onnx"} | {node.domain for node in all_nodes(variant.graph)}
    keep_only(variant.opset_import, lambda entry: entry.domain in domains or bool(source.model.functions))
    keep_only(variant.metadata_props, lambda entry: entry.key != "onnx.infer")
    variant.metadata_props.add(key="edgeproof.precision", value=precision)
    save(variant, out)


def float_network(model: dict[str, Any], precision: str) -> Network:
    if precision not in ("fp16", *LARGEST_WEIGHT):
        raise ValueError(f"{precision} is not a precision that an ONNX model can be converted to")
    source = prepared(model["path"], precision)
    if is_quantized(source.model):
        raise ValueError("the model is already quantized. Give the float model")
    if any(weight.data_type == TensorProto.FLOAT16 for weight in all_weights(source.graph).values()):
        raise ValueError("the model is already fp16. Give the float32 model")
    return source


# int8, with ranges that are calibrated (static) or found as the model runs (dynamic).

# With dynamic ranges, a convolution is slower than in float. It is converted only where the file's size depends on it.
LEAST_CONV_WEIGHTS = 0.25
# ONNX Runtime's own quantizer converts these with dynamic ranges.
LEFT_TO_ONNX_RUNTIME = ("Conv", "LSTM", "Attention")


@dataclass(frozen=True)
class Plan:
    """A float network whose channels are rescaled for int8, and what is to be converted in it."""

    network: Network
    # The nodes with weights.
    layers: list[NodeProto]
    # Empty without calibration.
    seen: dict[str, Seen]
    # With static ranges, all nodes that compute in int8, and the ranges of their tensors.
    integer: list[NodeProto]
    spans: dict[str, Span]


def planned(model: dict[str, Any], method: Method, layers: Collection[str] | None, calibration: str | None) -> Plan:
    if not method.static and not method.smoothed:
        network = prepared(model["path"], method.precision).copy()
        return Plan(network, _dynamic_layers(network, layers), {}, [], {})
    if calibration is None:
        raise ValueError(f"{'smoothing' if method.smoothed else method.precision} needs samples to calibrate on")
    measured = calibrated(model, method.precision, calibration)
    start = _balanced(measured) if method.static else measured
    network, seen = start.network.copy(), dict(start.seen)
    integer: list[NodeProto] = []
    if method.static:
        chosen = static_layers(network, seen, layers)
        integer = place(network, {node.name for node in chosen}, layers, lambda n: n in seen and seen[n].finite)
        chosen += [
            n for n in network.graph.node if is_table(n, network.arrays) and (layers is None or n.name in layers)
        ]
    else:
        chosen = _dynamic_layers(network, layers)
    if method.smoothed:
        if chosen and not any(node.op_type in DENSE for node in chosen):
            raise ValueError("smoothing is for matrix products, and there is none to convert")
        # What an integer layer gives is rounded before a factor could help it.
        given = {name for node in integer if node.op_type not in DENSE for name in node.output}
        dense = [node for node in chosen if node.op_type in DENSE and node.input[0] not in given]
        smooth(network, seen, dense, LARGEST_WEIGHT[method.precision], method.static, start.gains)
    return Plan(network, chosen, seen, integer, spans_of(network, integer, seen, method.clipped))


@lru_cache(maxsize=1)
def _balanced(calibration: Calibration) -> Calibration:
    network, seen = calibration.network.copy(), dict(calibration.seen)
    balance(network, seen)
    return Calibration(network, seen)


def _dynamic_layers(network: Network, layers: Collection[str] | None) -> list[NodeProto]:
    arrays = network.arrays
    nodes = [
        node
        for node in all_nodes(network.graph)
        if any(is_kind(node, arrays) for is_kind in (is_conv, is_dense, is_table))
        or (node.op_type in ("LSTM", "Attention") and node.input[1] in arrays)
    ]
    return without_minor_convs(nodes, layers, lambda n: arrays[n.input[weight_index(n)]].size, LEAST_CONV_WEIGHTS)


def to_int8(plan: Plan, method: Method) -> ModelProto | None:
    if not plan.layers:
        return None
    network, largest = plan.network, LARGEST_WEIGHT[method.precision]
    names = {node.name for node in plan.layers}
    others = [node.name for node in plan.layers if node.op_type in LEFT_TO_ONNX_RUNTIME and not method.static]
    if method.static:
        Static(network, plan.spans, plan.seen, largest).quantize(plan.integer)
    else:
        quantize_dynamic(network, names, largest, plan.seen)
    quantize_tables(network, names)
    return _by_onnx_runtime(network.whole(), others, largest) if others else network.whole()


def _by_onnx_runtime(model: ModelProto, names: list[str], largest: int) -> ModelProto | None:
    # Imported here, since it takes longer than most conversions do.
    from onnxruntime.quantization import QuantizationMode, QuantType
    from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

    quantizer = ONNXQuantizer(
        model,
        per_channel=True,
        reduce_range=largest < 127,
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=list(LEFT_TO_ONNX_RUNTIME),
        extra_options={"EnableSubgraph": True, "DefaultTensorType": TensorProto.FLOAT},
    )
    result: ModelProto = quantizer.quantize_model()
    integer = (TensorProto.INT8, TensorProto.UINT8)
    return result if any(weight.data_type in integer for weight in all_weights(result.graph).values()) else None


# fp16 inside, with the inputs and outputs still float32.


def half_layers(model: ModelProto) -> list[NodeProto]:
    types = all_types(model.graph)
    nodes = (node for node in all_nodes(model.graph) if node.op_type not in DEFAULT_OP_BLOCK_LIST and not bodies(node))
    return [node for node in nodes if any(types.get(name) == TensorProto.FLOAT for name in node.output)]


def to_fp16(source: Network, layers: Collection[str] | None) -> ModelProto | None:
    names = {node.name for node in half_layers(source.model)}
    kept = set() if layers is None else names.difference(layers)
    if kept == names:
        return None
    model = source.whole()
    separate_weights(model, names - kept)
    original = {node.name for node in model.graph.node}
    result: ModelProto = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    _move_casts_home(result, original)
    for graph in all_graphs(result.graph):
        _skip_round_trips(graph)
    return result


def _move_casts_home(model: ModelProto, original: set[str]) -> None:
    """Move each new Cast into the subgraph that has its input. The converter puts them all in the main graph."""
    casts = [node for node in model.graph.node if node.name not in original]
    for graph in list(all_graphs(model.graph))[1:]:
        own = {name for node in graph.node for name in node.output}
        own |= {value.name for value in (*graph.input, *graph.initializer)}
        # The second pass finds the casts that read other casts.
        for _ in range(2):
            for cast in [cast for cast in casts if cast.input[0] in own]:
                graph.node.append(cast)
                own.add(cast.output[0])
                casts.remove(cast)
                model.graph.node.remove(cast)


def _skip_round_trips(graph: GraphProto) -> None:
    """Bypass the converter's casts through fp16 between two float layers, where a tensor may overflow."""
    added = ("_cast_to_fp16_node", "_cast_to_fp32_node")
    ends = ("graph_input_cast", "graph_output_cast")
    casts = [n for n in graph.node if n.op_type == "Cast" and (n.name.endswith(added) or n.name.startswith(ends))]
    before = {node.output[0]: node.input[0] for node in casts if node.attribute[0].i == TensorProto.FLOAT16}
    for node in casts:
        if node.attribute[0].i == TensorProto.FLOAT and node.input[0] in before:
            node.op_type, node.input[0] = "Identity", before[node.input[0]]
            del node.attribute[:]
