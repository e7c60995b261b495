"""Facts about the host, the choice of cores, and signs that a measurement was disturbed."""

from __future__ import annotations

import os
import platform
import sys
import time
from typing import NamedTuple

from .meters import celsius
from .protocol import Message
from .system import read_field, read_text, usable_cores

CPU = "/sys/devices/system/cpu/cpu{}/{}"
STAT = "/proc/stat"
CGROUP = "/sys/fs/cgroup/cpu.stat"
RASPBERRY_PI_FLAGS = "/sys/devices/platform/soc/soc:firmware/get_throttled"
TICKS_PER_SECOND = 100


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
        "governor": read_text(CPU.format(cores[0], "cpufreq/scaling_governor")) or None,
        "python": platform.python_version(),
        "board": read_text("/proc/device-tree/model") or read_text("/sys/class/dmi/id/product_name") or None,
        "celsius": celsius(),
    }


def _ticks() -> dict[int, tuple[int, int]]:
    """For each usable core, the ticks spent working, and those that a hypervisor took."""
    ticks, usable = {}, usable_cores()
    for line in read_text(STAT).splitlines():
        name, *counts = line.split()
        if name.startswith("cpu") and name[3:].isdigit() and int(name[3:]) in usable:
            user, nice, system, _, _, irq, soft_irq, stolen = map(int, counts[:8])
            ticks[int(name[3:])] = (user + nice + system + irq + soft_irq, stolen)
    return ticks


def _number(core: int, name: str) -> int:
    text = read_text(CPU.format(core, name))
    return int(text) if text.isdigit() else 0


def rank_cores() -> list[int]:
    """Cores to pin to, best first: big before little, idle before busy, a core before its sibling thread."""
    if sys.platform != "linux":
        return []
    before = _ticks()
    time.sleep(0.05)
    busy = {core: work - before[core][0] > 2 for core, (work, _) in _ticks().items() if core in before}
    # Core 0 comes last among equals, because it serves most interrupts.
    ranked = sorted(usable_cores(), key=lambda c: (-_number(c, "cpu_capacity"), busy.get(c, False), -c))
    first_of: dict[str, int] = {}
    for core in ranked:
        first_of.setdefault(read_text(CPU.format(core, "topology/thread_siblings_list")) or str(core), core)
    return sorted(ranked, key=lambda core: core not in first_of.values())


class Snapshot(NamedTuple):
    seconds: float
    own_seconds: float
    ticks: dict[int, tuple[int, int]]
    thermal_events: int
    quota_events: int


def snapshot(cores: list[int]) -> Snapshot:
    thermal = sum(_number(core, "thermal_throttle/core_throttle_count") for core in cores)
    quota = read_field(CGROUP, "nr_throttled") or 0
    return Snapshot(time.monotonic(), time.process_time(), _ticks(), thermal, quota)


def conditions(before: Snapshot, after: Snapshot, worker_seconds: float, cores: list[int]) -> Message:
    """How much CPU time went to others between two snapshots, and what held the clock back."""
    seconds = after.seconds - before.seconds
    shared = set(before.ticks) & set(after.ticks)
    if shared:
        work, stolen = (sum(after.ticks[c][k] - before.ticks[c][k] for c in shared) / TICKS_PER_SECOND for k in (0, 1))
        others = work - worker_seconds - (after.own_seconds - before.own_seconds)
    else:
        stolen = 0.0
        others = os.getloadavg()[0] * seconds - worker_seconds if hasattr(os, "getloadavg") else 0.0
    return {
        "seconds": seconds,
        "others_seconds": others,
        "stolen_seconds": stolen,
        "throttled": _throttling(before, after, cores),
    }


def _throttling(before: Snapshot, after: Snapshot, cores: list[int]) -> list[str]:
    causes = []
    if after.thermal_events > before.thermal_events:
        causes.append("the CPU overheated")
    if after.quota_events > before.quota_events:
        causes.append("the container used up its CPU quota")
    if int(read_text(RASPBERRY_PI_FLAGS) or "0", 16) & 0xF:
        causes.append("the firmware reports heat or low voltage")
    for core in cores[:1]:
        allowed, top = _number(core, "cpufreq/scaling_max_freq"), _number(core, "cpufreq/cpuinfo_max_freq")
        if 0 < allowed < 0.9 * top:
            causes.append(f"the clock is capped at {allowed // 1000} of {top // 1000} MHz")
        # With these drivers "powersave" still speeds up under load.
        adaptive = "pstate" in read_text(CPU.format(core, "cpufreq/scaling_driver"))
        if read_text(CPU.format(core, "cpufreq/scaling_governor")) == "powersave" and not adaptive:
            causes.append("the powersave governor holds the lowest clock")
    return causes
