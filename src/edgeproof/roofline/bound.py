"""What bounds a device, in words."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from edgeproof.result.device_profile import Bound, Device
from edgeproof.roofline.work import OVERHEADS

# Slower than USB 3 or one lane of PCIe delivers.
USB2_MB_S = 60
FIXED = ("call", "layers")
CLEAR_SHARE = 0.6


def parts_ms(costs: Mapping[str, float], terms: Mapping[str, float]) -> dict[Bound, float]:
    parts: dict[Bound, float] = defaultdict(float)
    for name, amount in terms.items():
        parts[name if name in OVERHEADS else "compute"] += amount * costs.get(name, 0)
    return dict(parts)


def explain(device: Device, networks: Sequence[Mapping[str, float]]) -> tuple[Bound | None, str]:
    """The bound is the largest cost of most networks, among those that outweigh the fixed costs."""
    if not device.costs:
        return None, f"Too few networks to fit: {len(networks)}."
    shares = (parts_ms(device.costs, terms) for terms in networks)
    leaders = Counter(max(parts, key=parts.__getitem__) for parts in shares)
    evidence = _evidence(device)
    order = sorted(leaders, key=lambda bound: (bound in FIXED, -leaders[bound]))
    if order[0] not in evidence:
        return None, "These networks do not tell what bounds it: several costs explain their times equally well."
    first, *others = (bound for bound in order if bound in evidence)
    rivals = sum(count for bound, count in leaders.items() if (bound in FIXED) == (first in FIXED))
    if others and leaders[first] < CLEAR_SHARE * rivals:
        each = "; ".join(f"{evidence[bound]} in {leaders[bound]}" for bound in (first, *others))
        return None, f"No one cost bounds it. Of {len(networks)} networks, the largest is {each}."
    text = f"Bound by {evidence[first]}: the largest cost in {leaders[first]} of {len(networks)} networks."
    if first == "transfer" and device.accelerator and (device.transfer_mb_s or 0) < USB2_MB_S:
        text += " That is no faster than USB 2, so check the port and the cable."
    if others:
        text += " In others it is " + "; ".join(f"{evidence[bound]} in {leaders[bound]}" for bound in others) + "."
    return first, text


def _evidence(device: Device) -> dict[Bound, str]:
    """Only for the costs that the fit settled."""
    found: dict[Bound, str] = {}
    if device.call_ms:
        found["call"] = f"the fixed cost of a call ({_figure(device.call_ms)} ms)"
    if device.layer_us:
        found["layers"] = f"the fixed cost of a layer ({_figure(device.layer_us)} µs)"
    if device.transfer_mb_s:
        what = "its link to the host" if device.accelerator else "moving inputs and outputs"
        found["transfer"] = f"{what} ({_figure(device.transfer_mb_s)} MB/s)"
    if device.memory_gb_s:
        found["memory"] = f"memory traffic ({_figure(device.memory_gb_s)} GB/s)"
    if rates := {kind: rate for kind, rate in device.gops.items() if rate}:
        kind = max(rates, key=lambda kind: device.largest[kind])
        found["compute"] = f"arithmetic ({_figure(rates[kind])} GOP/s in {kind} layers)"
    return found


def _figure(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"
