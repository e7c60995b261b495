"""Statistics of timing. Inferences are not independent, so each set of fresh processes is one observation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from statistics import NormalDist, fmean, median, median_high, stdev
from typing import NamedTuple

import numpy as np

from edgeproof.schema.performance import Change, Latency, Speedup
from edgeproof.schema.record import Block

MIN_SETS = 6
# Two-sided 97 %, reported as 95 %: the rest pays for stopping as soon as the interval is narrow.
QUANTILE = 0.985
NARROW = 0.015
EQUIVALENT = 0.02
# With fewer inferences, the slowest of them could lie below the percentile one time in 800.
CALLS_NEEDED = {50: 1, 90: 64, 95: 130, 99: 662}

# The median inference time of each round, by set and round.
Rounds = Mapping[int, Mapping[int, float]]


def latency(times_ns: Sequence[int]) -> Latency:
    if not times_ns:
        return Latency()
    times = np.array(times_ns) / 1e6
    percentiles = {f"p{p}": float(np.percentile(times, p)) for p, n in CALLS_NEEDED.items() if len(times) >= n}
    return Latency(
        mean=float(times.mean()),
        min=float(times.min()),
        max=float(times.max()),
        sd=float(times.std(ddof=1)) if len(times) > 1 else None,
        **percentiles,
    )


def typical(times_ns: Sequence[int], at_once: int) -> float:
    """Return the median time or, with several inferences at once, the time between two results.

    Speed-ups then compare rates.
    """
    return max(median(times_ns) if at_once == 1 else fmean(times_ns) / at_once, 1)


def round_medians(blocks: Iterable[Block]) -> dict[int, dict[int, float]]:
    rounds: dict[int, dict[int, float]] = {}
    for block in blocks:
        rounds.setdefault(block.set, {})[block.round] = typical(block.times_ns, block.at_once)
    return rounds


def as_one_set(rounds: Rounds) -> dict[int, dict[int, float]]:
    """Return a survey's sets as the rounds of one set.

    Loads into the same process are not independent, and so give no interval.
    """
    return {0: dict(enumerate(median(each.values()) for each in rounds.values()))} if rounds else {}


def speedup_of_sets(baseline: Rounds, candidate: Rounds) -> Speedup:
    """Return how many times as fast the candidate is. Only rounds that both ran are compared."""
    sets = []
    for number in baseline.keys() & candidate.keys():
        shared = baseline[number].keys() & candidate[number].keys()
        if shared:
            sets.append(median(math.log(baseline[number][r] / candidate[number][r]) for r in shared))
    if not sets:
        return Speedup()
    centre = fmean(sets)
    if len(sets) < MIN_SETS:
        return Speedup(math.exp(centre), verdict="inconclusive")
    return with_interval(centre, half_width(sets))


def with_interval(centre: float, reach: float) -> Speedup:
    """Return a speed-up from the centre and the half-width of its interval, both as logarithms."""
    low, high = math.exp(centre - reach), math.exp(centre + reach)
    return Speedup(math.exp(centre), low, high, _change(low, high))


def half_width(values: Sequence[float]) -> float:
    return t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))


def t_quantile(degrees: int) -> float:
    """Return Student's t at QUANTILE.

    The Cornish-Fisher series is within 0.1 % from five degrees on, and spares importing SciPy.
    """
    z = NormalDist().inv_cdf(QUANTILE)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / degrees**power for power, term in enumerate(terms)))


def _change(low: float, high: float) -> Change:
    if low > 1 / (1 + EQUIVALENT) and high < 1 + EQUIVALENT:
        return "equivalent"
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def narrow_enough(intervals: Iterable[Speedup], half_width: float = NARROW) -> bool:
    """Return whether timing can stop. This looks only at widths, never at which side of 1 an interval lies."""
    return all(s.low and s.high and math.log(s.high / s.low) / 2 <= half_width for s in intervals)


# A row's times by sample: whether they depend on the input, and the speed-up where they do.

# The slowest sample's median over the quickest's: from where it is worth telling, and from where no noise explains it.
NOTABLE, GROSS = 1.15, 3.0
# The same, where the quickest sample has so few inferences that it may only have had the machine to itself.
GROSS_FOR_FEW = 10.0
SHUFFLES = 2000
TESTED_CALLS = 600
# Samples whose times lie within about this factor are compared as one kind.
ALIKE = 1.5
# In median absolute deviations: about two standard deviations.
KEPT_DEVIATIONS = 3

# A sample's level in each of two rows.
Kind = tuple[int, int]


class RowTimes:
    """One row's timed inferences. `survey` is whether all its sets were in one process, and so give no interval."""

    def __init__(self, blocks: Iterable[Block], survey: bool = False) -> None:
        self.blocks, self.survey = list(blocks), survey
        rounds = round_medians(self.blocks)
        self.rounds = as_one_set(rounds) if survey else rounds

    @cached_property
    def _calls(self) -> dict[int, list[int]]:
        calls = defaultdict(list)
        for block in self.blocks:
            for sample, ns in zip(block.samples, block.times_ns, strict=False):
                calls[sample].append(max(ns, 1))
        return calls

    @cached_property
    def medians(self) -> dict[int, float]:
        """By sample, the median inference time in nanoseconds."""
        return {sample: median(times) for sample, times in self._calls.items()}

    @cached_property
    def depends_on_input(self) -> bool:
        if len(self.medians) < 2 or max(self.medians.values()) < NOTABLE * min(self.medians.values()):
            return False
        # Noise only adds time. One inference can take any time, but hardly all inferences on one sample.
        quickest = min(self.medians, key=self.medians.__getitem__)
        slow = (GROSS if len(self._calls[quickest]) > 2 else GROSS_FOR_FEW) * self.medians[quickest]
        if any(len(times) > 2 and min(times) > slow for times in self._calls.values()):
            return True
        if sum(ns > slow for ns in self.medians.values()) > max(2, len(self.medians) / 3):
            return True
        return _beyond_chance(self.blocks)

    @cached_property
    def levels(self) -> dict[int, int]:
        """By sample, how many factors of `ALIKE` it lies from the typical one.

        The quicker inferences have the least noise.
        """
        if not self.depends_on_input:
            return dict.fromkeys(self.medians, 0)
        quick = {sample: sorted(times)[len(times) // 4] for sample, times in self._calls.items()}
        typical = median_high(quick.values())
        return {sample: round(math.log(ns / typical, ALIKE)) for sample, ns in quick.items()}

    @cached_property
    def turns(self) -> dict[tuple[int, int], dict[int, float]]:
        """By set and round, the typical time of each sample in that turn."""
        found = {}
        for block in self.blocks:
            calls = defaultdict(list)
            for sample, ns in zip(block.samples, block.times_ns, strict=True):
                calls[sample].append(ns)
            found[block.set, block.round] = {k: typical(times, block.at_once) for k, times in calls.items()}
        return found

    def real_time_factor(self, seconds: Mapping[int, float]) -> float | None:
        """Return the time for the timed samples over the audio that they cover. `seconds` has that for each."""
        timed = self.medians.keys() & seconds.keys()
        audio = sum(seconds[sample] for sample in timed)
        return sum(self.medians[sample] for sample in timed) / 1e9 / audio if audio else None

    def levelled(self) -> Rounds:
        """Return the rounds as if each sample took the mean time, so that turns on other samples can be compared."""
        if not self.depends_on_input:
            return self.rounds
        mean, rounds = fmean(self.medians.values()), defaultdict[int, dict[int, float]](dict)
        for (number, turn), times in self.turns.items():
            rounds[number][turn] = mean * median(ns / self.medians[sample] for sample, ns in times.items())
        return rounds


def _beyond_chance(blocks: Sequence[Block]) -> bool:
    """Return whether samples differ more than in any shuffle of the times within their sets (a permutation test)."""
    sets: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for block in blocks:
        sets[block.set] += zip(block.samples, block.times_ns, strict=True)
    tested = [calls[: TESTED_CALLS // min(len(sets), MIN_SETS)] for calls in sets.values()]
    rng, samples, shuffled = np.random.default_rng(0), [], []
    for calls in tested:
        # Ranks, so that an outlier counts for no more than any slow inference.
        ranks = np.argsort(np.argsort([ns for _, ns in calls])) - (len(calls) - 1) / 2
        shuffled.append(np.vstack([ranks, rng.permuted(np.tile(ranks, (SHUFFLES, 1)), axis=1)]))
        samples += [sample for sample, _ in calls]
        if len(samples) >= TESTED_CALLS:
            break
    table, owners = np.hstack(shuffled), np.array(samples)
    spread = sum(table[:, owners == each].sum(1) ** 2 / samples.count(each) for each in set(samples))
    return bool(spread[0] > np.max(spread[1:]))  # type: ignore[index]


def speedup(baseline: RowTimes, candidate: RowTimes) -> Speedup:
    """Return how many times as fast the candidate is: over all samples together, where time depends on the input."""
    shared = baseline.medians.keys() & candidate.medians.keys()
    if not shared or not (baseline.depends_on_input or candidate.depends_on_input):
        return speedup_of_sets(baseline.rounds, candidate.rounds)
    if baseline.survey:
        totals = [sum(row.medians[k] for k in shared) / row.blocks[0].at_once for row in (baseline, candidate)]
        return Speedup(totals[0] / totals[1], verdict="inconclusive")
    kinds = {sample: (baseline.levels[sample], candidate.levels[sample]) for sample in shared}
    pairs, counts = _pairs_by_kind(baseline, candidate, kinds), Counter(kinds.values())
    if not pairs:
        return Speedup()
    pairs = _without_hiccups(pairs)
    centre, sets = _total_ratio(pairs, counts), {pair.set for each in pairs.values() for pair in each}
    if len(sets) < MIN_SETS:
        return Speedup(math.exp(centre), verdict="inconclusive")
    # A jackknife over the sets. With one kind of sample, it is the usual interval.
    without = [_total_ratio(pairs, counts, number) for number in sets]
    return with_interval(centre, half_width(without) * (len(sets) - 1))


class _Pair(NamedTuple):
    """Two rows on one sample in one round, in logarithms: the ratio of their times, and the mean of the two."""

    set: int
    ratio: float
    time: float


def _pairs_by_kind(baseline: RowTimes, candidate: RowTimes, kinds: Mapping[int, Kind]) -> dict[Kind, list[_Pair]]:
    pairs = defaultdict(list)
    for place in sorted(baseline.turns.keys() & candidate.turns.keys()):
        ours, theirs = baseline.turns[place], candidate.turns[place]
        for sample in ours.keys() & theirs.keys():
            first, second = math.log(ours[sample]), math.log(theirs[sample])
            pairs[kinds[sample]].append(_Pair(place[0], first - second, (first + second) / 2))
    return pairs


def _without_hiccups(pairs: Mapping[Kind, Sequence[_Pair]]) -> dict[Kind, list[_Pair]]:
    """Winsorize the ratios around their kind's median. One set has too few of a kind for a median of its own."""
    centres = {kind: median(pair.ratio for pair in each) for kind, each in pairs.items()}
    reach = KEPT_DEVIATIONS * median(abs(pair.ratio - centres[kind]) for kind, each in pairs.items() for pair in each)
    return {
        kind: [pair._replace(ratio=min(max(pair.ratio, centre - reach), centre + reach)) for pair in pairs[kind]]
        for kind, centre in centres.items()
    }


def _total_ratio(
    pairs: Mapping[Kind, Sequence[_Pair]], counts: Mapping[Kind, int], without: int | None = None
) -> float:
    """Return the log ratio of the two rows' times for all samples. `counts` has the samples of each kind."""
    ours = theirs = 0.0
    for kind, each in pairs.items():
        if kept := [pair for pair in each if pair.set != without]:
            ratio, time = fmean(pair.ratio for pair in kept), fmean(pair.time for pair in kept)
            ours += counts[kind] * math.exp(time + ratio / 2)
            theirs += counts[kind] * math.exp(time - ratio / 2)
    return math.log(ours / theirs)
