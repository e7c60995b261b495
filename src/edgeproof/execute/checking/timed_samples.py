"""The samples that are timed, and the outputs that each row gave for them when it was checked."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from edgeproof.checks import layers
from edgeproof.checks.values import Array, Outputs, faults
from edgeproof.execute.batch import LONGEST_NAME, Batch, RealValues, Spilled, SpillFile, unspilled
from edgeproof.execute.checking.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.execute.streaming import carries
from edgeproof.inputs.slots import Audible, shapes_text
from edgeproof.notes import Note
from edgeproof.schema.plan import Loads
from edgeproof.schema.record import During, Observations, Sampled, Verified
from edgeproof.worker import verifying
from edgeproof.worker.messages import Job
from edgeproof.worker.messages import Verified as Report
from edgeproof.worker.shapes import Shapes, shapes_of

MOST_SAMPLES, FEWEST_SAMPLES = 32, 2
# For one row. Its process holds the inputs, and the outputs wait on disk.
INPUT_BYTES, OUTPUT_BYTES = 48 * 2**20, 256 * 2**20
MOST_SESSIONS = 4
SMALLEST_KEPT_ON_DISK = 2**12
# Dynamic quantization takes its ranges from the whole batch, so a correct batch may differ a little.
AGREEING_DB = 15


def spread_over(count: int, wanted: int) -> list[int]:
    """Return one sample from each of `wanted` equal stretches, in mixed order. It is the same in every run."""
    rng, wanted = random.Random(0), min(wanted, count)
    chosen = [rng.randrange(k * count // wanted, (k + 1) * count // wanted) for k in range(wanted)]
    return rng.sample(chosen, wanted)


class TimedSamples:
    calls: int | None = None

    def __init__(self, context: Context, comparer: Comparer) -> None:
        self._context, self._group, self._comparer = context, context.group, comparer
        self.samples: list[int] = []
        self._file: SpillFile | None = None
        self._values = RealValues()
        # By row and sample: its outputs, and their digest.
        self._checked: dict[tuple[int, int], tuple[list[Array | Spilled], int]] = {}
        # The same for the state that a step of a stream got.
        self._states: dict[tuple[int, int], list[Array | Spilled]] = {}
        self._per_shape: list[int] = []
        context.closing.callback(self._forget)

    def choose(self, batch: Batch) -> None:
        """Choose the samples, by the sizes of the first batch's tensors."""
        inputs = max(_bytes(each) for variant in range(len(self._group.models)) for each in batch.inputs(variant))
        calls = (call for row in self._context.timed for call in batch.raw.get(str(row), ()))
        fitting = min(INPUT_BYTES // max(inputs, 1), OUTPUT_BYTES // max([1, *map(_bytes, calls)]))
        self.samples = spread_over(self._group.feed.count, min(max(fitting, FEWEST_SAMPLES), MOST_SAMPLES))
        replies = {row: batch.replies[str(row)] for row in self._context.timed if str(row) in batch.replies}
        self._per_shape = [row for row, reply in replies.items() if reply.get("per_shape")]
        if self._per_shape:
            self.samples = self._of_few_shapes()

    def _of_few_shapes(self) -> list[int]:
        """Return the samples of a few shapes, from short to long. Each shape costs some rows a session."""
        shapes = {sample: shapes_of(self._group.feed.sample(sample)[0]) for sample in self.samples}
        ranked = sorted(shapes.values(), key=_values_in)
        chosen = {ranked[(2 * k + 1) * len(ranked) // (2 * MOST_SESSIONS)] for k in range(MOST_SESSIONS)}
        few = len(set(ranked)) <= MOST_SESSIONS
        return [sample for sample in self.samples if few or shapes[sample] in chosen]

    def keep(self, row: int, batch: Batch, outputs: Sequence[Sequence[Array | Spilled]]) -> None:
        """Keep a row's outputs for the samples to be timed.

        `outputs` are the runtime's own arrays, for each sample of the batch.
        """
        plan = self._group.plan
        driven = plan.timing.runs != 0 or plan.loads != Loads() or self._group.candidates[row].route.streams > 1
        if not driven or row not in self._context.timed:
            return
        states = batch.states.get(str(row), [()] * len(outputs))[-len(outputs) :]
        for sample, call, state in zip(batch.samples, outputs, states, strict=True):
            if sample in self.samples:
                # A copy, so that the batch's file with all its other samples can go.
                self._file = self._file or SpillFile(self._context.writer.folder, SMALLEST_KEPT_ON_DISK)
                kept = [self._file.add(unspilled(each)) for each in call]
                self._checked[row, sample] = kept, verifying.digest(map(unspilled, call))
                self._states[row, sample] = [self._file.add(unspilled(each)) for each in state]

    def _forget(self) -> None:
        self._file, self._values, self._checked, self._states = None, RealValues(), {}, {}

    def set_aside(self, report: Report) -> None:
        """Move a report's outputs to disk, until they are compared."""
        if report["suspects"]:
            file = SpillFile(self._context.writer.folder)
            for suspect in report["suspects"]:
                suspect["outputs"] = cast(list[Array], list(map(file.add, suspect["outputs"])))

    def _read(self, row: int, sample: int) -> Outputs:
        return self._real(row, self._checked[row, sample][0])

    def _real(self, row: int, call: Sequence[Array | Spilled]) -> Outputs:
        return self._values.of(self._group.models[self._group.candidates[row].variant].outputs, call)

    def job(self, row: int) -> Job:
        candidate = self._context.group.candidates[row]
        return self._context.group.job(str(row), candidate.variant, candidate.route) | {"digests": self.digests(row)}

    def announce(self) -> None:
        context, feed = self._context, self._group.feed
        names = {sample: feed.name(sample)[:LONGEST_NAME] for sample in self.samples}
        located = [
            (k, *slot.column.locate(feed.kept[k])) for k in self.samples for slot in feed.slots if slot.column.count
        ]
        seconds = {sample: source.seconds(index) for sample, source, index in located if isinstance(source, Audible)}
        context.writer.add(Sampled(self._group.number, names, seconds))
        if feed.shapes_vary:
            context.note(None, self._on_shapes())
        for row in self._per_shape:
            message = (
                "This route compiles the model for one shape, so it held a session for each. Its times leave out that "
                "compiling, its load is for one shape, and its memory is for all. A program would pad to a few shapes."
            )
            context.note(row, Note("session-per-shape", message))

    def _on_shapes(self) -> Note:
        ranked = [shapes_text(each) for each in sorted(self._shapes, key=_values_in)]
        covered = f"one shape, {ranked[0]}"
        if (count := len(set(ranked))) > 1:
            covered = f"{count} shapes, from {ranked[0]} to {ranked[-1]}, with a median of {ranked[len(ranked) // 2]}"
        message = (
            f"Each sample was checked at its own shape. The timing draws on {len(ranked)} samples with {covered}. "
            "--shape fixes one shape, and sweeps several if it is repeated."
        )
        return Note("timed-shapes", message)

    @cached_property
    def _shapes(self) -> list[Shapes]:
        feed = self._group.feed
        return [shapes_of(feed.sample(sample)[0]) if feed.shapes_vary else () for sample in self.samples]

    def inputs(self, rows: Sequence[int]) -> tuple[list[list[list[Array]]], dict[int, int]]:
        """Return lists with the inputs of each sample, and which list each row takes.

        There is one for each variant. In a stream there is one for each row, with the state that the row had.
        """
        feed, variants = self._group.feed, {row: self._group.candidates[row].variant for row in rows}
        shared = [list(each) for each in zip(*map(feed.sample, self.samples), strict=True)]
        if not feed.stream:
            return shared, variants
        own = [[list(inputs) for inputs in shared[variant]] for variant in variants.values()]
        for (row, variant), samples in zip(variants.items(), own, strict=True):
            for sample, inputs in zip(self.samples, samples, strict=True):
                for carry, state in zip(carries(feed, variant), self._states[row, sample], strict=True):
                    inputs[carry["input"]] = np.array(unspilled(state))
        return own, {row: place for place, row in enumerate(variants)}

    def digests(self, row: int) -> list[int]:
        return [self._checked[row, sample][1] for sample in self.samples]

    def _is_random(self, row: int) -> bool:
        return bool(self._context.fixed_noise.operators(self._group.models[self._group.candidates[row].variant]))

    def _repeatable(self, row: int, call: int | None = None) -> bool:
        """Return whether an inference must give the checked outputs. Only a process's first finds the state reset."""
        stateful = self._group.models[self._group.candidates[row].variant].stateful
        return not self._is_random(row) and (not stateful or (call == 0 and not self._group.feed.stream))

    def verified(self, row: int, report: Report, during: During = "timing", setting: float = 0) -> Verified:
        """Compare the outputs that a process reports with the checked ones."""
        variant, samples, checked, found = self._group.candidates[row].variant, [], [], []
        notes: list[Note] = []
        for suspect in report["suspects"]:
            sample = self.samples[suspect["sample"]]
            expected, outputs = self._read(row, sample), self._real(row, suspect["outputs"])
            if not self._faults(variant, expected):
                notes += self._faults(variant, outputs, None if self._is_random(row) else expected)
            if self._repeatable(row, suspect["call"]):
                samples.append(sample)
                checked.append(expected)
                found.append(outputs)
        seen = None
        if notes:
            seen = Observations(faults=list(dict.fromkeys(notes)))
        elif samples:
            seen = self._comparer.observe(variant, Batch(self._context, sorted(set(samples))), samples, checked, found)
        return Verified(row, during, setting, report["calls"], report["verified"], self._repeatable(row), seen)

    def _faults(self, variant: int, found: Outputs, expected: Outputs | None = None) -> list[Note]:
        """Return a note for each output with NaN, or with infinities where `expected` masks nothing."""
        return faults([found], [expected] if expected else None, self._comparer.tolerances(variant), may_be_empty=True)

    def batches(self, size: int) -> list[list[int]]:
        """Return the places in `samples` of what each batch holds. Together they hold every sample."""
        alike = defaultdict(list)
        for place, shapes in enumerate(self._shapes):
            alike[shapes].append(place)
        return [
            [places[(first + k) % len(places)] for k in range(size)]
            for places in alike.values()
            for first in range(0, len(places), size)
        ]

    def verified_batches(self, row: int, report: Report, size: int) -> tuple[Verified, bool | None]:
        """Return whether batches kept their outputs, and whether each sample gets the answer that it got alone.

        The latter is None if no output can be cut into samples.
        """
        variant, notes, agreeing = self._group.candidates[row].variant, [], []
        suspects = sorted(report["suspects"], key=lambda each: each["call"])
        firsts: dict[int, Outputs] = {}
        # NaN in the very first inference is the file's trouble with batches, and not the runtime's.
        starts_valid = bool(suspects) and not self._faults(variant, self._real(row, suspects[0]["outputs"]))
        for suspect in suspects:
            outputs, repeatable = self._real(row, suspect["outputs"]), self._repeatable(row, suspect["call"])
            first = firsts.setdefault(suspect["sample"], outputs)
            if starts_valid:
                notes += self._faults(variant, outputs)
            if repeatable and first is outputs:
                agreeing += self._agreeing(row, self.batches(size)[suspect["sample"]], outputs)
            elif repeatable and not notes:
                notes += self._drift(variant, first, outputs)
        seen = Observations(faults=list(dict.fromkeys(notes))) if notes else None
        event = Verified(row, "batch", size, report["calls"], report["verified"], self._repeatable(row), seen)
        return event, all(agreeing) if agreeing else None

    def _agreeing(self, row: int, places: list[int], outputs: Outputs) -> list[bool]:
        alone, verdicts = [self._read(row, self.samples[k]) for k in dict.fromkeys(places)], []
        for name, value in outputs.items():
            single = [each[name] for each in alone]
            alike = value.dtype.kind in "fiu" and value.ndim and len({each.shape for each in single}) == 1
            if alike and value.size == len(places) * single[0].size and value.shape[1:] == single[0].shape[1:]:
                parts = value.reshape(len(places), *single[0].shape)[: len(single)]
                verdicts.append(not np.isnan(parts).any() and layers.layer_snr(single, list(parts)) >= AGREEING_DB)
        return verdicts

    def _drift(self, variant: int, first: Outputs, later: Outputs) -> list[Note]:
        return [
            Note("not-repeatable", f"The output {name} changed from one inference on a batch to another.")
            for name in first
            if not self._comparer.jumps(variant, name)
            and verifying.distance(first[name], later[name]) > 10 ** (-AGREEING_DB / 10)
        ]


def _values_in(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _bytes(arrays: Sequence[Array | Spilled]) -> int:
    return sum(each.nbytes for each in arrays)
