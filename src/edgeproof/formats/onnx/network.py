"""Lowers an ONNX graph to layers with sizes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from edgeproof.errors import Refusal, suggest
from edgeproof.formats.network import Kind, Layer, Map, Network, convolution_kind, is_per_channel, leaky, pair
from edgeproof.formats.onnx.reader import SMALL_CONSTANT, parse, tensors_in

# Shape inference for given inputs, node by node, computing the small constants that shapes depend on.

# Quantized and fused operators, each with the plain one that has its shapes and the positions of that one's inputs.
PLAIN = {
    "QLinearConv": ("Conv", (0, 3, 8)),
    "ConvInteger": ("Conv", (0, 1)),
    "FusedConv": ("Conv", (0, 1, 2)),
    "QLinearMatMul": ("MatMul", (0, 3)),
    "MatMulInteger": ("MatMul", (0, 1)),
    "QGemm": ("Gemm", (0, 3, 6)),
    "QLinearAdd": ("Add", (0, 3)),
    "QLinearMul": ("Mul", (0, 3)),
    "QLinearConcat": ("Concat", range(2, 3000, 3)),
    **{f"QLinear{kind}": (kind, (0,)) for kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")},
    "QLinearSoftmax": ("Softmax", (0,)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"), ("Identity", (0,))),
}
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")


def plain(node: onnx.NodeProto) -> onnx.NodeProto:
    """Return the plain operator that has the same shapes as a quantized or fused one, or else the node itself."""
    if node.op_type not in PLAIN:
        return node
    kind, positions = PLAIN[node.op_type]
    inputs = [node.input[k] for k in positions if k < len(node.input)]
    twin = helper.make_node(kind, inputs, node.output[:1], node.name)
    twin.attribute.extend(each for each in node.attribute if each.name in onnx.defs.get_schema(kind).attributes)
    return twin


class Shapes:
    """Every tensor's shape for given input shapes.

    An unknown shape is absent from `shapes`. `constant` names the tensors that do not depend on the inputs' values.
    """

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(inputs)
        self.constant = {value.name for value in model.graph.input} - inputs.keys()
        self._opset = max([each.version for each in model.opset_import if each.domain in ("", "ai.onnx")], default=1)
        self._values: dict[str, NDArray[np.generic]] = {}
        self._stated = {v.name: _static_shape(v.type) for v in (*model.graph.input, *model.graph.value_info)}
        self.shapes |= {name: shape for name in self.constant if (shape := self._stated[name]) is not None}
        for tensor in model.graph.initializer:
            self._keep(tensor.name, tensor)
        for node in model.graph.node:
            self._follow(plain(node), node.op_type in PLAIN)
            if node.op_type == "DynamicQuantizeLinear":
                self.constant.update(node.output[1:])
                self.shapes |= dict.fromkeys(node.output[1:], ())

    def values(self, name: str) -> list[float] | None:
        return self._values[name].ravel().tolist() if name in self._values else None

    def _keep(self, name: str, tensor: onnx.TensorProto) -> None:
        self.constant.add(name)
        self.shapes[name] = tuple(tensor.dims)
        if math.prod(tensor.dims) <= SMALL_CONSTANT and not tensor.external_data:
            with suppress(ValueError):
                self._values[name] = numpy_helper.to_array(tensor)

    def _follow(self, node: onnx.NodeProto, rewritten: bool) -> None:
        inputs = [name for name in node.input if name]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return self._keep(node.output[0], node.attribute[0].t)
        branches = any(each.HasField("g") for each in node.attribute)
        constant = not branches and (node.op_type == "Shape" or self.constant.issuperset(inputs))
        self.constant.update(node.output if constant else ())
        found = self._inferred(node, inputs) if self.shapes.keys() >= set(inputs) and not branches else {}
        for name in node.output:
            if (shape := found.get(name, self._stated.get(name))) is not None:
                self.shapes[name] = shape
        small = all(name in found and math.prod(found[name]) <= SMALL_CONSTANT for name in node.output)
        if constant and small and not rewritten and not _fills_weights(node):
            self._compute(node, inputs)
        return None

    def _inferred(self, node: onnx.NodeProto, inputs: list[str]) -> dict[str, tuple[int, ...]]:
        data = {name: numpy_helper.from_array(self._values[name], name) for name in inputs if name in self._values}
        types = {
            name: helper.make_tensor_type_proto(data[name].data_type if name in data else 1, self.shapes[name])
            for name in inputs
        }
        # Only shapes matter here. A graph of one node, unlike `infer_node_outputs`, lets types disagree.
        graph = helper.make_graph(
            [node], "node", [helper.make_value_info(*each) for each in types.items()], [], list(data.values())
        )
        opset = self._opset if onnx.defs.has(node.op_type, self._opset) else onnx.defs.onnx_opset_version()
        try:
            model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", max(opset, 6))])
            inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        return {value.name: shape for value in inferred if (shape := _static_shape(value.type)) is not None}

    def _compute(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        if node.op_type == "Shape":
            span = {each.name: each.i for each in node.attribute}
            sizes = self.shapes[inputs[0]][span.get("start") : span.get("end")]
            self._values[node.output[0]] = np.array(sizes, np.int64)
        elif node.op_type in RESHAPES and inputs[0] in self._values:  # The evaluator fails on their early versions.
            self._values[node.output[0]] = self._values[inputs[0]].reshape(self.shapes[node.output[0]])
        # The evaluator would look for external data in the working folder.
        elif self._values.keys() >= set(inputs) and not any(each.external_data for each in tensors_in(node.attribute)):
            from onnx.reference import ReferenceEvaluator

            with suppress(Exception):  # The evaluator raises many kinds. The value then stays unknown.
                feeds = {name: self._values[name] for name in inputs}
                results = ReferenceEvaluator(node, opsets={"": self._opset}).run(None, feeds)
                self._values |= dict(zip(node.output, map(np.asarray, results), strict=True))


def _static_shape(kind: onnx.TypeProto) -> tuple[int, ...] | None:
    axes = kind.tensor_type.shape.dim
    known = kind.tensor_type.HasField("shape") and all(axis.HasField("dim_value") for axis in axes)
    return tuple(axis.dim_value for axis in axes) if known and all(axis.dim_value >= 0 for axis in axes) else None


def _fills_weights(node: onnx.NodeProto) -> bool:
    return node.op_type == "ConstantOfShape" and all(a.t.data_type == onnx.TensorProto.FLOAT for a in node.attribute)


SIMPLE: dict[str, tuple[Kind, str]] = {
    **dict.fromkeys(("Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), ("view", "")),
    **dict.fromkeys(("Slice", "Split", "DepthToSpace", "SpaceToDepth"), ("copy", "")),
    "BatchNormalization": ("scale", ""),
    "Concat": ("concat", ""),
    "Softmax": ("softmax", ""),
    "Relu": ("activation", "relu"),
    "HardSigmoid": ("activation", "hard_sigmoid"),
    "HardSwish": ("activation", "hard_swish"),
    **{kind: ("activation", kind.lower()) for kind in ("Sigmoid", "Tanh", "Elu", "Gelu", "Mish", "Softplus", "PRelu")},
}
# Between two reshapes, as older exporters write DepthToSpace.
PIXEL_SHUFFLES = ((0, 1, 4, 2, 5, 3), (0, 3, 4, 1, 5, 2))
# For each operator, the positions of the inputs that are weights, even if the file lists them as its own inputs.
WEIGHTS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "BatchNormalization": (1, 2, 3, 4)}


def lower(path: Path, shapes: Mapping[str, tuple[int, ...]], strict_names: bool) -> Network:
    model = parse(path)
    known = Shapes(model, _input_shapes(path, model.graph, shapes, strict_names))
    layers: list[Layer] = []
    for index, node in enumerate(each for each in model.graph.node if each.op_type != "Constant"):
        twin = plain(node)
        if not known.constant.issuperset(twin.output):
            inputs = tuple(name for name in twin.input if name and name not in known.constant)
            layer = Layer(index, node.op_type, node.name or node.output[0], inputs, tuple(twin.output))
            layers.append(_Reader(twin, known).read(layer))
    return Network(layers, tuple(value.name for value in model.graph.output))


def _input_shapes(
    path: Path, graph: onnx.GraphProto, given: Mapping[str, tuple[int, ...]], strict: bool
) -> dict[str, Any]:
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(name for n in graph.node for k, name in enumerate(n.input) if k in WEIGHTS.get(n.op_type, ()))
    declared = {value.name: value.type.tensor_type.shape.dim for value in graph.input if value.name not in weights}
    if strict and (unknown := given.keys() - declared.keys() - {""}):
        raise Refusal(f"{path} has no input {min(unknown)!r}.", suggest(min(unknown), declared))
    found = {}
    for name, axes in declared.items():
        shape = tuple(axis.dim_value if axis.dim_value > 0 else int(k == 0) for k, axis in enumerate(axes))
        found[name] = given.get(name) or (given.get("") if len(declared) == 1 else None) or shape
        if 0 in found[name] or (axes and len(found[name]) != len(axes)):
            example = "x".join(str(size or 224) for size in shape)
            problem = "has dynamic dimensions" if 0 in found[name] else f"has {len(axes)} axes"
            raise Refusal(f"The input {name} of {path} {problem}.", f"Give its shape, as in --shape {name}={example}")
    return found


class _Reader:
    def __init__(self, node: onnx.NodeProto, known: Shapes) -> None:
        self.node, self.known = node, known
        self.attributes: dict[str, Any] = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def read(self, layer: Layer) -> Layer:
        source, result = (self.known.shapes.get(names[0]) if names else None for names in (layer.inputs, layer.outputs))
        if source is None or result is None:
            return layer
        layer = replace(layer, source=Map.of(source, True), result=Map.of(result, True))
        return replace(layer, **self._details(layer, source, result))

    def _details(self, layer: Layer, source: tuple[int, ...], result: tuple[int, ...]) -> dict[str, Any]:
        kind, attributes = self.node.op_type, self.attributes
        spatial = len(source) in (3, 4)
        if kind in SIMPLE:
            return dict(zip(("kind", "function"), SIMPLE[kind], strict=True))
        if kind in ("Conv", "ConvTranspose") and spatial and (weights := self._constant_shape(1)):
            groups = attributes.get("group", 1)
            found = convolution_kind(groups, source[1])
            return self._window(weights[2:]) | {"kind": found if kind == "Conv" else "deconv", "groups": groups}
        if kind in ("Gemm", "MatMul") and len(self._constant_shape(1) or ()) == 2:
            rows = math.prod(result[:-1])
            depth = math.prod(source) // max(rows, 1)
            return {"kind": "conv", "source": Map(1, rows, 1, depth), "result": Map(1, rows, 1, result[-1])}
        if kind in ("MaxPool", "AveragePool") and spatial:
            return self._window(attributes["kernel_shape"]) | {"kind": "pool"}
        if kind in ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ArgMax") and spatial:
            return self._reduction(source)
        if kind in ("Add", "Sum", "Mul", "Sub", "Div"):
            if len(layer.inputs) == len(self.node.input):
                return {"kind": "eltwise", "function": kind.lower().replace("sum", "add")}
            constant = next(name for name in self.node.input if name in self.known.constant)
            inverts = kind == "Div" and constant == self.node.input[0]
            foldable = any(
                is_per_channel(self.known.shapes.get(constant), Map.of(result, first)) for first in (False, True)
            )
            return {"kind": "scale"} if foldable and not inverts else {}
        if kind == "Transpose":
            order = tuple(attributes.get("perm", range(len(source))[::-1]))
            if order in PIXEL_SHUFFLES:
                return {"kind": "copy"}
            moved = [axis for axis in order if source[axis] > 1]
            return {"kind": "view"} if order in ((0, 2, 3, 1), (0, 3, 1, 2)) or moved == sorted(moved) else {}
        return self._by_settings()

    def _by_settings(self) -> dict[str, Any]:
        kind, attributes = self.node.op_type, self.attributes
        if kind == "LeakyRelu":
            return {"kind": "activation", "function": leaky(attributes.get("alpha", 0.01))}
        if kind == "Clip":
            limits = (*(self._setting("min", 1) or [-math.inf]), *(self._setting("max", 2) or [math.inf]))
            function = {(0.0, 6.0): "relu6", (0.0, math.inf): "relu"}.get((limits[0], limits[1]), "clip")
            return {"kind": "activation", "function": function}
        if kind == "Pad":
            return {"kind": "pad", "function": attributes.get("mode", b"constant").decode(errors="replace")}
        if kind in ("Resize", "Upsample"):
            mode = attributes.get("mode", b"nearest").decode(errors="replace")
            corners = mode != "nearest" and attributes.get("coordinate_transformation_mode") == b"align_corners"
            return {"kind": "resize", "function": "aligned" if corners else mode.replace("bilinear", "linear")}
        return {}

    def _reduction(self, source: tuple[int, ...]) -> dict[str, Any]:
        kind, pixels = self.node.op_type, list(range(2, len(source)))
        given = [self.attributes.get("axis", 0)] if kind == "ArgMax" else self._setting("axes", 1) or []
        axes = pixels if kind.startswith("Global") else sorted(int(axis) % len(source) for axis in given)
        if axes == [1] and kind != "ReduceMean":
            return {"kind": "reduce", "function": "argmax" if kind == "ArgMax" else "max"}
        if axes and set(axes) <= set(pixels) and kind != "ArgMax":
            kept = [1 if axis in axes else size for axis, size in enumerate(source)]
            kernel = pair([source[axis] if axis in axes else 1 for axis in pixels])
            return {"kind": "pool", "kernel": kernel, "result": Map.of(kept, True)}
        return {}

    def _window(self, kernel: tuple[int, ...]) -> dict[str, Any]:
        pads = tuple(self.attributes.get("pads", (0, 0, 0, 0)))
        return {
            "kernel": pair(kernel),
            "stride": pair(self.attributes.get("strides")),
            "dilation": pair(self.attributes.get("dilations")),
            "pads": pads if len(pads) == 4 else (pads[0], 0, pads[1], 0),
        }

    def _constant_shape(self, position: int) -> tuple[int, ...] | None:
        name = self.node.input[position]
        return self.known.shapes.get(name) if name in self.known.constant else None

    def _setting(self, attribute: str, position: int) -> list[float] | None:
        """Return a setting that is an attribute in early opsets, and an input in later ones."""
        if (found := self.attributes.get(attribute)) is not None:
            return found if isinstance(found, list) else [found]
        return self.known.values(self.node.input[position]) if position < len(self.node.input) else None
