"""A board as a host: the agent runs there, at the end of an SSH connection, and the code and models are sent to it."""

import contextlib
import hashlib
import io
import itertools
import os
import secrets
import subprocess
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from edgeproof.errors import Refusal, listing
from edgeproof.formats.base import format_named
from edgeproof.formats.compiled import targets
from edgeproof.formats.read import sha256_of, side_files
from edgeproof.hosts.base import Host, LinkLost, start_apart
from edgeproof.hosts.replies import Expected, Malformed
from edgeproof.hosts.ssh import SshShell
from edgeproof.progress import Progress
from edgeproof.schema.plan import Place
from edgeproof.worker import bootstrap, exhaustion, protocol, stdlib
from edgeproof.worker.messages import Job, Stored
from edgeproof.worker.protocol import Message

# Sending the worker and the models to a board: each once, by the hash of its content.

PACKAGE = Path(bootstrap.__file__).parents[1]
PIECE_BYTES = 2**22


class Bundle(NamedTuple):
    label: str
    data: bytes


def bootstrap_code() -> str:
    return Path(bootstrap.__file__).read_text("utf-8")


def shipped_files() -> list[str]:
    """Return what a board needs, relative to the package: the worker, and each device's folders that run there."""
    folders = ["worker", *(folder for target in targets().values() for folder in target.shipped)]
    return sorted(f"{folder}/{name}" for folder in folders for name in bootstrap.files_in(str(PACKAGE / folder)))


@cache
def worker_bundle() -> Bundle:
    packed, names = io.BytesIO(), shipped_files()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, (PACKAGE / name).read_bytes())
    return Bundle(f"{bootstrap.digest_of(str(PACKAGE), names)}:{packed.tell()}", packed.getvalue())


def no_room(host: str, cause: str) -> Refusal:
    return Refusal(
        f"Cannot store files on {host}: {cause[:200]}.",
        "Free some space there, or set EDGEPROOF_CACHE there to a folder that can be written.",
    )


class Shipper:
    """Copies the files that jobs need to a board's cache."""

    def __init__(self, host: Host, progress: Progress) -> None:
        self._host, self._progress = host, progress
        self._folders: dict[object, str] = {}
        self.sent_bytes = 0

    def job_there(self, job: Job) -> Job:
        """Send the job's files, and return it with the board's paths in place of ours. Those are never opened here."""
        spec = job["spec"].copy()
        if "path" in spec:
            spec["path"] = self._model(Path(spec["path"]), spec["format"])
        if files := spec.get("web", {}).get("files"):
            folder = self._folder({name: Path(path) for name, path in files.items()})
            spec["web"] = spec["web"] | {"files": {name: f"{folder}/{name}" for name in files}}
        file, _, function = spec.get("options", {}).get("function", "").rpartition(":")
        if os.path.isfile(script := Path(file.removesuffix(".py") + ".py")):
            there = f"{self._folder({script.name: script})}/{script.name}"
            spec["options"] = spec["options"] | {"function": f"{there}:{function}"}
        return {**job, "spec": spec}

    def _model(self, path: Path, model_format: str) -> str:
        key = path, path.stat().st_mtime_ns
        if key not in self._folders:
            names = [path.name, *side_files(path, model_format)]
            self._folders[key] = self._folder({name: path.parent / name for name in names})
        return f"{self._folders[key]}/{path.name}"

    def _folder(self, files: Mapping[str, Path]) -> str:
        if (known := tuple((name, path, path.stat().st_mtime_ns) for name, path in files.items())) in self._folders:
            return self._folders[known]
        listed = {name: (sha256_of(path), path.stat().st_size) for name, path in files.items()}
        key = hashlib.sha256(repr(sorted(listed.items())).encode()).hexdigest()[:32]
        found = self._stored(self._host.agent.stock(key=key, files=listed))
        for name in (name for name in files if name in found["missing"]):
            size = files[name].stat().st_size
            with files[name].open("rb") as file:
                for offset in range(0, size or 1, PIECE_BYTES):
                    self._progress(f"Sending {name} to {self._host.name}", offset / (size or 1))
                    data = np.frombuffer(file.read(PIECE_BYTES), np.uint8)
                    self._stored(self._host.agent.put(key=key, name=name, offset=offset, data=data))
            self.sent_bytes += size
        self._folders[known] = str(found["folder"])
        return self._folders[known]

    def _stored(self, reply: Stored) -> Stored:
        if "problem" in reply:
            raise no_room(self._host.name, str(reply["problem"]))
        return reply


# Tries each interpreter that it is given. "$1" marks our lines among a login's banners.
FIND_PYTHON = """mark=$1 test=$2 code=$3 bundle=$4; shift 4
for python; do
  case $python in "~/"*) python=$HOME/${python#"~/"};; esac
  command -v "$python" >/dev/null || continue
  said=$("$python" -c "$test" </dev/null 2>/dev/null) && exec "$python" -c "$code" "$mark" "$bundle"
  status=$?
  [ $status = 4 ] && status=4,${said##*lacks=}
  echo "$mark unfit $status $python"
done
echo "$mark none"
"""
FITS = (
    "import sys; sys.version_info < (3, 7) and sys.exit(3); "
    f"import importlib.util as u; lacks = [m for m in {['numpy', *stdlib.NEEDED]} if not u.find_spec(m)]; "
    "print('lacks=' + ','.join(lacks)); sys.exit(4 if lacks else 0)"
)
LOGIN_SECONDS, PING_SECONDS, LOCK_SECONDS = 90, 5, 0.5
MOST_BANNER_LINES, MOST_REPLIES, KEPT_ERROR_BYTES = 10_000, 10**6, 4096


class Board(Host):
    remote = True
    most_bytes = 2**31

    def __init__(self, place: Place, other_pythons: Sequence[str], progress: Progress) -> None:
        """Connect to the board. `other_pythons` are tried for the agent if the board's own Python cannot run it."""
        self.name, self._shell, self._progress = str(place), SshShell(place.address), progress
        self._pythons = [place.python] if place.python else list(dict.fromkeys(["python3", "python", *other_pythons]))
        self._shipper = Shipper(self, progress)
        self._errors, self._ended = b"", threading.Event()
        super().__init__()

    def _start(self) -> None:
        mark, bundle = secrets.token_hex(8), worker_bundle()
        words = ["sh", "-c", FIND_PYTHON, "sh", mark, FITS, bootstrap_code(), bundle.label, *self._pythons]
        self._progress(f"Connecting to {self.name}", 0)
        self._process = start_apart(self._shell.command(words), stderr=subprocess.PIPE)
        self._listener = threading.Thread(target=self._keep_last_errors, daemon=True)
        self._listener.start()
        try:
            self._bootstrap(mark, bundle)
            threading.Thread(target=self._ping, daemon=True).start()
            while (holder := self.agent.lock()["holder"]) is not None:
                self._progress(f"Waiting for {self.name}, which is measuring for {str(holder)[:80]}", 0)
                time.sleep(LOCK_SECONDS)
        except BaseException as error:
            self._stop()
            if isinstance(error, LinkLost):
                raise Refusal(
                    f"The agent did not start on {self.name}. {error}", "See whether NumPy works there."
                ) from None
            raise

    def _bootstrap(self, mark: str, bundle: Bundle) -> None:
        assert self._process.stdin
        unfit: dict[str, list[str]] = {}
        for word, rest in self._marked_lines(mark):
            if word == "ready":
                return
            if word == "send":
                self._shipper.sent_bytes += len(bundle.data)
                with contextlib.suppress(OSError):
                    self._process.stdin.write(bundle.data)
                    self._process.stdin.flush()
            elif word == "unfit":
                status, _, python = rest.partition(" ")
                unfit[python] = status.split(",")
            elif word == "none":
                raise self._no_python(unfit)
            else:
                raise no_room(self.name, rest)
        raise self._shell.unreachable(self._last_errors() or "it ran no command in time")

    def _no_python(self, unfit: dict[str, list[str]]) -> Refusal:
        """Explain why no interpreter fits. `unfit` has, for each, the exit code of FITS and the modules it lacks."""
        causes, fix = [], ""
        for python, (code, *lacks) in unfit.items():
            modules = [name for name in stdlib.NEEDED if name in lacks]
            if code == "4" and (names := (["NumPy"] if "numpy" in lacks else []) + modules):
                causes.append(f"; {python} has no {listing(names, len(names))}")
            else:
                causes.append(f"; {python} {'is older than 3.7' if code == '3' else 'does not run'}")
            if modules and not fix:
                fix = stdlib.advice(modules) + (" NumPy is python3-numpy." if "numpy" in lacks else "")
        found = "".join(causes) or f": {self._pythons[0]} is not there"
        return Refusal(
            f"{self.name} has no Python 3.7 or newer with NumPy{' and its standard library' if fix else ''}{found}.",
            fix or "Install python3 and python3-numpy there, or name its interpreter with --host-python PATH.",
        )

    def _marked_lines(self, mark: str) -> Iterator[tuple[str, str]]:
        assert self._process.stdout
        watchdog = threading.Timer(LOGIN_SECONDS, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            for _ in range(MOST_BANNER_LINES):
                if not (line := self._process.stdout.readline(4096)):
                    return
                _, found, said = line.decode("utf-8", "replace").partition(f"{mark} ")
                if found:
                    watchdog.cancel()
                    yield said.strip().partition(" ")[::2]
        finally:
            watchdog.cancel()

    def _keep_last_errors(self) -> None:
        with cast(BufferedReader, self._process.stderr) as stream:
            while piece := stream.read1():
                self._errors = (self._errors + piece)[-KEPT_ERROR_BYTES:]

    def _last_errors(self) -> str:
        self._listener.join(1)
        return self._errors.decode("utf-8", "replace").strip()

    def _ping(self) -> None:
        """Ping the agent regularly. A link can drop silently, so the agent exits when it hears nothing for a while."""
        with contextlib.suppress(protocol.Closed):
            while not self._ended.wait(PING_SECONDS):
                self._send({"request": "ping"})

    def _lost(self, cause: str) -> Exception:
        said = self._last_errors().rpartition("\n")[2][-200:] if self._process.poll() in (None, 1, 255) else ""
        if self._process.poll() == exhaustion.EXIT_CODE:
            cause = "the process that runs its workers ran out of memory"
        return LinkLost(f"Lost {self.name}: {cause}." + (f" Its last words: {said}" if said else ""))

    def request(self, request: str, **arguments: Any) -> Iterator[Message]:
        if "job" in arguments:
            arguments["job"] = self._shipper.job_there(arguments["job"])
        if request == "check":
            staying = [job for job in arguments["jobs"] if not format_named(job["spec"]["format"]).portable]
            arguments["jobs"] = [job for job in arguments["jobs"] if all(job is not each for each in staying)]
            for job in staying:
                title = format_named(job["spec"]["format"]).title
                message = f"A {title} source runs only on this machine, and not on a board. Convert it with --to."
                yield {"event": "failed", "key": job["key"], "status": "unsupported", "message": message}
        if "jobs" in arguments:
            arguments["jobs"] = list(map(self._shipper.job_there, arguments["jobs"]))
        replies = super().request(request, **arguments)
        yield from itertools.islice(replies, MOST_REPLIES)
        if next(replies, None) is not None:
            raise LinkLost(f"{self.name} does not stop answering.")

    @property
    def sent_bytes(self) -> int:
        """The bytes of code and models that were sent to the board."""
        return self._shipper.sent_bytes

    def _stop(self, patience: float = 3) -> None:
        self._ended.set()
        if self._sending.locked():  # A ping is stuck in a dead link, and closing would wait for it.
            self._process.kill()
        super()._stop(patience)


class CheckedBoard(Board):
    """A board whose replies are validated, so that no other code has to guess whose fault an error is."""

    def request(self, request: str, **arguments: Any) -> Iterator[Message]:
        try:
            yield from Expected(request, arguments).checked(super().request(request, **arguments))
        except Malformed as error:
            raise LinkLost(f"{self.name} sent what makes no sense, in its reply to `{request}`: {error}.") from None
