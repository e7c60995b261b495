"""Synthesizes an engine with yosys: the FPGA resources that it needs against a board's, and its longest path."""

import math
import re
import shutil
import subprocess
from pathlib import Path

from msgspec import Struct, json

from edgeproof.devices.accel.paths import LongestPath, Netlist, longest_path
from edgeproof.devices.accel.runtime import MACS, build
from edgeproof.devices.fpga import Board
from edgeproof.errors import Refusal
from edgeproof.notes import Note
from edgeproof.worker import missing, scratch
from edgeproof.worker.runtimes.base import Unavailable

# What each kind of cell takes. A LUT that serves as memory counts as a LUT too.
CELLS: dict[str, dict[str, float]] = {
    r"LUT\d|INV": {"LUT": 1},
    r"SRL16E|SRLC32E|RAM(32|64)X1S": {"LUT": 1, "LUTRAM": 1},
    r"RAM(32|64)X1D|RAM128X1S": {"LUT": 2, "LUTRAM": 2},
    r"RAM(32|64)M|RAM128X1D|RAM256X1S": {"LUT": 4, "LUTRAM": 4},
    r"RAM32M16|RAM64M8|RAM256X1D|RAM512X1S|RAM64X8SW|RAM32X16DR8": {"LUT": 8, "LUTRAM": 8},
    r"FD[RSCP]E(_1)?|LD[CP]E": {"FF": 1},
    r"DSP48E2": {"DSP": 1},
    r"RAMB36E2": {"BRAM": 1},
    r"RAMB18E2": {"BRAM": 0.5},
    r"CARRY\d|MUXF\d|BUFG|GND|VCC|\$scopeinfo": {},
}
TIGHT = 0.8
WANTED_MHZ = 200
ESTIMATE = (
    "This is yosys's count, an estimate: Vivado's will differ, and adds the interconnect. The path's time is typical "
    "delays added up, without placement. No vendor tool has confirmed a clock."
)


class Resource(Struct, frozen=True):
    used: float
    available: int

    @property
    def share(self) -> float:
        return self.used / self.available if self.available else math.inf if self.used else 0


class Synthesis(Struct, frozen=True, kw_only=True):
    """The result of `accel synth`.

    `fits` is None if a cell is of an unknown kind. `macs` is None for a design left at its own size.
    """

    schema: str = "edgeproof.synth/1"
    board: str
    macs: int | None
    tool: str
    fits: bool | None
    resources: dict[str, Resource]
    cells: dict[str, int]
    notes: list[Note]
    longest_path: LongestPath | None = None


def synthesize(macs: int | None, board: Board, rtl: str | None) -> Synthesis:
    if macs is not None and str(macs) not in MACS:
        raise Refusal(f"The engine cannot have {macs} MACs.", f"Choose from {', '.join(MACS)}.")
    if not shutil.which("yosys"):
        raise Refusal("Synthesis needs yosys, which was not found.", missing.programs("yosys"))
    macs = macs or (None if rtl else int(build.DEFAULT_MACS))
    try:
        cells, path = _synthesized(build.design(rtl), macs)
    except Unavailable as error:
        raise Refusal(str(error)) from None
    tool = subprocess.run(["yosys", "-V"], capture_output=True, text=True, check=False).stdout.split(" (")[0]
    return against_board(cells, board, macs, tool.strip(), path)


def _synthesized(files: dict[str, bytes], macs: int | None) -> tuple[dict[str, int], LongestPath | None]:
    script = f"chparam -set MACS {macs} engine; " if macs else ""
    script += "synth_xilinx -family xcup -top engine -noiopad; flatten; tee -o cells.txt stat; write_json netlist.json"
    with scratch.folder() as folder:
        build.write_out(files, Path(folder))
        words = ["yosys", "-q", "-f", "verilog -sv", "-p", script, *build.top_files(files)]
        done = subprocess.run(
            words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            said = re.search(r".*ERROR.*", done.stderr + done.stdout)
            raise Refusal(f"yosys failed: {said[0] if said else done.returncode}", "The top module must be `engine`.")
        netlist = json.decode(Path(folder, "netlist.json").read_bytes(), type=Netlist)
        return cells_in(Path(folder, "cells.txt").read_text("utf-8")), longest_path(netlist.modules["engine"])


def cells_in(statistics: str) -> dict[str, int]:
    """Return the cell counts in yosys's statistics. Older versions put the count after the name, newer before it."""
    listed = re.split(r"Number of cells:.*|\d+ cells\n", statistics)[-1]
    pairs = re.findall(r"^ +(\S+) +(\S+) *$", listed, re.M)
    cells = {a: int(b) for a, b in pairs if b.isdigit()} | {b: int(a) for a, b in pairs if a.isdigit()}
    if not cells:
        raise Refusal(
            "yosys listed no cells.", "Check that the design drives its outputs; yosys 0.23 is known to work."
        )
    return cells


def against_board(
    cells: dict[str, int], board: Board, macs: int | None, tool: str, path: LongestPath | None = None
) -> Synthesis:
    takes = {cell: next((each for kind, each in CELLS.items() if re.fullmatch(kind, cell)), None) for cell in cells}
    # An UltraScale+ has two flip-flops for each LUT.
    has = {"LUT": board.lut, "LUTRAM": board.lutram, "FF": 2 * board.lut, "DSP": board.dsp, "BRAM": board.bram}
    resources = {
        name: Resource(sum(count * (takes[cell] or {}).get(name, 0) for cell, count in cells.items()), available)
        for name, available in has.items()
        if available is not None
    }
    notes, fullest = [Note("estimate", ESTIMATE)], max(each.share for each in resources.values())
    if unknown := [cell for cell, each in takes.items() if each is None]:
        notes.append(Note("unknown-cells", f"These cells are not counted: {', '.join(unknown)}."))
    if TIGHT < fullest <= 1:
        notes.append(Note("tight-fit", f"A resource is over {TIGHT:.0%} full, so Vivado may fail to place the design."))
    if path and path.estimated_ns > 1000 / WANTED_MHZ:
        notes.append(Note("long-path", f"That path is unlikely to reach {WANTED_MHZ} MHz. Put a register into it."))
    fits = False if fullest > 1 else None if unknown else True
    return Synthesis(
        board=board.name,
        macs=macs,
        tool=tool,
        fits=fits,
        resources=resources,
        cells=cells,
        notes=notes,
        longest_path=path,
    )
