"""Carries out a search, new or resumed, and keeps its folder up to date after every step."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgeproof.analysis.advice import PLAN, SCRIPT, file_name
from edgeproof.analysis.analyze import analyze
from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal, in_one_line, listing
from edgeproof.execute import route_selection
from edgeproof.execute.group import new_header, print_link
from edgeproof.execute.prepare import JUDGING, calibration_feed
from edgeproof.execute.run import execute
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model
from edgeproof.formats.read import read_graph, read_model, require_signature, side_files
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.inputs.feed import Feed, Memory
from edgeproof.inputs.shipped import Shipped
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.planning.plan_file import VERSION, located, rebased
from edgeproof.planning.settings import Settings
from edgeproof.plugins import Function, is_from_python, load_function
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.plan import FUNCTION_SETTINGS, GroupPlan, Making, Plan, Route
from edgeproof.schema.record import Candidate as Entry
from edgeproof.schema.record import Event, GroupRecord, Header, Noted, Opened, Record, Shown, Tuned, VariantRecord
from edgeproof.schema.values import Position, read_recipe
from edgeproof.tuning import script
from edgeproof.tuning.candidates import Candidate, File
from edgeproof.tuning.journal import Journal, hash_sources
from edgeproof.tuning.priors import Priors, convolution_share
from edgeproof.tuning.resuming import restore, state_of
from edgeproof.tuning.script import SAMPLE, script_text
from edgeproof.tuning.session import NoRoute, Session
from edgeproof.tuning.trials import HostGone, Trials
from edgeproof.variants.maker import Maker, why_not_convertible
from edgeproof.variants.sources import fetch_source
from edgeproof.worker.messages import Machine

# Filling the output folder of `tune`: the record, the winning file, its plan and its script.

UNITS = {"percent": "%", "seconds": "s", "frames": ""}
ONLY_FOR_THE_SEARCH = ("on", "threads", "budget", *Making.__struct_fields__)


def show_so_far(journal: Journal, trial: Path | None, events: list[Event], empty: Header) -> None:
    """Write the record of the best candidate so far, without its files, so that the folder is readable after a kill.

    `empty` is the header to use while nothing has been checked.
    """
    folder = journal.folder
    record = store.read_record(trial) if trial else Record("", empty, [])
    kept: list[Event] = [e for e in record.events if not isinstance(e, Shown)]
    kept = [replace(e, outputs=None) if isinstance(e, Opened) else e for e in kept]
    kept += [replace(e, handed_over=False) if isinstance(e, Tuned) else e for e in events]
    with store.revising(folder) as draft:
        store.write_record(Record(str(folder), record.header, kept), draft)
        for name in (store.OUTPUTS, store.IMAGES):
            (draft / name).mkdir()
    with store.writing(folder):
        for name in (store.RESULT, store.REPORT, *journal.state.handed_over):
            if (folder / name).resolve().is_relative_to(folder.resolve()):
                (folder / name).unlink(missing_ok=True)
    if journal.state.handed_over:
        journal.write(replace(journal.state, handed_over=[]))


def hand_over(journal: Journal, trial: Path, events: list[Event], original: Model, feed: Feed) -> None:
    """Write the winner's file, script, plan and record. Call `show_so_far` first, which deletes an earlier winner."""
    folder, record = journal.folder, store.read_record(trial)
    record = Record(str(folder), record.header, [*record.events, *events])
    result, header = analyze(record), record.header
    best = result.best
    with store.writing(folder):
        if best is not None:
            winner, (group,) = header.candidates[best], header.groups
            variants, source = list(group.variants), group.variants[winner.variant].path
            chosen, name = Path(source if winner.variant else original.path), file_name(source)
            names = [name, *side_files(chosen, original.format), SAMPLE, SCRIPT, PLAN]
            journal.write(replace(journal.state, handed_over=names))
            file = _copy(chosen, folder / name, original)
            if winner.variant:  # The cache may be emptied, and this copy stays.
                variants[winner.variant] = replace(variants[winner.variant], path=str(file))
            record = replace(record, header=replace(header, groups=[replace(group, variants=variants)]))
            first = feed.indices_in(header.plan.groups[0].inputs.portion)[0]
            model = read_model(file, original.signature)
            store.write_arrays(
                folder / SAMPLE, dict(zip((t.name for t in model.inputs), feed.sample(first)[0], strict=True))
            )
            shapes = [tuple(-1 if k in p.varying else size for k, size in enumerate(p.sizes)) for p in feed.ports(0)]
            route = script.pinned(winner.route, result.rows[best].placement.kernels)
            text = script_text(model, file.name, route, shapes, feed.describe_inputs(0))
            (folder / SCRIPT).write_text(text, "utf-8")
            (folder / PLAN).write_text(_plan(record, best, file.name, journal.request.settings), "utf-8")
    with store.revising(folder) as draft:
        store.write_record(record, draft)
        for name in (store.OUTPUTS, store.IMAGES):
            if (trial / name).is_dir():
                shutil.copytree(trial / name, draft / name)


def _copy(file: Path, place: Path, original: Model) -> Path:
    for name in side_files(file, original.format):
        (place.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.parent / name, place.parent / name)
    return Path(shutil.copyfile(file, place))


def _plan(record: Record, best: int, file: str, settings: Settings) -> str:
    header, here = record.header, Path.cwd()
    plan, candidates = header.plan.groups[0], (header.candidates[0], header.candidates[best])
    kept = {key: value for key, value in settings.items() if key not in ONLY_FOR_THE_SEARCH}
    functions = [kept.pop(key) for key in FUNCTION_SETTINGS if is_from_python(kept.get(key))]
    kept = rebased(kept, here)
    kept |= {key: value for key in ("frames", "portion", "shapes") if (value := getattr(plan.inputs, key))}
    kept["on"] = list(dict.fromkeys(str(each.route) for each in candidates))
    variants = [located(plan.variants[0], here)]
    if candidates[1].variant:
        variants.append(file)
    lines = [f"# Add {name}, which was given from Python, as FILE.py:NAME." for name in functions]
    lines += [f"{key} = {_toml(value)}" for key, value in {"version": VERSION, **kept}.items()]
    return "\n".join([*lines, "", "[[model]]", f"variants = {_toml(variants)}", ""])


def _toml(value: Any) -> str:
    if isinstance(value, Position):
        return _toml(f"{value.value:.10g}{UNITS[value.unit]}") if UNITS[value.unit] else str(int(value.value))
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    text = str(value) if isinstance(value, msgspec.Struct) else value
    return json.dumps(text.replace(os.sep, "/") if isinstance(text, str) else text, ensure_ascii=False)


# The samples are split three ways, so a video gives more frames than it does for `run`.
FRAMES = 60


class Job:
    """One search. The constructor reads the model and the samples, and refuses what does not fit; it writes nothing."""

    def __init__(
        self, plan: GroupPlan, goal: str, fix_shapes: bool, functions: Mapping[str, Function], progress: Progress
    ) -> None:
        self.goal, self.fix_shapes = goal, fix_shapes
        fetched = fetch_source(plan.variants[0], progress)
        self._started, self.model = time.monotonic(), _read(fetched.path, plan)
        preprocess = load_function(plan.inputs.preprocess, functions, plan.inputs.function_python)
        shipped = [Shipped(fetched.source, progress)]
        self._feed_of = partial(Feed, [self.model], seed=plan.seed, preprocess=preprocess, shipped=shipped)
        if (feed := self._feed_of(plan.inputs)).has_video and plan.inputs.frames is None:
            plan = replace(plan, inputs=replace(plan.inputs, frames=FRAMES))
            feed = self._feed_of(plan.inputs)
        if fix_shapes and feed.shapes_vary:
            plan = replace(plan, inputs=replace(plan.inputs, shapes=_largest_shapes(feed)))
            feed = self._feed_of(plan.inputs)
        if feed.generated and any(read_recipe(text).calibrated for text in plan.making.precision):
            calibration_feed(plan, feed, self._feed_of, None if plan.making.calibration else JUDGING)
        self._default, self._routes, machine = _routes(plan, self.model, progress)
        if goal != "throughput" and (streamed := [route for route in self._routes if route.streams > 1]):
            raise Refusal(
                f"{streamed[0]} has streams, which make no call quicker.", "Add --goal throughput, or leave them out."
            )
        self.plan, self._feed, self._functions, self._progress = plan, feed, functions, progress
        self._bare = replace(plan, making=Making(), routes=(), name=group_name(plan.variants))
        self.header = self._header_before_any_trial(machine)
        self.sources = hash_sources(plan, self.model, feed, self._feed_of, functions)

    def _header_before_any_trial(self, machine: Machine) -> Header:
        plan, model, feed = self._bare, self.model, self._feed
        file = VariantRecord(
            plan.variants[0], model.format, model.precision, model.bytes, model.hashes, feed.describe_inputs(0)
        )
        group = GroupRecord(
            plan.name or "", plan.host_name, [file], feed.describe(), feed.count, feed.generated, False, []
        )
        return new_header(Plan((plan,)), machine, [group], {0: Entry(0, 0, self._default)}, [])

    def _priors(self) -> Priors:
        model, named = self.model, list(map(read_recipe, self.plan.making.precision))
        shapes = {tensor.name: shape for tensor, shape in zip(model.inputs, self._feed.shapes(0), strict=True)}
        share = convolution_share(read_graph(model, shapes).nodes)
        return Priors(model, share, self.header.machine, self._routes, self.goal, named)

    def carry_out(self, journal: Journal, resumed: bool) -> bool:
        """Run the search, and return whether Ctrl-C interrupted it."""
        request = journal.request
        memory: Memory = {}

        def report(doing: str, share: float) -> None:
            self._progress(doing, min((time.monotonic() - session.started) / session.budget, 1))

        def run(trial: Plan, folder: Path, watching: Progress) -> tuple[Path, bool]:
            return execute(trial, folder, self._functions, watching, print_link, memory)

        def save() -> None:
            journal.write(state_of(session, journal.state.handed_over))
            show_so_far(journal, *session.best_so_far(), self.header)

        with Maker(self.model, self._feed, False, report) as maker:
            first = Candidate(File(self.plan.variants[0], self.model.bytes), self._default)
            trials = Trials(self._bare, first, journal.home, run, report)
            session = Session(self.plan, trials, maker, self._feed, self._priors(), request.budget)
            session.progress, session.search.fix_shapes = report, self.fix_shapes
            try:
                if not resumed:
                    show_so_far(journal, *session.best_so_far(), self.header)
                session.begin(self._started, self._feed_of)
                if resumed:
                    restore(session, journal.state, journal.home)
                trials.save = save
                return self._search(session, journal)
            except store.CannotWrite as refusal:
                raise store.with_what_is_kept(refusal, journal.folder) from None
            except Refusal as refusal:
                if not resumed and (isinstance(refusal, NoRoute) or not any(each.row for each in trials.candidates)):
                    journal.discard()
                    raise
                kept = f"The finished trials are kept for: edgeproof tune --resume {journal.folder}"
                raise Refusal(refusal.problem, f"{refusal.fix} {kept}".strip()) from None

    def _search(self, session: Session, journal: Journal) -> bool:
        trial: Path | None
        interrupted = False
        try:
            trial, events = session.find(journal.request.settings.get("threads"))
        except KeyboardInterrupt:
            (trial, events), interrupted = session.best_so_far(), True
        except Refusal as refusal:
            trial, events = session.best_so_far()
            if isinstance(refusal, store.CannotWrite) or not (trial or isinstance(refusal, HostGone)):
                raise
            events.append(Noted(0, None, Note("search-failed", in_one_line(refusal))))
        if trial is None:
            show_so_far(journal, None, events, self.header)
        else:
            show_so_far(journal, *session.best_so_far(), self.header)
            hand_over(journal, trial, events, self.model, self._feed)
        return interrupted


def _largest_shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    """Return the shapes that hold every sample, by the inputs' names."""
    return {
        port.tensor.name: tuple(port.varying[k][1] if k in port.varying else size for k, size in enumerate(port.sizes))
        for port in feed.ports(0)
    }


def _read(path: Path, plan: GroupPlan) -> Model:
    model = read_model(path, plan.signature)
    require_signature([model], plan.signature)
    if model.compiled_for or not format_of(model).references():
        raise Refusal(
            f"{plan.variants[0]} is compiled, which leaves nothing to tune.", "Measure it with `edgeproof run`."
        )
    if set(plan.making.precision) - {"repaired"} and (refusal := why_not_convertible(model)):
        raise refusal
    return model


def _routes(plan: GroupPlan, model: Model, progress: Progress) -> tuple[Route, list[Route], Machine]:
    """Return the default route, on the model's own runtime; the routes to try; and the host's description."""
    first = replace(plan, threads=plan.threads[:1])
    named = route_selection.named_routes(first)
    for route in named:
        if route.device not in script.DEVICES.get(route.runtime, ()):
            known = [f"{runtime}:{device}" for runtime, devices in script.DEVICES.items() for device in devices]
            raise Refusal(
                f"`tune` does not search {route.runtime}:{route.device}.", f"Choose from: {listing(known, 12)}."
            )
        if model.format not in routes.runtimes()[route.runtime].formats:
            readers = " or ".join(name for name, _ in routes.tuned_routes(model.format))
            raise Refusal(f"{route.runtime} does not read {format_of(model).title} files.", f"Use --on {readers}.")
    with open_host(plan.host, named, progress) as host, refusing_if_lost(host):
        chosen = named or route_selection.default_routes(first, model, route_selection.HostInventory(host), [])
        machine = host.agent.describe()
    (default,) = routes.parse_route(routes.tuned_routes(model.format)[0][0], first.threads)
    default = replace(default, python=next((each.python for each in named if each.runtime == default.runtime), None))
    return default, [route for route in chosen if route.device in script.DEVICES.get(route.runtime, ())], machine
