"""What `inspect` prints."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from edgeproof.checks.placement import counted, describe
from edgeproof.formats.base import format_of
from edgeproof.formats.compiled import target_of
from edgeproof.formats.description import CompilerLog, Model, Refused, Tensor, XirGraph
from edgeproof.render import cells
from edgeproof.render.cells import columns, paragraph
from edgeproof.schema.performance import Estimate

PARTS = {
    "call": "the call",
    "transfer": "transfer",
    "layers": "fixed costs of layers",
    "memory": "memory traffic",
    "compute": "arithmetic",
}


def model_lines(model: Model, source: str = "") -> Iterator[Text]:
    """Describe a model. `source` is what the user typed, which says more than the path of a download in the cache."""
    yield from paragraph(source or model.path, "bold")
    facts = [
        ("format", f"{format_of(model).title}, {cells.file_size(model.bytes)}"),
        ("precision", model.precision),
        ("parameters", _count(model.parameters)),
        ("MACs", _count(model.macs) + _why_no_macs(model) + (" a token, without attention" if model.gguf else "")),
    ]
    if model.signatures:
        facts.append(
            ("signatures", ", ".join(s + (" (shown)" if s == model.signature else "") for s in model.signatures))
        )
    if gguf := model.gguf:
        facts += [
            ("architecture", f"{gguf.architecture}, {_count(gguf.layers)} layers"),
            ("context", f"{_count(gguf.context_length)} tokens"),
            ("tokenizer", gguf.tokenizer or "none"),
            ("tensors", ", ".join(f"{t.count} {t.type} ({cells.file_size(t.bytes)})" for t in gguf.tensor_types)),
        ]
    if model.stateful:
        facts.append(("state", "kept between inferences"))
    if model.compiled_for:
        facts.append(("compiled for", f"an {model.compiled_for}"))
    elif model.xmodel:
        facts.append(("compiled", "no"))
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
    yield from _target_lines(model)
    if model.estimates:
        yield from estimate_lines(model.estimates)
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
    if model.format == "torch":
        return ": they are counted in an export, and not in PyTorch"
    if not model.operators:
        return ": the format hides its operators"
    still_open = any(tensor.shape is None or None in tensor.shape[1:] for tensor in model.inputs)
    hint = "; give them with --shape" if model.format == "onnx" else ""
    return (
        f": input dimensions are dynamic{hint}" if still_open else ": some depend on branches, loops or unknown sizes"
    )


def _details(tensor: Tensor) -> str:
    words = []
    if tensor.fix_point is not None:
        words.append(f"fix point {tensor.fix_point}, scale {tensor.scale:.5g}")
    elif tensor.scale:
        words.append(f"scale {tensor.scale:.5g}, zero point {tensor.zero_point}")
    if tensor.valid_range:
        words.append("values {}..{}".format(*tensor.valid_range))
    if found := tensor.normalization:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (found.mean, found.std))
        words.append(f"pixel mean {mean}, std {std}" + (", BGR" if found.bgr else ""))
    return "; ".join(words)


def _target_lines(model: Model) -> Iterator[Text]:
    if model.placement is None:
        return
    placement, predicted = model.placement, model.placement.evidence == "predicted"
    yield Text(f"{placement.device}, {'predicted from rules' if predicted else 'as compiled'}", "bold")
    yield from columns([(describe(placement, "would take" if predicted else "takes", most_types=100),)], indent=2)
    if (target := target_of(model)) and (facts := target.facts(model)):
        yield from columns(facts, indent=2)
    if model.xmodel and model.xmodel.compiled:
        yield from _subgraph_lines(model.xmodel)
    yield from refused_lines(model.refused)
    if model.compiler_log:
        yield from _logged_operators(model.compiler_log)


def refused_lines(refused: list[Refused]) -> Iterator[Text]:
    if refused:
        yield Text("Left to the CPU", "bold")
    reasons: dict[tuple[str, str], dict[str, int]] = {}
    for each in refused:
        reasons.setdefault((each.reason, each.fix), {})[each.type] = each.count
    for (reason, fix), types in reasons.items():
        yield from columns([(counted(types, 100),)], indent=2)
        yield from columns([("why", reason), ("fix", fix)], indent=4)


def _subgraph_lines(graph: XirGraph) -> Iterator[Text]:
    yield Text(f"Subgraphs ({len(graph.subgraphs)}), in the order of running", "bold")
    several = sum(each.device == "DPU" for each in graph.subgraphs) > 1
    for each in graph.subgraphs:
        yield from columns([(each.device.ljust(4), each.name)], indent=2)
        facts = [("operators", counted(each.operators, 100))]
        if each.device == "DPU" and several:
            facts.append(("workload", f"{each.workload:,} operations, {each.weight_bytes:,} bytes of weights"))
        if each.device == "DPU" and graph.cpu_operators:
            facts += [
                (side, f"{t.name} {t.shape_text}, {_details(t) or t.dtype}")
                for side, tensors in (("input", each.inputs), ("output", each.outputs))
                for t in tensors
            ]
        yield from columns(facts, indent=8)


def _logged_operators(log: CompilerLog) -> Iterator[Text]:
    if log.operators:
        yield Text("The compiler's log", "bold")
        rows = [(each.type, str(each.count), f"{each.status}. {each.fix}".strip()) for each in log.operators]
        yield from columns(rows, right=(1,), indent=2, shrink=((2, 30),))


def log_lines(log: CompilerLog) -> Iterator[Text]:
    yield from paragraph(log.path + (f": Edge TPU compiler {log.compiler}" if log.compiler else ""), "bold")
    yield from columns([(describe(log.placement, "takes", most_types=100),)], indent=2)
    sizes = (
        ("parameters cached on the chip", log.cached_bytes),
        ("parameters streamed per inference", log.streamed_bytes),
    )
    yield from columns([(name, cells.file_size(size)) for name, size in sizes if size is not None], indent=2)
    yield from _logged_operators(log)


def estimate_lines(estimates: Sequence[Estimate]) -> Iterator[Text]:
    yield Text("Estimated time, from the device profile: not measured", "bold")
    table = [("route", "precision", "estimate, ms", "band, ms", "mostly")]
    notes: dict[str, list[str]] = {}
    for each in estimates:
        time = ("over " if each.uncounted else "") + cells.figure(each.ms, 2) if each.ms else cells.NOTHING
        upper = f"-{cells.figure(each.high_ms, 2)}" if each.high_ms else " or more"
        band = cells.figure(each.low_ms, 2) + (upper if each.low_ms else "")
        mostly = PARTS[max(each.parts_ms, key=each.parts_ms.__getitem__)] if each.ms else ""
        table.append((each.route, each.precision, time, band, mostly))
        for note in ([f"Not counted: {counted(each.uncounted, 100)}."] if each.uncounted else []) + each.notes:
            notes.setdefault(note, []).append(each.route)
    yield from columns(table, right=(2, 3), indent=2, headings=1)
    lines = [note if len(on) == len(estimates) else f"{', '.join(on)}: {note}" for note, on in notes.items()]
    lines.append("The band holds 9 in 10 of the profile's own networks. Real models stray further; `run` measures.")
    yield from columns([(line,) for line in lines], indent=2)
