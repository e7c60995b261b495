"""The HTTP server that hands jobs to a browser page, and the relay through which workers share it.

One page runs all jobs, each session in a frame.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import queue
import re
import secrets
import select
import shutil
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Callable
from urllib.parse import unquote

from ... import protocol
from ...protocol import Message

PAGE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "page")
TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".wasm": "application/wasm",
}
HEADERS = {
    # Isolation gives the page threads and a clock of 5 microseconds.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    # The local app, on another port, shows the page in a frame. It is the token that keeps others out.
    "Cross-Origin-Resource-Policy": "cross-origin",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
MOST_REPLY_BYTES = 1 << 30
POLL_SECONDS = 20
# The app knows a row that a reload lost by these words.
PAGE_GONE = "The page was closed"


def is_from_own_page(host: str, origin: str | None) -> bool:
    """Return whether a request comes from our own page on loopback.

    A foreign name that resolves to this machine has another Host; a foreign page has another Origin.
    """
    return bool(LOOPBACK.fullmatch(host)) and origin in (None, f"http://{host}")


class PageGone(Exception):
    """The tab was closed, or the browser died."""


class _Page:
    def __init__(self) -> None:
        self.jobs: queue.Queue[Message] = queue.Queue()
        self.ended_sessions: queue.Queue[str] = queue.Queue()
        self.gone = False


class Hub:
    def __init__(self, port: int = 0) -> None:
        self.token = secrets.token_urlsafe(16)
        self.page: _Page | None = None
        self.arrival = threading.Lock()
        # By session: its page, and its files by name.
        self.sessions: dict[str, tuple[_Page, dict[str, str]]] = {}
        self.replies: dict[int, queue.Queue[Message]] = {}
        self._numbers = itertools.count(1)
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self.token}/"

    def wait_for_page(self, seconds: float, hopeless: Callable[[], bool] = lambda: False) -> bool:
        deadline = time.monotonic() + seconds
        while self.page is None and time.monotonic() < deadline and not hopeless():
            time.sleep(0.02)
        return self.page is not None

    def open(self, files: dict[str, str]) -> str:
        page, session = self.page, str(next(self._numbers))
        if page is None:
            raise PageGone
        self.sessions[session] = page, files
        return session

    def call(self, session: str, message: Message, abandoned: Callable[[], bool] = lambda: False) -> Message:
        page, number = self.sessions[session][0], next(self._numbers)
        self.replies[number] = queue.Queue()
        page.jobs.put(dict(message, session=session, job=number))
        try:
            while not page.gone and not abandoned():
                with contextlib.suppress(queue.Empty):
                    return self.replies[number].get(timeout=0.25)
            raise PageGone
        finally:
            del self.replies[number]

    def close(self, session: str) -> None:
        self.sessions.pop(session)[0].ended_sessions.put(session)

    def stop(self) -> None:
        if self.page:
            self.page.gone = True
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    hub: Hub

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore the error, since a page may close at any moment."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _admitted(self) -> str | None:
        """Return the path after the token. Send 403 and return None if the token, Host or Origin is wrong."""
        token, slash, path = self.path.partition("?")[0][1:].partition("/")
        local = is_from_own_page(self.headers.get("Host", ""), self.headers.get("Origin"))
        if local and slash and secrets.compare_digest(token.encode(), self.server.hub.token.encode()):
            return unquote(path)
        self.send_error(403)
        return None

    def _start(self, status: int, kind: str, length: int | None) -> None:
        self.send_response(status)
        sized = {"Connection": "close"} if length is None else {"Content-Length": str(length)}
        for name, value in {**HEADERS, **sized, "Content-Type": kind}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self) -> None:
        path = self._admitted()
        if path == "presence":
            self._presence()
        elif path is not None:
            self._file(path or "index.html")

    def _file(self, path: str) -> None:
        known = {name: os.path.join(PAGE, name) for name in os.listdir(PAGE)}
        for session, (_, files) in list(self.server.hub.sessions.items()):
            known.update({f"{session}/{name}": place for name, place in files.items()})
            known[f"{session}/"] = known["frame.html"]
        if path not in known:
            self.send_error(404)
            return
        with open(known[path], "rb") as file:
            name = "frame.html" if path.endswith("/") else "" if "/model/" in path else path
            self._start(
                200, TYPES.get(os.path.splitext(name)[1], "application/octet-stream"), os.fstat(file.fileno()).st_size
            )
            shutil.copyfileobj(file, self.wfile, 1 << 20)

    def _presence(self) -> None:
        """Hold a response open for as long as the page lives, and send it the numbers of the sessions that end."""
        hub, page = self.server.hub, _Page()
        with hub.arrival:
            if hub.page is not None:
                self.send_error(409)
                return
            hub.page = page
        try:
            self._start(200, "application/octet-stream", None)
            self.wfile.write(b"\n")
            while not page.gone and not select.select([self.connection], [], [], 0)[0]:
                with contextlib.suppress(queue.Empty):
                    self.wfile.write(page.ended_sessions.get(timeout=0.25).encode() + b"\n")
        finally:
            page.gone, hub.page = True, None

    def do_POST(self) -> None:
        """Take the page's reply, and answer with its next job."""
        path, hub, length = self._admitted(), self.server.hub, self.headers.get("Content-Length", "")
        if path is None:
            return
        page = hub.page
        if path != "next" or page is None or not length.isdigit() or int(length) > MOST_REPLY_BYTES:
            self.send_error(404 if path != "next" else 409 if page is None else 413 if length.isdigit() else 411)
            return
        if int(length):
            try:
                reply = protocol.receive(io.BytesIO(self.rfile.read(int(length))))
                hub.replies.get(reply.pop("job"), queue.Queue()).put(reply)
            except (protocol.Closed, KeyError, TypeError):
                self.send_error(400)
                return
        body = io.BytesIO()
        with contextlib.suppress(queue.Empty):
            protocol.send(body, page.jobs.get(timeout=POLL_SECONDS))
        self._start(200, "application/octet-stream", body.tell())
        self.wfile.write(body.getvalue())


# For a page that is being reloaded.
RETURN_SECONDS = 3


class Relay(socketserver.ThreadingTCPServer):
    """Lets workers, which come and go, share the hub of a page that the user opened once.

    It has a port and a secret of its own, which no page learns, since its clients can register any file.
    """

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
