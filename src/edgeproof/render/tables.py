"""The tables and sentences beside a result's main table, for every format that people read."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from edgeproof.analysis.completion import RETRIED
from edgeproof.checks import cost
from edgeproof.checks.placement import counted, share
from edgeproof.errors import plural
from edgeproof.render import cells
from edgeproof.render.cells import NOTHING, figure, file_size, frames_per_second, numbers, rows_of, speedup
from edgeproof.schema.performance import Engine, Latency, Load, Profile, VersusCpu, Window, shortened
from edgeproof.schema.result import Group, Result, Row, Tuning
from edgeproof.schema.store import shown_folder

# The tables of accelerators and profiles. Each starts with its headings.

MOST_FAMILIES = 12


def accelerator_table(result: Result, group: Group) -> list[list[str]]:
    rows = {k: row for k, row in rows_of(result, group).items() if row.placement.accelerator and row.calls}
    headings = ["#", "MACs", "submit ms", "read-back ms", "against the CPU", "top-5 against the CPU"]
    lines = [
        [
            str(number),
            NOTHING if row.placement.mac_share is None else share(row.placement.mac_share),
            figure(row.submit_ms),
            figure(row.readback_ms),
            f"{speedup(row.versus_cpu.speedup)} x row {row.versus_cpu.row + 1}" if row.versus_cpu else NOTHING,
            _top5(row.versus_cpu),
        ]
        for number, row in rows.items()
    ]
    kept = [k for k in range(len(headings)) if any(line[k] != NOTHING for line in lines)]
    return [[line[k] for k in kept] for line in (headings, *lines)] if len(kept) > 1 else []


def _top5(versus: VersusCpu | None) -> str:
    if versus is None or not versus.samples:
        return NOTHING
    if versus.top5_same == versus.top1_same == versus.samples:
        return f"match on {'all ' if versus.samples > 1 else ''}{versus.samples}"
    return f"match on {versus.top5_same} of {versus.samples}, top-1 on {versus.top1_same}"


def device_lines(result: Result, group: Group) -> list[tuple[str, str]]:
    about: dict[str, list[int]] = {}
    for number, row in rows_of(result, group).items():
        if (row.placement.accelerator or row.placement.browser or row.placement.build_features) and row.runtime:
            about.setdefault(_device(row), []).append(number)
    return [(numbers(tuple(rows)), text) for text, rows in about.items()]


def _device(row: Row) -> str:
    placement = row.placement
    text = ", ".join(filter(None, dict.fromkeys([placement.device, placement.api, placement.imitation])))
    if placement.build_features is not None:
        splits = f"; {placement.ops_on_device} of {placement.ops} layers, {placement.partitions} graph splits"
        return (
            f"{text}{splits if placement.ops else ''}; {row.runtime}, built with {' '.join(placement.build_features)}"
        )
    if placement.browser:
        halves = (
            f", with{'out' if 'shader-f16' not in placement.features else ''} shader-f16"
            if placement.accelerator
            else ""
        )
        return f"{text}{halves}; {row.runtime}, in {placement.browser}"
    if placement.memory_before_mb is None or placement.memory_after_mb is None:
        return text
    whose = "the host's memory" if placement.software else "memory"
    return f"{text}; {whose} in use {placement.memory_before_mb:,.0f} -> {placement.memory_after_mb:,.0f} MB"


GENERATION = "Tokens per second, with 95 % intervals, and decoding by the tokens in the cache"


def generation_table(result: Result, group: Group) -> list[list[str]]:
    found = {k: (each, row) for k, row in rows_of(result, group).items() if (each := row.generation) and row.calls}
    depths = sorted({depth.tokens for each, _ in found.values() for depth in each.by_depth})

    def span(value: float | None, interval: tuple[float, float] | None) -> str:
        return figure(value) + (f" ({'-'.join(map(figure, interval))})" if interval else "")

    lines = [
        [
            str(number),
            span(each.ttft_ms, each.ttft_ms_interval),
            span(each.prefill_tps, each.prefill_tps_interval),
            span(each.decode_tps, each.decode_tps_interval),
            *(figure(next((own.decode_tps for own in each.by_depth if own.tokens == d), None)) for d in depths),
            row.placement.cache or NOTHING,
        ]
        for number, (each, row) in found.items()
    ]
    headings = ["#", "first token, ms", "prefill", "decode", *(f"at {depth:,}" for depth in depths), "cache"]
    return [headings, *lines] if lines else []


def profiles(result: Result, group: Group) -> dict[int, Profile]:
    return {number: row.profile for number, row in rows_of(result, group).items() if row.profile}


def family_table(shown: dict[int, Profile]) -> list[list[str]]:
    """Return the milliseconds by operator family, with a column for each row."""
    weight: Counter[str] = Counter()
    for profile in shown.values():
        weight.update({name: ms / (profile.total_ms or 1) for name, ms in profile.families.items()})
    names = [name for name, _ in weight.most_common()]
    groups = {name: [name] for name in names[:MOST_FAMILIES]} | {"others": names[MOST_FAMILIES:], "sum": names}

    def cell(profile: Profile, members: list[str]) -> str:
        times = [profile.families[name] for name in members if name in profile.families]
        return f"{sum(times):.3f}" if times else NOTHING

    headings = ["ms", *(f"row {number}" + ("*" if profile.queued else "") for number, profile in shown.items())]
    return [headings, *([title, *(cell(p, each) for p in shown.values())] for title, each in groups.items() if each)]


def slowest_table(profile: Profile, most: int) -> list[list[str]]:
    return [
        [
            f"{op.ms:.3f}",
            f"{op.ms / (profile.total_ms or 1):.0%}",
            " ".join(filter(None, [f"#{op.index}" if op.index is not None else "", op.type, shortened(op.name, 30)])),
            op.device,
            op.kernel,
        ]
        for op in sorted(profile.operators, key=lambda op: -op.ms)[:most]
    ]


def profile_caveat(shown: dict[int, Profile]) -> str:
    if not any(profile.queued for profile in shown.values()):
        return ""
    return "* The time to queue each kernel, not to run it: this provider has no clock on the device."


# The tables of an engine's counters. Each starts with its headings.

TITLE = "Engine, for one inference of the delegated layers"
LAYER_FIGURES = (0, 3, 4, 5, 6, 7, 8)
LAYER_KINDS = {
    "CONV_2D": "conv",
    "DEPTHWISE_CONV_2D": "depthwise",
    "FULLY_CONNECTED": "dense",
    "AVERAGE_POOL_2D": "average pool",
    "MAX_POOL_2D": "max pool",
}
HOST_TITLE = "The host's share, which the cycles leave out"


def engines(result: Result, group: Group) -> dict[int, Engine]:
    return {number: row.engine for number, row in rows_of(result, group).items() if row.engine}


def engine_table(result: Result, group: Group) -> list[list[str]]:
    headings = ["#", "MACs", "cycles", "utilization", "offloaded MACs", "read", "written", "simulated time"]
    return [
        headings,
        *(_summary(number, result.rows[number - 1], each) for number, each in engines(result, group).items()),
    ]


def _summary(number: int, row: Row, engine: Engine) -> list[str]:
    return [
        str(number),
        str(engine.macs),
        f"{row.cycles:,}",
        *(NOTHING if value is None else share(value) for value in (row.utilization, row.offloaded_macs)),
        *(file_size(size or 0) for size in (row.bytes_read, row.bytes_written)),
        f"{figure(row.simulated_ms)} ms at {engine.clock_mhz:g} MHz" if engine.clock_mhz else NOTHING,
    ]


def host_table(result: Result, group: Group) -> list[list[str]]:
    lines = [["#", "partitions", "jobs", "flushed", "invalidated", "operators on the CPU"]]
    for number, engine in engines(result, group).items():
        placement, host = result.rows[number - 1].placement, engine.host
        work = (
            [str(host.jobs), file_size(host.bytes_flushed), file_size(host.bytes_invalidated)]
            if host
            else [NOTHING] * 3
        )
        lines.append([str(number), str(placement.partitions), *work, counted(placement.left_over) or "none"])
    return lines


def layer_table(engine: Engine, most: int | None = None) -> list[list[str]]:
    """Return the engine's layers in the order of running. Of more than `most`, only the slowest are kept."""
    total = sum(layer.cycles for layer in engine.layers)
    kept = sorted(sorted(engine.layers, key=lambda layer: -layer.cycles)[:most], key=lambda layer: layer.operator)
    lines = [
        [
            *(str(each.layer), LAYER_KINDS.get(each.type, each.type.lower()), each.shape, f"{each.cycles:,}"),
            *(f"{each.cycles / total:.1%}", f"{each.utilization:.0%}" if each.macs else NOTHING),
            *(f"{part / max(each.cycles, 1):.0%}" for part in (each.computing, each.load_wait, each.store_wait)),
        ]
        for each in kept
    ]
    return [
        ["layer", "type", "shape", "cycles", "share", "utilization", "computing", "load wait", "store wait"],
        *lines,
    ]


# The tables of the load patterns.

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
    "Streams: several inferences under way at once": (("streams", "FPS", "each", *TIMES), _streams),
    "Batches: the times are those of a whole batch": (("batch", "samples/s", *TIMES, "answers"), _batches),
    "At a camera's pace: the times count from when a frame was due": (("rate", "FPS", "missed", *TIMES), _paced),
    "Sustained load": (("seconds", "FPS", *TIMES, "p50 at the end"), _sustained),
    "Energy of an inference, net of idle": (("mJ", "idle W", "busy W", "meter"), _energy),
}


def load_tables(rows: Mapping[int, Row]) -> dict[str, Table]:
    found = {}
    for title, (headings, lines) in KINDS.items():
        if body := [(str(number), *line) for number, row in rows.items() if row.load for line in lines(row.load)]:
            found[title] = [("#", *headings), *body]
    return found


def sustained_series(windows: Sequence[Window]) -> Iterator[tuple[str, str, list[float]]]:
    """Yield each series that every window has: its name, its range, and its values scaled to 0..1.

    The scale spans at least a tenth of the lowest value.
    """
    for key, name in SERIES.items():
        values = [value for window in windows if (value := getattr(window, key))]
        if len(values) == len(windows) > 1:
            low, span = min(values), max(max(values) - min(values), min(values) / 10)
            yield name, f"{figure(low)}-{figure(max(values))}", [(value - low) / span for value in values]


# The words and the table of what `tune` tried.

MOST_TRIED = 24


def search_headline(tuning: Tuning) -> str:
    search = tuning.search
    calibrated = f", after calibrating on {search.calibration_samples} others" if search.calibration_samples else ""
    samples, tried = search.search_samples, len(search.tried)
    checked = f"checked the promising ones on up to {samples} {plural('sample', samples)}{calibrated}"
    unchecked = "had no lossy one to check" if tuning.confirmed and not search.untried else "checked none"
    budget = f"a {'chosen ' if search.chosen_budget else ''}budget of {search.budget:g} s"
    return (
        f"The search for {tuning.goal} tried {tried} {plural('candidate', tried)}, and "
        f"{checked if samples else unchecked}. Its speed-ups are rough, and count any gain from more threads. "
        f"All took {search.seconds:.0f} s of {budget}."
    )


OFFERS = {"lossless": "at no loss", "within": "within the limit", "beyond": "just beyond it"}
TRADE_OFF = "The trade-off, by the search's rough times at the default's thread count:"


def offers_table(tuning: Tuning) -> list[tuple[str, ...]]:
    lines: list[tuple[str, ...]] = [("best", "variant", "route", "speed-up", "size", "")]
    for offer in tuning.search.offers:
        words = [cost.in_words(offer.accuracy_cost)] if offer.accuracy_cost else []
        if offer.accuracy_drop:
            words.append(f"accept that with --limit accuracy_drop={offer.accuracy_drop:g}")
        elif offer.kind == "lossless" and offer.variant != "original":
            words.append("get it with --precision repaired")
        speedup, size = f"{offer.speedup:.2f}" if offer.speedup else "", cells.file_size(offer.bytes)
        lines.append((OFFERS.get(offer.kind, offer.kind), offer.variant, offer.route, speedup, size, "; ".join(words)))
    return lines


def search_table(tuning: Tuning) -> list[tuple[str, ...]]:
    return [
        ("variant", "route", "speed-up", "size", "outcome", ""),
        *(
            (t.variant, t.route, f"{t.speedup:.2f}" if t.speedup else "", cells.file_size(t.bytes), t.outcome, t.detail)
            for t in tuning.search.tried[:MOST_TRIED]
        ),
    ]


KEPT = "The files to use, each beside its run_model.py and interface.json"


def kept_files(result: Result) -> list[str]:
    """Return the files that `convert` handed over."""
    return list(dict.fromkeys(file for files in (result.converted or {}).values() for file in files))


def search_files(tuning: Tuning) -> list[tuple[str, str]]:
    named = (
        (tuning.file, "the file to use"),
        (tuning.script, "runs it with these settings, without edgeproof"),
        (tuning.plan, "repeats the comparison, when given to edgeproof run"),
    )
    return [(name, text) for name, text in named if name]


# What to say of a result that is not complete.


def what_happened(result: Result) -> str:
    kind = "search" if result.tuning else "run"
    if result.cut_short:
        return f"This {kind} was cut short; what it had measured is kept."
    return f"This {kind} is not complete: some candidates crashed or timed out."


def how_to_finish(result: Result) -> str:
    """Return the sentence with the command that finishes a run, or "" if it cannot be resumed."""
    if result.anonymous or result.micro:
        return ""
    if result.converted is not None:
        return "To finish it, repeat `edgeproof convert` with another --out. What it has converted is in the cache."
    command = f"edgeproof {'tune' if result.tuning else 'run'} --resume {shlex.quote(shown_folder(result))}"
    outcomes: list[str] = [row.status for row in result.rows]
    outcomes += [each.outcome for each in result.tuning.search.tried] if result.tuning else []
    if result.cut_short or not set(outcomes) & set(RETRIED):
        return f"To finish it: {command}"
    longer = ", with a higher --timeout if they are slow" if "timeout" in outcomes else ""
    return f"To try them again{longer}: {command}"
