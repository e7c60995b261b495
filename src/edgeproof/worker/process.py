"""The agent's handle on a worker process: ask, pause, time out, and explain its death."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from . import exhaustion, protocol, scratch, stdlib
from .forker import Forked, Forker
from .messages import FailedEvent, Job, Started
from .protocol import Message

if TYPE_CHECKING:
    from .messages import FailedStatus
    from .serve import Worker

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
CHATTER = re.compile(r"(\w+ \| )?DRIVER:|INFO:|I\d{4} ")
LACKING_INSTRUCTION = "The runtime may use an instruction that this processor lacks; a build for it would not."
KEPT_LOG_BYTES = 30_000

_alive: set[WorkerProcess] = set()
_spawning = threading.Lock()
_kept_logs: dict[str, str] = {}


class Failure(Exception):
    """A candidate cannot go on. `status` becomes its row's status."""

    def __init__(self, status: FailedStatus, message: str, killed: bool = False, last_words: str = "") -> None:
        super().__init__(stdlib.explained(message))
        self.status, self.killed, self.last_words = status, killed, last_words
        self.call: int | None = None
        self.facts: dict[str, str] = {}

    def event(self, job: Job) -> FailedEvent:
        event: FailedEvent = {"event": "failed", "key": job["key"], "status": self.status, "message": str(self)}
        if self.call is not None:
            event["call"] = self.call
        if self.facts:
            event["facts"] = self.facts
        if self.last_words:
            event["last_words"] = self.last_words
        return event


class WorkerProcess:
    """A worker process. It starts importing the runtime at once; `ready` waits for that."""

    def __init__(self, job: Job, forker: Forker | None = None) -> None:
        self.python = job.get("python") or sys.executable
        self.timeout = job["timeout"]
        self.build_seconds = job.get("build_seconds", 0)
        self.on_crash = job.get("on_crash", "")
        self.crash_causes = job.get("crash_causes", {})
        self.log_name = job.get("keep_log_as")
        self.flags = ["-I"] if job.get("isolated") else []
        self.deadline: float | None = None
        self.timed_out = False
        with _spawning, contextlib.ExitStack() as files:
            try:
                self.log = files.enter_context(tempfile.TemporaryFile())
                # A worker is always killed, so what it leaves in its temporary folder is ours to remove.
                self.scratch = files.enter_context(scratch.folder())
            except OSError as error:
                problem = f"Cannot write a temporary file: {error.strerror}. Free some space, or set TMPDIR."
                raise Failure("failed", problem) from None
            try:
                self.process = self._start(None if job.get("python") else forker)
            except OSError as error:
                raise Failure("unavailable", f"Cannot start {self.python}: {error.strerror}.") from None
            self.files = files.pop_all()
            _alive.add(self)
        self._send(
            {
                "request": "start",
                "module": job["module"],
                "device": job["spec"]["device"],
            }
        )

    def _start(self, forker: Forker | None) -> subprocess.Popen[bytes] | Forked:
        environment = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self.scratch)
        if forker:
            with contextlib.suppress(OSError):
                return Forked(forker, self.log, environment)
        # A group of its own, so that signals also reach what a wrapper script starts.
        own_group: dict[str, Any] = {}
        if sys.platform != "win32":
            # With a preexec_fn, the child frees what other threads hold, and hangs on a video decoder's threads.
            # An older Python is a board's, which decodes nothing.
            own_group = {"process_group": 0} if sys.version_info >= (3, 11) else {"preexec_fn": os.setpgrp}
        return subprocess.Popen(
            [self.python, *self.flags, BOOT, "serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, **environment},
            **own_group,
        )

    @property
    def alive(self) -> bool:
        return self in _alive

    def ready(self) -> Started:
        # The import does not depend on the model, so a short time-out does not apply to it.
        return cast(Started, self._receive(max(self.timeout, 60), "start"))

    def requests(self, calls_allowed: int = 1) -> Worker:
        """Return a proxy for the worker's methods. They may raise Failure. `calls_allowed` multiplies the time-out."""
        return cast("Worker", protocol.Requests(partial(self.ask, calls_allowed=calls_allowed)))

    def ask(self, request: str, calls_allowed: int = 1, **arguments: Any) -> Message:
        limit = self.timeout * calls_allowed
        if request == "build":
            limit = max(limit, self.build_seconds)
        elif request == "load" and self.build_seconds:
            self.ask("build", spec=arguments["spec"], inputs=arguments.get("inputs"))
        self.deadline = time.monotonic() + limit
        self._send(dict(arguments, request=request))
        return self._receive(limit, request)

    def pause(self) -> None:
        if sys.platform != "win32":
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if sys.platform != "win32":
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Kill the worker and every process that it started."""
        if sys.platform != "win32":
            self._signal(signal.SIGKILL)
        elif isinstance(self.process, subprocess.Popen) and self.process.poll() is None:
            with contextlib.suppress(OSError):
                words = ["taskkill", "/F", "/T", "/PID", str(self.process.pid)]
                subprocess.run(words, capture_output=True, check=False)
            self.process.kill()

    def close(self) -> None:
        if self in _alive:
            self.kill()
            self.process.wait()
            if self.log_name:
                _kept_logs[self.log_name] = self._end_of_log()
            _alive.discard(self)
            self.files.close()
            for stream in (self.process.stdin, self.process.stdout):
                with contextlib.suppress(OSError):
                    assert stream is not None
                    stream.close()

    def _end_of_log(self) -> str:
        """Return the last whole lines that the process printed."""
        start = self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - KEPT_LOG_BYTES))
        text = self.log.read().decode("utf-8", "replace")
        return "[...]\n" + text.partition("\n")[2] if start else text

    def _signal(self, number: int) -> None:
        # The group outlives a worker that crashed for as long as a program that it started does.
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, number)

    def _send(self, message: Message) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(protocol.Closed):  # The read that follows finds out why.
            protocol.send(self.process.stdin, message)

    def _receive(self, limit: float, request: str) -> Message:
        assert self.process.stdout is not None
        self.deadline = time.monotonic() + limit
        try:
            reply = protocol.receive(self.process.stdout)
        except protocol.Closed:
            failure = self._explain_death(limit, request)
            self.close()
            raise failure from None
        except MemoryError:
            self.close()
            raise Failure("failed", f"Ran out of memory while taking its outputs. {exhaustion.advice()}") from None
        finally:
            self.deadline = None
        if "failure" in reply:
            self.close()
            failure = Failure(reply["failure"], reply["message"])
            failure.facts = reply.get("facts", {})
            raise failure
        return reply

    def _explain_death(self, limit: float, request: str) -> Failure:
        doings = {"start": "importing the runtime", "build": "building its engine", "load": "loading the model"}
        doing = doings.get(request, "running the model")
        if self.timed_out:
            return Failure("timeout", f"No answer in {limit:g} s while {doing}. Raise --timeout if it is slow.")
        try:
            code = self.process.wait(5)
        except subprocess.TimeoutExpired:
            return Failure("crashed", f"The worker stopped answering while {doing}.")
        with _spawning:  # An exiting agent never releases this lock, so its own kills are not reported as crashes.
            self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 20_000))
            lines = self.log.read().decode("utf-8", "replace").splitlines()
        said = " ".join(word for line in lines if not CHATTER.match(line) for word in line.split())[-300:]
        if code == exhaustion.EXIT_CODE:
            return Failure("failed", f"Ran out of memory while {doing}. {exhaustion.advice()}")
        if request == "start" and code >= 0:
            return Failure(
                "unavailable", f"{self.python} cannot run the worker: {said or f'exit code {code}'}", last_words=said
            )
        if sys.platform != "win32" and code == -signal.SIGKILL:
            return Failure(
                "crashed", f"Killed while {doing}, most likely for lack of memory.", killed=True, last_words=said
            )
        names = {-number.value: number.name for number in signal.Signals}
        cause = names.get(code, f"exit code {code}")
        likely = next((text for signs, text in self.crash_causes.items() if re.search(signs, said)), self.on_crash)
        if cause == "SIGILL":
            likely = LACKING_INSTRUCTION
        words = [f"Crashed ({cause}) while {doing}.", likely, said and f"Last words: {said}"]
        return Failure("crashed", " ".join(filter(None, words)), last_words=said)


def kept_logs() -> dict[str, str]:
    """Return the output of each worker whose job had `keep_log_as`, by that name."""
    return _kept_logs


def enforce_deadlines() -> None:
    """Kill every worker that is past its deadline. It loops for ever, in a thread."""
    while True:
        time.sleep(0.2)
        for worker in list(_alive):
            deadline = worker.deadline
            if deadline is not None and time.monotonic() > deadline:
                worker.timed_out = True
                worker.kill()


def kill_all_for_good() -> None:
    """Kill every worker, and keep any other from starting. For an agent that is about to exit."""
    _spawning.acquire()
    for worker in list(_alive):
        worker.kill()
    for worker in list(_alive):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(2)
        worker.files.close()
