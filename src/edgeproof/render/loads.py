"""The load patterns as tables, for every format that people read."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from edgeproof.render.cells import figure, frames_per_second
from edgeproof.result.run import Row
from edgeproof.result.speed import Latency, Load, Window

Table = list[tuple[str, ...]]
TIMES = ("p50 ms", "p90", "p99", "max")
AGREES = {True: "same as alone", False: "WRONG", None: "not compared"}
SERIES = {"p50_ms": "p50, ms", "celsius": "temperature, C", "mhz": "clock, MHz", "memory_mb": "memory, MB"}


def _times(latency: Latency) -> tuple[str, ...]:
    return tuple(map(figure, (latency.p50, latency.p90, latency.p99, latency.max)))


def _streams(load: Load) -> Iterator[tuple[str, ...]]:
    for each in load.streams:
        span = dict.fromkeys(frames_per_second(pick(each.stream_fps)) for pick in (min, max))
        yield str(each.streams), frames_per_second(each.fps), "-".join(span), *_times(each.latency_ms)


def _batches(load: Load) -> Iterator[tuple[str, ...]]:
    for each in load.batches:
        yield str(each.batch), frames_per_second(each.fps), *_times(each.latency_ms), AGREES[each.agrees]


def _paced(load: Load) -> Iterator[tuple[str, ...]]:
    for each in load.paced:
        yield f"{each.rate:g}", frames_per_second(each.fps), f"{each.missed} of {each.frames}", *_times(each.latency_ms)


def _sustained(load: Load) -> Iterator[tuple[str, ...]]:
    if each := load.sustained:
        change = "-" if each.slowdown is None else f"{each.slowdown - 1:+.0%}"
        yield f"{each.seconds:.0f}", frames_per_second(each.fps), *_times(each.latency_ms), change


def _energy(load: Load) -> Iterator[tuple[str, ...]]:
    if each := load.energy:
        yield figure(each.mj), figure(each.idle_w), figure(each.busy_w), each.meter


KINDS: dict[str, tuple[tuple[str, ...], Callable[[Load], Iterator[tuple[str, ...]]]]] = {
    "Streams: several calls under way at once": (("streams", "FPS", "each", *TIMES), _streams),
    "Batches: the times are those of a whole batch": (("batch", "samples/s", *TIMES, "answers"), _batches),
    "At a camera's pace: the times count from when a frame was due": (("rate", "FPS", "missed", *TIMES), _paced),
    "Sustained load": (("seconds", "FPS", *TIMES, "p50 at the end"), _sustained),
    "Energy of a call, net of idle": (("mJ", "idle W", "busy W", "meter"), _energy),
}


def tables(rows: Mapping[int, Row]) -> dict[str, Table]:
    found = {}
    for title, (headings, lines) in KINDS.items():
        if body := [(str(number), *line) for number, row in rows.items() if row.load for line in lines(row.load)]:
            found[title] = [("#", *headings), *body]
    return found


def series(windows: Sequence[Window]) -> Iterator[tuple[str, str, list[float]]]:
    """What was sensed throughout: its name, its range, and its values from 0 to 1 on a scale of at least a tenth."""
    for key, name in SERIES.items():
        values = [value for window in windows if (value := getattr(window, key))]
        if len(values) == len(windows) > 1:
            low, span = min(values), max(max(values) - min(values), min(values) / 10)
            yield name, f"{figure(low)}-{figure(max(values))}", [(value - low) / span for value in values]
