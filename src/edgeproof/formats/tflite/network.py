"""Lowers a TFLite graph to layers with sizes."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.formats.compiled import already_compiled
from edgeproof.formats.network import Kind, Layer, Map, Network, convolution_kind, is_per_channel, leaky, pair
from edgeproof.formats.tflite import reader
from edgeproof.formats.tflite.reader import Stored, StoredOperator

SIMPLE: dict[str, tuple[Kind, str]] = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST", "QUANTIZE", "DEQUANTIZE"), ("view", "")),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), ("copy", "")),
    **dict.fromkeys(("PAD", "PADV2"), ("pad", "constant")),
    "MIRROR_PAD": ("pad", "reflect"),
    "CONCATENATION": ("concat", ""),
    "SOFTMAX": ("softmax", ""),
    "RESIZE_NEAREST_NEIGHBOR": ("resize", "nearest"),
    "LOGISTIC": ("activation", "sigmoid"),
    **{kind: ("activation", kind.lower()) for kind in ("RELU", "RELU6", "HARD_SWISH", "TANH", "ELU", "GELU", "PRELU")},
}
FUSED = {0: "", 1: "relu", 3: "relu6"}


def lower(path: Path, signature: str | None) -> Network:
    graph = reader.read(path, signature, {})
    if graph.compiled_for:
        raise already_compiled(str(path), graph.compiled_for)
    if any(None in (tensor.shape or ())[1:] for tensor in graph.inputs):
        raise Refusal(
            f"{path} has dynamic dimensions, and the DPU needs fixed ones.", "Convert it with a fixed input shape."
        )
    derived: set[str] = set()
    layers = []
    for index, op in enumerate(reader.operators_of(path, graph.subgraph)):
        data = [each for each in op.inputs if each and not each.constant and each.name not in derived]
        outputs = tuple(each.name for each in op.outputs)
        if not data or not outputs or op.type == "SHAPE":
            derived.update(outputs)
            continue
        source, result = Map.of(data[0].shape), Map.of(op.outputs[0].shape)
        name = outputs[0].partition(";")[0]  # The converter joins the names of all that it has fused.
        layer = Layer(index, op.type, name, tuple(t.name for t in data), outputs, source=source, result=result)
        fused = FUSED.get(op.option("fusedActivationFunction"), "other")
        layers.append(replace(layer, activation=fused, **_details(op, data, source, result)))
    return Network(layers, tuple(tensor.tensor for tensor in graph.outputs))


def _details(op: StoredOperator, data: list[Stored], source: Map, result: Map) -> dict[str, Any]:
    if op.type in SIMPLE:
        return dict(zip(("kind", "function"), SIMPLE[op.type], strict=True))
    constants = [each for each in op.inputs if each and each not in data]
    stride = pair([op.option("strideH") or 1, op.option("strideW") or 1])
    if op.type in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV") and (weights := op.inputs[1]) in constants:
        shape = weights.shape if weights else ()
        groups = source.channels // (1 if op.type == "DEPTHWISE_CONV_2D" else max(shape[3], 1))
        kind = "deconv" if op.type == "TRANSPOSE_CONV" else convolution_kind(groups, source.channels)
        dilation = pair([op.option("dilationHFactor") or 1, op.option("dilationWFactor") or 1])
        return {"kind": kind, "kernel": pair(shape[1:3]), "stride": stride, "dilation": dilation, "groups": groups or 1}
    if op.type == "FULLY_CONNECTED" and op.inputs[1] in constants:
        rows = max(math.prod(result[:3]), 1)
        flat = Map(1, rows, 1, source.bytes // rows)
        return {"kind": "conv", "source": flat, "result": Map(1, rows, 1, result.channels)}
    if op.type in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        return {"kind": "pool", "kernel": pair([op.option("filterHeight"), op.option("filterWidth")]), "stride": stride}
    if op.type in ("MEAN", "REDUCE_MAX", "ARG_MAX") and len(data[0].shape) == 4:
        return _reduction(op, source)
    if op.type in ("ADD", "ADD_N", "MUL", "SUB", "DIV"):
        if not constants:
            return {"kind": "eltwise", "function": op.type.lower().removesuffix("_n")}
        inverts = op.type == "DIV" and op.inputs[0] in constants
        return {"kind": "scale"} if is_per_channel(constants[0].shape, result) and not inverts else {}
    if op.type == "LEAKY_RELU":
        return {"kind": "activation", "function": leaky(op.option("alpha"))}
    if op.type == "RESIZE_BILINEAR":
        return {"kind": "resize", "function": "aligned" if op.option("alignCorners") else "linear"}
    if op.type == "TRANSPOSE" and op.constant(1).tolist() in ([0, 2, 3, 1], [0, 3, 1, 2]):
        return {"kind": "view"}
    return {}


def _reduction(op: StoredOperator, source: Map) -> dict[str, Any]:
    axes = {int(axis) % 4 for axis in op.constant(1)}
    if axes == {3} and op.type != "MEAN":
        return {"kind": "reduce", "function": "argmax" if op.type == "ARG_MAX" else "max"}
    if axes and axes <= {1, 2} and op.type != "ARG_MAX":
        kept = Map.of([1 if axis in axes else size for axis, size in enumerate(source)])
        return {
            "kind": "pool",
            "kernel": pair([source[axis] if axis in axes else 1 for axis in (1, 2)]),
            "result": kept,
        }
    return {}
