"""Fixes dynamic dimensions, and then folds the shape arithmetic, which cuts XNNPACK's share of a graph into pieces."""

from pathlib import Path
from typing import Any

import numpy as np

from .graphs import Network, Runner, inputs_of, write

ON_SHAPES = (
    *("STRIDED_SLICE", "SLICE", "GATHER", "PACK", "UNPACK", "CONCATENATION", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
    *("CAST", "ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "REDUCE_PROD", "MAXIMUM", "MINIMUM"),
)
SIZED_BY_VALUES = ("WHERE", "UNIQUE", "RANGE", "CUSTOM", "WHILE", "IF", "READ_VARIABLE", "STABLEHLO_WHILE")
SIZED_BY_SHAPES = ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "CAST", "ADD", "SUB", "MUL", "EQUAL", "NOT_EQUAL")
WHOLE_NUMBERS = ("int32", "int64")


def repair(model: dict[str, Any], out: str, fix_shapes: bool) -> list[str]:
    content = Path(model["path"]).read_bytes()
    network = Network(content, model.get("subgraph") or 0)
    inputs = [network.tensors[k] for k in network.graph.inputs]
    is_dynamic = any(-1 in (tensor.shapeSignature or []) for tensor in inputs)
    if is_dynamic and not fix_shapes:
        return []
    changes = ["fixed the dynamic input dimensions"] if is_dynamic else []
    for tensor, given in zip(inputs, model["inputs"], strict=True):
        if -1 in (tensor.shapeSignature or []):
            sizes = given.get("shape") or tensor.shape
            tensor.shape = [size or stored for size, stored in zip(sizes, tensor.shape, strict=True)]
            tensor.shapeSignature = None
    has_shapes = any(network.kind(operator) == "SHAPE" for operator in network.graph.operators)
    if (is_dynamic or has_shapes) and (folded := _settle(network, content)):
        changes.append(f"folded {folded} operator{'s' if folded > 1 else ''} on shapes")
    if changes:
        write(out, network.serialized(), content)
    return changes


def _settle(network: Network, content: bytes) -> int:
    """Store the shapes and values that one inference shows to hold for every input.

    Return how many operators were folded.
    """
    graph, runner = network.graph, Runner(content, network.subgraph, keep_all=True)
    try:
        runner.run(graph.inputs, [np.zeros(network.tensors[k].shape or (), network.dtype(k)) for k in graph.inputs])
    except (ValueError, TypeError):
        # Such as for an operator that only a delegate has. The runtime works the inner sizes out when it loads.
        return 0
    sized, kept = set(graph.inputs), []
    for operator in graph.operators:
        kind, outputs = network.kind(operator), operator.outputs or []
        computed = [k for k in inputs_of(operator) if not network.is_constant(k)]
        known = sized.issuperset(computed)
        on_shapes = (kind == "SHAPE" and known) or (kind in ON_SHAPES and not computed)
        if on_shapes and all(network.dtype(k) in WHOLE_NUMBERS and k not in graph.outputs for k in outputs):
            values = [runner.read(k) for k in outputs]
            if all(each.size for each in values):
                for index, each in zip(outputs, values, strict=True):
                    network.set_values(index, each)
                continue
        kept.append(operator)
        steered = kind not in SIZED_BY_SHAPES and any(network.dtype(k) in WHOLE_NUMBERS for k in computed)
        if known and not steered and kind not in SIZED_BY_VALUES and not kind.startswith("NON_MAX"):
            sized.update(outputs)
            for index in outputs:
                network.tensors[index].shape, network.tensors[index].shapeSignature = runner.shape(index), None
    folded, graph.operators = len(graph.operators) - len(kept), kept
    return folded
