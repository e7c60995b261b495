"""What a run found. `--json` prints exactly these fields; what was not measured is None."""

from typing import Literal

from msgspec import Struct, field

from edgeproof.notes import Note
from edgeproof.schema.performance import (
    DeviceProfile,
    Engine,
    Generation,
    Latency,
    Load,
    Placement,
    Profile,
    Speedup,
    VersusCpu,
    shortened,
)
from edgeproof.schema.ranges import Amount, Count, Level, Magnitude, Real, Share, Signed, Unbounded

# Whether a row's answers are right.

Verdict = Literal["pass", "fail", "unchecked"]
Metric = Literal["top1", "map", "cer", "f1", "miou", "r2"]
METRIC_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "map": "mAP",
    "map50": "mAP50",
    "cer": "CER",
    "wer": "WER",
    "f1": "F1",
    "exact": "wholly right",
    "miou": "mIoU",
    "r2": "worst R2",
}


class OutputError(Struct, frozen=True):
    """How far one output lies from its reference. `snr_db` is None where there is no difference or no signal."""

    output: str
    max_abs: Magnitude
    rms: Magnitude
    snr_db: Level | None
    limit_db: Level | None = None
    rounding_db: Level | None = None


class Check(Struct, frozen=True):
    """The outcome of one check of a row."""

    verdict: Verdict
    against: str
    samples: Count
    summary: str
    errors: list[OutputError] = []
    figures: dict[str, Real] = {}
    # The names of the metrics that are beyond their limits.
    missed: list[str] = []
    # The rule that gave the verdict, and its sentence.
    rule: str = ""
    reason: str = ""


class Checks(Struct, frozen=True):
    runtime: Check | None = None
    precision: Check | None = None
    overall: Check | None = None
    accuracy: Check | None = None
    offload: Check | None = None
    timed: Check | None = None
    drift: Check | None = None
    tokenizer: Check | None = None

    @property
    def made(self) -> dict[str, Check]:
        return {name: check for name in self.__struct_fields__ if (check := getattr(self, name))}


class Error(Struct, frozen=True):
    """How far a row's answers lie from the baseline's reference, as a single metric."""

    value: Magnitude
    measure: str


class Accuracy(Struct, frozen=True):
    """The task's metrics against the labels, as fractions. Those that do not apply to the task are None.

    `metric` names the main one. `low` and `high` are its 95 % interval, and `change` is its change from the baseline's
    reference on the same samples.
    """

    top1: Amount | None
    low: Signed
    high: Signed
    top5: Amount | None
    samples: Count
    change: Signed | None = None
    change_low: Signed | None = None
    change_high: Signed | None = None
    gained: Count | None = None
    lost: Count | None = None
    p_value: Amount | None = None
    metric: Metric = "top1"
    map: Amount | None = None
    map50: Amount | None = None
    cer: Amount | None = None
    wer: Amount | None = None
    f1: Amount | None = None
    # The fraction of samples that are exactly right.
    exact: Amount | None = None
    miou: Amount | None = None
    r2: Signed | None = None

    @property
    def main(self) -> float:
        """The value of the main metric."""
        return float(getattr(self, self.metric))

    @property
    def title(self) -> str:
        return METRIC_TITLES[self.metric]

    def as_text(self, value: float) -> str:
        """Format a value of the main metric."""
        return f"{value:.4f}" if self.metric == "r2" else f"{value:.1%}"


class AccuracyCost(Struct, frozen=True):
    """How much of a metric a row loses against the baseline, as fractions with a 95 % interval. Positive is worse."""

    metric: str
    value: Signed
    low: Signed
    high: Signed
    source: Literal["labels", "estimate"]


class Language(Struct, frozen=True):
    """A language model's distributions against the baseline's, by teacher forcing. KL is in nats."""

    kl: Amount
    kl_p99: Amount
    same_token: Amount
    perplexity_ratio: Amount | None


class Continuation(Struct, frozen=True):
    """The text that follows a prompt if the likeliest token is always taken.

    `first_difference` counts the tokens that it shares with the baseline's, and `shared_characters` their text.
    """

    prompt: str
    text: str
    first_difference: Count | None
    shared_characters: Count


class ChangedAnswer(Struct, frozen=True):
    sample: Count
    name: str
    baseline: str
    answer: str
    label: str | None


class LayerError(Struct, frozen=True):
    operator: Count
    type: str
    tensor: str
    snr_db: Level
    rounding_db: Level | None = None

    @property
    def short_name(self) -> str:
        return shortened(self.tensor, 60)


class Divergence(Struct, frozen=True):
    """The error curve over the layers. `first` is the layer where it starts, if one stands out."""

    against: str
    first: LayerError | None
    layers: list[LayerError]


class Drift(Struct, frozen=True):
    """A stream's SNR in equal parts of its recordings, from their start to the end of the longest, at `length`."""

    against: str
    unit: Literal["seconds", "steps"]
    length: Amount
    snr_db: list[Level]

    @property
    def span(self) -> str:
        if self.unit == "steps":
            return f"{self.length + 1:,.0f} steps"
        return f"{self.length / 60:.3g} minutes" if self.length >= 120 else f"{self.length:.3g} s"


# What `tune` tried, and what it handed back.


class Tried(Struct, frozen=True):
    """One candidate of a search. `speedup` is rough. `outcome` is a verdict, a status, "dropped" or "not reached"."""

    variant: str
    route: str
    bytes: Count
    speedup: Amount | None
    outcome: str
    detail: str


class Offer(Struct, frozen=True):
    """The best candidate of a `kind`: "lossless", "within" the limit of accuracy, or just "beyond" it.

    `speedup` is rough. `accuracy_drop` is a limit under which one that is beyond would probably win.
    """

    kind: str
    variant: str
    route: str
    bytes: Count
    speedup: Amount | None
    accuracy_cost: AccuracyCost | None
    accuracy_drop: Amount | None


class Search(Struct, frozen=True):
    seconds: Amount
    budget: Unbounded
    calibration_samples: Count
    search_samples: Count
    # Whether the final check used other samples than the calibration and the search.
    held_out: bool
    tried: list[Tried]
    chosen_budget: bool = False
    # What the budget left no time for.
    untried: list[str] = []
    offers: list[Offer] = []


class Tuning(Struct, frozen=True):
    """The outcome of `tune`.

    `file`, `plan` and `script` are in the run's folder. `confirmed` is false if the search was cut short.
    """

    goal: str
    improved: bool
    confirmed: bool
    file: str | None
    plan: str | None
    script: str | None
    search: Search
    # Whether the winner had to be in another format than the source.
    converting: bool = False


# The machine that measured.


class Machine(Struct, frozen=True):
    system: str
    architecture: str
    cpu: str
    cpu_features: list[str]
    cores: Count
    memory_mb: Count | None
    governor: str | None
    python: str
    board: str | None = None
    celsius: Level | None = None
    # On a hybrid CPU, the usable physical cores of each kind, in the order in which threads are pinned to them.
    core_kinds: dict[Literal["performance", "middle", "efficiency"], Count] = {}

    @property
    def saturates_int8(self) -> bool:
        """Whether int8 sums can overflow: without VNNI, x86 kernels add pairs of 8-bit products in 16 bits."""
        exact = {"avx512_vnni", "avx_vnni", "amx_int8"} & set(self.cpu_features)
        return "sse2" in self.cpu_features and not exact


# A whole result: its groups and rows.

Status = Literal["ok", "unavailable", "unsupported", "failed", "crashed", "timeout", "interrupted"]


class Row(Struct, frozen=True):
    """The result of one variant on one route."""

    group: Count
    variant: Count | None
    model: str
    route: str
    status: Status
    verdict: Verdict = "unchecked"
    runtime: str | None = None
    load_ms: Amount | None = None
    first_ms: Amount | None = None
    latency_ms: Latency = field(default_factory=Latency)
    submit_ms: Amount | None = None
    readback_ms: Signed | None = None
    fps: Amount | None = None
    cpu_ms: Signed | None = None
    memory_mb: Amount | None = None
    model_memory_mb: Signed | None = None
    calls: Count = 0
    sets: Count = 0
    cycles: Count | None = None
    utilization: Amount | None = None
    offloaded_macs: Share | None = None
    bytes_read: Count | None = None
    bytes_written: Count | None = None
    simulated_ms: Amount | None = None
    engine: Engine | None = None
    speedup: Speedup = field(default_factory=Speedup)
    versus_cpu: VersusCpu | None = None
    accuracy: Accuracy | None = None
    error: Error | None = None
    changed_count: Count | None = None
    changed: list[ChangedAnswer] = []
    divergence: Divergence | None = None
    placement: Placement = field(default_factory=Placement)
    profile: Profile | None = None
    load: Load | None = None
    checks: Checks = field(default_factory=Checks)
    outputs: str | None = None
    notes: list[Note] = []
    accuracy_cost: AccuracyCost | None = None
    language: Language | None = None
    # How many samples its timed inferences cycled through.
    timed_samples: Count | None = None
    # For audio: the time that it took over the length of the audio that it took in. Below 1, it keeps up.
    real_time_factor: Amount | None = None
    drift: Drift | None = None
    generation: Generation | None = None
    continuation: Continuation | None = None


class Variant(Struct, frozen=True):
    model: str
    label: str
    format: str
    precision: str
    sha256: str
    bytes: Count
    inputs: list[str]
    revision: str | None
    recipe: str | None = None


class Group(Struct, frozen=True):
    name: str
    host: str
    machine: Machine
    best: Count | None
    tied: list[Count]
    tradeoffs: list[Count]
    advice: str
    task: str | None
    task_note: str
    data: str
    samples: Count
    variants: list[Variant]
    notes: list[Note]
    # For a language model, that of the baseline's reference.
    continuation: Continuation | None = None


class Micro(Struct, frozen=True):
    """How the micro-benchmark suite was timed."""

    survey: bool
    rounds: Count | None


class Result(Struct, frozen=True, kw_only=True):
    schema: str = "edgeproof.result/1"
    folder: str
    best: Count | None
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
    # Whether it is not complete because it stopped early, and not only because some candidates crashed.
    cut_short: bool = False
    # From `convert`: by each format that was asked for, the files that passed.
    converted: dict[str, list[str]] | None = None


# What `doctor` found.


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


class Section(Struct, frozen=True):
    """One part of a host's inventory: for each thing, its values by name. `log` is what native code printed."""

    facts: dict[str, dict[str, str]] = {}
    error: str | None = None
    log: list[str] = []


class Probe(Struct, frozen=True):
    """The outcome of running `doctor`'s small test model on one route."""

    route: str
    status: Status
    runtime: str | None
    message: str
    placement: Placement | None
    log: list[str]


class DoctorReport(Struct, frozen=True, kw_only=True):
    """The file that `doctor --report` writes. `stopped` says why it is incomplete."""

    schema: str = "edgeproof.doctor-report/1"
    version: str
    remote: bool
    stopped: str | None
    machine: Machine | None
    routes: list[Probe]
    notes: list[Note]
    sections: dict[str, Section]
