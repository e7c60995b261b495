"""A model whose weights are held as arrays beside its graph, so that a copy of it costs next to nothing."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..ranges import Array
from .graphs import BULKY_ELEMENTS, all_graphs, copy_of, session_of, tidy


@dataclass(frozen=True, eq=False)
class Network:
    """`arrays` has the values of every float weight, and of all that were added. They are replaced, never changed."""

    model: ModelProto
    arrays: dict[str, Array]

    @property
    def graph(self) -> GraphProto:
        return self.model.graph

    def copy(self) -> "Network":
        return Network(copy_of(self.model), dict(self.arrays))

    def put(self, name: str, values: Any, graph: GraphProto | None = None) -> str:
        """Add or replace a weight, and return its name. `graph` is the subgraph that is to hold it."""
        values = np.asarray(values)
        if name not in self.arrays:
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            (graph or self.graph).initializer.add(name=name, data_type=kind, dims=values.shape)
        self.arrays[name] = values
        return name

    def give(self, node: NodeProto, index: int, values: Array) -> None:
        """Give a node a float weight of its own in this place, since others may read the one that it has."""
        name = self.put(f"{node.output[0]}_weight{index}", values.astype(np.float32, copy=False))
        node.input[index : index + 1] = [name]

    def whole(self) -> ModelProto:
        model = copy_of(self.model)
        for weight, values in self._emptied(model):
            weight.raw_data = values.tobytes()
        return model

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield a session. The large weights reach it through a file, without a copy in a protobuf message."""
        model = copy_of(self.model)
        with tempfile.TemporaryDirectory(prefix="edgeproof-", ignore_cleanup_errors=True) as folder:
            with open(os.path.join(folder, "weights"), "wb") as data:
                for weight, values in self._emptied(model):
                    if values.size <= BULKY_ELEMENTS:
                        weight.raw_data = values.tobytes()
                        continue
                    data.write(bytes(-data.tell() % 4096))
                    weight.data_location = TensorProto.EXTERNAL
                    for key, value in (("location", "weights"), ("offset", data.tell()), ("length", values.nbytes)):
                        weight.external_data.add(key=key, value=str(value))
                    data.write(np.ascontiguousarray(values).data)
            onnx.save(model, path := os.path.join(folder, "model.onnx"), format="protobuf")
            yield session_of(path)

    def _emptied(self, model: ModelProto) -> Iterator[tuple[TensorProto, Array]]:
        """Tidy a copy of the model, and yield its weights without data, each with the values that belong in it."""
        tidy(model.graph)
        for graph in all_graphs(model.graph):
            for weight in graph.initializer:
                if (values := self.arrays.get(weight.name)) is not None:
                    weight.CopyFrom(TensorProto(name=weight.name, data_type=weight.data_type, dims=values.shape))
                    yield weight, values


def split(model: ModelProto) -> tuple[ModelProto, dict[str, Array]]:
    """Take the values out of the main graph's large float weights. Return a light model, and those values."""
    arrays = {}
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT and math.prod(weight.dims) > BULKY_ELEMENTS:
            arrays[weight.name] = numpy_helper.to_array(weight)
            weight.ClearField("raw_data")
            weight.ClearField("float_data")
    # Only a copy lets go of the memory.
    return copy_of(model), arrays
