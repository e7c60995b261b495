"""The CSV log of an outside power meter."""

import math
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from edgeproof.errors import Refusal
from edgeproof.inputs.label_files import Line, read_table
from edgeproof.record import OUTSIDE_METER, Driven, Noted, Record

FEWEST_READINGS = 3
# For each quantity, its unit and the words that name it.
QUANTITIES = {"power": ("w", "watts?"), "voltage": ("v", "volts?"), "current": ("a", "amps?|amperes?")}
PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "\u00b5": 1e-6, "k": 1e3}
EXAMPLE = "Give it a column of times, as Unix seconds or 2026-01-31 14:05:09, and one headed power_w or power_mw."
# Unix times with watts.
Readings = list[tuple[float, float]]


def with_log_added(record: Record, path: Path) -> Record:
    events = [e for e in record.events if not (isinstance(e, Noted) and e.note.code == "power-log")]
    if not any(isinstance(event, Driven) and event.phases for event in events):
        raise Refusal(f"{record.folder} has no pass that a meter's log could belong to.", "Run with --energy.")
    return replace(
        record, events=[with_power_log(e, path) if isinstance(e, Driven) and e.phases else e for e in events]
    )


def with_power_log(event: Driven, path: Path) -> Driven:
    readings, watts = read_power_log(path), []
    for start, end in event.phases:
        inside = [value for when, value in readings if start <= when <= end]
        if len(inside) < FEWEST_READINGS:
            span = f"from {datetime.fromtimestamp(start):%Y-%m-%d %H:%M:%S} to {datetime.fromtimestamp(end):%H:%M:%S}"
            problem = f"{path} has {len(inside)} readings {span}, and {FEWEST_READINGS} are needed."
            raise Refusal(problem, "Check the logger's clock and time zone, or run with a longer --duration.")
        watts.append(fmean(inside))
    return replace(event, watts={**event.watts, OUTSIDE_METER: watts})


def read_power_log(path: Path) -> Readings:
    lines = read_table(str(path), delimited_share=0.5)
    for place, line in enumerate(lines[:50]):  # Loggers put a few lines about themselves first.
        words = [re.findall(r"[^\W_]+", cell.lower()) for cell in line.cells]
        clocks = [k for k, each in enumerate(words) if re.search("time|date|epoch", " ".join(each))]
        found = {name: _column(words, name) for name in QUANTITIES}
        factors = [found["power"]] if found["power"] else [found["voltage"], found["current"]]
        if clocks and all(factors):
            return _readings(lines[place + 1 :], clocks, list(filter(None, factors)), path)
    raise Refusal(f"{path} has no columns for the time and the power, with its unit.", EXAMPLE)


def _column(headings: list[list[str]], quantity: str) -> tuple[int, float] | None:
    """Its place, and what gives its plain unit."""
    symbol, spelled = QUANTITIES[quantity]
    for k, words in enumerate(headings):
        for word in words:
            if match := re.fullmatch(f"([mu\u00b5k]?)(?:{symbol}|{spelled})", word.replace("milli", "m")):
                return k, PREFIXES[match[1]]
    return None


def _readings(lines: list[Line], clocks: list[int], columns: list[tuple[int, float]], path: Path) -> Readings:
    """Meters drop a reading now and then, and the last line may be in the middle of being written."""
    found, unread = [], []
    for line in lines:
        times, watts = [], math.nan
        with suppress(IndexError, ValueError, OverflowError):
            texts = [line.cells[k] for k in clocks]
            times = next(filter(None, map(_unix_times, [" ".join(texts), *texts])), [])
            watts = math.prod(float(line.cells[k].replace(",", ".")) * scale for k, scale in columns)
        if times and math.isfinite(watts):
            found += [(when, watts) for when in times]
        else:
            unread.append(line.number)
    if len(unread) > len(lines) / 2:
        raise Refusal(f"Line {unread[0]} of {path} has no time of day and power that can be read.", EXAMPLE)
    return found


def _unix_times(text: str) -> list[float]:
    """01/02/2026 gives both of its meanings, since only one can be the day of the run."""
    if re.fullmatch(r"[0-9]{10}([0-9]{3})?([.,][0-9]*)?", text):
        seconds = float(text.replace(",", "."))
        return [seconds / 1000 if seconds > 1e11 else seconds]
    forms = {text.replace("/", "-")}
    if date := re.fullmatch(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4})(.*)", text):
        forms = {f"{date[3]}-{date[month]:0>2}-{date[3 - month]:0>2}{date[4]}" for month in (1, 2)}
    found = []
    for form in forms if ":" in text else ():
        with suppress(ValueError):
            found.append(datetime.fromisoformat(form).timestamp())
    return found
