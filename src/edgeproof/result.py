"""What a run found. `--json` prints exactly these fields; what was not measured is None."""

from typing import Literal

from msgspec import Struct, field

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

    @property
    def made(self) -> dict[str, Check]:
        return {name: check for name in self.__struct_fields__ if (check := getattr(self, name))}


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
        """TFLite's converter joins the names of all that it fused."""
        return self.tensor.split(";")[0][-60:]


class Divergence(Struct, frozen=True):
    """The error curve over the layers. `first` is the layer where it starts, if one stands out."""

    against: str
    first: LayerError | None
    layers: list[LayerError]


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
    fps: float | None = None
    cpu_ms: float | None = None
    memory_mb: float | None = None
    model_memory_mb: float | None = None
    calls: int = 0
    sets: int = 0
    speedup: Speedup = field(default_factory=Speedup)
    accuracy: Accuracy | None = None
    changed_count: int | None = None
    changed: list[ChangedAnswer] = []
    divergence: Divergence | None = None
    placement: Placement = field(default_factory=Placement)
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


class Group(Struct, frozen=True):
    name: str
    host: str
    best: int | None
    tied: list[int]
    advice: str
    task: str | None
    task_note: str
    data: str
    samples: int
    variants: list[Variant]
    notes: list[Note]


class Result(Struct, frozen=True, kw_only=True):
    schema: str = "edgeproof.result/1"
    folder: str
    best: int | None
    complete: bool
    created: str
    version: str
    machine: Machine
    groups: list[Group]
    rows: list[Row]


class RouteHealth(Struct, frozen=True):
    route: str
    status: Status
    runtime: str | None
    message: str


class Health(Struct, frozen=True, kw_only=True):
    """What `doctor` found."""

    schema: str = "edgeproof.doctor/1"
    version: str
    machine: Machine
    routes: list[RouteHealth]
    notes: list[Note]
