"""Reads an ONNX file, leaving its external data on disk."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace
from onnx import numpy_helper

from edgeproof.formats.description import Normalization, Shape, Tensor
from edgeproof.formats.graph import Graph, Node, Quantization, precision_of, product, quantized_range
from edgeproof.formats.read import require_inside, require_weights
from edgeproof.notes import Note

# Finding a model's external data, wherever in the model a tensor can be.


def external_files(path: Path, model: onnx.ModelProto) -> dict[str, int]:
    """Return the minimum size of each external data file. One outside the model's folder is refused."""
    needed: dict[str, int] = {}
    # Check every location, since readers differ on a key that is given twice.
    named: set[str] = set()
    for tensor in tensors_of(model):
        named.update(entry.value for entry in tensor.external_data if entry.key == "location")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            span = entries.get("offset", "0"), entries.get("length", "1")
            if not entries.get("location") or not all(number.isdigit() for number in span):
                raise ValueError("a tensor does not say where its external data lies")
            needed[entries["location"]] = max(sum(map(int, span)), needed.get(entries["location"], 0))
    for location in sorted(named):
        require_inside(path, location)
    return needed


def tensors_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        for field, value in attribute.ListFields():
            for each in value if field.name in ("tensors", "sparse_tensors", "graphs") else [value]:
                yield from _in(each)


def _in(part: object) -> Iterator[onnx.TensorProto]:
    if isinstance(part, onnx.TensorProto):
        yield part
    elif isinstance(part, onnx.SparseTensorProto):
        yield from (part.values, part.indices)
    elif isinstance(part, onnx.GraphProto):
        yield from (tensor for each in (*part.initializer, *part.sparse_initializer) for tensor in _in(each))
        yield from tensors_in(attribute for node in part.node for attribute in node.attribute)


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in (model.graph, *(g for each in model.training_info for g in (each.initialization, each.algorithm))):
        yield from _in(graph)
    for function in model.functions:
        yield from tensors_in([*function.attribute_proto, *(each for node in function.node for each in node.attribute)])


# The types, shapes and small constants of an ONNX graph, and the work that follows from them.

DTYPES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()} | {1: "float32", 11: "float64"}
# For each heavy operator, the position of its weights.
HEAVY = {
    **dict.fromkeys(["Conv", "FusedConv", "ConvTranspose", "ConvInteger", "LSTM", "GRU", "RNN"], 1),
    **dict.fromkeys(["Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulInteger"], 1),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "Attention", "QAttention"], 1),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3),
}
# Shape inference needs the values of small constants only, and is slow with the weights in.
SMALL_CONSTANT = 1024
MOST_JOINED = 10**4


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _constants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for graph in graphs_in(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant":
                yield from ((node.output[0], each.t) for each in node.attribute if each.HasField("t"))


def describe(value: onnx.ValueInfoProto) -> Tensor:
    kind = value.type.WhichOneof("value") or "tensor_type"
    if kind != "tensor_type":
        return Tensor(value.name, value.name, kind.removesuffix("_type"), None)
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return Tensor(value.name, value.name, DTYPES[tensor.elem_type], None)
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    names = tuple(axis.dim_param for axis in tensor.shape.dim)
    return Tensor(value.name, value.name, DTYPES[tensor.elem_type], shape, names if any(names) else ())


def infer(model: onnx.ModelProto, shapes: Mapping[str, Shape | None], strict: bool) -> onnx.ModelProto:
    """Return the model with inferred shapes.

    This strips `model` of its weights and, if `strict`, of its stored shapes, which exporters often get wrong.
    """
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > SMALL_CONSTANT:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name) or (), strict=False):
            if size is not None:
                axis.dim_value = size
    if strict:
        del model.graph.value_info[:]
        for value in model.graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model, strict_mode=strict, data_prop=_shapes_stay_short(model))


def _shapes_stay_short(model: onnx.ModelProto) -> bool:
    """Return whether it is safe to let shape inference propagate values.

    onnx computes with shapes as lists of any length, so a few dozen joins of a list to itself fill any memory.
    """
    lengths: dict[str, int] = {name: 1 for name, _ in _constants(model)}
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if node.op_type in ("Shape", "Size", "Constant"):
            lengths |= dict.fromkeys(node.output, 1)
        elif node.input and all(name in lengths for name in node.input):
            join = sum if node.op_type == "Concat" else max
            lengths |= dict.fromkeys(node.output, join([lengths[name] for name in node.input]))
    return max(lengths.values(), default=0) <= MOST_JOINED


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


class View:
    """Looks up the types, shapes and small constants of a graph and those nested in it."""

    def __init__(self, graphs: list[onnx.GraphProto], constants: dict[str, onnx.TensorProto]) -> None:
        self.graphs, self.constants = graphs, constants
        self.nodes = [node for graph in graphs for node in graph.node]
        self.producers = {name: node for node in self.nodes for name in node.output}
        values = [describe(value) for g in graphs for value in (*g.value_info, *g.input, *g.output)]
        self.types = {value.name: value.dtype for value in values}
        self.types |= {name: DTYPES[tensor.data_type] for name, tensor in constants.items()}
        self.shapes: dict[str, Shape | None] = {value.name: value.shape for value in values}
        self.shapes |= {name: tuple(tensor.dims) for name, tensor in constants.items()}

    @classmethod
    def of(cls, model: onnx.ModelProto, shapes: Mapping[str, Shape | None]) -> "View":
        """Build a view with inferred shapes. This strips `model` of its weights."""
        constants = dict(_constants(model))
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = infer(model, shapes, strict=False)
        return cls(list(graphs_in(model.graph)), constants)

    def scalar(self, name: str) -> float | None:
        tensor = self.constants.get(name)
        if tensor is None or math.prod(tensor.dims) != 1 or tensor.external_data or self.types[name] == "string":
            return None
        return float(numpy_helper.to_array(tensor).item())

    def stored_type(self, name: str) -> str | None:
        """Return a tensor's type before a DequantizeLinear or a constant's Cast widened it."""
        node = self.producers.get(name)
        if node and node.op_type == "DequantizeLinear":
            return self.types.get(node.input[0], "int8")
        if node and node.op_type == "Cast" and node.input[0] in self.constants:
            return self.types[node.input[0]]
        return self.types.get(name)

    def node(self, node: onnx.NodeProto, nested: bool) -> Node:
        if node.op_type not in HEAVY:
            return Node(node.op_type, node.input, node.output, None if node.op_type == "Einsum" else 0)
        weights = node.input[HEAVY[node.op_type]]
        if re.search("Integer|Dynamic|QAttention", node.op_type):
            source = self.producers.get(node.input[0])
            dynamic = "Integer" not in node.op_type or (source and source.op_type == "DynamicQuantizeLinear")
            precision = "int8-dynamic" if dynamic else "int8"
        elif node.op_type == "MatMulNBits":
            precision = f"int{_attribute(node, 'bits') or 4}-weights"
        else:
            data, stored = self.stored_type(node.input[0]), self.stored_type(weights)
            precision = precision_of(data or stored or "float32", stored)
        # How often a branch or a loop runs is not known from the file.
        return Node(node.op_type, node.input, node.output, None if nested else self.macs(node, weights), precision)

    def macs(self, node: onnx.NodeProto, weight_name: str) -> int | None:
        data, weights = self.shapes.get(node.input[0]), self.shapes.get(weight_name)
        result = self.shapes.get(node.output[0])
        if not weights or "Attention" in node.op_type:
            return None
        if node.op_type in ("LSTM", "GRU", "RNN"):
            parts = [product(data and data[:2], each) for each in (weights, self.shapes.get(node.input[2]))]
            return None if None in parts else sum(filter(None, parts))
        if "Conv" in node.op_type:
            return product(data if node.op_type == "ConvTranspose" else result, weights[1:])
        return product(result, data and (data[0 if _attribute(node, "transA") else -1],))

    def parameters(self) -> int:
        """Count the parameters. Scales, zero points, shapes and axes are not counted."""
        settings = set()
        for node in self.nodes:
            if "uantizeLinear" in node.op_type:
                settings.update(node.input[1:])
            elif node.op_type.startswith(("QLinear", "QGemm")):
                settings.update(name for k, name in enumerate(node.input) if k % 3 or k > 5)
                settings.difference_update(node.input[8:] if node.op_type == "QLinearConv" else ())
        weights = (name for name in self.constants if name not in settings and self.types[name] != "int64")
        return sum(math.prod(self.constants[name].dims) for name in weights if self.constants[name].dims)

    def valid_ranges(self) -> Iterator[tuple[str, int, int]]:
        def rows(table: str, axis: int = 0) -> int | None:
            shape = self.shapes.get(table)
            return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

        for node in self.nodes:
            tables: list[tuple[str, float | None]] = []
            if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized"):
                axis = _attribute(node, "axis") or _attribute(node, "gather_axis")
                tables = [(node.input[1], rows(node.input[0], axis))]
            elif node.op_type.endswith("EmbedLayerNormalization"):
                tables = [(node.input[0], rows(node.input[2])), (node.input[1], rows(node.input[4]))]
            elif node.op_type == "OneHot":
                tables = [(node.input[0], self.scalar(node.input[1]))]
            elif node.op_type == "Equal" and self.shapes.get(node.input[0]) == ():
                # A scalar that picks a branch, such as a sample rate.
                value = self.scalar(node.input[1])
                if value is not None and math.isfinite(value):
                    yield node.input[0], int(value), int(value)
            yield from ((index, 0, int(size) - 1) for index, size in tables if size)

    def dequantized(self) -> Iterator[tuple[str, Quantization | None]]:
        """Yield each tensor that a DequantizeLinear makes with a single scale, and the values that it can hold."""
        for node in self.nodes:
            if node.op_type == "DequantizeLinear" and (scale := self.scalar(node.input[1])):
                zero = node.input[2] if len(node.input) > 2 else ""
                dtype = self.types.get(zero or node.input[0], "uint8")
                yield node.output[0], Quantization.of(dtype, scale, int(self.scalar(zero) or 0))

    def quantized_ranges(self) -> Iterator[tuple[str, tuple[float, float] | None]]:
        for node in self.nodes:
            if node.op_type == "QuantizeLinear" and (scale := self.scalar(node.input[1])):
                zero = node.input[2] if len(node.input) > 2 else ""
                dtype = self.types.get(zero, "uint8")
                yield node.input[0], quantized_range(dtype, scale, int(self.scalar(zero) or 0))


PIXEL_RANGES = {"nominalrange_0_255": (0.0, 1.0), "normalized_0_1": (0.0, 255.0), "normalized_1_1": (127.5, 127.5)}


def read(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    model = parse(path)
    needed = external_files(path, model)
    for location, size in needed.items():
        require_weights(path, path.parent / location, size, "external data")
    return dataclasses.replace(graph_of(model, shapes), side_files=[str(path.parent / each) for each in needed])


def graph_of(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    listed = {tensor.name for tensor in model.graph.initializer} & {value.name for value in model.graph.input}
    inputs = [describe(value) for value in model.graph.input if value.name not in listed]
    maps = {node.output[0]: _map_keys(node) for node in model.graph.node if node.op_type == "ZipMap"}
    outputs = [replace(describe(value), keys=maps.get(value.name, ())) for value in model.graph.output]
    view = View.of(model, {t.name: shapes.get(t.name) or _with_batch_of_one(t.shape) for t in inputs})
    graph = Graph(
        inputs=inputs,
        outputs=outputs,
        nodes=[
            dataclasses.replace(view.node(n, each is not view.graphs[0]), name=n.name)
            for each in view.graphs
            for n in each.node
            if _is_work(n)
        ],
        parameters=view.parameters(),
        valid_ranges=list(view.valid_ranges()),
        quantized=dict(view.dequantized()),
    )
    quantizers = {graph.origin(tensor): found for tensor, found in view.quantized_ranges()}
    properties = {entry.key.lower(): entry.value.lower() for entry in model.metadata_props}
    normalization = _normalization(properties)
    if "edgeproof.precision" in properties:  # Its range is that of some samples, and says nothing of what is expected.
        quantizers = {}
    graph.inputs = [replace(t, real_range=quantizers.get(t.name), normalization=normalization) for t in inputs]
    # Before IR version 4 the format demanded this listing, and runtimes ignore it.
    if listed and model.ir_version >= 4:
        message = (
            f"{len(listed)} weights are also listed as inputs. They keep their stored values here, but ONNX Runtime "
            "cannot fold them, which can cost it much speed. Export with keep_initializers_as_inputs=False."
        )
        graph.notes.append(Note("weights-as-inputs", message))
    return graph


def accepts(path: Path, shapes: Mapping[str, Shape]) -> bool:
    """Return whether the graph is consistent with these input shapes, as far as shape inference can tell."""
    try:
        infer(parse(path), shapes, strict=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


def metadata(path: Path) -> dict[str, str]:
    """Return the properties of a model that is known to parse, without reading its weights."""
    found = {}
    with path.open("rb") as file:
        while key := _varint(file):
            # A field is a number, or has a fixed length, or says its length.
            length = {0: 0, 1: 8, 5: 4}.get(key & 7)
            stated = _varint(file) if key & 7 in (0, 2) else 0
            if length is None and key >> 3 == onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER:
                entry = onnx.StringStringEntryProto.FromString(file.read(stated))
                found[str(entry.key)] = str(entry.value)
            else:
                file.seek(stated if length is None else length, os.SEEK_CUR)
    return found


def _varint(file: BinaryIO) -> int:
    value = shift = 0
    while byte := file.read(1):
        value, shift = value | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            break
    return value


def parse(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError("its protobuf cannot be parsed") from None
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise ValueError("it ends before its graph and operator set")
    for graph in graphs_in(model.graph):
        if any(size < 0 for tensor in graph.initializer for size in tensor.dims):
            raise ValueError("a tensor has an impossible size")
        if any(isinstance(name, bytes) for name in _names(graph)):  # Protobuf returns bytes for invalid UTF-8.
            raise ValueError("a name in it is not text")
    return model


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from (node.name, node.op_type, *node.input, *node.output)
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim))


def _is_work(node: onnx.NodeProto) -> bool:
    return node.op_type != "Constant"


def side_files(path: Path) -> list[str]:
    return list(external_files(path, parse(path)))


def _with_batch_of_one(shape: Shape | None) -> Shape | None:
    return shape and (shape[0] or 1, *shape[1:])


def _normalization(properties: Mapping[str, str]) -> Normalization | None:
    """Return the normalization in ONNX's image metadata, or None."""
    if properties.get("image.nominalpixelrange") not in PIXEL_RANGES:
        return None
    mean, std = PIXEL_RANGES[properties["image.nominalpixelrange"]]
    bgr = properties.get("image.bitmappixelformat", "").startswith("bgr")
    return Normalization((mean,), (std,), "the model's metadata", bgr)


def _map_keys(node: onnx.NodeProto) -> tuple[str | int, ...]:
    return tuple(
        key for each in node.attribute for key in (*each.ints, *(s.decode("utf-8", "replace") for s in each.strings))
    )
