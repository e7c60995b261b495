"""The run in progress, which is the command line in a process of its own, and what is kept of how it ended."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from edgeproof.app.request import Request
from edgeproof.errors import Refusal
from edgeproof.execute.group import INVITATION
from edgeproof.progress import LOG_SECONDS_SETTING
from edgeproof.schema import store

SCHEMA, FILE = "edgeproof.app-run/1", "app.json"
SAVE_INPUTS = "--save-inputs"
MOST_LINES = 6
REFUSED, INTERRUPTED = 2, 130

Ending = Literal["", "finished", "stopped", "killed", "failed"]


class Started(msgspec.Struct, frozen=True):
    """What the app stores in a run's folder. `ending` is empty if the app did not see the end."""

    schema: str
    request: Request
    ending: Ending = ""
    problem: str = ""


def read_started(folder: Path) -> Started | None:
    """Return None for a run that the app did not start, or whose file this version cannot read."""
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        started = msgspec.json.decode((folder / FILE).read_bytes(), type=Started)
        return started if started.schema == SCHEMA else None
    return None


def _launch(words: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "edgeproof", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {LOG_SECONDS_SETTING: "0.3", "PYTHONIOENCODING": "utf-8"},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


class Job:
    def __init__(self, request: Request, folder: Path, words: list[str]) -> None:
        self.folder, self.started = folder, Started(SCHEMA, request)
        self.doing, self.share, self.link, self.stopping = "Starting", 0.0, "", False
        # The latest lines that are no progress, such as the size of a download.
        self.said: list[str] = []
        self._stored: Started | None = None
        self._launching = threading.Lock()
        self._process = _launch(words)
        self._listener = threading.Thread(target=self._follow, args=(words,), daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stderr
        with self._process:
            for raw in self._process.stderr:
                self._hear(raw.decode("utf-8", "replace").strip())
                self._store()

    def _follow(self, words: list[str]) -> None:
        self._listen()
        # Only the run can tell that a model, such as a language model, has no prepared inputs to keep.
        plain = [word for word in words if not word.startswith(f"{SAVE_INPUTS}=")]
        if self._process.returncode == REFUSED and plain != words and SAVE_INPUTS in " ".join(self.said):
            with self._launching:
                if again := not self.stopping:
                    self.said, self._process = [], _launch(plain)
            if again:
                self._listen()
        ending, problem = self._ending(self._process.returncode)
        self.started = Started(SCHEMA, self.started.request, ending, problem)
        self._store()
        with suppress(OSError):  # It is empty after a refusal.
            self.folder.rmdir()

    def _hear(self, line: str) -> None:
        if link := re.fullmatch(re.escape(INVITATION) + r" (http://127\.0\.0\.1:\d+/[\w-]+/)", line):
            self.link = link[1]
        elif progress := re.fullmatch(r"(.*): (\d+)%", line):
            self.doing, self.share = progress[1], int(progress[2]) / 100
        elif line.startswith("error: "):
            self.said = [line]
        elif "adb reverse" not in line:
            self.said = [*self.said[1 - MOST_LINES :], line]

    def _store(self) -> None:
        # A run refuses a folder that holds anything, so this waits until the run has claimed it.
        if self._stored != self.started and (self.folder / store.HEADER).exists():
            with suppress(OSError, Refusal):
                store.write_whole(self.folder / FILE, store.to_json(self.started))
                self._stored = self.started

    def _ending(self, code: int) -> tuple[Ending, str]:
        said = " ".join(self.said)
        if self.stopping and code not in (0, 1, REFUSED):
            return "stopped", ""
        if code < 0:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            cause = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
            return "killed", f"The run's process was killed by {name}, not by Stop.{cause}"
        if code == INTERRUPTED:
            return "killed", "The run was interrupted from outside the app, not by Stop."
        if code == REFUSED:
            return "failed", said.removeprefix("error: ")
        if not (self.folder / store.RESULT).exists():
            last = self.said[-1] if self.said else "nothing"
            return "failed", f"The run ended with exit code {code}. Its last words: {last} For more, run its command."
        return "finished", ""

    @property
    def running(self) -> bool:
        return self._listener.is_alive()

    def stop(self, wait: float = 0) -> None:
        """Interrupt the run as Ctrl-C does, but only once: a second signal would cut short the saving."""
        with self._launching:
            if self.running and not self.stopping:
                self.stopping = True
                self._process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))
        self._listener.join(wait)
