"""Keeps a loaded model busy, or feeds it at a pace, in memory that does not grow with the time."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from .lanes import side_by_side
from .protocol import Message

# Times are counted in bins, each this much longer than the last.
STEP = 1.002
FOLDED_AT = 4096
Clock = Callable[[], int]


class Tally:
    """One stream's calls."""

    def __init__(self, times_ns: Iterable[int] = ()) -> None:
        self._bins: Counter[int] = Counter()
        self._recent = list(times_ns)

    def add(self, ns: int) -> None:
        self._recent.append(ns)
        if len(self._recent) >= FOLDED_AT:
            self.bins()

    def bins(self) -> Counter[int]:
        found, counts = np.unique(np.rint(np.log(np.maximum(self._recent, 1)) / math.log(STEP)), return_counts=True)
        self._bins.update(dict(zip(found.astype(int).tolist(), counts.tolist())))
        self._recent = []
        return self._bins


def report(tallies: Sequence[Tally], ns: float, missed: int = 0, due: int = 0) -> Message:
    bins = [tally.bins() for tally in tallies]
    return {
        "seconds": ns / 1e9,
        "calls": [sum(each.values()) for each in bins],
        "bins": sorted(sum(bins, Counter()).items()),
        "missed": missed,
        "due": due,
    }


def saturate(lanes: Sequence[Callable[[], None]], seconds: float, clock: Clock = time.perf_counter_ns) -> Message:
    """Each lane, in a thread of its own, calls again as soon as its call ends."""
    tallies, start = [Tally() for _ in lanes], threading.Barrier(len(lanes))

    def work(call: Callable[[], None], tally: Tally) -> tuple[int, int]:
        start.wait()
        began = ended = clock()
        while ended - began < seconds * 1e9:
            started = clock()
            call()
            ended = clock()
            tally.add(ended - started)
        return began, ended

    spans = side_by_side(work, lanes, tallies)
    # The mean of the spans, since the lanes' last calls end at different times.
    return report(tallies, sum(ended - began for began, ended in spans) / len(spans))


def saturate_queue(session: Any, inputs: list[Any], streams: int, seconds: float) -> Message:
    """For a runtime with a queue of its own, which tells us when each call starts and ends."""
    clock, tallies, starts = time.perf_counter_ns, [Tally() for _ in range(streams)], [0] * streams
    began = clock()
    ends = [began] * streams

    def starting(stream: int) -> bool:
        starts[stream] = clock()
        return starts[stream] - began < seconds * 1e9

    def ended(stream: int) -> None:
        ends[stream] = clock()
        tallies[stream].add(ends[stream] - starts[stream])

    session.keep_busy(inputs, starting, ended)
    return report(tallies, max(sum(ends) / streams - began, 1))


def pace(
    call: Callable[[], None],
    rate: float,
    seconds: float,
    clock: Clock = time.perf_counter_ns,
    sleep: Callable[[float], None] = time.sleep,
) -> Message:
    """Frames fall due like a camera's, and wait their turn. One is missed if it is not done when the next is due."""
    period, due, tally, in_time = 1e9 / rate, math.ceil(seconds * rate), Tally(), 0
    began = clock()
    for frame in range(due):
        if clock() - began >= due * period:
            break
        while (began + frame * period) > clock():
            sleep(max(began + frame * period - clock(), 1) / 1e9)
        call()
        waited = clock() - began - frame * period
        tally.add(round(waited))
        in_time += waited <= period
    return report([tally], max(clock() - began, due * period), due - in_time, due)
