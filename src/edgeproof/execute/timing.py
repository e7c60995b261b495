"""The passes that time and profile a group's candidates."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

import msgspec

from edgeproof.analysis import speed
from edgeproof.analysis.speed import RowTimes
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.placement import find
from edgeproof.execute.checking.timed_samples import TimedSamples
from edgeproof.execute.context import Context
from edgeproof.formats.graph import Node
from edgeproof.hosts.base import HostLost
from edgeproof.notes import Note
from edgeproof.schema.performance import Placement
from edgeproof.schema.plan import Timing
from edgeproof.schema.record import Block, Conditions, Event, Kernel, Loaded, Memory, Profiled, SetEnded
from edgeproof.worker.messages import Job, Tensors, TimingEvents
from edgeproof.worker.messages import Kernel as Seen

# The pass that times: asks the host for sets, records them, and decides when to stop.

MOST_SETS = 100
FEWEST_CALLS_A_SET = 10
# Without --budget, in seconds a candidate: the aim for one set's rounds, and when even six sets are given up.
SET_SECONDS = 0.25
GIVING_UP_SECONDS = 120.0
# Until a set has shown it: what starting, loading and warming up cost a candidate.
ASSUMED_OVERHEAD_SECONDS = 0.2
# A search confirms only notable gains, which this half-width of the interval is enough to show.
CONFIRMED_WIDTH = 0.04

KINDS: dict[str, type[Loaded | Block | Memory | Conditions | SetEnded]] = {
    "loaded": Loaded,
    "block": Block,
    "memory": Memory,
    "conditions": Conditions,
    "set": SetEnded,
}


@dataclass(frozen=True)
class Schedule:
    """The decisions of the timing pass, apart from any clock."""

    timing: Timing
    candidates: int

    @property
    def refining_seconds(self) -> float:
        """The time up to which sets beyond the sixth are added, for a narrower interval."""
        return self.timing.budget or 4 + 1.5 * self.candidates

    def calls(self, number: int) -> int | None:
        """Return how many inferences this set counts, 0 when all are done, or None without --runs."""
        runs = self.timing.runs
        if runs is None:
            return None
        if self.timing.rounds:
            return runs - 1 if number < self.timing.rounds else 0
        sets = speed.MIN_SETS if runs >= speed.MIN_SETS * FEWEST_CALLS_A_SET else 1
        return runs // sets + (number < runs % sets) if number < sets else 0

    def seconds(self, number: int, spent: float, overhead: float | None) -> float:
        """Return how long this set's rounds may take."""
        if self.timing.budget is None:
            return SET_SECONDS * self.candidates
        overhead = ASSUMED_OVERHEAD_SECONDS * self.candidates if overhead is None else overhead
        left = self.timing.budget - spent
        share = left / max(1, speed.MIN_SETS - number)
        # Where six sets cannot fit, starting processes should not use up all of the budget.
        return 0.9 * (share - overhead) if share > 1.1 * overhead else min(overhead, left / 2)

    def goes_on(self, done: int, spent: float, last: float, narrow: bool) -> bool:
        """Return whether to time another set. `last` is how long the latest one took."""
        if self.timing.budget is not None and spent + last > self.timing.budget * 1.02:
            return False
        if self.timing.runs is not None:
            return bool(self.calls(done))
        if self.timing.survey or (done >= speed.MIN_SETS and (narrow or done >= MOST_SETS)):
            return False
        allowed = self.refining_seconds if done >= speed.MIN_SETS else GIVING_UP_SECONDS * self.candidates
        return self.timing.budget is not None or spent + last <= allowed

    def share_done(self, sets: float, spent: float) -> float:
        planned = speed.MIN_SETS if self.calls(1) != 0 else 1
        return min(sets / planned, 1.0 if self.timing.runs else spent / self.refining_seconds, 1.0)


class Timed(Protocol):
    """What is timed. `calls` is the inferences of a set, where that is not chosen by their time."""

    calls: int | None

    def announce(self) -> None: ...

    def inputs(self, rows: list[int]) -> tuple[list[list[Tensors]], dict[int, int]]: ...

    def job(self, row: int) -> Job: ...


def time_group(context: Context, timed: Timed) -> None:
    if not context.timed or context.group.plan.timing.runs == 0:
        return
    group, timing = context.group, context.group.plan.timing
    schedule = Schedule(timing, len(context.timed))
    timed.announce()
    # The agent keeps them for the later sets.
    samples: list[list[Tensors]] | None
    samples, taken = timed.inputs(list(context.timed))
    blocks: dict[int, list[Block]] = defaultdict(list)
    started, overhead, first = time.monotonic(), None, 0
    context.note_concurrent_runs()
    for number in range(timing.rounds or MOST_SETS):
        spent = time.monotonic() - started
        context.progress(f"Timing {group.name}, set {number + 1}", schedule.share_done(number, spent))
        jobs = [
            timed.job(row) | {"variant": taken[row], "peak_bytes": context.peak_bytes[row]} for row in context.timed
        ]
        agent, calls = context.host.agent, schedule.calls(number) or timed.calls
        if timing.survey:
            replies = agent.survey_set(jobs=jobs, samples=samples, cores=context.cores, calls=calls)
        else:
            replies = agent.run_set(
                jobs=jobs,
                samples=samples,
                cores=context.cores,
                calls=calls,
                seed=group.plan.seed * MOST_SETS + number,
                seconds=schedule.seconds(number, spent, overhead),
                warmup=timing.warmup or 0 if timed.calls else timing.warmup,
                limit=timing.budget and timing.budget - spent,
                first=first,
            )
        events, first = _record(context, timed, number, replies)
        samples = None
        context.note_concurrent_runs()
        for event in events:
            if isinstance(event, Block):
                blocks[event.row].append(event)
        last = time.monotonic() - started - spent
        overhead = last - sum(event.seconds for event in events if isinstance(event, Conditions))
        enough = CONFIRMED_WIDTH if group.plan.trial else speed.NARROW
        narrow = number + 1 >= speed.MIN_SETS and _is_narrow([RowTimes(blocks[row]) for row in context.timed], enough)
        if not context.timed or not schedule.goes_on(number + 1, spent + last, last, narrow):
            break


def _is_narrow(rows: list[RowTimes], half_width: float) -> bool:
    return speed.narrow_enough((speed.speedup(rows[0], row) for row in rows[1:]), half_width)


def _record(context: Context, timed: Timed, number: int, replies: Iterable[TimingEvents]) -> tuple[list[Event], int]:
    """Write a set's events as they come. Return them, and the sample with which the next set begins."""
    events: list[Event] = []
    reports, first = [], 0
    checked = timed if isinstance(timed, TimedSamples) else None  # A decode step brings its own verdict.
    for reply in replies:
        written = len(events)
        for message in reply["events"]:
            row = int(str(message.get("key", -1)))
            if message["event"] == "failed":
                context.fail(row, message["status"], message["message"])
                continue
            if message["event"] == "verified":
                if checked:
                    checked.set_aside(message)
                    reports.append((row, message))
                continue
            if message["event"] == "block" and checked:
                message["samples"] = [checked.samples[place] for place in message["samples"]]
            if message["event"] == "set":  # Outputs are compared only now, when nothing is being timed.
                events += [checked.verified(*each) for each in reports if checked]
                first = message["next"]
            fields = {**message, "group": context.group.number, "set": number, "row": row}
            del fields["event"]  # The record has tags of its own.
            events.append(msgspec.convert(fields, KINDS[message["event"]]))
        context.writer.add(*events[written:])
    return events, first


# The pass that profiles: after the timing and in processes of its own, since a profiler slows what it watches.

AIM_NS = 0.5e9
FEWEST_CALLS, MOST_CALLS = 3, 40


def profile_group(context: Context, timed: EventIndex) -> None:
    group, alive = context.group, context.timed
    inputs = group.feed.sample(0)
    for done, (row, candidate) in enumerate(alive.items()):
        context.progress(f"Profiling {group.name}", done / len(alive))
        inference_ns = median([time for block in timed.all(Block, row=row) for time in block.times_ns] or [AIM_NS])
        calls = min(max(round(AIM_NS / max(inference_ns, 1)), FEWEST_CALLS), MOST_CALLS)
        loaded = timed.last(Loaded, row=row)
        job = group.job(str(row), candidate.variant, candidate.route)
        job |= {"inputs": inputs[candidate.variant], "cores": loaded.cores if loaded else []}
        if isinstance(seen := _kernels_of(context, job, calls), str):
            context.note(row, Note("profile-failed", f"It could not be profiled; its times stand. {seen}"))
        else:
            nodes = group.nodes(candidate.variant)
            context.writer.add(Profiled(row, [_kernel(each, context.placements[row], nodes) for each in seen]))


def _kernels_of(context: Context, job: Job, calls: int) -> list[Seen] | str:
    """Profile a job, and return the kernels that ran, or an error message."""
    try:
        reply = context.host.agent.profile(job=job, calls=calls)
    except HostLost as lost:
        context.home.restart()
        return str(lost)
    if reply["event"] == "failed":
        return reply["message"]
    return reply["kernels"] or "It saw no kernels."


def _kernel(seen: Seen, placement: Placement, nodes: Sequence[Node]) -> Kernel:
    index = find(seen["type"], seen["index"], seen["name"], nodes)
    name = seen["name"] or ("" if index is None else nodes[index].name)
    device = placement.short_device if seen["on_device"] else "CPU" if placement.accelerator else "builtin"
    return Kernel(seen["type"], name, index, device, seen["kernel"], seen["us"], seen["queued"])
