"""Times a device that several threads keep busy."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Sequence

from .protocol import Message


def side_by_side(work: Callable[..., Any], lanes: Sequence[Callable[[], None]], own: Sequence[Any]) -> list[Any]:
    """`work(lane, its own)` in a thread for each lane. A single lane stays in this one."""
    if len(lanes) == 1:
        return [work(lanes[0], own[0])]
    with ThreadPoolExecutor(len(lanes)) as pool:
        return list(pool.map(work, lanes, own))


def time_lanes(
    lanes: Sequence[Callable[[], None]], calls: int, rewarm: bool, clock: Callable[[], int] = time.perf_counter_ns
) -> Message:
    """Each lane calls again as soon as its call ends, until all have made theirs, so every time is one under load."""
    skipped, enough = int(rewarm), threading.Event()
    stamps: list[list[int]] = [[] for _ in lanes]
    start = threading.Barrier(len(lanes))

    def work(call: Callable[[], None], own: list[int]) -> None:
        try:
            start.wait()
            own.append(clock())
            while not enough.is_set():
                call()
                own.append(clock())
                if min(map(len, stamps)) > skipped + calls:
                    break
        finally:
            enough.set()

    awake = time.process_time_ns()
    side_by_side(work, lanes, stamps)
    spent = time.process_time_ns() - awake
    in_turn = [stamps[k % len(lanes)][skipped + k : skipped + k + 2] for k in range(calls)]
    return {
        "times_ns": [ended - started for started, ended in in_turn],
        "at_once": len(lanes),
        "cpu_ns": spent * calls // sum(len(own) - 1 for own in stamps),
        "awake_cpu_ns": spent,
    }
