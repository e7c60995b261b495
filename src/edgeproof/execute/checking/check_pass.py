"""The check pass: run every sample through every candidate and every reference, a batch at a time."""

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from edgeproof.checks import values
from edgeproof.checks.comparison import SAME_PRECISION_DB
from edgeproof.checks.cost import ALLOWED_DROP
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.values import Array, Outputs, Tolerance, differences
from edgeproof.checks.verdict import Judgement, judge_row
from edgeproof.errors import suggest
from edgeproof.execute.batch import Batch
from edgeproof.execute.checking.answers import AnswerLog, answer_log
from edgeproof.execute.checking.by_shape import ByShape
from edgeproof.execute.checking.comparing import Comparer
from edgeproof.execute.checking.gallery import Gallery
from edgeproof.execute.checking.likelier_preprocessing import suggest_preprocessing
from edgeproof.execute.checking.references import RandomProbes, References, RoundingProbes
from edgeproof.execute.checking.timed_samples import TimedSamples
from edgeproof.execute.context import Context
from edgeproof.execute.group import PreparedGroup
from edgeproof.execute.placement import counted, declined_in, placement_of, runtime_of, why_idle
from edgeproof.formats.base import format_of
from edgeproof.formats.compiled import targets
from edgeproof.formats.description import Model
from edgeproof.inputs.generated import decoy
from edgeproof.inputs.streams import Stream
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.schema.plan import Route
from edgeproof.schema.record import Checked, Compared, Observations, Opened, Stepped
from edgeproof.worker.messages import OutputsEvent

FORCED = "forceCpuNodeNames"


def drop_unfit(context: Context) -> None:
    """Mark as unsupported the candidates that cannot run as they were asked for, before any process starts."""
    group = context.group
    for place, reason in group.plan.ruled_out.items():
        context.fail(list(group.candidates)[place], "unsupported", reason)
    for row, candidate in context.alive.items():
        variant, route = candidate.variant, candidate.route
        if why := _why_unreadable(group.models[variant], route) or _unknown_node(group, variant, route):
            context.fail(row, "unsupported", why)


def _why_unreadable(model: Model, route: Route) -> str | None:
    if model.format not in routes.runtimes()[route.runtime].formats:
        others = " or ".join(name for name, _ in routes.tuned_routes(model.format))
        return (
            f"{route.runtime} does not read {format_of(model).title} files; {others} does."
            if others
            else f"{route.runtime} does not read {format_of(model).title} files."
        )
    if (target := model.compiled_for) and target not in routes.device_of(route).compiled:
        return f"The file is compiled for an {target}, which this route cannot run. {targets()[target].fix}"
    return None


def _unknown_node(group: PreparedGroup, variant: int, route: Route) -> str | None:
    """Return a message if the route forces a node onto the CPU that the file does not have.

    ONNX Runtime ignores a name that it does not know, and the row would then not be what its route says.
    """
    if FORCED not in route.options:
        return None
    names = [node.name for node in group.nodes(variant) if node.name]
    # A node that the runtime fuses or copies gets its first one's name, with an ending.
    derived = tuple(name + ending for name in names for ending in ("/", "_token_"))
    for wanted in route.options[FORCED].split("+"):
        if wanted not in names and not wanted.startswith(derived):
            fix = suggest(wanted, names, 8) if names else "Its nodes have no names."
            return f"{FORCED} names {wanted!r}, but the file has no such node. {fix}"
    return None


def given_outputs(
    batch: Batch, trusted: list[Outputs] | None, from_dpu: list[Outputs] | None, tolerances: Mapping[str, Tolerance]
) -> list[Outputs] | None:
    """Return the user's expected outputs, which replace the baseline's reference, or None if there are none.

    Trusted kernels fill in what the user did not give. A DPU's outputs lend only their shapes.
    """
    feed = batch.context.group.feed
    if not feed.expected or (made := trusted or (None if feed.expected.lacking else from_dpu)) is None:
        return None
    decoys, computed = made[: -len(batch.samples)], made[-len(batch.samples) :]
    given: list[Outputs] = list(map(feed.expected.outputs, (feed.kept[sample] for sample in batch.samples), computed))
    gaps = differences(given, computed, tolerances).values()
    snr = min((values.snr_db(gap) for gap in gaps if not all(gap.close)), default=SAME_PRECISION_DB)
    if batch.first and trusted and snr < SAME_PRECISION_DB:
        message = (
            f"The expected outputs are the reference, but trusted kernels do not give them (SNR {snr:.1f} dB). "
            "They may come from another model, or from a CPU with int8 saturation."
        )
        batch.context.note(None, Note("expected-differs", message))
    return decoys + given


KEPT_SAMPLES = 16
# The first batch settles the task, and the first steps of a recording are often silence.
KEPT_STEPS = 64
# The outputs of all micro-networks would fill gigabytes.
KEPT_MICRO_VALUES = 50_000


class CheckPass:
    def __init__(self, context: Context) -> None:
        self.context, self.group = context, context.group
        self.references, self.comparer = References(context), Comparer(context)
        self.probes = [RoundingProbes(context, self.comparer, variant) for variant in range(len(self.group.models))]
        self.random = {
            variant: RandomProbes(context, self.comparer, variant)
            for variant, model in enumerate(self.group.models)
            if context.fixed_noise.operators(model)
        }
        self.timed = TimedSamples(context, self.comparer)
        self.by_shape = {variant: ByShape(context, variant) for variant in range(1, len(self.group.models))}
        self.answers: AnswerLog | None = None
        self._faulted: set[int] = set()
        self.gallery: Gallery | None = None

    def run(self) -> None:
        drop_unfit(self.context)
        for probes in self.random.values():
            probes.announce()
        if self.group.feed.stream:
            self._announce(self.group.feed.stream)
        feed, start = self.group.feed, 0
        size = KEPT_STEPS if feed.stream and feed.kept[:KEPT_SAMPLES][-1] < 4 * KEPT_STEPS else KEPT_SAMPLES
        while start < feed.count and self.context.alive:
            end = min(start + size, feed.count)
            self.context.progress(f"Checking {self.group.name}", start / feed.count)
            start, size = end, self._check(Batch(self.context, list(range(start, end)), more=end < feed.count))
            if end < feed.count and self._is_decided(end):
                self._stop_at(end)
        for variant, model in enumerate(self.group.models):
            for note in (*model.notes, *feed.clipping(variant)):
                self.context.note_variant(variant, note)
        if not any(task.jumps for task in self.comparer.tasks.values()):
            for each in self.by_shape.values():
                each.record()
        if self.answers:
            self.answers.record()
        if self.gallery:
            self.gallery.record()
        if self.answers and self.context.alive and not self.group.plan.is_searching:
            suggest_preprocessing(self.context, self.comparer.tasks.get(0), self.references.route(0))
        self.context.writer.add(Checked(self.group.number))

    def _is_decided(self, samples: int) -> bool:
        """Return whether the first samples of a trial decide every candidate. Labels are scored only at the end."""
        rows = [row for row in self.context.alive if row]
        if self.group.plan.trial in (None, "timing") or not rows or self.group.labels.form or self.group.feed.stream:
            return False
        event_index = EventIndex(self.context.writer.so_far(self.group.number, samples))
        limit = self.group.plan.checking.limits.get("accuracy_drop", ALLOWED_DROP)

        def is_decided(found: Judgement) -> bool:
            if found.verdict == "pass":  # A confirmation takes all its samples for that.
                return bool(self.group.plan.is_searching and found.cost and found.cost.high <= limit)
            return found.verdict == "fail" or bool(found.cost and found.cost.low > limit)

        return all(is_decided(judge_row(event_index, row)) for row in rows)

    def _stop_at(self, samples: int) -> None:
        self.group.feed.keep(self.group.feed.kept[:samples])
        self.context.writer.shorten(self.group.number, samples)
        self.timed.samples = [sample for sample in self.timed.samples if sample < samples]
        for host in {self.context.host, self.context.home}:
            list(host.agent.check(jobs=[], more=False))  # It closes the workers that stayed for the next batch.

    def _announce(self, stream: Stream) -> None:
        states = sorted({name for variant in range(len(self.group.models)) for name in stream.state_outputs(variant)})
        places = [round(stream.place(step), 4) for step in self.group.feed.kept]
        self.context.writer.add(Stepped(self.group.number, stream.unit, places, states))

    def _check(self, batch: Batch) -> int:
        """Check one batch, and return the size for the next."""
        alive, count = self.context.alive, len(batch.samples)
        across = self.group.plan.checking.across_variants
        variants = sorted({*([0] if across else []), *(candidate.variant for candidate in alive.values())})
        for variant in variants:
            self._queue_reference(variant, batch)
        for row, candidate in alive.items():
            if real := self._runs_real_file(row, batch):
                inputs = batch.inputs(candidate.variant, self.random[candidate.variant].real_samples(batch))
                job = batch.queue(
                    f"real {row}", candidate.variant, candidate.route, inputs, on_trial=True, real_noise=True
                )
                job["placement"] = True
            inputs = self._inputs(candidate.variant, batch)
            job = batch.queue(str(row), candidate.variant, candidate.route, inputs, on_trial=True)
            job["placement"] = batch.first and not real
            batch.stream(job, candidate.variant)
            if self._repeats(row, batch):  # The first sample twice more: after a reset, and then without one.
                job["calls"] += [
                    {"inputs": batch.inputs(candidate.variant)[0], "reset": reset} for reset in (True, False)
                ]
        self._send(batch)
        trusted = {variant: found for variant in variants if (found := self._settle_reference(variant, batch))}
        unreferenced = self._unreferenced_outputs(batch)
        given = given_outputs(batch, trusted.get(0), unreferenced.get(0), self.comparer.tolerances(0))
        expected = trusted | ({0: given} if given else {})
        own = {variant: outputs[-count:] for variant, outputs in expected.items()}
        # Where no other kernels run a file, a row's own outputs are what is held against the baseline's.
        shown = dict(sorted(({k: outputs[-count:] for k, outputs in unreferenced.items()} | own).items()))
        if batch.first:
            self.comparer.meet(batch, shown)
            self.timed.choose(batch)
            task = self.comparer.tasks.get(0)
            self.answers = answer_log(batch, self.comparer, shown[0]) if task else None
            self.gallery = (
                Gallery(self.context, self.comparer) if task and across and not self.group.plan.is_searching else None
            )
        if not across:
            own.clear()
        if self.answers and 0 in own:
            self.answers.add(None, batch, own[0])
        for variant in variants:
            rows = [row for row, candidate in alive.items() if candidate.variant == variant]
            reference = trusted[variant][-count:] if variant in trusted else None
            if reference and variant in self.random and (route := self.references.route(variant)):
                self.random[variant].measure(batch, route, reference)
            compared = [
                seen
                for row in rows
                if (seen := self._compare_row(row, batch, expected.get(variant), own.get(0), reference))
            ]
            if variant and variant in shown and 0 in own:
                seen = self.comparer.against_baseline(variant, batch, own[0], shown[variant])
                self._add("precision", variant, seen)
                if self.group.feed.shapes_vary:
                    self.by_shape[variant].add(batch, seen)
            if reference and (route := self.references.route(variant)):
                self.probes[variant].record(batch, route, reference, compared)
        return batch.next_size()

    def _unreferenced_outputs(self, batch: Batch) -> dict[int, list[Outputs]]:
        """Return the outputs of a row that ran, for each variant whose format has no trusted kernels."""
        found = {}
        for row, candidate in reversed(self.context.alive.items()):
            if self.group.has_references(candidate.variant) or self.group.why_unchecked(candidate.variant):
                continue
            if outputs := batch.outputs(str(row)):
                found[candidate.variant] = outputs[:-2] if self._repeats(row, batch) else outputs
        return found

    def _repeats(self, row: int, batch: Batch) -> bool:
        """Return whether the row runs the first sample twice more in this batch, to show hidden state."""
        simulated = routes.device_of(self.group.candidates[row].route).simulated
        brief = self.group.plan.timing.survey or self.group.plan.trial == "timing"
        return batch.first and not simulated and not brief and not self.group.feed.stream

    def _runs_real_file(self, row: int, batch: Batch) -> bool:
        """Return whether the row is checked on a copy with fixed noise, and runs its own file too in this batch."""
        probes = self.random.get(self.group.candidates[row].variant)
        return batch.first and probes is not None and probes.fixed

    def _add(self, kind: Literal["runtime", "precision", "overall"], subject: int, seen: Observations) -> None:
        self.context.writer.add(Compared(self.group.number, kind, subject, seen))

    def _compare_row(
        self,
        row: int,
        batch: Batch,
        expected: list[Outputs] | None,
        baseline: list[Outputs] | None,
        trusted: list[Outputs] | None,
    ) -> Observations | None:
        found, real = batch.outputs(str(row)), batch.outputs(f"real {row}")
        if found is None or f"real {row}" in batch.failures:
            self._fail(row, batch)
            return None
        reply, variant = batch.replies[str(row)], self.group.candidates[row].variant
        opened = batch.replies.get(f"real {row}", reply)
        found, again = (found[:-2], found[-2:]) if self._repeats(row, batch) else (found, [])
        own = found[-len(batch.samples) :]
        if batch.first and not self._open(row, opened, real[: len(own)] if real else own):
            return None
        if again:
            self._note_state(row, own[0], *again)
        self.timed.keep(row, batch, batch.raw[str(row)][: len(found)][-len(own) :])
        if calls := reply["counted"][: len(found)][-len(own) :]:
            self.context.writer.add(counted(row, self.group.candidates[row].route, calls))
        seen = self.comparer.same_file(variant, batch, expected, found)
        if real:
            faults = self.random[variant].real_faults(batch, self.references.route(variant), trusted, real, seen)
            seen = replace(seen, faults=[*seen.faults, *faults])
        if reply["faults"] and row not in self._faulted:  # The first says it all.
            self._faulted.add(row)
            seen = replace(seen, faults=[*seen.faults, *(Note(*fault) for fault in reply["faults"].items())])
        self._add("runtime", row, seen)
        aligned = self.comparer.as_baseline(variant, batch, own)
        if aligned and self.answers:
            self.answers.add(row, batch, aligned)
        if baseline and aligned and self.gallery:
            self.gallery.add(row, batch, baseline, aligned)
        # It gives the row's error. And two steps that each keep the user's limits can break them together.
        if baseline and aligned and variant:
            self._add("overall", row, self.comparer.against_baseline(variant, batch, baseline, own))
        return seen

    def _fail(self, row: int, batch: Batch) -> None:
        failed = batch.failures.get(f"real {row}") or batch.failures[str(row)]
        compiled = self.group.compiled.get(self.group.candidates[row].variant)
        if f"real {row}" in batch.replies:
            message = f"It runs the file, but not the copy with fixed noise that the checks need. {failed['message']}"
            self.context.fail(row, failed["status"], message)
        elif compiled and (mismatch := compiled.why_unsupported(failed)):
            self.context.fail(row, "unsupported", mismatch)
        else:
            self.context.fail(row, failed["status"], failed["message"])

    def _open(self, row: int, reply: OutputsEvent, outputs: list[Outputs]) -> bool:
        """Record a row's placement and first outputs. Return False if its accelerator took no operators."""
        candidate = self.group.candidates[row]
        placement = self.context.placements[row] = placement_of(self.group, candidate.variant, candidate.route, reply)
        if idle := why_idle(candidate.route, placement):
            reasons = [text for call in reply["counted"][:1] for text in declined_in(call)[:1]]
            self.context.fail(row, "unsupported", " ".join([idle, *reasons]))
            return False
        if reason := self.group.why_unchecked(candidate.variant):
            self.context.note(row, Note("cpu-part-unchecked", reason))
        self.context.peak_bytes[row] = reply["peak_bytes"]
        values = sum(value.size for value in outputs[0].values())
        kept = self.group.plan.checking.across_variants or values <= KEPT_MICRO_VALUES
        place = self.context.writer.add_outputs(row, outputs) if kept and not self.group.plan.is_searching else None
        self.context.writer.add(Opened(row, runtime_of(reply), reply["python"], placement, place))
        return True

    def _note_state(self, row: int, first: Outputs, after_reset: Outputs, without_reset: Outputs) -> None:
        variant = self.group.candidates[row].variant
        model, tolerances = self.group.models[variant], self.comparer.tolerances(variant)

        noisy = variant in self.random and not self.random[variant].fixed

        def same(other: Outputs) -> bool:
            return noisy or all(each.close[0] for each in differences([first], [other], tolerances).values())

        if not same(after_reset):
            self.context.note(row, Note("not-repeatable", "The same input gave different outputs, even after a reset."))
        elif model.stateful or not same(without_reset):
            message = (
                "The model keeps state between inferences. It was reset before each check, but not while timed. "
                "Reset it between unrelated inputs in your program too."
            )
            self.context.note(row, Note("hidden-state", message))

    def _inputs(self, variant: int, batch: Batch) -> list[list[Array]]:
        inputs = batch.inputs(variant)
        # A survey takes a lone sample only where a second inference takes too long.
        lone = self.group.feed.count == 1 and not self.group.plan.timing.survey
        return [decoy(inputs[0], self.group.models[variant].inputs), *inputs] if lone else inputs

    def _send(self, batch: Batch) -> None:
        count = self.group.feed.count
        doing = f"Checking {self.group.name}"
        if batch.first and any(each.route.device == "tensorrt" for each in self.context.alive.values()):
            doing += " (TensorRT's first build of a file takes minutes)"
            self.context.progress(doing, 0)
        batch.send(doing, batch.samples[0] / count, len(batch.samples) / count)

    def _queue_reference(self, variant: int, batch: Batch) -> None:
        if route := self.references.route(variant):
            job = batch.queue(f"reference {variant} {route}", variant, route, self._inputs(variant, batch))
            batch.stream(job, variant)
            if not self.group.feed.stream and variant not in self.random and not self.group.plan.timing.survey:
                batch.reuse(job, self.group.model_on(variant, route), route)
            self.probes[variant].queue(batch, route)

    def _settle_reference(self, variant: int, batch: Batch) -> list[Outputs] | None:
        outputs = None
        while (route := self.references.route(variant)) and not (
            outputs := batch.outputs(f"reference {variant} {route}")
        ):
            message = batch.failures[f"reference {variant} {route}"]["message"]
            self.references.failed(variant, message, for_good=not batch.first)
            self._queue_reference(variant, batch)
            self._send(batch)
        if batch.first:
            self.references.record(variant)
        return outputs
