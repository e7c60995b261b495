"""Find the files that agree with the baseline at some of the input's shapes and not at others.

Tracing freezes sizes into an export, which is then right only at the shape that it was traced with.
"""

import math
import re
from collections import defaultdict

from edgeproof.checks.comparison import SAME_PRECISION_DB
from edgeproof.checks.values import coarsest, decibels
from edgeproof.errors import listing
from edgeproof.execute.batch import Batch
from edgeproof.execute.context import Context
from edgeproof.inputs.slots import shapes_text
from edgeproof.notes import Note
from edgeproof.schema.record import Compared, Observations
from edgeproof.worker.shapes import Shapes, shapes_of

# Two different functions do not come this near on any sample, unless their last operator flattens the difference.
SAME_DB = 90.0
FLATTENS = re.compile(r"softmax|sigmoid|logistic|tanh|relu|clip|arg_?m|round|sign", re.I)
BY_CHANCE = 0.02


class ByShape:
    """How one fp32 variant compares with an fp32 baseline, at each shape."""

    def __init__(self, context: Context, variant: int) -> None:
        self._context, self._variant = context, variant
        self._snr: dict[Shapes, list[float]] = defaultdict(list)

    def add(self, batch: Batch, seen: Observations) -> None:
        # An output of zeros agrees with any other that is zero.
        for place, inputs in enumerate(batch.inputs(0) if seen.outputs else ()):
            values = [(each.signal[place], each.noise[place]) for each in seen.outputs.values() if not each.labels]
            if snrs := [decibels(signal, noise) for signal, noise in values if signal or noise]:
                self._snr[shapes_of(inputs)].append(min(snrs))

    def record(self) -> None:
        """Record a fault if the same function at some shapes is clearly another at others."""
        models = self._context.group.models
        ranked = sorted(self._snr, key=lambda shapes: sum(map(math.prod, shapes)))
        same = [shapes for shapes in ranked if min(self._snr[shapes]) >= SAME_DB]
        other = [shapes for shapes in ranked if max(self._snr[shapes]) < SAME_PRECISION_DB]
        mixed = any(max(each) >= SAME_DB and min(each) < SAME_PRECISION_DB for each in self._snr.values())
        exact = coarsest(models[0].precision, models[self._variant].precision) == "fp32"
        if not exact or not same or not other or mixed:
            return
        flattened = all(FLATTENS.search(tensor.made_by or "softmax") for tensor in models[0].outputs)
        if flattened and self._chance(ranked, same, other) > BY_CHANCE:
            return
        message = (
            f"It gives the baseline's values at {listing(map(shapes_text, same), 3)}, and other values at "
            f"{listing(map(shapes_text, other), 3)}. It was probably traced at one shape: export it again with dynamic "
            "axes, or use it only at a shape at which it is right, with --shape."
        )
        fault = Observations(faults=[Note("shape-dependent", message)])
        self._context.writer.add(Compared(self._context.group.number, "precision", self._variant, fault))

    def _chance(self, ranked: list[Shapes], same: list[Shapes], other: list[Shapes]) -> float:
        """Return how likely the samples that agree are to lie in one run of sizes, if the shape has no part in it."""
        if set(other) & set(ranked[ranked.index(same[0]) : ranked.index(same[-1])]):
            return 1
        agreeing, differing = (sum(len(self._snr[shapes]) for shapes in each) for each in (same, other))
        return (differing + 1) / math.comb(agreeing + differing, agreeing)
