"""Compares a batch of outputs with their references, and records what is left of that: the observations."""

import re
from collections.abc import Sequence
from pathlib import Path

from edgeproof.analysis import closeness
from edgeproof.analysis.difference import Outputs, Tolerance, differences, faults, staleness
from edgeproof.analysis.pairing import Pair, Pairing, pair_outputs
from edgeproof.analysis.tasks import classification
from edgeproof.errors import listing
from edgeproof.execute.context import Context
from edgeproof.models.description import Model, Tensor
from edgeproof.record import Observations, Tasked
from edgeproof.result import Note

PICKS_INDICES = re.compile(r"arg_?m(ax|in)|topk|nonmax|non_max", re.I)
# Runtimes compute these to a fixed absolute accuracy, which is a large share of a score near zero.
APPROXIMATED = re.compile(r"sigmoid|logistic|tanh|erf", re.I)
APPROXIMATION_ERROR = 1e-6


def tolerance(tensors: Sequence[Tensor], models: Sequence[Model]) -> Tolerance:
    """For one output, as the files under comparison have it."""
    half = any("16" in model.precision for model in models) or any("float16" in t.dtype for t in tensors)
    labels = all(
        t.dtype in ("bool", "string") or ("int" in t.dtype and not t.scale and PICKS_INDICES.match(t.made_by or ""))
        for t in tensors
    )
    approximated = any(APPROXIMATED.search(each.type) for model in models for each in model.operators)
    step = max(APPROXIMATION_ERROR * approximated, *(tensor.scale or 0 for tensor in tensors))
    return Tolerance(1e-2 if half else 1e-4, step, labels)


class Comparer:
    def __init__(self, context: Context) -> None:
        self._context, self._models = context, context.group.models
        self._pairings: dict[int, Pairing] = {}
        self._task: str | None = None

    def choose_task(self, outputs: Outputs) -> None:
        """From the first outputs of the baseline."""
        baseline = self._models[0]
        scores = classification.recognize(baseline, outputs[baseline.outputs[0].name])
        self._task = "classification" if scores else "tensor"
        self._context.writer.add(Tasked(self._context.group.number, self._task))

    def tolerances(self, variant: int) -> dict[str, Tolerance]:
        model = self._models[variant]
        return {tensor.name: tolerance([tensor], [model]) for tensor in model.outputs}

    def same_file(
        self, variant: int, samples: list[int], expected: list[Outputs] | None, found: list[Outputs]
    ) -> Observations:
        """The lists may start with a decoy's outputs, which serve only to show stale ones."""
        own = slice(-len(samples), None)
        notes = faults(found[own], expected and expected[own], may_be_empty=samples[0] > 0)
        if expected is None:
            return Observations(samples, faults=notes)
        tolerances = self.tolerances(variant)
        moved, stale = staleness(expected, found, tolerances)
        measured = differences(expected[own], found[own], tolerances)
        return Observations(
            samples, measured, self._observe(expected[own], found[own], tolerances), notes, moved, stale
        )

    def against_baseline(
        self, variant: int, samples: list[int], expected: list[Outputs], found: list[Outputs]
    ) -> Observations:
        baseline, model = self._models[0], self._models[variant]
        if variant not in self._pairings:
            self._pairings[variant] = pair_outputs(baseline, model, expected, found)
            self._explain(variant)
        pairs = self._pairings[variant].pairs
        missing = [tensor.name for tensor in baseline.outputs if all(tensor is not p.baseline for p in pairs)]
        if missing:
            message = (
                f"It has no output that matches {listing(missing)} of {Path(baseline.path).name} by name or shape. "
                "Are the files variants of one model?"
            )
            return Observations(samples, faults=[Note("outputs-unpaired", message)])
        aligned: list[Outputs] = [{pair.baseline.name: pair.take(each) for pair in pairs} for each in found]
        tolerances = {p.baseline.name: tolerance([p.baseline, p.variant], [baseline, model]) for p in pairs}
        return Observations(
            samples, differences(expected, aligned, tolerances), self._observe(expected, aligned, tolerances)
        )

    def suspects(self, seen: Observations, spread: Observations) -> list[int]:
        """The samples that differ most, where a difference is beyond the rounding noise probed so far."""
        worst: list[int] = []
        for name, difference in seen.outputs.items():
            rounding = closeness.rounding_db(name, seen, spread, Observations())
            if closeness.judge_same_file(difference, "int", rounding)[0] != "pass":
                ranked = sorted(zip(difference.noise, seen.samples, strict=True), reverse=True)
                worst += [sample for noise, sample in ranked[: max(3, len(ranked) // 16)] if noise]
        return worst

    def _observe(
        self, expected: list[Outputs], found: list[Outputs], tolerances: dict[str, Tolerance]
    ) -> dict[str, list[float]]:
        seen: dict[str, list[float]] = {}
        if self._task == "classification" and len(expected[0]) == 1:
            ((key, allowed),) = tolerances.items()
            for reference, output in zip(expected, found, strict=True):
                for name, values in classification.observe(reference[key], output[key], allowed.step).items():
                    seen.setdefault(name, []).extend(values)
        return seen

    def _explain(self, variant: int) -> None:
        def described(pairs: list[Pair]) -> str:
            return listing(
                (f"{p.variant.name} = {p.baseline.name} (by {p.by}{', transposed' * bool(p.order)})" for p in pairs), 12
            )

        pairing = self._pairings[variant]
        if pairing.pairs and (len(self._models[variant].outputs) > 1 or pairing.pairs[0].order):
            message = f"Outputs were paired with the baseline's: {described(pairing.pairs)}."
            self._context.note_variant(variant, Note("outputs-paired", message))
        if pairing.crossed:
            message = f"The outputs' names seem to be swapped. Their values fit this way: {described(pairing.crossed)}."
            self._context.note_variant(variant, Note("outputs-swapped", message))
