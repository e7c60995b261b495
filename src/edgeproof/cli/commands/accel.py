"""`edgeproof accel`."""

from argparse import Namespace
from collections.abc import Iterator

from rich.text import Text

from edgeproof.accel import api
from edgeproof.accel.dump import Dump
from edgeproof.accel.replay import Replay, Replayed
from edgeproof.accel.synth import Synthesis
from edgeproof.cli import output
from edgeproof.render.layout import columns, paragraph
from edgeproof.store import to_json
from edgeproof.worker.runtimes.accel.build import HEADER
from edgeproof.worker.runtimes.accel.hardware import HOME


def library(flags: Namespace) -> int:
    if flags.json:
        found = api.accel_library(cc=flags.cc, fpga=flags.fpga)
        output.show_document(
            to_json({"schema": "edgeproof.library/1", "library": str(found), "header": str(HEADER)}).decode()
        )
    else:
        print(HEADER if flags.header else api.accel_library(cc=flags.cc, fpga=flags.fpga))
    return 0


def sources(flags: Namespace) -> int:
    output.show_document(
        to_json({"schema": "edgeproof.sources/1", "sources": str(HOME)}).decode() if flags.json else f"{HOME}\n"
    )
    return 0


def synth(flags: Namespace) -> int:
    with output.progress() as progress:
        progress("Synthesizing, which takes about a minute", 0)
        found = api.accel_synth(board=flags.board, macs=flags.macs, rtl=flags.rtl)
    output.show(found, _synth_lines, flags.json)
    return int(not found.fits)


def dump(flags: Namespace) -> int:
    keys = ("out", "inputs", "layers", "format", "rounding", "samples", *api.PREPARATION)
    with output.progress() as progress:
        written = api.accel_dump(flags.model, progress=progress, **{key: getattr(flags, key) for key in keys})
    output.show(written, _dump_lines, flags.json)
    return 0


def replay(flags: Namespace) -> int:
    with output.progress() as progress:
        replayed = api.accel_replay(
            *flags.files, on=flags.on, timeout=flags.timeout, waveform=flags.waveform, progress=progress
        )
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
        return "pass", f"{row.values:,} values" + (f", {row.cycles:,} cycles" if row.cycles else "")
    first = f"first at {row.first.place}: {row.first.found}, not {row.first.expected}"
    return "FAIL", f"{row.mismatches:,} of {row.values:,} differ, by up to {row.largest}; {first}"


def _synth_lines(found: Synthesis) -> Iterator[Text]:
    design = f"The engine with {found.macs} MACs" if found.macs else "The design"
    outcome = {True: "fits", False: "does not fit", None: "may or may not fit"}[found.fits]
    yield from paragraph(f"{design} {outcome} the {found.board}, by the count of {found.tool}.", "bold")
    lines = [
        (name, f"{r.used:,.10g}", f"{r.available:,}", f"{r.used / r.available:.0%}")
        for name, r in found.resources.items()
    ]
    yield from columns([("resource", "used", "available", "share"), *lines], right=(1, 2, 3), indent=2, headings=1)
    yield from columns([(note.message,) for note in found.notes])


def _replay_lines(replayed: Replay) -> Iterator[Text]:
    yield from columns([(row.file, row.kind, *_outcome(row)) for row in replayed.files], breaks=" /")
    failed = f"; {replayed.failed} did not run" * bool(replayed.failed)
    differing = f"{_counted(replayed.mismatches, 'value')} differ{'s' * (replayed.mismatches == 1)}"
    yield from paragraph(f"{_counted(replayed.layers, 'layer')} on {replayed.route}: {differing}{failed}.", "bold")
    yield from columns([(note.message,) for note in replayed.notes])
