"""Rewrites arithmetic that exporters spell out around convolutions, and that ONNX Runtime runs one step at a time."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ..ranges import Array
from .graphs import STANDARD, opset, readers, tidy
from .layers import attribute, bias_name, is_conv

# Before this, Clip has its bounds as attributes, and Add and Mul broadcast in another way.
LEAST_OPSET = 11
HARD_SWISH_OPSET = 14


def spells_out_hard_swish(model: ModelProto) -> bool:
    return _has_convs(model) and any(map(_Graph(model).hard_swish_input, model.graph.node))


def _has_convs(model: ModelProto) -> bool:
    return opset(model) >= LEAST_OPSET and any(node.op_type == "Conv" for node in model.graph.node)


def simplify(model: ModelProto) -> None:
    """Make each hard swish one operator, and fold constant factors and offsets into the convolutions beside them."""
    if not _has_convs(model):
        return
    graph = _Graph(model)
    for node in model.graph.node:
        if opset(model) >= HARD_SWISH_OPSET and (source := graph.hard_swish_input(node)):
            node.op_type, node.input[:] = "HardSwish", [source]
    tidy(model.graph)
    graph.index()
    for node in model.graph.node:
        if is_conv(node, graph.arrays):
            while graph.fold_after(node) or graph.fold_before(node):
                pass
    tidy(model.graph)


class _Graph:
    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self._outputs = {value.name for value in model.graph.output}
        floats = (weight for weight in model.graph.initializer if weight.data_type == TensorProto.FLOAT)
        self.arrays = {weight.name: numpy_helper.to_array(weight) for weight in floats}
        self.index()

    def index(self) -> None:
        self._users = readers(self._graph)
        self._maker = {name: node for node in self._graph.node for name in node.output if node.domain in STANDARD}

    def hard_swish_input(self, last: NodeProto) -> str | None:
        """Return x, if this node ends x * clip(x + 3, 0, 6) / 6, or the same with a HardSigmoid."""
        if last.op_type == "Mul":
            for x, gate in (last.input, last.input[::-1]):
                node = self._only_for(gate, "HardSigmoid")
                slope, offset = (attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)) if node else (0, 0)
                if node and node.input[0] == x and abs(6 * slope - 1) < 1e-6 and offset == 0.5:
                    return str(x)
        product = self._only_for(last.input[0], "Mul") if last.op_type == "Div" else None
        if product is None or not self._equals(last.input[1], 6):
            return None
        for x, gate in (product.input, product.input[::-1]):
            clip = self._only_for(gate, "Clip")
            if clip and len(clip.input) == 3 and self._equals(clip.input[1], 0) and self._equals(clip.input[2], 6):
                add = self._only_for(clip.input[0], "Add")
                if add and any(a == x and self._equals(b, 3) for a, b in (add.input, add.input[::-1])):
                    return str(x)
        return None

    def fold_after(self, conv: NodeProto) -> bool:
        result, weights = conv.output[0], self.arrays[conv.input[1]]
        if len(self._users[result]) != 1 or result in self._outputs:
            return False
        after = self._users[result][0]
        if (found := self._constant_of(after, len(weights), weights.ndim)) is None:
            return False
        values, bias = found[1], self.arrays.get(bias_name(conv), np.zeros(len(weights)))
        conv.output[0] = after.output[0]
        self._maker[conv.output[0]] = conv
        after.output[0] = f"{result}_unused"
        if after.op_type == "Mul":
            self._give(conv, 1, (weights.T * values).T)
        self._give(conv, 2, bias * values if after.op_type == "Mul" else bias + values)
        return True

    def fold_before(self, conv: NodeProto) -> bool:
        weights = self.arrays[conv.input[1]]
        before = self._only_for(conv.input[0], "Mul") or self._only_for(conv.input[0], "Add")
        # A constant with several values may widen the tensor, and only one with a single value surely does not.
        found = self._constant_of(before, 1, 2) if before else None
        if before is None or found is None:
            return False
        source, values = found
        scaled = weights * values.item()
        if before.op_type == "Mul":
            self._give(conv, 1, scaled)
        elif any(attribute(conv, "pads", [])) or attribute(conv, "auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
            # The padding would not get the offset.
            return False
        else:
            self._give(conv, 2, self.arrays.get(bias_name(conv), 0) + scaled.reshape(len(weights), -1).sum(1))
        conv.input[0] = source
        self._users[source] = [conv if node.output[0] == before.output[0] else node for node in self._users[source]]
        return True

    def _only_for(self, name: str, kind: str) -> NodeProto | None:
        """Return the node of this kind that makes a tensor, if only one node reads that."""
        node = self._maker.get(name)
        alone = len(self._users[name]) == 1 and name not in self._outputs
        return node if node is not None and node.op_type == kind and alone else None

    def _equals(self, name: str, value: float) -> bool:
        return name in self.arrays and self.arrays[name].shape in ((), (1,)) and self.arrays[name].item() == value

    def _constant_of(self, node: NodeProto, channels: int, rank: int) -> tuple[str, Array] | None:
        """Return the other input of a Mul or an Add with a constant, and that constant by channel."""
        if node.op_type not in ("Mul", "Add") or node.domain not in STANDARD:
            return None
        for other, name in (node.input, node.input[::-1]):
            values = self.arrays.get(name)
            if values is not None and values.ndim <= rank and np.isfinite(values).all():
                shape = (1,) * (rank - values.ndim) + values.shape
                if values.size == 1 or values.size == shape[1] == channels:
                    return other, np.broadcast_to(values.ravel(), channels)
        return None

    def _give(self, conv: NodeProto, index: int, values: Array) -> None:
        name = f"{conv.output[0]}_folded{len(self.arrays)}"
        self.arrays[name] = values.astype(np.float32)
        self._graph.initializer.append(numpy_helper.from_array(self.arrays[name], name))
        conv.input[index : index + 1] = [name]
