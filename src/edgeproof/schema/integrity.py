"""Checks that a stored record or result is consistent, so that the code that reads it can rely on that.

A run may stop at any line, so a record that only ends early is valid. One that lacks a line elsewhere is not.
"""

import math
from collections import Counter, defaultdict
from datetime import datetime

from edgeproof.errors import Refusal
from edgeproof.schema import record as events
from edgeproof.schema.record import Event, Header, Record
from edgeproof.schema.result import METRIC_TITLES, Result, Row

FIX = "Restore it, or run again."
# The latency histogram's last bin: an inference that took centuries.
LAST_BIN = 22_000
SHORTEST_SECONDS = 1e-9
ONCE = (
    events.Opened,
    events.Scored,
    events.Changed,
    events.Checked,
    events.Sampled,
    events.Stepped,
    events.Prompted,
    events.Continued,
    events.Deepened,
    events.Loaded,
    events.Memory,
    events.GroupEnded,
    events.Tuned,
    events.HandedOver,
)


class Damage(Exception):
    pass


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Damage(problem)


def damaged(record: Record, detail: str) -> Refusal:
    return Refusal(f"The record in {record.folder} is damaged: {detail}.", FIX)


def require_consistent(record: Record) -> Record:
    place = "its header"
    try:
        _check_header(record.header)
        checker = _EventChecker(record.header)
        for number, event in enumerate(record.events, 1):
            place = f"event {number}"
            checker.take(event)
    except Damage as damage:
        raise damaged(record, f"in {place}, {damage}") from None
    return record


def require_consistent_result(result: Result, name: str) -> Result:
    try:
        for row in result.rows:
            _check_row(row, result)
        _require(result.best is None or result.best < len(result.rows), "its best row is missing")
    except Damage as damage:
        raise Refusal(f"{name} is damaged: {damage}.", FIX) from None
    return result


def _check_row(row: Row, result: Result) -> None:
    _require(row.group < len(result.groups), "a row's group is missing")
    _require(row.variant is None or row.variant < len(result.groups[row.group].variants), "a row's variant is missing")
    _require(not row.accuracy or getattr(row.accuracy, row.accuracy.metric) is not None, "a row's accuracy is missing")
    latency = row.latency_ms
    ordered = [ms for ms in (latency.min, latency.p50, latency.p90, latency.p95, latency.p99, latency.max) if ms]
    _require(ordered == sorted(ordered), "a row's percentiles are out of order")
    if row.fps and any(note.code == "throughput" for note in row.notes):
        at_once = row.fps * (latency.mean or 0) / 1000
        _require(at_once > 1 and math.isclose(at_once, round(at_once), rel_tol=1e-3), "a row's fps and mean disagree")
    elif row.fps or latency.p50:
        _require(math.isclose((row.fps or 0) * (latency.p50 or 0), 1000, rel_tol=1e-3), "a row's fps and p50 disagree")


def _check_header(header: Header) -> None:
    groups, plans = header.groups, header.plan.groups
    _require(groups and len(groups) == len(plans), "the groups are not those of the plan")
    _require(all(plan.variants for plan in plans), "a group of the plan has no variants")
    _require(not header.plan.micro or all(group.variants for group in groups), "a network has no file")
    rows = sorted([*header.candidates, *(each.row for each in header.skipped)])
    _require(rows == list(range(len(rows))), "a row is missing, or is there twice")
    _require(all(each.group < len(groups) for each in header.skipped), "a skipped row's group is missing")
    for each in header.candidates.values():
        _require(each.group < len(groups) and each.variant < len(groups[each.group].variants), "a row has no file")
    for number, group in enumerate(groups):
        _require(all(variant.hashes for variant in group.variants), "a file has no hash")
        _require(header.machine_of(number).cores, "a machine has no cores")
    try:
        datetime.fromisoformat(header.created)
    except ValueError:
        raise Damage("its date is none") from None


class _EventChecker:
    """Checks each event against the header, and against the events before it."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.rows: dict[int, list[int]] = defaultdict(list)
        for row, candidate in header.candidates.items():
            self.rows[candidate.group].append(row)
        self.seen: set[tuple[object, ...]] = set()
        self.samples: dict[tuple[object, ...], set[int]] = defaultdict(set)
        self.answered: dict[tuple[int, int | None], set[int]] = defaultdict(set)
        self.failed: set[int] = set()
        self.referenced: dict[tuple[int, int], bool] = {}
        self.sets: Counter[int] = Counter()
        # By row and set.
        self.rounds: Counter[tuple[int, int]] = Counter()
        self.split: dict[int, tuple[bool, bool]] = {}
        self.verified: Counter[int] = Counter()

    def take(self, event: Event) -> None:
        group = self._group_of(event)
        if isinstance(event, ONCE):
            self._once(type(event), group, getattr(event, "row", None), getattr(event, "set", None))
        if hasattr(event, "set"):
            _require(event.set == self.sets[group], "a set is missing, or is there twice")
        _check_alone(event, self.header.groups[group].samples)
        match event:
            case events.Failed():
                self.failed.add(event.row)
            case events.Referenced():
                self.referenced[group, event.variant] = event.route is not None
            case events.Compared():
                self._compared(event)
            case events.Forced():
                self._forced(event)
            case events.Answered():
                self.answered[group, event.row].update(sample for sample, top in event.answers.items() if top)
                for row in (None, event.row):
                    _require(event.changed.keys() <= self.answered[group, row], "an answer that changed is missing")
            case events.Scored() if event.loss:
                _require(
                    event.row is not None and self._has(events.Scored, group), "the baseline's metrics are missing"
                )
            case events.Checked():
                self._checked(group)
            case events.Block():
                self._block(event, group)
            case events.Verified(observations=seen):
                _require(seen is None or seen.outputs or seen.faults, "the outputs that were compared are missing")
                self.verified[event.row] += event.during == "timing"
            case events.Memory():
                self._require_loaded(group, event.row, event.set)
            case events.SetEnded():
                self._set_ended(event)
            case events.Driven() if event.pattern != "sustain":
                self._once(event.row, event.pattern, event.setting, event.seconds)
            case events.Tuned():
                _require({0, *event.finalists} <= set(self.rows[0]), "a finalist is missing")
                _require(len(self.header.groups) == 1, "a search has several groups")
            case events.HandedOver():
                kept = (variant for each in event.variants.values() for variant in each)
                _require(all(each < len(self.header.groups[0].variants) for each in kept), "a kept file is missing")
            case events.GroupEnded():
                _require(not self._alive(group) or self._has(events.Checked, group), "the checks have no end")
                open_set = (self._has(events.Loaded, group, row, self.sets[group]) for row in self._alive(group))
                _require(not any(open_set), "a set has no end")

    def _group_of(self, event: Event) -> int:
        group, row = getattr(event, "group", None), getattr(event, "row", None)
        if row is not None:
            _require(row in self.header.candidates, f"there is no row {row}")
            _require(group in (None, self.header.candidates[row].group), f"row {row} is in another group")
            group = self.header.candidates[row].group
        group = group or 0
        _require(group < len(self.header.groups), f"there is no group {group}")
        variants = self.header.groups[group].variants
        _require(isinstance(event, events.Noted) or getattr(event, "variant", 0) < len(variants), "a file is missing")
        return group

    def _once(self, *key: object) -> None:
        _require(key not in self.seen, "an earlier event is repeated")
        self.seen.add(key)

    def _has(self, kind: type, group: int, row: int | None = None, number: int | None = None) -> bool:
        return (kind, group, row, number) in self.seen

    def _alive(self, group: int) -> list[int]:
        return [row for row in self.rows[group] if row not in self.failed]

    def _compared(self, event: events.Compared) -> None:
        variants = range(len(self.header.groups[event.group].variants))
        subjects = self.rows[event.group] if event.kind in ("runtime", "overall") else variants
        _require(event.subject in subjects, "what was compared is missing")
        seen, variant = (
            event.observations,
            self.header.candidates[event.subject].variant if event.kind == "runtime" else -1,
        )
        # Only a row that no reference could run has nothing to be compared with.
        alone = event.kind == "runtime" and not self.referenced.get((event.group, variant))
        _require(seen.outputs or seen.faults or alone, "the outputs that were compared are missing")
        if not event.kind.startswith(("rounding", "redrawn")):  # Those measure each sample many times.
            known, more = self.samples[event.group, event.kind, event.subject], seen.samples
            before = len(known)
            known.update(more)
            _require(len(known) == before + len(more), "a sample is compared twice")

    def _forced(self, event: events.Forced) -> None:
        record = self.header.groups[event.group]
        subjects = self.rows[event.group] if event.kind in ("runtime", "overall") else range(len(record.variants))
        _require(self._has(events.Prompted, event.group) and event.subject in subjects, "what was compared is missing")
        known = self.samples[event.group, event.kind, event.subject]
        _require(event.sample not in known and event.sample < record.samples, "a passage is compared twice")
        _require(len(event.places) == len(event.kl) == len(event.same), "some tokens are missing")
        known.add(event.sample)

    def _checked(self, group: int) -> None:
        count = self.header.groups[group].samples
        for row in self._alive(group):
            _require(self._has(events.Opened, group, row), f"row {row} was never opened")
            _require(len(self.samples[group, "runtime", row]) == count, f"some checks of row {row} are missing")
            # Only a row whose outputs do not match the baseline's has no answers to score against the labels.
            if self._has(events.Scored, group):
                compared = self.header.candidates[row].variant == 0 or len(self.samples[group, "overall", row]) == count
                _require(not compared or self._has(events.Scored, group, row), f"the metrics of row {row} are missing")

    def _require_loaded(self, group: int, row: int, number: int) -> None:
        _require(self._has(events.Loaded, group, row, number), f"row {row} was never loaded")

    def _block(self, block: events.Block, group: int) -> None:
        self._require_loaded(group, block.row, block.set)
        _require(block.round == self.rounds[block.row, block.set], "a round is missing, or is there twice")
        self.rounds[block.row, block.set] += 1
        split, sampled = self.split.setdefault(block.row, (bool(block.submit_ns), bool(block.samples)))
        _require(sampled == bool(block.samples), "some inferences have no sample")
        _require(block.times_ns and len(block.submit_ns) == split * len(block.times_ns), "some times are missing")

    def _set_ended(self, event: events.SetEnded) -> None:
        self.sets[event.group] += 1
        timed = [row for row in self._alive(event.group) if self._has(events.Loaded, event.group, row, 0)]
        if self._has(events.Sampled, event.group):
            _require(all(self.verified[row] > event.set for row in timed), "some timed inferences were not verified")
        if event.together:
            _require(len({self.rounds[row, event.set] for row in timed}) <= 1, "a round is missing")


def _check_alone(event: Event, samples: int) -> None:
    """Check what must hold for an event regardless of the events before it."""
    match event:
        case events.Compared(observations=seen) | events.Verified(observations=events.Observations() as seen):
            _require(all(sample < samples for sample in seen.samples), "a sample is missing")
            for each in seen.outputs.values():
                sizes = {len(column) for column in (each.signal, each.noise, each.size, each.largest, each.close)}
                whole = sizes == {len(seen.samples)} and len(each.variation) in (0, len(seen.samples))
                _require(whole and seen.samples, "some of an output's differences are missing")
        case events.Block():
            _require(len(event.samples) in (0, len(event.times_ns)), "some inferences have no sample")
            _require(max(event.samples, default=0) < max(samples, 1), "a sample is missing")
        case events.Stepped():
            _require(len(event.places) == samples, "some steps of a recording are missing")
        case events.Labelled():
            _require(len(event.truth) in (0, samples), "some labels are missing")
        case events.Answered():
            _require(all(0 <= sample < samples for sample in event.answers), "a sample is missing")
        case events.Scored():
            lengths = {len(values) for values in event.metrics.values()}
            whole = event.metric in event.metrics and event.metrics.keys() <= METRIC_TITLES.keys() - {"top1", "top5"}
            _require(whole and len(lengths) == 1 and 0 not in lengths, "some metrics are missing")
            _require(len(event.loss) in (0, 1, *lengths) and 0 < event.samples <= samples, "some labels are missing")
        case events.Changed():
            _require(len(event.answers) <= event.count <= samples, "more answers changed than there are")
            _require(all(answer.sample < samples for answer in event.answers), "a sample is missing")
        case events.Located(divergence=found):
            _require(found.first is None or found.first in found.layers, "the layer that diverges is missing")
        case events.Counted():
            _require(event.samples and event.macs and (event.clock_mhz or 1) > 1e-6, "an engine has no size or clock")
        case events.Driven():
            _check_driven(event)


def _check_driven(event: events.Driven) -> None:
    _require(event.calls and event.seconds >= SHORTEST_SECONDS, "a load has no inferences or no length")
    _require(all(number <= LAST_BIN for number, _ in event.bins), "an inference took longer than any can")
    if event.watts:
        _require(len(event.phases) == 3 and {len(each) for each in event.watts.values()} == {3}, "a phase is missing")
        _require(event.phases[1][1] > event.phases[1][0] and sum(event.calls), "the busy phase is empty")
