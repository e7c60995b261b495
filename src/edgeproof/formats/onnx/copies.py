"""Copies of an ONNX model for the checks: with exact arithmetic, with its layers exposed, or with fixed noise."""

import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from edgeproof.formats.base import ExactCopy, Layer, RandomOperators
from edgeproof.formats.description import Model, Tensor
from edgeproof.formats.onnx import RANDOM
from edgeproof.formats.onnx.reader import DTYPES, View, graphs_in, parse, tensors_of
from edgeproof.formats.read import copy_side_files

# Rewriting the operators that ONNX Runtime would compute inexactly, even without optimization.

# For each integer product, the positions of its data and of its weights, each with its zero point.
INTEGER_PRODUCTS = {
    **dict.fromkeys(["MatMulInteger", "ConvInteger"], ((0, 2), (1, 3))),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv", "QGemm"], ((0, 2), (3, 5))),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QAttention": ((0, 6), (1, 7)),
}
# These take floats, and quantize them inside the kernel.
DYNAMIC = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
LEVEL_0 = "accuracy_level 0"
UNSIGNED = "integer products that cannot saturate"
IN_FLOAT = "dynamically quantized layers in float"


def write_exact_copy(model: Model, path: Path) -> ExactCopy | None:
    proto = parse(Path(model.path))
    if any(map(_may_be_inexact, nodes_in_functions(proto))):
        # A function's types and attributes are known only where it is called.
        proto = onnx.inliner.inline_local_functions(proto)
    nodes = [node for graph in graphs_in(proto.graph) for node in graph.node]
    changes = [LEVEL_0 for node in (*nodes, *nodes_in_functions(proto)) if _clear_accuracy_level(node)]
    if any(node.op_type in (*INTEGER_PRODUCTS, *DYNAMIC) for node in nodes):
        changes += _ExactRewriter(proto).rewrite(proto.graph)
    if not changes:
        return None
    data_folder = _resolve_external_data(proto, Path(model.path).parent)
    path.write_bytes(proto.SerializeToString())
    return ExactCopy(path, sorted(set(changes)), data_folder)


def nodes_in_functions(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for node in (node for function in proto.functions for node in function.node):
        yield node
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from (inner for graph in graphs_in(body) for inner in graph.node)


def _may_be_inexact(node: onnx.NodeProto) -> bool:
    return node.op_type in (*INTEGER_PRODUCTS, *DYNAMIC) or _accuracy_level(node) is not None


def _accuracy_level(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    """Return the attribute that lets MatMulNBits and its relatives round their input, if it does."""
    found = (each for each in node.attribute if each.name == "accuracy_level" and node.domain == "com.microsoft")
    return next((each for each in found if each.i > 1 or each.ref_attr_name), None)


def _clear_accuracy_level(node: onnx.NodeProto) -> bool:
    attribute = _accuracy_level(node)
    if attribute is not None:
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, 0))
    return attribute is not None


def _resolve_external_data(proto: onnx.ModelProto, home: Path) -> Path | None:
    """Name the external files relative to their real folder, and return it. ONNX Runtime follows no link out of it."""
    entries = [entry for tensor in tensors_of(proto) for entry in tensor.external_data if entry.key == "location"]
    files = {entry.value: Path(os.path.realpath(home / entry.value)) for entry in entries}
    if not files:
        return None
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(folder).as_posix()
    return folder


def _input(node: onnx.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


class _ExactRewriter:
    def __init__(self, proto: onnx.ModelProto) -> None:
        stripped = onnx.ModelProto()
        stripped.CopyFrom(proto)
        self._types = View.of(stripped, {}).types
        self._numbers = itertools.count()
        # For the current graph: the nodes that must come before the current one, and the graph's own weights.
        self._added: list[onnx.NodeProto] = []
        self._weights: dict[str, TensorProto] = {}

    def rewrite(self, graph: onnx.GraphProto) -> list[str]:
        """Rewrite a graph and those nested in it, and return the changes."""
        changes = []
        for body in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
            changes += self.rewrite(body)
        inputs = {value.name for value in graph.input}
        self._weights = {t.name: t for t in graph.initializer if not t.external_data and t.name not in inputs}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            self._added = []
            if node.op_type == "DynamicQuantizeMatMul":
                self._float_product(node)
                changes.append(IN_FLOAT)
            elif node.op_type == "DynamicQuantizeLSTM":
                self._float_lstm(node)
                changes.append(IN_FLOAT)
            elif node.op_type in INTEGER_PRODUCTS and self._make_unsigned(node):
                changes.append(UNSIGNED)
            nodes += [*self._added, node]
        del graph.node[:]
        graph.node.extend(nodes)
        _drop_unused_weights(graph)
        return changes

    def _add(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"edgeproof exact {next(self._numbers)}"
        self._added.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        return self._add("Constant", [], value=numpy_helper.from_array(np.asarray(value)))

    def _make_unsigned(self, node: onnx.NodeProto) -> bool:
        """Move int8 operands and their zero points up by 128, which leaves the product as it is.

        Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits. Operands of one sign never saturate.
        """
        data, weights = INTEGER_PRODUCTS[node.op_type]
        signed = [pair for pair in (data, weights) if any(self._types.get(_input(node, k)) == "int8" for k in pair)]
        if node.op_type != "ConvInteger":  # The others have no kernel for int8 data with uint8 weights.
            signed = [] if data in signed else signed
        for value, zero_point in signed:
            node.input.extend([""] * (zero_point + 1 - len(node.input)))
            zero = node.input[zero_point]
            node.input[value] = self._shifted(node.input[value])
            node.input[zero_point] = self._shifted(zero) if zero else self._constant(np.uint8(128))
        return bool(signed)

    def _shifted(self, name: str) -> str:
        if name in self._weights:  # Once here is faster than in every inference.
            return self._constant(numpy_helper.to_array(self._weights[name]).view(np.uint8) ^ np.uint8(128))
        wide = self._add("Cast", [name], to=TensorProto.INT32)
        return self._add("Cast", [self._add("Add", [wide, self._constant(np.int32(128))])], to=TensorProto.UINT8)

    def _dequantized(self, weights: str, scale: str, zero_point: str) -> str:
        real = self._add("Cast", [weights], to=TensorProto.FLOAT)
        if zero_point:
            real = self._add("Sub", [real, self._add("Cast", [zero_point], to=TensorProto.FLOAT)])
        return self._add("Mul", [real, scale])

    def _float_product(self, node: onnx.NodeProto) -> None:
        data, weights, scale, zero_point, bias = (_input(node, k) for k in range(5))
        inputs = [data, self._dequantized(weights, scale, zero_point)]
        if bias:
            _become(node, "Add", [self._add("MatMul", inputs), bias])
        else:
            _become(node, "MatMul", inputs)

    def _float_lstm(self, node: onnx.NodeProto) -> None:
        """Turn a DynamicQuantizeLSTM into a float LSTM.

        Its weights are an LSTM's transposed, with a scale for each direction or for each of their columns.
        """
        inputs, by_direction = list(node.input[:8]), self._constant(np.array([0, 1, -1], np.int64))
        for weights, first in ((1, 8), (2, 10)):
            scale, zero_point = (self._add("Reshape", [name, by_direction]) for name in node.input[first : first + 2])
            real = self._dequantized(inputs[weights], scale, zero_point)
            inputs[weights] = self._add("Transpose", [real], perm=[0, 2, 1])
        _become(node, "LSTM", inputs)


def _become(node: onnx.NodeProto, op_type: str, inputs: list[str]) -> None:
    node.op_type, node.domain = op_type, ""
    node.input[:] = inputs


def _drop_unused_weights(graph: onnx.GraphProto) -> None:
    """Delete unused weights. Otherwise the shifted weights would be in the copy twice."""
    graphs = list(graphs_in(graph))
    used = {name for each in graphs for node in each.node for name in node.input}
    used |= {value.name for each in graphs for value in (*each.input, *each.output)}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]


# Exposing a model's inner tensors.

# Where a quantized operator has its output's scale among its inputs. The zero point follows it.
OUTPUT_SCALE = {
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"], 6),
    **dict.fromkeys(["QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool"], 3),
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
}
CUT = "edgeproof cut"
NOT_VALUES = ("Shape", "Size", "NonZero")
FUSED_ACTIVATIONS = ("Relu", "Clip")
NOT_LAYERS = ("DequantizeLinear", "DynamicQuantizeLinear", "If", "Loop", "Scan", "ZipMap")


def expose(model: Model, copy: Path) -> list[Layer]:
    proto = parse(Path(model.path))
    view, graph = View.of(parse(Path(model.path)), {}), proto.graph
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def only_quantized(name: str) -> bool:
        """Return whether a tensor only feeds quantizers.

        Exposing it would keep the runtime from fusing an int8 kernel.
        """
        return bool(readers[name]) and all(
            node.op_type == "QuantizeLinear" or (node.op_type in FUSED_ACTIVATIONS and only_quantized(node.output[0]))
            for node in readers[name]
        )

    live, layers = {tensor.tensor for tensor in model.inputs}, []
    scales: dict[str, tuple[float | None, int]] = {}
    makers: dict[str, tuple[int, str]] = {}
    dequantized: dict[str, str] = {}
    for number, node in enumerate(graph.node):
        if not live & set(node.input) or node.op_type in NOT_VALUES or not node.output:
            continue
        live.update(node.output)
        name, source = node.output[0], node.input[0]
        carries = node.op_type == "QuantizeLinear" or (node.op_type in FUSED_ACTIVATIONS and only_quantized(source))
        if node.op_type == "DequantizeLinear":
            dequantized[name] = source
        # A QuantizeLinear belongs to the operator before it, unless it takes an input or only changes a scale.
        fused = carries and source in makers and source not in dequantized
        makers[name] = makers[source] if fused else (number, node.op_type)
        if node.op_type in OUTPUT_SCALE:
            scale, zero = [*node.input[OUTPUT_SCALE[node.op_type] :], "", ""][:2]
            scales[name] = view.scalar(scale), int(view.scalar(zero) or 0)
        elif source in scales and node.op_type != "DequantizeLinear":
            scales |= dict.fromkeys(node.output, scales[source])
        dtype = view.types.get(name, "float32")
        numeric = name in scales or "float" in dtype or "Integer" in node.op_type
        if numeric and node.op_type not in NOT_LAYERS and not only_quantized(name):
            tensor = Tensor(name, name, dtype, None, (), *scales.get(name, (None, 0)))
            if node.op_type != "QuantizeLinear":
                layers.append(Layer(*makers[name], tensor, name))
            elif fused:
                layers.append(Layer(*makers[name], tensor, source, source))
            else:
                layers.append(Layer(*makers[name], tensor, name, dequantized.get(source, source)))
    known = {value.name for value in graph.output}
    graph.output.extend(
        onnx.ValueInfoProto(name=layer.tensor.name) for layer in layers if layer.tensor.name not in known
    )
    save_copy(proto, model, copy)
    return layers


def cut_after(model: Model, layer: Layer, copy: Path) -> Model:
    """Write a copy that ends at one layer. Unlike exposing the layer, this leaves the earlier kernels as they were."""
    proto = parse(Path(model.path))
    graph, tensor = proto.graph, layer.tensor
    end = next(number for number, node in enumerate(graph.node) if tensor.name in node.output)
    last = graph.node[end]
    del graph.node[end + 1 :], graph.output[:]
    if last.op_type == "QuantizeLinear":  # Runtimes fuse only a pair.
        graph.node.append(onnx.helper.make_node("DequantizeLinear", [tensor.name, *last.input[1:]], [CUT]))
        tensor = Tensor(tensor.name, CUT, "float32", None)
    graph.output.add(name=tensor.tensor)
    save_copy(proto, model, copy)
    return replace(model, path=str(copy), outputs=[tensor])


def save_copy(proto: onnx.ModelProto, model: Model, copy: Path) -> None:
    """Write an edited model to `copy`, with its external data beside it."""
    copy.write_bytes(proto.SerializeToString())
    copy_side_files(Path(model.path), "onnx", copy.parent)


# Replacing random operators by fixed pseudo-random numbers of the same distribution, for any shape.

# Primes, so that the noise does not repeat along an axis, or from one iteration of a Loop to the next.
TABLE_SIZE, LOOP_STRIDE = 32749, 1021
# Keeps uniform numbers off 0 and 1 in fp16 too, since models take their logarithm.
MARGIN = 2**-10
# The first opsets in which Slice takes computed bounds, and in which Reshape can make an empty tensor.
OLDEST_OPSET, ALLOWZERO_OPSET = 10, 14
TYPE_CODES = {name: code for code, name in DTYPES.items()}


def find(model: Model) -> RandomOperators:
    """Return the model's random operators, with their noise streams if the noise can be fixed."""
    proto = _parse(model)
    nodes = _random_nodes(proto)
    # A function is left where its opset kept it from being inlined.
    in_functions = list(filter(_is_random, nodes_in_functions(proto)))
    types = sorted({node.op_type for node in (*nodes, *in_functions)})
    if in_functions or _opset(proto) < OLDEST_OPSET:
        return RandomOperators(types)
    kinds = list(map(_distribution, nodes))
    # Names only tell apart operators of one distribution, so a converter may rename a lone one.
    streams = [(kind, _name(node) if kinds.count(kind) > 1 else "") for kind, node in zip(kinds, nodes, strict=True)]
    return RandomOperators(types, tuple(streams))


def write_fixed_noise_copy(model: Model, path: Path) -> None:
    proto = _parse(model)
    _NoiseRewriter(proto).rewrite(proto.graph, [])
    save_copy(proto, model, path)


def _parse(model: Model) -> onnx.ModelProto:
    proto = parse(Path(model.path))
    # Each call of a function needs noise of its own.
    return onnx.inliner.inline_local_functions(proto) if any(map(_is_random, nodes_in_functions(proto))) else proto


def _is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM and node.domain in ("", "ai.onnx")


def _distribution(node: onnx.NodeProto) -> str:
    return node.op_type.removesuffix("Like")


def _name(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def _random_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the random nodes, sorted by distribution and name, since quantizers reorder a graph's nodes."""
    nodes = [node for graph in graphs_in(proto.graph) for node in graph.node if _is_random(node)]
    return sorted(nodes, key=lambda node: (_distribution(node), _name(node)))


def _opset(proto: onnx.ModelProto) -> int:
    return next((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), 0)


def _table(distribution: str, number: int, attributes: dict[str, Any]) -> NDArray[np.float32]:
    """Return the noise of the operator with this number. That of Multinomial is Gumbel noise for its logits."""
    # Unlike a Generator's, its numbers are the same in every NumPy, so stored outputs stay comparable.
    rng = np.random.RandomState([zlib.crc32(distribution.encode()), number])
    if distribution == "RandomNormal":
        values = attributes.get("mean", 0) + attributes.get("scale", 1) * rng.standard_normal(TABLE_SIZE)
    elif distribution == "Multinomial":
        values = rng.gumbel(size=TABLE_SIZE)
    else:
        low, high = attributes.get("low", 0), attributes.get("high", 1)
        values = low + (high - low) * rng.uniform(MARGIN, 1 - MARGIN, TABLE_SIZE)
    return np.asarray(values, np.float32)


class _NoiseRewriter:
    def __init__(self, proto: onnx.ModelProto) -> None:
        stripped = onnx.ModelProto()
        stripped.CopyFrom(proto)
        self._types = View.of(stripped, {}).types
        self._reshaping: dict[str, int] = {"allowzero": 1} if _opset(proto) >= ALLOWZERO_OPSET else {}
        self._numbers = {node.output[0]: number for number, node in enumerate(_random_nodes(proto))}
        self._names = itertools.count()
        # The nodes that must come before the current one.
        self._added: list[onnx.NodeProto] = []

    def rewrite(self, graph: onnx.GraphProto, iterations: list[str]) -> None:
        """Rewrite a graph and those nested in it. `iterations` names the counters of the Loops around it."""
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for body in (each.g for each in node.attribute if each.HasField("g")):
                self.rewrite(body, [*iterations, body.input[0].name] if node.op_type == "Loop" else iterations)
            self._added = []
            if _is_random(node):
                self._replace(node, iterations)
            nodes += [*self._added, node]
        del graph.node[:]
        graph.node.extend(nodes)

    def _replace(self, node: onnx.NodeProto, iterations: list[str]) -> None:
        """Turn the node into a Cast of the fixed noise."""
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        table = self._constant(_table(_distribution(node), self._numbers[node.output[0]], attributes))
        if node.op_type == "Multinomial":
            values = self._sampled(node.input[0], attributes.get("sample_size", 1), table, iterations)
            dtype = attributes.get("dtype", TensorProto.INT32)
        elif node.input:
            values = self._noise(table, self._add("Shape", node.input), iterations)
            if node.op_type == "Bernoulli":
                values = self._add("Less", [values, self._add("Cast", node.input, to=TensorProto.FLOAT)])
            dtype = attributes.get("dtype") or self._type_of(node)
        else:
            values = self._noise(table, self._integers(*attributes["shape"]), iterations)
            dtype = attributes.get("dtype", TensorProto.FLOAT)
        node.CopyFrom(onnx.helper.make_node("Cast", [values], list(node.output), node.name, to=dtype))

    def _type_of(self, node: onnx.NodeProto) -> int:
        codes = (TYPE_CODES.get(self._types.get(name, "")) for name in (*node.input, *node.output))
        if code := next(filter(None, codes), None):
            return code
        raise ValueError(f"the type of {node.output[0]} is not known")

    def _sampled(self, logits: str, count: int, table: str, iterations: list[str]) -> str:
        """Sample classes by the Gumbel-max trick."""
        rows = self._add("Reshape", [self._add("Cast", [logits], to=TensorProto.FLOAT), self._integers(0, 1, -1)])
        shape = self._add("Mul", [self._add("Shape", [rows]), self._integers(1, count, 1)])
        scores = self._add("Add", [rows, self._noise(table, shape, iterations)])
        return self._add("ArgMax", [scores], axis=2, keepdims=0)

    def _noise(self, table: str, shape: str, iterations: list[str]) -> str:
        """Fill a shape from the table, which repeats as often as needed."""
        one, size, start = self._integers(1), self._integers(TABLE_SIZE), self._integers(0)
        for counter in iterations:
            moved = self._add("Add", [start, self._add("Reshape", [counter, one])])
            start = self._add("Mod", [self._add("Mul", [moved, self._integers(LOOP_STRIDE)]), size])
        # The extra 1 is for a scalar, whose shape is empty.
        count = self._add("ReduceProd", [self._add("Concat", [shape, one], axis=0)], keepdims=1)
        end = self._add("Add", [start, count])
        tiled = self._add("Tile", [table, self._add("Add", [self._add("Div", [end, size]), one])])
        return self._add("Reshape", [self._add("Slice", [tiled, start, end]), shape], **self._reshaping)

    def _add(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"edgeproof noise {next(self._names)}"
        self._added.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _constant(self, value: NDArray[Any]) -> str:
        return self._add("Constant", [], value=numpy_helper.from_array(value))

    def _integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))
