"""The connection to a Dask scheduler, and what it knows of its workers. No question waits for ever."""

import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.extras import require_extra

ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?", re.ASCII)
DEFAULT_PORT = 8786
CONNECT_SECONDS, ANSWER_SECONDS = 10, 60


class SchedulerLost(Exception):
    pass


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives a Dask client. When it closes, Dask cancels all that it still waits for."""
    parts = ADDRESS.fullmatch(address.strip())
    if not parts or not 0 < int(parts["port"] or DEFAULT_PORT) < 2**16:
        raise Refusal(
            f"{address!r} is not a scheduler's address.", "Write tcp://NAME:PORT, as `dask scheduler` prints it."
        )
    distributed = require_extra("distributed", "lab", "--scheduler")
    whole = parts[0] if parts["port"] else f"{parts[0]}:{DEFAULT_PORT}"

    class Client(distributed.Client):  # type: ignore[misc,name-defined]
        def start(self, **arguments: object) -> None:
            # Dask's own timeout leaves out the handshake, so a port that stays silent would hold it for ever.
            try:
                super().start(callback_timeout=1.2 * CONNECT_SECONDS, **arguments)
            except BaseException:
                # Left to the garbage collector, this can deadlock with the start of the next client.
                with suppress(OSError):
                    self.close(timeout=CONNECT_SECONDS)
                raise

    with _quiet():
        try:
            client = Client(whole, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            cause = str(error.__cause__ or error).rpartition(": ")[2][:200].rstrip(".") or "it does not answer"
            raise Refusal(
                f"Cannot reach a Dask scheduler at {whole}: {cause}.",
                "See whether `dask scheduler` runs there, with this version of Dask, and which address it prints.",
            ) from None
        try:
            yield client
        finally:
            with suppress(OSError):
                client.close(timeout=CONNECT_SECONDS)


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask's tracebacks and warnings are for what we report ourselves: lost peers, versions and large files."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _ask(client: Any, question: str, **arguments: object) -> Any:
    try:
        return client.sync(getattr(client.scheduler, question), callback_timeout=ANSWER_SECONDS, **arguments)
    except (OSError, RuntimeError, AttributeError) as error:  # A client that has lost its scheduler has none.
        raise SchedulerLost from error


def boards_by_worker(client: Any) -> dict[str, set[str]]:
    workers = _ask(client, "identity", n_workers=-1)["workers"]
    return {address: {name for name, n in each["resources"].items() if n >= 1} for address, each in workers.items()}


def require_same_versions(client: Any, boards: Collection[str]) -> None:
    """On the scheduler, and on the workers that have one of these boards."""
    from distributed.versions import get_versions

    asked = {"packages": ["edgeproof"]}
    workers = [address for address, own in boards_by_worker(client).items() if own.intersection(boards)]
    answers = _ask(client, "broadcast", msg={"op": "versions", **asked}, workers=workers, on_error="ignore")
    theirs = {"The Dask scheduler": _ask(client, "versions", **asked)}
    theirs |= {f"The Dask worker {address}": answer for address, answer in answers.items()}
    ours = _essentials(get_versions(**asked))
    for who, answer in theirs.items():
        for name, version in _essentials(answer).items():
            if version != ours[name]:
                raise Refusal(
                    f"{who} has {f'{name} {version}' if version else f'no {name}'}, and this machine has {ours[name]}.",
                    "Install the same versions of Python, edgeproof and Dask on all machines of the lab.",
                )


def _essentials(versions: Any) -> dict[str, str | None]:
    packages = versions["packages"]
    python = ".".join(packages["python"].split(".")[:2])
    return {"Python": python, "Dask": packages.get("distributed"), "edgeproof": packages.get("edgeproof")}
