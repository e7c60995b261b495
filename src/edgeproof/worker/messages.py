"""What the command, the agent and the workers send each other.

The requests are the methods of `agent.Agent` and `serve.Worker`. These are their arguments and replies.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Sequence, Union

import numpy as np

if sys.version_info >= (3, 8):
    from typing import Literal, TypedDict
else:

    class TypedDict(dict):
        def __init_subclass__(cls, total=True):
            pass


if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
    FailedStatus = Literal["unavailable", "unsupported", "failed", "crashed", "timeout"]
else:
    Array = np.ndarray

# A model's inputs or outputs, in its own order.
Tensors = List[Array]
# The arguments and results of a runtime's own methods, which only that runtime and its caller know.
Opaque = Dict[str, Any]


# Jobs


class _InputDetails(TypedDict, total=False):
    # For each axis along which the samples differ: its number, and the least and the greatest size.
    varying: list[tuple[int, int, int]]


class InputSpec(_InputDetails):
    name: str
    tensor: str
    dtype: str
    shape: Sequence[int]


class OutputSpec(TypedDict):
    name: str
    tensor: str
    dtype: str
    # For an output that is a map.
    keys: Sequence[str | int]


class Carry(TypedDict):
    """An output that goes back into an input, by their positions, each with its scale and zero point if it has one."""

    output: int
    input: int
    from_quantized: tuple[float, int] | None
    to_quantized: tuple[float, int] | None


class DecoderInput(TypedDict):
    tensor: str
    role: str
    dtype: str
    rank: int


class Cache(TypedDict):
    """An input that takes keys or values, and the output that has them with the new ones along `axis`."""

    past: str
    present: str
    dtype: str
    shape: list[int]
    axis: int


class DecoderSpec(TypedDict, total=False):
    """How a language model is fed. A file that holds its cache inside has no `caches`."""

    inputs: list[DecoderInput]
    caches: list[Cache]
    cache_type: str | None
    logits: str
    # Whether its operators can append to the cache where it lies.
    in_place: bool
    precision: str
    # The most tokens that it will hold.
    context: int
    # The depths from which this many steps are timed.
    starts: list[int]
    steps: int


class WebSpec(TypedDict, total=False):
    """A browser's runtime: its files by name, or the `problem` that kept them away."""

    version: str
    entry: str
    files: dict[str, str]
    side_files: list[str]
    relay: Any
    problem: str


class Spec(TypedDict, total=False):
    """What a runtime's `open` gets."""

    device: str
    options: dict[str, str]
    threads: int
    streams: int
    # Whether the session will only be checked, and never timed.
    checking: bool
    # A key of `workloads.WORKLOADS`, or "generation". Without it, an episode is a single inference.
    workload: str
    # For the workload "stream".
    carried: list[Carry]
    # For the workload "generation".
    decoder: DecoderSpec
    path: str
    format: str
    inputs: list[InputSpec]
    outputs: list[OutputSpec]
    signature: str | None
    subgraph: int
    stateful: bool
    # For a reference: whether to compute lossy operators exactly, and where the copy's external data is.
    exact: bool
    data_folder: str | None
    # LiteRT's kernels, where the device does not name them.
    kernels: str
    web: WebSpec
    # What a compiled file's device tells its runtime.
    compiled: Opaque


class _CallDetails(TypedDict, total=False):
    # In a stream: each input's values in the steps to run first, along a new first axis, or None where it takes state.
    lead: list[Array | None]
    # In a stream: the outputs of the step before, which another worker may have run.
    after: Tensors


class Call(_CallDetails):
    """One inference to check: its inputs, and whether to reset the model's state first."""

    inputs: Tensors
    reset: bool


class Job(TypedDict, total=False):
    """One model on one route. Only `module`, `timeout` and `spec` are in every job."""

    # The worker's process
    key: str
    module: str
    python: str | None
    timeout: float
    spec: Spec
    # For an interpreter that must not see our search path.
    isolated: bool
    keep_log_as: str
    # The name of a pooled worker, which loads model after model.
    pooled_as: str
    # From the route's `Device`
    threads: int
    pinned: bool
    accelerator: bool
    exclusive: bool
    on_crash: str
    crash_causes: Mapping[str, str]
    turn_ms: float
    turn_calls: int
    warm_ms: float
    build_seconds: float
    # To check
    bytes: int
    calls: list[Call]
    placement: bool
    # Given where the worker holds state from one batch to the next: whether another batch follows.
    stays: bool
    # To time
    # Which of the lists of samples it takes.
    variant: int
    samples: list[Tensors]
    digests: Sequence[int | None]
    peak_bytes: int | None
    # To profile, or to put under load
    inputs: Tensors
    cores: list[int]


# What a session reports


class Step(TypedDict):
    """An operator as it ran."""

    type: str
    partition: int | None
    index: int | None
    name: str
    heavy: bool


class Kernel(TypedDict):
    """One line of a profile."""

    type: str
    kernel: str
    on_device: bool
    us: float
    index: int | None
    name: str
    queued: bool


class Counters(TypedDict):
    """An engine's counters for one inference. They have the fields of `HostWork` and `EngineLayer`."""

    macs: int
    host: dict[str, int]
    layers: list[dict[str, int | str]]
    declined: list[tuple[int, str, str]]


# Some fields of a row's `placement`, which checks them on arrival, with `steps` and `runtime`.
PlacementFields = Dict[str, Any]


# A worker's replies


class Started(TypedDict):
    runtime: str
    python: str
    emulated: bool


class Loaded(TypedDict):
    load_ns: int
    bytes_before: int | None


class Inferred(TypedDict):
    outputs: Tensors
    # By a note's code.
    faults: dict[str, str]
    counted: Counters | None
    # Whether the samples' other shapes need sessions of their own.
    per_shape: bool


class Times(TypedDict, total=False):
    """A block of timed inferences. The fields are those of the record's `Block`."""

    times_ns: list[int]
    submit_ns: list[int]
    phases_ns: dict[str, list[int]]
    samples: list[int]
    depths: list[int]
    kl: list[float]
    at_once: int
    cpu_ns: int | None
    # All the CPU time of the turn, by which the agent tells its workers from other programs.
    awake_cpu_ns: int


class Suspect(TypedDict):
    """Outputs of a timed inference that differ from the checked ones."""

    sample: int
    call: int
    outputs: Tensors


class Verified(TypedDict):
    calls: int
    verified: int
    suspects: list[Suspect]


class Throughput(TypedDict, total=False):
    """A period under load. The fields are those of the record's `Driven`."""

    seconds: float
    calls: list[int]
    bins: list[tuple[int, int]]
    missed: int
    due: int
    memory_bytes: int | None
    throttled: list[str]
    mhz: float | None
    celsius: float | None
    phases: list[list[float]]
    watts: dict[str, list[float]]
    unreadable: list[str]
    # The host's clock, as the phases ended.
    now: float


class Conditions(TypedDict):
    seconds: float
    others_seconds: float
    stolen_seconds: float
    throttled: list[str]


# The agent's events


class _FailedDetails(TypedDict, total=False):
    # Which of a job's inferences failed.
    call: int
    # What a runtime that refused the model says of the cause, as values.
    facts: dict[str, str]
    # What a process printed before it died.
    last_words: str


class FailedEvent(_FailedDetails):
    event: Literal["failed"]
    key: str
    status: FailedStatus
    message: str


class _OutputsDetails(TypedDict, total=False):
    """The optional fields of `OutputsEvent`.

    All but the memory come only from a job that loads the model and asks for the placement.
    """

    peak_bytes: int | None
    per_shape: bool
    runtime: str
    python: str
    emulated: bool
    device: PlacementFields
    placement: PlacementFields
    # In use on the device, before the load and after the inferences.
    device_bytes: list[int | None]


class OutputsEvent(_OutputsDetails):
    event: Literal["outputs"]
    key: str
    # None for an inference whose outputs were sent ahead.
    outputs: list[Tensors | None]
    counted: list[Counters]
    faults: dict[str, str]


class LargeOutputsEvent(TypedDict):
    event: Literal["large outputs"]
    key: str
    number: int
    outputs: Tensors


class LoadedEvent(Loaded):
    event: Literal["loaded"]
    key: str
    first_ns: int
    warm_calls: int
    cores: list[int]


class BlockEvent(Times):
    event: Literal["block"]
    key: str
    round: int
    yardstick_ns: int | None


class MemoryEvent(TypedDict):
    event: Literal["memory"]
    key: str
    peak_bytes: int | None


class VerifiedEvent(Verified):
    event: Literal["verified"]
    key: str


class ConditionsEvent(Conditions):
    event: Literal["conditions"]


class SetEvent(TypedDict):
    event: Literal["set"]
    together: bool
    contended: bool
    # The sample with which the next set begins.
    next: int


class LoadEvent(Throughput):
    event: Literal["load"]


class ProfileEvent(TypedDict):
    event: Literal["profile"]
    kernels: list[Kernel]


class UsedEvent(TypedDict):
    event: Literal["used"]
    result: Opaque


CheckEvent = Union[OutputsEvent, LargeOutputsEvent, FailedEvent]
TimingEvent = Union[LoadedEvent, BlockEvent, MemoryEvent, VerifiedEvent, ConditionsEvent, SetEvent, FailedEvent]
LoadPatternEvent = Union[LoadEvent, VerifiedEvent, FailedEvent]


class TimingEvents(TypedDict):
    events: list[TimingEvent]


# The agent's other replies


class Machine(TypedDict):
    system: str
    architecture: str
    cpu: str
    cpu_features: list[str]
    cores: int
    core_kinds: Mapping[str, int]
    memory_mb: int | None
    governor: str | None
    python: str
    board: str | None
    celsius: float | None


class Cores(TypedDict):
    cores: list[int]


class Accelerators(TypedDict):
    # For each device, the command that installs what it lacks, or "".
    devices: dict[str, str]


class Installed(TypedDict):
    found: bool
    install: str


class Logs(TypedDict):
    logs: dict[str, str]


class Lock(TypedDict):
    holder: str | None


class Stored(TypedDict, total=False):
    """Where a board keeps some files, and which it lacks; or the `problem` with its disk."""

    folder: str
    missing: list[str]
    problem: str
