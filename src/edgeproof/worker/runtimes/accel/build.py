"""Builds the delegate with the system's compiler, once for each version of its sources."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ... import system
from ..base import Unavailable

SOURCES = Path(__file__).resolve().with_name("c")
HEADER = SOURCES / "edgeproof_backend.h"
# A fused multiply-add would round differently.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread")
LIBRARIES = ("-lm", "-ldl")
NAME = "libedgeproof_accel"


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def _folder(compiler: str | None) -> Path:
    target = compiler or " ".join([sys.platform, platform.machine(), *platform.libc_ver()])
    sources = (file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]")))
    return Path(system.cache_folder(), "accel", _digest(target.encode(), " ".join(FLAGS).encode(), *sources))


def cached(compiler: str | None = None) -> Path | None:
    """A library is named after its content, so a damaged one is passed over."""
    files = sorted(_folder(compiler).glob(f"{NAME}-*.so"))
    return next((file for file in files if file.stem.endswith(_digest(file.read_bytes()))), None)


def find_compiler(named: str | None = None) -> list[str] | None:
    named = named or os.environ.get("CC")
    commands = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if command and shutil.which(command[0])), None)


def built(compiler: str | None = None) -> Path:
    """`compiler` is a command, for another machine than this."""
    found = cached(compiler)
    if found:
        return found
    if os.name != "posix":
        raise Unavailable("The delegate builds on Linux and macOS. On Windows, use WSL.")
    command = find_compiler(compiler)
    if command is None:
        wanted = compiler or os.environ.get("CC") or "cc"
        raise Unavailable(
            f"The delegate is built on first use, and no C compiler ({wanted}) was found. "
            "Install one (apt install gcc libc6-dev, or xcode-select --install), or name it with CC."
        )
    folder = _folder(compiler)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Each builder works apart and renames its result, so that several at once do no harm.
        with tempfile.TemporaryDirectory(dir=str(folder), prefix=".partial-") as scratch:
            made = _compile(command, Path(scratch, f"{NAME}.so"))
            place = folder / f"{NAME}-{_digest(made.read_bytes())}.so"
            made.replace(place)
    except OSError as error:
        raise Unavailable(
            f"Cannot write to {folder}: {error.strerror}. Set EDGEPROOF_CACHE to another folder."
        ) from None
    return place


def _compile(command: list[str], target: Path) -> Path:
    sources = sorted(file.name for file in SOURCES.glob("*.c"))
    words = [*command, *FLAGS, "-shared", "-o", str(target), *sources, *LIBRARIES]
    done = subprocess.run(words, cwd=str(SOURCES), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode or not target.exists():
        said = " ".join(done.stderr.decode("utf-8", "replace").split())[:250]
        raise Unavailable(
            f"{command[0]} could not build the delegate: {said} It needs GCC 8 or Clang, with the C library's headers."
        )
    return target
