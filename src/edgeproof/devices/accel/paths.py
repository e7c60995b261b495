"""Finds the longest path between registers in the netlist that yosys makes for UltraScale+.

yosys has no timing data for that family, so each kind of cell gets a typical delay, with the wire that leads to it.
That ranks paths, and shows one that is plainly too long. It does not confirm a clock.
"""

import re
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec import Struct

Bit = int | str


class Cell(Struct):
    type: str
    connections: dict[str, list[Bit]]
    port_directions: dict[str, str] = {}


class Net(Struct):
    bits: list[Bit]
    hide_name: int = 0


class Module(Struct):
    cells: dict[str, Cell] = {}
    netnames: dict[str, Net] = {}


class Netlist(Struct):
    modules: dict[str, Module]


class LongestPath(Struct, frozen=True):
    """The path with the largest estimated delay. `cells` counts those between its two registers, by kind."""

    start: str
    end: str
    cells: dict[str, int]
    estimated_ns: float


class Kind(NamedTuple):
    name: str
    # The inputs that reach the outputs within a cycle, and how long that takes.
    through: str
    ns: float
    # From the clock to the outputs, for a cell that holds a value.
    clocked_ns: float | None = None


# For speed grade -2. yosys leaves a DSP's own registers unused, so its delay is that of a whole multiplication.
KINDS = {
    r"LUT\d|INV": Kind("LUT", ".*", 0.45),
    r"MUXF\d": Kind("MUXF", ".*", 0.1),
    r"CARRY\d": Kind("carry", ".*", 0.25),
    r"DSP48E2": Kind("DSP", "A|B|C|D|PCIN", 3.0),
    r"FD[RSCP]E(_1)?": Kind("FF", "", 0, 0.1),
    r"SRL.*": Kind("shift register", "", 0, 0.5),
    r"RAMB\d+E2": Kind("BRAM", "", 0, 1.2),
    r"RAM\d+.*": Kind("LUTRAM", r"ADDR[A-G]|DPRA\d?|A\d?", 0.5, 0.6),
}
NEXT_CARRY_NS = 0.03
# The last wire, the set-up time and the clock's skew.
CAPTURE_NS = 0.5


class Arrival(NamedTuple):
    ns: float
    start: Bit
    cells: tuple[str, ...]


def _pins(cell: Cell, direction: str) -> Iterator[tuple[str, int]]:
    for port, bits in cell.connections.items():
        if cell.port_directions.get(port) == direction:
            yield from ((port, bit) for bit in bits if isinstance(bit, int))


def longest_path(module: Module) -> LongestPath | None:
    """Return the longest path, or None for a design without registers or with a combinational loop."""
    by_type = {cell.type: None for cell in module.cells.values()}
    kinds = {name: kind for name in by_type for pattern, kind in KINDS.items() if re.fullmatch(pattern, name)}
    cells = [cell for cell in module.cells.values() if cell.type in kinds]
    drivers = {bit: number for number, cell in enumerate(cells) for _, bit in _pins(cell, "output")}
    feeding = [
        [
            (port, drivers[bit])
            for port, bit in _pins(cell, "input")
            if bit in drivers and re.fullmatch(kinds[cell.type].through, port)
        ]
        for cell in cells
    ]
    arrivals: dict[int, Arrival] = {}
    try:
        for number in TopologicalSorter(
            {k: [source for _, source in each] for k, each in enumerate(feeding)}
        ).static_order():
            if found := _arrival(cells[number], kinds[cells[number].type], feeding[number], arrivals):
                arrivals[number] = found
    except CycleError:
        return None
    ends = [
        (arrivals[drivers[bit]], cell)
        for cell in cells
        if kinds[cell.type].clocked_ns is not None
        for _, bit in _pins(cell, "input")
        if drivers.get(bit) in arrivals
    ]
    if not ends:
        return None
    arrival, last = max(ends, key=lambda each: each[0].ns)
    start, end = (_name(module, bit) for bit in (arrival.start, _held_bit(last)))
    return LongestPath(start, end, dict(Counter(arrival.cells)), round(arrival.ns + CAPTURE_NS, 2))


def _held_bit(cell: Cell) -> Bit:
    return next((bit for _, bit in _pins(cell, "output")), "")


def _arrival(cell: Cell, kind: Kind, feeding: list[tuple[str, int]], arrivals: dict[int, Arrival]) -> Arrival | None:
    """Return when the cell's outputs settle at the latest, or None if no register drives it."""
    ways = [] if kind.clocked_ns is None else [Arrival(kind.clocked_ns, _held_bit(cell), ())]
    for port, source in feeding:
        if before := arrivals.get(source):
            delay = NEXT_CARRY_NS if kind.name == "carry" and port == "CI" else kind.ns
            ways.append(Arrival(before.ns + delay, before.start, (*before.cells, kind.name)))
    return max(ways, key=lambda each: each.ns, default=None)


def _name(module: Module, bit: Bit) -> str:
    """Return the deepest name that the designer gave the bit, which is the one beside its register."""
    names = [name for name, net in module.netnames.items() if not net.hide_name and bit in net.bits]
    return max(names, key=lambda name: (name.count("."), -len(name)), default="a memory")
