"""Starts the app."""

import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from edgeproof.app.library import Library
from edgeproof.app.runs import Runs
from edgeproof.app.uploads import Uploads
from edgeproof.errors import Refusal
from edgeproof.plugins import require_extra
from edgeproof.schema import store

STOPPING_SECONDS = 20


def serve(
    *files: str | os.PathLike[str],
    port: int = 0,
    out: str | os.PathLike[str] = store.RUNS,
    max_upload_mb: int = 2000,
    on_link: Callable[[str], None] = print,
) -> None:
    """Serve the local app on loopback until Ctrl-C. `files` are models, catalogs, inputs or folders for it to offer."""
    uvicorn, _ = (require_extra(module, "app", "The local app") for module in ("uvicorn", "starlette"))
    from edgeproof.app.server import App

    library, past = Library(Uploads(Path(out), max_upload_mb * 10**6)), Runs(Path(out))
    for file in files:
        library.offer(os.fspath(file))
    library.restore_uploads()
    token = secrets.token_urlsafe(16)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise Refusal(
            f"Cannot listen on port {port}: {error}.", "Choose another with --port, or leave it out."
        ) from None
    app = App(library, past).guarded(token)
    config = uvicorn.Config(app, log_level="error", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=2)
    with listener:
        on_link(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        try:
            uvicorn.Server(config).run(sockets=[listener])
        finally:
            if past.job:
                past.job.stop(STOPPING_SECONDS)
