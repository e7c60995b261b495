"""Measures a quantized model's own rounding noise: how far trusted kernels move when their input is nudged."""

import math
from typing import Literal

import numpy as np

from edgeproof.analysis.agreement import closeness
from edgeproof.analysis.agreement.difference import Outputs, merge
from edgeproof.analysis.agreement.judging import Comparison
from edgeproof.execute.batch import Batch
from edgeproof.execute.checks.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.inputs.nudge import is_signal, nudged
from edgeproof.plan import Route
from edgeproof.record import Compared, Observations, Tasked

FEWEST_PROBES, MOST_PROBES = 8, 128
AIMED_PROBES, MOST_AIMED_PROBES = 6, 400
REPEATS = 3

Kind = Literal["rounding", "rounding-aimed"]


class RoundingProbes:
    """For one variant."""

    def __init__(self, context: Context, comparer: Comparer, variant: int) -> None:
        self._context, self._comparer, self._variant = context, comparer, variant
        self._model = context.group.models[variant]
        self._rng = np.random.default_rng([context.group.plan.seed, variant])
        self._spread, self._aimed = Observations(), 0

    def queue(self, batch: Batch, route: Route) -> None:
        """A survey probes only once a candidate turns out to need it."""
        if not self._context.group.plan.timing.survey:
            self._queue("rounding", batch, route, self._spread_samples(batch))

    def record(self, batch: Batch, route: Route, expected: list[Outputs], candidates: list[Observations]) -> None:
        """Record the probes that were spread evenly, and then probe where the candidates differ most."""
        if self._context.group.plan.timing.survey and any(map(self._suspects, candidates)):
            self._queue("rounding", batch, route, self._spread_samples(batch))
            batch.send(f"Checking {self._context.group.name}")
        seen = self._record("rounding", batch, route, self._spread_samples(batch), expected)
        self._spread = merge([self._spread, seen])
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
        """A few samples hold few boxes or joints, and one probe of each then tells little about their noise."""
        group, task = self._context.group, self._comparer.tasks[self._variant]
        if not task.jumps or group.feed.count > len(seen.samples):
            return False
        tasked = Tasked(group.number, self._variant, task.name, task.outputs, task.jumps)
        check = Comparison(seen, tasked, group.plan.checking, "").runtime(self._spread, Observations(), "int")
        return check.verdict != "pass" and bool(check.missed)

    def _spread_samples(self, batch: Batch) -> list[int]:
        count = self._context.group.feed.count
        if closeness.coarsest(self._model.precision) != "int" or not any(map(is_signal, self._model.inputs)):
            return []
        stride = math.ceil(count / MOST_PROBES)
        return [sample for sample in batch.samples if sample % stride == 0] * math.ceil(FEWEST_PROBES / count)

    def _suspects(self, seen: Observations) -> list[int]:
        worst: list[int] = []
        for name, difference in seen.outputs.items():
            rounding = closeness.rounding_noise(name, seen.samples, self._spread, Observations())
            doubtful = ("fail",) if self._comparer.jumps(self._variant, name) else ("fail", "unchecked")
            if closeness.judge_same_file(difference, "int", rounding)[0] in doubtful:
                ranked = sorted(zip(difference.noise, seen.samples, strict=True), reverse=True)
                worst += [sample for noise, sample in ranked[: max(3, len(ranked) // 16)] if noise]
        return worst

    def _queue(self, kind: str, batch: Batch, route: Route, samples: list[int]) -> None:
        if samples:
            inputs = [nudged(each, self._model.inputs, self._rng) for each in batch.inputs(self._variant, samples)]
            batch.queue(f"{kind} {self._variant} {route}", self._variant, route, inputs)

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
