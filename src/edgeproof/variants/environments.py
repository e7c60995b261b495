"""The converters' virtual environments. Their pins clash with ours, so each is made in the cache on first use."""

import errno
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.formats.downloads import cache
from edgeproof.progress import Progress
from edgeproof.worker import scratch

PROBE = """
import importlib.metadata, os, sys
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
import {module}
found = importlib.metadata.version("{package}")
sys.exit(None if found == "{version}" else "it has version " + found)
"""
# A file that was cut short may still import. This is for our own environments only, since distributions patch files.
DAMAGE_PROBE = """
import csv, importlib.metadata, os, sys
for package in importlib.metadata.distributions():
    for name, _, size in csv.reader((package.read_text("RECORD") or "").splitlines()):
        if size and not name.startswith("..") and os.path.getsize(package.locate_file(name)) != int(size):
            sys.exit(name + " is damaged")
"""
NO_SPACE = re.compile(r"No space left|quota exceeded|not enough space", re.IGNORECASE)
NO_NETWORK = re.compile(r"Connection|ConnectTimeout|ProxyError|SSLError|timed out|Failed to fetch|dns error")
PROBE_SECONDS, INSTALL_SECONDS = 300, 3600

Waiting = Callable[[], None]


@dataclass(frozen=True)
class Environment:
    # Its folder in the cache, and the middle of its variable's name.
    name: str
    title: str
    package: str
    version: str
    # What must import.
    module: str
    megabytes: int
    # The versions of Python that it installs on, the best first. Without any, it takes ours.
    pythons: tuple[str, ...] = ()
    # If given, these are installed in place of the package's own dependencies.
    only_with: tuple[str, ...] = ()

    @property
    def requirement(self) -> str:
        return f"{self.package}=={self.version}"

    @property
    def setting(self) -> str:
        return f"EDGEPROOF_{self.name.upper()}_PYTHON"

    @property
    def by_hand(self) -> str:
        python = f", on Python {self.pythons[0]}" if self.pythons else ""
        place = f"in a virtual environment of its own{python}"
        return f"install {self.requirement} {place}, and set {self.setting} to its python."

    def python(self, progress: Progress) -> str:
        """Return an interpreter that has the package: the one named, ours, or else one that is made once."""
        if named := os.environ.get(self.setting, "").strip():
            return self._named(named)
        with suppress(importlib.metadata.PackageNotFoundError):
            if importlib.metadata.version(self.package) == self.version:
                return sys.executable
        home = cache.folder() / self.name / f"{self.version}-{sys.implementation.cache_tag}-{platform.machine()}"
        if self._fault_in(home):
            waiting = partial(progress, f"Installing {self.title}, once ({self.megabytes} MB)", 0.0)
            waiting()
            try:
                self._make(home, waiting)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise self._full_disk() from None
                raise Refusal(
                    f"Cannot install {self.title} in {cache.folder()}: {error.strerror}.",
                    "Set EDGEPROOF_CACHE to another folder.",
                ) from None
        return _python_in(home)

    @property
    def _probe(self) -> str:
        return PROBE.format(module=self.module, package=self.package, version=self.version)

    def _named(self, named: str) -> str:
        # Not resolved: a virtual environment's python is a link that leads out of it.
        python = os.path.abspath(shutil.which(named) or os.path.expanduser(named))
        if fault := _fault(python, self._probe):
            raise Refusal(
                f"{self.setting} names {named}, which is not a Python with {self.requirement}: {fault}.",
                f"Unset it, and edgeproof installs {self.title} itself. Or {self.by_hand}",
            )
        return python

    def _fault_in(self, home: Path) -> str | None:
        return _fault(_python_in(home), DAMAGE_PROBE + self._probe)

    def _make(self, home: Path, waiting: Waiting) -> None:
        cache.make_folder(home.parent)
        # Built elsewhere and renamed, so that nobody sees half of it. A move breaks only its scripts, which are unused.
        with scratch.locked(home.parent), scratch.folder(home.parent, ".partial-") as apart:
            if not self._fault_in(home):
                return
            made = Path(apart, "new")
            self._install(made, waiting)
            # Where there are no locks, another process may have been quicker.
            if self._fault_in(home):
                with suppress(FileNotFoundError):
                    home.rename(Path(apart, "broken"))
                try:
                    made.rename(home)
                except OSError:
                    if self._fault_in(home):
                        raise

    def _install(self, home: Path, waiting: Waiting) -> None:
        for command in self._commands(home, self._base_python(waiting)):
            done = _run(command, INSTALL_SECONDS, waiting)
            if done.returncode:
                raise self._refusal(done.stdout)
        if fault := self._fault_in(home):
            raise self._refusal(fault)

    def _base_python(self, waiting: Waiting) -> str:
        """Return an interpreter of a fitting version: one that is on this machine, or that uv or conda can get."""
        if not self.pythons:
            return sys.executable
        fits = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] not in {self.pythons!r})"
        for python in _interpreters(self.pythons, waiting):
            if not _fault(python, fits):
                return python
        raise Refusal(
            f"{self.package} needs Python {' or '.join(self.pythons)}, and none was found.",
            f"Install it (for example: pip install uv; uv python install {self.pythons[0]}). Or {self.by_hand}",
        )

    def _commands(self, home: Path, base: str) -> list[list[str]]:
        python, wanted = _python_in(home), ["--only-binary", ":all:", self.requirement]
        wanted += ["--no-deps", *self.only_with] if self.only_with else []
        if not _fault(base, "import ensurepip"):
            return [
                [base, "-I", "-m", "venv", str(home)],
                [python, "-I", "-m", "pip", "install", "--no-input", "--no-compile", "--no-user", *wanted],
            ]
        if uv := shutil.which("uv"):
            return [
                [base, "-I", "-m", "venv", "--without-pip", str(home)],
                [uv, "pip", "install", "--python", python, "--prerelease", "disallow", *wanted],
            ]
        raise Refusal(
            f"Installing {self.title} needs a virtual environment, and {base} has no ensurepip to make one.",
            f"Install uv, or Python's venv package (on Debian: apt install python3-venv). Or {self.by_hand}",
        )

    def _full_disk(self) -> Refusal:
        return Refusal(
            f"The disk is too full for {self.title}, which takes about {self.megabytes} MB in {cache.folder()}.",
            "Free some space, or set EDGEPROOF_CACHE (and TMPDIR, where pip unpacks) to another folder.",
        )

    def _refusal(self, said: str) -> Refusal:
        if NO_SPACE.search(said):
            return self._full_disk()
        if NO_NETWORK.search(said):
            return Refusal(
                f"Cannot download {self.title}: the package index is out of reach.",
                f"It is needed once. Check the network and pip's index and proxy settings. Or {self.by_hand}",
            )
        version = self.pythons[0] if self.pythons else platform.python_version()
        return Refusal(
            f"Cannot install {self.title}: {_last_line(said)}.",
            f"Check that pip's index has wheels of it for Python {version} on {platform.machine()}. Or {self.by_hand}",
        )


QUANTIZER = Environment("quantizer", "the TFLite quantizer", "ai-edge-quantizer", "0.10.0", "ai_edge_quantizer", 300)
# It pins its dependencies itself, and those have no wheels for later Pythons.
ONNX2TF = Environment("onnx2tf", "the converter onnx2tf", "onnx2tf", "2.6.9", "onnx", 550, pythons=("3.12", "3.13"))
# Its program needs no PyTorch, on which its package depends. NumPy is for our worker.
PNNX = Environment("pnnx", "the converter pnnx", "pnnx", "20261020", "numpy", 160, only_with=("numpy",))
OPENVINO = Environment("openvino", "OpenVINO's converter", "openvino", "2026.5.1", "openvino", 250)


def _interpreters(versions: tuple[str, ...], waiting: Waiting) -> Iterator[str]:
    """Yield what may be a Python of one of these versions. Those that take a download come last."""
    yield sys.executable
    homes, pyenv = cache.folder() / "pythons", Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))

    def printed(program: str, *words: str) -> Iterator[str]:
        if found := shutil.which(program):
            done = _run([found, *words], INSTALL_SECONDS, waiting)
            yield from [] if done.returncode else done.stdout.splitlines()[-1:]

    for version in versions:
        yield from filter(None, [shutil.which(f"python{version}")])
        yield from map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python")))
        yield from printed("py", f"-{version}", "-c", "import sys; print(sys.executable)")
        yield from printed("uv", "python", "find", "--no-project", version)
    version = versions[0]
    fetched = [f"{version}/bin/python", f"{version}/python.exe", "cpython-*/bin/python", "cpython-*/python.exe"]
    creating = ["create", "--yes", "--prefix", str(homes / version), "-c", "conda-forge", f"python={version}"]
    getters = {"uv": ["python", "install", "--no-bin", "--install-dir", str(homes), version]}
    for program, words in (getters | dict.fromkeys(("micromamba", "mamba", "conda"), creating)).items():
        yield from (str(python) for pattern in fetched for python in homes.glob(pattern))
        list(printed(program, *words))
    yield from (str(python) for pattern in fetched for python in homes.glob(pattern))


def _python_in(home: Path) -> str:
    return str(home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))


def _fault(python: str, probe: str) -> str | None:
    try:
        done = _run([python, "-I", "-c", probe], PROBE_SECONDS, lambda: None)
    except OSError as error:
        return error.strerror or str(error)
    return _last_line(done.stdout) if done.returncode else None


def _run(command: list[str], seconds: float, waiting: Callable[[], None]) -> subprocess.CompletedProcess[str]:
    deadline = time.monotonic() + seconds
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PIP_PRE": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        text=True,
        errors="replace",
    ) as process:
        try:
            while time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    said = process.communicate(timeout=1)[0]
                    return subprocess.CompletedProcess(command, process.returncode, said)
                waiting()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, 1, f"it had not ended after {seconds:g} s")


def _last_line(said: str) -> str:
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    errors = [line for line in lines if line.lower().startswith("error") and "ResolutionImpossible" not in line]
    return (errors or lines or ["it ended without a word"])[-1].removeprefix("ERROR: ").rstrip(".")[:300]
