"""Brings a model into the form that other formats' converters get right most often, and cuts it for a bisection."""

import os
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..samples import read_samples
from .graphs import (
    all_graphs,
    copy_of,
    keep_only,
    layer_name,
    load,
    opened,
    opset,
    quiet_options,
    reads,
    save,
    tidy,
    unlist_weights,
    without_weights,
)
from .repairs import lift_constants, repair, upgraded

# Softmax and others changed their meaning at 13, and converters know only the new one.
OPSET = 17
# The converters have older libraries than ours.
NEWEST_IR = 10
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

Traced = dict[str, tuple[int, tuple[int, ...]]]


def make_portable(model: dict[str, Any], out: str, fix_shapes: bool) -> list[str]:
    """Write the model in fp32, in a recent opset and repaired. Return the changes."""
    network, changes = load(model["path"]), []
    unlist_weights(network)
    if network.functions:
        network = onnx.inliner.inline_local_functions(network)
    if _widen(network):
        changes.append("widened to fp32")
    if (before := opset(network)) < OPSET:
        with suppress(ValueError):  # The converter may still take it as it is.
            lift_constants(network)
            network = upgraded(network, OPSET)
            changes.append(f"raised from opset {before} to {OPSET}")
    with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
        raised, repaired = (os.path.join(folder, name) for name in ("raised.onnx", "repaired.onnx"))
        save(network, raised)
        if repairs := repair(model | {"path": raised}, repaired, fix_shapes):
            network = load(repaired)
    store(network, out)
    return changes + repairs


def store(network: ModelProto, out: str) -> None:
    """Write a model for a converter, which wants each node named and each tensor's shape."""
    lift_constants(network)
    for node in network.graph.node:
        node.name = layer_name(node)
    network.ir_version = min(max(network.ir_version, 8), NEWEST_IR)
    del network.graph.value_info[:]
    save(without_weights(network, lambda light: onnx.shape_inference.infer_shapes(light, data_prop=True)), out)


def _widen(network: ModelProto) -> bool:
    """Turn every fp16 and bf16 tensor into fp32. Return whether there was one."""
    found = False
    for graph in all_graphs(network.graph):
        attributes = [each for node in graph.node for each in node.attribute]
        for tensor in (*graph.initializer, *(each.t for each in attributes)):
            if tensor.data_type in HALVES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
                found = True
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in HALVES:
                value.type.tensor_type.elem_type, found = TensorProto.FLOAT, True
        for each in attributes:
            if each.name in ("to", "dtype") and each.i in HALVES:
                each.i, found = TensorProto.FLOAT, True
    return found


def traced(network: ModelProto, samples: str) -> Traced:
    """Return the type and shape that each tensor of the main graph has on the first sample."""
    inputs = [value.name for value in network.graph.input]
    sample, shown = next(read_samples(samples, inputs)), copy_of(network)
    del shown.graph.output[:]
    shown.graph.output.extend(onnx.ValueInfoProto(name=n) for node in network.graph.node for n in node.output if n)
    with opened(shown, quiet_options()) as session:
        values = sample | dict(zip((each.name for each in shown.graph.output), session.run(None, sample), strict=True))
    arrays = {name: each for name, each in values.items() if isinstance(each, np.ndarray)}
    found = {name: (helper.np_dtype_to_tensor_dtype(each.dtype), each.shape) for name, each in arrays.items()}
    return found | {weight.name: (weight.data_type, tuple(weight.dims)) for weight in network.graph.initializer}


def _computing(graph: GraphProto) -> list[NodeProto]:
    """Return the nodes that depend on the inputs' values, in the order in which they run."""
    varying, found = {value.name for value in graph.input}, []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and varying.intersection(reads(node)):
            varying.update(node.output)
            found.append(node)
    return found


def operators(path: str) -> list[tuple[str, str]]:
    """Return the type and name of each operator after which the model can be cut."""
    return [(node.op_type, layer_name(node)) for node in _computing(load(path).graph)]


_traces: dict[tuple[str, str], Traced] = {}


def cut(path: str, count: int, samples: str, out: str) -> None:
    """Write the model's first `count` operators. Its outputs are all that the later ones read of them."""
    network = load(path)
    if (path, samples) not in _traces:
        _traces[path, samples] = traced(network, samples)
    known, graph, nodes = _traces[path, samples], network.graph, _computing(network.graph)
    wanted = {value.name for value in graph.output}.union(*map(reads, nodes[count:]))
    live = [name for node in nodes[:count] for name in node.output if name in wanted and name in known]
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(name, *known[name]) for name in live)
    tidy(graph)
    read = {name for node in graph.node for name in reads(node)}
    keep_only(graph.input, lambda value: value.name in read)
    store(network, out)
