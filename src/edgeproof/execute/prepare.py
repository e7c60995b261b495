"""Fetch, read and validate all that a plan names, so that a refusal comes before any work."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from edgeproof.analysis.naming import variant_labels
from edgeproof.errors import Refusal, in_one_line, listing
from edgeproof.execute import route_selection
from edgeproof.execute.generation.text import TextFeed, generates, require_fitting
from edgeproof.execute.group import Browsers, MadeVariant, PreparedGroup, unprepared
from edgeproof.execute.making import make_variants, own_route
from edgeproof.execute.stated import class_names
from edgeproof.execute.task_selection import require_limits_of
from edgeproof.formats.compiled import Compiled, Target, target_of, target_on, targets
from edgeproof.formats.description import Model
from edgeproof.formats.downloads.download import Fetched, fetch_model
from edgeproof.formats.read import read_model, require_signature
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.labels import Labels, read_labels
from edgeproof.inputs.labels.names import embedded_class_names
from edgeproof.inputs.saving import destinations
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import batch_axes
from edgeproof.inputs.streams import compared_steps
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.plugins import Function, UserFunction, load_function
from edgeproof.progress import Progress
from edgeproof.schema.plan import Checking, GroupPlan, Inputs, Plan, Route, VariantInputs
from edgeproof.schema.record import Candidate, GroupRecord, Skipped
from edgeproof.textfile import noting_encodings
from edgeproof.variants.sources import fetch_source


@dataclass(frozen=True)
class Assembly:
    """Join one model's variants with their samples and labels, and refuse the settings that do not fit them."""

    number: int
    plan: GroupPlan
    metric: UserFunction | None
    among_others: bool
    browsers: Browsers
    progress: Progress

    def group(
        self, sources: list[tuple[str, Fetched]], models: list[Model], feed_for: Callable[[list[Model]], Feed]
    ) -> PreparedGroup:
        plan, given = self.plan, [source for source, _ in sources]
        require_signature(models, plan.signature)
        compiled = self._prepare_compiled(given, models)
        if plan.checking.task and not self.among_others:
            require_limits_of(plan.checking.task, plan.checking.limits)
        with noting_encodings() as encodings:
            feed = feed_for(models)
            feed.sample(0)
            if isinstance(feed, TextFeed):
                labels = read_labels(Checking(), [], [])
            else:
                self._require_fitting(feed, models, given[0])
                labels = self._truth(feed, models, sources[0][1].source)
        if portion := plan.inputs.portion:
            if not (places := feed.indices_in(portion)):
                raise Refusal(f"--portion {portion} leaves none of the {feed.count} samples.", "Use fewer portions.")
            labels.kept = places
            feed.keep(places)
        if feed.stream:
            labels.kept = compared_steps(feed.kept)
            feed.keep(labels.kept)
        group = PreparedGroup(
            *(self.number, plan, sources, models, feed, labels, self.metric, self.among_others, self.browsers),
            notes=[*feed.notes, *encodings],
            compiled=compiled,
        )
        if feed.expected and feed.expected.lacking:
            message = f"No expected values were given for {listing(feed.expected.lacking)}; trusted kernels stand in."
            group.notes.append(Note("expected-partly", message))
        if plan.save_inputs:
            called = variant_labels(given, [model.precision for model in models])
            group.saved_inputs = destinations(plan.save_inputs, called)
        return group

    def _prepare_compiled(self, given: Sequence[str], models: list[Model]) -> dict[int, Compiled]:
        """Return the compiled variants by number, and complete their descriptions in `models`."""
        compiled = {}
        for variant, model in enumerate(models):
            if target := target_of(model):
                compiled[variant] = target.prepare(given[variant], model, models, self.progress)
                models[variant] = compiled[variant].model
        return compiled

    def _require_fitting(self, feed: Feed, models: list[Model], baseline: str) -> None:
        if feed.generated and (self.plan.checking.labels or self.plan.checking.expected):
            raise Refusal("Labels and expected outputs belong to your own samples.", "Give those with --inputs.")
        axes = (axis for k, model in enumerate(models) for axis in batch_axes(model.inputs, feed.shapes(k)))
        if self.plan.loads.batch and not self.among_others and all(axis is None for axis in axes):
            raise Refusal(
                f"--batch sweeps a dynamic batch size, and that of {baseline} is fixed.",
                "Export the model with a dynamic first axis, or measure throughput with --streams.",
            )

    def _truth(self, feed: Feed, models: list[Model], source: str) -> Labels:
        """Give the feed its expected outputs, and return the labels."""
        checking = self.plan.checking
        if checking.expected:
            feed.expected.take_from(checking.expected)
        feed.expected.settle(feed.count)
        names = list(map(feed.name, range(feed.count))) if checking.labels else []
        mapped = next((list(map(str, tensor.keys)) for tensor in models[0].outputs if tensor.keys), [])
        embedded = filter(None, (embedded_class_names(model.path) for model in models))
        known = mapped or next(embedded, [])
        if checking.labels and not known:  # They tell a label for each sample from a list of the classes.
            known = class_names(models[0], Shipped(source, self.progress))
        return read_labels(checking, names, known)


@dataclass
class Preparation:
    plan: Plan
    functions: Mapping[str, Function]
    progress: Progress
    inventory: route_selection.HostInventory
    browsers: Browsers
    groups: list[PreparedGroup] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    rows: int = 0

    def __post_init__(self) -> None:
        for number, group in enumerate(self.plan.groups):
            self.progress(f"Reading {group.name or 'the files'}", number / len(self.plan.groups))
            self._prepare(number, group)

    def records(self, host: str) -> list[GroupRecord]:
        prepared = {group.number: group.record(host) for group in self.groups}
        return [prepared.get(number) or unprepared(group.name, host) for number, group in enumerate(self.plan.groups)]

    def _prepare(self, number: int, plan: GroupPlan) -> None:
        preprocess, metric = (
            load_function(name, self.functions, plan.inputs.function_python)
            for name in (plan.inputs.preprocess, plan.checking.metric)
        )

        # Each file's own settings, in the order of `given`. A file that we make or add has those of its original.
        settings = [plan.variant_inputs.get(place, VariantInputs()) for place in range(len(plan.variants))]

        def feed(sources: Mapping[int, Fetched], models: list[Model], inputs: Inputs) -> Feed:
            shipped = [Shipped(each.source, self.progress) for each in sources.values()]
            shipped = [shipped[0] if given[k] in plan.recipes else own for k, own in zip(sources, shipped, strict=True)]
            if generates(plan, models[0]):
                if not self.plan.skips:
                    require_fitting(plan)
                return TextFeed(plan, models, inputs, shipped)
            return Feed(models, inputs, plan.seed, preprocess, shipped, [settings[place] for place in sources])

        named = route_selection.named_routes(plan)
        given, opened = list(plan.variants), [self._open(plan, source, named) for source in plan.variants]
        notes: list[Note] = []
        made: list[MadeVariant] = []
        if isinstance(opened[0], tuple):
            fetched, original = opened[0]
            try:
                feed_of = partial(feed, {0: fetched}, [original])
                plan, made, notes = make_variants(plan, original, feed_of, self.progress)
                settings += [settings[0]] * len(made)
                given += [each.path for each in made]
                opened += [each.why_not or self._open(plan, each.path, named) for each in made]
            except Refusal as refusal:
                opened[0] = self._excuse(refusal)
        own = len(given)
        replaced = self._add_twins(given, opened, named)
        settings += [settings[place] for place in replaced]
        usable = [(source, each) for source, each in zip(given, opened, strict=True) if isinstance(each, tuple)]
        group, reason = None, "Its baseline was skipped."
        if isinstance(opened[0], tuple):
            try:
                sources = [(source, fetched) for source, (fetched, _) in usable]
                models = [model for _, (_, model) in usable]
                places = {place: each[0] for place, each in enumerate(opened) if isinstance(each, tuple)}
                feed_for = partial(feed, places, inputs=plan.inputs)
                assembly = Assembly(number, plan, metric, self.plan.skips, self.browsers, self.progress)
                group = assembly.group(sources, models, feed_for)
                group.notes += notes + [note for each in (preprocess, metric) if each for note in each.notes]
                group.made = made
                self.groups.append(group)
            except Refusal as refusal:
                reason = self._excuse(refusal)
        if group and plan.candidates:
            for variant, route in plan.candidates:
                self._add_row(group, variant, route)
            return
        variant = 0
        for place, (source, each) in enumerate(zip(given, opened, strict=True)):
            if group is None or isinstance(each, str):
                failed = any(one.path == source and one.why_not and one.recipe.to for one in made)
                self.skipped.append(
                    Skipped(self.rows, number, source, each if isinstance(each, str) else reason, failed)
                )
                self.rows += 1
                continue
            for route in self._routes(group, variant, named):
                # A twin that we added takes its plain model's place on its own device, and nowhere else.
                if (place in replaced) if target_on(route) else place >= own:
                    continue
                self._add_row(group, variant, route)
            variant += 1

    def _routes(self, group: PreparedGroup, variant: int, named: list[Route]) -> list[Route]:
        """Return a variant's routes. A converted file takes the named ones that read it, or else its own."""
        model, plan = group.models[variant], group.plan
        if plan.converting or any(each.recipe.to for each in group.made):
            reading = [route for route in named if model.format in routes.runtimes()[route.runtime].formats]
            if reading or named or plan.converting:
                exact = [replace(own_route(model.format), threads=count) for count in plan.threads]
                return reading or exact
        return named or route_selection.default_routes(plan, model, self.inventory, group.notes)

    def _add_row(self, group: PreparedGroup, variant: int, route: Route) -> None:
        group.candidates[self.rows] = Candidate(group.number, variant, route, routes.device_of(route).accelerator)
        self.rows += 1

    def _add_twins(self, given: list[str], opened: list[tuple[Fetched, Model] | str], named: list[Route]) -> list[int]:
        """Add the compiled files that lie beside plain models, if their device is to run. Return the plain ones."""
        models = {place: each[1] for place, each in enumerate(opened) if isinstance(each, tuple)}
        replaced = []
        for target in targets().values():
            names = {place: name for place in models if (name := target.compiled_name(given[place]))}
            if not names or any(models[place].compiled_for for place in names) or not self._is_to_run(target, named):
                continue
            for place, name in names.items():
                with suppress(Refusal):
                    twin = read_model((fetched := fetch_model(name, self.progress)).path)
                    if twin.compiled_for and target.was_made_from(twin, models[place]):
                        given.append(name)
                        opened.append((fetched, twin))
                        replaced.append(place)
        return replaced

    def _is_to_run(self, target: Target, named: list[Route]) -> bool:
        if named or not target.route:
            return any(map(target.serves, named))
        runtime, _, device = target.route.partition(":")
        return device in self.inventory.accelerators(runtime)

    def _excuse(self, refusal: Refusal) -> str:
        """Return a refusal as the reason for a skip, or raise it if the plan allows no skips."""
        if not self.plan.skips:
            raise refusal
        return in_one_line(refusal)

    def _open(self, plan: GroupPlan, source: str, named: list[Route]) -> tuple[Fetched, Model] | str:
        """Fetch and read a model, or return the reason why it is skipped."""
        try:
            fetched = fetch_source(source, self.progress, plan.hashes.get(source))
            model = read_model(fetched.path, plan.signature)
            if target := target_of(model):
                has_route = any(target.name in routes.device_of(route).compiled for route in named)
                target.require_runnable(source, model, has_route)
        except Refusal as refusal:
            return self._excuse(refusal)
        return fetched, model
