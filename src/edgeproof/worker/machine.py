"""Facts about the host, and the choice of cores."""

from __future__ import annotations

import platform
import sys
import time

from .meters import celsius
from .protocol import Message
from .system import read_field, read_text, usable_cores

CPU = "/sys/devices/system/cpu/cpu{}/{}"
STAT = "/proc/stat"


def describe() -> Message:
    fields = {}
    for line in read_text("/proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    memory = read_field("/proc/meminfo", "MemTotal")
    cores = usable_cores()
    return {
        "system": platform.system() + " " + platform.release(),
        "architecture": platform.machine(),
        "cpu": fields.get("model name") or fields.get("Model") or platform.processor() or platform.machine(),
        "cpu_features": (fields.get("flags") or fields.get("Features") or "").split(),
        "cores": len(cores),
        "memory_mb": memory and memory * 1024 // 10**6,
        "governor": core_text(cores[0], "cpufreq/scaling_governor") or None,
        "python": platform.python_version(),
        "board": read_text("/proc/device-tree/model") or read_text("/sys/class/dmi/id/product_name") or None,
        "celsius": celsius(),
    }


def ticks() -> dict[int, tuple[int, int]]:
    """For each usable core, the ticks spent working, and those that a hypervisor took."""
    counted, usable = {}, usable_cores()
    for line in read_text(STAT).splitlines():
        name, *counts = line.split()
        if name.startswith("cpu") and name[3:].isdigit() and int(name[3:]) in usable:
            user, nice, system, _, _, irq, soft_irq, stolen = map(int, counts[:8])
            counted[int(name[3:])] = (user + nice + system + irq + soft_irq, stolen)
    return counted


def core_text(core: int, name: str) -> str:
    return read_text(CPU.format(core, name))


def core_number(core: int, name: str) -> int:
    text = core_text(core, name)
    return int(text) if text.isdigit() else 0


def rank_cores() -> list[int]:
    """Cores to pin to, best first: big before little, idle before busy, a core before its sibling thread."""
    if sys.platform != "linux":
        return []
    before = ticks()
    time.sleep(0.05)
    busy = {core: work - before[core][0] > 2 for core, (work, _) in ticks().items() if core in before}
    # Core 0 comes last among equals, because it serves most interrupts.
    ranked = sorted(usable_cores(), key=lambda c: (-core_number(c, "cpu_capacity"), busy.get(c, False), -c))
    first_of: dict[str, int] = {}
    for core in ranked:
        first_of.setdefault(core_text(core, "topology/thread_siblings_list") or str(core), core)
    return sorted(ranked, key=lambda core: core not in first_of.values())
