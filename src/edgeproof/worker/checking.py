"""Collects outputs for the checks. Nothing is timed here, so jobs may run side by side."""

from __future__ import annotations

import contextlib
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Collection, Generator, Iterator

from . import system
from .forker import Forker
from .messages import (
    CheckEvent,
    FailedEvent,
    Job,
    LargeOutputsEvent,
    Opaque,
    OutputsEvent,
    ProfileEvent,
    Started,
    UsedEvent,
)
from .process import Failure, WorkerProcess
from .timing import WorkerPool

# A worker's memory is not known before it has run: allow for the runtime, and for many copies of the weights.
ASSUMED_RUNTIME_BYTES = 300 * 10**6
ASSUMED_COPIES = 8
# A language model is nearly all weights, of which OpenVINO holds the most.
DECODER_COPIES = 3
# One inference's outputs of this size are sent at once, ahead of their job's event. The command keeps them on disk.
LARGE_OUTPUT_BYTES = 2 * 10**6
# Jobs run side by side while their outputs, of one inference each, stay below this in total.
SIDE_BY_SIDE_BYTES = 24 * 10**6


class _Turns:
    """Limits how many jobs run inferences at once by the size of their outputs: one, until that size is known."""

    def __init__(self) -> None:
        self._changed, self._running = threading.Condition(), 0
        self._largest: int | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(self._has_room)
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def saw(self, output_bytes: int) -> None:
        with self._changed:
            self._largest = max(self._largest or 0, output_bytes)
            self._changed.notify_all()

    def _has_room(self) -> bool:
        fits = self._largest is not None and (self._running + 1) * self._largest <= SIDE_BY_SIDE_BYTES
        return fits or not self._running


class Checker:
    """Runs the jobs that are not timed: the checks, profiles, and a runtime's own methods."""

    def __init__(self, forker: Forker | None = None) -> None:
        self.forker = forker
        self.resident: dict[str, WorkerProcess] = {}
        self.worker_pool = WorkerPool()
        # Never shut down: Linux would take a thread's end for the death of its workers' parent.
        self.pool = ThreadPoolExecutor(len(system.usable_cores()))

    def check(self, jobs: list[Job], more: bool) -> Iterator[CheckEvent]:
        """Yield an event per job, after its large outputs. With `more`, workers stay for the next batch if they fit."""
        needed = sum(_assumed_bytes(job) for job in jobs if job["key"] not in self.resident)
        # Accelerator jobs take turns, so that each has the device, and its memory reading, to itself.
        in_turn = [job for job in jobs if job["accelerator"]]
        alone = [job for job in jobs if not job["accelerator"]]
        roomy = needed < (system.available_memory() or needed + 1)
        if roomy:
            side_by_side, alone = _interleaved(alone), []
            for job, failure in (yield from self._run_together(side_by_side, more)):
                if failure.killed:  # Perhaps because its neighbours took the memory, so retry it alone.
                    alone.append(job)
                else:
                    yield failure.event(job)
        if alone or not more:
            staying = [job for job in jobs if job.get("stays")] + [job for job in alone + in_turn if "stays" in job]
            self.release(sparing=[job["key"] for job in staying + (in_turn if roomy else [])])
        stays = more and roomy and not alone and sum(job["exclusive"] for job in jobs) < 2
        for job in alone + in_turn:
            try:
                yield from self._run(job, stays, _Turns())
            except Failure as failure:
                yield failure.event(job)

    def _run_together(self, jobs: list[Job], keep: bool) -> Generator[CheckEvent, None, list[tuple[Job, Failure]]]:
        """Yield the jobs' events, and return the failures. A job waits until its event is sent, so none pile up."""
        outbox: queue.Queue[CheckEvent | Future[None]] = queue.Queue()
        turns, failures = _Turns(), []
        if all("decoder" in job["spec"] for job in jobs):
            turns.saw(0)

        def run(job: Job) -> None:
            try:
                for event in self._run(job, keep, turns):
                    outbox.put(event)
                    outbox.join()
            except Failure as failure:
                failures.append((job, failure))

        for job in jobs:
            self.pool.submit(run, job).add_done_callback(outbox.put)
        for _ in jobs:
            posted = outbox.get()
            while not isinstance(posted, Future):
                yield posted
                outbox.task_done()
                posted = outbox.get()
            outbox.task_done()
            posted.result()
        return failures

    def release(self, sparing: Collection[str] = ()) -> None:
        """Close the workers that were kept loaded, except those whose keys are in `sparing`."""
        for key in [key for key in self.resident if key not in sparing]:
            self.resident.pop(key).close()

    def profile(self, job: Job, calls: int) -> ProfileEvent | FailedEvent:
        """Profile the job in a fresh or pooled worker, with no other running beside it."""
        self.release()
        try:
            with self.worker_pool.borrowed(job) as (worker, _):
                worker.requests().load(spec=job["spec"], inputs=job["inputs"], cores=job["cores"])
                return worker.requests(calls_allowed=2).profile(calls=calls)
        except Failure as failure:
            return failure.event(job)

    def use(self, job: Job, method: str, arguments: Opaque, more: bool) -> UsedEvent | FailedEvent:
        """Call a runtime's own method. A job with inputs loads its model first. With `more`, the worker stays."""
        try:
            worker = self.resident.pop(job["key"], None)
            if worker is None:
                worker = WorkerProcess(job)
                worker.ready()
                if "inputs" in job:
                    worker.requests().load(spec=job["spec"], inputs=job["inputs"], cores=[])
            used = worker.requests().use(method=method, arguments=arguments)
            self.resident[job["key"]] = worker
            return used
        except Failure as failure:
            return failure.event(job)
        finally:
            if not more:
                self.release()

    def _run(self, job: Job, keep: bool, turns: _Turns) -> Iterator[CheckEvent]:
        event: OutputsEvent = {"event": "outputs", "key": job["key"], "outputs": [], "counted": [], "faults": {}}
        # The turn ends last, once the worker has given its memory back.
        with contextlib.ExitStack() as turn:
            if "pooled_as" in job and "stays" not in job:
                with self.worker_pool.borrowed(job) as (pooled, started):
                    before = _load(pooled, job, started, event)
                    turn.enter_context(turns.taken())
                    yield from _infer(pooled, job, turns, event)
                    _describe(pooled, job, before, event)
            else:
                worker, before = self.resident.pop(job["key"], None), {}
                if worker is None:
                    # Never forked for an accelerator: its driver gets a fresh process, as in a user's program.
                    worker = WorkerProcess(job, None if job["accelerator"] else self.forker)
                    before = _load(worker, job, worker.ready(), event)
                turn.enter_context(turns.taken())
                output_bytes = yield from _infer(worker, job, turns, event)
                _describe(worker, job, before, event)
                # An idle worker keeps its outputs' memory, which pays only for a model that is slow to load.
                worth_keeping = output_bytes < max(SIDE_BY_SIDE_BYTES // 4, job["bytes"])
                # Reading a device's placement leaves a second copy of the model in the process.
                if worker.alive and (job.get("stays") or (keep and worth_keeping and not _is_watched(job))):
                    self.resident[job["key"]] = worker
                else:
                    worker.close()
        yield event


def _assumed_bytes(job: Job) -> int:
    return ASSUMED_RUNTIME_BYTES + job["bytes"] * (DECODER_COPIES if "decoder" in job["spec"] else ASSUMED_COPIES)


def _interleaved(jobs: list[Job]) -> list[Job]:
    """Reorder the jobs so that different workers alternate, since jobs for one worker wait for each other."""
    names = [job.get("pooled_as", job["key"]) for job in jobs]
    return [jobs[k] for k in sorted(range(len(jobs)), key=lambda k: names[:k].count(names[k]))]


def _is_watched(job: Job) -> bool:
    return bool(job.get("placement") and job["accelerator"])


def _load(worker: WorkerProcess, job: Job, started: Started, event: OutputsEvent) -> dict[str, int]:
    """Load the model, and return the devices' memory before that. `started` is what the worker said at its start."""
    event.update({"runtime": started["runtime"], "python": started["python"], "emulated": started["emulated"]})
    before = _device_memory(worker, job)
    # A pooled worker is still pinned to the cores on which it was last timed.
    cores = system.usable_cores() if "pooled_as" in job else []
    worker.requests().load(spec={**job["spec"], "checking": True}, inputs=job["calls"][0]["inputs"], cores=cores)
    return before


def _device_memory(worker: WorkerProcess, job: Job) -> dict[str, int]:
    return worker.requests().device_memory(spec=job["spec"])["bytes"] if _is_watched(job) else {}


def _infer(worker: WorkerProcess, job: Job, turns: _Turns, event: OutputsEvent) -> Generator[CheckEvent, None, int]:
    """Run the inferences, and return the most output bytes of one. Yield large outputs; the event has None for them."""
    largest = 0
    for number, call in enumerate(job["calls"]):
        try:
            reply = worker.requests().infer(**call)
        except Failure as failure:
            failure.call = number
            raise
        if reply["counted"]:
            event["counted"].append(reply["counted"])
        event["per_shape"] = reply["per_shape"]
        event["faults"] = {**reply["faults"], **event["faults"]}
        size = sum(value.nbytes for value in reply["outputs"])
        largest = max(largest, size)
        if "decoder" not in job["spec"]:  # The command keeps its logits small enough.
            turns.saw(size)
        event["outputs"].append(reply["outputs"] if size < LARGE_OUTPUT_BYTES else None)
        if size >= LARGE_OUTPUT_BYTES:
            yield LargeOutputsEvent(event="large outputs", key=job["key"], number=number, outputs=reply["outputs"])
            reply["outputs"].clear()  # Whoever sent the event may still hold it.
    return largest


def _describe(worker: WorkerProcess, job: Job, before: dict[str, int], event: OutputsEvent) -> None:
    """Add the worker's memory to the event and, if the job asks for it, the placement."""
    event["peak_bytes"] = worker.requests().memory()["peak_bytes"]
    if job.get("placement"):
        event["device"] = worker.requests().device()["device"]
        after = _device_memory(worker, job)
        event["device_bytes"] = [each.get(event["device"].get("device", "")) for each in (before, after)]
        try:
            event["placement"] = worker.requests().placement()["placement"]
        except Failure as failure:
            event["placement"] = {"evidence": "unknown", "reason": str(failure)}
