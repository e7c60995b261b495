"""Find which output of a variant is which output of the baseline. Converters rename and reorder them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from msgspec import structs

from edgeproof.checks.pieces import Derived, shape_only
from edgeproof.checks.tasks.base import Sample, Task
from edgeproof.checks.tasks.detection import Detection
from edgeproof.checks.tasks.detection.units import Units, find_units
from edgeproof.checks.values import Array, Outputs, Tolerance, measure
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model, Tensor

MADE_UP_NAME = re.compile(r"(Identity|(Stateful)?PartitionedCall|output|out)?[_:]?\d*(:\d+)?(_int8)?", re.I)
# Values overrule names only when they fit this many times better, in error energy.
CLEARLY_BETTER = 10
SAMPLES_USED = 4
NO_FIT = 1e9


@dataclass(frozen=True)
class Pair:
    baseline: Tensor
    variant: Tensor
    by: str
    order: tuple[int, ...] | None = None
    # What turns a detector's coordinates into the baseline's unit.
    units: Units | None = field(default=None, compare=False)

    def take(self, outputs: Outputs, size: Array | None = None) -> Array:
        """Return the variant's output in the baseline's layout and, given the input's width and height, its unit."""
        value = outputs[self.variant.name]
        if self.order and value.ndim == len(self.order):
            value = value.transpose(self.order)
        return value if self.units is None or size is None else self.units.convert(value, size)


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    # The pairs that values alone would give, where binding names say otherwise.
    crossed: list[Pair]


def paired(pairs: Sequence[Pair], outputs: Outputs, size: Array | None = None) -> Outputs:
    """Return a variant's outputs under the baseline's names."""
    by_name = {pair.baseline.name: pair for pair in pairs}
    return Derived(by_name, lambda name: by_name[name].take(outputs, size))


def pair_outputs(baseline: Model, variant: Model, expected: Sequence[Outputs], found: Sequence[Outputs]) -> Pairing:
    samples = [(expected[k], found[k]) for k in _telling_samples(expected)]
    fits = {
        (b.name, v.name): _fit(samples, b.name, v.name, baseline.format != variant.format)
        for b in baseline.outputs
        for v in variant.outputs
    }

    def pair(b: Tensor, v: Tensor, by: str) -> Pair:
        return Pair(b, v, by, fits[b.name, v.name][1])

    def cost(pairs: list[Pair]) -> float:
        return sum(fits[p.baseline.name, p.variant.name][0] for p in pairs)

    def completed(pairs: list[Pair]) -> list[Pair]:
        """Pair the remaining outputs by shape and value."""
        left = [b for b in baseline.outputs if all(b is not p.baseline for p in pairs)]
        right = [v for v in variant.outputs if all(v is not p.variant for p in pairs)]
        costs = np.array([[fits[b.name, v.name][0] for v in right] for b in left]).reshape(len(left), len(right))
        alone = (costs < NO_FIT).sum(axis=1) == 1
        rest = [pair(left[r], right[c], "shape" if alone[r] else "value") for r, c in _assign(costs)]
        return sorted(pairs + rest, key=lambda p: baseline.outputs.index(p.baseline))

    by_name = {v.name: v for v in variant.outputs}
    by_tensor = {} if baseline.signature and variant.signature else {v.tensor: v for v in variant.outputs}
    signed = "signature" if baseline.signature and variant.signature else "name"
    named: list[Pair] = []
    for b in baseline.outputs:
        v = by_name.get(b.name) or by_tensor.get(b.tensor)
        if v is not None and all(v is not p.variant for p in named):
            named.append(pair(b, v, signed))
    binding = [p for p in named if p.by == "signature" or _chosen_name(p, baseline, variant)]
    by_names, by_values, unbound = completed(named), completed(binding), completed([])
    chosen = by_values if cost(by_values) * CLEARLY_BETTER < cost(by_names) - 1e-6 else by_names
    crossed = len(unbound) == len(chosen) and cost(unbound) * CLEARLY_BETTER < cost(chosen) - 1e-6
    return Pairing(chosen, unbound if crossed else [])


def _telling_samples(outputs: Sequence[Outputs]) -> list[int]:
    """Return a few samples, of different shapes if there are any. On a square one, two layouts look alike."""
    shapes = [[value.shape for value in each.values()] for each in outputs]
    return sorted(range(len(shapes)), key=lambda k: shapes[:k].count(shapes[k]))[:SAMPLES_USED]


def reconcile_units(
    pairing: Pairing, task: Task, expected: Sequence[Outputs], found: Sequence[Outputs], samples: Sequence[Sample]
) -> Pairing:
    """Return the pairing with a detector's coordinates in the baseline's unit: pixels, or shares of the input."""
    if not isinstance(task, Detection) or task.image_of(samples[0]) is None:
        return pairing
    pairs, sizes = [], list(map(task.box_size, samples))
    for pair in pairing.pairs:
        groups = [group for group in task.layout.coordinates if group.output == pair.baseline.name]
        ours, theirs = [each[pair.baseline.name] for each in expected], [pair.take(each) for each in found]
        units = find_units(groups, sizes, ours, theirs) if groups else None
        if units is None:
            pairs.append(pair)
            continue
        # A quantization step in pixels would excuse any error in shares.
        step = pair.variant.scale and pair.variant.scale * min(float(units.factors(size).min()) for size in sizes)
        pairs.append(replace(pair, variant=structs.replace(pair.variant, scale=step), units=units))
    return replace(pairing, pairs=pairs)


def with_lone_pair(pairing: Pairing, baseline: Model, variant: Model) -> Pairing:
    """Pair the one output that is left on each side, if only their dynamic dimensions can differ."""
    left = [b for b in baseline.outputs if all(b is not p.baseline for p in pairing.pairs)]
    right = [v for v in variant.outputs if all(v is not p.variant for p in pairing.pairs)]
    if len(left) != 1 or len(right) != 1:
        return pairing
    ours, theirs = left[0].shape or (), right[0].shape or ()
    if None not in ours or len(ours) != len(theirs):
        return pairing
    if any(one and other and one != other for one, other in zip(ours, theirs, strict=True)):
        return pairing
    pairs = [*pairing.pairs, Pair(left[0], right[0], "shape")]
    return Pairing(sorted(pairs, key=lambda p: baseline.outputs.index(p.baseline)), pairing.crossed)


def _chosen_name(pair: Pair, baseline: Model, variant: Model) -> bool:
    """Return whether the name was chosen on purpose, so that a program would ask both files for it."""
    public = all(format_of(model).has_chosen_names(model) for model in (baseline, variant))
    return public and not MADE_UP_NAME.fullmatch(pair.baseline.name)


def _fit(
    samples: list[tuple[Outputs, Outputs]], ours: str, theirs: str, other_format: bool
) -> tuple[float, tuple[int, ...] | None]:
    """Return the error energy as a share of the signal's, and the transposition that gives it.

    Each sample on which the shapes differ adds as much as an output that is wholly wrong can.
    """
    shapes = [(shape_only(expected[ours]), shape_only(found[theirs])) for expected, found in samples]
    axes = range(shapes[0][1].ndim)
    orders: list[tuple[int, ...] | None] = [None]
    unlike = any(expected.shape != found.shape for expected, found in shapes)
    if len(axes) > 2 and (other_format or unlike) and all(found.ndim == len(axes) for _, found in shapes):
        orders += [(0, *axes[2:], 1), (0, axes[-1], *axes[1:-1])]
    best: tuple[float, tuple[int, ...] | None] = (NO_FIT, None)
    for order in orders:
        fits = [np.squeeze(f.transpose(order) if order else f).shape == np.squeeze(e).shape for e, f in shapes]
        if any(fits):
            measured = [
                measure(e[ours], f[theirs].transpose(order) if order else f[theirs], Tolerance())
                for e, f in compress(samples, fits)
            ]
            share = sum(m[1] for m in measured) / (sum(m[0] + m[1] for m in measured) or 1)
            best = min(best, (share + fits.count(False) / len(fits), order), key=lambda fit: fit[0])
    return best


def _assign(costs: Array) -> list[tuple[int, int]]:
    possible = costs < NO_FIT
    if possible.sum(axis=0).max(initial=0) <= 1 and possible.sum(axis=1).max(initial=0) <= 1:
        rows, columns = np.nonzero(possible)
    else:
        from scipy.optimize import linear_sum_assignment

        rows, columns = linear_sum_assignment(costs)
    return [(int(r), int(c)) for r, c in zip(rows, columns, strict=True) if possible[r, c]]
