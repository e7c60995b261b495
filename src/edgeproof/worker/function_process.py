"""The command's handle on a process that runs a user's function, in the user's own interpreter."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO, Any

from . import protocol
from .protocol import Message

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
ENDING_SECONDS = 2
# A frame of the traceback that faulthandler prints, the innermost first.
FRAME = re.compile(r'File "(.*)", line (\d+) in ')


class Ended(Exception):
    """The process is gone. The message says how."""


class FunctionProcess:
    """The process is paused between requests, so that no thread that the function started runs during timing.

    It ends when this object is dropped, or else with the command.
    """

    def __init__(self, python: str, script: str | None) -> None:
        self.python, self._script = python, script
        self._turn, self._relayed = threading.Lock(), 0
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        try:
            self._process = _start(python, self._log)
        except OSError as error:
            self._log.close()
            raise Ended(str(error.strerror)) from None
        self.end = weakref.finalize(self, _end, self._process, self._log, os.getpid())
        self.ask(None)

    @property
    def alive(self) -> bool:
        return bool(self.end.alive)

    def ask(self, request: Message | None) -> Message:
        """Send a request, if there is one, and return the next reply."""
        with self._turn:
            if not self.alive:
                raise Ended("its process has ended")
            assert self._process.stdin and self._process.stdout
            try:
                _signal(self._process, "SIGCONT")
                if request is not None:
                    protocol.send(self._process.stdin, request)
                reply = protocol.receive(self._process.stdout)
                _signal(self._process, "SIGSTOP")
                return reply
            except protocol.Closed:
                cause = self._cause_of_death()
                self.end()
                raise Ended(cause) from None
            except BaseException:  # After Ctrl-C, its next reply would be to this request.
                self.end()
                raise

    def printed(self) -> str:
        """Return what the process has printed since this was last asked."""
        with self._turn:
            return self._unread() if self.alive else ""

    def _unread(self) -> str:
        self._log.seek(self._relayed)
        data = self._log.read()
        self._relayed += len(data)
        return data.decode("utf-8", "replace")

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process stopped answering"
        names = {each.value: each.name for each in signal.Signals}
        cause = f"its process was ended by {names[-code]}" if -code in names else f"its process exited with code {code}"
        printed = self._unread().strip()
        if "Fatal Python error" not in printed and "Windows fatal exception" not in printed:
            return cause + (f", after: {printed.splitlines()[-1][:300].rstrip('.')}" if printed else "")
        frames = FRAME.findall(printed.rpartition("Current thread")[2])
        own = [frame for frame in frames if frame[0] == self._script] or frames
        return cause + (f" ({os.path.basename(own[0][0])}, line {own[0][1]})" if own else "")


def _start(python: str, log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start the process from a thread that lives as long as it does. Linux ends it when that thread ends."""
    started: queue.Queue[subprocess.Popen[bytes] | OSError] = queue.Queue()
    # The environment's own programs come first, as they do once it is activated.
    path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    own_group: dict[str, Any] = {} if sys.platform == "win32" else {"process_group": 0}

    def keep() -> None:
        try:
            process = subprocess.Popen(
                [python, "-X", "faulthandler", BOOT, "functions"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "PATH": path, "PYTHONIOENCODING": "utf-8:replace"},
                **own_group,
            )
        except OSError as error:
            started.put(error)
        else:
            started.put(process)
            process.wait()

    threading.Thread(target=keep, daemon=True).start()
    found = started.get()
    if isinstance(found, OSError):
        raise found
    return found


def _signal(process: subprocess.Popen[bytes], name: str) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, getattr(signal, name))


def _end(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    """Kill the process, and every process that it started."""
    if os.getpid() != owner:
        return
    _signal(process, "SIGKILL")
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(ENDING_SECONDS)
    for stream in filter(None, (process.stdin, process.stdout, log)):
        with contextlib.suppress(OSError):
            stream.close()
