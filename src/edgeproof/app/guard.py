"""The guard in front of every endpoint."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgeproof.worker.runtimes.web.hub import HEADERS, is_from_own_page

POLICY = (
    "default-src 'self'; img-src 'self' data:; frame-src http://127.0.0.1:* http://localhost:*; frame-ancestors 'none'"
)
OWN_HEADERS = {"Content-Security-Policy": POLICY, "Cross-Origin-Resource-Policy": "same-origin"}
WRONG_LINK = (
    "This link is not the app's, which is new at every start. Open the one that `edgeproof serve` printed last."
)


class Guard:
    """Admits only requests that carry this start's token and come from our own page."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = Headers(scope=scope)
        token = scope["path"][1:].partition("/")[0]
        ours = is_from_own_page(headers.get("host", ""), headers.get("origin"))
        if not ours or not secrets.compare_digest(token.encode("utf-8", "replace"), self._token):
            await PlainTextResponse(WRONG_LINK, 403)(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in (HEADERS | OWN_HEADERS).items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)
