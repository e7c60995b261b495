"""Walks, tidies, reads, writes and runs ONNX graphs, including those inside If, Loop and Scan."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

STANDARD = ("", "ai.onnx")


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from all_graphs(body)


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for each in all_graphs(graph) for node in each.node]


def all_weights(graph: GraphProto) -> dict[str, TensorProto]:
    return {weight.name: weight for each in all_graphs(graph) for weight in each.initializer}


def all_types(graph: GraphProto) -> dict[str, int]:
    values = (value for each in all_graphs(graph) for value in (*each.value_info, *each.input, *each.output))
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {name: weight.data_type for name, weight in all_weights(graph).items()}


def layer_name(node: NodeProto) -> str:
    return next((str(name) for name in node.output if name), "")


def opset(model: ModelProto) -> int:
    return max((int(entry.version) for entry in model.opset_import if entry.domain in STANDARD), default=0)


def reads(node: NodeProto) -> list[str]:
    """Return the tensors that a node reads, including those that its subgraphs read."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        names += [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
    return names


def readers(graph: GraphProto) -> defaultdict[str, list[NodeProto]]:
    found = defaultdict(list)
    for node in graph.node:
        for name in dict.fromkeys(reads(node)):
            found[name].append(node)
    return found


def keep_only(items: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def tidy(graph: GraphProto) -> None:
    """Sort the nodes topologically, and drop what no output needs."""
    for node in graph.node:
        for body in bodies(node):
            tidy(body)
    nodes = list(graph.node)
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = [[maker[name] for name in reads(node) if name in maker] for node in nodes]
    needed: set[int] = set()
    stack = [maker[value.name] for value in graph.output if value.name in maker]
    while stack:
        if (index := stack.pop()) not in needed:
            needed.add(index)
            stack += sources[index]
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = sorted(needed, reverse=True)
    while stack:
        if stack[-1] in entered:
            order.setdefault(stack.pop())
        else:
            entered.add(stack[-1])
            stack += [index for index in sources[stack[-1]] if index not in entered]
    del graph.node[:]
    graph.node.extend(nodes[index] for index in order)
    used = {name for node in graph.node for name in reads(node)} | {v.name for v in (*graph.input, *graph.output)}
    keep_only(graph.initializer, lambda weight: weight.name in used)
    keep_only(graph.value_info, lambda value: value.name in used and value.name in maker)


def unlist_weights(model: ModelProto) -> int:
    """Take the weights off the input list, where a runtime must assume that they change. Return their number."""
    weights = {weight.name for weight in model.graph.initializer}
    before = len(model.graph.input)
    keep_only(model.graph.input, lambda value: value.name not in weights)
    model.ir_version = max(model.ir_version, 4)
    return before - len(model.graph.input)


def separate_weights(model: ModelProto, converting: set[str]) -> None:
    """Give the layers that stay float a copy of each weight that they share with one that does not."""
    nodes = all_nodes(model.graph)
    floats = {name: w for name, w in all_weights(model.graph).items() if w.data_type == TensorProto.FLOAT}
    shared = {name for node in nodes if node.name in converting for name in node.input if name in floats}
    staying = [node for node in nodes if node.name not in converting]
    for name in sorted(shared.intersection(name for node in staying for name in node.input)):
        copy = model.graph.initializer.add()
        copy.CopyFrom(floats[name])
        copy.name = f"{name}_fp32"
    for node in staying:
        node.input[:] = [f"{name}_fp32" if name in shared else name for name in node.input]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


# Reading, writing and running models of any size: one protobuf message holds 2 GB at most.

LARGEST_SINGLE_FILE = 1_800_000_000
# Smaller tensors may be shapes or axes, whose values shape inference needs.
BULKY_ELEMENTS = 1024


def stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def load(path: str) -> ModelProto:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            # onnx follows no link, and Hugging Face's cache has only links. Where they lead was checked on reading.
            *_, entry = (each for each in tensor.external_data if each.key == "location")
            folder, entry.value = os.path.split(os.path.realpath(os.path.join(os.path.dirname(path), entry.value)))
            onnx.external_data_helper.load_external_data_for_tensor(tensor, folder)
            tensor.ClearField("data_location")
            del tensor.external_data[:]
    return model


def _tensors(model: ModelProto) -> list[TensorProto]:
    held = [attribute.t for node in all_nodes(model.graph) for attribute in node.attribute if attribute.HasField("t")]
    return held + [weight for graph in all_graphs(model.graph) for weight in graph.initializer]


def weight_bytes(model: ModelProto) -> int:
    return sum(math.prod(t.dims) * helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in _tensors(model))


def save(model: ModelProto, path: str) -> None:
    if weight_bytes(model) <= LARGEST_SINGLE_FILE:
        onnx.save(model, path, format="protobuf")
        return
    model = copy_of(model)
    with open(f"{path}.data", "wb") as data:
        for tensor in _tensors(model):
            if math.prod(tensor.dims) > BULKY_ELEMENTS and tensor.HasField("raw_data"):
                data.write(bytes(-data.tell() % 4096))
                offset, length = data.tell(), data.write(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, os.path.basename(data.name), offset, length)
                tensor.ClearField("raw_data")
    onnx.save(model, path, format="protobuf")


def without_weights(model: ModelProto, change: Callable[[ModelProto], ModelProto]) -> ModelProto:
    """Apply one of onnx's passes, which serialize the model, to a copy whose large weights are only declared."""
    light = copy_of(model)
    bulky = {weight.name: weight for weight in model.graph.initializer if math.prod(weight.dims) > BULKY_ELEMENTS}
    del light.graph.initializer[:]
    light.graph.initializer.extend(weight for weight in model.graph.initializer if weight.name not in bulky)
    light.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in bulky.values())
    changed = change(light)
    del changed.graph.input[:]
    changed.graph.input.extend(model.graph.input)
    for weight in bulky.values():
        changed.graph.initializer.add().CopyFrom(weight)
    return changed


def quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Left to itself, it would also take cores that this process was told to keep off.
    if hasattr(os, "sched_getaffinity") and len(allowed := os.sched_getaffinity(0)) != os.cpu_count():
        options.intra_op_num_threads = len(allowed)
    return options


def session_of(path: str, options: Any = None, skipped_passes: Collection[str] = ()) -> Any:
    return onnxruntime.InferenceSession(
        path, options or quiet_options(), providers=["CPUExecutionProvider"], disabled_optimizers=set(skipped_passes)
    )


@contextmanager
def opened(model: ModelProto, options: Any = None, skipped_passes: Collection[str] = ()) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="edgeproof-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "model.onnx")
        save(model, path)
        yield session_of(path, options, skipped_passes)
