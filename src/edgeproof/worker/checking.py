"""Collects outputs for the checks. Nothing is timed here, so jobs may run side by side."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Collection, Iterator

from . import system
from .forker import Forker
from .process import Failure, WorkerProcess
from .protocol import Message

# A worker's memory is not known before it has run: allow for the runtime, and for many copies of the weights.
ASSUMED_RUNTIME_BYTES = 300 * 10**6
ASSUMED_COPIES = 8


class Checker:
    def __init__(self, forker: Forker | None = None) -> None:
        self.forker = forker
        self.resident: dict[str, WorkerProcess] = {}
        # Never shut down: Linux would take a thread's end for the death of its workers' parent.
        self.pool = ThreadPoolExecutor(min(4, len(system.usable_cores())))

    def check(self, jobs: list[Message], more: bool) -> Iterator[Message]:
        """One event a job. With `more`, workers stay for the next batch while memory allows."""
        needed = sum(
            ASSUMED_RUNTIME_BYTES + ASSUMED_COPIES * job["bytes"] for job in jobs if job["key"] not in self.resident
        )
        # They take turns, so that each has the device, and the count of its memory, to itself.
        in_turn = [job for job in jobs if job["accelerator"]]
        alone = [job for job in jobs if not job["accelerator"]]
        roomy = needed < (system.available_memory() or needed + 1)
        if roomy:
            running = {self.pool.submit(self._run, job, more): job for job in alone}
            alone.clear()
            for future in as_completed(running):
                try:
                    yield future.result()
                except Failure as failure:
                    if failure.killed:  # Perhaps for its neighbours' memory, so it gets a try on its own.
                        alone.append(running[future])
                    else:
                        yield failure.event(running[future])
        if alone or not more:
            self.release(sparing=[job["key"] for job in in_turn if roomy])
        stays = more and roomy and not alone and sum(job["exclusive"] for job in jobs) < 2
        for job in alone + in_turn:
            try:
                yield self._run(job, keep=stays)
            except Failure as failure:
                yield failure.event(job)

    def release(self, sparing: Collection[str] = ()) -> None:
        for key in [key for key in self.resident if key not in sparing]:
            self.resident.pop(key).close()

    def profile(self, job: Message, calls: int) -> Iterator[Message]:
        """In a fresh process, with no other beside it."""
        self.release()
        try:
            worker = WorkerProcess(job)
            worker.ready()
            worker.ask("load", spec=job["spec"], inputs=job["inputs"], cores=job["cores"])
            yield worker.ask("profile", calls_allowed=2, calls=calls)
            worker.close()
        except Failure as failure:
            yield failure.event(job)

    def use(self, job: Message, method: str, calls: list[Message], more: bool = False) -> Iterator[Message]:
        """Call a runtime's own method. A job with inputs loads its model first. With `more`, the worker stays."""
        try:
            worker = self.resident.pop(job["key"], None)
            if worker is None:
                worker = WorkerProcess(job)
                worker.ready()
                if "inputs" in job:
                    worker.ask("load", spec=job["spec"], inputs=job["inputs"], cores=[])
            for arguments in calls:
                yield worker.ask("use", method=method, arguments=arguments)
            self.resident[job["key"]] = worker
        except Failure as failure:
            yield failure.event(job)
        if not more:
            self.release()

    def _run(self, job: Message, keep: bool) -> Message:
        event = {"event": "outputs", "key": job["key"]}
        worker = self.resident.pop(job["key"], None)
        watched = job.get("placement") and job["accelerator"]
        before: dict[str, int] = {}
        if worker is None:
            # A device's driver gets a process that is like a user's own from its start.
            worker = WorkerProcess(job, None if job["accelerator"] else self.forker)
            event.update(worker.ready())
            before = worker.ask("device_memory", spec=job["spec"])["bytes"] if watched else {}
            worker.ask("load", spec=dict(job["spec"], checking=True), inputs=job["calls"][0]["inputs"], cores=[])
        replies = [worker.ask("infer", **call) for call in job["calls"]]
        event["outputs"] = [reply["outputs"] for reply in replies]
        event["counted"] = [reply["counted"] for reply in replies if reply["counted"]]
        event["faults"] = {code: text for reply in reversed(replies) for code, text in reply["faults"].items()}
        event.update(worker.ask("memory"))
        if job.get("placement"):
            event.update(worker.ask("device"))
            after = worker.ask("device_memory", spec=job["spec"])["bytes"] if watched else {}
            event["device_bytes"] = [each.get(event["device"].get("device")) for each in (before, after)]
            # Its second copy of the model stays in the process, so the next batch gets a fresh one.
            keep = keep and not watched
            try:
                event.update(worker.ask("placement"))
            except Failure as failure:
                return dict(event, placement={"evidence": "unknown", "reason": str(failure)})
        if keep:
            self.resident[job["key"]] = worker
        else:
            worker.close()
        return event
