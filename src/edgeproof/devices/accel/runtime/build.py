"""Builds the delegate, the engine's driver and its simulator with the system's tools, once per source version."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterator

from ....worker import missing, scratch, system
from ....worker.runtimes.base import Unavailable

HOME = Path(__file__).resolve().parents[1]
SOURCES = HOME / "c"
HEADER = SOURCES / "edgeproof_backend.h"
# A fused multiply-add would round differently.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread")
LIBRARIES = ("-lm", "-ldl")
NAME = "libedgeproof_accel"


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def folder_for(compiler: str | None, *sources: bytes) -> Path:
    target = compiler or " ".join([sys.platform, platform.machine(), *platform.libc_ver()])
    return Path(system.cache_folder(), "accel", _digest(target.encode(), " ".join(FLAGS).encode(), *sources)).absolute()


def _own_folder(compiler: str | None) -> Path:
    return folder_for(compiler, *(file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))))


def _intact_library_in(folder: Path) -> Path | None:
    """Return an intact library in the folder, or None. Each is named after its content, so a damaged one is ignored."""
    for file in sorted(folder.glob("*.so")):
        with contextlib.suppress(OSError):
            if file.stem.endswith(_digest(file.read_bytes())):
                return file
    return None


def cached() -> Path | None:
    """Return the delegate if it is already built for this machine, or else None."""
    return _intact_library_in(_own_folder(None))


def compiler_for(named: str | None) -> list[str]:
    if os.name != "posix":
        raise Unavailable("The delegate builds on Linux and macOS. On Windows, use WSL.")
    named = named or os.environ.get("CC")
    try:
        commands = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise Unavailable(f"The compiler {named} is no command: {str(error).lower()}. Fix its quotes.") from None
    for command in commands:
        if command and shutil.which(command[0]):
            return command
    fix = "Fix CC or --cc, whichever names it." if named else missing.programs("cc")
    raise Unavailable(f"The delegate is built on first use, and no C compiler ({named or 'cc'}) was found. {fix}")


def _processor_of(program: Path) -> bytes | None:
    """Return the machine type in the file's ELF header, or None if it has none."""
    with contextlib.suppress(OSError), program.open("rb") as file:
        header = file.read(20)
        return header[18:] if header.startswith(b"\x7fELF") else None
    return None


def require_native(library: Path) -> None:
    """Raise Unavailable if the library is for another processor. A board's SDK sets CC to a cross-compiler."""
    made, ours = _processor_of(library), _processor_of(Path("/proc/self/exe"))
    if made and ours and made != ours:
        raise Unavailable(
            f"The compiler ({' '.join(compiler_for(None))}) builds for another processor. Set CC to this machine's "
            "own; for a board, use `edgeproof accel library --cc`."
        )


def built(compiler: str | None = None) -> Path:
    """Return the delegate's path, and build it if needed. `compiler` is a command that compiles for another machine."""

    def make(target: Path) -> None:
        sources = sorted(file.name for file in SOURCES.glob("*.c"))
        words = [*compiler_for(compiler), *FLAGS, "-shared", "-o", str(target), *sources, *LIBRARIES]
        run(words, SOURCES, "the delegate", " It needs GCC 8 or Clang, with the C library's headers.")
        if not compiler:
            require_native(target)

    return made_once(NAME, _own_folder(compiler), make)


@contextlib.contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Lock the folder, waiting for any other builder of the same library, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def made_once(name: str, folder: Path, make: Callable[[Path], None]) -> Path:
    """Return the library in the folder. If there is no intact one, `make` first builds it at the path that it gets."""
    found = _intact_library_in(folder)
    if found:
        return found
    try:
        for above in (folder.parent, folder):
            if os.path.lexists(above) and not above.is_dir():
                above.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        # Each builder works in a folder of its own and renames its result, so that one that is killed does no harm.
        with in_turn(folder), scratch.folder(folder, ".partial-") as apart:
            found = _intact_library_in(folder)
            if found:
                return found
            made = Path(apart, f"{name}.so")
            make(made)
            if not made.exists():
                raise Unavailable(f"The compiler wrote no {made.name}. Name another with CC.")
            place = folder / f"{name}-{_digest(made.read_bytes())}.so"
            shutil.rmtree(place, ignore_errors=True)
            made.replace(place)
    except OSError as error:
        raise Unavailable(
            f"Cannot write to {folder}: {error.strerror}. Set EDGEPROOF_CACHE to another folder."
        ) from None
    return place


def run(words: list[str], folder: Path, what: str, hint: str = "") -> None:
    done = subprocess.run(words, cwd=str(folder), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        text = done.stderr.decode("utf-8", "replace")
        said = re.search(r".*(%Error|error:).*", text)
        raise Unavailable(
            f"{words[0]} could not build {what}: {' '.join((said[0] if said else text).split())[:250]}{hint}"
        )


# The engine: its RTL, its driver as a back end, and builds of that for Verilator and for a board.

RTL = HOME / "rtl"
DEFAULT_MACS = "256"
DESIGN_FILES = (".sv", ".v")
COMMON = ("chain.c", "driver.c", "layer.c", "pieces.c", "rounding.c", "tiling.c", "weights.c")


def design(folder: str | None) -> dict[str, bytes]:
    """Return the RTL files by their relative paths: ours, or a designer's own from `folder`."""
    root = Path(folder) if folder else RTL
    files = sorted(file for file in root.glob("*") if file.suffix in (*DESIGN_FILES, ".svh", ".vh") and file.is_file())
    if not any(file.suffix in DESIGN_FILES for file in files):
        raise Unavailable(f"{root} is no folder with .sv or .v files. `edgeproof accel sources` names ours, to copy.")
    return {f"rtl/{file.name}": file.read_bytes() for file in files}


def top_files(files: dict[str, bytes]) -> list[str]:
    """Return the names of the design's source files, with packages first, as the tools need them."""
    return sorted((name for name in files if name.endswith(DESIGN_FILES)), key=lambda n: b"endpackage" not in files[n])


def write_out(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _sources(*folders: str) -> dict[str, bytes]:
    files = [HEADER, SOURCES / "layer.h", SOURCES / "layer.c"]
    files += [file for folder in folders for file in sorted((HOME / folder).glob("*.[ch]*"))]
    return {file.name: file.read_bytes() for file in files}


def board_driver(compiler: str | None = None) -> Path:
    """Return the path of the engine's driver for a board, and build it if needed."""
    files = _sources("driver")

    def make(target: Path) -> None:
        write_out(files, target.parent)
        words = [*compiler_for(compiler), *FLAGS, "-DBOARD_IS_HARDWARE=1", "-shared", "-Wl,-Bsymbolic"]
        run([*words, "-o", target.name, *COMMON, "uio.c", "-lm"], target.parent, "the driver")
        if not compiler:
            require_native(target)

    return made_once("libedgeproof_fpga", folder_for(compiler, *files.values()), make)


def simulator(macs: str | None, rtl: str | None = None, traced: bool = False) -> Path:
    """Return the path of the engine's Verilator simulation, and build it if needed.

    A designer's own engine is given the parameter MACS only if `macs` is set.
    """
    files, macs = {**design(rtl), **_sources("driver", "simulator")}, macs or (None if rtl else DEFAULT_MACS)
    verilate = [
        *("verilator", "--cc", "--exe", "--build", "-O3", "-Wno-fatal", "-Wno-lint", "-Wno-style", "--no-timing"),
        *("--x-assign", "unique", "--x-initial", "unique", "--top-module", "engine", "-Irtl", "--Mdir", "."),
        *(
            "-CFLAGS",
            "-std=c++17 -fPIC",
            "-LDFLAGS",
            "-shared" + (" -Wl,-Bsymbolic" if sys.platform == "linux" else ""),
        ),
        # As one file, since reading Verilator's headers is most of the time that a small one takes.
        *("-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O0 VM_PARALLEL_BUILDS=0", "-o", "made.so"),
        *([f"-GMACS={macs}"] if macs else []),
        *(["--trace"] if traced else []),
        *(*top_files(files), "board.cpp", *(name[:-1] + "o" for name in COMMON)),
    ]

    def make(target: Path) -> None:
        lacking = [tool for tool in ("verilator", "make", "g++") if not shutil.which(tool)]
        if lacking:
            raise Unavailable(f"The simulation needs {', '.join(lacking)}. {missing.programs(*lacking)}")
        # Not in the cache, whose path may have a space, which make cannot bear.
        with scratch.folder() as apart:
            folder = Path(apart)
            write_out(files, folder)
            words = [*compiler_for(None), *FLAGS, "-DBOARD_IS_HARDWARE=0", "-c", *COMMON]
            run(words, folder, "the driver")
            run([*verilate, "-j", str(len(system.usable_cores()))], folder, f"the engine in {rtl or 'rtl'}")
            shutil.copy(folder / "made.so", target)

    return made_once("libedgeproof_rtl", folder_for(None, *map(os.fsencode, verilate), *files.values()), make)
