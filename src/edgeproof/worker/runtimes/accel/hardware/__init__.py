"""The engine: its RTL, its driver as a back end, and builds of that for Verilator and for a board."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from .... import missing, scratch, system
from ...base import Unavailable
from .. import build

HOME = Path(__file__).resolve().parent
RTL = HOME / "rtl"
DEFAULT_MACS = "256"
DESIGN_FILES = (".sv", ".v")
COMMON = ("driver.c", "layer.c", "rounding.c", "tiling.c", "weights.c")


def design(folder: str | None) -> dict[str, bytes]:
    """Ours, or a designer's own: each file by its relative path."""
    root = Path(folder) if folder else RTL
    files = sorted(file for file in root.glob("*") if file.suffix in (*DESIGN_FILES, ".svh", ".vh") and file.is_file())
    if not any(file.suffix in DESIGN_FILES for file in files):
        raise Unavailable(f"{root} is no folder with .sv or .v files. `edgeproof accel sources` names ours, to copy.")
    return {f"rtl/{file.name}": file.read_bytes() for file in files}


def top_files(files: dict[str, bytes]) -> list[str]:
    """Packages first, as the tools need them."""
    return sorted((name for name in files if name.endswith(DESIGN_FILES)), key=lambda n: b"endpackage" not in files[n])


def write_out(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _sources(*folders: str) -> dict[str, bytes]:
    files = [build.HEADER, build.SOURCES / "layer.h", build.SOURCES / "layer.c"]
    files += [file for folder in folders for file in sorted((HOME / folder).glob("*.[ch]*"))]
    return {file.name: file.read_bytes() for file in files}


def board_driver(compiler: str | None = None) -> Path:
    files = _sources("driver")

    def make(target: Path) -> None:
        write_out(files, target.parent)
        words = [*build.compiler_for(compiler), *build.FLAGS, "-DBOARD_IS_HARDWARE=1", "-shared", "-Wl,-Bsymbolic"]
        build.run([*words, "-o", target.name, *COMMON, "uio.c", "-lm"], target.parent, "the driver")
        if not compiler:
            build.require_native(target)

    return build.made_once("libedgeproof_fpga", build.folder_for(compiler, *files.values()), make)


def simulator(macs: str | None, rtl: str | None = None, traced: bool = False) -> Path:
    """A designer's own engine is given the parameter MACS only if that is asked for."""
    files, macs = {**design(rtl), **_sources("driver", "simulator")}, macs or (None if rtl else DEFAULT_MACS)
    verilate = [
        *("verilator", "--cc", "--exe", "--build", "-O3", "-Wno-fatal", "-Wno-lint", "-Wno-style", "--no-timing"),
        *("--x-assign", "unique", "--x-initial", "unique", "--top-module", "engine", "-Irtl", "--Mdir", "."),
        *("-CFLAGS", "-std=c++17 -fPIC", "-LDFLAGS", "-shared" + " -Wl,-Bsymbolic" * (sys.platform == "linux")),
        # As one file, since reading Verilator's headers is most of the time that a small one takes.
        *("-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O0 VM_PARALLEL_BUILDS=0", "-o", "made.so"),
        *[f"-GMACS={macs}"] * bool(macs),
        *["--trace"] * traced,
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
            words = [*build.compiler_for(None), *build.FLAGS, "-DBOARD_IS_HARDWARE=0", "-c", *COMMON]
            build.run(words, folder, "the driver")
            build.run([*verilate, "-j", str(len(system.usable_cores()))], folder, f"the engine in {rtl or 'rtl'}")
            shutil.copy(folder / "made.so", target)

    return build.made_once(
        "libedgeproof_rtl", build.folder_for(None, *map(os.fsencode, verilate), *files.values()), make
    )
