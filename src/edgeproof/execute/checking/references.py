"""Each variant's reference: which kernels give it, and how far rounding and random operators move it."""

import math
from pathlib import Path
from typing import Literal

import numpy as np

from edgeproof.checks import values
from edgeproof.checks.comparison import Comparison
from edgeproof.checks.rules import far_beyond_noise
from edgeproof.checks.values import Outputs, merge
from edgeproof.errors import listing
from edgeproof.execute.batch import Batch
from edgeproof.execute.checking.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.formats.base import format_of
from edgeproof.formats.compiled import targets
from edgeproof.formats.description import Model
from edgeproof.inputs.generated import is_signal, nudged
from edgeproof.notes import Note
from edgeproof.schema.plan import Route
from edgeproof.schema.record import Compared, Observations, Randomized, Referenced, Tasked

# A quantized model's own rounding noise: how far trusted kernels move when their input is nudged.

FEWEST_PROBES, MOST_PROBES = 8, 128
AIMED_PROBES, MOST_AIMED_PROBES = 6, 400
REPEATS = 3

Kind = Literal["rounding", "rounding-aimed"]


class RoundingProbes:
    """Measure one variant's rounding noise."""

    def __init__(self, context: Context, comparer: Comparer, variant: int) -> None:
        self._context, self._comparer, self._variant = context, comparer, variant
        self._model = context.group.models[variant]
        self._rng = np.random.default_rng([context.group.plan.seed, variant])
        self._spread, self._aimed = Observations(), 0
        # Rounding builds up along a stream, so its one probe is the whole stream again, nudged.
        self._streamed = context.group.feed.stream is not None
        self._on_demand = context.group.plan.timing.survey and not self._streamed

    def queue(self, batch: Batch, route: Route) -> None:
        """Queue the evenly spread probes. A survey probes only once a candidate turns out to need it."""
        if not self._on_demand:
            self._queue("rounding", batch, route, self._spread_samples(batch))

    def record(self, batch: Batch, route: Route, expected: list[Outputs], candidates: list[Observations]) -> None:
        """Record the probes that were spread evenly, and then probe where the candidates differ most."""
        if self._on_demand and any(map(self._suspects, candidates)):
            self._queue("rounding", batch, route, self._spread_samples(batch))
            batch.send(f"Checking {self._context.group.name}")
        seen = self._record("rounding", batch, route, self._spread_samples(batch), expected)
        self._spread = merge([self._spread, seen])
        if self._streamed:
            return
        if batch.first and seen.samples and any(map(self._task_in_doubt, candidates)):
            again = self._spread_samples(batch) * REPEATS
            self._probe_now("rounding", batch, route, again, expected)
        if self._spread.samples and self._aimed < MOST_AIMED_PROBES:
            aimed = sorted({sample for each in candidates for sample in self._suspects(each)}) * AIMED_PROBES
            self._aimed += len(aimed)
            self._probe_now("rounding-aimed", batch, route, aimed, expected)

    def _probe_now(self, kind: Kind, batch: Batch, route: Route, samples: list[int], expected: list[Outputs]) -> None:
        self._queue(kind, batch, route, samples)
        group = self._context.group
        batch.send(f"Checking {group.name}", (batch.samples[-1] + 1) / group.feed.count, 0)
        self._record(kind, batch, route, samples, expected)

    def _task_in_doubt(self, seen: Observations) -> bool:
        """Return whether a task's metric misses its limit on so few samples that they need more probes.

        A few samples hold few boxes or keypoints, and one probe of each then tells little about their noise.
        """
        group, task = self._context.group, self._comparer.tasks[self._variant]
        if not task.jumps or group.feed.count > len(seen.samples):
            return False
        tasked = Tasked(group.number, self._variant, task.name, task.outputs, task.jumps)
        check = Comparison(seen, tasked, group.plan.checking, "").runtime(self._spread, Observations(), "int")
        return check.verdict != "pass" and bool(check.missed)

    def _spread_samples(self, batch: Batch) -> list[int]:
        count = self._context.group.feed.count
        if values.coarsest(self._model.precision) != "int" or not any(map(is_signal, self._model.inputs)):
            return []
        if self._streamed:
            return batch.samples
        stride = math.ceil(count / MOST_PROBES)
        return [sample for sample in batch.samples if sample % stride == 0] * math.ceil(FEWEST_PROBES / count)

    def _suspects(self, seen: Observations) -> list[int]:
        worst: list[int] = []
        for name, difference in seen.outputs.items():
            rounding = values.rounding_noise(name, seen.samples, self._spread, Observations())
            doubtful = ("fail",) if self._comparer.jumps(self._variant, name) else ("fail", "unchecked")
            if values.judge_same_file(difference, "int", rounding)[0] in doubtful:
                ranked = sorted(zip(difference.noise, seen.samples, strict=True), reverse=True)
                worst += [sample for noise, sample in ranked[: max(3, len(ranked) // 16)] if noise]
        return worst

    def _queue(self, kind: str, batch: Batch, route: Route, samples: list[int]) -> None:
        if samples:
            inputs = [nudged(each, self._model.inputs, self._rng) for each in batch.inputs(self._variant, samples)]
            batch.stream(batch.queue(f"{kind} {self._variant} {route}", self._variant, route, inputs), self._variant)

    def _record(
        self, kind: Kind, batch: Batch, route: Route, samples: list[int], expected: list[Outputs]
    ) -> Observations:
        moved = batch.outputs(f"{kind} {self._variant} {route}")
        if moved is None:
            return Observations()
        unmoved = [expected[sample - batch.samples[0]] for sample in samples]
        seen = self._comparer.observe(self._variant, batch, samples, unmoved, moved, with_metric=False)
        self._context.writer.add(Compared(self._context.group.number, kind, self._variant, seen))
        return seen


# Which kernels give each variant's reference: the trusted ones or, where they cannot, the next best.

# Above this, a survey cannot wait for LiteRT's reference kernels.
SURVEYED_MACS = 1e9


class References:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._choices = [format_of(model).references() for model in context.group.models]
        self._first_failure: dict[int, str] = {}
        self._optimized: set[int] = set()
        self._sped_up: list[Route] = []
        group = context.group
        for variant, model in enumerate(group.models):
            plain = group.plain(variant)
            if group.plan.trial == "timing" or not group.has_references(variant):
                self._choices[variant].clear()
            elif not group.plan.timing.survey:
                self._speed_up(variant, plain or model)
            elif format_of(model).slow_reference and ((plain or model).macs or 0) > SURVEYED_MACS:
                self._choose_optimized(variant)
            if model.compiled_for and self._choices[variant] and not plain:
                self._choices[variant].clear()
                self._first_failure[variant] = (
                    "A compiled file is checked against the plain model that it was made from. "
                    "Give that too, or put it beside this one under the name that it had."
                )

    def _speed_up(self, variant: int, model: Model) -> None:
        group = self._context.group
        inferences, on_trial = 2 * group.feed.count + FEWEST_PROBES, [each.route for each in group.candidates.values()]
        for target in targets().values():
            if faster := target.faster_reference(model, inferences, on_trial):
                self._choices[variant].insert(0, faster)
                self._sped_up.append(faster.route)

    def _choose_optimized(self, variant: int) -> None:
        """Use optimized kernels as the reference, preferring those that are not themselves on trial."""
        alive = self._context.alive.values()
        on_trial = {(each.route.runtime, each.route.device) for each in alive if each.variant == variant}
        optimized = self._choices[variant][1:]
        self._choices[variant] = sorted(optimized, key=lambda each: (each.route.runtime, each.route.device) in on_trial)
        self._optimized.add(variant)

    def route(self, variant: int) -> Route | None:
        return self._choices[variant][0].route if self._choices[variant] else None

    def failed(self, variant: int, message: str, for_good: bool) -> None:
        """Move on to the next best. One variant's reference never mixes kernels, hence `for_good`."""
        route, kernels = self._choices[variant].pop(0)
        if route in self._sped_up:  # The next are the same kernels, only slower.
            return
        name = Path(self._context.group.models[variant].path).name
        self._first_failure.setdefault(variant, f"{kernels} could not run {name}. {message}")
        if for_good:
            self._choices[variant].clear()
            self.record(variant)

    def record(self, variant: int) -> None:
        group = self._context.group
        route, kernels = self._choices[variant][0] if self._choices[variant] else (None, "nothing")
        if route:
            model = group.model_on(variant, route)
            fixed = self._context.fixed_noise.copy_of(model)
            copy = self._context.reference_files.copy_for(fixed or model, route)
            if changes := [*(copy.changes if copy else []), *(["fixed noise"] if fixed else [])]:
                kernels += f", with {' and '.join(changes)}"
        failure = self._first_failure.get(variant)
        trusted = not failure and variant not in self._optimized
        self._context.writer.add(Referenced(group.number, variant, route, kernels, trusted))
        if route and variant in self._optimized:
            message = (
                f"Above 1 GMAC, a survey checks a TFLite file against a second set of optimized kernels ({kernels}), "
                "not the slow reference ones. --thorough uses those."
            )
            self._context.note_variant(variant, Note("optimized-reference", message))
        if failure:
            outcome = f"The reference is {kernels}." if route else "There is no reference."
            self._context.note_variant(variant, Note("reference-fallback", f"{outcome} {failure}"))


# What the checks add for a model with random operators: a measure of its noise, and inferences of the real file.

FEWEST_DRAWS = 32
FEWEST_REAL_CALLS = 4


class RandomProbes:
    """Measure the noise of one variant that has random operators."""

    def __init__(self, context: Context, comparer: Comparer, variant: int) -> None:
        self._context, self._comparer, self._variant = context, comparer, variant
        group = context.group
        found = [context.fixed_noise.operators(model) for model in group.models]
        streams = [each.streams if each else () for each in found]
        self._types = own.types if (own := found[variant]) else []
        self.fixed = bool(streams[variant])
        self._like_baseline = self.fixed and streams[variant] == streams[0]
        # Whether some comparison with this variant's reference has other noise on its other side.
        self._is_yardstick = not self.fixed or (
            variant == 0 and (bool(group.feed.expected) or any(each != streams[0] for each in streams))
        )
        self._draws = Observations()

    def announce(self) -> None:
        context, operators = self._context, listing(self._types)
        context.writer.add(
            Randomized(context.group.number, self._variant, self._types, self.fixed, self._like_baseline)
        )
        if self.fixed:
            message = (
                f"The model draws random numbers ({operators}), so the checks ran a copy with fixed noise on both "
                "sides. The file itself is what is timed, and was checked only for gross faults, on the first samples."
            )
        else:
            message = f"The model draws random numbers ({operators}), so one input can give different outputs."
        context.note_variant(self._variant, Note("random-operator", message))

    def measure(self, batch: Batch, route: Route, expected: list[Outputs]) -> None:
        """Record how far the reference differs from itself, where a verdict may rest on that."""
        if self._is_yardstick:
            self._draw(batch, route, expected, FEWEST_DRAWS if batch.first else 1)

    def real_samples(self, batch: Batch) -> list[int]:
        """Return the samples on which a candidate runs the real file."""
        return batch.samples * math.ceil(FEWEST_REAL_CALLS / len(batch.samples))

    def real_faults(
        self, batch: Batch, route: Route | None, trusted: list[Outputs] | None, real: list[Outputs], fixed: Observations
    ) -> list[Note]:
        """Return what is wrong with a candidate's outputs of the real file. `fixed` is how it did on the copy."""
        samples = self.real_samples(batch)
        expected = trusted and [trusted[sample - batch.samples[0]] for sample in samples]
        faults = self._comparer.faults(self._variant, batch, expected, real)
        if faults or not (route and trusted and expected and fixed.outputs):
            return faults
        seen = self._comparer.observe(self._variant, batch, samples, expected, real, with_metric=False)
        far: list[str] = []
        for fewest in (1, FEWEST_DRAWS):  # One draw of each sample clears most candidates.
            if len(self._draws.samples) < fewest:
                self._draw(batch, route, trusted, fewest)
            if not (far := far_beyond_noise(seen, self._draws, fixed)):
                return []
        message = (
            f"With the runtime's own {listing(self._types)}, the values of {listing(far)} are far further off than "
            "the model's noise explains."
        )
        return [Note("random-operator-differs", message)]

    def _draw(self, batch: Batch, route: Route, expected: list[Outputs], fewest: int) -> None:
        group, key = self._context.group, f"redrawn {self._variant} {route}"
        samples = batch.samples * math.ceil(fewest / len(batch.samples))
        # One more inference first, or a seeded operator would repeat the reference's numbers.
        batch.queue(key, self._variant, route, batch.inputs(self._variant, [samples[0], *samples]), real_noise=True)
        batch.send(f"Checking {group.name}", (batch.samples[-1] + 1) / group.feed.count, 0)
        if drawn := batch.outputs(key):
            first = [expected[sample - batch.samples[0]] for sample in samples]
            seen = self._comparer.observe(self._variant, batch, samples, first, drawn[1:], with_metric=False)
            seen = Observations(samples, seen.outputs)
            self._draws = merge([self._draws, seen])
            self._context.writer.add(Compared(group.number, "redrawn", self._variant, seen))
