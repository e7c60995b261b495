"""Reads two runs, and compares them."""

import os
import re
from pathlib import Path

import msgspec

from edgeproof import store
from edgeproof.analysis.analyze import analyze
from edgeproof.analysis.anonymous import anonymized
from edgeproof.analysis.regression.comparison import Comparison
from edgeproof.analysis.regression.drift import DEFAULT_DRIFT
from edgeproof.analysis.regression.gate import Run, compare_runs, rounds_of
from edgeproof.api.settings import PathLike
from edgeproof.errors import Refusal
from edgeproof.execute.lab.parts import read_whole
from edgeproof.record import Record
from edgeproof.record.integrity import require_sound_result
from edgeproof.result.run import Result
from edgeproof.textfile import read_text

RESULT_SCHEMA, MOST_RESULT_MIB = "edgeproof.result/1", 256
DEFAULT_LIMIT = 0.05
UPGRADE = "Upgrade edgeproof."


def compare(
    old: PathLike,
    new: PathLike,
    *,
    max_slowdown: str | float | None = None,
    drift: str | float | None = None,
) -> Comparison:
    """What changed from one run to another. `passed` is false after a lost pass, or a slowdown beyond the limit.

    Each run is a folder, or a result's JSON. `max_slowdown` and `drift` are such as "5%" or 0.05.
    """
    limit, allowance = _share("--max-slowdown", max_slowdown, DEFAULT_LIMIT), _share("--drift", drift, DEFAULT_DRIFT)
    sources = [(path, _read(path)) for path in (Path(old), Path(new))]
    anonymous = any(found.header.anonymous if isinstance(found, Record) else found.anonymous for _, found in sources)
    before, after = (_run(path, found, anonymous) for path, found in sources)
    return compare_runs(before, after, limit, allowance)


def _share(flag: str, value: str | float | None, default: float) -> float:
    """A bare 5 could be 5 % or 500 %, and so is refused."""
    if value is None:
        return default
    if found := re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*%\s*|0", str(value)):
        return float(found[1] or 0) / 100
    if isinstance(value, float) and 0 <= value < 1:
        return value
    raise Refusal(f"{flag} cannot be {str(value)[:80]!r}.", "Give a percentage with its sign, such as 5% or 2.5%.")


def _read(path: Path) -> Record | Result:
    if os.path.isfile(path / store.RESULT) and not os.path.exists(path / store.HEADER):
        path /= store.RESULT
    in_run = path.name in (store.HEADER, store.EVENTS, store.RESULT, store.REPORT)
    if not os.path.isfile(path) or (in_run and path.with_name(store.HEADER).exists()):
        return read_whole(path)
    text, fix = read_text(path, MOST_RESULT_MIB), "Give a run's folder, or what `edgeproof run --json` printed."
    try:
        schema = msgspec.json.decode(text, type=dict[str, msgspec.Raw]).get("schema", b'"none"')
        if (name := msgspec.json.decode(schema, type=str)) != RESULT_SCHEMA:
            later = name.startswith("edgeproof.result/")
            raise Refusal(f"{path} has the schema {name[:80]}, not {RESULT_SCHEMA}.", UPGRADE if later else fix)
        return require_sound_result(msgspec.json.decode(text, type=Result), str(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"{path} is not a result: {error}.", fix) from None


def _run(path: Path, found: Record | Result, anonymous: bool) -> Run:
    """Beside an anonymous run the other is made so too, since their rows would not match otherwise."""
    name = path.absolute().name if anonymous else str(path)
    if isinstance(found, Record):
        return Run(name, analyze(anonymized(found) if anonymous else found), rounds_of(found))
    if anonymous and not found.anonymous:
        raise Refusal(f"The other run is anonymous, and {path} is not.", "Give its whole folder.")
    return Run(name, found, {})
