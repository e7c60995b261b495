"""`edgeproof compare`: flags in, output and an exit code out."""

from argparse import Namespace

from edgeproof.api import compare as api
from edgeproof.cli import output
from edgeproof.render.comparison import comparison_lines


def compare(flags: Namespace) -> int:
    found = api.compare(flags.old, flags.new, max_slowdown=flags.max_slowdown, drift=flags.drift)
    if flags.json or flags.format == "text":
        output.show(found, comparison_lines, flags.json)
    else:
        output.show_document(api.export_comparison(found, flags.format))
    return int(not found.passed)
