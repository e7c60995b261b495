"""Run samples as the steps of recordings, with their state carried from each to the next."""

from collections.abc import Sequence

import numpy as np

from edgeproof.formats.description import Tensor
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.slots import Array
from edgeproof.worker.messages import Call, Carry


def carries(feed: Feed, variant: int) -> list[Carry]:
    """Return, for a job's spec, which of the variant's outputs go back into which inputs."""

    def quantization(tensor: Tensor) -> tuple[float, int] | None:
        return (tensor.scale, tensor.zero_point) if tensor.scale else None

    found: list[Carry] = []
    for each in feed.stream.carried if feed.stream else ():
        port, output = each.slot.ports[variant], each.outputs[variant]
        found.append(
            {
                "output": port.model.outputs.index(output),
                "input": port.model.inputs.index(port.tensor),
                "from_quantized": quantization(output),
                "to_quantized": quantization(port.tensor),
            }
        )
    return found


class Steps:
    """What leads up to each of some samples in use: the steps since the one before it, or since its recording began."""

    def __init__(self, feed: Feed, samples: Sequence[int]) -> None:
        assert feed.stream
        self._feed, self._follows = feed, []
        # By sample and variant: each input's values in those steps, or None for the inputs that take state.
        self._leads: list[list[list[Array | None]]] = []
        for sample in samples:
            step, before = feed.kept[sample], feed.kept[sample - 1] if sample else -1
            start = feed.stream.start_of(step)
            self._follows.append(before >= start)
            self._leads.append(self._stacked(range(max(start, before + 1), step)))

    def _stacked(self, steps: range) -> list[list[Array | None]]:
        stacked: list[list[Array | None]] = []
        for variant, inputs in enumerate(zip(*map(self._feed.tensors, steps), strict=True)):
            states = {each["input"] for each in carries(self._feed, variant)}
            values = enumerate(zip(*inputs, strict=True))
            stacked.append([None if k in states else np.stack(each) for k, each in values])
        return stacked

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for lead in self._leads for each in lead for value in each if value is not None)

    def calls(self, variant: int, inputs: Sequence[list[Array]]) -> list[Call]:
        """Return the calls for the samples' inputs, which may be altered copies."""
        calls: list[Call] = []
        for values, follows, lead in zip(inputs, self._follows, self._leads, strict=True):
            calls.append({"inputs": values, "reset": not follows})
            if lead:
                calls[-1]["lead"] = lead[variant]
        return calls
