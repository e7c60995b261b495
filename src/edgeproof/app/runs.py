"""The app's runs: the one in progress and the earlier ones, and the state that each is in."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from edgeproof.api import report
from edgeproof.app.job import SAVE_INPUTS, Job, Started, read_started
from edgeproof.app.request import Request
from edgeproof.errors import Refusal
from edgeproof.schema import store
from edgeproof.schema.result import Result
from edgeproof.worker import scratch

INPUTS = "inputs"

State = Literal["running", "running elsewhere", "done", "incomplete", "stopped", "cut short", "killed", "failed"]


class _Completion(msgspec.Struct):
    complete: bool
    cut_short: bool | None = None


class Runs:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.job: Job | None = None
        # The runs that this app started. Only these are resumed, since another's plan may name code.
        self.own: dict[str, Request] = {}
        self._starting = threading.Lock()
        self._latest: tuple[object, Result] | None = None

    def require_idle(self, problem: str = "A run is in progress, and a second would spoil its times.") -> None:
        if self.job and self.job.running:
            raise Refusal(problem, "Wait for it, or stop it.")

    def start(self, request: Request, name: str, keep_inputs: bool) -> str:
        with self._starting, store.writing(self.home):
            self.require_idle()
            folder = store.new_folder(self.home, name)
            words = [*request.words(), f"--out={folder}"]
            if keep_inputs and request.command == "run":
                words.append(f"{SAVE_INPUTS}={folder / INPUTS / 'inputs.npz'}")
            self.job, self.own[folder.name] = Job(request, folder, words), request
            return folder.name

    def resume(self, name: str) -> None:
        with self._starting:
            self.require_idle()
            if not self.can_resume(name):
                raise Refusal("The page can only finish a run that it has started.", "Run it again instead.")
            request, folder = self.own[name], self.folder(name)
            self.job = Job(request, folder, [request.command, f"--resume={folder}"])

    def can_resume(self, name: str) -> bool:
        return name in self.own and self.own[name].command != "convert"

    def names(self) -> list[str]:
        found = []
        for file in self.home.glob(f"*/{store.HEADER}"):
            with suppress(OSError):  # A refused run deletes its folder.
                found.append((file.stat().st_mtime, file.parent.name))
        return [name for _, name in sorted(found, reverse=True)]

    def folder(self, name: str) -> Path:
        if name not in self.names():
            raise FileNotFoundError(name)
        return self.home / name

    def job_of(self, name: str) -> Job | None:
        return self.job if self.job and self.job.folder.name == name else None

    def started(self, name: str) -> Started | None:
        job = self.job_of(name)
        return job.started if job else read_started(self.home / name)

    def state(self, name: str) -> State:
        job, folder = self.job_of(name), self.home / name
        if job and job.running:
            return "running"
        ending = started.ending if (started := self.started(name)) else ""
        try:
            stored = msgspec.json.decode((folder / store.RESULT).read_bytes(), type=_Completion)
        except (OSError, msgspec.DecodeError):
            stored = None
        if stored and stored.complete:
            return "done"
        if job is None and _is_held(folder):
            return "running elsewhere"
        if stored and stored.cut_short is False and not (job and ending != "finished"):
            return "incomplete"
        if ending in ("stopped", "killed", "failed"):
            return ending
        return "cut short" if stored else "killed"

    def result(self, name: str) -> Result:
        """Return a run's result. It is recomputed only after new events, since that competes with the timing."""
        files = [self.folder(name) / file for file in (store.HEADER, store.EVENTS)]
        key = name, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
        latest = self._latest
        if latest is None or latest[0] != key:
            self._latest = latest = key, report(self.folder(name))
        return latest[1]

    def inputs(self, name: str) -> list[Path]:
        return own_files(self.folder(name), sorted((self.folder(name) / INPUTS).glob("*.npz")))


def own_files(folder: Path, files: list[Path]) -> list[Path]:
    """Return the files that really lie in a folder, so that no link in it serves a file from elsewhere."""
    return [file for file in files if file.is_file() and file.resolve().is_relative_to(folder.resolve())]


def _is_held(folder: Path) -> bool:
    try:
        with scratch.locked(folder, wait=False):
            return False
    except BlockingIOError:
        return True
