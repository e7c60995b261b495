"""The agent: one process per host that owns the workers, and kills them all as soon as its channel closes."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
import queue
import sys
import threading
import traceback
from typing import Iterator, NoReturn, Sequence

from . import board_lock, exhaustion, load_patterns, machine, messages, missing, process, protocol, system, timing
from .checking import Checker
from .file_cache import FileCache
from .forker import Forker
from .messages import Job, Tensors
from .protocol import Message


def _leave(code: int, forker: Forker | None) -> NoReturn:
    process.kill_all_for_good()
    if forker:
        forker.close()
    os._exit(code)


def _listen(incoming: board_lock.WatchedStream, requests: queue.Queue[Message], forker: Forker | None) -> None:
    """Queue incoming requests. It never stops reading, so the parent's death is noticed during a request too."""
    try:
        while True:
            message = protocol.receive(incoming)
            if message["request"] != "ping":
                requests.put(message)
    except MemoryError:
        _leave(exhaustion.EXIT_CODE, forker)
    finally:
        _leave(0, forker)


class Agent:
    """The agent's request handlers, one public method per request. A generator sends each reply as it comes."""

    def __init__(self, forker: Forker | None = None, watchdog: threading.Thread | None = None) -> None:
        self._checker, self._file_cache, self._watchdog = Checker(forker), FileCache(), watchdog
        self._samples: list[list[Tensors]] = []

    def describe(self) -> messages.Machine:
        return machine.describe()

    def rank_cores(self) -> messages.Cores:
        return {"cores": machine.rank_cores()}

    def accelerators(self, *, job: Job) -> messages.Accelerators:
        """Return the runtime's real accelerators. The query runs in a worker, since a driver can crash."""
        if system.may_have_accelerators():
            with contextlib.suppress(process.Failure):
                worker = process.WorkerProcess(job)
                worker.ready()
                found = worker.requests().present()
                worker.close()
                return found
        return {"devices": {}}

    def installed(self, *, module: str, library: str) -> messages.Installed:
        try:
            runtime = importlib.import_module(module, __package__)
            libraries = (library, *getattr(runtime, "OTHER_LIBRARIES", ()))
            found = any(map(importlib.util.find_spec, libraries)) or getattr(runtime, "is_installed", bool)()
            return {"found": found, "install": runtime.INSTALL}
        except (Exception, SystemExit):  # A plug-in that is missing or broken here. Only its user knows its package.
            return {"found": False, "install": missing.pip_command(f"<the package that has {module}>")}

    def logs(self) -> messages.Logs:
        return {"logs": process.kept_logs()}

    def lock(self) -> messages.Lock:
        """Try to take the board's lock, and return who else holds it. From now on, exit if the link falls silent."""
        if self._watchdog and not self._watchdog.is_alive():
            self._watchdog.start()
        return {"holder": board_lock.lock()}

    def stock(self, *, key: str, files: dict[str, tuple[str, int]]) -> messages.Stored:
        return self._file_cache.stock(key, files)

    def put(self, *, key: str, name: str, offset: int, data: messages.Array) -> messages.Stored:
        return self._file_cache.put(key, name, offset, data)

    def check(self, *, jobs: list[Job], more: bool) -> Iterator[messages.CheckEvent]:
        yield from self._checker.check(jobs, more)

    def profile(self, *, job: Job, calls: int) -> messages.ProfileEvent | messages.FailedEvent:
        return self._checker.profile(job, calls)

    def use(
        self, *, job: Job, method: str, arguments: messages.Opaque, more: bool = False
    ) -> messages.UsedEvent | messages.FailedEvent:
        return self._checker.use(job, method, arguments, more)

    def run_set(
        self,
        *,
        jobs: list[Job],
        samples: list[list[Tensors]] | None,
        cores: list[int],
        seed: int,
        seconds: float,
        limit: float | None,
        calls: int | None,
        warmup: int | None,
        first: int = 0,
    ) -> Iterator[messages.TimingEvents]:
        self._checker.release()  # No worker of an earlier pass may sit beside those that are timed.
        yield from timing.run_set(self._with_samples(jobs, samples), cores, seed, seconds, limit, calls, warmup, first)

    def survey_set(
        self, *, jobs: list[Job], samples: list[list[Tensors]] | None, cores: list[int], calls: int | None
    ) -> Iterator[messages.TimingEvents]:
        """Time the jobs by the quick method (a survey): one after the other, in pooled workers."""
        yield from self._checker.worker_pool.run_set(self._with_samples(jobs, samples), cores, calls)

    def apply_load(
        self, *, job: Job, pattern: str, seconds: float, rate: float | None
    ) -> Iterator[messages.LoadPatternEvent]:
        self._checker.release()
        yield from load_patterns.apply_load(job, pattern, seconds, rate)

    def _with_samples(self, jobs: Sequence[Job], samples: list[list[Tensors]] | None) -> list[Job]:
        """Return the jobs with their variants' samples, which come with a group's first set and are kept for later."""
        if samples is not None:
            self._samples = samples
        return [{**job, "samples": self._samples[job["variant"]]} for job in jobs]


def is_streamed(request: str) -> bool:
    """Return whether a request may get any number of replies, and not exactly one."""
    return inspect.isgeneratorfunction(getattr(Agent, request))


def main() -> None:
    forker = Forker() if sys.platform == "linux" else None
    incoming, outgoing = protocol.take_standard_streams()
    requests: queue.Queue[Message] = queue.Queue()
    link = board_lock.WatchedStream(incoming)
    threading.Thread(target=_listen, args=(link, requests, forker), daemon=True).start()
    threading.Thread(target=process.enforce_deadlines, daemon=True).start()
    agent = Agent(
        forker, threading.Thread(target=link.leave_on_silence, args=(lambda: _leave(0, forker),), daemon=True)
    )
    try:
        while True:
            arguments = requests.get()
            request = arguments.pop("request")
            method = getattr(agent, request)
            for reply in method(**arguments) if is_streamed(request) else [method(**arguments)]:
                protocol.send(outgoing, reply)
                del reply  # It may hold large outputs.
            protocol.send(outgoing, {"done": True})
    except protocol.Closed:
        _leave(0, forker)
    except BaseException as error:
        if exhaustion.is_cause_of(error):
            _leave(exhaustion.EXIT_CODE, forker)
        traceback.print_exc()
        _leave(1, forker)
