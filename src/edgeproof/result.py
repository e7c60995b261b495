"""What a run found. `--json` prints exactly these fields; what was not measured is None."""

import re
from typing import Literal

from msgspec import Struct, field

from edgeproof.device_profile import DeviceProfile

Status = Literal["ok", "unavailable", "unsupported", "failed", "crashed", "timeout", "interrupted"]
Verdict = Literal["pass", "fail", "unchecked"]
Change = Literal["baseline", "faster", "slower", "equivalent", "inconclusive"]


class Note(Struct, frozen=True):
    code: str
    message: str


class Machine(Struct, frozen=True):
    system: str
    architecture: str
    cpu: str
    cpu_features: list[str]
    cores: int
    memory_mb: int | None
    governor: str | None
    python: str
    board: str | None = None
    celsius: float | None = None

    @property
    def saturates_int8(self) -> bool:
        """Without VNNI, x86 kernels add pairs of 8-bit products in 16 bits, which can overflow."""
        exact = {"avx512_vnni", "avx_vnni", "amx_int8"} & set(self.cpu_features)
        return "sse2" in self.cpu_features and not exact


class Latency(Struct, frozen=True):
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    sd: float | None = None


class Speedup(Struct, frozen=True):
    value: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Change | None = None


def shortened(name: str, most: int) -> str:
    """TFLite's converter joins the names of all that it fused. The end of a name tells most."""
    first = name.split(";")[0]
    return first if len(first) <= most else "..." + first[3 - most :]


class Operator(Struct, frozen=True):
    """`index` counts the file's operators from 0."""

    type: str
    name: str
    index: int | None

    def __str__(self) -> str:
        name = shortened(self.name, 40)
        where = ", ".join(filter(None, [f"operator {self.index}" * (self.index is not None), name]))
        return f"{self.type} ({where})" if where else self.type


class Stretch(Struct, frozen=True):
    """Operators that ran one after the other in one place. `first` is the type of the first."""

    on_device: bool
    ops: int
    first: str


class Placement(Struct, frozen=True):
    evidence: Literal["observed", "predicted", "unknown"] = "unknown"
    device: str | None = None
    software: bool = False
    ops: int | None = None
    ops_on_device: int | None = None
    partitions: int | None = None
    left_over: dict[str, int] = {}
    precision: str | None = None
    kernels: dict[str, int] = {}
    threads: int | None = None
    reason: str | None = None
    accelerator: bool = False
    api: str | None = None
    browser: str | None = None
    # Of a WebGPU adapter.
    features: list[str] = []
    # Of the model's multiply-accumulates, from 0 to 1. The rest are the CPU's.
    mac_share: float | None = None
    split_by: list[Operator] = []
    stretches: list[Stretch] = []
    memory_before_mb: float | None = None
    memory_after_mb: float | None = None
    simulated: bool = False
    # The operators, of those left over, that the time leaves out.
    untimed: dict[str, int] = {}

    @property
    def short_device(self) -> str:
        return re.sub(r"\((R|TM)\)|( Device)? \(.*", "", self.device or "The device")

    @property
    def proven(self) -> bool:
        """Whether the time is known to be that of the real device that the route names."""
        return not self.software and (self.evidence == "observed" or not self.accelerator)


class VersusCpu(Struct, frozen=True):
    """An accelerator against a CPU row. For a classifier, on how many samples they name the same classes."""

    row: int
    speedup: Speedup
    samples: int | None = None
    top1_same: int | None = None
    top5_same: int | None = None


class ProfiledOperator(Struct, frozen=True):
    type: str
    family: str
    name: str
    index: int | None
    device: str
    kernel: str
    ms: float
    # Whether this is only the time to queue the work.
    queued: bool


class Profile(Struct, frozen=True):
    """Milliseconds a call: by the runtime's own types, by families that all runtimes share, and one by one."""

    total_ms: float
    queued: bool
    types: dict[str, float]
    families: dict[str, float]
    operators: list[ProfiledOperator]


class OutputError(Struct, frozen=True):
    """How far one output lies from its reference. `snr_db` is None where there is no difference or no signal."""

    output: str
    max_abs: float
    rms: float
    snr_db: float | None
    limit_db: float | None = None
    rounding_db: float | None = None


class Check(Struct, frozen=True):
    verdict: Verdict
    against: str
    samples: int
    summary: str
    errors: list[OutputError] = []
    figures: dict[str, float] = {}
    # The figures that are beyond their limits.
    missed: list[str] = []


class Checks(Struct, frozen=True):
    runtime: Check | None = None
    precision: Check | None = None
    overall: Check | None = None
    accuracy: Check | None = None
    offload: Check | None = None

    @property
    def made(self) -> dict[str, Check]:
        return {name: check for name in self.__struct_fields__ if (check := getattr(self, name))}


class Error(Struct, frozen=True):
    """How far a row's answers lie from the baseline's reference, in one figure."""

    value: float
    measure: str


class Accuracy(Struct, frozen=True):
    """Shares from 0 to 1, with 95 % intervals. The change is from the baseline's reference, on the same samples."""

    top1: float
    low: float
    high: float
    top5: float | None
    samples: int
    change: float | None = None
    change_low: float | None = None
    change_high: float | None = None
    gained: int | None = None
    lost: int | None = None
    p_value: float | None = None


class ChangedAnswer(Struct, frozen=True):
    sample: int
    name: str
    baseline: str
    answer: str
    label: str | None


class LayerError(Struct, frozen=True):
    operator: int
    type: str
    tensor: str
    snr_db: float
    rounding_db: float | None = None

    @property
    def short_name(self) -> str:
        return shortened(self.tensor, 60)


class Divergence(Struct, frozen=True):
    """The error curve over the layers. `first` is the layer where it starts, if one stands out."""

    against: str
    first: LayerError | None
    layers: list[LayerError]


class EngineLayer(Struct, frozen=True):
    """`macs` are the useful ones. `computing` and the waits are cycles; the rest go to filling the pipeline."""

    layer: int
    operator: int
    type: str
    shape: str
    macs: int
    cycles: int
    computing: int
    load_wait: int
    store_wait: int
    bytes_read: int
    bytes_written: int
    utilization: float | None = None


class Engine(Struct, frozen=True):
    """`clock_mhz` is the one assumed for a simulated time."""

    macs: int
    clock_mhz: float | None
    layers: list[EngineLayer]


class Streamed(Struct, frozen=True):
    streams: int
    fps: float
    stream_fps: list[float]
    latency_ms: Latency


class Batched(Struct, frozen=True):
    """`fps` counts samples. `agrees` is whether they get the answers that they get alone."""

    batch: int
    fps: float
    latency_ms: Latency
    agrees: bool | None


class Paced(Struct, frozen=True):
    rate: float
    frames: int
    missed: int
    fps: float
    latency_ms: Latency


class Window(Struct, frozen=True):
    """`seconds` is its end."""

    seconds: float
    fps: float
    p50_ms: float | None
    p95_ms: float | None
    celsius: float | None
    mhz: float | None
    memory_mb: float | None


class Sustained(Struct, frozen=True):
    """`slowdown` is the p50 of the last quarter over that of the start. `throttled` has what the sensors show."""

    seconds: float
    fps: float
    latency_ms: Latency
    slowdown: float | None
    throttled: list[str]
    growth_mb_a_minute: float | None
    windows: list[Window]


class Energy(Struct, frozen=True):
    """Millijoules a call, net of idle."""

    mj: float
    meter: str
    idle_w: float
    busy_w: float
    mj_by_meter: dict[str, float]


class Load(Struct, frozen=True):
    streams: list[Streamed]
    batches: list[Batched]
    paced: list[Paced]
    sustained: Sustained | None
    energy: Energy | None


class Row(Struct, frozen=True):
    group: int
    variant: int | None
    model: str
    route: str
    status: Status
    verdict: Verdict = "unchecked"
    runtime: str | None = None
    load_ms: float | None = None
    first_ms: float | None = None
    latency_ms: Latency = field(default_factory=Latency)
    submit_ms: float | None = None
    readback_ms: float | None = None
    fps: float | None = None
    cpu_ms: float | None = None
    memory_mb: float | None = None
    model_memory_mb: float | None = None
    calls: int = 0
    sets: int = 0
    cycles: int | None = None
    utilization: float | None = None
    offloaded_macs: float | None = None
    bytes_read: int | None = None
    bytes_written: int | None = None
    simulated_ms: float | None = None
    engine: Engine | None = None
    speedup: Speedup = field(default_factory=Speedup)
    versus_cpu: VersusCpu | None = None
    accuracy: Accuracy | None = None
    error: Error | None = None
    changed_count: int | None = None
    changed: list[ChangedAnswer] = []
    divergence: Divergence | None = None
    placement: Placement = field(default_factory=Placement)
    profile: Profile | None = None
    load: Load | None = None
    checks: Checks = field(default_factory=Checks)
    outputs: str | None = None
    notes: list[Note] = []


class Variant(Struct, frozen=True):
    model: str
    label: str
    format: str
    precision: str
    sha256: str
    bytes: int
    inputs: list[str]
    revision: str | None
    recipe: str | None = None


class Group(Struct, frozen=True):
    name: str
    host: str
    machine: Machine
    best: int | None
    tied: list[int]
    tradeoffs: list[int]
    advice: str
    task: str | None
    task_note: str
    data: str
    samples: int
    variants: list[Variant]
    notes: list[Note]


class Tried(Struct, frozen=True):
    """Of a search. `speedup` is rough. `outcome` is a verdict, a status, or else "dropped" or "not reached"."""

    variant: str
    route: str
    bytes: int
    speedup: float | None
    outcome: str
    detail: str


class Search(Struct, frozen=True):
    seconds: float
    budget: float
    calibration_samples: int
    search_samples: int
    # Whether the final check's samples are others than those.
    held_out: bool
    tried: list[Tried]


class Tuning(Struct, frozen=True):
    """`file`, `plan` and `script` are in the run's folder. `confirmed` is false if Ctrl-C cut the search short."""

    goal: str
    improved: bool
    confirmed: bool
    file: str | None
    plan: str | None
    script: str | None
    search: Search


class Micro(Struct, frozen=True):
    """How the micro-benchmark suite was timed."""

    survey: bool
    rounds: int | None


class Result(Struct, frozen=True, kw_only=True):
    schema: str = "edgeproof.result/1"
    folder: str
    best: int | None
    complete: bool
    anonymous: bool
    created: str
    version: str
    machine: Machine
    groups: list[Group]
    rows: list[Row]
    tuning: Tuning | None = None
    micro: Micro | None = None
    device_profile: DeviceProfile | None = None


class RouteHealth(Struct, frozen=True):
    route: str
    status: Status
    runtime: str | None
    message: str


class Health(Struct, frozen=True, kw_only=True):
    """What `doctor` found."""

    schema: str = "edgeproof.doctor/1"
    version: str
    host: str
    machine: Machine
    routes: list[RouteHealth]
    notes: list[Note]
