"""Changes that make a file faster, or easier to quantize, and leave its answers alone."""

import math
import os
import tempfile
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

import onnx
import onnx.version_converter
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper

from .graphs import (
    STANDARD,
    all_graphs,
    all_nodes,
    all_types,
    all_weights,
    copy_of,
    keep_only,
    layer_name,
    load,
    opened,
    opset,
    quiet_options,
    readers,
    save,
    stamp,
    tidy,
    unlist_weights,
    weight_bytes,
    without_weights,
)
from .network import Network, split
from .rewriting import HARD_SWISH_OPSET, simplify, spells_out_hard_swish

# Bringing a model into the form that the converters expect, without renaming any layer.

PER_CHANNEL_OPSET = 13


def is_quantized(model: ModelProto) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "NBits", "DynamicQuantize")
    return any(mark in node.op_type for node in all_nodes(model.graph) for mark in marks)


def lift_constants(model: ModelProto) -> None:
    """Turn Constant nodes, and Identity nodes of weights, into weights."""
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


def prepared(path: str, precision: str) -> Network:
    """Return the model ready to convert, with each node named by its first output. It is cached: change only a copy."""
    return _prepared(stamp(path), 0 if precision == "fp16" else PER_CHANNEL_OPSET)


@lru_cache(maxsize=2)
def _prepared(file: tuple[str, int, int], least_opset: int) -> Network:
    model = load(file[0])
    unlist_weights(model)
    lift_constants(model)
    model, arrays = split(model)
    outputs = list(model.graph.output)
    if opset(model) < least_opset:
        model = upgraded(model, least_opset)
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
    floats = [w for w in all_weights(model.graph).values() if w.data_type == TensorProto.FLOAT]
    return Network(model, {w.name: arrays[w.name] if w.name in arrays else numpy_helper.to_array(w) for w in floats})


def _separate_bodies(model: ModelProto) -> None:
    """Rename tensors whose names occur in several subgraphs, which the converters would take for the same tensor."""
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


def upgraded(model: ModelProto, version: int) -> ModelProto:
    try:
        raised = without_weights(model, lambda light: onnx.version_converter.convert_version(light, version))
    except Exception as error:
        raise ValueError(
            f"int8 needs opset {version}, and the model cannot be raised to it from opset {opset(model)}. "
            f"Export it again with a newer opset. onnx says: {error}"
        ) from error
    raised.ir_version = max(raised.ir_version, 7)
    return raised


# These only suit ONNX Runtime's own kernels, or hide from it the patterns that it fuses later.
UNWANTED_PASSES = ("MatMulAddFusion", "ConstantSharing", "GeluFusionL1", "LayerNormFusionL1")
FREE_OPERATORS = ("Constant", "Identity", "Dropout")
LARGE_MATRIX = 2**16


def repair(model: dict[str, Any], out: str, fix_shapes: bool) -> list[str]:
    network = load(model["path"])
    changes = []
    # Before IR version 4 every weight had to be listed, so runtimes take those as constant anyway.
    overridable = network.ir_version >= 4
    if (listed := unlist_weights(network)) and overridable:
        changes.append(f"took {listed} weight{'s' if listed != 1 else ''} off the input list")
    fixed = fix_shapes and _fix_inputs(network, model["inputs"])
    if fixed:
        changes.append("fixed the dynamic input dimensions")
    lift_constants(network)
    matrices = _set_aside_matrices(network)
    network = copy_of(network)
    if lean := folded(network, sum(4 * math.prod(weight.dims) for weight in matrices.values())):
        gone = _operators(network) - _operators(lean)
        norms = gone.pop("BatchNormalization", 0)
        others = _operators(network).total() - _operators(lean).total() - norms
        if norms:
            changes.append(f"fused {norms} batch norm{'s' if norms != 1 else ''}")
        if others > 0:
            changes.append(f"folded {others} operator{'s' if others != 1 else ''}")
        if norms or others > 0:
            network = lean
    if fixed:
        _infer_outputs(network)
        # With known sizes, ONNX Runtime may find fault with a branch that never runs.
        if not lean and not _loads(network) and _loads(load(model["path"])):
            return repair(model, out, fix_shapes=False)
    if changes:
        keep_only(network.graph.input, lambda value: value.name not in matrices)
        for weight in matrices.values():
            network.graph.initializer.add().CopyFrom(weight)
        save(network, out)
    return changes


def _set_aside_matrices(network: ModelProto) -> dict[str, TensorProto]:
    """Turn the large weights that no repair changes into inputs, and return them. They are most of a transformer."""
    graph, users = network.graph, readers(network.graph)
    if any(node.op_type == "BatchNormalization" for node in graph.node):
        return {}
    varying = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
    matrices = {
        weight.name: weight
        for weight in graph.initializer
        if weight.data_type == TensorProto.FLOAT
        and math.prod(weight.dims) >= LARGE_MATRIX
        and users[weight.name]
        and all(n.op_type in ("MatMul", "Gemm", "Gather") and n.output[0] in varying for n in users[weight.name])
    }
    keep_only(graph.initializer, lambda weight: weight.name not in matrices)
    graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in matrices.values())
    return matrices


def _loads(network: ModelProto) -> bool:
    try:
        with opened(network):
            return True
    except Exception:
        return False


def _operators(network: ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in all_nodes(network.graph) if node.op_type not in FREE_OPERATORS)


def _fix_inputs(network: ModelProto, inputs: list[dict[str, Any]]) -> bool:
    shapes = {entry["tensor"]: entry["shape"] for entry in inputs}
    changed = False
    for value in network.graph.input:
        wanted, tensor = shapes.get(value.name), value.type.tensor_type
        if wanted is None or not all(isinstance(size, int) and size > 0 for size in wanted):
            continue
        if not tensor.HasField("shape") or [dim.dim_value for dim in tensor.shape.dim] != list(wanted):
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, wanted))
            changed = True
    if changed:
        del network.graph.value_info[:]
    return changed


def _infer_outputs(network: ModelProto) -> None:
    inferred = without_weights(network, lambda light: onnx.shape_inference.infer_shapes(light, data_prop=True))
    for value, known in zip(network.graph.output, inferred.graph.output, strict=True):
        for dim, found in zip(value.type.tensor_type.shape.dim, known.type.tensor_type.shape.dim, strict=False):
            if found.dim_value > 0:
                dim.dim_value = found.dim_value


def folded(network: ModelProto, bytes_aside: int) -> ModelProto | None:
    """Return the model after ONNX Runtime's basic optimizations, or None if it would be larger or less portable."""
    # It would write out the casts and the rearranged quantizers that its CPU kernels need.
    if is_quantized(network) or {TensorProto.FLOAT16, TensorProto.BFLOAT16} & set(all_types(network.graph).values()):
        return None
    with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
        options = quiet_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = os.path.join(folder, "folded.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            with opened(network, options, UNWANTED_PASSES):
                lean = load(options.optimized_model_filepath)
        except Exception:  # Another runtime may still run the file, and gain from the other repairs.
            return None
    before = {(node.domain, node.op_type) for node in all_nodes(network.graph)}
    added = {(node.domain, node.op_type) for node in all_nodes(lean.graph)} - before
    if not all(domain in STANDARD and onnx.defs.has(name, opset(network)) for domain, name in added):
        return None
    if weight_bytes(lean) > 1.1 * weight_bytes(network) + 0.1 * bytes_aside + 2**18:
        return None
    del lean.opset_import[:]
    lean.opset_import.extend(network.opset_import)
    if opset(lean) < HARD_SWISH_OPSET and spells_out_hard_swish(lean):
        with suppress(ValueError):
            lean = upgraded(lean, HARD_SWISH_OPSET)
            lift_constants(lean)
    simplify(lean)
    # The order of the weights is that of a hash table.
    for graph in all_graphs(lean.graph):
        graph.initializer.sort(key=lambda weight: weight.name)
        graph.value_info.sort(key=lambda value: value.name)
    return lean
