"""`edgeproof accel`."""

from argparse import Namespace
from collections.abc import Iterator

from rich.text import Text

from edgeproof.accel import api
from edgeproof.accel.dump import Dump
from edgeproof.accel.replay import Replay, Replayed
from edgeproof.cli import output
from edgeproof.render.layout import columns, paragraph
from edgeproof.store import to_json
from edgeproof.worker.runtimes.accel.build import HEADER


def library(flags: Namespace) -> int:
    if flags.json:
        output.show_document(to_json({"library": str(api.accel_library(cc=flags.cc)), "header": str(HEADER)}).decode())
    else:
        print(HEADER if flags.header else api.accel_library(cc=flags.cc))
    return 0


def dump(flags: Namespace) -> int:
    keys = ("out", "inputs", "layers", "format", "rounding", "samples", *api.PREPARATION)
    with output.progress() as progress:
        written = api.accel_dump(flags.model, progress=progress, **{key: getattr(flags, key) for key in keys})
    output.show(written, _dump_lines, flags.json)
    return 0


def replay(flags: Namespace) -> int:
    with output.progress() as progress:
        replayed = api.accel_replay(*flags.files, on=flags.on, timeout=flags.timeout, progress=progress)
    output.show(replayed, _replay_lines, flags.json)
    return int(bool(replayed.mismatches or replayed.failed))


def _counted(count: int, word: str) -> str:
    return f"{count:,} {word}{'s' * (count != 1)}"


def _dump_lines(written: Dump) -> Iterator[Text]:
    samples = written.samples[0] if len(written.samples) == 1 else _counted(len(written.samples), "sample")
    what = f"{_counted(written.layers, 'layer')} for {samples}, with rounding={written.rounding}"
    yield from paragraph(f"Wrote {what}: {_counted(len(written.files), written.format + ' file')} in {written.folder}")
    yield from columns([(note.message,) for note in written.notes], indent=2)


def _outcome(row: Replayed) -> tuple[str, str]:
    if row.status != "ok":
        return row.status, row.message
    if row.first is None:
        return "pass", f"{row.values:,} values"
    first = f"first at {row.first.place}: {row.first.found}, not {row.first.expected}"
    return "FAIL", f"{row.mismatches:,} of {row.values:,} differ, by up to {row.largest}; {first}"


def _replay_lines(replayed: Replay) -> Iterator[Text]:
    yield from columns([(row.file, row.kind, *_outcome(row)) for row in replayed.files], breaks=" /")
    failed = f"; {replayed.failed} did not run" * bool(replayed.failed)
    differing = f"{_counted(replayed.mismatches, 'value')} differ{'s' * (replayed.mismatches == 1)}"
    yield from paragraph(f"{_counted(replayed.layers, 'layer')} on {replayed.route}: {differing}{failed}.", "bold")
    yield from columns([(note.message,) for note in replayed.notes])
