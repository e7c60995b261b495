"""Changes that make a file faster, or easier to quantize, and leave its answers alone."""

import os
import tempfile
from collections import Counter
from typing import Any

import onnx
import onnxruntime
from onnx import ModelProto, TensorProto

from .files import load, opened, quiet_options, save, weight_bytes, without_weights
from .graphs import STANDARD, all_graphs, all_nodes, all_types, opset, unlist_weights
from .prepare import is_quantized, lift_constants

# These only suit ONNX Runtime's own kernels, or hide from it the patterns that it fuses later.
UNWANTED_PASSES = ("MatMulAddFusion", "ConstantSharing", "GeluFusionL1", "LayerNormFusionL1")
FREE_OPERATORS = ("Constant", "Identity", "Dropout")


def repair(model: dict[str, Any], out: str, fix_shapes: bool) -> list[str]:
    network = load(model["path"])
    changes = []
    # Before IR version 4 every weight had to be listed, so runtimes take those as constant anyway.
    overridable = network.ir_version >= 4
    if (listed := unlist_weights(network)) and overridable:
        changes.append(f"took {listed} weight{'s' * (listed != 1)} off the input list")
    fixed = fix_shapes and _fix_inputs(network, model["inputs"])
    if fixed:
        changes.append("fixed the open input sizes")
    if folded := _folded(network):
        gone = _operators(network) - _operators(folded)
        norms = gone.pop("BatchNormalization", 0)
        others = _operators(network).total() - _operators(folded).total() - norms
        if norms:
            changes.append(f"fused {norms} batch norm{'s' * (norms != 1)}")
        if others > 0:
            changes.append(f"folded {others} operator{'s' * (others != 1)}")
        if norms or others > 0:
            network = folded
    if fixed:
        _infer_outputs(network)
        # With known sizes, ONNX Runtime may find fault with a branch that never runs.
        if not folded and not _loads(network) and _loads(load(model["path"])):
            return repair(model, out, fix_shapes=False)
    if changes:
        save(network, out)
    return changes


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
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, wanted))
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


def _folded(network: ModelProto) -> ModelProto | None:
    """ONNX Runtime's basic optimizations, or None where they would make the file larger or less portable."""
    lift_constants(network)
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
                folded = load(options.optimized_model_filepath)
        except Exception:  # Another runtime may still run the file, and gain from the other repairs.
            return None
    before = {(node.domain, node.op_type) for node in all_nodes(network.graph)}
    added = {(node.domain, node.op_type) for node in all_nodes(folded.graph)} - before
    if not all(domain in STANDARD and onnx.defs.has(name, opset(network)) for domain, name in added):
        return None
    if weight_bytes(folded) > 1.1 * weight_bytes(network) + 2**18:
        return None
    del folded.opset_import[:]
    folded.opset_import.extend(network.opset_import)
    # The order of the weights is that of a hash table.
    for graph in all_graphs(folded.graph):
        graph.initializer.sort(key=lambda weight: weight.name)
        graph.value_info.sort(key=lambda value: value.name)
    return folded
