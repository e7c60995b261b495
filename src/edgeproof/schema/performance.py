"""The parts of a result that say how fast a row is, and where it ran."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgeproof.schema.ranges import Amount, Concurrency, Count, Level, Magnitude, Real, Share, Signed

# How fast a row is, alone and under each load pattern.

Change = Literal["baseline", "faster", "slower", "equivalent", "inconclusive"]


class Latency(Struct, frozen=True):
    p50: Amount | None = None
    p90: Amount | None = None
    p95: Amount | None = None
    p99: Amount | None = None
    mean: Real | None = None
    min: Amount | None = None
    max: Amount | None = None
    sd: Amount | None = None


class Speedup(Struct, frozen=True):
    value: Magnitude | None = None
    low: Amount | None = None
    high: Amount | None = None
    verdict: Change | None = None


class Streamed(Struct, frozen=True):
    """Throughput and latency with several concurrent streams."""

    streams: Concurrency
    fps: Amount
    stream_fps: list[Amount]
    latency_ms: Latency


class Batched(Struct, frozen=True):
    """Speed at one batch size.

    `fps` counts samples. `agrees` is whether samples get the same answers as they do alone.
    """

    batch: Count
    fps: Amount
    latency_ms: Latency
    agrees: bool | None


class Paced(Struct, frozen=True):
    """Speed when frames arrive at a fixed rate, as from a camera. `missed` counts missed deadlines."""

    rate: Amount
    frames: Count
    missed: Count
    fps: Amount
    latency_ms: Latency


class Window(Struct, frozen=True):
    """One time window of a sustained load. `seconds` is when it ends."""

    seconds: Amount
    fps: Amount
    p50_ms: Amount | None
    p95_ms: Amount | None
    celsius: Level | None
    mhz: Amount | None
    memory_mb: Amount | None


class Sustained(Struct, frozen=True):
    """Speed under sustained load.

    `slowdown` is the p50 of the last quarter over that of the start. `throttled` has what the sensors show.
    """

    seconds: Amount
    fps: Amount
    latency_ms: Latency
    slowdown: Amount | None
    throttled: list[str]
    growth_mb_a_minute: Amount | None
    windows: list[Window]


class Energy(Struct, frozen=True):
    """Energy in millijoules per inference, net of idle power."""

    mj: Amount
    meter: str
    idle_w: Signed
    busy_w: Signed
    mj_by_meter: dict[str, Signed]


class Load(Struct, frozen=True):
    streams: list[Streamed]
    batches: list[Batched]
    paced: list[Paced]
    sustained: Sustained | None
    energy: Energy | None


# Where a row really ran, and where its time went.


def shortened(name: str, most: int) -> str:
    """Shorten a layer's name to `most` characters, keeping its end, which says most.

    TFLite's converter joins the names of fused layers with semicolons; only the first is kept.
    """
    first = name.split(";")[0]
    return first if len(first) <= most else "..." + first[3 - most :]


class Operator(Struct, frozen=True):
    """One operator of a model. `index` counts the file's operators from 0."""

    type: str
    name: str
    index: Count | None

    def __str__(self) -> str:
        name = shortened(self.name, 40)
        where = ", ".join(filter(None, [f"operator {self.index}" if self.index is not None else "", name]))
        return f"{self.type} ({where})" if where else self.type


class Stretch(Struct, frozen=True):
    """Consecutive operators that all ran on the device, or all on the CPU. `first` is the type of the first."""

    on_device: bool
    ops: Count
    first: str


class Placement(Struct, frozen=True):
    """Where a row's operators ran, and how that is known."""

    evidence: Literal["observed", "predicted", "unknown"] = "unknown"
    device: str | None = None
    software: bool = False
    ops: Count | None = None
    ops_on_device: Count | None = None
    partitions: Count | None = None
    left_over: dict[str, Count] = {}
    precision: str | None = None
    kernels: dict[str, Count] = {}
    threads: Count | None = None
    reason: str | None = None
    accelerator: bool = False
    api: str | None = None
    browser: str | None = None
    # The features of a WebGPU adapter.
    features: list[str] = []
    # The device's share of the model's multiply-accumulates, from 0 to 1. The CPU does the rest.
    mac_share: Share | None = None
    split_by: list[Operator] = []
    stretches: list[Stretch] = []
    memory_before_mb: Amount | None = None
    memory_after_mb: Amount | None = None
    simulated: bool = False
    # The operators left to the CPU that the measured time does not include.
    untimed: dict[str, Count] = {}
    # Whether the runtime ran on an emulated processor. Such a row is `software` too.
    emulated: bool = False
    # The time to compile the model, where that is done once and cached.
    build_seconds: Amount | None = None
    # For an Edge TPU: its real clock setting, where that is known, and the speed of its USB link.
    performance: Literal["Low", "Medium", "High", "Max"] | None = None
    link_mbps: Amount | None = None
    # For a language model: the type of its cache, and the CPU features that llama.cpp was built with.
    cache: str | None = None
    build_features: list[str] | None = None

    @property
    def short_device(self) -> str:
        return re.sub(r"\((R|TM)\)|( Device)? \(.*", "", self.device or "The device")

    @property
    def imitation(self) -> str:
        """ "simulated", "emulated" or "software" if the time is not a real device's, or else an empty string."""
        if self.simulated:
            return "simulated"
        if self.emulated:
            return "emulated"
        return "software" if self.software else ""

    def labelled(self, text: str) -> str:
        return f"{text} ({self.imitation})" if self.imitation else text

    @property
    def proven(self) -> bool:
        """Whether the time is known to be that of the real device that the route names."""
        return not self.software and (self.evidence == "observed" or not self.accelerator)


class Depth(Struct, frozen=True):
    """The speed of decoding with this many tokens in the cache, from a few steps in one process."""

    tokens: Count
    decode_tps: Amount


class Generation(Struct, frozen=True):
    """A language model's speed. The time to the first token is that of a warm prefill. The intervals are 95 %."""

    prompt_tokens: Count
    new_tokens: Count
    ttft_ms: Amount | None
    prefill_tps: Amount | None
    decode_tps: Amount | None
    ttft_ms_interval: tuple[Amount, Amount] | None
    prefill_tps_interval: tuple[Amount, Amount] | None
    decode_tps_interval: tuple[Amount, Amount] | None
    by_depth: list[Depth]


class VersusCpu(Struct, frozen=True):
    """An accelerator compared with a CPU row. For a classifier, it also counts the samples on which they agree."""

    row: Count
    speedup: Speedup
    samples: Count | None = None
    top1_same: Count | None = None
    top5_same: Count | None = None


class ProfiledOperator(Struct, frozen=True):
    type: str
    family: str
    name: str
    index: Count | None
    device: str
    kernel: str
    ms: Amount
    # Whether this is only the time to queue the work.
    queued: bool


class Profile(Struct, frozen=True):
    """Milliseconds per inference: by the runtime's operator types, by families common to all runtimes, and singly."""

    total_ms: Amount
    queued: bool
    types: dict[str, Amount]
    families: dict[str, Amount]
    operators: list[ProfiledOperator]


class EngineLayer(Struct, frozen=True):
    """The engine's counters for one layer.

    `macs` counts only useful ones. `computing` and the waits are cycles; the remaining cycles go to filling the
    pipeline.
    """

    layer: Count
    operator: Count
    type: str
    shape: str
    macs: Count
    cycles: Count
    computing: Count
    load_wait: Count
    store_wait: Count
    bytes_read: Count
    bytes_written: Count
    utilization: Amount | None = None


class HostWork(Struct, frozen=True):
    """What the host does for an engine, which the cycles leave out. Each job ends with an interrupt."""

    jobs: Count
    bytes_flushed: Count
    bytes_invalidated: Count


class Engine(Struct, frozen=True):
    """The engine's size and its counters by layer. `clock_mhz` is the clock assumed for a simulated time."""

    macs: Count
    clock_mhz: Amount | None
    layers: list[EngineLayer]
    host: HostWork | None = None


# Device profiles fitted to micro-benchmarks, and the estimates made from them.

PROFILE_SCHEMA = "edgeproof.device/1"
PROFILE_FILE = "device.json"
DISTURBED = "disturbed"

Bound = Literal["call", "transfer", "layers", "memory", "compute"]
Constant = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]


class FitError(Struct, frozen=True):
    """The fit's error when each network is predicted without its family. Nine in ten lie within the factor `band`."""

    median: Constant
    worst: Constant
    band: Annotated[float, Meta(ge=1, le=1e30)]


class Point(Struct, frozen=True):
    """A network that entered the fit. `bytes` is all that its layers read and write, apart from weights."""

    network: str
    kind: str
    ops: Constant
    bytes: Constant
    transfer_bytes: Constant
    ms: Positive
    fitted_ms: Constant


class Device(Struct, frozen=True, kw_only=True):
    """The fitted cost model of one route at one precision.

    A constant is None where the data leave it uncertain by a factor of two. `costs` has each term's milliseconds per
    unit, however uncertain, and `largest` has each term's largest amount in any network.
    """

    route: str
    precision: str
    formats: list[str]
    accelerator: bool
    call_ms: Constant | None
    transfer_mb_s: Positive | None
    layer_us: Constant | None
    memory_gb_s: Positive | None
    gops: dict[str, Positive | None]
    error: FitError | None
    bound: Bound | None
    summary: str
    costs: dict[str, Constant]
    largest: dict[str, Constant]
    points: list[Point]
    # For each network that was left out of the fit, the reason.
    left_out: dict[str, str]


class DeviceProfile(Struct, frozen=True, kw_only=True):
    schema: str = PROFILE_SCHEMA
    source: str
    # Where `micro_fit` saved it.
    folder: str | None = None
    devices: list[Device]
    # Note messages, by their codes.
    notes: dict[str, str] = {}


class Estimate(Struct, frozen=True, kw_only=True):
    """A predicted latency, not a measured one.

    The operators in `uncounted` add to the time, which then has no upper bound.
    """

    evidence: Literal["estimated"] = "estimated"
    route: str
    precision: str
    ms: float | None
    low_ms: float | None
    high_ms: float | None
    parts_ms: dict[str, float]
    uncounted: dict[str, int]
    notes: list[str]
