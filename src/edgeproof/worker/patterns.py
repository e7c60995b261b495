"""The agent's side of a load pattern: one fresh worker, alone on the host."""

from __future__ import annotations

import math
import time
from collections import Counter
from typing import Iterator

from . import disturbance, meters
from .process import Failure, WorkerProcess
from .protocol import Message

WARMING_SECONDS = 0.3
# A page hands over every call's time, so no one request may be long.
SLICE_SECONDS = 3
MOST_WINDOWS = 120
COOLING_SECONDS = 0.5


def apply_load(job: Message, pattern: str, seconds: float, rate: float | None) -> Iterator[Message]:
    try:
        worker = WorkerProcess(job)
        worker.ready()
        worker.ask("load", spec=job["spec"], inputs=job["inputs"], cores=job["cores"])
        outputs = worker.ask("infer", inputs=job["inputs"], reset=False)["outputs"]
        _busy(worker, WARMING_SECONDS + job["warm_ms"] / 1000)
        if pattern == "sustain":
            yield from _sustain(worker, seconds, job["cores"])
        elif pattern == "energy":
            yield _energy(worker, seconds)
        elif rate:
            yield _drive(worker, seconds, rate)
        else:
            yield dict(_busy(worker, seconds), outputs=outputs if pattern == "batch" else None)
        worker.close()
    except Failure as failure:
        yield failure.event(job)


def _drive(worker: WorkerProcess, seconds: float, rate: float | None = None) -> Message:
    return worker.ask("drive", calls_allowed=2 + int(seconds / worker.timeout), seconds=seconds, rate=rate)


def _busy(worker: WorkerProcess, seconds: float) -> Message:
    total = _drive(worker, seconds / math.ceil(seconds / SLICE_SECONDS))
    bins = Counter(dict(total["bins"]))
    while total["seconds"] < 0.98 * seconds:
        more = _drive(worker, min(SLICE_SECONDS, seconds - total["seconds"]))
        bins.update(dict(more["bins"]))
        calls = [sum(pair) for pair in zip(total["calls"], more["calls"])]
        total = dict(more, seconds=total["seconds"] + more["seconds"], calls=calls)
    return dict(total, bins=sorted(bins.items()))


def _sustain(worker: WorkerProcess, seconds: float, cores: list[int]) -> Iterator[Message]:
    """A reply for each window, so that an interruption keeps those before it."""
    window, began = max(seconds / MOST_WINDOWS, min(1, seconds / 10)), time.monotonic()
    while time.monotonic() - began < seconds - window / 2:
        before = disturbance.snapshot(cores)
        found = _busy(worker, window)
        sensed = {"mhz": meters.megahertz(cores), "celsius": meters.celsius()}
        throttled = disturbance.conditions(before, disturbance.snapshot(cores), 0, cores)["throttled"]
        yield dict(found, throttled=throttled, **sensed)


def _energy(worker: WorkerProcess, seconds: float) -> Message:
    """Idle, busy, and idle again. A runtime's idle threads may spin, so the worker is paused while idle."""
    sensors, unreadable = meters.sensors()
    phases, watts = [], []
    for busy in (False, True, False):
        (worker.resume if busy else worker.pause)()
        time.sleep(0 if busy else COOLING_SECONDS)
        started = time.time()
        with meters.Metering(sensors) as metering:
            if busy:
                found = _busy(worker, seconds)
            else:
                time.sleep(seconds / 2)
        phases.append([started, time.time()])
        watts.append(metering.watts())
    by_meter = {name: [each[name] for each in watts] for name in watts[0] if all(name in each for each in watts)}
    return dict(found, phases=phases, watts=by_meter, unreadable=unreadable, now=time.time())
