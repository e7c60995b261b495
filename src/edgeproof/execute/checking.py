"""The pass that checks: every sample through every candidate and every reference, a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np

from edgeproof import routes
from edgeproof.analysis import closeness
from edgeproof.analysis.difference import Array, Outputs, differences, merge
from edgeproof.execute.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.execute.references import References
from edgeproof.inputs.adapt import dequantize
from edgeproof.inputs.nudge import decoy, is_signal, nudged
from edgeproof.models.diagnosis import FORMAT_NAMES
from edgeproof.plan import Route
from edgeproof.record import Checked, Compared, Observations, Opened
from edgeproof.result import Note, Placement
from edgeproof.worker.protocol import Message

KEPT_SAMPLES = 16
BATCH_BYTES = 32 * 2**20
LARGEST_BATCH = 128
FEWEST_PROBES, MOST_PROBES = 8, 128
AIMED_PROBES, MOST_AIMED_PROBES = 6, 400


@dataclass
class Batch:
    samples: list[int]
    # For each variant, the inputs of each sample.
    inputs: list[list[list[Array]]]
    more: bool
    # The agent's answers, by job key.
    replies: dict[str, Message] = field(default_factory=dict)

    @property
    def first(self) -> bool:
        return self.samples[0] == 0


class CheckPass:
    def __init__(self, context: Context) -> None:
        self.context, self.group = context, context.group
        self.references, self.comparer = References(context), Comparer(context)
        self.rng = np.random.default_rng(context.seed)
        self.spread = [Observations() for _ in self.group.models]
        self.aimed_probes = [0 for _ in self.group.models]

    def run(self) -> None:
        self._drop_unreadable()
        feed, start, size = self.group.feed, 0, KEPT_SAMPLES
        while start < feed.count and self.context.alive:
            samples = list(range(start, min(start + size, feed.count)))
            self._report(start)
            inputs = list(map(list, zip(*map(feed.sample, samples), strict=True)))
            batch = Batch(samples, inputs, more=samples[-1] + 1 < feed.count)
            self._check(batch)
            start, size = samples[-1] + 1, _next_size(batch)
        for variant, model in enumerate(self.group.models):
            for note in (*model.notes, *feed.clipping(variant)):
                self.context.note_variant(variant, note)
        self.context.writer.add(Checked(self.group.number))

    def _drop_unreadable(self) -> None:
        for row, candidate in self.context.alive.items():
            model_format, route = self.group.models[candidate.variant].format, candidate.route
            if model_format not in routes.runtimes()[route.runtime].formats:
                others = " or ".join(name for name, _ in routes.tuned_routes(model_format))
                message = f"{route.runtime} does not read {FORMAT_NAMES[model_format]} files; {others} does."
                self.context.fail(row, "unsupported", message)

    def _report(self, done: float) -> None:
        self.context.progress(f"Checking {self.group.name}", done / self.group.feed.count)

    def _check(self, batch: Batch) -> None:
        alive = self.context.alive
        variants = sorted({0, *(candidate.variant for candidate in alive.values())})
        probes = {variant: self._spread_probes(variant, batch) for variant in variants}
        jobs = [job for v in variants for job in self._reference_jobs(v, batch, probes[v])]
        for row, candidate in alive.items():
            calls = self._calls(candidate.variant, batch)
            if batch.first:  # The first sample twice more: after a reset, and then without one.
                calls += [{"inputs": batch.inputs[candidate.variant][0], "reset": reset} for reset in (True, False)]
            jobs.append(self._job(str(row), candidate.variant, candidate.route, calls) | {"placement": batch.first})
        self._send(jobs, batch)
        expected = {variant: self._settle_reference(variant, batch, probes[variant]) for variant in variants}
        if batch.first and expected[0]:
            self.comparer.choose_task(expected[0][-len(batch.samples)])
        for variant in variants:
            self._compare_variant(variant, batch, expected, probes[variant])

    def _compare_variant(
        self, variant: int, batch: Batch, expected: dict[int, list[Outputs] | None], probes: list[int]
    ) -> None:
        count, own, baseline = len(batch.samples), expected[variant], expected[0]
        rows = [row for row, candidate in self.context.alive.items() if candidate.variant == variant]
        compared = [seen for row in rows if (seen := self._compare_row(row, batch, own))]
        if own is None:
            return
        if variant and baseline:
            seen = self.comparer.against_baseline(variant, batch.samples, baseline[-count:], own[-count:])
            self.context.writer.add(Compared(self.group.number, "precision", variant, seen))
        spread = self._record_probes("rounding", variant, batch, probes, own[-count:])
        self.spread[variant] = merge([self.spread[variant], spread])
        if self.spread[variant].samples and self.aimed_probes[variant] < MOST_AIMED_PROBES:
            worst = {s for seen in compared for s in self.comparer.suspects(seen, self.spread[variant])}
            aimed = sorted(worst) * AIMED_PROBES
            self.aimed_probes[variant] += len(aimed)
            self._send(list(self._probe_jobs("rounding-aimed", variant, batch, aimed)), batch)
            self._record_probes("rounding-aimed", variant, batch, aimed, own[-count:])

    def _compare_row(self, row: int, batch: Batch, expected: list[Outputs] | None) -> Observations | None:
        reply, variant = batch.replies[str(row)], self.group.candidates[row].variant
        if reply["event"] == "failed":
            self.context.fail(row, reply["status"], reply["message"])
            return None
        found = self._outputs(variant, reply)
        if batch.first:
            *found, after_reset, without_reset = found
            self._open(row, reply, found[-len(batch.samples) :])
            self._note_state(row, found[-len(batch.samples)], after_reset, without_reset)
        seen = self.comparer.same_file(variant, batch.samples, expected, found)
        self.context.writer.add(Compared(self.group.number, "runtime", row, seen))
        return seen

    def _open(self, row: int, reply: Message, outputs: list[Outputs]) -> None:
        self.context.peak_bytes[row] = reply["peak_bytes"]
        precision = "+".join(reply["placement"].get("kernels", ())) or None
        placement = msgspec.convert(reply["placement"] | {"precision": precision}, Placement)
        place = self.context.writer.add_outputs(row, outputs)
        self.context.writer.add(Opened(row, reply["runtime"], reply["python"], placement, place))

    def _note_state(self, row: int, first: Outputs, after_reset: Outputs, without_reset: Outputs) -> None:
        variant = self.group.candidates[row].variant
        model, tolerances = self.group.models[variant], self.comparer.tolerances(variant)

        def same(other: Outputs) -> bool:
            return all(each.close[0] for each in differences([first], [other], tolerances).values())

        if not same(after_reset):
            self.context.note(row, Note("not-repeatable", "The same input gave different outputs, even after a reset."))
        elif model.stateful or not same(without_reset):
            message = "The model keeps state between calls. It was reset before each check, but not while timed."
            self.context.note(row, Note("hidden-state", message))

    def _job(self, key: str, variant: int, route: Route, calls: list[Message]) -> Message:
        return self.group.job(f"{self.group.number}/{key}", variant, route) | {"calls": calls}

    def _calls(self, variant: int, batch: Batch) -> list[Message]:
        inputs = batch.inputs[variant]
        if self.group.feed.count == 1:
            inputs = [decoy(inputs[0], self.group.models[variant].inputs), *inputs]
        return [{"inputs": each, "reset": True} for each in inputs]

    def _send(self, jobs: list[Message], batch: Batch) -> None:
        for done, reply in enumerate(self.context.host.request("check", jobs=jobs, more=batch.more), 1):
            batch.replies[reply["key"].partition("/")[2]] = reply
            self._report(batch.samples[0] + len(batch.samples) * done / len(jobs))

    def _outputs(self, variant: int, reply: Message) -> list[Outputs]:
        tensors = self.group.models[variant].outputs
        return [{t.name: dequantize(v, t) for t, v in zip(tensors, call, strict=True)} for call in reply["outputs"]]

    def _reference_jobs(self, variant: int, batch: Batch, probes: list[int]) -> Iterator[Message]:
        if route := self.references.route(variant):
            yield self._job(f"reference {variant} {route}", variant, route, self._calls(variant, batch))
            yield from self._probe_jobs("rounding", variant, batch, probes)

    def _settle_reference(self, variant: int, batch: Batch, probes: list[int]) -> list[Outputs] | None:
        outputs = None
        while outputs is None and (route := self.references.route(variant)):
            reply = batch.replies[f"reference {variant} {route}"]
            if reply["event"] == "failed":
                self.references.failed(variant, reply["message"], for_good=not batch.first)
                self._send(list(self._reference_jobs(variant, batch, probes)), batch)
            else:
                outputs = self._outputs(variant, reply)
        if batch.first:
            self.references.record(variant)
        return outputs

    def _spread_probes(self, variant: int, batch: Batch) -> list[int]:
        """The samples on which to measure a quantized model's rounding noise."""
        model, count = self.group.models[variant], self.group.feed.count
        if closeness.coarsest(model.precision) != "int" or not any(map(is_signal, model.inputs)):
            return []
        stride = math.ceil(count / MOST_PROBES)
        return [sample for sample in batch.samples if sample % stride == 0] * math.ceil(FEWEST_PROBES / count)

    def _probe_jobs(self, kind: str, variant: int, batch: Batch, probes: list[int]) -> Iterator[Message]:
        route, tensors = self.references.route(variant), self.group.models[variant].inputs
        if route and probes:
            inputs = (nudged(batch.inputs[variant][s - batch.samples[0]], tensors, self.rng) for s in probes)
            calls = [{"inputs": each, "reset": True} for each in inputs]
            yield self._job(f"{kind} {variant} {route}", variant, route, calls)

    def _record_probes(
        self,
        kind: Literal["rounding", "rounding-aimed"],
        variant: int,
        batch: Batch,
        probes: list[int],
        expected: list[Outputs],
    ) -> Observations:
        reply = batch.replies.get(f"{kind} {variant} {self.references.route(variant)}")
        if reply is None or reply["event"] == "failed":
            return Observations()
        unmoved = [expected[sample - batch.samples[0]] for sample in probes]
        seen = Observations(
            probes, differences(unmoved, self._outputs(variant, reply), self.comparer.tolerances(variant))
        )
        self.context.writer.add(Compared(self.group.number, kind, variant, seen))
        return seen


def _next_size(batch: Batch) -> int:
    """As many samples as keep a batch's tensors within a fixed amount of memory."""
    inputs = (value for variant in batch.inputs for sample in variant for value in sample)
    outputs = (value for reply in batch.replies.values() for call in reply.get("outputs", ()) for value in call)
    each = sum(value.nbytes for values in (inputs, outputs) for value in values) / len(batch.samples)
    return max(2, min(LARGEST_BATCH, int(BATCH_BYTES / max(each, 1))))
