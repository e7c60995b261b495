"""What to measure. A plan is inert data: flags, plan files and the Python API all build one."""

from typing import Literal

from msgspec import Struct, field

Format = Literal["tflite", "onnx", "openvino", "xmodel"]
LOCAL = "local"
# The options of a route whose value is a file or a folder.
PATH_OPTIONS = ("python", "library", "compiler", "dispatch", "runtime", "tarball", "rtl")


class Place(Struct, frozen=True):
    """A board that is reached by SSH. `python` is its interpreter, and `routes` replace the default ones there."""

    address: str
    name: str | None = None
    python: str | None = None
    routes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name or self.address


class Route(Struct, frozen=True):
    runtime: str
    device: str
    threads: int = 1
    python: str | None = None
    options: dict[str, str] = {}
    # The calls under way at once, each with `threads` threads.
    streams: int = 1

    def __str__(self) -> str:
        counts = {"threads": self.threads, **({"streams": self.streams} if self.streams > 1 else {})}
        settings = {**counts, **self.options, **({"python": self.python} if self.python else {})}
        return ",".join([f"{self.runtime}:{self.device}", *(f"{k}={v}" for k, v in settings.items())])


class Timing(Struct, frozen=True):
    budget: float | None = None
    runs: int | None = None
    warmup: int | None = None
    timeout: float = 120.0
    profile: bool = False
    # One worker a route for all groups, and no interval.
    survey: bool = False
    # Exactly this many fresh loads, each with `runs` calls, of which the first is recorded apart.
    rounds: int | None = None


class Loads(Struct, frozen=True):
    """The load patterns to apply after the timing. `duration` is for each of their passes, in seconds."""

    streams: tuple[int, ...] = ()
    batch: tuple[int, ...] = ()
    rate: tuple[float, ...] = ()
    sustain: float | None = None
    energy: bool = False
    power_log: str | None = None
    duration: float | None = None


class Position(Struct, frozen=True):
    """A place in a video."""

    value: float
    unit: Literal["percent", "seconds", "frames"]


class Portion(Struct, frozen=True):
    """The samples are dealt into `of` portions. These are portions `first` to `last`, counted from 1."""

    first: int
    last: int
    of: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}/{self.of}"

    def indices(self, count: int) -> list[int]:
        """Each whole round of dealing starts elsewhere, so that a pattern in the samples cannot follow it."""
        starts = [int(block * 0.618 * self.of) for block in range(count // self.of)] + [0]
        return [k for k in range(count) if self.first <= (k + starts[k // self.of]) % self.of + 1 <= self.last]


class Inputs(Struct, frozen=True):
    paths: tuple[str, ...] = ()
    shapes: dict[str, tuple[int, ...]] = {}
    normalize: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    resize: str = "stretch"
    roi: tuple[float, ...] = ()
    frames: int | tuple[Position, ...] | None = None
    sample_rate: int | None = None
    tokenizer: str | None = None
    preprocess: str | None = None
    portion: Portion | None = None


class Making(Struct, frozen=True):
    """The variants to make from the baseline."""

    precision: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()
    calibrate_generated: bool = False


class Checking(Struct, frozen=True):
    task: str | None = None
    limits: dict[str, float] = {}
    outputs: tuple[str, ...] = ()
    joints: dict[str, tuple[int, ...]] = {}
    columns: tuple[str, ...] = ()
    depth_scale: float = 1.0
    metric: str | None = None
    labels: str | None = None
    label_names: str | None = None
    expected: tuple[str, ...] = ()
    locate: bool = False
    require_offload: bool = False
    # Whether each variant is also held against the baseline.
    across_variants: bool = True


class GroupPlan(Struct, frozen=True):
    """One model's variants: paths, URLs or hf: names. The first is the baseline."""

    variants: tuple[str, ...]
    routes: tuple[str, ...] = ()
    threads: tuple[int, ...] = (1,)
    inputs: Inputs = field(default_factory=Inputs)
    checking: Checking = field(default_factory=Checking)
    timing: Timing = field(default_factory=Timing)
    signature: str | None = None
    name: str | None = None
    seed: int = 0
    save_inputs: str | None = None
    # By variant, the SHA-256 that its catalog promises.
    hashes: dict[str, str] = {}
    loads: Loads = field(default_factory=Loads)
    making: Making = field(default_factory=Making)
    # By variant, how it was made.
    recipes: dict[str, str] = {}
    # Variants' numbers with their routes, in place of every variant on every route.
    candidates: tuple[tuple[int, Route], ...] = ()
    # By its place among those, why a candidate must not run.
    ruled_out: dict[int, str] = {}
    host: Place | None = None

    @property
    def host_name(self) -> str:
        return str(self.host or LOCAL)


class Plan(Struct, frozen=True):
    groups: tuple[GroupPlan, ...]
    # Whether a model that cannot be run is a skipped row, and not a refusal of the whole run.
    skips: bool = False
    # Whether the groups are the networks of the micro-benchmark suite.
    micro: bool = False
