"""What the load patterns showed of a row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import fmean, median

from edgeproof.analysis.speed import CALLS_NEEDED
from edgeproof.notes import Note
from edgeproof.schema.performance import Batched, Energy, Latency, Load, Paced, Streamed, Sustained, Window
from edgeproof.schema.plan import Route
from edgeproof.schema.record import OUTSIDE_METER, Driven
from edgeproof.worker.streams import STEP

SLOWED, CLOCK_FELL = 1.1, 0.95
GROWN_MB = 2
FEWEST_WINDOWS = 8


def latency(events: Sequence[Driven]) -> Latency:
    counts: Counter[float] = Counter()
    for event in events:
        counts.update({STEP**number / 1e6: count for number, count in event.bins})
    times, calls = sorted(counts), counts.total()
    if not calls:
        return Latency()
    reached = list(zip(times, accumulate(counts[ms] for ms in times), strict=True))
    percentiles = {
        f"p{p}": next(ms for ms, count in reached if count >= calls * p / 100)
        for p, needed in CALLS_NEEDED.items()
        if calls >= needed
    }
    return Latency(mean=sum(ms * n for ms, n in counts.items()) / calls, min=times[0], max=times[-1], **percentiles)


def _fps(event: Driven) -> float:
    return sum(event.calls) / event.seconds


def load_of(events: Sequence[Driven], route: Route) -> tuple[Load | None, list[Note]]:
    def of(pattern: str) -> list[Driven]:
        return [event for event in events if event.pattern == pattern]

    if not events:
        return None, []
    energy, why_not = _energy(of("energy")[-1], route) if of("energy") else (None, None)
    load = Load(
        streams=[
            Streamed(len(e.calls), _fps(e), [calls / e.seconds for calls in e.calls], latency([e]))
            for e in of("streams")
        ],
        batches=[Batched(int(e.setting), e.setting * _fps(e), latency([e]), e.agrees) for e in of("batch")],
        paced=[Paced(e.setting, e.due, e.missed, _fps(e), latency([e])) for e in of("rate")],
        sustained=_sustained(of("sustain")) if of("sustain") else None,
        energy=energy,
    )
    return load, [*_notes(load), *([Note("no-energy", why_not)] if why_not else [])]


def _sustained(events: Sequence[Driven]) -> Sustained:
    windows = [
        Window(end, _fps(e), found.p50, found.p95, e.celsius, e.mhz, e.memory_bytes and e.memory_bytes / 1e6)
        for e, end, found in zip(
            events, accumulate(e.seconds for e in events), (latency([e]) for e in events), strict=True
        )
    ]
    enough, quarter = len(windows) >= FEWEST_WINDOWS, len(windows) // 4

    def typical(name: str, start: int, end: int | None) -> float | None:
        values = [value for window in windows[start:end] if (value := getattr(window, name))]
        return median(values) if values and enough else None

    def change(name: str) -> float | None:
        """Return a value at the end over that at the start.

        Boards often throttle within the first tenth, so the start is short.
        """
        first, last = typical(name, 0, max(3, len(windows) // 20)), typical(name, -quarter, None)
        return last / first if first and last else None

    causes = list(dict.fromkeys(cause for event in events for cause in event.throttled))
    if (clock := change("mhz")) and clock < CLOCK_FELL:
        causes.append(f"the clock fell by {1 - clock:.0%}")
    # Memory that grows in each later quarter is no cache filling up.
    sizes = [typical("memory_mb", k * quarter, (k + 1) * quarter) or 0 for k in (1, 2, 3)]
    steady = (
        sizes[0] and min(sizes[1] - sizes[0], sizes[2] - sizes[1]) > GROWN_MB / 4 and sizes[2] - sizes[0] > GROWN_MB
    )
    growth = 60 * (sizes[2] - sizes[0]) / (windows[3 * quarter].seconds - windows[quarter].seconds) if steady else None
    seconds = windows[-1].seconds
    return Sustained(
        seconds, sum(sum(e.calls) for e in events) / seconds, latency(events), change("p50_ms"), causes, growth, windows
    )


def _energy(event: Driven, route: Route) -> tuple[Energy | None, str | None]:
    on_nvidia = route.device in ("cuda", "tensorrt", "gpu")
    usable = {name: watts for name, watts in event.watts.items() if on_nvidia or not name.startswith("NVML")}
    if not usable:
        denied = f"{event.unreadable[0]} is readable only by root." if event.unreadable else "The host has no meter."
        return None, f"Energy was not measured. {denied} An outside meter's log serves too, with --power-log."

    def net(name: str) -> float:
        return usable[name][1] - fmean(usable[name][::2])

    # Meters may overlap, so they are never added. The one that saw most of the work is reported.
    meter = max(usable, key=lambda name: (name == OUTSIDE_METER, net(name)))
    before, busy, after = usable[meter]
    if net(meter) <= max(2 * abs(before - after), 0.005 * busy):
        return (
            None,
            f"Energy was not measured: {meter} shows {busy:.3g} W busy, and {before:.3g} and {after:.3g} W idle.",
        )
    inferences_per_second = sum(event.calls) / (event.phases[1][1] - event.phases[1][0])
    each = {name: 1000 * net(name) / inferences_per_second for name in usable}
    return Energy(each[meter], meter, fmean([before, after]), busy, each), None


def _notes(load: Load) -> Iterator[Note]:
    for each in load.batches:
        if each.agrees is False:
            yield Note("batch-differs", f"In a batch of {each.batch}, samples get other answers than they do alone.")
    if not (sustained := load.sustained):
        return
    slowdown = sustained.slowdown or 1
    slower = f"Inferences became {slowdown - 1:.0%} slower" if slowdown > SLOWED else ""
    if sustained.throttled:
        yield Note(
            "throttled", f"Under sustained load, {' and '.join(sustained.throttled)}. {slower}".strip(" .") + "."
        )
    elif slower:
        yield Note("slowed", f"{slower} under sustained load. No sensor shows throttling; was the host busy?")
    if sustained.growth_mb_a_minute:
        yield Note("memory-growing", f"Its memory keeps growing, by {sustained.growth_mb_a_minute:.3g} MB a minute.")
