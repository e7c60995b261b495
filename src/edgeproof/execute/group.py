"""A group that is ready to be measured, the jobs that the agent gets for it, and the run's header."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal, in_one_line
from edgeproof.formats.base import format_of
from edgeproof.formats.compiled import Compiled
from edgeproof.formats.description import Model
from edgeproof.formats.downloads.download import Fetched
from edgeproof.formats.downloads.web_runtimes import web_runtime
from edgeproof.formats.graph import Node
from edgeproof.formats.read import read_graph, side_files
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.labels import Labels
from edgeproof.inputs.slots import Port
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.plugins import UserFunction
from edgeproof.progress import Progress
from edgeproof.schema.plan import GroupPlan, Plan, Route
from edgeproof.schema.record import Candidate, GroupRecord, Header, Skipped, VariantRecord
from edgeproof.schema.result import Machine
from edgeproof.schema.values import Recipe
from edgeproof.variants.conversion import Match
from edgeproof.version import __version__
from edgeproof.worker.messages import CheckEvent, InputSpec, Job, Tensors, WebSpec
from edgeproof.worker.messages import Machine as Described


def new_header(
    plan: Plan, machine: Described, groups: list[GroupRecord], candidates: dict[int, Candidate], skipped: list[Skipped]
) -> Header:
    """Return the header with which a run begins. `machine` is as an agent describes it."""
    return Header(
        version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        plan=plan,
        machine=msgspec.convert(machine, Machine),
        directory=str(Path.cwd()),
        groups=groups,
        candidates=candidates,
        skipped=skipped,
    )


def unprepared(name: str | None, host: str, waiting: bool = False) -> GroupRecord:
    """Return the record of a group that was skipped, or whose turn has not come."""
    return GroupRecord(name or "", host, [], "skipped", 0, False, False, [], waiting=waiting)


# What the browser routes need from this side: the runtimes' files and, for browser=link, a page that stays.

LINK = "link"
LINK_SECONDS = 600
INVITATION = "Open this link in the browser to measure:"


def is_linked(route: Route) -> bool:
    return route.runtime == "web" and route.options.get("browser") == LINK


def print_link(url: str) -> None:
    port = url.split(":")[2].partition("/")[0]
    phone = f"For an Android phone, first run: adb reverse tcp:{port} tcp:{port}"
    print(f"{INVITATION} {url}\n{phone}", file=sys.stderr, flush=True)


class Browsers(ExitStack):
    def __init__(self, progress: Progress, on_link: Callable[[str], None] = print_link) -> None:
        super().__init__()
        self._progress, self._on_link = progress, on_link
        self._runtimes: dict[tuple[str, str], WebSpec] = {}
        self._links: dict[str, WebSpec] = {}

    def needs(self, route: Route, model: Model) -> WebSpec:
        """Return a job's `web` spec. What is missing fails the row, not the run."""
        key = model.format, str(route)
        if key not in self._runtimes:
            try:
                found = web_runtime(model.format, route.device, route.options, self._progress)
                self._runtimes[key] = {"version": found.version, "entry": found.entry, "files": found.files}
                if is_linked(route):
                    self._runtimes[key] |= self._link(route.options.get("port", "0"))
            except Refusal as refusal:
                self._runtimes[key] = {"problem": in_one_line(refusal)}
        return self._runtimes[key] | {"side_files": side_files(Path(model.path), model.format)}

    def _link(self, port: str) -> WebSpec:
        from edgeproof.worker.runtimes.web.hub import Hub, Relay

        if port not in self._links:
            try:
                hub = Hub(int(port))
            except (OSError, ValueError, OverflowError) as error:
                raise Refusal(f"The page cannot be served on port {port}: {error}.", "Choose another port=.") from None
            relay = Relay(hub)
            for ending in (hub.stop, relay.server_close, relay.shutdown):
                self.callback(ending)
            self._on_link(hub.url)
            self._progress("Waiting for a browser to open the link", 0)
            late: WebSpec = {"problem": f"No browser opened the link within {LINK_SECONDS // 60} minutes."}
            self._links[port] = {"relay": relay.address} if hub.wait_for_page(LINK_SECONDS) else late
        return self._links[port]


# Over all samples. Slow reference kernels take a second or more for each 1e9.
SLOW_REFERENCE_MACS = 1e10


@dataclass(frozen=True)
class MadeVariant:
    """The outcome of a recipe. `asked` is its word of --to, which is a format or a device."""

    recipe: Recipe
    asked: str
    # Its file or, if it was not made, the name that it would have had.
    path: str
    why_not: str | None = None
    matches: dict[str, Match] = field(default_factory=dict)
    # The file that a device's compiler made of it.
    compiled: Path | None = None
    remarks: list[str] = field(default_factory=list)


@dataclass
class PreparedGroup:
    number: int
    plan: GroupPlan
    # The variants that can be run, by the name that the user gave.
    sources: list[tuple[str, Fetched]]
    models: list[Model]
    feed: Feed
    labels: Labels
    metric: UserFunction | None
    # Whether the settings are shared with other groups, so that some may not apply to this one.
    among_others: bool
    browsers: Browsers
    # By row number, counted over the whole plan.
    candidates: dict[int, Candidate] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    saved_inputs: list[Path] = field(default_factory=list)
    # By variant, for those that a device's compiler made.
    compiled: dict[int, Compiled] = field(default_factory=dict)
    made: list[MadeVariant] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.plan.name or group_name(self.plan.variants)

    def record(self, host: str) -> GroupRecord:
        feed, variants = self.feed, list(map(self._variant_record, range(len(self.models))))
        notes = list(dict.fromkeys(self.notes))
        return GroupRecord(
            self.name, host, variants, feed.describe(), feed.count, feed.generated, bool(feed.expected), notes
        )

    def _variant_record(self, variant: int) -> VariantRecord:
        model, (given, fetched), plain = self.models[variant], self.sources[variant], self.plain(variant)
        return VariantRecord(
            path=given,
            format=model.format,
            precision=model.precision,
            bytes=model.bytes,
            hashes=model.hashes,
            inputs=self.feed.describe_inputs(variant),
            revision=fetched.revision,
            plain=plain.path if plain else None,
            plain_sha256=next(iter(plain.hashes.values())) if plain else None,
            recipe=self.plan.recipes.get(given),
            referenced=self.has_references(variant),
        )

    def has_references(self, variant: int) -> bool:
        """Return whether trusted kernels run the variant. Otherwise its rows are held to the baseline alone.

        Slow ones are spared a large file that we converted: what counts is that it gives its source's answers.
        """
        model, checking = self.models[variant], self.plan.checking
        converted = self.sources[variant][0] in self.plan.recipes and self.models[0].format != model.format
        slow = format_of(model).slow_reference and (model.macs or 0) * self.feed.count > SLOW_REFERENCE_MACS
        return bool(format_of(model).references()) and not (converted and slow and checking.across_variants)

    def state_outputs(self, variant: int) -> set[str]:
        """Return the names of the variant's outputs that only carry a stream's state."""
        return self.feed.stream.state_outputs(variant) if self.feed.stream else set()

    def plain(self, variant: int) -> Model | None:
        return self.compiled[variant].plain if variant in self.compiled else None

    def why_unchecked(self, variant: int) -> str | None:
        return self.compiled[variant].why_unchecked() if variant in self.compiled else None

    def nodes(self, variant: int, plain: bool = False) -> list[Node]:
        model = (self.plain(variant) if plain else None) or self.models[variant]
        shapes = {port.tensor.name: port.sizes for port in self.feed.ports(variant)}
        if model is not self.models[variant]:
            shapes = dict(zip((tensor.name for tensor in model.inputs), shapes.values(), strict=True))
        return read_graph(model, shapes).nodes

    def model_on(self, variant: int, route: Route) -> Model:
        """Return the variant's model, or its plain twin if it is compiled for another device."""
        model = self.models[variant]
        return model if model.compiled_for in routes.device_of(route).compiled else self.plain(variant) or model

    def job(self, key: str, variant: int, route: Route, copy: Model | None = None) -> Job:
        """Return what the agent needs to open this variant, or a copy of it with other outputs, on this route."""
        model, device = copy or self.model_on(variant, route), routes.device_of(route)
        job = model_job(key, model, self.feed.ports(variant), route, self.plan.timing.timeout)
        if self.plan.timing.survey and device.reusable:
            job["pooled_as"] = str(route)
        if route.runtime == "web":
            job["spec"]["web"] = self.browsers.needs(route, model)
        if variant in self.compiled and (told := self.compiled[variant].spec()):
            job["spec"]["compiled"] = told
        return job


def outputs_in(replies: Iterable[CheckEvent], error: Callable[[str], Exception]) -> Iterator[Tensors]:
    """Yield each inference's outputs from the replies to one job. If it failed, raise the `error` of its message."""
    ahead = {}
    for reply in replies:
        if reply["event"] == "failed":
            raise error(reply["message"])
        if reply["event"] == "large outputs":
            ahead[reply["number"]] = reply["outputs"]
        else:
            yield from (ahead[number] if sent is None else sent for number, sent in enumerate(reply["outputs"]))


def model_job(key: str, model: Model, ports: Sequence[Port], route: Route, timeout: float) -> Job:
    """Return the job that opens a model on a route, for inputs of the ports' shapes."""
    inputs: list[InputSpec] = []
    for tensor, port in zip(model.inputs, ports, strict=True):
        inputs.append({"name": tensor.name, "tensor": tensor.tensor, "dtype": tensor.dtype, "shape": port.sizes})
        if port.varying:
            inputs[-1]["varying"] = [(axis, *sizes) for axis, sizes in port.varying.items()]
    job = worker_job(key, route, timeout)
    job["bytes"], job["python"] = model.bytes, route.python or format_of(model).python(model)
    job["spec"] |= {
        "path": os.path.abspath(model.path),
        "format": model.format,
        "signature": model.signature,
        "subgraph": model.subgraph,
        "stateful": model.stateful,
        "inputs": inputs,
        "outputs": [{"name": t.name, "tensor": t.tensor, "dtype": t.dtype, "keys": t.keys} for t in model.outputs],
    }
    return job


def worker_job(key: str, route: Route, timeout: float) -> Job:
    """Return the part of a job that follows from the route."""
    device = routes.device_of(route)
    return {
        "key": key,
        "module": routes.runtimes()[route.runtime].module,
        "python": route.python,
        "timeout": timeout,
        "threads": route.threads * route.streams,
        "pinned": not device.accelerator if device.pinned is None else device.pinned,
        "accelerator": device.accelerator,
        "exclusive": device.exclusive,
        "on_crash": device.on_crash,
        "turn_ms": device.turn_ms,
        "warm_ms": device.warm_ms,
        "crash_causes": dict(device.crash_causes),
        "build_seconds": device.build_seconds,
        "spec": {
            "device": route.device,
            "options": route.options,
            "checking": False,
            "threads": route.threads,
            "streams": route.streams,
        },
    }
