"""A result for other programs: CSV, and a trace for Perfetto."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path, PurePath
from statistics import fmean

from msgspec.structs import asdict

from edgeproof.analysis.anonymous import anonymized
from edgeproof.errors import Refusal
from edgeproof.render.cells import printable
from edgeproof.schema import store
from edgeproof.schema.record import Block, Loaded, Record
from edgeproof.schema.result import AccuracyCost, Check, Result, Row

# A result as CSV: a line for each row, or for each inference.

# Where a spreadsheet would start a formula. Many of them split a line at its semicolons.
FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff0b\uff0d\uff1d\uff20])")
TASK_METRICS = ("metric", "map", "map50", "cer", "wer", "f1", "exact", "miou", "r2")


def summary(result: Result) -> str:
    """Return CSV with a line for each row."""
    lines = [_summary_line(result, number, row) for number, row in enumerate(result.rows)]
    return as_text(list(lines[0]) if lines else [], (list(line.values()) for line in lines))


def _summary_line(result: Result, number: int, row: Row) -> dict[str, object]:
    group, placement = result.groups[row.group], row.placement
    return {
        "row": number,
        "group": group.name,
        "host": group.host,
        "model": row.model,
        "route": row.route,
        "status": row.status,
        "verdict": row.verdict,
        "best": number == group.best,
        **{f"{name}_ms": value for name, value in asdict(row.latency_ms).items()},
        "fps": row.fps,
        "speedup": row.speedup.value,
        "speedup_low": row.speedup.low,
        "speedup_high": row.speedup.high,
        **{name: getattr(row, name) for name in ("load_ms", "first_ms", "cpu_ms", "memory_mb", "calls", "sets")},
        **{name: getattr(placement, name) for name in ("device", "precision", "ops", "ops_on_device", "partitions")},
        **{name: getattr(placement, name) for name in ("evidence", "software", "api", "mac_share")},
        **{name: getattr(row, name) for name in ("submit_ms", "readback_ms")},
        **{name: getattr(row, name) for name in ("cycles", "utilization", "offloaded_macs", "simulated_ms")},
        **{name: getattr(row, name) for name in ("bytes_read", "bytes_written")},
        "clock_mhz": row.engine and row.engine.clock_mhz,
        **_check_columns("runtime", row.checks.runtime),
        **_check_columns("precision", row.checks.precision),
        "task": group.task,
        **{f"accuracy_{name}": getattr(row.accuracy, name, None) for name in ("top1", "low", "high", "p_value")},
        "energy_mj": row.load and row.load.energy and row.load.energy.mj,
        "runtime": row.runtime,
        "notes": " ".join(note.code for note in row.notes),
        **{f"accuracy_{name}": getattr(row.accuracy, name, None) for name in TASK_METRICS},
        **{f"cost_{name}": getattr(row.accuracy_cost, name, None) for name in AccuracyCost.__struct_fields__},
        "emulated": placement.emulated,
        "real_time_factor": row.real_time_factor,
        **{name: getattr(row.generation, name, None) for name in ("ttft_ms", "prefill_tps", "decode_tps")},
        **{name: getattr(row.language, name, None) for name in ("kl", "same_token")},
    }


def _check_columns(name: str, check: Check | None) -> dict[str, object]:
    errors = check.errors if check else []
    return {
        f"{name}_verdict": check and check.verdict,
        f"{name}_max_error": max((error.max_abs for error in errors), default=None),
        f"{name}_snr_db": min((error.snr_db for error in errors if error.snr_db is not None), default=None),
        f"{name}_top1": check and check.figures.get("top1"),
    }


def calls(record: Record) -> str:
    """Return CSV with a line for each timed inference."""
    header = record.header
    names = {k: (header.groups[c.group].variants[c.variant].path, str(c.route)) for k, c in header.candidates.items()}
    lines = (
        (
            block.row,
            *names[block.row],
            block.set,
            block.round,
            call,
            time / 1e6,
            block.samples[call] if block.samples else 0,
        )
        for block in record.events
        if isinstance(block, Block)
        for call, time in enumerate(block.times_ns)
    )
    return as_text(["row", "model", "route", "set", "round", "call", "latency_ms", "sample"], lines)


def as_text(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value if value.isprintable() else printable(value)
    return FORMULA.sub(r"\1'", text)


# Times in seconds, round by round, where a round is what followed one load of the model.

FOLDER = "measurements"
HEADINGS = {"single": ["time"], "avg": ["first", "avgTail"]}


def _rounds(record: Record) -> dict[int, dict[int, list[float]]]:
    """Return, by row and round, the times of the first inference and then of the counted ones."""
    found: dict[int, dict[int, list[float]]] = defaultdict(dict)
    for event in record.events:
        if isinstance(event, Loaded):
            found[event.row][event.set] = [event.first_ns / 1e9]
        elif isinstance(event, Block):
            found[event.row][event.set] += (time / 1e9 for time in event.times_ns)
    return {row: {k: times for k, times in found[row].items() if len(times) > 1} for row in sorted(found)}


def _lines(kind: str, times: list[float]) -> list[list[str]]:
    """Format a round's times as CSV lines, without exponents, which not every spreadsheet reads."""
    lines = [[time] for time in times] if kind == "single" else [[times[0], fmean(times[1:])]]
    return [[f"{time:.9f}" for time in line] for line in lines]


def table(kind: str, record: Record) -> str:
    """Return the times of all rows as one CSV table."""
    header, lines = record.header, []
    for row, rounds in _rounds(record).items():
        candidate = header.candidates[row]
        group = header.groups[candidate.group]
        variant = group.variants[candidate.variant]
        about = [row, group.name, variant.format, variant.precision, str(candidate.route)]
        lines += [[*about, number, *line] for number, times in rounds.items() for line in _lines(kind, times)]
    return as_text(["row", "net", "format", "precision", "route", "round", *HEADINGS[kind]], lines)


def write_files(record: Record, anonymous: bool) -> None:
    """Write NET/KIND_TARGET_TOOLKIT_sync_DATE_HOUR-MINUTE.csv for each row and kind, in a folder for each network."""
    header = (anonymized(record) if anonymous else record).header
    created, taken = datetime.fromisoformat(header.created), set()
    for row, rounds in _rounds(record).items():
        candidate = header.candidates[row]
        group, route = header.groups[candidate.group], candidate.route
        variant = group.variants[candidate.variant]
        target = re.sub(r"[^a-z0-9]+", "-", f"{route.device}-{variant.precision}-{variant.format}")
        if route.threads > 1:
            target += f"-{route.threads}threads"
        if (group.name, target, route.runtime) in taken:
            target += f"-row{row}"
        taken.add((group.name, target, route.runtime))
        folder = Path(record.folder, FOLDER, group.name)
        with store.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for kind, headings in HEADINGS.items():
                name = f"{kind}_{target}_{route.runtime}_sync_{created:%Y-%m-%d}_{created.hour}-{created.minute}.csv"
                lines = (line for times in rounds.values() for line in _lines(kind, times))
                (folder / name).write_text(as_text(headings, lines), "utf-8")


# The profiles as one trace in Chrome's JSON format, which Perfetto opens.


def trace(result: Result) -> str:
    """Return the trace, with a process for each row and a thread for each device. Typical times are laid end to end."""
    events: list[dict[str, object]] = []
    for number, row in enumerate(result.rows, 1):
        if row.profile is None:
            continue
        title = row.placement.labelled(f"{number}: {PurePath(row.model).name} on {row.route}")
        events.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": title}})
        threads: dict[str, int] = {}
        # In whole nanoseconds: slices that overlap by a rounding error are dropped.
        now = 0
        for op in row.profile.operators:
            track, length = op.device + (" (queueing only)" if op.queued else ""), round(op.ms * 1e6)
            place = {"pid": number, "tid": threads.setdefault(track, 1000 * number + len(threads))}
            details = {"operator": op.name, "index": op.index, "kernel": op.kernel, "device": op.device}
            times = {"ts": now / 1000, "dur": max(length - 1, 0) / 1000}
            events.append({"ph": "X", "name": op.type, "cat": op.family, "args": details, **times, **place})
            now += length
        events += (
            {"ph": "M", "name": "thread_name", "pid": number, "tid": thread, "args": {"name": track}}
            for track, thread in threads.items()
        )
    if not events:
        raise Refusal(f"The run in {result.folder} has no profile.", "Run again with --profile.")
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}) + "\n"
