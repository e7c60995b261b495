"""Run a batch of samples on the host, for any pass that needs outputs. Large outputs are kept on disk."""

import mmap
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.checks.pieces import Derived, cuts
from edgeproof.checks.values import Array, Outputs
from edgeproof.execute import reference_cache
from edgeproof.execute.context import Context, NoExactCopy
from edgeproof.execute.streaming import Steps, carries
from edgeproof.formats.description import Model, Tensor
from edgeproof.hosts.base import Host
from edgeproof.inputs.image_to_tensor import dequantize
from edgeproof.inputs.slots import shapes_text
from edgeproof.schema.files import writing
from edgeproof.schema.plan import Route
from edgeproof.worker.messages import CheckEvent, FailedEvent, Job, OutputsEvent
from edgeproof.worker.system import usable_cores

# Large outputs stay on disk while their batch is checked, so that memory holds only those being compared.

# A mapping takes whole pages and a file descriptor.
SMALLEST_SPILLED = 2**16


@dataclass(frozen=True, eq=False)
class Spilled:
    """An array in a `SpillFile`, which lasts as long as any of its arrays is referred to."""

    file: "SpillFile"
    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class SpillFile:
    """A temporary file for large arrays.

    It has no name, so nothing is left after a kill. It lies in the run's folder, since /tmp is often memory.
    """

    def __init__(self, folder: Path, smallest: int = SMALLEST_SPILLED) -> None:
        self._folder, self._smallest = folder, smallest
        with writing(folder):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, value: Array) -> Array | Spilled:
        """Write an array to the file and return its handle. A small array, or one of objects, is returned as it is."""
        if value.nbytes < self._smallest or value.dtype.hasobject:
            return value
        with writing(self._folder):
            end = self._file.seek(0, 2)
            offset = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
            data = np.ravel(value).view(np.uint8).data
            while data:
                data = data[self._file.write(data) :]
        return Spilled(self, offset, value.nbytes, value.dtype, value.shape)

    def read(self, spilled: Spilled) -> Array:
        """Map an array into memory.

        Only the pages that are touched take memory, and only until the array is dropped.
        """
        # Writable, or NumPy would copy it for an argmax.
        pages = mmap.mmap(self._file.fileno(), spilled.nbytes, offset=spilled.offset, access=mmap.ACCESS_COPY)
        return np.frombuffer(pages, spilled.dtype).reshape(spilled.shape)


def unspilled(value: Array | Spilled) -> Array:
    return value.file.read(value) if isinstance(value, Spilled) else value


class RealValues:
    """Dequantize a batch's outputs. A spilled one is made anew when it is looked up, unless it is still held."""

    def __init__(self) -> None:
        self._held: weakref.WeakValueDictionary[Spilled, Array] = weakref.WeakValueDictionary()
        # Code often looks one output up several times in a row, if only for its shape.
        self._last: Array | None = None

    def of(self, tensors: Sequence[Tensor], call: Sequence[Array | Spilled]) -> Outputs:
        by_name = {tensor.name: tensor for tensor in tensors}
        values = {
            tensor.name: value if isinstance(value, Spilled) else dequantize(value, tensor)
            for tensor, value in zip(tensors, call, strict=True)
        }
        return Derived(values, lambda name: self._real(values[name], by_name[name]))

    def _real(self, value: Array | Spilled, tensor: Tensor) -> Array:
        if not isinstance(value, Spilled):
            return value
        self._last = self._held.get(value)
        if self._last is None:
            self._last = self._held[value] = _dequantized(value.file.read(value), tensor)
        return self._last


def _dequantized(stored: Array, tensor: Tensor) -> Array:
    dtype = dequantize(np.zeros(1, stored.dtype), tensor).dtype
    if dtype == stored.dtype:
        return stored
    real = np.empty(stored.shape, dtype)
    for cut in cuts(stored.shape):
        real[cut] = dequantize(stored[cut], tensor)
    return real


LARGE_MODEL_BYTES = 8 * 2**20


def _share_spare_cores(jobs: Sequence[Job]) -> None:
    """Give large references the cores of this machine that the jobs, side by side, would leave idle."""
    large = [job for job in jobs if job["spec"].get("exact") and job["bytes"] >= LARGE_MODEL_BYTES]
    for job in large:
        job["threads"] = job["spec"]["threads"] = 1 + max(0, len(usable_cores()) - len(jobs)) // len(large)


BATCH_BYTES = 32 * 2**20
LARGEST_BATCH = 128
# The steps that lead up to a sample are held by the command, the agent and a worker, and by each while it is sent.
LEAD_COPIES = 6
# A text sample is named by its whole line.
LONGEST_NAME = 200
# By the number of their inference, the outputs that were sent ahead of a reply.
Ahead = dict[int, list[Array | Spilled]]


@dataclass
class Batch:
    context: Context
    samples: list[int]
    # Whether workers should stay for a next batch.
    more: bool = False
    # The agent's answers, by job key.
    replies: dict[str, OutputsEvent] = field(default_factory=dict)
    failures: dict[str, FailedEvent] = field(default_factory=dict)
    # Each inference's outputs, as the runtime gave them. Large ones are on disk.
    raw: dict[str, list[Sequence[Array | Spilled]]] = field(default_factory=dict)
    # For a stream, the state that each inference got.
    states: dict[str, list[Sequence[Array | Spilled]]] = field(default_factory=dict)
    _steps: Steps | None = None
    _waiting: list[tuple[Host, Job]] = field(default_factory=list)
    _models: dict[str, Model] = field(default_factory=dict)
    _real: RealValues = field(default_factory=RealValues)
    # For a reference, the cache's key for each inference, and the outputs that the cache has.
    _reused: dict[str, tuple[list[bytes], dict[bytes, list[Array]]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tensors = {sample: self.context.group.feed.sample(sample) for sample in self.samples}

    @property
    def first(self) -> bool:
        return self.samples[0] == 0

    def inputs(self, variant: int, samples: Sequence[int] | None = None) -> list[list[Array]]:
        return [self._tensors[sample][variant] for sample in (self.samples if samples is None else samples)]

    def queue(
        self,
        key: str,
        variant: int,
        route: Route,
        inputs: list[list[Array]],
        copy: Model | None = None,
        on_trial: bool = False,
        real_noise: bool = False,
    ) -> Job:
        """Queue a job and return it, so that it can still be changed. State is reset before each inference.

        What is `on_trial` runs on the group's host. All else is a reference, and runs here with exact arithmetic.
        Random operators give fixed noise where they can, unless `real_noise` is set.
        """
        group = self.context.group
        if not real_noise:
            copy = self.context.fixed_noise.copy_of(copy or group.model_on(variant, route)) or copy
        job = group.job(f"{group.number}/{key}", variant, route, copy)
        job["calls"] = [{"inputs": each, "reset": True} for each in inputs]
        for earlier in (self.replies, self.failures, self.raw, self._reused):
            earlier.pop(key, None)
        self._models[key] = copy or group.models[variant]
        if on_trial:
            self._waiting.append((self.context.host, job))
            return job
        try:
            exact = self.context.reference_files.copy_for(copy or group.model_on(variant, route), route)
        except NoExactCopy as error:
            self.failures[key] = {"event": "failed", "key": job["key"], "status": "failed", "message": str(error)}
            return job
        job["spec"]["exact"] = True
        if exact:
            job["spec"] |= {
                "path": str(exact.path),
                "data_folder": str(exact.data_folder) if exact.data_folder else None,
            }
        self._waiting.append((self.context.home, job))
        return job

    def stream(self, job: Job, variant: int) -> None:
        """If the samples are a stream, make a queued job run them as its next steps. It has a call for each."""
        feed = self.context.group.feed
        if feed.stream is None:
            return
        self._steps = self._steps or Steps(feed, self.samples)
        decoys = job["calls"][: -len(self.samples)]
        calls = self._steps.calls(variant, [call["inputs"] for call in job["calls"][len(decoys) :]])
        if (latest := self.context.latest_steps.pop(job["key"], None)) is None:
            calls[0]["reset"] = True
        elif not calls[0]["reset"]:
            calls[0]["after"] = latest
        job["calls"] = decoys + calls
        job["spec"] |= {"workload": "stream", "carried": carries(feed, variant)}
        if job["spec"]["stateful"]:
            job["stays"] = self.more

    def reuse(self, job: Job, model: Model, route: Route) -> None:
        """Take a queued reference's outputs from the cache where it has them, and add the others once they are made."""
        key = job["key"].partition("/")[2]
        if key in self.failures or not reference_cache.is_worth_keeping(model, route):
            return
        keys = reference_cache.keys_of(model, route, [call["inputs"] for call in job["calls"]])
        known = reference_cache.recall(keys)
        job["calls"] = [call for each, call in zip(keys, job["calls"], strict=True) if each not in known]
        if job["calls"]:
            self._reused[key] = keys, known
        else:
            self.raw[key] = [known[each] for each in keys]
            self._waiting = [(host, other) for host, other in self._waiting if other is not job]

    def _with_reused(self, key: str) -> list[Sequence[Array | Spilled]]:
        keys, known = self._reused.pop(key)
        made = dict(zip((each for each in keys if each not in known), self.raw[key], strict=True))
        reference_cache.keep((each, list(map(unspilled, call))) for each, call in made.items())
        return [known[each] if each in known else made[each] for each in keys]

    def send(self, doing: str, start: float = 0, span: float = 1) -> None:
        """Run the queued jobs. Progress moves from `start` by `span`."""
        waiting, self._waiting, done = self._waiting, [], 0
        for host in dict.fromkeys(host for host, _ in waiting):
            jobs = [job for where, job in waiting if where is host]
            _share_spare_cores(jobs)
            # Looked up by the keys that it was given, so that a board cannot answer for a reference.
            by_key = {job["key"]: job for job in jobs}
            for reply, ahead in self._with_spilled(host.agent.check(jobs=jobs, more=self.more)):
                self._take(by_key[reply["key"]], reply, ahead)
                done += 1
                self.context.progress(doing, start + span * done / len(waiting))

    def _with_spilled(self, events: Iterable[CheckEvent]) -> Iterator[tuple[OutputsEvent | FailedEvent, Ahead]]:
        """Yield each job's reply, with the large outputs that came ahead of it, which are then on disk."""
        files: dict[str, SpillFile] = {}
        ahead: dict[str, Ahead] = defaultdict(dict)
        for event in events:
            key = event["key"]
            if event["event"] == "large outputs":
                files[key] = files.get(key) or SpillFile(self.context.writer.folder)
                ahead[key][event["number"]] = list(map(files[key].add, event["outputs"]))
                event["outputs"].clear()
            else:
                yield event, ahead[key]

    def _take(self, job: Job, reply: OutputsEvent | FailedEvent, ahead: Ahead) -> None:
        key = job["key"].partition("/")[2]
        if reply["event"] == "outputs":
            self.replies[key] = reply
            self.raw[key] = [ahead[k] if call is None else call for k, call in enumerate(reply["outputs"])]
            if key in self._reused:
                self.raw[key] = self._with_reused(key)
            if "carried" in job["spec"]:
                count = len(job["spec"]["outputs"])
                self.states[key] = [call[count:] for call in self.raw[key]]
                self.raw[key] = [call[:count] for call in self.raw[key]]
                self.context.latest_steps[job["key"]] = [np.array(unspilled(each)) for each in self.raw[key][-1]]
            return
        if "call" in reply:
            reply["message"] = f"On {self._name_of(job['calls'][reply['call']]['inputs'])}: {reply['message']}"
        self.failures[key] = reply

    def _name_of(self, inputs: list[Array]) -> str:
        """Return the name of the sample that these inputs are. Probes and decoys are altered copies of one."""
        feed = self.context.group.feed
        for sample, variants in self._tensors.items():
            if any(inputs is each for each in variants):
                shape = f" ({shapes_text(value.shape for value in inputs)})" if feed.shapes_vary else ""
                return feed.name(sample)[:LONGEST_NAME] + shape
        source = feed.name(self.samples[0])[:LONGEST_NAME] if len(self._tensors) == 1 else "a sample"
        return f"an altered copy of {source}"

    def outputs(self, key: str) -> list[Outputs] | None:
        """Return a job's outputs as real values, or None if it failed or never ran."""
        if key not in self.raw:
            return None
        return [self._real.of(self._models[key].outputs, call) for call in self.raw[key]]

    def next_size(self) -> int:
        """Return how many samples keep the next batch's tensors within a fixed amount of memory."""
        inputs = (value for sample in self._tensors.values() for variant in sample for value in variant)
        outputs = (value for calls in (*self.raw.values(), *self.states.values()) for call in calls for value in call)
        leading = LEAD_COPIES * self._steps.nbytes * len(self.raw) if self._steps else 0
        each = (leading + sum(value.nbytes for values in (inputs, outputs) for value in values)) / len(self.samples)
        return max(2, min(LARGEST_BATCH, int(BATCH_BYTES / max(each, 1))))
