"""This machine as a host: the agent is a child process."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from edgeproof.worker import protocol
from edgeproof.worker.process import BOOT
from edgeproof.worker.protocol import Message


class HostLost(Exception):
    """The agent died, and its workers with it."""


class LocalHost:
    name = "local"

    def __init__(self) -> None:
        self._start()

    def restart(self) -> None:
        self._stop()
        self._start()

    def _start(self) -> None:
        # In a session of its own, Ctrl-C reaches only us, and we end the agent in good order.
        self._agent = subprocess.Popen(
            [sys.executable, BOOT, "agent"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._agent.stdin and self._agent.stdout
        self._outgoing, self._incoming = self._agent.stdin, self._agent.stdout

    def request(self, request: str, **arguments: Any) -> Iterator[Message]:
        """The replies to one request, as they come. Read them all before the next request."""
        try:
            protocol.send(self._outgoing, {"request": request, **arguments})
            arguments.clear()
            while "done" not in (reply := protocol.receive(self._incoming)):
                yield reply
        except protocol.Closed as error:
            raise HostLost(str(error)) from None

    def ask(self, request: str) -> Message:
        (reply,) = self.request(request)
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stop()

    def _stop(self) -> None:
        for stream in (self._incoming, self._outgoing):
            with contextlib.suppress(OSError):
                stream.close()
        try:
            self._agent.wait(10)
        except subprocess.TimeoutExpired:
            self._agent.kill()
            self._agent.wait()
