"""The flags of each command, in a function of its name."""

from argparse import ArgumentParser, _ActionsContainer
from typing import Any

from edgeproof.schema.plan import SETTINGS
from edgeproof.schema.setting import Section

# The flags that several commands have: the plan's settings, and those for the output.

TITLES: dict[Section, str] = {
    "hosts": "hosts",
    "inputs": "inputs",
    "variants": "making variants of the baseline",
    "checks": "checks",
    "timing": "timing",
    "loads": "load patterns, each a pass of its own",
}
ACTIONS: dict[str, dict[str, Any]] = {
    "one": {},
    "repeated": {"action": "append"},
    "several": {"action": "extend", "nargs": "+"},
}
PYTORCH = "or from PyTorch: hf:OWNER/REPO, a folder of one, a .pt2 or FILE.py:NAME (the last two run code)"
ONE_HOST = "measure on this board, through ssh"


def settings(parser: _ActionsContainer, *names: str, **own_help: str) -> None:
    """Add the flags of these settings. A keyword names a setting too, with this command's own help for it."""
    for name in (*names, *own_help):
        setting = SETTINGS[name]
        kind = ACTIONS[setting.count] | {"metavar": setting.metavar} if setting.metavar else {"action": "store_true"}
        text = own_help.get(name, setting.help).replace("%", "%%")
        parser.add_argument(setting.flag, dest=name, default=None, help=text, **kind)


def section(parser: ArgumentParser, name: Section, only_tune: bool = False, **own_help: str) -> _ActionsContainer:
    """Add a section's settings under its title, or only those that `tune` takes."""
    group = parser.add_argument_group(TITLES[name]) if name in TITLES else parser
    for key, setting in SETTINGS.items():
        if setting.section == name and (setting.tune or not only_tune):
            settings(group, **{key: own_help.get(key, setting.help)})
    return group


def one_host(parser: ArgumentParser) -> None:
    settings(parser, host=ONE_HOST)
    settings(parser, "host_python")


def strict(parser: ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless every candidate passes")


def verbose(parser: ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="also print every check and note")


def out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder, new or empty (default: a new one in edgeproof-runs)"
    )
    anonymous(parser)


def anonymous(parser: ArgumentParser) -> None:
    text = "leave out host names, paths, device identity, input names and images"
    parser.add_argument("--anonymous", action="store_true", help=text)


# The commands that measure models.


def demo(parser: ArgumentParser) -> None:
    settings(parser, "budget")
    verbose(parser)
    out(parser)


def run(parser: ArgumentParser) -> None:
    parser.usage = "edgeproof run MODEL... | PLAN.toml [--on ROUTE]... [--inputs PATH]... [flags]"
    add = parser.add_argument
    files = ".tflite, .onnx, .ort, .xml, .param, .gguf, a URL or hf:OWNER/REPO/PATH"
    text = f"variants of one model, of which the first is the baseline: {files}; {PYTORCH}"
    add("models", nargs="*", metavar="MODEL", help=text)
    section(parser, "routes")
    add("--each", action="store_true", help="the files, or those in a folder, are unrelated models")
    add("--catalog", action="append", metavar="FILE", help="take each MODEL as an id in this catalog")
    strict(parser)
    verbose(parser)
    out(parser)
    add("--resume", metavar="RUN", help="finish a run that was cut short, and retry its crashed rows")
    hosts = section(parser, "hosts")
    hosts.add_argument("--scheduler", metavar="ADDRESS", help="hand the hosts' jobs to this Dask cluster")
    for name in ("inputs", "variants", "checks", "timing", "loads"):
        section(parser, name)


def tune(parser: ArgumentParser) -> None:
    parser.usage = "edgeproof tune MODEL --inputs PATH... [--goal GOAL] [--budget SECONDS] [flags] | --resume RUN"
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"a .tflite, .onnx, .xml or .gguf file, a URL or hf:OWNER/REPO/PATH; {PYTORCH}",
    )
    add("--goal", metavar="GOAL", help="latency (default), throughput or size")
    section(parser, "routes")
    add(
        "--out",
        metavar="DIR",
        help="a new or empty folder for the winner and its report (default: a new one in edgeproof-runs)",
    )
    add("--resume", metavar="RUN", help="finish a search that was cut short, crashed or ran out of time")
    verbose(parser)
    add("--fix-shapes", action="store_true", help="allow a winner that takes only the samples' shape")
    own_help = {
        "budget": "for the search and the confirmation (default: chosen from the model's cost)",
        "threads": "the thread counts to try (default: 1, 2, 4 and so on, up to the cores)",
        "precision": "the ones to try (default: those that may gain); repaired alone tries none",
        "host": ONE_HOST,
    }
    for name in TITLES:
        section(parser, name, True, **own_help)


def convert(parser: ArgumentParser) -> None:
    parser.usage = "edgeproof convert SOURCE --to FORMATS [--inputs PATH...] [--out DIR] [flags]"
    add = parser.add_argument
    add("models", nargs="*", metavar="SOURCE", help=f"an .onnx file, a URL or hf:OWNER/REPO/PATH; {PYTORCH}")
    add(
        "--out",
        metavar="DIR",
        help="a new or empty folder for the files and their report (default: a new one in edgeproof-runs)",
    )
    verbose(parser)
    settings(parser, on="a route to prove the files on; may be repeated (default: each format's own runtime)")
    settings(parser, threads="for the checks (default: 1)")
    settings(parser, "timeout")
    for name in ("variants", "inputs", "checks"):
        section(parser, name, True)


def doctor(parser: ArgumentParser) -> None:
    settings(
        parser, on="a route, such as litert:cpu or ort:cpu,threads=2; may be repeated (default: all that need no setup)"
    )
    one_host(parser)
    parser.add_argument("--report", metavar="FILE", help="also write an anonymous file for a bug report (JSON)")


def serve(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="models, catalogs, inputs or folders of them, for the page to offer")
    add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: a free one)")
    add("--out", default="edgeproof-runs", metavar="DIR", help="where runs and uploads go (default: edgeproof-runs)")
    add("--max-upload-mb", type=int, default=2000, metavar="N", help="for one file (default: 2000)")


# `edgeproof micro`.


def micro(parser: ArgumentParser) -> None:
    parser.usage = "edgeproof micro [--on ROUTE]... [--only WORDS] [--thorough] [flags]"
    settings(parser, "on")
    one_host(parser)
    out(parser)
    strict(parser)
    add = parser.add_argument_group("networks").add_argument
    add("--only", action="append", metavar="WORDS", help="names, kinds or suites, such as study or dense,'*conv2d'")
    add("--skip", action="append", metavar="WORDS", help="the same, to leave out")
    add("--depth", action="append", metavar="LIST", help="of 1,3,8 (default: all)")
    add("--precision", action="append", metavar="LIST", help="of fp32,int8 (default: both)")
    add("--format", action="append", metavar="LIST", help="of tflite,onnx (default: one that the route reads)")
    add("--list", action="store_true", help="print the networks, and measure nothing")
    add("--export", metavar="DIR", help="write the networks' files, and measure nothing")
    add("--compiled", metavar="DIR", help="an exported folder, after edgetpu_compiler has run on it elsewhere")
    add("--measured", metavar="FILE.csv", help="fit a device profile to times from elsewhere, and measure nothing")
    timing = parser.add_argument_group("timing")
    add = timing.add_argument
    add("--thorough", action="store_true", help="the full method of `run` in place of a survey; far slower")
    settings(timing, "threads")
    add("--rounds", metavar="N", help="load each network afresh this many times, and write each inference to CSV files")
    add("--runs", metavar="N", help="the inferences of a round, with its first (default: 64); 0 only checks")
    settings(timing, "timeout")


# The commands that only read: a model, a run, or two runs.


def inspect(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a file or source that `run` takes, or an Edge TPU compiler's log"
    )
    parser.add_argument(
        "--for", dest="target", metavar="TARGET", help="predict what this device would take: edgetpu, accel or dpu"
    )
    parser.add_argument(
        "--device", metavar="PROFILE", help="estimate its time from the folder or profile of a `micro` run"
    )
    settings(parser, "shapes", "signature")


def report(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    text = (
        "text (default), json, html, markdown, csv (a line per row), calls (CSV, a line per inference), "
        "single or avg (CSV in seconds, by round) or trace (for Perfetto)"
    )
    parser.add_argument("--format", default="text", metavar="FORMAT", help=text)
    parser.add_argument("--power-log", metavar="FILE.csv", help="add an outside meter's log to a run with --energy")
    verbose(parser)
    anonymous(parser)


def compare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="the folder of the earlier run, or its result as JSON")
    add("new", metavar="NEW", help="the same, of the run in question")
    add("--max-slowdown", metavar="PERCENT", help="exit with 1 if a row is shown to be slower by more (default: 5%%)")
    add("--drift", metavar="PERCENT", help="the least drift between two runs to allow for (default: 5%%)")
    add("--format", default="text", metavar="FORMAT", help="text (default), json, markdown or junit")
