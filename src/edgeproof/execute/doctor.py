"""`doctor`: try each route by having it classify images whose answers are known, and write the report file."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from edgeproof import example
from edgeproof.analysis.anonymous import Redactor, Secrets, anonymous_routes
from edgeproof.errors import Refusal, in_one_line
from edgeproof.execute.group import Browsers, PreparedGroup, worker_job
from edgeproof.execute.placement import placement_of, runtime_of, why_idle
from edgeproof.execute.prepare import Preparation
from edgeproof.execute.route_selection import HostInventory
from edgeproof.formats.base import Format, formats
from edgeproof.formats.compiled import target_on, targets
from edgeproof.hosts.base import Host, LinkLost
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.performance import Placement
from edgeproof.schema.plan import PATH_OPTIONS, GroupPlan, Inputs, Place, Plan, Route, Timing
from edgeproof.schema.result import DoctorReport, Health, Machine, Probe, RouteHealth, Section
from edgeproof.version import __version__
from edgeproof.worker import identity, missing
from edgeproof.worker.messages import Call, FailedEvent, Job, Opaque, OutputsEvent, UsedEvent

# The file of `doctor --report`, which is written without what identifies a person or a machine.

T = TypeVar("T")

FILES, DRIVERS = ".inventory", ".runtimes.inventory"
SECTIONS = {
    **dict.fromkeys(("system", "packages", "cpu", "sensors", "meters", "devices"), FILES),
    **dict.fromkeys(("vulkan", "cuda", "edgetpu", "ort", "openvino"), DRIVERS),
    **{name: module for target in targets().values() for name, module in target.report_sections.items()},
}
SECTION_SECONDS = 60
# Our own words, which a program may read.
FIXED_FIELDS = ("schema", "status", "evidence", "code", "core_kinds")
VERSION_FIELDS = ("version", "system", "runtime", "python")
# A worker shortens these, which can leave half a name. Its log has them whole.
CUT_SHORT = re.compile(r"(?s) Last words: .*|\S+(?=\.\.\.(?:$|\s))")


class Reporter:
    """Collect the report as `doctor` goes, so that a board that dies of a probe still leaves one."""

    def __init__(self, file: Path, place: Place | None, tried: Sequence[Route]) -> None:
        _require_free(file)
        self._file, self._place, self._tried = file, place, tried
        self._secrets: Secrets | None = None
        self._sections: dict[str, Section] = {}
        self._logs: dict[str, str] = {}
        self.machine: Machine | None = None
        self.notes: list[Note] = []
        # By the route's number among those tried.
        self.probes: dict[int, tuple[RouteHealth, Placement | None]] = {}

    def take_inventory(self, host: Host, progress: Progress) -> None:
        reply = _ask(host, "secrets", FILES, None, "secrets", {})
        if reply["event"] == "failed":
            problem = f"No report can be made anonymous, since a worker does not run there. {reply['message']}"
            raise Refusal(problem, "Leave out --report to see what each route says.")
        self._secrets = _read(host, "secrets", reply["result"], Secrets)
        wanted: list[tuple[str, str, str | None]] = [(name, name, None) for name in SECTIONS]
        for number, route in enumerate(self._tried, 1):
            names = [name for name in ("packages", route.runtime) if route.python and name in SECTIONS]
            wanted += [(f"{name} of route {number}", name, route.python) for name in names]
        for done, (title, name, python) in enumerate(wanted):
            progress("Looking at the host", done / len(wanted))
            reply = _ask(host, title, SECTIONS[name], python, "facts", {"section": name})
            if reply["event"] == "failed":
                self._sections[title] = Section(error=reply["message"])
            else:
                self._sections[title] = Section(
                    _read(host, title, reply["result"].get("facts"), dict[str, dict[str, str]])
                )
        self.take_logs(host)

    def take_logs(self, host: Host) -> None:
        self._logs |= _read(host, "logs", host.agent.logs().get("logs"), dict[str, str])

    def write(self, stopped: str | None = None) -> bool:
        """Write the report, and return whether it was written.

        Without the host's secrets to redact, nothing that the host said is safe to write.
        """
        if self._secrets is None:
            return False
        shown, hidden = anonymous_routes(self._tried)
        report = DoctorReport(
            version=__version__,
            remote=self._place is not None,
            stopped=stopped and stopped.partition(" Its last words:")[0],
            machine=self.machine,
            routes=[self._probe(number, route) for number, route in enumerate(shown)],
            notes=self.notes,
            sections={
                title: replace(section, error=section.error and CUT_SHORT.sub("", section.error), log=self._log(title))
                for title, section in self._sections.items()
            },
        )
        known = [self._secrets, Secrets(**identity.secrets()), _typed(self._place, self._tried, hidden)]
        try:
            store.write_whole(self._file, store.to_json(_redacted(report, Redactor(known))))
        except OSError as error:
            raise _cannot_write(self._file, error.strerror) from None
        return True

    def _probe(self, number: int, shown: Route) -> Probe:
        if number not in self.probes:
            return Probe(str(shown), "interrupted", None, "It had not answered when doctor stopped.", None, [])
        health, placement = self.probes[number]
        if placement and placement.reason:
            placement = replace(placement, reason=CUT_SHORT.sub("", placement.reason))
        message = CUT_SHORT.sub("", health.message)
        return Probe(str(shown), health.status, health.runtime, message, placement, self._log(str(number)))

    def _log(self, name: str) -> list[str]:
        """Return a log's lines without colour codes, which would hide where a word starts."""
        return re.sub(r"\x1b\[[\d;]*m", "", self._logs.get(name, "")).splitlines()


def _ask(
    host: Host, title: str, module: str, python: str | None, method: str, arguments: Opaque
) -> UsedEvent | FailedEvent:
    """Call a method in a worker of its own, so that a driver that crashes or hangs costs one section."""
    job: Job = {"key": title, "keep_log_as": title, "module": module, "python": python, "timeout": SECTION_SECONDS}
    return host.agent.use(job=job | {"spec": {"device": "cpu"}}, method=method, arguments=arguments)


def _read(host: Host, title: str, value: object, form: type[T]) -> T:
    try:
        return convert(value, form)
    except ValidationError as error:
        if not host.remote:
            raise
        raise LinkLost(f"{host.name} sent what makes no sense, in its reply to `{title}`: {error}.") from None


def _typed(place: Place | None, tried: Sequence[Route], hidden: Sequence[str]) -> Secrets:
    """Return the secrets on the command line. Of a path, the folder is secret, and a library's name is not."""
    paths = [value for route in tried for key, value in route.options.items() if key in PATH_OPTIONS]
    paths += filter(None, [*(route.python for route in tried), place.python if place else None])
    folders = [str((PureWindowsPath if "\\" in path else PurePosixPath)(path).parent) for path in paths]
    user, _, address = (place.address if place else "").rpartition("@")
    name = re.sub(r":\d+$", "", address).strip("[]")
    hosts = [name] if name[:1].isdigit() else [name, *name.partition(".")[::2]]
    return Secrets(users=[user], hosts=hosts, folders=folders, ids=[value for value in hidden if value not in paths])


def _redacted(value: T, redact: Redactor, name: str = "") -> T:
    """Return a copy with the text in every field redacted, so that a field added later is covered too."""
    found: Any = value
    if isinstance(value, Struct):
        fields = [field for field in value.__struct_fields__ if field not in FIXED_FIELDS]
        found = replace(value, **{field: _redacted(getattr(value, field), redact, field) for field in fields})
    elif isinstance(value, dict):
        found = {_redacted(key, redact): _redacted(each, redact, key) for key, each in value.items()}
    elif isinstance(value, list | tuple):
        found = [_redacted(each, redact) for each in value]
    elif isinstance(value, str):
        found = redact(value, is_version=name in VERSION_FIELDS).encode("utf-8", "replace").decode()
    return found  # type: ignore[no-any-return]


def _require_free(file: Path) -> None:
    """Refuse, before any work, a report file that cannot be written. Only an earlier report is replaced."""
    try:
        if file.exists() and not (file.is_file() and _is_report(file)):
            raise _cannot_write(file, "it exists, and is no earlier report")
    except OSError as error:
        raise _cannot_write(file, error.strerror) from None
    if not file.parent.is_dir():
        raise _cannot_write(file, "its folder does not exist")
    if not os.access(file.parent, os.W_OK):
        raise _cannot_write(file, "its folder cannot be written")


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(100)
    return not start or bool(re.match(rb'\s*\{\s*"schema":\s*"edgeproof\.doctor-report/', start))


def _cannot_write(file: Path, cause: str | None) -> Refusal:
    return store.CannotWrite(f"Cannot write the report to {file}: {cause}.", "Give --report another file.")


IMAGES = 8
# By the route's number among those tried. Only a route that ran has a placement.
Probes = dict[int, tuple[RouteHealth, Placement | None]]


def examine(named: Sequence[str], place: Place | None, progress: Progress, report: Path | None = None) -> Health:
    """Try the named routes, or all that need no setup, and return their health. Write `report` if it is given."""
    tried = [route for text in named or routes.plain_route_names() for route in routes.parse_route(text)]
    reporter = report and Reporter(report, place, tried)
    probes: Probes = reporter.probes if reporter else {}
    with Browsers(progress) as browsers, open_host(place, tried, progress) as host:
        try:
            with refusing_if_lost(host):
                if reporter:
                    reporter.take_inventory(host, progress)
                machine = msgspec.convert(host.agent.describe(), Machine)
                notes = _notes(named, machine)
                if reporter:
                    reporter.machine, reporter.notes = machine, notes
                _try_routes(host, tried, browsers, probes, progress)
                if reporter:
                    reporter.take_logs(host)
        except Refusal as refusal:
            if reporter and reporter.write(stopped=refusal.problem):
                raise Refusal(refusal.problem, f"What was found until then is in {report}. {refusal.fix}") from None
            raise
    if reporter:
        reporter.write()
    health = [probes[key][0] for key in range(len(tried))]
    return Health(version=__version__, host=host.name, machine=machine, routes=health, notes=notes)


def _try_routes(host: Host, tried: Sequence[Route], browsers: Browsers, probes: Probes, progress: Progress) -> None:
    """Run the example on each route, and add the results to `probes` as they come."""
    with example.image_folder(IMAGES) as (folder, labels):

        @cache
        def prepared(file: Path) -> PreparedGroup:
            inputs = Inputs((str(folder),), normalize="unit")
            plan = Plan(
                (GroupPlan((str(file),), inputs=inputs, timing=Timing(timeout=60), candidates=((0, tried[0]),)),)
            )
            return Preparation(plan, {}, progress, HostInventory(None), browsers).groups[0]

        jobs, groups = [], {}
        for key, route in enumerate(tried):
            if (file := _probe_model(route)) is None:
                probes[key] = _without_probe(host, str(key), route), None
                continue
            try:
                group = groups[key] = prepared(file)
            except Refusal as refusal:
                probes[key] = RouteHealth(_name(route), "failed", None, in_one_line(refusal)), None
                continue
            calls: list[Call] = [{"inputs": group.feed.sample(k)[0], "reset": True} for k in range(IMAGES)]
            job = group.job(str(key), 0, route) | {"keep_log_as": str(key)}
            # No memory is counted here, so only a device that cannot be shared has to wait its turn.
            jobs.append(job | {"calls": calls, "placement": True, "accelerator": job["exclusive"]})
        for reply in host.agent.check(jobs=jobs, more=False):
            key = int(reply["key"])
            if reply["event"] == "failed":
                probes[key] = RouteHealth(_name(tried[key]), reply["status"], None, reply["message"]), None
            elif reply["event"] == "outputs":
                placement = placement_of(groups[key], 0, tried[key], reply)
                probes[key] = _judge(tried[key], reply, placement, labels), placement
            progress("Trying each route", len(probes) / len(tried))


def _notes(named: Sequence[str], machine: Machine) -> list[Note]:
    notes = [] if named else routes.plug_in_notes()
    if machine.saturates_int8:
        message = "This CPU has no VNNI, so ONNX Runtime and OpenVINO can give wrong int8 answers. `run` checks for it."
        notes.append(Note("int8-saturation", message))
    if not named:
        others = "ggml:cpu, ggml:gpu, web:wasm, web:webgpu, accel:rtl, accel:fpga"
        notes.append(Note("not-tried", f"These are tried only when named with --on: {others}."))
    return notes


def _without_probe(host: Host, key: str, route: Route) -> RouteHealth:
    """Return what is known of a route that has no example model to run."""
    example = "MODEL" + next((each.suffixes[0] for each in _formats_of(route)), "")
    if route.runtime == "torch":
        message = "PyTorch is looked for once a source is named. Try `edgeproof run FILE.py:NAME`."
        return RouteHealth(_name(route), "unsupported", None, message)
    if not routes.runtimes()[route.runtime].describes:
        if install := HostInventory(host).lacking(route.runtime):
            return RouteHealth(_name(route), "unavailable", None, f"It is not installed. {missing.advice(install)}")
        message = f"It is installed, but its formats have no model to try it with. Try `edgeproof run {example}`."
        return RouteHealth(_name(route), "unsupported", None, message)
    job = worker_job(key, route, 60) | {"keep_log_as": key}
    reply = host.agent.use(job=job, method="describe", arguments={})
    if reply["event"] == "failed":
        return RouteHealth(_name(route), reply["status"], None, reply["message"])
    found = reply["result"]
    if route.runtime == "ggml":
        message = (
            f"It is installed and loads, but doctor has no GGUF model to compute with: try `edgeproof run {example}`. "
            f"It is built with {found['device'] or 'no CPU features'}."
        )
        return RouteHealth(_name(route), "unsupported", found["runtime"], message)
    message = (
        f"{route.runtime.upper()} is here, for an {found['device']}. "
        f"It runs only compiled files: try `edgeproof run {example}`."
    )
    return RouteHealth(_name(route), "unsupported", found["runtime"], message)


def _name(route: Route) -> str:
    return str(route).replace(",threads=1", "", route.threads == 1)


def _formats_of(route: Route) -> list[Format]:
    return [formats().known[name] for name in routes.runtimes()[route.runtime].formats if name in formats().known]


def _probe_model(route: Route) -> Path | None:
    """Return the example in the first of the route's formats that has it."""
    int8 = routes.device_of(route).prefers_int8
    return next(filter(None, (each.probe_model(int8) for each in _formats_of(route))), None)


def _judge(route: Route, reply: OutputsEvent, placement: Placement, labels: list[int]) -> RouteHealth:
    name = _name(route)
    if idle := why_idle(route, placement):
        if target := target_on(route):
            idle = f"{placement.device} opens, but runs only compiled files. Try `edgeproof run {target.example_file}`."
        return RouteHealth(name, "unsupported", reply["runtime"], idle)
    right = sum(
        bool(call and np.argmax(call[0]) == label) for call, label in zip(reply["outputs"], labels, strict=True)
    )
    where = placement.device if placement.evidence == "observed" else "an unknown device"
    message = f"named {right} of {len(labels)} shapes, on {where}" + (
        ", which is software" if placement.software else ""
    )
    return RouteHealth(name, "ok" if right == len(labels) else "failed", runtime_of(reply), message)
