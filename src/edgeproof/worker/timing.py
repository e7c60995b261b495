"""Times one set: a fresh process per candidate, then short rounds in mirrored random order.

The quick method (a survey) is here too. It times one candidate after the other, in pooled workers.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import threading
import time
from statistics import median
from typing import Callable, Generator, Iterator

from . import machine, system, yardstick
from .messages import Job, Loaded, Started, Times, TimingEvent, TimingEvents
from .process import Failure, WorkerProcess

MAX_ROUNDS = 24
MIN_ROUNDS = 2
MAX_BLOCK_CALLS = 20_000
# Six sets of this many inferences are enough for a p95; a model too slow for that is not held to it.
WANTED_CALLS = 22
WANTED_CALLS_NS = 1.2e9
WARM_WINDOW_NS = 10**7
WARM_LIMIT_NS = 10**9
STEADY = 1.05
REPORT_SECONDS = 1.0


def load(worker: WorkerProcess, job: Job, cores: list[int]) -> Loaded:
    """Send the samples and load the model. Samples go one by one, so as not to raise the worker's peak memory."""
    for inputs, digest in zip(job["samples"], job["digests"]):
        worker.requests().hold(inputs=inputs, digest=digest)
    return worker.requests().load(spec=job["spec"], cores=cores)


def warm_up(
    block: Callable[..., Times], first: int, first_ns: int, fixed: int | None, least_ns: float = 0
) -> tuple[int, float]:
    """Run inferences, from sample `first` on, until a window is no longer faster than the one before it.

    Return how many were run, and the nanoseconds to expect of one.
    """
    typical, made, spent = float(first_ns), 0, 0
    window_ns = max(WARM_WINDOW_NS, least_ns / 10)
    fastest: dict[int, int] = {}
    while (made < fixed) if fixed is not None else (spent < WARM_LIMIT_NS + least_ns):
        calls = min(
            max(1, round(window_ns / max(typical, 1))), MAX_BLOCK_CALLS, fixed - made if fixed else MAX_BLOCK_CALLS
        )
        # The samples so far may have been quick ones, so the window is bounded in time too.
        reply = block(calls=calls, rewarm=False, first=first + made, most_ns=2 * window_ns)
        times = reply["times_ns"]
        for sample, ns in zip(reply["samples"], times):
            fastest[sample] = min(ns, fastest.get(sample, ns))
        before, typical = typical, median(times)
        steady = made and spent >= least_ns and before <= typical * STEADY
        made, spent = made + len(times), spent + sum(times)
        if steady and fixed is None:
            break
    return made, max(typical, sum(fastest.values()) / max(len(fastest), 1))


def stride(calls: int, samples: int) -> int:
    """Return how far each round moves on in the samples, where the shortest turn has this many inferences.

    It is coprime with the number of samples, so that turns of any length take each sample equally often.
    """
    return next(step for step in itertools.count(calls) if math.gcd(step, samples) == 1)


def plan_blocks(
    call_ns: list[float], seconds: float, fixed: int | None, strict: bool, turn_ms: float = 3, turn_calls: int = 1
) -> list[list[int]]:
    """Return each candidate's counted inferences in each round. `strict` makes `seconds` a bound, not a target.

    With a fixed count, a turn has at least about `turn_calls` inferences.
    """
    sizes = [min(max(1, round(turn_ms * 1e6 / max(ns, 1))), MAX_BLOCK_CALLS) for ns in call_ns]
    if fixed is not None:
        rounds = min(
            math.ceil(fixed / turn_calls),
            max(MAX_ROUNDS, math.ceil(fixed / MAX_BLOCK_CALLS), fixed // max(sizes) // 10),
        )
        return [[fixed // rounds + (r < fixed % rounds) for r in range(rounds)] for _ in sizes]

    def round_ns(block_sizes: list[int]) -> float:
        return sum((size + 1) * ns for size, ns in zip(block_sizes, call_ns))

    affordable = int(seconds * 1e9 / max(round_ns(sizes), 1)) // 2 * 2
    rounds = max(MIN_ROUNDS if strict else 2 * MIN_ROUNDS, min(MAX_ROUNDS, affordable))
    if not strict:
        # Longer blocks reach the wanted count with fewer uncounted inferences than more rounds would.
        wanted = math.ceil(WANTED_CALLS / rounds)
        sizes = [max(s, wanted) if WANTED_CALLS * ns <= WANTED_CALLS_NS else s for s, ns in zip(sizes, call_ns)]
    return [[size] * rounds for size in sizes]


def mirrored_orders(count: int, rounds: int, rng: random.Random) -> Iterator[list[int]]:
    """Yield the candidates' order for each round: a random one, then its reverse, which cancels a steady drift."""
    order = list(range(count))
    for number in range(rounds):
        order = order[::-1] if number % 2 else rng.sample(order, count)
        yield order


class TimedCandidate:
    """A candidate during one set. After a failure it sits out, and the others go on."""

    def __init__(self, job: Job, events: list[TimingEvent]) -> None:
        self.job, self.events = job, events
        self.worker: WorkerProcess | None = None
        self.call_ns = 1.0
        self.awake_cpu_ns = 0
        try:
            self.worker = WorkerProcess(job)
        except Failure as failure:
            events.append(failure.event(job))

    def turn(self, action: Callable[[WorkerProcess], object]) -> None:
        """Wake the worker for one action. It is paused at all other times."""
        if self.worker is None:
            return
        try:
            self.worker.resume()
            action(self.worker)
            self.worker.pause()
        except Failure as failure:
            self.worker = None
            self.events.append(failure.event(self.job))

    def load(self, cores: list[int], warmup: int | None, first: int) -> None:
        def action(worker: WorkerProcess) -> None:
            loaded, block = load(worker, self.job, cores), worker.requests().block
            (first_ns,) = block(calls=1, rewarm=False, first=first)["times_ns"]
            warm_calls, self.call_ns = warm_up(block, first + 1, first_ns, warmup, self.job["warm_ms"] * 1e6)
            self.events.append(
                {
                    **loaded,
                    "event": "loaded",
                    "key": self.job["key"],
                    "first_ns": first_ns,
                    "warm_calls": warm_calls,
                    "cores": cores,
                }
            )

        self.turn(action)

    def block(self, number: int, calls: int, first: int, yardstick_ns: int | None) -> None:
        def action(worker: WorkerProcess) -> None:
            allowed = 1 + int((calls + 1) * self.call_ns * 4e-9 / worker.timeout)
            reply = worker.requests(allowed).block(calls=calls, rewarm=True, first=first)
            self.awake_cpu_ns += reply.pop("awake_cpu_ns")
            self.events.append(
                {**reply, "event": "block", "key": self.job["key"], "round": number, "yardstick_ns": yardstick_ns}
            )

        self.turn(action)

    def finish(self) -> None:
        def action(worker: WorkerProcess) -> None:
            key, requests = self.job["key"], worker.requests()
            self.events.append({"event": "memory", "key": key, "peak_bytes": requests.memory()["peak_bytes"]})
            self.events.append({**requests.verified(), "event": "verified", "key": key})

        self.turn(action)
        if self.worker is not None:
            self.worker.close()


def run_set(
    jobs: list[Job],
    cores: list[int],
    seed: int,
    seconds: float,
    limit: float | None,
    calls: int | None,
    warmup: int | None,
    first: int = 0,
) -> Iterator[TimingEvents]:
    """Time one set, and yield its events in batches, so that an interruption loses a second at most.

    `seconds` is the target for the rounds. `limit` is what is left of the user's budget, if there is one. `first` is
    the sample with which the rounds begin. The last event says where those of the next set begin.
    """
    deadline = time.monotonic() + (math.inf if limit is None else limit)
    rng = random.Random(seed)
    jobs = rng.sample(jobs, len(jobs))
    needed = sum(job["peak_bytes"] or 0 for job in jobs)
    needed += sum(value.nbytes for job in jobs for sample in job["samples"][1:] for value in sample)
    contended = sum(job["exclusive"] for job in jobs) > 1
    together = needed < 0.8 * (system.available_memory() or math.inf) and not contended
    events: list[TimingEvent] = []
    samples, moved = len(jobs[0]["samples"]), []
    for batch in [jobs] if together else [[job] for job in jobs]:
        candidates = [TimedCandidate(job, events) for job in batch]
        for candidate in candidates:  # All imports end before anything is timed.
            candidate.turn(WorkerProcess.ready)
        for candidate in candidates:
            candidate.load(cores[: candidate.job["threads"]] if candidate.job["pinned"] else [], warmup, first)
        loaded = [candidate for candidate in candidates if candidate.worker]
        if loaded:
            share = seconds * len(batch) / len(jobs)
            turn_ms = max(candidate.job["turn_ms"] for candidate in loaded)
            call_ns, turn_calls = [candidate.call_ns for candidate in loaded], jobs[0].get("turn_calls", 1)
            blocks = plan_blocks(call_ns, share, calls, limit is not None, turn_ms, turn_calls)
            # Candidates that run one at a time do not know each other's turns.
            shortest = [min(sizes) if together else 1 for sizes in zip(*blocks)]
            firsts = list(itertools.accumulate([first, *(stride(size, samples) for size in shortest)]))
            rounds = yield from _run_rounds(loaded, blocks, firsts, rng, cores, deadline, events)
            moved.append(firsts[rounds])
    events.append({"event": "set", "together": together, "contended": contended, "next": min(moved, default=first)})
    yield {"events": events}


def _run_rounds(
    candidates: list[TimedCandidate],
    blocks: list[list[int]],
    firsts: list[int],
    rng: random.Random,
    cores: list[int],
    deadline: float,
    events: list[TimingEvent],
) -> Generator[TimingEvents, None, int]:
    """Run the rounds, yield their events in batches, and return how many rounds there were."""
    before = machine.snapshot(cores)
    reported = time.monotonic()
    for number, order in enumerate(mirrored_orders(len(candidates), len(blocks[0]), rng)):
        yardstick_ns = yardstick.measure(cores)
        for index in order:
            candidates[index].block(number, blocks[index][number], firsts[number], yardstick_ns)
        if number % 2 and time.monotonic() > deadline:
            break
        if time.monotonic() - reported > REPORT_SECONDS:
            yield {"events": list(events)}
            events.clear()
            reported = time.monotonic()
    worked = sum(candidate.awake_cpu_ns for candidate in candidates) / 1e9
    events.append({**machine.conditions(before, machine.snapshot(cores), worked, cores), "event": "conditions"})
    for candidate in candidates:
        candidate.finish()
        if events and events[-1].get("suspects"):  # They can be large, and must not pile up.
            yield {"events": list(events)}
            events.clear()
    return number + 1


# The quick method (a survey): one worker per route, which loads model after model and is paused in between.

# The target time for one candidate, and the bounds on its inferences. The upper bound is enough for a p99.
AIM_NS = 6 * 10**7
FEWEST_CALLS, MOST_CALLS = 3, 1000
# An inference this long gets no warm-up: what is still cold after the first hardly counts beside it.
SLOW_NS = 5 * 10**7


class WorkerPool:
    """Workers that jobs share, named by a job's `pooled_as`. One that fails is replaced by the next job."""

    def __init__(self) -> None:
        self._idle: dict[str, tuple[WorkerProcess, Started, bool]] = {}
        self._locks: dict[str, threading.Lock] = {}

    @contextlib.contextmanager
    def borrowed(self, job: Job) -> Iterator[tuple[WorkerProcess, Started]]:
        """Lend a worker without a model, with its reply to `start`. A job without `pooled_as` gets a fresh one."""
        name = job.get("pooled_as") or ""
        with self._locks.setdefault(name, threading.Lock()):
            self._make_way_for(job)
            worker, started, _ = self._idle.pop(name) if name in self._idle else self._start(job)
            worker.resume()
            try:
                yield worker, started
                with contextlib.suppress(Failure):  # Its work is done, even if unloading crashes it.
                    if name and worker.alive:
                        worker.requests().unload()
                        worker.pause()
                        self._idle[name] = worker, started, job["exclusive"]
            finally:
                if name not in self._idle:
                    worker.close()

    def _make_way_for(self, job: Job) -> None:
        """Before an exclusive job, close other exclusive workers: a driver may hold its device until they exit."""
        for name, (_, _, exclusive) in list(self._idle.items()):
            if job["exclusive"] and exclusive and name != job.get("pooled_as"):
                self._idle.pop(name)[0].close()

    def _start(self, job: Job) -> tuple[WorkerProcess, Started, bool]:
        worker = WorkerProcess(job)
        return worker, worker.ready(), job["exclusive"]

    def run_set(self, jobs: list[Job], cores: list[int], calls: int | None) -> Iterator[TimingEvents]:
        """Time the candidates one by one, each freshly loaded. With `calls`, that many directly follow the first."""
        for job in jobs:
            events: list[TimingEvent] = []
            try:
                with self.borrowed(job) as (worker, _):
                    events = _time(worker, job, cores, calls)
            except Failure as failure:
                events = [failure.event(job)]
            yield {"events": events}
        yield {"events": [{"event": "set", "together": False, "contended": False, "next": 0}]}


def _time(worker: WorkerProcess, job: Job, cores: list[int], calls: int | None) -> list[TimingEvent]:
    done = 0

    def block(count: int, call_ns: float = 0) -> Times:
        nonlocal done
        allowed, done = 1 + int(count * call_ns * 4e-9 / worker.timeout), done + count
        return worker.requests(allowed).block(calls=count, rewarm=False, first=done - count)

    own = cores[: job["threads"]] if job["pinned"] else []
    loaded = load(worker, job, own or system.usable_cores())
    (first_ns,) = block(1)["times_ns"]
    before, warm_calls, call_ns = machine.snapshot(cores), 0, float(first_ns)
    blocks: list[Times] = []
    if calls is None:
        # A slow first inference may have been compiling, so it takes a second to tell that the model is slow.
        blocks = [block(1)]
        (call_ns,) = blocks[0]["times_ns"]
        if call_ns < SLOW_NS or job["warm_ms"]:
            made, call_ns = warm_up(worker.requests().block, done, call_ns, None, job["warm_ms"] * 1e6)
            before, blocks, warm_calls = machine.snapshot(cores), [], made + 1
        calls = min(max(round(AIM_NS / max(call_ns, 1)), FEWEST_CALLS), MOST_CALLS) - len(blocks)
    blocks += [block(min(calls - made, MAX_BLOCK_CALLS), call_ns) for made in range(0, calls, MAX_BLOCK_CALLS)]
    worked = sum(each.pop("awake_cpu_ns") for each in blocks) / 1e9
    # The process's peak memory may be an earlier model's, so none is reported.
    key = job["key"]
    events: list[TimingEvent] = [
        {
            "event": "loaded",
            "key": key,
            "load_ns": loaded["load_ns"],
            "bytes_before": None,
            "first_ns": first_ns,
            "warm_calls": warm_calls,
            "cores": own,
        }
    ]
    for number, each in enumerate(blocks):
        events.append({**each, "event": "block", "key": key, "round": number, "yardstick_ns": None})
    events.append({**machine.conditions(before, machine.snapshot(cores), worked, cores), "event": "conditions"})
    events.append({**worker.requests().verified(), "event": "verified", "key": key})
    return events
