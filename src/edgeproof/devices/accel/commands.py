"""The `edgeproof accel` commands, and what they print."""

import shlex
from argparse import Namespace
from collections.abc import Iterator

from rich.text import Text

from edgeproof.cli import output
from edgeproof.devices.accel import api
from edgeproof.devices.accel.dump import Dump
from edgeproof.devices.accel.replay import Replay, Replayed
from edgeproof.devices.accel.runtime.build import HEADER
from edgeproof.devices.accel.synth import Synthesis
from edgeproof.errors import plural
from edgeproof.render.cells import columns, paragraph, printable
from edgeproof.schema.plan import PREPROCESSING
from edgeproof.schema.store import to_json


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
    found = {"schema": "edgeproof.sources/1", "sources": str(api.accel_sources())}
    output.show_document(to_json(found).decode() if flags.json else f"{found['sources']}\n")
    return 0


def synth(flags: Namespace) -> int:
    with output.progress() as progress:
        progress("Synthesizing, which takes about a minute", 0)
        found = api.accel_synth(board=flags.board, macs=flags.macs, rtl=flags.rtl)
    output.show(found, _synth_lines, flags.json)
    return int(not found.fits)


def dump(flags: Namespace) -> int:
    keys = ("out", "inputs", "layers", "kinds", "format", "rounding", "samples", *PREPROCESSING)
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
    return f"{count:,} {plural(word, count)}"


def _dump_lines(written: Dump) -> Iterator[Text]:
    samples = (
        f"the sample {written.samples[0]!r}" if len(written.samples) == 1 else _counted(len(written.samples), "sample")
    )
    what = f"{_counted(written.layers, 'layer')} for {samples}, with rounding={written.rounding}"
    yield from paragraph(f"Wrote {what}: {_counted(len(written.files), written.format + ' file')} in {written.folder}")
    yield from columns([(note.message,) for note in written.notes], indent=2)
    if written.format != "hex":
        route = "accel:exact" + (f",rounding={written.rounding}" if written.rounding != "reference" else "")
        yield from paragraph("To replay them, with your own back end in the place of accel:exact:")
        yield Text("  " + printable(shlex.join(["edgeproof", "accel", "replay", written.folder, "--on", route])))


def _outcome(row: Replayed) -> tuple[str, str]:
    if row.status != "ok":
        return row.status, row.message
    if row.first is None:
        return "pass", f"{row.values:,} values" + (f", {row.cycles:,} cycles" if row.cycles else "")
    first = f"first at {row.first.place}: {row.first.found}, where {row.first.expected} is right"
    return (
        "FAIL",
        f"{row.mismatches:,} of {row.values:,} differ, by up to {row.largest}; {first}. {row.message}".strip(),
    )


def _synth_lines(found: Synthesis) -> Iterator[Text]:
    design = f"The engine with {found.macs} MACs" if found.macs else "The design"
    outcome = {True: "fits", False: "does not fit", None: "may or may not fit"}[found.fits]
    yield from paragraph(f"{design} {outcome} the {found.board}, by the count of {found.tool}.", "bold")
    lines = [(name, f"{r.used:,.10g}", f"{r.available:,}", f"{r.share:.0%}") for name, r in found.resources.items()]
    yield from columns([("resource", "used", "available", "share"), *lines], right=(1, 2, 3), indent=2, headings=1)
    if path := found.longest_path:
        cells = ", ".join(f"{count} {kind}" for kind, count in path.cells.items())
        yield from paragraph(
            f"The longest path between registers takes roughly {path.estimated_ns:.1f} ns, through "
            f"{cells or 'no logic'}. It leads from {path.start} to {path.end}."
        )
    yield from columns([(note.message,) for note in found.notes])


def _replay_lines(replayed: Replay) -> Iterator[Text]:
    yield from columns([(row.file, row.kind, *_outcome(row)) for row in replayed.files], breaks=" /")
    for row in (row for row in replayed.files if row.printed):
        yield from paragraph(f"Printed for {row.file}", "bold")
        yield from (Text("  " + printable(line)) for line in row.printed.splitlines())
    wrong = sum(row.first is not None for row in replayed.files)
    counts = {
        "passed": replayed.layers - wrong,
        f"differed, in {_counted(replayed.mismatches, 'value')} (places are NHWC)": wrong,
        "did not run": replayed.failed,
    }
    outcomes = "; ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    yield from paragraph(f"{_counted(len(replayed.files), 'layer')} on {replayed.route}: {outcomes}.", "bold")
    yield from columns([(note.message,) for note in replayed.notes])
