"""A host is an agent at the end of two pipes."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, ClassVar, Self
from weakref import WeakSet

from edgeproof.worker import protocol
from edgeproof.worker.protocol import Message


class HostLost(Exception):
    """The agent died, and its workers with it. Another can be started."""


class LinkLost(Exception):
    """A board can no longer be reached, or no longer makes sense."""


def start_apart(command: Sequence[str], stderr: int | None = None) -> subprocess.Popen[bytes]:
    """Out of the reach of Ctrl-C, so that we end it in good order."""
    pipe = subprocess.PIPE
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, creationflags=flags)
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, start_new_session=True)


class Host:
    name: str
    remote = False
    most_bytes = protocol.MAX_PAYLOAD
    _agent: subprocess.Popen[bytes]
    _open: ClassVar[WeakSet["Host"]] = WeakSet()

    def __init__(self) -> None:
        self._sending = threading.Lock()
        self.thread = threading.current_thread()
        Host._open.add(self)
        self._start()

    def _start(self) -> None:
        raise NotImplementedError

    def _lost(self, cause: str) -> Exception:
        return HostLost(cause)

    def restart(self) -> None:
        self._stop()
        self._start()

    def request(self, request: str, **arguments: Any) -> Iterator[Message]:
        """The replies to one request, as they come. Read them all before the next request."""
        assert self._agent.stdout
        try:
            self._send({"request": request, **arguments})
            arguments.clear()
            while "done" not in (reply := protocol.receive(self._agent.stdout, self.most_bytes)):
                yield reply
        except protocol.Closed as error:
            if getattr(self.thread, "cancelled", False):
                raise KeyboardInterrupt from None
            raise self._lost(str(error)) from None

    def ask(self, request: str, **arguments: Any) -> Message:
        (reply,) = self.request(request, **arguments)
        return reply

    def _send(self, message: Message) -> None:
        assert self._agent.stdin
        with self._sending:
            protocol.send(self._agent.stdin, message)

    @staticmethod
    def cancel(thread: threading.Thread) -> None:
        """Ctrl-C reaches only the main thread. This ends another's hosts, and its request raises it there."""
        thread.cancelled = True  # type: ignore[attr-defined]
        for host in [each for each in Host._open if each.thread is thread]:
            with contextlib.suppress(AttributeError):
                host._agent.terminate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stop()

    def _stop(self, patience: float = 10) -> None:
        for stream in (self._agent.stdout, self._agent.stdin):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()
        try:
            self._agent.wait(patience)
        except subprocess.TimeoutExpired:
            self._agent.kill()
            self._agent.wait()
