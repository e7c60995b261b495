"""Compare a batch of outputs with their references, and reduce them to observations."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgeproof.checks.pairing import Pair, Pairing, pair_outputs, paired, reconcile_units, with_lone_pair
from edgeproof.checks.pieces import Derived
from edgeproof.checks.tasks.base import Sample, Task
from edgeproof.checks.tasks.detection import Detection
from edgeproof.checks.tasks.detection.units import size_in_box_units, unpadded_part
from edgeproof.checks.unknown_task import ScoreColumns, could_show_harm, find_score_columns
from edgeproof.checks.values import (
    Outputs,
    Padding,
    Tolerance,
    differences,
    faults,
    find_padding,
    is_misshapen,
    padding_ids,
    staleness,
    token_input,
)
from edgeproof.errors import Refusal, listing
from edgeproof.execute import task_selection
from edgeproof.execute.batch import Batch
from edgeproof.execute.context import Context
from edgeproof.formats.description import Model, Tensor
from edgeproof.inputs.slots import plain_name, shape_text, shapes_text
from edgeproof.notes import Note
from edgeproof.schema.record import Difference, Observations

PICKS_INDICES = re.compile(r"arg_?m(ax|in)|topk|nonmax|non_max", re.I)
# Runtimes compute these to a fixed absolute accuracy, which is a large share of a score near zero.
APPROXIMATED = re.compile(r"sigmoid|logistic|tanh|erf", re.I)
APPROXIMATION_ERROR = 1e-6
MASKING = re.compile(r"where|select|^log|expand", re.I)
SCORE_STEP = 1 / 255
# With these, the values can set an output's size: the number of objects, of decoded tokens, or of a voice's frames.
SIZES_BY_VALUE = re.compile(r"non_?max|nms|nonzero|compress|unique|loop|while|ceil|round", re.I)


def tolerance(tensors: Sequence[Tensor], models: Sequence[Model]) -> Tolerance:
    """Return the tolerance for one output, given its tensor in each of the files under comparison."""
    half = any("16" in model.precision for model in models) or any("float16" in t.dtype for t in tensors)
    picks = any(PICKS_INDICES.match(each.type) for model in models for each in model.operators)
    labels = all(
        t.dtype in ("bool", "string", "int64") or ("int" in t.dtype and not t.scale and picks) for t in tensors
    )
    approximated = any(APPROXIMATED.search(each.type) for model in models for each in model.operators)
    step = max(APPROXIMATION_ERROR * approximated, *(tensor.scale or 0 for tensor in tensors))
    masks = not half or any(MASKING.search(each.type) for model in models for each in model.operators)
    return Tolerance(1e-2 if half else 1e-4, step, labels, masks)


class Comparer:
    def __init__(self, context: Context) -> None:
        self._context, self._group, self._models = context, context.group, context.group.models
        self._pairings: dict[int, Pairing] = {}
        self.tasks: dict[int, Task] = {}
        self._scores: dict[int, list[ScoreColumns]] = {}
        self._readings: dict[int, dict[str, Task]] = {}
        # By variant, the token ids that can be padding, where not all can.
        self._pads: dict[int, set[int] | None] = {}

    def meet(self, batch: Batch, expected: dict[int, list[Outputs]]) -> None:
        """Settle the pairing and the task from each variant's first reference outputs."""
        for variant, whole in expected.items():
            self._pads[variant] = self._padding_ids(variant, batch)
            outputs, known = self.unpadded(variant, batch, whole), self.samples(variant, batch)
            evidence = task_selection.evidence_of(self._context, variant, outputs, known)
            one_shape = len({tuple(value.shape for value in each) for each in batch.inputs(variant)}) == 1
            evidence = dataclasses.replace(evidence, other_shapes=one_shape and self._group.feed.shapes_vary)
            if variant and 0 in expected and self._group.plan.checking.across_variants:
                baseline, model = self._without_state(0), self._without_state(variant)
                pairing = pair_outputs(baseline, model, expected[0], whole)
                if self._context.fixed_noise.operators(self._models[0]):  # An output's length can be random too.
                    pairing = with_lone_pair(pairing, baseline, model)
                first = self.tasks[0]
                self._pairings[variant] = reconcile_units(pairing, first, expected[0], whole, self.samples(0, batch))
                self._explain(variant)
                names = {pair.baseline.name: pair.variant.name for pair in pairing.pairs}
                self.tasks[variant] = task_selection.same_task(self._context, variant, evidence, first, names)
            else:
                self.tasks[variant] = task_selection.first_task(self._context, variant, evidence)
            self._scores[variant] = find_score_columns([self._answers(variant, each) for each in evidence.samples])
            self._readings[variant] = task_selection.open_readings(self._context, evidence, self.tasks[variant])

    def _without_state(self, variant: int) -> Model:
        """Return the variant's model without the outputs that only carry a stream's state."""
        model, state = self._models[variant], self._group.state_outputs(variant)
        return replace(model, outputs=[tensor for tensor in model.outputs if tensor.name not in state])

    def _answers(self, variant: int, outputs: Outputs) -> Outputs:
        state = self._group.state_outputs(variant)
        return Derived((name for name in outputs if name not in state), outputs.__getitem__)

    def _padding_ids(self, variant: int, batch: Batch) -> set[int] | None:
        """Return the ids that can be padding where no mask tells, or None if any can, as at one length for all."""
        inputs = self._models[variant].inputs
        if (tokens := token_input(inputs)) is None:
            return None
        slot = next(slot for slot in self._group.feed.slots if slot.ports[variant].tensor.name == tokens.name)
        if slot.column.count and slot.column.sources[0].kind == "sentence" and None in (slot.wanted or (None,)):
            return set()
        given = [each[inputs.index(tokens)] for each in batch.inputs(variant)]
        return padding_ids(given) if slot.baseline.varying else None

    def paddings(self, variant: int, batch: Batch, samples: list[int] | None = None) -> list[Padding]:
        tensors, pads = self._models[variant].inputs, self._pads.get(variant)
        return [find_padding(tensors, inputs, pads) for inputs in batch.inputs(variant, samples)]

    def samples(self, variant: int, batch: Batch, samples: list[int] | None = None) -> list[Sample]:
        """Return each sample's image size, and the unit of a detector's boxes on it."""
        names = [plain_name(tensor.name).lower() for tensor in self._models[variant].inputs]
        found = []
        for sample, values in zip(samples or batch.samples, batch.inputs(variant, samples), strict=True):
            image, inputs = self._group.feed.image(variant, sample), dict(zip(names, values, strict=True))
            found.append(Sample(image=image, box_size=size_in_box_units(inputs, image), unpadded=unpadded_part(inputs)))
        return found

    def unpadded(self, variant: int, batch: Batch, outputs: list[Outputs]) -> list[Outputs]:
        """Return a whole batch's outputs as its task reads them."""
        return [padding.cut(each) for padding, each in zip(self.paddings(variant, batch), outputs, strict=True)]

    def jumps(self, variant: int, output: str) -> bool:
        return variant in self.tasks and self.tasks[variant].jumps and output in self.tasks[variant].outputs

    def tolerances(self, variant: int) -> dict[str, Tolerance]:
        model = self._models[variant]
        return {tensor.name: tolerance([tensor], [model]) for tensor in model.outputs}

    def same_file(
        self, variant: int, batch: Batch, expected: list[Outputs] | None, found: list[Outputs]
    ) -> Observations:
        """Compare a candidate's outputs with those of the same file on trusted kernels.

        The lists may start with a decoy's outputs, which serve only to show stale ones.
        """
        own = slice(-len(batch.samples), None)
        notes = self.faults(variant, batch, expected and expected[own], found[own])
        if expected is None:
            return Observations(batch.samples, faults=notes)
        notes += self._wrong_shapes(variant, batch, expected[own], found[own], "its reference")
        moved, stale = staleness(expected, found, self.tolerances(variant))
        seen = self.observe(variant, batch, batch.samples, expected[own], found[own])
        return replace(seen, faults=notes, moved=moved, stale=stale)

    def faults(self, variant: int, batch: Batch, expected: list[Outputs] | None, found: list[Outputs]) -> list[Note]:
        # A detector may well find nothing. Elsewhere the first samples show whether an output is ever filled.
        may_be_empty = not batch.first or (variant in self.tasks and self.tasks[variant].name == "detection")
        return faults(found, expected, self.tolerances(variant), may_be_empty)

    def _wrong_shapes(
        self, variant: int, batch: Batch, expected: list[Outputs], found: list[Outputs], against: str
    ) -> list[Note]:
        """Return a note on the first sample with an output of a wrong shape. Many good samples must not excuse one.

        Both lists have the names of this variant's outputs.
        """
        model, task = self._models[variant], self.tasks[variant]
        by_value = any(SIZES_BY_VALUE.search(each.type) for each in model.operators)
        if by_value or self._context.fixed_noise.operators(model) or self._group.metric:
            return []
        lists = task.outputs if isinstance(task, Detection) and task.jumps else []
        for sample, reference, output in zip(batch.samples, expected, found, strict=True):
            for name in output:
                if name not in lists and is_misshapen(reference[name], output[name]):
                    # By its number, since an anonymous record keeps this message.
                    given = shapes_text(value.shape for value in batch.inputs(variant, [sample])[0])
                    message = (
                        f"On sample {sample + 1} ({given}), the output {name} has the shape "
                        f"{shape_text(output[name].shape)}, and {against} gives {shape_text(reference[name].shape)}."
                    )
                    return [Note("wrong-shape", message)]
        return []

    def as_baseline(self, variant: int, batch: Batch, found: list[Outputs]) -> list[Outputs] | None:
        """Return a variant's outputs under the baseline's names and in its layout, or None if it lacks some."""
        if variant == 0:
            return found
        pairs = self._pairings[variant].pairs if variant in self._pairings else []
        if len(pairs) < len(self._without_state(0).outputs):
            return None
        if not (isinstance(task := self.tasks[0], Detection) and any(pair.units for pair in pairs)):
            return [paired(pairs, each) for each in found]
        known = self.samples(0, batch)
        return [paired(pairs, each, task.box_size(sample)) for each, sample in zip(found, known, strict=True)]

    def against_baseline(
        self, variant: int, batch: Batch, expected: list[Outputs], found: list[Outputs]
    ) -> Observations:
        baseline, model, pairs = self._without_state(0), self._models[variant], self._pairings[variant].pairs
        aligned = self.as_baseline(variant, batch, found)
        if aligned is None:
            missing = [tensor.name for tensor in baseline.outputs if all(tensor is not p.baseline for p in pairs)]
            message = (
                f"It has no output that matches {listing(missing)} of {Path(baseline.path).name} by name or shape. "
                "Are the files variants of one model?"
            )
            return Observations(batch.samples, faults=[Note("outputs-unpaired", message)])
        tolerances = {p.baseline.name: tolerance([p.baseline, p.variant], [baseline, model]) for p in pairs}
        seen = self.observe(0, batch, batch.samples, [self._answers(0, e) for e in expected], aligned, tolerances)
        # A file that gets its images at another size may well give maps and grids of another size.
        ours, theirs = ([sorted(value.size for value in each) for each in batch.inputs(k)] for k in (0, variant))
        if ours != theirs:
            return seen
        return replace(seen, faults=self._wrong_shapes(0, batch, expected, aligned, "the baseline"))

    def observe(
        self,
        variant: int,
        batch: Batch,
        samples: list[int],
        expected: list[Outputs],
        found: list[Outputs],
        tolerances: dict[str, Tolerance] | None = None,
        with_metric: bool = True,
    ) -> Observations:
        """Measure how outputs differ from the expected ones. Both lists have the names of this variant's outputs."""
        tolerances, task = tolerances or self.tolerances(variant), self.tasks[variant]
        steps = {name: each.step for name, each in tolerances.items()}
        paddings = self.paddings(variant, batch, samples)
        references, outputs = (
            [p.cut(each) for p, each in zip(paddings, side, strict=True)] for side in (expected, found)
        )
        known = [
            dataclasses.replace(sample, steps=steps, tokens=padding.tokens)
            for sample, padding in zip(self.samples(variant, batch, samples), paddings, strict=True)
        ]
        seen = task.observe_all(references, outputs, known)
        if self._group.metric and with_metric:
            seen["metric"] = list(map(self._metric, samples, expected, found))
        measured = self._differences(variant, references, outputs, tolerances)
        readings = {
            key: reading.observe_all(references, outputs, known)
            for key, reading in self._readings[variant].items()
            if could_show_harm(measured[reading.outputs[0]])
        }
        return Observations(samples, measured, seen, readings=readings)

    def _differences(
        self, variant: int, expected: list[Outputs], found: list[Outputs], tolerances: dict[str, Tolerance]
    ) -> dict[str, Difference]:
        task = self.tasks[variant]
        centred = {name: dataclasses.replace(tolerances[name], centred=True) for name in task.centred}
        measured = differences(expected, found, tolerances | centred)
        for parts in task.wholes:
            signal = np.sum([measured[name].signal for name in parts], axis=0).tolist()
            measured |= {name: replace(measured[name], signal=signal) for name in parts}
        for columns in self._scores[variant]:
            # A step that suits the coordinates can be larger than any score.
            whole = tolerances[columns.output]
            ours, theirs = (list(map(columns.of, side)) for side in (expected, found))
            scores = differences(ours, theirs, {columns.name: Tolerance(whole.relative, min(whole.step, SCORE_STEP))})
            if columns.output in task.outputs:  # The task judges them, but they too must agree for it to be tight.
                close = np.logical_and(measured[columns.output].close, scores[columns.name].close).tolist()
                measured[columns.output] = replace(measured[columns.output], close=close)
            else:
                measured |= scores
        return measured

    def _metric(self, sample: int, reference: Outputs, output: Outputs) -> float:
        metric, name = self._group.metric, self._group.feed.name(sample)
        assert metric is not None
        # Copies, so that the function cannot change what the other checks see.
        value = metric(name, *({key: array.copy() for key, array in each.items()} for each in (reference, output)))
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise Refusal(f"{metric.name} returned {type(value).__name__} for {name}.", "Return one number.")
        number = float(np.asarray(value).item())
        if math.isnan(number):  # Counts as the worst that there is.
            number = math.inf if "metric_max" in self._group.plan.checking.limits else -math.inf
        return min(max(number, -1e300), 1e300)

    def _explain(self, variant: int) -> None:
        def described(pairs: list[Pair]) -> str:
            return listing(
                (f"{p.variant.name} = {p.baseline.name} (by {p.by}{', transposed' if p.order else ''})" for p in pairs),
                12,
            )

        pairing, names = self._pairings[variant], [tensor.name for tensor in self._without_state(variant).outputs]

        def is_plain(place: int, pair: Pair) -> bool:
            in_place = pair.variant.name == pair.baseline.name and names.index(pair.variant.name) == place
            return not pair.order and (in_place or len(names) == 1)

        if notable := [pair for place, pair in enumerate(pairing.pairs) if not is_plain(place, pair)]:
            message = f"Outputs were paired with the baseline's: {described(notable)}."
            self._context.note_variant(variant, Note("outputs-paired", message))
        for pair in pairing.pairs:
            if pair.units:
                units = ["pixels", "fractions of the input (0..1)"]
                own, other = units if pair.units.to_shares else reversed(units)
                message = (
                    f"Its output {pair.variant.name} has coordinates in {own}, and the baseline's in {other}. They "
                    "were converted for the comparison. A program that changes files must convert them too."
                )
                self._context.note_variant(variant, Note("box-units", message))
        if pairing.crossed:
            message = f"The outputs' names seem to be swapped. Their values fit this way: {described(pairing.crossed)}."
            self._context.note_variant(variant, Note("outputs-swapped", message))
