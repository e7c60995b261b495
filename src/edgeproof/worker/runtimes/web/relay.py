"""Lets workers, which come and go, share the hub of a page that the user opened once.

It has a port and a secret of its own, which no page learns: it can register any file.
"""

from __future__ import annotations

import contextlib
import secrets
import select
import socket
import socketserver
import threading

from ... import protocol
from ...protocol import Message
from .hub import Hub, PageGone

# For a page that is being reloaded.
RETURN_SECONDS = 3


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.hub, self.secret = hub, secrets.token_hex(16)
        self.address = {"port": self.server_address[1], "secret": self.secret}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.StreamRequestHandler):
    server: Relay
    disable_nagle_algorithm = True

    def handle(self) -> None:
        hub, secret = self.server.hub, self.server.secret.encode()
        with contextlib.suppress(protocol.Closed, PageGone, OSError):
            if not secrets.compare_digest(self.rfile.read(len(secret)), secret):
                return
            hub.wait_for_page(RETURN_SECONDS)
            session = hub.open(protocol.receive(self.rfile)["files"])
            try:
                while True:
                    reply = hub.call(session, protocol.receive(self.rfile), self._worker_gone)
                    protocol.send(self.wfile, reply)  # type: ignore[arg-type]
            finally:
                hub.close(session)

    def _worker_gone(self) -> bool:
        return bool(select.select([self.connection], [], [], 0)[0])


class RelayClient:
    def __init__(self, address: Message, files: dict[str, str]) -> None:
        connection = socket.create_connection(("127.0.0.1", address["port"]))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming, self._outgoing = connection.makefile("rb"), connection.makefile("wb")
        self._outgoing.write(address["secret"].encode())
        protocol.send(self._outgoing, {"files": files})

    def __call__(self, message: Message) -> Message:
        try:
            protocol.send(self._outgoing, message)
            return protocol.receive(self._incoming)
        except protocol.Closed:
            raise PageGone from None
