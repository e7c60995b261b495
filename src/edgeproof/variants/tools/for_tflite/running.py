"""Runs one subgraph of a file, whether or not it has a signature."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from ..samples import read_samples
from .network import Network

Sample = Sequence[NDArray[Any]]


class Runner:
    def __init__(self, content: bytes, subgraph: int, keep_all: bool = False) -> None:
        """With `keep_all`, every tensor can be read after a run."""
        self._interpreter = Interpreter(
            model_content=content, num_threads=1, experimental_preserve_all_tensors=keep_all
        )
        # The public methods reach the first subgraph only.
        self._inner, self._subgraph = self._interpreter._interpreter, subgraph
        self._shapes: list[tuple[int, ...]] | None = None

    def run(self, inputs: Sequence[int], sample: Sample) -> None:
        shapes = [values.shape for values in sample]
        try:
            if shapes != self._shapes:
                for index, shape in zip(inputs, shapes, strict=True):
                    if tuple(self.shape(index)) != shape:
                        self._inner.ResizeInputTensor(index, np.array(shape, np.int32), False, self._subgraph)
                self._inner.AllocateTensors(self._subgraph)
                self._shapes = shapes
            self._interpreter.reset_all_variables()
            for index, values in zip(inputs, sample, strict=True):
                self._inner.SetTensor(index, values, self._subgraph)
            self._inner.Invoke(self._subgraph)
        except RuntimeError as error:
            raise ValueError(f"the quantizer's LiteRT cannot run the model: {error}") from None

    def shape(self, index: int) -> list[int]:
        return [int(size) for size in self._inner.TensorSize(index, self._subgraph)]

    def read(self, index: int) -> NDArray[Any]:
        if 0 in self.shape(index):
            return np.zeros(self.shape(index), np.float32)
        values: NDArray[Any] = self._inner.GetTensor(index, self._subgraph)
        return values


def samples_of(network: Network, calibration: str) -> Iterator[Sample]:
    for sample in read_samples(calibration, [str(k) for k in range(len(network.graph.inputs))]):
        yield list(sample.values())
