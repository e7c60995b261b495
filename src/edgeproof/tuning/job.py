"""Carries out a search, new or resumed, and keeps its folder up to date after every step."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal, in_one_line, listing
from edgeproof.execute import route_selection
from edgeproof.execute.generation.text import CHECK_TOKENS, TextFeed, generates, require_fitting
from edgeproof.execute.group import new_header, print_link
from edgeproof.execute.making import (
    JUDGING,
    calibration_feed,
    largest_shapes,
    own_route,
    require_runtimes,
    wanted_formats,
    workshop_for,
)
from edgeproof.execute.run import execute
from edgeproof.formats.base import format_named, format_of, formats
from edgeproof.formats.description import Model
from edgeproof.formats.read import read_graph, read_model, require_signature
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.inputs.feed import Feed, Memory
from edgeproof.inputs.shipped import Shipped
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.plugins import Function, load_function
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.plan import GroupPlan, Inputs, Making, Plan, Route
from edgeproof.schema.record import Candidate as Entry
from edgeproof.schema.record import GroupRecord, Header, Noted, VariantRecord
from edgeproof.schema.values import read_recipe
from edgeproof.tuning import script
from edgeproof.tuning.candidates import Candidate, File
from edgeproof.tuning.handover import hand_over, show_so_far
from edgeproof.tuning.journal import Journal, hash_sources
from edgeproof.tuning.priors import Priors, convolution_share
from edgeproof.tuning.resuming import restore, state_of
from edgeproof.tuning.session import NoRoute, Session
from edgeproof.tuning.trials import HostGone, Trials
from edgeproof.variants.conversion import FIXED
from edgeproof.variants.converter import NotMade
from edgeproof.variants.maker import why_not_convertible
from edgeproof.variants.sources import fetch_source
from edgeproof.variants.workshop import Workshop
from edgeproof.worker.messages import Machine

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
        self._formats = _formats(plan, self.model)
        shipped = Shipped(fetched.source, progress)

        def feed_for(models: list[Model], inputs: Inputs) -> Feed:
            if generates(plan, self.model):
                return TextFeed(plan, models, inputs, [shipped] * len(models))
            return Feed(models, inputs, plan.seed, preprocess, [shipped] * len(models))

        if generates(plan, self.model):
            require_fitting(plan)
            # The search and the confirmation each get as many as a run.
            plan = replace(plan, inputs=replace(plan.inputs, check_tokens=plan.inputs.check_tokens or 2 * CHECK_TOKENS))

        self._feed_for, self._feed_of = feed_for, partial(feed_for, [self.model])
        if (feed := self._feed_of(plan.inputs)).has_video and plan.inputs.frames is None:
            plan = replace(plan, inputs=replace(plan.inputs, frames=FRAMES))
            feed = self._feed_of(plan.inputs)
        if (fix_shapes or set(self._formats) & set(FIXED)) and feed.shapes_vary:
            plan = replace(plan, inputs=replace(plan.inputs, shapes=largest_shapes(feed)))
            feed = self._feed_of(plan.inputs)
        if feed.generated and any(read_recipe(text).calibrated for text in plan.making.precision):
            calibration_feed(plan, feed, self._feed_of, None if plan.making.calibration else JUDGING)
        self._default, self._routes, machine = _routes(plan, self.model, self._formats, progress)
        if goal == "throughput" and feed.generates:
            raise Refusal("A language model is tuned for one sequence at a time.", "Leave out --goal throughput.")
        if goal != "throughput" and (streamed := [route for route in self._routes if route.streams > 1]):
            raise Refusal(
                f"{streamed[0]} has streams, which make no inference quicker.",
                "Add --goal throughput, or leave them out.",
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

    def _priors(self, maker: Workshop) -> Priors:
        try:
            model, named = maker.onnx()[0], list(map(read_recipe, self.plan.making.precision))
        except NotMade as reason:
            raise NoRoute(
                f"{self.plan.variants[0]} cannot be exported. {reason}", "Export it to ONNX yourself."
            ) from None
        if self._feed.generates:
            return Priors(model, 0, self.header.machine, self._routes, self.goal, named, self._formats, generates=True)
        shapes = {tensor.name: shape for tensor, shape in zip(model.inputs, self._feed.shapes(0), strict=True)}
        share = convolution_share(read_graph(model, shapes).nodes)
        return Priors(model, share, self.header.machine, self._routes, self.goal, named, self._formats)

    def carry_out(self, journal: Journal, resumed: bool) -> bool:
        """Run the search, and return whether Ctrl-C interrupted it."""
        request = journal.request
        memory: Memory = {}
        priors: Priors | None = None

        def report(doing: str, share: float) -> None:
            self._progress(doing, min((time.monotonic() - session.started) / session.budget, 1) if priors else 0)

        def run(trial: Plan, folder: Path, watching: Progress) -> tuple[Path, bool]:
            return execute(trial, folder, self._functions, watching, print_link, memory)

        def save() -> None:
            journal.write(state_of(session, journal.state.handed_over))
            show_so_far(journal, *session.best_so_far(), self.header)

        with workshop_for(self.plan, self.model, self._feed, False, report) as maker:
            try:
                priors = self._priors(maker)
            except Refusal:
                if not resumed:
                    journal.discard()
                raise
            first = Candidate(File(self.plan.variants[0], self.model.bytes), self._default)
            trials = Trials(self._bare, first, journal.home, run, report)
            session = Session(self.plan, trials, maker, self._feed, priors, request.budget)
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
            hand_over(journal, trial, events, self.model, partial(self._feed_for, inputs=self.plan.inputs))
        return interrupted


def _formats(plan: GroupPlan, model: Model) -> tuple[str, ...]:
    """Return the formats that the winner may have, as a recipe names them: "" is the source's own."""
    found = wanted_formats(plan, model, for_routes=True)
    if devices := [word for word in found if word not in formats().known]:
        raise Refusal(f"`tune` does not search {devices[0]}.", f"Use `edgeproof convert --to {devices[0]}`.")
    require_runtimes([each for each in found if each != model.format])
    return tuple("" if each == model.format else each for each in found) or ("",)


def _read(path: Path, plan: GroupPlan) -> Model:
    model = read_model(path, plan.signature)
    require_signature([model], plan.signature)
    if model.compiled_for or not format_of(model).references():
        raise Refusal(
            f"{plan.variants[0]} is compiled, which leaves nothing to tune.", "Measure it with `edgeproof run`."
        )
    if (
        set(plan.making.precision) - {"repaired"}
        and model.format != "torch"
        and (refusal := why_not_convertible(model))
    ):
        raise refusal
    return model


def _routes(
    plan: GroupPlan, model: Model, targets: Sequence[str], progress: Progress
) -> tuple[Route, list[Route], Machine]:
    """Return the default route, on the model's own runtime; the routes to try; and the host's description."""
    first = replace(plan, threads=plan.threads[:1])
    named = route_selection.named_routes(first)
    wanted = [each or model.format for each in targets]
    for route in named:
        if route.device not in script.DEVICES.get(route.runtime, ()) and route.runtime != "torch":
            known = [f"{runtime}:{device}" for runtime, devices in script.DEVICES.items() for device in devices]
            raise Refusal(
                f"`tune` does not search {route.runtime}:{route.device}.", f"Choose from: {listing(known, 12)}."
            )
        if not {model.format, *wanted} & set(routes.runtimes()[route.runtime].formats):
            readers = " or ".join(name for name, _ in routes.tuned_routes(wanted[0]))
            raise Refusal(
                f"{route.runtime} does not read {format_named(wanted[0]).title} files.", f"Use --on {readers}."
            )
    with open_host(plan.host, named, progress) as host, refusing_if_lost(host):
        inventory, chosen = route_selection.HostInventory(host), list(named)
        for each in wanted:
            if not any(each in routes.runtimes()[route.runtime].formats for route in named):
                found = route_selection.default_routes(first, replace(model, format=each), inventory, [])
                # Whoever asks for a format will run it on its own runtime.
                chosen += [
                    r for r in found if each == model.format or r.runtime == own_route(each).runtime or each == "onnx"
                ]
        machine = host.agent.describe()
    (default,) = routes.parse_route(routes.tuned_routes(model.format)[0][0], first.threads)
    default = replace(default, python=next((each.python for each in named if each.runtime == default.runtime), None))
    return (
        default,
        [
            route
            for k, route in enumerate(chosen)
            if route not in chosen[:k] and route.device in script.DEVICES.get(route.runtime, ())
        ],
        machine,
    )
