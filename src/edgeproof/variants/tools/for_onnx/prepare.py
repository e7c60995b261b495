"""Brings a model into the form that the converters expect, without renaming any layer."""

from functools import lru_cache

import onnx
import onnx.version_converter
from onnx import ModelProto

from .files import load, stamp, without_weights
from .graphs import all_graphs, all_nodes, keep_only, layer_name, opset, tidy, unlist_weights

PER_CHANNEL_OPSET = 13


def is_quantized(model: ModelProto) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "NBits", "DynamicQuantize")
    return any(mark in node.op_type for node in all_nodes(model.graph) for mark in marks)


def lift_constants(model: ModelProto) -> None:
    """Turns Constant nodes, and Identity nodes of weights, into weights."""
    for graph in all_graphs(model.graph):
        outputs = {value.name for value in graph.output}
        weights = {weight.name: weight for weight in graph.initializer}
        for node in graph.node:
            if layer_name(node) in outputs:
                continue
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                source = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in weights:
                source = weights[node.input[0]]
            else:
                continue
            weights[node.output[0]] = lifted = graph.initializer.add()
            lifted.CopyFrom(source)
            lifted.name = node.output[0]
        keep_only(graph.node, lambda node, lifted=weights: layer_name(node) not in lifted)  # type: ignore[misc]
    tidy(model.graph)


def prepared(path: str, precision: str) -> ModelProto:
    """Each node is named as its layer. The result is shared between calls: change only a copy."""
    return _prepared(stamp(path), 0 if precision == "fp16" else PER_CHANNEL_OPSET)


@lru_cache(maxsize=2)
def _prepared(file: tuple[str, int, int], least_opset: int) -> ModelProto:
    model = load(file[0])
    unlist_weights(model)
    outputs = list(model.graph.output)
    tidy(model.graph)
    if opset(model) < least_opset:
        model = _upgraded(model, least_opset)
    lift_constants(model)
    for node in all_nodes(model.graph):
        node.name = layer_name(node)
    _separate_bodies(model)
    model = without_weights(model, onnx.shape_inference.infer_shapes)
    for value, declared in zip(model.graph.output, outputs, strict=True):
        value.CopyFrom(declared)
    # Tells ONNX Runtime's quantizers not to infer the shapes again, through a file.
    keep_only(model.metadata_props, lambda entry: entry.key != "onnx.infer")
    model.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    return model


def _separate_bodies(model: ModelProto) -> None:
    """Two branches may each have a tensor of one name, which the converters would take for the same."""
    taken: set[str] = set()
    for number, graph in enumerate(all_graphs(model.graph)):
        own = {name for node in graph.node for name in node.output if name}
        own |= {value.name for value in (*graph.input, *graph.initializer)}
        if renamed := {name: f"{name}_body{number}" for name in own & taken}:
            for inner in all_graphs(graph):
                for value in (*inner.input, *inner.output, *inner.value_info, *inner.initializer):
                    value.name = renamed.get(value.name, value.name)
                for node in inner.node:
                    node.input[:] = [renamed.get(name, name) for name in node.input]
                    node.output[:] = [renamed.get(name, name) for name in node.output]
        taken |= own


def _upgraded(model: ModelProto, version: int) -> ModelProto:
    try:
        upgraded = without_weights(model, lambda light: onnx.version_converter.convert_version(light, version))
    except Exception as error:
        raise ValueError(
            f"int8 needs opset {version}, and the model cannot be raised to it from opset {opset(model)}. "
            f"Export it again with a newer opset. onnx says: {error}"
        ) from error
    upgraded.ir_version = max(upgraded.ir_version, 7)
    return upgraded
