"""The passes that put each candidate under a load pattern, one after the other."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from edgeproof.checks.values import Array
from edgeproof.errors import Refusal
from edgeproof.execute.checking.timed_samples import TimedSamples
from edgeproof.execute.context import Context
from edgeproof.hosts.base import HostLost
from edgeproof.inputs.power.log import with_power_log
from edgeproof.inputs.slots import batch_axes
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.schema.plan import Loads
from edgeproof.schema.record import Driven, During, Pattern
from edgeproof.worker.messages import Job, LoadEvent, LoadPatternEvent
from edgeproof.worker.runtimes.base import Streams

SECONDS, LOGGED_SECONDS = 3, 20
FEWEST_FRAMES = 10
MOST_BATCH_BYTES = 2**30


def patterns_of(loads: Loads) -> Iterator[tuple[Pattern, float, float]]:
    """Yield each load pattern to apply, with its setting and its duration in seconds."""
    seconds = loads.duration or SECONDS
    yield from (("streams", count, seconds) for count in loads.streams)
    yield from (("batch", size, seconds) for size in loads.batch)
    yield from (("rate", rate, max(seconds, FEWEST_FRAMES / rate)) for rate in loads.rate)
    if loads.energy or loads.power_log:
        yield "energy", 0, loads.duration or (LOGGED_SECONDS if loads.power_log else 2 * SECONDS)
    if loads.sustain:
        yield "sustain", loads.sustain, loads.sustain


def apply_loads(context: Context, timed: TimedSamples) -> None:
    for row, candidate in context.timed.items():
        if candidate.route.streams > 1:
            _overlap(context, timed, row)
    passes = [(*each, row) for each in patterns_of(context.group.plan.loads) for row in context.timed]
    whole, done = sum(seconds for _, _, seconds, _ in passes), 0.0
    for pattern, setting, seconds, row in passes:
        doing, began = f"Row {row + 1} under load: {pattern}" + (f" {setting:g}" if setting else ""), time.monotonic()
        context.progress(doing, done / whole)
        job = _job(context, timed, row, pattern, int(setting))
        if isinstance(job, str):
            context.note(row, Note("load-not-applied", job))
            continue
        rate = setting if pattern == "rate" else None
        # A batch's time is recorded together with whether its answers are right.
        batched: list[Driven] = []
        for reply in _replies(context, job, pattern, seconds, rate):
            if reply["event"] == "failed":
                what = f"--{pattern} {setting:g}" if setting else f"--{pattern}"
                context.note(row, Note("load-failed", f"With {what}: {reply['message']}"))
            elif reply["event"] == "load":
                event = _driven(context, row, pattern, setting, reply)
                (batched.append if pattern == "batch" else context.writer.add)(event)
            elif pattern == "batch":
                verified, agrees = timed.verified_batches(row, reply, int(setting))
                context.writer.add(verified, *(replace(each, agrees=agrees) for each in batched))
            else:
                context.writer.add(timed.verified(row, reply, pattern, setting))
            context.note_concurrent_runs()
            context.progress(doing, (done + min(time.monotonic() - began, seconds)) / whole)
        done += seconds


def _overlap(context: Context, timed: TimedSamples, row: int) -> None:
    """Check a route's streams with overlapping inferences. Nothing is timed here, so each can be verified."""
    context.progress(f"Checking the streams of row {row + 1}", 0)
    job = _job(context, timed, row, "overlap", 0)
    assert not isinstance(job, str)
    for reply in context.host.agent.apply_load(job=job, pattern="overlap", seconds=0, rate=None):
        if reply["event"] == "failed":
            context.fail(row, reply["status"], f"With several inferences at once: {reply['message']}")
        elif reply["event"] == "verified":
            context.writer.add(timed.verified(row, reply, "overlap"))


def _replies(
    context: Context, job: Job, pattern: Pattern, seconds: float, rate: float | None
) -> Iterator[LoadPatternEvent]:
    """Apply a load pattern, and yield the agent's replies.

    An agent that dies costs this pass alone: the rows have their verdicts and their times.
    """
    context.note_concurrent_runs()
    try:
        yield from context.host.agent.apply_load(job=job, pattern=pattern, seconds=seconds, rate=rate)
    except HostLost as lost:
        context.home.restart()
        message = f"The process that runs the workers died ({lost})."
        yield {"event": "failed", "key": job["key"], "status": "crashed", "message": message}


def _job(context: Context, timed: TimedSamples, row: int, pattern: During, setting: int) -> Job | str:
    """Return the job for one pattern, or a message that says why it cannot be applied."""
    group, candidate = context.group, context.group.candidates[row]
    lists, taken = timed.inputs([row])
    route, samples = candidate.route, lists[taken[row]]
    if pattern == "streams":
        kind = routes.device_of(route).streams
        if setting > 1 and kind is Streams.NONE:
            return f"{route.runtime}:{route.device} takes one inference at a time, so --streams {setting} was left out."
        route = replace(route, streams=setting, threads=1 if kind is Streams.THREADS else route.threads)
    job = group.job(str(row), candidate.variant, route)
    job["cores"] = context.cores[: job["threads"]] if job["pinned"] else []
    if pattern != "batch":
        return job | {"samples": samples, "digests": timed.digests(row)}
    axes = batch_axes(group.models[candidate.variant].inputs, [value.shape for value in samples[0]])
    if not any(axis is not None for axis in axes):
        return "Its batch size is fixed, so --batch was left out."
    if setting * max(sum(value.nbytes for value in each) for each in samples) > MOST_BATCH_BYTES:
        return f"A batch of {setting} would take over 1 GiB, and was left out."
    batches = [_joined([samples[place] for place in places], axes) for places in timed.batches(setting)]
    for described, value in zip(job["spec"]["inputs"], batches[0], strict=True):
        described["shape"] = value.shape
    return job | {"samples": batches, "digests": [None] * len(batches)}


def _joined(samples: list[list[Array]], axes: Sequence[int | None]) -> list[Array]:
    return [
        samples[0][k] if axis is None else np.concatenate([sample[k] for sample in samples], axis)
        for k, axis in enumerate(axes)
    ]


def _driven(context: Context, row: int, pattern: Pattern, setting: float, reply: LoadEvent) -> Driven:
    event = msgspec.convert({**reply, "event": "driven", "row": row, "pattern": pattern, "setting": setting}, Driven)
    if pattern == "energy":
        shift = time.time() - reply["now"]  # A board's clock is seldom that of whoever logs the meter.
        event = replace(event, phases=[(start + shift, end + shift) for start, end in event.phases])
        if log := context.group.plan.loads.power_log:
            try:
                event = with_power_log(event, Path(log))
            except Refusal as refusal:
                later = "Once the log is whole, run: edgeproof report RUN --power-log FILE"
                context.note(row, Note("power-log", f"{refusal.problem} {later}"))
    return event
