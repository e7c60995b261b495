"""What to measure. A plan is inert data: flags, plan files and the Python API all build one.

Each setting is declared once, on its field. Flags, plan keys, paths, the app's form and anonymizing follow from that.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from edgeproof.schema import values
from edgeproof.schema.ranges import Amount, Concurrency, Count, Real, Unbounded
from edgeproof.schema.setting import Setting, declared_on
from edgeproof.schema.values import Portion, Position

LOCAL = "local"
MOST_TOKENS = 2**20
# The options of a route whose value is a file or a folder.
PATH_OPTIONS = ("python", "library", "compiler", "dispatch", "runtime", "tarball", "rtl")
TASK_NAMES = (
    "classification", "multilabel", "detection", "keypoints", "segmentation", "ctc", "token-classification",
    "language-model", "embedding", "image", "regression", "tensor",
)  # fmt: skip
MOST_CALLS = 10**7


class Place(Struct, frozen=True):
    """A board that is reached by SSH. `python` is its interpreter, and `routes` replace the default ones there."""

    address: str
    name: str | None = None
    python: str | None = None
    routes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name or self.address


class Route(Struct, frozen=True):
    """A way to run a model: a runtime, a device, and their options."""

    runtime: str
    device: str
    threads: Count = 1
    python: str | None = None
    options: dict[str, str] = {}
    # The number of concurrent inferences, each with `threads` threads.
    streams: Concurrency = 1

    def __str__(self) -> str:
        counts = {"threads": self.threads, **({"streams": self.streams} if self.streams > 1 else {})}
        settings = {**counts, **self.options, **({"python": self.python} if self.python else {})}
        return ",".join([f"{self.runtime}:{self.device}", *(f"{k}={v}" for k, v in settings.items())])


class HostChoice(Struct, frozen=True):
    """The settings that choose the hosts. A plan has a group for each host in their place."""

    host: Annotated[
        tuple[str, ...],
        Setting(
            values.texts,
            "[USER@]NAME[:PORT]",
            "measure on this board, through ssh; may be repeated, and `local` is this machine",
            count="repeated",
        ),
    ] = ()
    hosts: Annotated[
        str | None,
        Setting(
            values.text,
            "FILE",
            "measure on this file's boards, or on those that --tag or --host picks",
            path="local",
            tune=False,
        ),
    ] = None
    tag: Annotated[
        tuple[str, ...],
        Setting(values.tags, "TAG", "the file's boards with this tag; may be repeated", count="repeated", tune=False),
    ] = ()
    host_python: Annotated[
        str | None, Setting(values.text, "PATH", "the board's interpreter (default: its python3)")
    ] = None


class Inputs(Struct, frozen=True):
    paths: Annotated[
        tuple[str, ...],
        Setting(
            values.texts,
            "PATH",
            "images, videos, arrays, audio, text, or folders; NAME=PATH feeds one input",
            count="several",
            path="samples",
            name="inputs",
        ),
    ] = ()
    shapes: Annotated[
        dict[str, tuple[Count, ...]],
        Setting(
            values.shapes, "NAME=SIZES", "dynamic dimensions, such as x=1x3x224x224", count="repeated", flag="--shape"
        ),
    ] = {}
    normalize: Annotated[
        str | None,
        Setting(
            values.text,
            "KIND",
            "pixel values: unit (0..1), signed (-1..1), raw (0..255) or imagenet",
            signed=True,
        ),
    ] = None
    mean: Annotated[
        tuple[Real, ...],
        Setting(
            values.numbers,
            "X",
            "subtracted from each pixel: one number, or one per channel",
            count="several",
            signed=True,
        ),
    ] = ()
    std: Annotated[
        tuple[Real, ...], Setting(values.numbers, "X", "divides each pixel, after the mean", count="several")
    ] = ()
    bgr: Annotated[bool, Setting(values.flag, None, "feed the channels as blue, green, red")] = False
    resize: Annotated[
        str | None,
        Setting(
            values.choice(("stretch", "crop", "letterbox")),
            "MODE",
            "stretch, crop or letterbox (default: as the model's config says, or else stretch)",
        ),
    ] = None
    roi: Annotated[
        tuple[Amount, ...],
        Setting(values.region, "X,Y,W,H", "a region in percent, widened to the model's proportions", signed=True),
    ] = ()
    frames: Annotated[
        Count | tuple[Position, ...] | None,
        Setting(
            values.frames,
            "N|POSITIONS",
            "of each video: a count (default: 16), or such as 20%,50% or 1.5s,3s",
        ),
    ] = None
    sample_rate: Annotated[Count | None, Setting(values.whole(1000, 10**6), "HZ", "resample audio to this rate")] = None
    window: Annotated[
        str | None,
        Setting(values.audio_length, "LENGTH", "of the audio for one inference: samples, such as 512, or 32ms or 2s"),
    ] = None
    hop: Annotated[
        str | None, Setting(values.audio_length, "LENGTH", "from one window's start to the next (default: the window)")
    ] = None
    context: Annotated[
        str | None, Setting(values.audio_length, "LENGTH", "of the earlier audio that is put before each window")
    ] = None
    state: Annotated[
        tuple[str, ...],
        Setting(
            values.states,
            "OUTPUT=INPUT",
            "carry that output into that input along each recording; or variables, or none (default: if plain)",
            count="repeated",
        ),
    ] = ()
    tokenizer: Annotated[
        str | None,
        Setting(
            values.text, "FILE", "a tokenizer.json or vocab.txt (default: the one beside the model)", path="tokenizer"
        ),
    ] = None
    prompt_tokens: Annotated[
        Count | None,
        Setting(values.whole(1, MOST_TOKENS), "N", "for a language model's prefill (default: 128)", public=True),
    ] = None
    new_tokens: Annotated[
        Count | None, Setting(values.whole(1, MOST_TOKENS), "N", "that it then decodes (default: 32)", public=True)
    ] = None
    check_tokens: Annotated[
        Count | None,
        Setting(values.whole(1, MOST_TOKENS), "N", "of the text that it is checked on (default: 640)", public=True),
    ] = None
    preprocess: Annotated[
        str | None,
        Setting(values.text, "FILE.py:NAME", "your function from an image or a file to the input", path="function"),
    ] = None
    function_python: Annotated[
        str | None,
        Setting(values.text, "PATH", "the interpreter or environment for --preprocess and --metric"),
    ] = None
    portion: Annotated[
        Portion | None,
        Setting(values.portion, "K/N", "use only some of the samples: 1/4 is the first of four portions", tune=False),
    ] = None


class VariantInputs(Struct, frozen=True):
    """What a plan file sets for one variant's images, in place of the settings of the same names."""

    normalize: Literal["unit", "signed", "raw", "imagenet"] | None = None
    mean: tuple[Real, ...] = ()
    std: tuple[Real, ...] = ()
    bgr: bool | None = None
    resize: Literal["stretch", "crop", "letterbox"] | None = None


class Making(Struct, frozen=True):
    """The variants to make from the baseline."""

    precision: Annotated[
        tuple[str, ...],
        Setting(
            values.recipes,
            "LIST",
            "such as fp16,int8,int8-dynamic,int8-7bit or repaired; int8:backbone converts a part",
            count="repeated",
        ),
    ] = ()
    calibration: Annotated[
        tuple[str, ...],
        Setting(
            values.texts,
            "PATH",
            "samples to calibrate int8 on (default: a fifth of the inputs, set aside)",
            count="several",
            path="samples",
        ),
    ] = ()
    calibrate_generated: Annotated[bool, Setting(values.flag, None, "allow calibrating on generated data")] = False
    to: Annotated[
        tuple[str, ...],
        Setting(
            values.formats,
            "FORMATS",
            "convert an ONNX or PyTorch source to these: onnx, tflite, openvino, ncnn or edgetpu",
            count="repeated",
        ),
    ] = ()


class Checking(Struct, frozen=True):
    task: Annotated[
        str | None,
        Setting(values.choice(TASK_NAMES), "KIND", f"{', '.join(TASK_NAMES)} (default: guessed)", public=True),
    ] = None
    limits: Annotated[
        dict[str, Real],
        Setting(
            values.table(values.number, "top1=0.98"),
            "NAME=VALUE",
            "such as top1=0.98; may be repeated",
            count="repeated",
            flag="--limit",
            public=True,
        ),
    ] = {}
    outputs: Annotated[
        tuple[str, ...],
        Setting(values.texts, "NAME", "an output that the task reads; may be repeated", count="repeated", public=True),
    ] = ()
    joints: Annotated[
        dict[str, tuple[Count, ...]],
        Setting(
            values.table(values.joints, "hips=11-12"),
            "NAME=FIRST-LAST",
            "a group of keypoints; may be repeated",
            count="repeated",
            public=True,
        ),
    ] = {}
    columns: Annotated[
        tuple[str, ...],
        Setting(values.columns, "NAMES", "what a keypoint's numbers are, such as y,x,score", public=True),
    ] = ()
    depth_scale: Annotated[
        Unbounded,
        Setting(values.above_zero, "X", "what a keypoint's depth is multiplied by, to give metres", public=True),
    ] = 1.0
    metric: Annotated[
        str | None,
        Setting(values.text, "FILE.py:NAME", "your function from (reference, output) to a number", path="function"),
    ] = None
    labels: Annotated[
        str | None,
        Setting(
            values.text,
            "PATH",
            "the right answers: a CSV, text, .npy or COCO JSON file, or a folder of classes, masks or YOLO files",
            path="labels",
        ),
    ] = None
    label_names: Annotated[
        str | None,
        Setting(values.text, "FILE", "the classes' names or the vocabulary: one per line, or JSON", path="file"),
    ] = None
    expected: Annotated[
        tuple[str, ...],
        Setting(
            values.texts,
            "PATH",
            "outputs to use as the reference: .npz, .npy or test_data_set folders",
            count="several",
            path="file",
        ),
    ] = ()
    locate: Annotated[
        bool,
        Setting(values.flag, None, "find the layer at which a failing candidate diverges", tune=False, public=True),
    ] = False
    require_offload: Annotated[
        bool, Setting(values.flag, None, "fail a candidate that leaves work to the CPU", public=True)
    ] = False
    # Whether each variant is also compared with the baseline.
    across_variants: bool = True


class Timing(Struct, frozen=True):
    budget: Annotated[
        Unbounded | None,
        Setting(values.above_zero, "SECONDS", "the time for timing; checks are never cut short", public=True),
    ] = None
    runs: Annotated[
        Count | None,
        Setting(
            values.whole(0, MOST_CALLS),
            "N",
            "time exactly this many inferences of each candidate; 0 only checks",
            tune=False,
            public=True,
        ),
    ] = None
    warmup: Annotated[
        Count | None,
        Setting(
            values.whole(0, MOST_CALLS),
            "N",
            "warm up each process with exactly this many inferences",
            tune=False,
            public=True,
        ),
    ] = None
    timeout: Annotated[
        Unbounded, Setting(values.above_zero, "SECONDS", "for a load or an inference (default: 120)", public=True)
    ] = 120.0
    profile: Annotated[
        bool,
        Setting(values.flag, None, "also time each operator, in a pass of its own", tune=False, public=True),
    ] = False
    # The quick method: one worker per route for all groups, and no confidence interval.
    survey: bool = False
    # Exactly this many fresh loads, each with `runs` inferences, of which the first is recorded separately.
    rounds: Count | None = None


class Loads(Struct, frozen=True):
    """The load patterns to apply after the timing. `duration` is for each of their passes, in seconds."""

    streams: Annotated[
        tuple[Concurrency, ...],
        Setting(
            values.list_of(values.whole(1, values.MAX_STREAMS)),
            "N",
            "inferences under way at once, such as 1,2,4",
            count="repeated",
            tune=False,
        ),
    ] = ()
    batch: Annotated[
        tuple[Count, ...],
        Setting(
            values.list_of(values.whole(1, 4096)),
            "N",
            "sizes for a dynamic batch, such as 1,4,16",
            count="repeated",
            tune=False,
        ),
    ] = ()
    rate: Annotated[
        tuple[Amount, ...],
        Setting(
            values.list_of(values.between(0.1, 10**4)),
            "FPS",
            "feed frames like a camera, and count missed deadlines",
            count="repeated",
            tune=False,
        ),
    ] = ()
    sustain: Annotated[
        Amount | None,
        Setting(
            values.between(1, 7 * 86400),
            "SECONDS",
            "watch latency, temperature, clock and memory for this long",
            tune=False,
        ),
    ] = None
    energy: Annotated[
        bool, Setting(values.flag, None, "energy per inference, net of idle, by the host's own meter", tune=False)
    ] = False
    power_log: Annotated[
        str | None,
        Setting(
            values.text,
            "FILE.csv",
            "the same by an outside meter, which logs to this file meanwhile",
            path="live",
            tune=False,
        ),
    ] = None
    duration: Annotated[
        Amount | None,
        Setting(
            values.between(0.05, 3600),
            "SECONDS",
            "of each of these passes but --sustain (default: 3; energy longer)",
            tune=False,
        ),
    ] = None


Purpose = Literal["timing", "checking", "confirming"]


class GroupPlan(Struct, frozen=True):
    """The plan for one model. `variants` are paths, URLs or hf: names, and the first is the baseline."""

    variants: tuple[str, ...]
    routes: Annotated[
        tuple[str, ...],
        Setting(
            values.texts,
            "ROUTE",
            (
                "a route, such as litert:cpu or ort:cpu,threads=2; may be repeated "
                "(default: the tuned CPU routes and the real accelerators)"
            ),
            count="repeated",
            name="on",
            section="routes",
        ),
    ] = ()
    threads: Annotated[
        tuple[Count, ...],
        Setting(
            values.thread_counts,
            "N",
            "thread counts to sweep, such as 1,2 (default: 1)",
            count="several",
            section="timing",
            public=True,
        ),
    ] = (1,)
    inputs: Inputs = field(default_factory=Inputs)
    checking: Checking = field(default_factory=Checking)
    timing: Timing = field(default_factory=Timing)
    signature: Annotated[
        str | None, Setting(values.text, "NAME", "the TFLite signature to use", section="inputs", public=True)
    ] = None
    name: str | None = None
    seed: Annotated[
        Count,
        Setting(
            values.whole(0, 2**32 - 1),
            "N",
            "for generated data and the order of rounds (default: 0)",
            section="inputs",
            public=True,
        ),
    ] = 0
    save_inputs: Annotated[
        str | None,
        Setting(
            values.text,
            "PATH",
            "write the prepared tensors: to a .npz file, or raw into a folder",
            path="local",
            section="inputs",
            tune=False,
        ),
    ] = None
    # By variant, the SHA-256 that its catalog promises.
    hashes: dict[str, str] = {}
    loads: Loads = field(default_factory=Loads)
    making: Making = field(default_factory=Making)
    # By variant, how it was made.
    recipes: dict[str, str] = {}
    # Pairs of a variant's index and a route, to run instead of every variant on every route.
    candidates: tuple[tuple[Count, Route], ...] = ()
    # By index into `candidates`, why that candidate must not run.
    ruled_out: dict[int, str] = {}
    host: Place | None = None
    # By index into `variants`, which stays the same when the files are moved or renamed.
    variant_inputs: dict[int, VariantInputs] = {}
    # Set in a trial of `tune`, whose first row is the default. A trial leaves out what cannot change its answer.
    trial: Purpose | None = None
    # The indices of the variants that a search fitted to the limit of accuracy, whose pass needs more evidence.
    fitted: tuple[Count, ...] = ()
    # Set by `convert`, which runs each file only on its own runtime.
    converting: bool = False

    @property
    def host_name(self) -> str:
        return str(self.host or LOCAL)

    @property
    def is_searching(self) -> bool:
        """Whether this is a trial that only steers a search, so that nothing is kept or explained for a reader."""
        return self.trial in ("timing", "checking")


class Plan(Struct, frozen=True):
    groups: tuple[GroupPlan, ...]
    # Whether a model that cannot be run is a skipped row, and not a refusal of the whole run.
    skips: bool = False
    # Whether the groups are the networks of the micro-benchmark suite.
    micro: bool = False


SETTINGS = {
    each.name: each
    for declared in (
        declared_on(HostChoice, "hosts"),
        declared_on(Inputs, "inputs"),
        declared_on(Making, "variants"),
        declared_on(Checking, "checks"),
        declared_on(GroupPlan),
        declared_on(Timing, "timing"),
        declared_on(Loads, "loads"),
    )
    for each in declared
}
# The fields of a group that hold settings of their own.
PARTS: dict[type[Struct], str] = {
    Inputs: "inputs",
    Making: "making",
    Checking: "checking",
    Timing: "timing",
    Loads: "loads",
}
# The settings that say how a sample becomes a tensor.
PREPROCESSING = [
    name
    for name, each in SETTINGS.items()
    if each.section == "inputs" and each.tune and name != "inputs" and not name.endswith("_tokens")
]
# Those that `convert` takes.
CONVERT_SETTINGS = [
    *(name for name, each in SETTINGS.items() if each.section in ("inputs", "variants", "checks") and each.tune),
    *("on", "threads", "timeout"),
]
FUNCTION_SETTINGS = [name for name, each in SETTINGS.items() if each.path == "function"]


# The key under which `variant_inputs` travels among a model's settings.
EACH_VARIANT = "variant_inputs"


def settings_of(group: GroupPlan) -> dict[str, Any]:
    """Return the value of each setting that a group stores, by the setting's name."""
    holders = {GroupPlan: group} | {kind: getattr(group, part) for kind, part in PARTS.items()}
    return {name: getattr(holders[each.owner], each.field) for name, each in SETTINGS.items() if each.owner in holders}


def with_settings(group: GroupPlan, given: Mapping[str, Any]) -> GroupPlan:
    """Return the group with these values, by the settings' names. The choice of hosts is ignored."""
    group = replace(group, variant_inputs=given.get(EACH_VARIANT, group.variant_inputs))
    given = {name: value for name, value in given.items() if name != EACH_VARIANT}

    def fields_of(owner: type[Struct]) -> dict[str, Any]:
        return {SETTINGS[name].field: value for name, value in given.items() if SETTINGS[name].owner is owner}

    parts = {part: replace(getattr(group, part), **fields_of(kind)) for kind, part in PARTS.items()}
    return replace(group, **parts, **fields_of(GroupPlan))
