"""The headline of `convert`: which files were kept, and why a format has none."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from edgeproof.analysis.advice import Advice, fault, on_answers
from edgeproof.analysis.completion import awaits_handover
from edgeproof.errors import listing
from edgeproof.schema.record import HandedOver, Record, VariantRecord
from edgeproof.schema.result import Row, Variant


def kept_files(record: Record, variants: Sequence[Variant]) -> dict[str, list[str]] | None:
    """Return the files for each word of --to, or None for a run that is no conversion."""
    for event in record.events:
        if isinstance(event, HandedOver):
            return {word: [variants[k].model for k in kept] for word, kept in event.variants.items()}
    return {word: [] for word in record.header.plan.groups[0].making.to} if awaits_handover(record) else None


def advise_conversion(handed_over: HandedOver, rows: Mapping[int, Row], variants: Sequence[VariantRecord]) -> Advice:
    kept = list(dict.fromkeys(k for each in handed_over.variants.values() for k in each))
    names = [PurePath(variant.path).name for variant in variants]
    verb = "passes against the source, and was" if len(kept) == 1 else "pass against the source, and were"
    sentences = [f"{listing((names[k] for k in kept), 12)} {verb} kept."] if kept else []
    if lacking := [word for word, each in handed_over.variants.items() if not each]:
        sentences.append(f"There is no file for {listing(lacking)}.")
    for _, row in sorted(rows.items()):
        name = PurePath(row.model).name
        if row.status != "ok":
            sentences += [f"{name}: {note.message}" for note in row.notes[:1]]
        elif row.verdict == "pass":
            sentences += on_answers(name, row) if row.variant else []
    for verdict in ("fail", "unchecked"):
        if left := [row for _, row in sorted(rows.items()) if row.status == "ok" and row.verdict == verdict]:
            sentences += _on_rejected(left)
    return Advice(None, [], " ".join(dict.fromkeys([*sentences, *handed_over.remarks])))


def _on_rejected(rows: Sequence[Row]) -> list[str]:
    """Return what is wrong with files of one verdict, and the reason for the first."""
    first, names = rows[0], list(dict.fromkeys(PurePath(row.model).name for row in rows))
    others = f", like {listing(names[1:])}" if names[1:] else ""
    reasons = [check.reason for check in first.checks.made.values() if check.verdict == "fail"]
    sentences = [f"{names[0]} {fault(first)}{others}.", *reasons[:1], *on_answers("It", first)]
    if first.verdict == "fail" and "int8" in (first.placement.precision or ""):
        sentences.append("`edgeproof tune` with --to looks for an int8 file that loses less.")
    return sentences
