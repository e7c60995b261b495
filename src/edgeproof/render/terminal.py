"""What the commands print, within 100 columns."""

from collections.abc import Iterator

from rich.text import Text

from edgeproof.models.description import Model, Tensor
from edgeproof.models.diagnosis import COMPILED_FIXES, FORMAT_NAMES
from edgeproof.render import cells
from edgeproof.render.layout import WIDTH, columns, paragraph
from edgeproof.result import Group, Health, Result

VARIANT, ROUTE, SPEEDUP, PLACEMENT = map(cells.HEADINGS.index, ("variant", "route", "speed-up", "placement"))
SHRINK = ((ROUTE, 17), (PLACEMENT, 13), (ROUTE, 13), (PLACEMENT, 9), (VARIANT, 6), (SPEEDUP, 12), (ROUTE, 7))
MOST_CHANGES = 10


def result_text(result: Result) -> str:
    return "".join(line.plain + "\n" for line in result_lines(result))


def result_lines(result: Result) -> Iterator[Text]:
    for group in result.groups:
        yield from _group_lines(result, group)
        yield Text()
    if len(result.groups) > 1:
        yield Text("Summary", "bold")
        shrink = ((0, 28), (2, 17), (0, 12), (2, 12))
        yield from columns(
            [cells.SUMMARY_HEADINGS, *cells.summary(result)], right=(3, 5, 6), shrink=shrink, breaks=" ,_", headings=1
        )
        yield Text()
    if not result.complete:
        yield from paragraph("This run was cut short; what it had measured is kept.", "yellow")
    yield Text(f"Saved in {cells.printable(cells.nearby(result.folder))}", "dim")


def _group_lines(result: Result, group: Group) -> Iterator[Text]:
    if not group.variants:
        yield from paragraph(f"{group.name}: skipped", "bold")
        yield from columns([(rows, note.message) for rows, note in cells.note_lines(result, group)], indent=2)
        return
    yield from paragraph(cells.headline(result, group), "bold")
    yield Text()
    body = cells.table(result, group)
    # A shorter heading often spares a row its second line.
    crowded = (
        sum(max(map(len, column)) + 1 for column in zip(cells.HEADINGS, cells.UNITS, *body, strict=True)) > WIDTH + 1
    )
    headings = ["mem" if crowded and heading == "memory" else heading for heading in cells.HEADINGS]
    yield from columns(
        [headings, cells.UNITS, *body],
        right=[k for k, heading in enumerate(cells.HEADINGS) if heading in cells.NUMERIC],
        shrink=SHRINK,
        breaks=" ,",
        headings=2,
        bold=[k + 2 for k, row in enumerate(body) if int(row[0]) - 1 == group.best],
    )
    yield Text()
    yield from paragraph(group.advice, "bold")
    yield Text()
    yield from paragraph(cells.task_line(group)) if group.task else ()
    for title, checks in cells.check_lines(result, group).items():
        yield from paragraph(title)
        yield from columns([(rows, check.verdict, check.summary) for rows, check in checks], indent=2)
    if changed := cells.changed_lines(result, group, MOST_CHANGES):
        yield Text("Answers that changed from the baseline's")
        yield from columns(changed, indent=2)
    for number, row in cells.rows_of(result, group).items():
        if row.divergence and row.divergence.layers:
            yield from paragraph(f"Error by layer: row {number} against {row.divergence.against}; taller is worse")
            yield Text("  " + cells.curve(row.divergence, WIDTH - 2))
            yield from columns(cells.layer_lines(row.divergence), right=(1, 3), indent=2)
    yield Text("Files and their inputs")
    yield from columns(cells.variant_lines(group), indent=2)
    if notes := cells.note_lines(result, group):
        yield Text("Notes")
        yield from columns([(rows, note.message) for rows, note in notes], indent=2)


def model_lines(model: Model) -> Iterator[Text]:
    yield from paragraph(model.path, "bold")
    facts = [
        ("format", f"{FORMAT_NAMES[model.format]}, {cells.file_size(model.bytes)}"),
        ("precision", model.precision),
        ("parameters", _count(model.parameters)),
        ("MACs", _count(model.macs) + _why_no_macs(model)),
    ]
    if model.signatures:
        facts.append(("signatures", ", ".join(s + " (shown)" * (s == model.signature) for s in model.signatures)))
    if model.stateful:
        facts.append(("state", "kept between calls"))
    if model.compiled_for:
        facts.append(("compiled for", f"an {model.compiled_for}. {COMPILED_FIXES[model.compiled_for]}"))
    yield from columns(facts, indent=2)
    for title, tensors in (("Inputs", model.inputs), ("Outputs", model.outputs)):
        yield Text(title, "bold")
        yield from columns([(t.name, t.dtype, t.shape_text, _details(t)) for t in tensors], indent=2)
    yield Text(f"Operators ({sum(each.count for each in model.operators)})", "bold")
    operators = [
        (
            each.type,
            str(each.count),
            f"{cells.amount(each.macs)} MACs" if each.macs else "",
            f"{each.macs / model.macs:.1%}" if each.macs and model.macs else "",
        )
        for each in model.operators
    ]
    yield from columns(operators, right=(1, 2, 3), indent=2)
    if model.notes:
        yield Text("Notes", "bold")
        yield from columns([(note.message,) for note in model.notes], indent=2)


def _count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def _why_no_macs(model: Model) -> str:
    if model.macs is not None:
        return ""
    if model.compiled_for:
        return ": the compiled part is opaque"
    still_open = any(tensor.shape is None or None in tensor.shape[1:] for tensor in model.inputs)
    hint = "; give them with --shape" if model.format == "onnx" else ""
    return f": input sizes are open{hint}" if still_open else ": some depend on branches, loops or unknown sizes"


def _details(tensor: Tensor) -> str:
    words = []
    if tensor.scale:
        words.append(f"scale {tensor.scale:.5g}, zero point {tensor.zero_point}")
    if tensor.valid_range:
        words.append("values {}..{}".format(*tensor.valid_range))
    if found := tensor.normalization:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (found.mean, found.std))
        words.append(f"pixel mean {mean}, std {std}" + ", BGR" * found.bgr)
    return "; ".join(words)


def health_lines(health: Health) -> Iterator[Text]:
    machine = health.machine
    title = f"edgeproof {health.version}, Python {machine.python}, {machine.system}, {cells.machine(machine)}"
    yield from paragraph(title, "bold")
    yield Text()
    yield from columns([(r.route, r.status, r.runtime or "", r.message) for r in health.routes], indent=2)
    for note in health.notes:
        yield Text()
        yield from paragraph(note.message)
