"""What each command does with its flags."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial

import edgeproof
from edgeproof.analysis.naming import bare_source
from edgeproof.cli import output
from edgeproof.errors import Refusal
from edgeproof.formats.base import suffixes
from edgeproof.formats.torch import kind_of
from edgeproof.progress import Progress
from edgeproof.render import inspection, terminal
from edgeproof.render.cells import printable
from edgeproof.render.comparison import comparison_lines
from edgeproof.schema.plan import SETTINGS
from edgeproof.schema.result import Result
from edgeproof.schema.store import to_json

# The commands that measure models.


def _reclaim_models(flags: Namespace) -> None:
    """Move back to `flags.models` the models that a flag with several values swallowed, in the order of typing."""
    left = Counter(flags.models)
    greedy = (getattr(flags, name, None) for name, each in SETTINGS.items() if each.count == "several")
    for words in filter(None, greedy):
        left.update(filter(_is_model, words))
        words[:] = [word for word in words if not _is_model(word)]
    flags.models = []
    for word in flags.typed:
        word = word.partition("=")[2] if word.startswith("--") else word
        if left[word]:
            left[word] -= 1
            flags.models.append(word)
    flags.models += left.elements()


def _is_model(word: str) -> bool:
    is_file = bare_source(word).lower().endswith((*suffixes(), ".toml"))
    return is_file or word.startswith("hf:") or kind_of(word) is not None


def tune(flags: Namespace) -> int:
    _reclaim_models(flags)
    if len(flags.models) > 1:
        raise Refusal(f"`tune` takes one model, not {len(flags.models)}.", "To compare files, use `edgeproof run`.")
    known = (*SETTINGS, "goal", "out", "resume", "fix_shapes")
    arguments = {key: value for key, value in vars(flags).items() if key in known}
    return measure(lambda progress: edgeproof.tune(*flags.models, **arguments, progress=progress), flags)


def convert(flags: Namespace) -> int:
    _reclaim_models(flags)
    if len(flags.models) != 1:
        raise Refusal(f"`convert` takes one source, not {len(flags.models)}.", "See `edgeproof convert --help`.")
    arguments = {key: value for key, value in vars(flags).items() if key in (*SETTINGS, "out")}
    return measure(lambda progress: edgeproof.convert(*flags.models, **arguments, progress=progress), flags)


def run(flags: Namespace) -> int:
    _reclaim_models(flags)
    arguments = {
        key: getattr(flags, key) for key in (*SETTINGS, "each", "catalog", "scheduler", "resume", "out", "anonymous")
    }
    return measure(lambda progress: edgeproof.run(*flags.models, **arguments, progress=progress), flags)


def demo(flags: Namespace) -> int:
    return measure(
        lambda progress: edgeproof.demo(
            budget=flags.budget, out=flags.out, anonymous=flags.anonymous, progress=progress
        ),
        flags,
    )


def serve(flags: Namespace) -> int:
    def announce(url: str) -> None:
        document = to_json({"schema": "edgeproof.serve/1", "url": url}).decode()
        output.show_document(document if flags.json else f"Open {url}\nCtrl-C ends the app.\n")

    edgeproof.serve(*flags.files, port=flags.port, out=flags.out, max_upload_mb=flags.max_upload_mb, on_link=announce)
    return 0


def doctor(flags: Namespace) -> int:
    with output.progress() as progress:
        health = edgeproof.doctor(
            on=flags.on, host=flags.host, host_python=flags.host_python, report=flags.report, progress=progress
        )
    output.show(health, terminal.health_lines, flags.json)
    if flags.report and not flags.json:
        print(f"\nWrote {printable(flags.report)}. Names, paths and ids were taken out; read it before you share it.")
    return 0 if any(route.status == "ok" for route in health.routes) else 1


def _show_result(result: Result, flags: Namespace) -> None:
    output.show(result, partial(terminal.result_lines, verbose=getattr(flags, "verbose", False)), flags.json)


def measure(work: Callable[[Progress], Result], flags: Namespace) -> int:
    """Run the work with a progress display, print its result, and return the exit code."""
    try:
        with output.progress() as progress:
            result = work(progress)
    except edgeproof.Interrupted as interrupted:
        _show_result(interrupted.result, flags)
        return 130
    _show_result(result, flags)
    # In a run, a crash costs one row. In a search, it may have cost the winner.
    if result.cut_short or (result.tuning and not result.complete):
        return 1
    if result.tuning and result.tuning.converting and result.best is None:
        return 1
    if result.converted is not None:
        return int(not all(result.converted.values()))
    if getattr(flags, "strict", False):
        return int(any(row.status != "ok" or row.verdict != "pass" for row in result.rows))
    return int(all(row.status != "ok" or row.verdict == "fail" for row in result.rows))


# The commands that only read: a model, a run, or two runs.


def inspect(flags: Namespace) -> int:
    if flags.model.lower().endswith((".log", ".txt")):
        output.show(edgeproof.inspect_log(flags.model), inspection.log_lines, flags.json)
        return 0
    choices = {key: getattr(flags, key) for key in ("shapes", "signature", "target", "device")}
    model = edgeproof.inspect(flags.model, **choices)
    output.show(model, lambda found: inspection.model_lines(found, flags.model), flags.json)
    return 0


def report(flags: Namespace) -> int:
    exported = _exported_format(flags)
    result = edgeproof.report(flags.run, anonymous=flags.anonymous, power_log=flags.power_log)
    if exported:
        output.show_document(edgeproof.export(result, flags.format))
    else:
        _show_result(result, flags)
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
