"""The commands that only read: a model, a run, or two runs."""

from argparse import Namespace

import edgeproof
from edgeproof.cli import output
from edgeproof.errors import Refusal
from edgeproof.render import inspection, terminal
from edgeproof.render.comparison import comparison_lines


def inspect(flags: Namespace) -> int:
    if flags.model.lower().endswith((".log", ".txt")):
        output.show(edgeproof.inspect_log(flags.model), inspection.log_lines, flags.json)
        return 0
    choices = {key: getattr(flags, key) for key in ("shapes", "signature", "target", "device")}
    model = edgeproof.inspect(flags.model, **choices)
    output.show(model, inspection.model_lines, flags.json)
    return 0


def report(flags: Namespace) -> int:
    exported = _exported_format(flags)
    result = edgeproof.report(flags.run, anonymous=flags.anonymous, power_log=flags.power_log)
    if exported:
        output.show_document(edgeproof.export(result, flags.format))
    else:
        output.show(result, terminal.result_lines, flags.json)
    return 0


def compare(flags: Namespace) -> int:
    exported = _exported_format(flags)
    found = edgeproof.compare(flags.old, flags.new, max_slowdown=flags.max_slowdown, drift=flags.drift)
    if exported:
        output.show_document(edgeproof.export(found, flags.format))
    else:
        output.show(found, comparison_lines, flags.json)
    return int(not found.passed)


def _exported_format(flags: Namespace) -> bool:
    if flags.json and flags.format not in ("text", "json"):
        raise Refusal(f"--json does not go with --format {flags.format}.", "Leave one of them out.")
    return bool(flags.format != "text")
