"""A device profile and the estimates from it, in words and figures."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from edgeproof.analysis.placement.offload import counted
from edgeproof.render import cells
from edgeproof.render.layout import columns, paragraph
from edgeproof.result.device_profile import PROFILE_FILE, Device, DeviceProfile, Estimate
from edgeproof.roofline.work import KINDS
from edgeproof.store import REPORT

DEVICES_ACROSS = 8
LEGEND = "A dash is a constant that these networks do not settle. The error is on networks left out of the fit."
PARTS = {
    "call": "the call",
    "transfer": "transfer",
    "layers": "fixed costs of layers",
    "memory": "memory traffic",
    "compute": "arithmetic",
}


def name(device: Device, profile: DeviceProfile) -> str:
    twins = [each for each in profile.devices if (each.route, each.precision) == (device.route, device.precision)]
    return " ".join([device.route, device.precision, *device.formats * (len(twins) > 1)])


def kinds(devices: Sequence[Device]) -> list[str]:
    return [kind for kind in KINDS if any(kind in device.gops for device in devices)]


def overheads(devices: Sequence[Device]) -> list[list[str]]:
    figures = {
        "call, ms": [each.call_ms for each in devices],
        "transfer, MB/s": [each.transfer_mb_s for each in devices],
        "layer, µs": [each.layer_us for each in devices],
        "memory, GB/s": [each.memory_gb_s for each in devices],
    }
    return [[title, *map(figure, values)] for title, values in figures.items()]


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
    for note in [LEGEND] * bool(fitted) + list(profile.notes.values()):
        yield from paragraph(note, "dim")
    if profile.folder:
        yield Text(f"Saved in {cells.printable(profile.folder)}: {PROFILE_FILE} and {REPORT}", "dim")


def estimate_lines(estimates: Sequence[Estimate]) -> Iterator[Text]:
    yield Text("Estimated time, from the device profile: not measured", "bold")
    table = [("route", "precision", "estimate, ms", "band, ms", "mostly")]
    notes: dict[str, list[str]] = {}
    for each in estimates:
        time = "over " * bool(each.uncounted) + cells.figure(each.ms, 2) if each.ms else cells.NOTHING
        upper = f"-{cells.figure(each.high_ms, 2)}" if each.high_ms else " or more"
        band = cells.figure(each.low_ms, 2) + upper * bool(each.low_ms)
        mostly = PARTS[max(each.parts_ms, key=each.parts_ms.__getitem__)] if each.ms else ""
        table.append((each.route, each.precision, time, band, mostly))
        for note in [f"Not counted: {counted(each.uncounted, 100)}."] * bool(each.uncounted) + each.notes:
            notes.setdefault(note, []).append(each.route)
    yield from columns(table, right=(2, 3), indent=2, headings=1)
    lines = [note if len(on) == len(estimates) else f"{', '.join(on)}: {note}" for note, on in notes.items()]
    lines.append("The band holds 9 in 10 of the profile's own networks. Real models stray further; `run` measures.")
    yield from columns([(line,) for line in lines], indent=2)
