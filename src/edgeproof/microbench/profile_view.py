"""A device profile in words, tables, rooflines and heat maps."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from edgeproof.microbench.fit import KINDS
from edgeproof.render import cells
from edgeproof.render.cells import columns, paragraph
from edgeproof.render.html.charts import LogAxis
from edgeproof.schema.performance import PROFILE_FILE, Device, DeviceProfile, Point
from edgeproof.schema.store import REPORT

DEVICES_ACROSS = 8
LEGEND = "A dash is a constant that these networks do not settle. The error is on networks left out of the fit."


def name(device: Device, profile: DeviceProfile) -> str:
    twins = [each for each in profile.devices if (each.route, each.precision) == (device.route, device.precision)]
    return " ".join([device.route, device.precision, *device.formats * (len(twins) > 1)])


def kinds(devices: Sequence[Device]) -> list[str]:
    return [kind for kind in KINDS if any(kind in device.gops for device in devices)]


def overheads(devices: Sequence[Device]) -> list[list[str]]:
    metrics = {
        "inference, ms": [each.call_ms for each in devices],
        "transfer, MB/s": [each.transfer_mb_s for each in devices],
        "layer, µs": [each.layer_us for each in devices],
        "memory, GB/s": [each.memory_gb_s for each in devices],
    }
    return [[title, *map(figure, values)] for title, values in metrics.items()]


def quality(devices: Sequence[Device]) -> list[list[str]]:
    return [
        ["networks fitted", *(str(len(each.points)) for each in devices)],
        ["median error", *(f"{each.error.median:.0%}" if each.error else cells.NOTHING for each in devices)],
        ["9 in 10 within", *(f"{each.error.band:.2f}x" if each.error else cells.NOTHING for each in devices)],
    ]


def constants(devices: Sequence[Device]) -> list[list[str]]:
    rates = [[f"{kind}, GOP/s", *(figure(each.gops.get(kind)) for each in devices)] for kind in kinds(devices)]
    return [*overheads(devices), *rates, *quality(devices)]


def figure(value: float | None) -> str:
    """Format a number to three significant digits, or as a dash for None."""
    return cells.NOTHING if value is None else f"{float(f'{value:.3g}'):,.10g}"


def left_out(device: Device) -> str:
    reasons = ", ".join(f"{count} ({reason})" for reason, count in Counter(device.left_out.values()).most_common())
    return reasons and f"Left out: {reasons}."


def profile_lines(profile: DeviceProfile) -> Iterator[Text]:
    yield from paragraph(f"Device profile: {profile.source}", "bold")
    for number, device in enumerate(profile.devices, 1):
        yield from columns([(f"{number} {name(device, profile)}",)], indent=2, bold=(0,))
        yield from columns([(f"{device.summary} {left_out(device)}",)], indent=4)
    fitted = [(number, device) for number, device in enumerate(profile.devices, 1) if device.costs]
    for start in range(0, len(fitted), DEVICES_ACROSS):
        numbers, devices = zip(*fitted[start : start + DEVICES_ACROSS], strict=True)
        table = [["", *map(str, numbers)], *constants(devices)]
        yield Text()
        yield from columns(table, right=range(1, len(devices) + 1), indent=2, headings=1)
    for note in ([LEGEND] if fitted else []) + list(profile.notes.values()):
        yield from paragraph(note, "dim")
    if profile.folder:
        yield Text(f"Saved in {cells.printable(profile.folder)}: {PROFILE_FILE} and {REPORT}", "dim")


# The cell that is this many times slower than the best of its line has the full colour.
HOTTEST = 16


@dataclass(frozen=True)
class Dot:
    point: Point
    colour: int
    x: float
    y: float


@dataclass(frozen=True)
class Roofline:
    """A device's roofline chart. `roofs` has a colour and a line, in a box of 100 by 100, for each kind with a rate."""

    device: Device
    across: LogAxis
    up: LogAxis
    dots: list[Dot]
    roofs: list[tuple[int, str]]


def by_link(device: Device) -> bool:
    """Return whether the roofline's slope is the transfer rate, which then says more than the memory bandwidth."""
    return bool(device.transfer_mb_s) and (device.bound == "transfer" or not device.memory_gb_s)


def intensity(device: Device, point: Point) -> float:
    return point.ops / max(point.transfer_bytes if by_link(device) else point.bytes, 1)


def gops(point: Point) -> float:
    return point.ops / point.ms / 1e6


def rooflines(devices: Sequence[Device]) -> list[Roofline]:
    """Return each device's roofline, all on the same axes, so that they can be compared."""
    points = [point for device in devices for point in device.points]
    across = LogAxis.around((intensity(each, point) for each in devices for point in each.points), least_ratio=10)
    up = LogAxis.around([*map(gops, points), *(rate for each in devices for rate in each.gops.values())], 10)
    return [
        Roofline(
            device,
            across,
            up,
            [
                Dot(p, KINDS.index(p.kind), across(intensity(device, p)), round(100 - up(gops(p)), 2))
                for p in device.points
            ],
            [(KINDS.index(kind), _roof(device, rate, across, up)) for kind, rate in device.gops.items() if rate]
            or (
                [(len(KINDS) - 1, _roof(device, None, across, up))]
                if device.transfer_mb_s or device.memory_gb_s
                else []
            ),
        )
        for device in devices
    ]


def _roof(device: Device, rate: float | None, across: LogAxis, up: LogAxis) -> str:
    """Return the points of a roof's line. Without a rate, it is only the slope."""
    memory = device.memory_gb_s or math.inf
    bandwidth = device.transfer_mb_s / 1000 if device.transfer_mb_s and by_link(device) else memory
    top = rate or up.high
    corners = np.clip([up.low / bandwidth, top / bandwidth, *([across.high] if rate else [])], across.low, across.high)
    return " ".join(f"{across(x)},{100 - up(min(top, x * bandwidth)):.2f}" for x in corners.tolist())


Heat = list[tuple[str, list[tuple[str, int | None]]]]


def constant_heat(devices: Sequence[Device]) -> Heat:
    lines = overheads(devices) + quality(devices)
    return [(title, [(text, None) for text in texts]) for title, *texts in lines]


def rate_heat(devices: Sequence[Device]) -> Heat:
    return [(kind, _cells([each.gops.get(kind) for each in devices], True)) for kind in kinds(devices)]


def time_heat(devices: Sequence[Device]) -> Heat:
    times = [{point.network: point.ms for point in device.points} for device in devices]
    networks = dict.fromkeys(name for each in sorted(times, key=len, reverse=True) for name in each)
    return [(name, _cells([each.get(name) for each in times], False)) for name in networks]


def _cells(values: Sequence[float | None], higher_is_better: bool) -> list[tuple[str, int | None]]:
    """Return each cell's text, and its heat from 0 to 100."""
    best = (max if higher_is_better else min)(filter(None, values), default=1)
    heats = [min(round(100 * abs(math.log(value / best, HOTTEST))), 100) if value else None for value in values]
    return list(zip(map(figure, values), heats, strict=True))
