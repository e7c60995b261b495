"""Reads, writes and runs models of any size: one protobuf message holds 2 GB at most."""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime
from onnx import ModelProto, TensorProto, helper

from .graphs import all_graphs, all_nodes, copy_of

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
    """Applies one of onnx's passes, which serialize the model, to a copy whose bulky weights are only declared."""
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
    return options


@contextmanager
def opened(model: ModelProto, options: Any = None, skipped_passes: Collection[str] = ()) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="edgeproof-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "model.onnx")
        save(model, path)
        yield onnxruntime.InferenceSession(
            path,
            options or quiet_options(),
            providers=["CPUExecutionProvider"],
            disabled_optimizers=set(skipped_passes),
        )
