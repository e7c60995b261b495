"""Times in seconds, round by round, where a round is what followed one load of the model."""

import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import fmean

from edgeproof import store
from edgeproof.analysis.anonymous import anonymized
from edgeproof.record import Block, Loaded, Record
from edgeproof.render.csv import as_text

FOLDER = "measurements"
HEADINGS = {"single": ["time"], "avg": ["first", "avgTail"]}


def _rounds(record: Record) -> dict[int, dict[int, list[float]]]:
    """By row and round, the first call and then the counted ones."""
    found: dict[int, dict[int, list[float]]] = defaultdict(dict)
    for event in record.events:
        if isinstance(event, Loaded):
            found[event.row][event.set] = [event.first_ns / 1e9]
        elif isinstance(event, Block):
            found[event.row][event.set] += (time / 1e9 for time in event.times_ns)
    return {row: {k: times for k, times in found[row].items() if len(times) > 1} for row in sorted(found)}


def _lines(kind: str, times: list[float]) -> list[list[str]]:
    """Without exponents, which not every spreadsheet reads."""
    lines = [[time] for time in times] if kind == "single" else [[times[0], fmean(times[1:])]]
    return [[f"{time:.9f}" for time in line] for line in lines]


def table(kind: str, record: Record) -> str:
    """All rows in one table."""
    header, lines = record.header, []
    for row, rounds in _rounds(record).items():
        candidate = header.candidates[row]
        group = header.groups[candidate.group]
        variant = group.variants[candidate.variant]
        about = [row, group.name, variant.format, variant.precision, str(candidate.route)]
        lines += [[*about, number, *line] for number, times in rounds.items() for line in _lines(kind, times)]
    return as_text(["row", "net", "format", "precision", "route", "round", *HEADINGS[kind]], lines)


def write_files(record: Record, anonymous: bool) -> None:
    """A folder a network, with NET/KIND_TARGET_TOOLKIT_sync_DATE_HOUR-MINUTE.csv for each row and kind."""
    header = (anonymized(record) if anonymous else record).header
    created, taken = datetime.fromisoformat(header.created), set()
    for row, rounds in _rounds(record).items():
        candidate = header.candidates[row]
        group, route = header.groups[candidate.group], candidate.route
        variant = group.variants[candidate.variant]
        target = re.sub(r"[^a-z0-9]+", "-", f"{route.device}-{variant.precision}-{variant.format}")
        target += f"-{route.threads}threads" * (route.threads > 1)
        target += f"-row{row}" * ((group.name, target, route.runtime) in taken)
        taken.add((group.name, target, route.runtime))
        folder = Path(record.folder, FOLDER, group.name)
        with store.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for kind, headings in HEADINGS.items():
                name = f"{kind}_{target}_{route.runtime}_sync_{created:%Y-%m-%d}_{created.hour}-{created.minute}.csv"
                lines = (line for times in rounds.values() for line in _lines(kind, times))
                (folder / name).write_text(as_text(headings, lines), "utf-8")
