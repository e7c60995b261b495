"""Other forms of the operators that converters get wrong or refuse. Each gives the same values at the traced shapes."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..ranges import Array
from .graphs import layer_name, load, opened, opset, tidy
from .layers import attribute
from .portable import Traced, store, traced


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

    def on(self, values: Array) -> Array:
        """Return what the node itself makes of these values, in place of its first input."""
        weights = [each for each in self.network.graph.initializer if each.name in self.node.input[1:]]
        if len(weights) < len(set(filter(None, self.node.input[1:]))):
            raise Unfit
        given = [helper.make_tensor_value_info(self.x, TensorProto.FLOAT, values.shape)]
        graph = helper.make_graph([self.node], "alone", given, [onnx.ValueInfoProto(name=self.node.output[0])], weights)
        alone = helper.make_model(graph, opset_imports=self.network.opset_import, ir_version=self.network.ir_version)
        with opened(alone) as session:
            return np.asarray(session.run(None, {self.x: values.astype(np.float32)})[0])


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


def resize_as_gathers(site: Site) -> str:
    if attribute(site.node, "mode", b"nearest") != b"nearest":
        raise Unfit
    x = site.x
    for axis, matrix in _resize_matrices(site).items():
        x = site.add("Gather", x, matrix.argmax(1), axis=axis)
    return x


def resize_as_matrix_products(site: Site) -> str:
    x, rank = site.x, len(site.shape(site.x))
    for axis, matrix in _resize_matrices(site).items():
        x = _on_last_axis(site, x, axis, rank, lambda moved, weights=matrix.T: site.add("MatMul", moved, weights))  # type: ignore[misc]
    return x


def _on_last_axis(site: Site, x: str, axis: int, rank: int, step: Callable[[str], str]) -> str:
    if axis % rank == rank - 1:
        return step(x)
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return site.add("Transpose", step(site.add("Transpose", x, perm=order)), perm=order)


def _padded_pool(site: Site, filler: float) -> str:
    """Return the pooling of an input that was padded beforehand, so that every window lies inside it."""
    node, old, new = site.node, site.shape(site.x)[2:], site.shape(site.node.output[0])[2:]
    kernel, strides = attribute(node, "kernel_shape", []), attribute(node, "strides", [1] * len(old))
    if set(attribute(node, "dilations", [1])) != {1} or len(list(filter(None, node.output))) > 1:
        raise Unfit
    totals = [(n - 1) * stride + k - o for o, n, k, stride in zip(old, new, kernel, strides, strict=True)]
    befores = {
        b"SAME_UPPER": [max(total, 0) // 2 for total in totals],
        b"SAME_LOWER": [(max(total, 0) + 1) // 2 for total in totals],
    }.get(attribute(node, "auto_pad", b""), attribute(node, "pads", [0] * len(old))[: len(old)])
    afters = [max(total - before, 0) for total, before in zip(totals, befores, strict=True)]
    if not any(befores + afters):
        raise Unfit
    padded = site.add("Pad", site.x, [0, 0, *befores, 0, 0, *afters], filler)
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


def softmax_on_the_last_axis(site: Site) -> str:
    axis, rank = attribute(site.node, "axis", -1), len(site.shape(site.x))
    if opset(site.network) < 13 or axis % rank == rank - 1:
        raise Unfit
    return _on_last_axis(site, site.x, axis, rank, lambda moved: site.add(site.node.op_type, moved, axis=-1))


Rule = Callable[[Site], str]
RULES: dict[str, list[Rule]] = {
    "Resize": [resize_as_gathers, resize_as_matrix_products],
    "AveragePool": [average_as_a_convolution],
    "MaxPool": [maximum_after_padding],
    "Softmax": [softmax_on_the_last_axis],
    "LogSoftmax": [softmax_on_the_last_axis],
}


def rewrite(path: str, name: str, tried: list[str], samples: str, out: str) -> dict[str, str] | None:
    """Rewrite the operator of this name and all that are like it, by the first rule that fits and is not in `tried`.

    Return the rule's key and a description, or None if there is no such rule.
    """
    network = load(path)
    if any(not dim.dim_value for value in network.graph.input for dim in value.type.tensor_type.shape.dim):
        return None
    known, culprit = traced(network, samples), next(n for n in network.graph.node if layer_name(n) == name)
    alike = [n for n in network.graph.node if (n.op_type, n.attribute) == (culprit.op_type, culprit.attribute)]
    for rule in RULES.get(culprit.op_type, ()):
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
            return {"rule": key, "words": f"rewrote {kind} ({name}){more}"}
    return None


def _applied(rule: Rule, site: Site) -> Site | None:
    try:
        result = rule(site)
    except Unfit:
        return None
    if not site.nodes or site.nodes[-1].output[0] != result:
        site.add("Identity", result)
    site.nodes[-1].output[0] = site.node.output[0]
    return site
