"""Reads, writes and edits the v++ link configuration: the cores, their two clocks and their ports."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from edgeproof.devices.dpu.config_files import newline_of
from edgeproof.devices.dpu.fingerprint import FAMILY, MOST_CORES
from edgeproof.errors import Refusal

SOFTMAX = "sfm_xrt_top_1"
DEFAULT_MHZ = 300.0
CLOCK_PINS = {"aclk": 1, "ap_clk_2": 2}
INSTRUCTIONS, DATA = "M_AXI_GP0", ("M_AXI_HP0", "M_AXI_HP2")
PORTS = ("HP0", "HP1", "HP2", "HP3", "HPC0", "HPC1")
SETTING = re.compile(r"[ \t]*(?:(?:clock|connectivity)\.)?(?P<key>\w[\w.-]*)[ \t]*=[ \t]*(?P<value>[^#\r\n]*)")
FRESH = """[clock]

[connectivity]

[advanced]
misc=:solution_name=link

[vivado]
prop=run.impl_1.strategy=Performance_Explore
"""


class Link(NamedTuple):
    """A link configuration.

    `clocks` has a key and a value, such as (freqHz, 300000000), for each pin. `ports` has a tag for each.
    """

    cores: list[str]
    clocks: dict[str, tuple[str, str]]
    ports: dict[str, str]

    @property
    def softmax(self) -> bool:
        return any(pin.partition(".")[0] == SOFTMAX for pin in (*self.clocks, *self.ports))

    def mhz(self, pin: str = "aclk") -> float | None:
        """Return the first core's clock on this pin, or None where the platform decides."""
        key, value = self.clocks.get(f"{self.cores[0]}.{pin}", ("", ""))
        return int(value) / 1e6 if key == "freqHz" else None


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def _settings(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each setting's line index, its key, and the fields between the colons of its value."""
    for index, line in enumerate(lines):
        if setting := SETTING.match(line):
            yield index, setting["key"], "".join(setting["value"].split()).split(":")


def read_link(text: str, name: str) -> Link:
    lines, link = _lines(text), Link([f"{FAMILY}_1"], {}, {})
    for index, line in enumerate(lines):
        if not SETTING.match(line) and not re.match(r"\s*(\Z|[#;]|\[\w+\])", line):
            raise _damaged(name, index, line)
    for index, key, (first, *rest) in _settings(lines):
        if key in ("nk", "sp", "freqHz", "id") and not (first and rest and rest[0]):
            raise _damaged(name, index, lines[index])
        if key == "nk" and first == FAMILY:
            if rest[0] not in map(str, range(1, MOST_CORES + 1)):
                raise _damaged(name, index, lines[index])
            link.cores[:] = _named(re.findall(r"\w+", rest[1]) if rest[1:] else [], int(rest[0]))
        elif key in ("freqHz", "id"):
            if not re.fullmatch("[0-9]{1,12}", first):
                raise _damaged(name, index, lines[index])
            link.clocks.update(dict.fromkeys(rest[0].split(","), (key, first)))
        elif key == "sp":
            link.ports[first] = rest[0]
    return link


def _damaged(name: str, index: int, line: str) -> Refusal:
    problem = f"{name} is not a v++ link configuration of a DPU: line {index + 1} is {line.strip()[:60]!r}."
    return Refusal(problem, "Fix that line, or name the right file with --link.")


def _named(names: list[str], count: int) -> list[str]:
    return [*names, *(f"{FAMILY}_{number + 1}" for number in range(len(names), count))][:count]


def edit_link(text: str, name: str, count: int, mhz: float | None, softmax: bool) -> str:
    """Return the text edited for this design. Lines that no longer apply become comments.

    Without `mhz`, the clocks stay, and new cores get the first one's.
    """
    newline = newline_of(text)
    text = text if text.strip() else FRESH.replace("\n", newline)
    before, lines = read_link(text, name), _lines(text)
    cores = _named(before.cores, count)
    units = [*cores, *([SOFTMAX] if softmax else [])]
    gone = {*before.cores, *_named([], MOST_CORES), SOFTMAX} - set(units)
    clocks = _clocks(before, units, mhz)
    counted = False
    for index, key, fields in list(_settings(lines)):
        if key in ("freqHz", "id"):
            lines[index] = _clock_line(lines[index], (key, fields[0]), fields[1].split(","), clocks, gone)
        elif key == "nk" and fields[0] == FAMILY:
            counted, names = True, [("," if "," in fields[-1] else ".").join(cores)] if len(fields) > 2 else []
            if cores != before.cores:
                lines[index] = _rewritten(lines[index], key, ":".join([FAMILY, str(count), *names]))
        elif (key, fields[0]) == ("nk", "sfm_xrt_top"):
            lines[index] = ("#" if not softmax else "") + lines[index]
        elif gone & set(re.findall(r"\w+", ":".join(fields))):
            lines[index] = "#" + lines[index]
    kept = read_link("".join(lines), name)
    for pin, (key, value) in clocks.items():
        if pin not in kept.clocks:
            _add(lines, "clock", f"{key}={value}:{pin}", newline)
    if not counted and (count > 1 or not kept.ports):
        _add(lines, "connectivity", f"nk={FAMILY}:{count}", newline)
    for pin, port in _new_ports(kept.ports, _commented_ports(lines), units).items():
        _add(lines, "connectivity", f"sp={pin}:{port}", newline)
    return "".join(lines)


def _clocks(before: Link, units: list[str], mhz: float | None) -> dict[str, tuple[str, str]]:
    wanted = {}
    hertz = round((mhz or before.mhz() or DEFAULT_MHZ) * 1e6)
    for unit in units:
        for pin in ["aclk"] if unit == SOFTMAX else CLOCK_PINS:
            present = before.clocks.get(f"{unit}.{pin}") or before.clocks.get(f"{units[0]}.{pin}")
            wanted[f"{unit}.{pin}"] = present if present and not mhz else ("freqHz", str(hertz * CLOCK_PINS[pin]))
    return wanted


def _clock_line(
    line: str, clock: tuple[str, str], pins: list[str], wanted: dict[str, tuple[str, str]], gone: set[str]
) -> str:
    """Return a clock line, edited for the wanted clocks. It may name several pins, also those of other kernels."""
    there = [pin for pin in pins if pin.partition(".")[0] not in gone]
    if len(clocks := {wanted.get(pin, clock) for pin in there}) == 1:
        key, value = clocks.pop()
    else:
        (key, value), there = clock, [pin for pin in there if wanted.get(pin, clock) == clock]
    if not there:
        return "#" + line
    return line if ((key, value), there) == (clock, pins) else _rewritten(line, key, f"{value}:{','.join(there)}")


def _rewritten(line: str, key: str, value: str) -> str:
    old = SETTING.match(line)
    assert old
    between, end = line[old.end("key") : old.start("value")], old.start("value") + len(old["value"].rstrip())
    return line[: old.start("key")] + key + between + value + line[end:]


def _commented_ports(lines: list[str]) -> dict[str, str]:
    comments = [line[1:] for line in lines if line.startswith("#")]
    return {fields[0]: fields[1] for _, key, fields in _settings(comments) if key == "sp" and any(fields[1:2])}


def _offered(ports: dict[str, str]) -> list[str]:
    """Return the ports for a new core's data. A platform offers only some, and the file's own are known to exist."""
    named = list(dict.fromkeys(ports.values()))
    return [port for port in PORTS if port in named] or named or list(PORTS)


def _new_ports(ports: dict[str, str], earlier: dict[str, str], units: list[str]) -> dict[str, str]:
    """Return a port for each pin that lacks one: the one that it had `earlier`, or else, for data, the least used.

    Instructions are little traffic, so all cores share a port for them.
    """
    offered = _offered(ports)
    uses = Counter(port for pin, port in ports.items() if not pin.endswith(INSTRUCTIONS))
    # A core that is built for one load at a time has only the first data port.
    data = [pin for pin in DATA if f"{units[0]}.{pin}" in ports] or DATA
    new = {}
    for unit in units:
        for pin in ["M_AXI"] if unit == SOFTMAX else [INSTRUCTIONS, *data]:
            if f"{unit}.{pin}" in ports:
                continue
            if pin == INSTRUCTIONS:
                port = ports.get(f"{units[0]}.{pin}", "HPC0" if "HPC0" in offered else offered[-1])
            else:
                port = min(offered, key=lambda tag: uses[tag])
            new[f"{unit}.{pin}"] = port = earlier.get(f"{unit}.{pin}", port)
            uses[port] += pin != INSTRUCTIONS
    return new


def _add(lines: list[str], section: str, setting: str, newline: str) -> None:
    """Add a setting: uncomment its line if there is one, or else put it after the section's last setting."""
    inside, last = False, None
    for index, line in enumerate(lines):
        if heading := re.match(r"\s*\[(\w+)\]", line):
            inside = heading[1] == section
        if inside and line.startswith("#") and line[1:].partition("#")[0].strip() == setting:
            lines[index] = line[1:]
            return
        if inside and (heading or SETTING.match(line)):
            last = index
    place = len(lines) if last is None else last + 1
    if not lines[place - 1].endswith(("\r", "\n")):
        lines[place - 1] += newline
    lines[place:place] = ([f"[{section}]{newline}"] if last is None else []) + [setting + newline]
