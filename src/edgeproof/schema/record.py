"""What a run stores: a header, then events as they happen. Raw values only; analysis draws the conclusions."""

from typing import Final, Literal

from msgspec import Struct

from edgeproof.notes import Note
from edgeproof.schema.performance import EngineLayer, HostWork, Placement
from edgeproof.schema.plan import Plan, Route
from edgeproof.schema.ranges import Amount, Concurrency, Count, Level, Magnitude, Real, Signed, SignedCount
from edgeproof.schema.result import ChangedAnswer, Divergence, Machine, Metric, Search, Status

RECORD_SCHEMA = "edgeproof.record/2"
# Version 2 only adds tasks, events and fields.
FIRST_SCHEMA = "edgeproof.record/1"
READABLE_SCHEMAS = (FIRST_SCHEMA, RECORD_SCHEMA)
EDITION: Final = 2
OUTSIDE_METER = "outside meter"

Pattern = Literal["streams", "batch", "rate", "sustain", "energy"]
# "overlap" is an untimed pass of a route with several streams.
During = Literal["timing", "overlap", Pattern]


class VariantRecord(Struct, frozen=True):
    path: str
    format: str
    precision: str
    bytes: Count
    hashes: dict[str, str]
    inputs: list[str]
    revision: str | None = None
    # For a compiled file, the model that it was made from.
    plain: str | None = None
    plain_sha256: str | None = None
    recipe: str | None = None
    # Whether any trusted kernels run its format. Without them, each row is compared only with the baseline.
    referenced: bool | None = None

    @property
    def has_references(self) -> bool:
        # Version 1 does not store this; its only format without references was xmodel.
        return self.format != "xmodel" if self.referenced is None else self.referenced

    @property
    def sha256(self) -> str:
        return next(iter(self.hashes.values()))


class Candidate(Struct, frozen=True):
    group: Count
    variant: Count
    route: Route
    accelerator: bool = False


class Skipped(Struct, frozen=True):
    """A row for a file that could not be run."""

    row: Count
    group: Count
    path: str
    message: str
    # Whether it is a conversion that was tried and went wrong.
    failed: bool = False


class GroupRecord(Struct, frozen=True):
    name: str
    host: str
    variants: list[VariantRecord]
    data: str
    samples: Count
    generated: bool
    # Whether the user's expected outputs are the baseline's reference.
    expected: bool
    notes: list[Note]
    # Set only if it differs from the header's machine.
    machine: Machine | None = None
    # Whether its host has not started on it yet.
    waiting: bool = False


class Header(Struct, frozen=True, kw_only=True):
    schema: str = RECORD_SCHEMA
    version: str
    created: str
    plan: Plan
    machine: Machine
    groups: list[GroupRecord]
    # By row number.
    candidates: dict[int, Candidate]
    skipped: list[Skipped]
    anonymous: bool = False
    # The folder that the plan's relative paths are relative to.
    directory: str | None = None

    def machine_of(self, group: int) -> Machine:
        return self.groups[group].machine or self.machine


class Difference(Struct, frozen=True):
    """The difference between one output and its reference. Each list has one entry per sample.

    `signal` and `noise` are sums of squares. For `labels`, they count all values and those that differ.
    """

    signal: list[Magnitude]
    noise: list[Magnitude]
    size: list[Count]
    largest: list[Magnitude]
    close: list[bool]
    labels: bool = False
    # Half the squared distance between the references of neighbouring samples: how much samples differ.
    variation: list[Magnitude] = []


class Observations(Struct, frozen=True):
    """The statistics kept from comparing some samples, so that no output has to be kept."""

    samples: list[Count] = []
    outputs: dict[str, Difference] = {}
    task: dict[str, list[Real]] = {}
    faults: list[Note] = []
    moved: Count = 0
    stale: Count = 0
    # For each plausible interpretation of an output, such as "columns y", the values observed under it.
    readings: dict[str, dict[str, list[Real]]] = {}


class Tagged(Struct, frozen=True, tag_field="event"):
    """The base of all events. An event's tag is stored, so it must stay the same if the class is renamed."""


class Opened(Tagged, frozen=True, tag="opened"):
    row: Count
    runtime: str
    python: str
    placement: Placement
    outputs: str | None


class Failed(Tagged, frozen=True, tag="failed"):
    row: Count
    status: Status
    message: str


class Noted(Tagged, frozen=True, tag="noted"):
    """A note on a row or, without one, on the group."""

    group: Count
    row: Count | None
    note: Note


class Referenced(Tagged, frozen=True, tag="referenced"):
    """Which kernels gave a variant's reference. `route` is None where none could run it."""

    group: Count
    variant: Count
    route: Route | None
    kernels: str
    trusted: bool


class Randomized(Tagged, frozen=True, tag="randomized"):
    """A variant's random operators. With `fixed`, the checks ran a copy in which they give fixed noise."""

    group: Count
    variant: Count
    operators: list[str]
    fixed: bool
    # Whether the baseline's copy has the same noise.
    like_baseline: bool


class Tasked(Tagged, frozen=True, tag="tasked"):
    """How one variant's outputs were read. Those not in `outputs` are compared as plain tensors."""

    group: Count
    variant: Count
    task: str
    outputs: list[str] = []
    jumps: bool = False
    reading: str = ""
    # The edition of the verdict's rules. A stored run keeps the verdicts that it had.
    edition: Literal[1, 2] = 1


class Labelled(Tagged, frozen=True, tag="labelled"):
    """A classifier's labels.

    `truth` has a class for each sample, or is empty where only the classes' names are known.
    """

    group: Count
    classes: Count
    truth: list[Count | None]
    names: list[str]


class Answered(Tagged, frozen=True, tag="answered"):
    """A classifier's five likeliest classes: a row's or, without one, those of the baseline's reference."""

    group: Count
    row: Count | None
    answers: dict[int, list[Count]]
    # The names of the samples whose answer is not the baseline's.
    changed: dict[int, str] = {}


class Scored(Tagged, frozen=True, tag="scored"):
    """The metrics against the labels, for any task but classification: a row's, or the baseline's reference's.

    Each list starts with the value on all labelled samples. Then come the jackknife values, each with one group of
    samples left out; there are none where leaving a group out leaves nothing to measure.
    """

    group: Count
    row: Count | None
    metric: Metric
    samples: Count
    # About how far one changed answer moves the main metric.
    step: Amount
    metrics: dict[str, list[Signed]]
    # How much of the main metric a row loses against the baseline's reference. Empty where that is unknown.
    loss: list[Signed] = []


class Changed(Tagged, frozen=True, tag="changed"):
    """How many of a row's answers are not the baseline's, and the first of them as text. Classifiers have Answered."""

    row: Count
    count: Count
    answers: list[ChangedAnswer]


class Mark(Struct, frozen=True, array_like=True):
    """A shape to draw on an image, in percent of the image's size.

    `number` is a box's class or a keypoint's index. The kind "body" is a keypoint in COCO's order. An "edge" is a
    horizontal or vertical piece of a mask's outline.
    """

    kind: Literal["box", "joint", "body", "edge"]
    number: SignedCount
    x: Real
    y: Real
    width: Real = 0
    height: Real = 0
    score: Real = 0


class Shown(Tagged, frozen=True, tag="shown"):
    """A sample whose image is in the run's folder, with the baseline's answer and the row's."""

    row: Count
    sample: Count
    name: str
    before: list[Mark]
    after: list[Mark]


class Located(Tagged, frozen=True, tag="located"):
    row: Count
    divergence: Divergence


class Compared(Tagged, frozen=True, tag="compared"):
    """A comparison of outputs. `subject` is a row for "runtime" and "overall", and a variant for the other kinds."""

    group: Count
    kind: Literal["runtime", "precision", "overall", "rounding", "rounding-aimed", "redrawn"]
    subject: Count
    observations: Observations


class Counted(Tagged, frozen=True, tag="counted"):
    """An engine's counters, summed over some samples. A simulated one has a clock."""

    row: Count
    samples: Count
    macs: Count
    clock_mhz: Amount | None
    layers: list[EngineLayer]
    declined: list[str]
    host: HostWork | None = None


class Checked(Tagged, frozen=True, tag="checked"):
    group: Count


class Sampled(Tagged, frozen=True, tag="sampled"):
    """The samples that are timed, with their names and, for audio, the seconds of it that each covers."""

    group: Count
    names: dict[int, str]
    seconds: dict[int, Amount] = {}


class Stepped(Tagged, frozen=True, tag="stepped"):
    """The samples are steps of recordings. `places` says how far into its recording each lies, in `unit`."""

    group: Count
    unit: Literal["seconds", "steps"]
    places: list[Amount]
    # The outputs that only carry state, in any variant.
    states: list[str] = []


class Prompted(Tagged, frozen=True, tag="prompted"):
    """The group is a language model with a cache. Its samples are passages, and its timed inferences decode steps."""

    group: Count
    prompt_tokens: Count
    new_tokens: Count


class Forced(Tagged, frozen=True, tag="forced"):
    """A comparison of distributions at some places of a passage.

    `subject` is a row for "runtime" and "overall", and else a variant. "rounding" is its reference with an fp16 cache.
    `surprise` has how much less likely each true next token became, in nats. Without a reference, all is empty.
    """

    group: Count
    kind: Literal["runtime", "precision", "overall", "rounding"]
    subject: Count
    sample: Count
    places: list[Count] = []
    kl: list[Amount] = []
    same: list[bool] = []
    surprise: list[Signed] = []
    fault: str = ""


class Tokenized(Tagged, frozen=True, tag="tokenized"):
    """How many of the text's tokens a variant's own tokenizer changes, and the special ones that each puts first."""

    group: Count
    variant: Count
    tokens: Count
    changed: Count
    start: list[Count]
    baseline_start: list[Count]


class Continued(Tagged, frozen=True, tag="continued"):
    """A greedy continuation: a row's or, without one, that of the baseline's reference."""

    group: Count
    row: Count | None
    prompt: str
    text: str
    first_difference: Count | None
    shared_characters: Count


class Deepened(Tagged, frozen=True, tag="deepened"):
    """The times of some decode steps, by the tokens that were in the cache."""

    row: Count
    times_ns: dict[Count, list[Count]]


class Loaded(Tagged, frozen=True, tag="loaded"):
    row: Count
    set: Count
    load_ns: Count
    first_ns: Count
    warm_calls: Count
    cores: list[Count]
    bytes_before: Count | None


class Block(Tagged, frozen=True, tag="block"):
    """One round of a row's timed inferences."""

    row: Count
    set: Count
    round: Count
    times_ns: list[Count]
    cpu_ns: SignedCount | None
    # The part of each inference before the read-back, where that is a separate step.
    submit_ns: list[Count] = []
    # How many threads were running inferences concurrently.
    at_once: Concurrency = 1
    # What a fixed piece of work took on the same core, just before the round.
    yardstick_ns: Count | None = None
    # The sample of each inference.
    samples: list[Count] = []
    # For a workload of several steps: how long each named phase took, each time that it occurred.
    phases_ns: dict[str, list[Count]] = {}
    # For decode steps: the tokens in the cache before each, and the KL of those that were checked from that outcome.
    depths: list[Count] = []
    kl: list[Amount] = []


class Verified(Tagged, frozen=True, tag="verified"):
    """How many inferences one process ran, and how many had their outputs compared with the row's checked outputs.

    `observations` compares those that were not identical. Outputs that depend on state or noise are not `repeatable`,
    and are only checked to be finite.
    """

    row: Count
    during: During
    setting: Amount
    calls: Count
    verified: Count
    repeatable: bool
    observations: Observations | None = None


class Memory(Tagged, frozen=True, tag="memory"):
    row: Count
    set: Count
    peak_bytes: Count | None


class Conditions(Tagged, frozen=True, tag="conditions"):
    group: Count
    seconds: Amount
    others_seconds: Signed
    stolen_seconds: Signed
    throttled: list[str]


class SetEnded(Tagged, frozen=True, tag="setended"):
    group: Count
    set: Count
    together: bool
    # Whether it was for a device that only one process can hold.
    contended: bool = False


class Kernel(Struct, frozen=True):
    type: str
    name: str
    index: Count | None
    device: str
    kernel: str
    us: Signed
    queued: bool


class Profiled(Tagged, frozen=True, tag="profiled"):
    row: Count
    kernels: list[Kernel]


class Driven(Tagged, frozen=True, tag="driven"):
    """A pass under a load pattern, or one window of a sustained one. `calls` has a count for each stream."""

    row: Count
    pattern: Pattern
    setting: Amount
    seconds: Amount
    calls: list[Count]
    # The latency histogram: pairs of n and the number of inferences that took 1.002 ** n nanoseconds.
    bins: list[tuple[Count, Count]]
    due: Count = 0
    missed: Count = 0
    agrees: bool | None = None
    celsius: Level | None = None
    mhz: Amount | None = None
    memory_bytes: Count | None = None
    throttled: list[str] = []
    # Idle, busy and idle again: their spans in Unix time, and each meter's mean power in them.
    phases: list[tuple[Amount, Amount]] = []
    watts: dict[str, list[Signed]] = {}
    unreadable: list[str] = []


class Tuned(Tagged, frozen=True, tag="tuned"):
    """The search that led to this run. The first of the rows in `finalists` that holds up is the winner."""

    goal: str
    finalists: list[Count]
    confirmed: bool
    search: Search
    # How many trials and conversions crashed or timed out, and are still to be tried again.
    crashes: Count = 0
    # False while the search goes on: the folder has no winning file yet.
    handed_over: bool = True
    # By a finalist's row, the sentences that go with it if it wins.
    remarks: dict[Count, list[str]] = {}
    # What became of earlier finalists.
    setbacks: list[str] = []
    # Whether the default is not in a format that was asked for, so that it cannot win and need not be beaten.
    converting: bool = False


class HandedOver(Tagged, frozen=True, tag="handedover"):
    """What `convert` kept: for each word of --to, the variants that passed. `remarks` go with the advice."""

    variants: dict[str, list[Count]]
    remarks: list[str] = []


class GroupEnded(Tagged, frozen=True, tag="groupended"):
    group: Count


Event = (
    Opened
    | Failed
    | Noted
    | Referenced
    | Randomized
    | Tasked
    | Labelled
    | Answered
    | Scored
    | Changed
    | Shown
    | Located
    | Compared
    | Counted
    | Checked
    | Sampled
    | Stepped
    | Prompted
    | Forced
    | Tokenized
    | Continued
    | Deepened
    | Loaded
    | Block
    | Verified
    | Memory
    | Conditions
    | SetEnded
    | Profiled
    | Driven
    | Tuned
    | HandedOver
    | GroupEnded
)


class Record(Struct, frozen=True):
    folder: str
    header: Header
    events: list[Event]
