"""Measure how outputs differ from their reference, without masked scores and padding, and judge that by the SNR."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

from edgeproof.checks.pieces import Array as Array
from edgeproof.checks.pieces import Derived, flat_pieces
from edgeproof.formats.description import Tensor
from edgeproof.notes import Note
from edgeproof.schema.record import Difference, Observations
from edgeproof.schema.result import OutputError, Verdict

# Masks: telling the scores that a model has ruled out from large negative amounts.

# Models rule a score out by making it this low. Where both sides do, it is no signal.
MASKED = -9999.0
MINUS_INFINITY = -1e9


@dataclass(frozen=True)
class Masking:
    """The extremes of some finite values, which show where their masks begin. Two of these can be added."""

    highest: float = 0
    highest_low: float = -float("inf")
    # The lowest value above MASKED, and the lowest above MINUS_INFINITY.
    lowest_usual: float = 0
    lowest_amount: float = 0

    @staticmethod
    def of(pieces: Iterable[Array]) -> "Masking":
        whole = Masking()
        for values in pieces:
            lowest, highest = values.min(initial=0), values.max(initial=0)
            if lowest > MASKED:
                whole += Masking(highest, lowest_usual=lowest, lowest_amount=lowest)
            else:
                usual, amount = (values[values > level].min(initial=0) for level in (MASKED, MINUS_INFINITY))
                whole += Masking(highest, values[values <= MASKED].max(), usual, amount)
        return whole

    def __add__(self, other: "Masking") -> "Masking":
        return Masking(
            max(self.highest, other.highest),
            max(self.highest_low, other.highest_low),
            min(self.lowest_usual, other.lowest_usual),
            min(self.lowest_amount, other.lowest_amount),
        )

    @property
    def level(self) -> float:
        """The level up to which values are masks.

        A mask stands far below all else; a large negative amount does not.
        """
        apart = self.lowest_usual > 0.1 * self.highest_low and self.lowest_amount > 1.1 * self.highest_low
        return MASKED if apart else MINUS_INFINITY

    @property
    def largest(self) -> float:
        """The largest magnitude of a value that is no mask."""
        return max(self.highest, -(self.lowest_usual if self.level == MASKED else self.lowest_amount))


def masked(values: Array) -> Array:
    """Return which scores are ruled out."""
    return values <= Masking.of([values]).level


# Measuring how outputs differ from their reference, one sample at a time.

Outputs = Mapping[str, Array]

# A reference has moved between two samples when it changed by a tenth.
MOVED_DB = 20
# Sums of squares of the largest doubles would overflow, and JSON has no infinity.
HUGE = 1e100


@dataclass(frozen=True)
class Tolerance:
    """How near counts as the same: a share of the output's largest value, or an absolute step."""

    relative: float = 1e-4
    step: float = 0.0
    labels: bool = False
    # Whether -inf can be a mask. In an fp16 file that masks nothing, it is an overflow.
    masks: bool = True
    # Whether each row's highest value is taken off first.
    centred: bool = False


def decibels(signal: float, noise: float) -> float:
    return math.inf if noise == 0 else -math.inf if signal == 0 else 10 * (math.log10(signal) - math.log10(noise))


def measure(reference: Array, output: Array, tolerance: Tolerance) -> tuple[float, float, float, bool]:
    """Return the signal and noise energies, the largest error, and whether every value is within the tolerance."""
    comparable = np.squeeze(reference).shape == np.squeeze(output).shape
    if tolerance.labels or reference.dtype.kind not in "biuf" or output.dtype.kind not in "biuf":
        wrong = sum(map(np.count_nonzero, _unequal(reference, output))) if comparable else max(reference.size, 1)
        return float(reference.size), float(wrong), float(wrong > 0), not wrong

    def expected() -> Iterator[Array]:
        return _finite_pieces(reference, tolerance.centred)

    def found() -> Iterator[Array]:
        return _finite_pieces(output, tolerance.centred)

    if not comparable:  # An output of another shape counts as wholly wrong.
        sums = _Sums((piece, np.zeros_like(piece)) for piece in expected())
        return sums.signal, sums.noise + 1e-18, max(sums.largest, 1e-9), False
    sums = _Sums(zip(expected(), found(), strict=True))
    if sums.lowest <= MASKED:
        # A quantized output masks with the lowest value that it can hold.
        level, own_level = Masking.of(expected()).level, max(0.9 * MASKED, min(piece.min() for piece in found()))
        pairs = zip(expected(), found(), strict=True)
        sums = _Sums((e[kept], f[kept]) for e, f in pairs if (kept := (e > level) | (f > own_level)).any())
    allowed = max(tolerance.relative * max(sums.highest, -sums.lowest), tolerance.step * 1.001, 1e-12)
    return sums.signal, sums.noise, sums.largest, sums.largest <= allowed


class _Sums:
    """Energies and extremes over pairs of pieces, the reference's first. The second of each pair is overwritten."""

    def __init__(self, pairs: Iterable[tuple[Array, Array]]) -> None:
        self.signal = self.noise = self.largest = self.lowest = self.highest = 0.0
        for expected, found in pairs:
            error = np.subtract(found, expected, out=found)
            self.signal += float(expected @ expected)
            self.noise += float(error @ error)
            self.largest = float(np.abs(error, out=error).max(initial=self.largest))
            self.lowest = float(expected.min(initial=self.lowest))
            self.highest = float(expected.max(initial=self.highest))


def _unequal(first: Array, second: Array) -> Iterator[Array]:
    return (a != b for a, b in zip(flat_pieces(np.squeeze(first)), flat_pieces(np.squeeze(second)), strict=True))


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and not any(map(np.any, _unequal(first, second)))


def _finite_pieces(values: Array, centred: bool = False) -> Iterator[Array]:
    pieces = flat_pieces(np.squeeze(values))
    if centred and values.size and np.isfinite(highest := values.max(-1, keepdims=True)).all():
        offsets = flat_pieces(np.squeeze(np.broadcast_to(highest, values.shape)))
        pieces = (piece.astype(np.float32) - offset for piece, offset in zip(pieces, offsets, strict=True))
    return map(_finite, pieces)


def _finite(values: Array) -> Array:
    wide = values.astype(np.float64)
    if values.itemsize <= 4 and np.isfinite(values).all():  # The usual case, and several times as quick.
        return wide
    return np.nan_to_num(wide, posinf=0, neginf=MINUS_INFINITY).clip(-HUGE, HUGE)


def differences(
    references: Sequence[Outputs], outputs: Sequence[Outputs], tolerances: Mapping[str, Tolerance]
) -> dict[str, Difference]:
    found = {}
    for name, tolerance in tolerances.items():
        rows = [measure(r[name], o[name], tolerance) for r, o in zip(references, outputs, strict=True)]
        signal, noise, largest, close = map(list, zip(*rows, strict=True))
        sizes = [reference[name].size for reference in references]
        neighbours = zip(references, [*references[1:], references[0]], strict=True)
        variation = [_variation(one[name], other[name], tolerance) for one, other in neighbours]
        found[name] = Difference(signal, noise, sizes, largest, close, tolerance.labels, variation)
    return found


def _variation(one: Array, other: Array, tolerance: Tolerance) -> float:
    """Return the energy of what sets an output apart from another sample's.

    Two of different sizes are compared where both have values, or their constant part would count as variation.
    """
    if one.shape == other.shape or one.ndim != other.ndim:
        return measure(one, other, tolerance)[1] / 2
    shared = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=True))
    count = one[shared].size
    return measure(one[shared], other[shared], tolerance)[1] / 2 * one.size / count if count else 0.0


def is_misshapen(reference: Array, output: Array) -> bool:
    """Return whether an output has other sizes than its reference. One that is only flattened has not."""
    ours, theirs = np.squeeze(reference).shape, np.squeeze(output).shape
    return reference.size != output.size or (len(ours) == len(theirs) and ours != theirs)


def faults(
    outputs: Sequence[Outputs],
    references: Sequence[Outputs] | None,
    tolerances: Mapping[str, Tolerance],
    may_be_empty: bool,
) -> list[Note]:
    """Return notes on what is wrong whatever the reference's numbers are: NaN, infinities and empty outputs."""
    notes = []
    for name in outputs[0]:
        if spoiled := _non_finite(name, outputs, references or outputs, tolerances[name].masks):
            shared = references and _non_finite(name, references, references, tolerances[name].masks)
            blame = " So does its reference: the model or its input is at fault, not the runtime." if shared else ""
            notes.append(Note("non-finite", f"The output {name} holds {spoiled}.{blame}"))
        if not may_be_empty and all(each[name].size == 0 for each in outputs):
            notes.append(Note("empty-output", f"The output {name} is empty. Is the input too small for the model?"))
    return notes


def _non_finite(name: str, outputs: Sequence[Outputs], references: Sequence[Outputs], masks: bool) -> str | None:
    """Return which non-finite values an output holds, or None.

    -inf is allowed where the reference masks the same scores, and some are left unmasked.
    """
    lows, highs = np.array([_extremes(each[name]) for each in outputs]).T
    if np.isnan(lows).any():
        return "NaN"
    masks = masks and bool(np.isfinite(highs).any())
    for low, high, output, reference in zip(lows, highs, outputs, references, strict=True):
        if high == np.inf or (low == -np.inf and not (masks and _masks_as(output[name], reference[name]))):
            return "infinite values"
    return None


def _extremes(values: Array) -> tuple[float, float]:
    """Return the lowest and the highest float. Both are NaN if any value is."""
    if values.dtype.kind != "f" or not values.size:
        return np.inf, -np.inf
    return float(values.min()), float(values.max())


def _masks_as(output: Array, reference: Array) -> bool:
    """Return whether the reference has a mask wherever the output is infinite."""
    if reference.size != output.size:
        return False
    level = Masking.of(_finite_pieces(reference)).level
    pairs = zip(_finite_pieces(reference.reshape(output.shape)), flat_pieces(np.squeeze(output)), strict=True)
    return all((expected[np.isinf(found)] <= level).all() for expected, found in pairs)


def staleness(
    references: Sequence[Outputs], outputs: Sequence[Outputs], tolerances: Mapping[str, Tolerance]
) -> tuple[int, int]:
    """Count how often the reference moved between two inferences, and how often the output then stayed behind."""
    moved = stale = 0
    for (old_reference, old), (reference, new) in pairwise(zip(references, outputs, strict=True)):
        changed = [
            name
            for name, tolerance in tolerances.items()
            if (found := measure(reference[name], old_reference[name], tolerance))
            and decibels(*found[:2]) < MOVED_DB
            and not found[3]
        ]
        moved += bool(changed)
        stale += bool(changed) and all(
            _are_equal(new[name], old[name]) or measure(old_reference[name], new[name], tolerances[name])[3]
            for name in changed
        )
    return moved, stale


def merge(parts: Iterable[Observations]) -> Observations:
    samples: list[int] = []
    outputs: dict[str, Difference] = {}
    task: dict[str, list[float]] = {}
    readings: dict[str, dict[str, list[float]]] = {}
    notes: dict[str, Note] = {}
    moved = stale = 0
    for part in parts:
        samples += part.samples
        for name, more in part.outputs.items():
            whole = outputs.setdefault(name, Difference([], [], [], [], [], more.labels))
            for column in ("signal", "noise", "size", "largest", "close", "variation"):
                getattr(whole, column).extend(getattr(more, column))
        _extend(task, part.task)
        for name, columns in part.readings.items():
            _extend(readings.setdefault(name, {}), columns)
        for note in part.faults:  # Each batch names its first sample of a wrong shape, and one says it all.
            notes.setdefault(note.code if note.code == "wrong-shape" else note.message, note)
        moved, stale = moved + part.moved, stale + part.stale
    return Observations(samples, outputs, task, list(notes.values()), moved, stale, readings)


def _extend(columns: dict[str, list[float]], more: Mapping[str, list[float]]) -> None:
    for name, values in more.items():
        columns.setdefault(name, []).extend(values)


# Judging a difference by its signal-to-noise ratio, against a limit that fits the precision and the model.

# Kernels that compute the same file at this precision agree at least this well, in dB.
SAME_FILE_DB = {"fp32": 60.0, "tf32": 40.0, "fp16": 30.0, "bf16": 25.0, "int": 30.0}
LABELS_DB = 30.0
# Correct int8 kernels stay within about 5 dB of a model's rounding noise; saturating ones are 10 dB or more off.
ROUNDING_MARGIN_DB = 8.0
# An output of zeros scores 0 dB, so a limit near that proves nothing.
LOWEST_LIMIT_DB = 6.0
GROSS_DB = 3.0
FAR_BELOW_DB = 12.0
# For models whose rounding noise cannot be measured, such as those that take tokens.
NOISIEST_SOUND_INT_DB = 12.0
# Correct fp16 and bf16 kernels move by this much from one set of samples to another.
NEAR_MISS_DB = 2.0
# A miss is no accident when most samples have this many times their own rounding noise.
MOST, NOISIER = 0.6, 3
FEW_SAMPLES = 8
MANY_SAMPLES = 100


def coarsest(*precisions: str | None) -> str:
    """Return the key of SAME_FILE_DB for the coarsest arithmetic among these."""
    text = " ".join(filter(None, precisions))
    if re.search(r"int(4|8|16)|packed", text):
        return "int"
    return next((name for name in ("bf16", "fp16", "tf32") if name in text), "fp32")


def snr_db(difference: Difference, without_worst: int = 0) -> float:
    noise = sorted(difference.noise)[: len(difference.noise) - without_worst]
    return decibels(sum(difference.signal) * len(noise) / len(difference.noise), sum(noise))


def rounding_noise(name: str, samples: list[int], spread: Observations, aimed: Observations) -> list[float] | None:
    """Return each sample's rounding noise: how far trusted kernels move when their input is nudged.

    `spread` probed samples evenly, and `aimed` probed those on which a candidate differed most.
    """
    if name not in spread.outputs:
        return None
    probes = defaultdict(list)
    for each in (spread, aimed):
        for sample, noise in zip(each.samples, each.outputs[name].noise if each.outputs else (), strict=True):
            probes[sample].append(noise)
    typical = fmean(spread.outputs[name].noise)
    return [fmean(probes[sample]) if sample in probes else typical for sample in samples]


def rounding_db(difference: Difference, rounding: list[float] | None) -> float | None:
    return None if rounding is None else decibels(sum(difference.signal), sum(rounding))


def drowns_variation(difference: Difference) -> bool:
    """Return whether the error is about as large as what the input changes in the output.

    A large constant in the output keeps the SNR high even then.
    """
    variation = 0 if all(difference.close) else sum(difference.variation)
    return (
        len(difference.noise) >= FEW_SAMPLES and variation > 0 and decibels(variation, sum(difference.noise)) < GROSS_DB
    )


def judge_same_file(difference: Difference, precision: str, rounding: list[float] | None) -> tuple[Verdict, float]:
    """Judge one output of a candidate against the same file on trusted kernels. Return the limit used too."""
    limit = min(SAME_FILE_DB[precision], LABELS_DB if difference.labels else math.inf)
    if (own := rounding_db(difference, rounding)) is not None:
        limit = min(limit, own - ROUNDING_MARGIN_DB)
    snr, shown, count = snr_db(difference), max(limit, LOWEST_LIMIT_DB), len(difference.noise)
    if all(difference.close) or snr >= shown:
        return "pass", shown
    if rounding is None and precision == "int":
        return ("fail" if snr < NOISIEST_SOUND_INT_DB else "unchecked"), shown
    if precision == "fp32" or snr < limit - FAR_BELOW_DB:
        return "fail", shown
    if rounding is None and snr >= limit - NEAR_MISS_DB:
        return "unchecked", shown
    noisier = sum(noise > NOISIER * own for noise, own in zip(difference.noise, rounding or (), strict=False))
    throughout = snr < limit and count >= FEW_SAMPLES and noisier >= MOST * count
    return ("fail" if throughout or _below(difference, limit, math.ceil(count / MANY_SAMPLES)) else "unchecked"), shown


def judge_variant(difference: Difference, limit: float, lossy: bool, thin: bool) -> Verdict:
    """Return the verdict on one output of a variant against the baseline's."""
    snr = snr_db(difference)
    if all(difference.close) or (snr >= limit and not (lossy and thin)):
        return "pass"
    if not lossy or snr < min(GROSS_DB, limit):
        return "fail"
    return "fail" if _below(difference, limit, int(len(difference.noise) < MANY_SAMPLES)) and not thin else "unchecked"


def _below(difference: Difference, limit: float, excused: int) -> bool:
    """Return whether the SNR misses the limit without the `excused` worst samples.

    Rounding now and then tips a sample far over, so the worst few alone must not fail a row.
    """
    return len(difference.noise) > 2 and snr_db(difference, excused) < limit


def output_error(name: str, difference: Difference, limit: float | None, rounding: float | None) -> OutputError:
    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    rms = math.sqrt(sum(difference.noise) / max(sum(difference.size), 1))
    return OutputError(name, max(difference.largest), rms, finite(snr_db(difference)), limit, finite(rounding))


# Leaving out what a model gives for padding tokens. No program uses it, and it must never count as agreement.

NAMED_AS_MASK = re.compile(r"(attention|input|attn)_?mask|^mask$", re.I)
NOT_TOKENS = re.compile(r"mask|type|segment|position|len", re.I)


def token_input(inputs: Sequence[Tensor]) -> Tensor | None:
    """Return the input that takes token ids."""
    ids = (t for t in inputs if t.dtype in ("int32", "int64") and not NOT_TOKENS.search(t.name))
    return next((t for t in ids if len(t.shape or (1, None)) == 2 and (t.valid_range or "ids" in t.name)), None)


@dataclass(frozen=True)
class Padding:
    """One sample's token ids, and which of its positions hold a real token."""

    ids: Array | None = None
    real: Array | None = None

    @property
    def tokens(self) -> Array | None:
        return self.ids if self.ids is None or self.real is None else self.ids[self.real]

    def cut(self, outputs: Outputs) -> Outputs:
        """Return the outputs with a batch of one, and only the real tokens' rows."""
        if self.real is None or self.real.all():
            return outputs
        return Derived(outputs, lambda name: self._real_rows(name, outputs[name]))

    def _real_rows(self, name: str, value: Array) -> Array:
        if self.real is None or not self._fits(name, value):
            return value
        places = np.flatnonzero(self.real)
        if len(self.real) == 1 and len(places) and np.ptp(places) < len(places):  # One run needs no copy.
            return value[:, places[0] : places[-1] + 1]
        return np.asarray(value[self.real][None])

    def _fits(self, name: str, value: Array) -> bool:
        # A pooled embedding can be as wide as the input is long, so a single row must be named as a token's score.
        by_token = value.ndim == 3 or (value.ndim == 2 and bool(re.search("logit|start|end", name, re.I)))
        return self.real is not None and by_token and value.shape[:2] == self.real.shape


def padding_ids(samples: Sequence[Array]) -> set[int]:
    """Return the ids that pad token arrays of mixed lengths: those of which many samples have a run at an end.

    Most such arrays have no padding, and a sentence can end in a repeated token.
    """
    runs: Counter[int] = Counter()
    for ids in (each for each in samples if each.ndim == 2 and each.shape[1] > 1):
        runs.update({int(end[0]) for row in ids for end in (row[:2], row[-2:]) if end[0] == end[1]})
    return {token for token, count in runs.items() if count >= max(2, len(samples) / 2)}


def find_padding(tensors: Sequence[Tensor], values: Sequence[Array], pads: Collection[int] | None = None) -> Padding:
    """Find a sample's padding by its attention mask or, without one, by a run of the same id at either end.

    `pads` has the ids that can be padding, where not all can.
    """
    given = {tensor.name: value for tensor, value in zip(tensors, values, strict=True) if value.ndim == 2}
    source = token_input(tensors)
    ids = given.get(source.name) if source else None
    mask = next((value != 0 for name, value in given.items() if NAMED_AS_MASK.search(name)), None)
    if mask is not None and ids is not None:  # With a cache, the mask covers the earlier tokens too.
        mask = mask[:, -ids.shape[1] :]
    if mask is not None and mask.any() and (ids is None or ids.shape == mask.shape):
        return Padding(ids, mask)
    if ids is None or not ids.size:
        return Padding()
    after_start, before_end = (np.cumsum(each != each[:, :1], axis=1) > 0 for each in (ids, ids[:, ::-1]))
    if pads is not None:
        after_start |= ~np.isin(ids[:, :1], list(pads))
        before_end |= ~np.isin(ids[:, -1:], list(pads))
    # The token at each run's inner end may be a real one.
    real = np.roll(after_start, -1, axis=1) & np.roll(before_end[:, ::-1], 1, axis=1)
    real[:, 0], real[:, -1] = after_start[:, :2].any(1), before_end[:, :2].any(1)
    return Padding(ids, real | ~real.any(1, keepdims=True))
