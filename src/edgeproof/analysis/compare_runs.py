"""Compare two runs: which rows belong together, what changed, and what may explain that."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product, takewhile
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edgeproof.analysis import speed
from edgeproof.analysis.anonymous import HIDDEN
from edgeproof.analysis.naming import bare_source
from edgeproof.analysis.speed import RowTimes, t_quantile
from edgeproof.checks.event_index import EventIndex
from edgeproof.errors import listing
from edgeproof.notes import Note
from edgeproof.schema.comparison import Basis, Compared, Comparison, Difference, RowChange, Side, Slowdown
from edgeproof.schema.record import Block, Record, SetEnded
from edgeproof.schema.result import Group, Machine, Result, Row, Variant

# Which row of one run is which of another: by file name, route and host, wherever the files lay.


class Entry(NamedTuple):
    number: int
    row: Row
    group: Group
    variant: Variant | None
    path: list[str]
    route_words: list[str]


class Pair(NamedTuple):
    old: Entry | None
    new: Entry | None
    # Whether another row would have fitted as well, and only their order decided.
    by_order: bool = False


def path_parts(source: str) -> list[str]:
    """Split a path into its parts. It may be a URL, or another system's path."""
    return re.split(r"[/\\]", bare_source(source))


def entries(result: Result) -> list[Entry]:
    found = []
    for number, row in enumerate(result.rows):
        group = result.groups[row.group]
        variant = None if row.variant is None else group.variants[row.variant]
        found.append(Entry(number, row, group, variant, path_parts(row.model), re.split(r"[/\\,=]", row.route)))
    return found


def _key(entry: Entry) -> tuple[str, ...]:
    """Return what two rows must share to match.

    The interpreter and all folders are left out, since they differ from checkout to checkout.
    """
    head, *settings = re.split(r",(?=[\w.-]+=)", entry.row.route)
    options = {key: value for key, _, value in (setting.partition("=") for setting in settings) if key != "python"}
    bare = (f"{key}={re.sub(rf'^{HIDDEN}[0-9]+$', HIDDEN, path_parts(value)[-1])}" for key, value in options.items())
    return entry.group.host, entry.path[-1], head, *sorted(bare)


def _shared_ending(a: list[str], b: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(a), reversed(b))))


def _likeness(old: Entry, new: Entry) -> tuple[int, ...]:
    a, b = old.variant, new.variant
    return (
        old.path == new.path,
        _shared_ending(old.path, new.path),
        old.row.route == new.row.route and HIDDEN not in old.row.route,
        _shared_ending(old.route_words, new.route_words) * (HIDDEN not in old.row.route),
        ("python" in old.route_words) == ("python" in new.route_words),
        bool(a and b and a.inputs == b.inputs),
        old.group.name == new.group.name,
        bool(a and b and a.sha256 == b.sha256),
        old.row.runtime == new.row.runtime,
    )


def match(old: list[Entry], new: list[Entry]) -> list[Pair]:
    """Pair the rows of two runs: in the old run's order, and then the rows that only the new one has."""
    alike: dict[tuple[str, ...], tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((old, new)):
        for entry in run:
            alike[_key(entry)][side].append(entry)
    pairs: dict[int, Pair] = {}
    taken: set[int] = set()
    for olds, news in alike.values():
        scores = {(a.number, b.number): _likeness(a, b) for a, b in product(olds, news)}
        for i, j in sorted(scores, key=scores.__getitem__, reverse=True):
            if i not in pairs and j not in taken:
                rivals = [(i, b.number) for b in news] + [(a.number, j) for a in olds]
                pairs[i] = Pair(old[i], new[j], any(r != (i, j) and scores[r] == scores[i, j] for r in rivals))
                taken.add(j)
    return [pairs.get(a.number, Pair(a, None)) for a in old] + [Pair(None, b) for b in new if b.number not in taken]


def names(shown: list[Entry]) -> list[str]:
    """Return each entry's file name, with its folder or its model's name where others have the same name."""
    folders, groups = defaultdict(set), defaultdict(set)
    for entry in shown:
        folders[entry.path[-1]].add(tuple(entry.path[-2:]))
    files = ["/".join(e.path[-2:] if len(folders[e.path[-1]]) > 1 else e.path[-1:]) for e in shown]
    for file, entry in zip(files, shown, strict=True):
        groups[file, entry.row.route].add(entry.group.name)
    return [
        f"{e.group.name}: {file}" if len(groups[file, e.row.route]) > 1 else file
        for file, e in zip(files, shown, strict=True)
    ]


# What else differs between two runs, and so may explain a change.

DISTURBANCES = ("machine-busy", "throttled")
MACHINE_FACTS = {"board": "board", "cpu": "CPU", "architecture": "architecture", "cores": "cores"}
MACHINE_FACTS |= {"governor": "governor", "system": "system", "python": "Python"}
# Less than this differs from one boot or hour to the next.
MEMORY_SHARE, DEGREES = 0.05, 10
UNKNOWN = "unknown"


def differences(old: Result, new: Result, pairs: Sequence[Pair]) -> list[Difference]:
    found = [("", "edgeproof", old.version, new.version)]
    for a, b, _ in pairs:
        if a and b and a.variant and b.variant:
            found += [(b.group.host, *fact) for fact in _machines(a.group.machine, b.group.machine)]
            for what, x, y in (
                ("runtime", a.row.runtime, b.row.runtime),
                ("device API", a.row.placement.api, b.row.placement.api),
                ("browser", a.row.placement.browser, b.row.placement.browser),
            ):
                found += [(b.group.host, what, x, y)] if x and y else []
    return [Difference(*each) for each in dict.fromkeys(found) if each[2] != each[3]]


def _machines(old: Machine, new: Machine) -> Iterator[tuple[str, str, str]]:
    for field, what in MACHINE_FACTS.items():
        yield what, str(getattr(old, field) or UNKNOWN), str(getattr(new, field) or UNKNOWN)
    before, after = set(old.cpu_features), set(new.cpu_features)
    if before != after:
        yield "CPU features", listing(sorted(before - after)) or "-", listing(sorted(after - before)) or "-"
    if old.memory_mb and new.memory_mb and abs(new.memory_mb / old.memory_mb - 1) > MEMORY_SHARE:
        yield "memory", f"{old.memory_mb} MB", f"{new.memory_mb} MB"
    if old.celsius and new.celsius and abs(new.celsius - old.celsius) >= DEGREES:
        yield "temperature", f"{old.celsius:.0f} C", f"{new.celsius:.0f} C"


def disturbances(entry: Entry) -> list[str]:
    return [note.code for note in entry.group.notes if note.code in DISTURBANCES]


def on_pair(old: Entry, new: Entry) -> Iterator[Note]:
    if old.variant and new.variant:
        a, b = old.variant, new.variant
        if a.sha256 != b.sha256:
            precision = f", and from {a.precision} to {b.precision}" if a.precision != b.precision else ""
            sizes = f", from {a.bytes:,} to {b.bytes:,} bytes" if a.bytes != b.bytes else ""
            hashes = f"SHA-256 {a.sha256[:8]}, now {b.sha256[:8]}"
            yield Note("file-changed", f"The file changed ({hashes}){sizes}{precision}.")
        if a.inputs != b.inputs:
            was, now = (
                listing([text for text in x if text not in y] or x, 3) for x, y in _both_ways(a.inputs, b.inputs)
            )
            yield Note("inputs-changed", f"Its inputs changed. Old: {was}. New: {now}.")
        was, now = (f"{e.group.data}, task {e.group.task}" for e in (old, new))
        if old.group.data != new.group.data or (old.group.task and new.group.task and was != now):
            was, now = (text.removesuffix(", task None") for text in (was, now))
            yield Note("data-changed", f"It was checked on {was}, and now on {now}.")
    if old.row.route != new.row.route:
        yield Note("route-changed", f"Its route was {old.row.route}.")
    if (x := old.row.accuracy) and (y := new.row.accuracy) and x.metric == y.metric and x.main != y.main:
        what = "top-1 accuracy" if x.metric == "top1" else x.title
        yield Note("accuracy-changed", f"Its {what} went from {x.as_text(x.main)} to {y.as_text(y.main)}.")
    for word, entry, effect in (("old", old, "hide"), ("new", new, "feign")):
        if (codes := disturbances(entry)) and entry.row.calls:
            yield Note("disturbed", f"The {word} run was disturbed ({listing(codes)}), which can {effect} a slowdown.")


def _both_ways(a: list[str], b: list[str]) -> tuple[tuple[list[str], list[str]], ...]:
    return (a, b), (b, a)


def why_no_pass(entry: Entry) -> str:
    row = entry.row
    if row.status != "ok":
        causes = [note.message for note in row.notes if note.code in (row.status, "skipped")]
        causes += [note.message for note in entry.group.notes if note.code == "link-lost"]
        return next(iter(causes), "The new run ended before this row did.")
    checks = [f"{name}: {check.summary}" for name, check in row.checks.made.items() if check.verdict == row.verdict]
    return f"Now {row.verdict}" + "".join(f"; {text.rstrip('.')}" for text in checks) + "."


def on_runs(old: Result, new: Result, pairs: Sequence[Pair]) -> Iterator[Note]:
    if not any(pair.old and pair.new for pair in pairs):
        yield Note("nothing-matched", "No row is in both runs. Rows are matched by file name, route and host.")
    hosts = [sorted({group.host for group in result.groups}) for result in (old, new)]
    if hosts[0] != hosts[1]:
        yield Note("hosts-differ", f"The old run was on {listing(hosts[0])}, and the new one on {listing(hosts[1])}.")
    if (old.created, old.rows) == (new.created, new.rows):
        yield Note("same-run", "Both are the same run.")
    elif old.created > new.created:
        yield Note("old-is-newer", "The old run was made after the new one. Check their order.")
    for word, result in (("old", old), ("new", new)):
        if not result.complete:
            yield Note("incomplete", f"The {word} run is not complete, and its unfinished rows do not count as passes.")
    if old.anonymous:
        message = (
            "An anonymous run hides its machine and paths, so they may differ unseen. Boards are matched in order."
        )
        yield Note("anonymous", message)
    if old.tuning and new.tuning:
        yield Note("tuning", "Two searches may end on different finalists, so only the default must be in both.")


# The change in time between two runs that were not interleaved, so that the machine may have drifted.

DEFAULT_DRIFT = 0.05
# A disturbed run's allowance is this many times as large.
DISTURBED = 2
# For a bare p50, which tells nothing of what disturbed it.
COARSE_DRIFT, COARSE_CALLS = 0.5, 10
QUIET_SHARE = 0.1
# The share of a run's rounds that are compared at least, and the distance within which all count as alike.
ALIKE_SHARE, ALIKE = 1 / 3, 0.06
# A model's time follows the yardstick's to about this power. The interval allows for any from 0 to 1.
FOLLOWING = 0.65


class Round(NamedTuple):
    """A round's median inference time, and what the yardstick took just before."""

    set: int
    ms: float
    yardstick: int | None


class Level(NamedTuple):
    """The logarithm of a run's time, and how far off that may be."""

    value: float
    error: float


def _quiet_level(rounds: Sequence[Round]) -> Level:
    """Return a run's time from the fast rounds of its faster sets, since other programs only ever add time."""
    sets = [sorted(each.ms for each in rounds if each.set == number) for number in {each.set for each in rounds}]
    logs = sorted(math.log(times[int(QUIET_SHARE * len(times))]) for times in sets)
    faster = logs[: (len(logs) + 1) // 2]
    # Not divided by the root of their number: the sets share their minute, so its drift does not average out.
    return Level(fmean(faster), t_quantile(len(logs) - 1) * stdev(faster))


def from_sets(old: Sequence[Round], new: Sequence[Round], drifts: tuple[float, float]) -> Slowdown:
    """Return the slowdown between the quietest rounds of two runs.

    `drifts` is by how much the old run, and the new one, may have been slowed unseen.
    """
    return _drifting_slowdown("sets", _quiet_level(old), _quiet_level(new), drifts, 0)


def by_yardstick(old: Sequence[Round], new: Sequence[Round], drifts: tuple[float, float]) -> Slowdown:
    """Return the slowdown between rounds in which the core was equally fast.

    That is as fast as it was for a good while in both runs.
    """
    runs = [np.log([(each.ms, each.yardstick or 1) for each in rounds]).T for rounds in (old, new)]
    common = max(np.quantile(yardsticks, ALIKE_SHARE / 2) for _, yardsticks in runs)
    levels, gaps = [], []
    for times, yardsticks in runs:
        apart = yardsticks - common
        near = abs(apart) <= max(ALIKE, np.quantile(abs(apart), ALIKE_SHARE))
        # The lower quartile, since a neighbour in the caches slows the model and not the yardstick.
        below, level, above = map(float, np.quantile((times - FOLLOWING * apart)[near], (0.15, 0.25, 0.35)))
        levels.append(Level(level, (above - below) / 2))
        gaps.append(float(np.median(apart[near])))
    return _drifting_slowdown("yardstick", levels[0], levels[1], drifts, gaps[1] - gaps[0])


def _drifting_slowdown(basis: Basis, old: Level, new: Level, drifts: tuple[float, float], gap: float) -> Slowdown:
    """Return the slowdown between two levels, with an interval that allows for drift.

    `gap` is how much slower the yardstick still was in the new run's rounds than in the old one's.
    """
    shifts = FOLLOWING * gap, (FOLLOWING - 1) * gap
    up = math.hypot(old.error, new.error, math.log1p(drifts[0]), max(shifts))
    down = math.hypot(old.error, new.error, math.log1p(drifts[1]), min(shifts))
    change = new.value - old.value
    bounds = math.expm1(change - down), math.expm1(change + up)
    return Slowdown(basis, math.exp(old.value), math.exp(new.value), math.expm1(change), *bounds)


def from_medians(old: float, new: float, calls: int, drift: float) -> Slowdown:
    ratio, reach = new / old, 1 + max(drift, COARSE_DRIFT)
    if calls < COARSE_CALLS:
        return Slowdown("p50", old, new, ratio - 1, None, None)
    return Slowdown("p50", old, new, ratio - 1, ratio / reach - 1, ratio * reach - 1)


def from_cycles(old: int, new: int) -> Slowdown:
    change = (new - old) / old
    return Slowdown("cycles", old, new, change, change, change)


# The Comparison of two runs.

PLACEMENT_FACTS = ("evidence", "device", "software", "ops", "ops_on_device", "partitions", "precision", "left_over")
# The share of its time that a row must spend on the CPU, to count as computing there.
COMPUTING = 0.3


class Run(NamedTuple):
    """A run to compare. `rounds` has those of each row with enough sets, and is empty without the run's record."""

    name: str
    result: Result
    rounds: Mapping[int, Sequence[Round]]


def rounds_of(record: Record) -> dict[int, list[Round]]:
    event_index, found = EventIndex(record), {}
    for row, candidate in record.header.candidates.items():
        whole = {each.set for each in event_index.all(SetEnded, group=candidate.group)}
        blocks = [block for block in event_index.all(Block, row=row) if block.set in whole]
        rounds = RowTimes(blocks).levelled()
        if len(rounds) >= speed.MIN_SETS and not record.header.plan.groups[candidate.group].timing.survey:
            found[row] = [Round(b.set, rounds[b.set][b.round] / 1e6, b.yardstick_ns) for b in blocks]
    return found


def compare_runs(old: Run, new: Run, max_slowdown: float, allowance: float) -> Comparison:
    olds, news = entries(old.result), entries(new.result)
    pairs = match(olds, news)
    searches = bool(old.result.tuning and new.result.tuning)
    skipped = [entry for entry in news if entry.variant is None]

    def change(name: str, pair: Pair) -> RowChange:
        row = _row(name, pair, skipped, expected=not searches or bool(pair.old and pair.old.number == 0))
        if pair.old and pair.new and _on_other_samples(pair.old, pair.new):
            message = "Its time depends on the input, and the runs timed other samples, so its speed is not judged."
            return replace(row, notes=[*row.notes, Note("time-depends-on-input", message)])
        if pair.old and pair.new and (found := _slowdown(old, new, pair.old, pair.new, allowance)):
            too_slow = found.low is not None and found.low > max_slowdown
            notes = [*row.notes, *_on_speed(found, max_slowdown)]
            return replace(row, slowdown=found, too_slow=too_slow, notes=notes)
        return row

    rows = list(map(change, names([entry for a, b, _ in pairs if (entry := b or a)]), pairs))
    if (winners := _winners(old.result, new.result)) and winners not in {_numbers(pair) for pair in pairs}:
        a, b = olds[winners[0]], news[winners[1]]
        rows.append(change(f"the winner: {a.path[-1]}, now {b.path[-1]}", Pair(a, b)))
    return Comparison(
        passed=not any(row.regressed for row in rows),
        max_slowdown=max_slowdown,
        drift=allowance,
        old=Compared(old.name, old.result.created, old.result.complete),
        new=Compared(new.name, new.result.created, new.result.complete),
        rows=rows,
        differences=differences(old.result, new.result, pairs),
        notes=[*on_runs(old.result, new.result, pairs), *_on_method(rows, allowance)],
    )


def _on_other_samples(a: Entry, b: Entry) -> bool:
    """Return whether a row's time depends on the input, and the runs timed different samples.

    A run that names no timed samples took only the first.
    """
    varies = any(note.code == "time-depends-on-input" for entry in (a, b) for note in entry.row.notes)
    chosen = {(each.group.data, each.row.timed_samples or 1) for each in (a, b)}
    return varies and bool(a.row.fps and b.row.fps) and len(chosen) > 1


def _numbers(pair: Pair) -> tuple[int | None, int | None]:
    return pair.old.number if pair.old else None, pair.new.number if pair.new else None


def _winners(old: Result, new: Result) -> tuple[int, int] | None:
    """Return the best rows of two searches for the same kind of speed, or None."""
    alike = old.tuning and new.tuning and old.tuning.goal == new.tuning.goal != "size"
    return (old.best, new.best) if alike and old.best is not None and new.best is not None else None


def _side(entry: Entry | None) -> Side | None:
    if entry is None:
        return None
    r = entry.row
    return Side(
        entry.number, r.model, r.route, r.status, r.verdict, r.runtime, r.latency_ms.p50, r.memory_mb, r.placement
    )


def _row(name: str, pair: Pair, skipped: Sequence[Entry], expected: bool) -> RowChange:
    """Return what changed in a row, apart from its speed. `expected` is whether the new run should have the row."""
    a, b = pair.old, pair.new
    old, new, shown = _side(a), _side(b), b or a
    assert shown
    lost = bool(old and old.passed and (not new.passed if new else expected))
    row = RowChange(name, shown.row.route, shown.group.host, old, new, lost_pass=lost)
    notes = []
    if lost:
        here = [e for e in skipped if e.group.host == shown.group.host]
        cause = b or next((e for e in here if e.path[-1] == shown.path[-1]), None)
        cause = cause or next((e for e in here if e.group.name == shown.group.name and not e.group.variants), None)
        notes.append(Note("lost-pass", why_no_pass(cause) if cause else "The new run has no such row."))
    if pair.by_order:
        notes.append(Note("matched-by-order", "Nothing tells it from another row, so they were matched in order."))
    if a and b:
        notes += on_pair(a, b)
        x, y = a.row, b.row
        moved = any(getattr(x.placement, fact) != getattr(y.placement, fact) for fact in PLACEMENT_FACTS)
        row = replace(
            row,
            placement_changed=bool(x.runtime and y.runtime and moved),
            memory_change_mb=y.memory_mb - x.memory_mb if x.memory_mb and y.memory_mb else None,
        )
        if x.status == y.status == "ok" and bool(x.fps) != bool(y.fps):
            notes.append(Note("not-timed", f"Only the {'old' if x.fps else 'new'} run timed it."))
    return replace(row, notes=notes)


def _slowdown(old: Run, new: Run, a: Entry, b: Entry, allowance: float) -> Slowdown | None:
    x, y = a.row, b.row
    if x.placement.simulated and y.placement.simulated:
        return from_cycles(x.cycles, y.cycles) if x.cycles and y.cycles else None
    if not x.fps or not y.fps:
        return None
    if (before := old.rounds.get(a.number)) and (after := new.rounds.get(b.number)):
        hiding, feigning = (allowance * (DISTURBED if disturbances(e) else 1) for e in (a, b))
        measured = _follows_yardstick(a, b) and all(each.yardstick for each in (*before, *after))
        return (by_yardstick if measured else from_sets)(before, after, (hiding, feigning))
    # This is the p50 or, with several inferences at once, the time between two results.
    return from_medians(1000 / x.fps, 1000 / y.fps, min(x.calls, y.calls), allowance)


def _follows_yardstick(a: Entry, b: Entry) -> bool:
    """Return whether both rows compute on the CPU of the same kind of machine, so that the yardstick applies.

    The yardstick is a loop in Python. It says nothing of another machine, or of time spent waiting for a device.
    """
    x, y = ((e.group.machine.cpu, e.group.machine.board, e.group.machine.python) for e in (a, b))
    return x == y and all(
        not row.placement.accelerator and (row.cpu_ms or 0) * (row.fps or 0) / 1000 > COMPUTING
        for row in (a.row, b.row)
    )


def _on_speed(found: Slowdown, limit: float) -> Iterator[Note]:
    if found.low is None:
        yield Note("no-interval", f"Its speed is not judged: that takes {COARSE_CALLS} inferences in each run.")
    elif found.basis == "p50":
        message = (
            "Only the p50s are compared, so only a gross slowdown shows. A narrower interval needs both runs' "
            f"folders, with {speed.MIN_SETS} sets each: the default of `run`, and --thorough for `micro`."
        )
        yield Note("coarse", message)
    elif found.low <= limit < found.value:
        yield Note("maybe-slower", "It may be slower than the limit allows, but drift could explain that.")


def _on_method(rows: Sequence[RowChange], allowance: float) -> Iterator[Note]:
    timed = [row.slowdown for row in rows if row.slowdown and row.slowdown.basis != "cycles"]
    if len(timed) > 1 and {each.direction for each in timed} in ({"slower"}, {"faster"}):
        message = f"Every timed row is {timed[0].direction}. Look for a cause that they share, such as the machine."
        yield Note("all-moved", message)
    if timed:
        message = (
            f"Separate runs are not interleaved, so each interval allows for {allowance * 100:g}% of drift or more. "
            "To see smaller changes, give one run both files, or both interpreters by python=."
        )
        yield Note("not-interleaved", message)
    elif not any(row.slowdown for row in rows):
        yield Note("no-times", "No row was timed in both runs, so nothing is known of their speed.")
