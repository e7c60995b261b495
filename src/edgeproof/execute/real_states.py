"""Give a stream's samples the state that the baseline really has at them, for calibration and for --save-inputs."""

import copy
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.execute.group import model_job, outputs_in
from edgeproof.execute.streaming import Steps, carries
from edgeproof.formats.base import format_of
from edgeproof.hosts.base import LocalHost
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.slots import Array, Column
from edgeproof.worker.messages import Tensors

SAMPLES_AT_ONCE = 16


@dataclass(frozen=True)
class _States:
    """One input's state at each step that is in use."""

    values: Array
    places: dict[int, int]
    count: int
    kind = "state"

    def name(self, index: int) -> str:
        return f"the state at step {index}"

    def read(self, index: int) -> Array:
        return np.array(self.values[self.places[index]])


def with_real_states(feed: Feed, timeout: float) -> Feed:
    """Return a copy of the feed whose samples can each be run on their own. Any other feed is returned as it is."""
    if feed.stream is None or not feed.stream.carried:
        return feed
    stored: list[Array] = []
    for sample, state in enumerate(_baseline_states(feed, timeout)):
        stored = stored or [_on_disk((feed.count, *value.shape), value) for value in state]
        for values, value in zip(stored, state, strict=True):
            if value.shape != values.shape[1:]:
                raise Refusal(
                    "The model's state changes its shape along the recording, so it cannot be calibrated or saved.",
                    "Give the state's lasting shape with --shape.",
                )
            values[sample] = value
    filled, places = copy.copy(feed), {step: sample for sample, step in enumerate(feed.kept)}
    filled.slots = list(feed.slots)
    for pair, values in zip(feed.stream.carried, stored, strict=True):
        position = next(k for k, slot in enumerate(feed.slots) if slot is pair.slot)
        filled.slots[position] = dataclasses.replace(pair.slot, column=Column())
        filled.slots[position].column.add(_States(values, places, feed.stream.column.count))
    return filled


def _on_disk(shape: tuple[int, ...], like: Array) -> Array:
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, like.dtype, "w+", shape=shape)


def _baseline_states(feed: Feed, timeout: float) -> Iterator[Tensors]:
    """Yield the state that the baseline gets at each sample, on trusted kernels."""
    model = feed.slots[0].baseline.model
    if not (references := format_of(model).references()):
        raise Refusal(f"No trusted kernels run {model.path}, so its state is not known.", "Give its float model first.")
    job = model_job("states", model, feed.ports(0), references[0].route, timeout)
    job["spec"] |= {"workload": "stream", "carried": carries(feed, 0)}

    def refusal(message: str) -> Refusal:
        return Refusal(f"{model.path} cannot be streamed. {message}", "Check --state and --window.")

    latest: Tensors = []
    with LocalHost() as host:
        for start in range(0, feed.count, SAMPLES_AT_ONCE):
            samples = range(start, min(start + SAMPLES_AT_ONCE, feed.count))
            calls = job["calls"] = Steps(feed, samples).calls(0, [feed.sample(sample)[0] for sample in samples])
            if not calls[0]["reset"]:
                calls[0]["after"] = latest
            for values in outputs_in(host.agent.check(jobs=[job | {"stays": True}], more=True), refusal):
                latest = values[: len(model.outputs)]
                yield values[len(model.outputs) :]
