"""Other forms of the operators that converters get wrong or refuse. Each gives the same values at the traced shapes."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..ranges import Array
from .graphs import STANDARD, layer_name, load, opened, opset, tidy
from .layers import attribute
from .portable import Traced, store, traced
from .repairs import folded, lift_constants

LARGEST_MATRIX = 2**22


class Unfit(Exception):
    """The rule does not apply to this node."""


class Site:
    """One node, what is known of its tensors, and the nodes that are to replace it."""

    def __init__(self, network: ModelProto, known: Traced, node: NodeProto) -> None:
        self.network, self.known, self.node = network, known, node
        self.x, self.nodes, self._numbers = str(node.input[0]), list[NodeProto](), count()
        self.weights: list[TensorProto] = []

    def shape(self, name: str) -> tuple[int, ...]:
        return self.known[name][1]

    def constant(self, index: int) -> Array:
        """Return the value of an input that must be a weight."""
        found = (each for each in self.network.graph.initializer if each.name in self.node.input[index : index + 1])
        if (weight := next(found, None)) is None:
            raise Unfit
        return numpy_helper.to_array(weight)

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output. An input that is not a name becomes a weight."""
        names = [each if isinstance(each, str) else self._weight(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [self._name()], **attributes))
        return str(self.nodes[-1].output[0])

    def _name(self) -> str:
        return f"{layer_name(self.node)}_{next(self._numbers)}"

    def _weight(self, values: Any) -> str:
        array = np.asarray(values)
        self.weights.append(numpy_helper.from_array(array.astype("f" if array.dtype.kind == "f" else array.dtype)))
        self.weights[-1].name = self._name()
        return str(self.weights[-1].name)

    def alone(self, shape: tuple[int, ...]) -> ModelProto:
        """Return a model of the node alone, whose other inputs must be weights."""
        weights = [each for each in self.network.graph.initializer if each.name in self.node.input[1:]]
        if len(weights) < len(set(filter(None, self.node.input[1:]))):
            raise Unfit
        given = [helper.make_tensor_value_info(self.x, TensorProto.FLOAT, shape)]
        graph = helper.make_graph([self.node], "alone", given, [onnx.ValueInfoProto(name=self.node.output[0])], weights)
        return helper.make_model(graph, opset_imports=self.network.opset_import, ir_version=self.network.ir_version)

    def on(self, values: Array) -> Array:
        """Return what the node itself makes of these values, in place of its first input."""
        with opened(self.alone(values.shape)) as session:
            return np.asarray(session.run(None, {self.x: values.astype(np.float32)})[0])

    def same(self, *inputs: Any, without: str = "", **attributes: Any) -> str:
        """Add the node itself, with other inputs if any are given, and with changed attributes."""
        own = {each.name: helper.get_attribute_value(each) for each in self.node.attribute if each.name != without}
        return self.add(self.node.op_type, *(inputs or self.node.input), **own | attributes)


# Operators that work on each axis by itself, and linearly.


def _resize_matrices(site: Site) -> dict[int, Array]:
    """Return, for each axis that is resized, its weights as (new place, old place).

    They are measured by resizing impulses, which covers every mode and every rule for coordinates.
    """
    old, new = site.shape(site.x), site.shape(site.node.output[0])
    matrices = {}
    for axis in (k for k in range(len(old)) if old[k] != new[k]):
        if axis < 2:
            raise Unfit
        planes, rows = old[0] * old[1], list[Array]()
        for start in range(0, old[axis], planes):
            impulses = np.eye(planes, old[axis], start).reshape([*old[:2], *_along(axis, old)[2:]])
            answers = site.on(np.broadcast_to(impulses, old)).reshape(planes, *new[2:])
            middle = [slice(None) if k == axis else new[k] // 2 for k in range(2, len(new))]
            rows += list(answers[(slice(None), *middle)])
        matrices[axis] = np.array(rows[: old[axis]]).T
    return matrices


def _along(axis: int, shape: tuple[int, ...]) -> list[int]:
    return [size if k == axis else 1 for k, size in enumerate(shape)]


def _selection_matrices(site: Site) -> dict[int, Array]:
    """Return the same for an operator that only copies values. They are found by sending it each value's place."""
    old, new = site.shape(site.x), site.shape(site.node.output[0])
    if len(old) != len(new):
        raise Unfit
    matrices = {}
    for axis, size in enumerate(old):
        moved = site.on(np.broadcast_to(np.arange(1, size + 1).reshape(_along(axis, old)), old))
        places = np.moveaxis(moved, axis, 0).reshape(new[axis], -1).max(1)
        if not np.array_equal(matrix := places[:, None] == np.arange(1, size + 1), np.eye(size)):
            matrices[axis] = matrix.astype(np.float32)
    return matrices


def _matrices(site: Site) -> dict[int, Array]:
    if site.node.op_type == "CumSum":
        if attribute(site.node, "exclusive", 0) or attribute(site.node, "reverse", 0):
            raise Unfit
        axis = site.constant(1).item()
        return {axis: np.tri(site.shape(site.x)[axis])}
    if site.node.op_type == "Pad" and site.on(np.zeros(site.shape(site.x))).any():
        raise Unfit
    return _resize_matrices(site) if site.node.op_type == "Resize" else _selection_matrices(site)


def as_gathers(site: Site) -> str:
    x = site.x
    for axis, matrix in _matrices(site).items():
        if not np.allclose(np.abs(matrix).sum(1), 1) or not np.allclose(matrix.max(1), 1):
            raise Unfit
        x = site.add("Gather", x, matrix.argmax(1), axis=axis)
    return x


def as_matrix_products(site: Site) -> str:
    if site.known[site.x][0] != TensorProto.FLOAT:
        raise Unfit
    x, rank = site.x, len(site.shape(site.x))
    for axis, matrix in _matrices(site).items():
        if matrix.size > LARGEST_MATRIX:
            raise Unfit
        x = _on_last_axis(site, x, axis, rank, lambda moved, weights=matrix.T: site.add("MatMul", moved, weights))  # type: ignore[misc]
    return x


def _on_last_axis(site: Site, x: str, axis: int, rank: int, step: Callable[[str], str]) -> str:
    if axis % rank == rank - 1:
        return step(x)
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return site.add("Transpose", step(site.add("Transpose", x, perm=order)), perm=order)


# Windows and their padding.


def _padding(site: Site, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the padding before and after each spatial axis with which every window lies inside the input."""
    node, old, new = site.node, site.shape(site.x)[2:], site.shape(site.node.output[0])[2:]
    strides, dilations = (attribute(node, name, [1] * len(old)) for name in ("strides", "dilations"))
    axes = zip(old, new, kernel, strides, dilations, strict=True)
    totals = [max((n - 1) * stride + (k - 1) * dilation + 1 - o, 0) for o, n, k, stride, dilation in axes]
    befores = {
        b"SAME_UPPER": [total // 2 for total in totals],
        b"SAME_LOWER": [(total + 1) // 2 for total in totals],
    }.get(attribute(node, "auto_pad", b""), attribute(node, "pads", [0] * len(old))[: len(old)])
    return befores, [max(total - before, 0) for total, before in zip(totals, befores, strict=True)]


def convolution_with_stated_padding(site: Site) -> str:
    if attribute(site.node, "auto_pad", b"NOTSET") == b"NOTSET":
        raise Unfit
    befores, afters = _padding(site, site.shape(site.node.input[1])[2:])
    return site.same(without="auto_pad", pads=befores + afters)


def _padded_pool(site: Site, filler: float) -> str:
    """Return the pooling of an input that was padded beforehand."""
    node, old = site.node, site.shape(site.x)[2:]
    kernel, strides = attribute(node, "kernel_shape", []), attribute(node, "strides", [1] * len(old))
    befores, afters = _padding(site, kernel)
    if set(attribute(node, "dilations", [1])) != {1} or not any(befores + afters):
        raise Unfit
    padded = site.add("Pad", site.x, [0, 0, *befores, 0, 0, *afters], filler, mode="constant")
    if node.op_type == "MaxPool":
        return site.add("MaxPool", padded, kernel_shape=kernel, strides=strides)
    # As a convolution, since converters fold the padding back into a pool.
    channels = site.shape(site.x)[1]
    weights = np.full((channels, 1, *kernel), 1 / np.prod(kernel))
    sums = site.add("Conv", padded, weights, kernel_shape=kernel, strides=strides, group=channels)
    inside = np.pad(np.ones(old), list(zip(befores, afters, strict=True)))
    windows = np.lib.stride_tricks.sliding_window_view(inside, kernel)[tuple(slice(None, None, s) for s in strides)]
    shares = windows.mean(tuple(range(len(old), 2 * len(old))))
    factors = site.on(np.ones((1, 1, *old))) / np.maximum(shares, 1e-9)
    return sums if np.allclose(factors, 1) else site.add("Mul", sums, factors)


def average_as_a_convolution(site: Site) -> str:
    return _padded_pool(site, 0.0)


def maximum_after_padding(site: Site) -> str:
    return _padded_pool(site, float(np.finfo(np.float32).min))


# Other operators.


def softmax_on_the_last_axis(site: Site) -> str:
    axis, rank = attribute(site.node, "axis", -1), len(site.shape(site.x))
    if opset(site.network) < 13 or axis % rank == rank - 1:
        raise Unfit
    return _on_last_axis(site, site.x, axis, rank, lambda moved: site.same(moved, axis=-1))


def blocks_as_a_convolution(site: Site) -> str:
    """Return SpaceToDepth as a strided convolution, or DepthToSpace as a transposed one. Its weights are 0 or 1."""
    size, gathers = attribute(site.node, "blocksize", 1), site.node.op_type == "SpaceToDepth"
    deep = site.shape(site.node.output[0] if gathers else site.x)[1]
    weights = np.eye(deep).reshape(deep, -1, size, size)
    if gathers:
        weights = np.moveaxis(site.on(weights)[:, :, 0, 0], 0, 1).reshape(weights.shape)
    else:
        weights = site.on(np.eye(deep).reshape(deep, deep, 1, 1))
    return site.add(
        "Conv" if gathers else "ConvTranspose", site.x, weights, kernel_shape=[size] * 2, strides=[size] * 2
    )


def gemm_as_a_product(site: Site) -> str:
    node, weights = site.node, site.constant(1)
    x = site.add("Transpose", site.x, perm=[1, 0]) if attribute(node, "transA", 0) else site.x
    x = site.add("MatMul", x, attribute(node, "alpha", 1) * (weights.T if attribute(node, "transB", 0) else weights))
    return site.add("Add", x, attribute(node, "beta", 1) * site.constant(2)) if any(node.input[2:]) else x


def division_by_the_norm(site: Site) -> str:
    axes, squared = [attribute(site.node, "axis", -1)], attribute(site.node, "p", 2) == 2
    total = site.add("ReduceSum", site.add("Mul", site.x, site.x) if squared else site.add("Abs", site.x), axes)
    return site.add("Div", site.x, site.add("Add", site.add("Sqrt", total) if squared else total, 1e-30))


def with_stated_defaults(site: Site) -> str:
    """pnnx knows some operators only with every attribute written out."""
    stated = {each.name for each in site.node.attribute}
    defaults = {name: each.default_value for name, each in _schema(site).attributes.items() if name not in stated}
    if not (known := {name: helper.get_attribute_value(each) for name, each in defaults.items() if each.type}):
        raise Unfit
    return site.same(**known)


def as_onnx_defines_it(site: Site) -> str:
    """Return the simpler operators by which the standard itself defines this one."""
    schema = _schema(site)
    if not (schema.has_function or schema.has_context_dependent_function):
        raise Unfit
    alone = onnx.shape_inference.infer_shapes(site.alone(site.shape(site.x)))
    body = onnx.inliner.inline_selected_functions(alone, [("", schema.name)], inline_schema_functions=True)
    body = folded(body, 0) or body
    lift_constants(body)
    if any(node.op_type == schema.name for node in body.graph.node):
        raise Unfit
    names: dict[str, Any] = {weight.name: numpy_helper.to_array(weight) for weight in body.graph.initializer}
    names |= {"": "", site.x: site.x}
    for node in body.graph.node:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        names[node.output[0]] = site.add(node.op_type, *(names[name] for name in node.input), **attributes)
    return str(names[site.node.output[0]])


def _schema(site: Site) -> Any:
    if site.node.domain not in STANDARD:
        raise Unfit
    return onnx.defs.get_schema(site.node.op_type, opset(site.network))


Rule = Callable[[Site], str]
RULES: dict[str, list[Rule]] = {
    "AveragePool": [average_as_a_convolution],
    "Conv": [convolution_with_stated_padding],
    "CumSum": [as_matrix_products],
    "DepthToSpace": [blocks_as_a_convolution],
    "Gather": [as_matrix_products],
    "Gemm": [gemm_as_a_product],
    "LogSoftmax": [softmax_on_the_last_axis],
    "LpNormalization": [division_by_the_norm],
    "MaxPool": [maximum_after_padding],
    "Pad": [with_stated_defaults, as_gathers, as_matrix_products],
    "Resize": [as_gathers, as_matrix_products],
    "Slice": [as_gathers, as_matrix_products],
    "Softmax": [softmax_on_the_last_axis],
    "SpaceToDepth": [blocks_as_a_convolution],
    "Tile": [as_gathers, as_matrix_products],
}
FOR_ANY = [as_onnx_defines_it]


def rewrite(path: str, name: str, tried: list[str], samples: str, out: str) -> dict[str, Any] | None:
    """Rewrite the operator of this name and all that are like it, by the first rule that fits and is not in `tried`.

    Return the rule's key, a description and the new nodes' names, or None if there is no such rule.
    """
    network = load(path)
    if any(not dim.dim_value for value in network.graph.input for dim in value.type.tensor_type.shape.dim):
        return None
    known, culprit = traced(network, samples), next(n for n in network.graph.node if layer_name(n) == name)
    form = _form(culprit, network)
    alike = [n for n in network.graph.node if n.op_type == culprit.op_type and _form(n, network) == form]
    for rule in [*RULES.get(culprit.op_type, ()), *FOR_ANY]:
        if (key := f"{rule.__name__} {name}") in tried:
            continue
        sites = {layer_name(node): site for node in alike if (site := _applied(rule, Site(network, known, node)))}
        if name in sites:
            nodes = [
                new
                for n in network.graph.node
                for new in (sites[layer_name(n)].nodes if layer_name(n) in sites else [n])
            ]
            kind, more = culprit.op_type, f" and {len(sites) - 1} like it" if len(sites) > 1 else ""
            del network.graph.node[:]
            network.graph.node.extend(nodes)
            network.graph.initializer.extend(weight for site in sites.values() for weight in site.weights)
            tidy(network.graph)
            store(network, out)
            added = [layer_name(node) for site in sites.values() for node in site.nodes]
            return {"rule": key, "words": f"rewrote {kind} ({name}){more}", "nodes": added}
    return None


def _form(node: NodeProto, network: ModelProto) -> list[Any]:
    """Return what decides whether a converter gets an operator of some type right: its attributes, or its steps."""
    steps = node.input[4:] if node.op_type == "Slice" else []
    return [*node.attribute, *(numpy_helper.to_array(w).tolist() for w in network.graph.initializer if w.name in steps)]


def _applied(rule: Rule, site: Site) -> Site | None:
    if len(list(filter(None, site.node.output))) > 1 or not site.known.keys() >= {site.x, site.node.output[0]}:
        return None
    try:
        result = rule(site)
    except Unfit:
        return None
    if not site.nodes or site.nodes[-1].output[0] != result:
        site.add("Identity", result)
    site.nodes[-1].output[0] = site.node.output[0]
    return site
