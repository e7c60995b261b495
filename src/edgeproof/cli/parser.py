"""The commands' flags. It imports only the standard library, which is what makes --help quick."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

from edgeproof.cli.compare_flags import compare_flags
from edgeproof.cli.dpu_flags import DPU_COMMANDS
from edgeproof.cli.dpu_plan_flags import PLANNER_COMMANDS
from edgeproof.cli.host_flags import host_flags
from edgeproof.cli.micro_flags import micro_flags
from edgeproof.errors import Refusal, suggest
from edgeproof.version import __version__

PURPOSE = "Find the fastest way to run a neural network, and prove that the answers are still right."
# Their values may start with a minus sign, as in -1..1.
SIGNED_FLAGS = ("--normalize", "--mean", "--roi")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(message[0].upper() + message[1:] + ".", f"See `{self.prog} --help`.")


Add = Callable[..., object]


def _on(add: Add, default: str) -> None:
    text = f"a route, such as litert:cpu or ort:cpu,threads=2; may be repeated (default: {default})"
    add("--on", action="append", metavar="ROUTE", help=text)


def _model_choices(add: Add) -> None:
    add("--shape", action="append", dest="shapes", metavar="NAME=SIZES", help="open sizes, such as x=1x3x224x224")
    add("--signature", metavar="NAME", help="the TFLite signature to use")


def _budget(add: Add) -> None:
    add("--budget", metavar="SECONDS", help="the time for timing; checks are never cut short")


def _out(add: Add) -> None:
    add("--out", metavar="DIR", help="the run's folder (default: a new one in edgeproof-runs)")
    _anonymous(add)


def _anonymous(add: Add) -> None:
    add(
        "--anonymous",
        action="store_true",
        help="leave out host names, paths, device identity, input names and pictures",
    )


def _several(add: Add, flag: str, metavar: str, text: str) -> None:
    add(flag, action="extend", nargs="+", metavar=metavar, help=text)


def _demo(parser: Parser) -> None:
    _budget(parser.add_argument)
    _out(parser.add_argument)


def _run(parser: Parser) -> None:
    parser.usage = "edgeproof run MODEL... | PLAN.toml [--on ROUTE]... [--inputs PATH]... [flags]"
    add = parser.add_argument
    text = "variants of one model (.tflite, .onnx, .xml, a URL or hf:OWNER/REPO/PATH); the first is the baseline"
    add("models", nargs="*", metavar="MODEL", help=text)
    _on(add, "the tuned CPU routes and the real accelerators")
    add("--each", action="store_true", help="the files, or those in a folder, are unrelated models")
    add("--catalog", action="append", default=[], metavar="FILE", help="take each MODEL as an id in this catalog")
    add("--strict", action="store_true", help="exit with 1 unless every candidate passes")
    _out(add)
    add("--resume", metavar="RUN", help="finish a run that was cut short")
    host_flags(add := parser.add_argument_group("hosts").add_argument, several=True)
    add("--scheduler", metavar="ADDRESS", help="hand the hosts' jobs to this Dask cluster")
    _input_flags(add := parser.add_argument_group("inputs").add_argument)
    add("--samples", metavar="PORTION", help="use only some of the samples: 1/4 is the first of four portions")
    add("--save-inputs", metavar="PATH", help="write the prepared tensors: to a .npz file, or raw into a folder")
    add = parser.add_argument_group("making variants of the baseline").add_argument
    _precision_flags(add, "such as fp16,int8,int8-dynamic,int8-7bit or repaired; int8:backbone converts a part")
    _check_flags(add := parser.add_argument_group("checks").add_argument)
    add("--locate", action="store_true", default=None, help="find the layer at which a failing candidate diverges")
    add = parser.add_argument_group("timing").add_argument
    _several(add, "--threads", "N", "thread counts to sweep, such as 1,2 (default: 1)")
    _budget(add)
    add("--runs", metavar="N", help="time exactly this many calls a candidate; 0 only checks")
    add("--warmup", metavar="N", help="warm up each process with exactly this many calls")
    add("--profile", action="store_true", default=None, help="also time each operator, in a pass of its own")
    add("--timeout", metavar="SECONDS", help="for a load or a call (default: 120)")
    add = parser.add_argument_group("load patterns, each a pass of its own").add_argument
    add("--streams", action="append", metavar="N", help="calls under way at once, such as 1,2,4")
    add("--batch", action="append", metavar="N", help="sizes for an open batch, such as 1,4,16")
    add("--rate", action="append", metavar="FPS", help="feed frames like a camera, and count missed deadlines")
    add("--sustain", metavar="SECONDS", help="watch latency, temperature, clock and memory for this long")
    add("--energy", action="store_true", default=None, help="energy a call, net of idle, by the host's own meter")
    add("--power-log", metavar="FILE.csv", help="the same by an outside meter, which logs to this file meanwhile")
    add("--duration", metavar="SECONDS", help="of each of these passes but --sustain (default: 3; energy longer)")


def _tune(parser: Parser) -> None:
    parser.usage = "edgeproof tune MODEL --inputs PATH... [--goal GOAL] [--budget SECONDS] [flags]"
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="a .tflite, .onnx or .xml file, a URL or hf:OWNER/REPO/PATH")
    add("--goal", default="latency", metavar="GOAL", help="latency (default), throughput or size")
    add("--budget", default=120, metavar="SECONDS", help="for the search and the confirmation (default: 120)")
    _on(add, "the tuned CPU routes and the real accelerators")
    _several(add, "--threads", "N", "the thread counts to try (default: 1, 2, 4 and so on, up to the cores)")
    host_flags(add, several=False)
    _precision_flags(add, "the ones to try (default: int8,int8-dynamic,fp16); repaired alone tries none")
    add("--timeout", metavar="SECONDS", help="for a load or a call (default: 120)")
    add("--out", metavar="DIR", help="the folder for the winner and its report (default: a new one in edgeproof-runs)")
    _input_flags(parser.add_argument_group("inputs").add_argument)
    _check_flags(parser.add_argument_group("checks").add_argument)


def _precision_flags(add: Add, text: str) -> None:
    add("--precision", action="append", metavar="LIST", help=text)
    _several(add, "--calibration", "PATH", "samples to calibrate int8 on (default: a fifth of the inputs, set aside)")
    add("--calibrate-generated", action="store_true", default=None, help="allow calibrating on generated data")


def _input_flags(add: Add) -> None:
    _several(add, "--inputs", "PATH", "pictures, videos, arrays, sound, text, or folders; NAME=PATH feeds one input")
    _model_choices(add)
    add("--normalize", metavar="KIND", help="pixel values: unit (0..1), signed (-1..1), raw (0..255) or imagenet")
    _several(add, "--mean", "X", "subtracted from each pixel: one number, or one a channel")
    _several(add, "--std", "X", "divides each pixel, after the mean")
    add("--bgr", action="store_true", default=None, help="feed the channels as blue, green, red")
    add("--resize", metavar="MODE", help="stretch (default), crop or letterbox")
    add("--roi", metavar="X,Y,W,H", help="a region in percent, widened to the model's proportions")
    add("--frames", metavar="N|POSITIONS", help="of each video: a count (default: 16), or such as 20%%,50%% or 1.5s,3s")
    add("--sample-rate", metavar="HZ", help="resample sound to this rate")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json for text (default: the one beside the model)")
    add("--preprocess", metavar="FILE.py:NAME", help="your function from a picture or a file to the input")
    add("--seed", metavar="N", help="for generated data and the order of rounds")


def _check_flags(add: Add) -> None:
    tasks = "classification, detection, keypoints, segmentation, embedding, image or tensor (default: guessed)"
    add("--task", metavar="KIND", help=tasks)
    add("--limit", action="append", dest="limits", metavar="NAME=VALUE", help="such as top1=0.98; may be repeated")
    add("--labels", metavar="PATH", help="true classes: a CSV, text or .npy file, or a folder with one for each class")
    add("--label-names", metavar="FILE", help="the classes' names, one a line")
    _several(add, "--expected", "PATH", "outputs to use as the reference: .npz, .npy or test_data_set folders")
    add("--require-offload", action="store_true", default=None, help="fail a candidate that leaves work to the CPU")
    add("--metric", metavar="FILE.py:NAME", help="your function from (reference, output) to a number")
    add("--outputs", action="append", metavar="NAME", help="an output that the task reads; may be repeated")
    add("--joints", action="append", metavar="NAME=FIRST-LAST", help="a group of keypoints; may be repeated")
    add("--columns", metavar="NAMES", help="what a keypoint's numbers are, such as y,x,score")
    add("--depth-scale", metavar="X", help="what a keypoint's depth is multiplied by, to give metres")


def _report(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    text = (
        "text (default), json, html, markdown, csv (a line a row), calls (CSV, a line a call), "
        "single or avg (CSV in seconds, by round) or trace (for Perfetto)"
    )
    parser.add_argument("--format", default="text", metavar="FORMAT", help=text)
    parser.add_argument("--power-log", metavar="FILE.csv", help="add an outside meter's log to a run with --energy")
    _anonymous(parser.add_argument)


def _inspect(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .tflite, .onnx, .xml or .xmodel file, or an Edge TPU log")
    parser.add_argument(
        "--for", dest="target", metavar="TARGET", help="predict what this device would take: edgetpu, accel or dpu"
    )
    parser.add_argument(
        "--device", metavar="PROFILE", help="estimate its time from the folder or profile of a `micro` run"
    )
    _model_choices(parser.add_argument)


def _doctor(parser: Parser) -> None:
    _on(parser.add_argument, "all")
    host_flags(parser.add_argument, several=False)


def _serve(parser: Parser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="models, catalogs, inputs or folders of them, for the page to offer")
    add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: a free one)")
    add("--runs", default="edgeproof-runs", metavar="DIR", help="where runs and uploads go (default: edgeproof-runs)")
    add("--max-upload-mb", type=int, default=2000, metavar="N", help="for one file (default: 2000)")


def _accel_library(parser: Parser) -> None:
    parser.add_argument("--cc", metavar="COMMAND", help="a compiler for another machine, such as aarch64-linux-gnu-gcc")
    parser.add_argument("--fpga", action="store_true", help="the engine's driver for a board, as the option `backend`")
    parser.add_argument("--header", action="store_true", help="print the path of the header for your own back end")


def _accel_dump(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a quantized .tflite file")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--layers", metavar="NUMBERS", help="such as 0-3,7, counted among the delegated layers (default: all)")
    add("--format", default="npz", metavar="FORMAT", help="npz (default), hex (for $readmemh) or tdump (tfacc's)")
    add("--rounding", metavar="RULE", help="reference (default), double, single, float or truncate16 (tdump's)")
    add("--samples", type=int, default=1, metavar="N", help="how many of the samples to write (default: the first)")
    _input_flags(parser.add_argument_group("inputs").add_argument)


def _accel_replay(parser: Parser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=".npz or tdump files, or folders of them")
    add("--on", default="accel:exact", metavar="ROUTE", help="the back end (default: accel:exact)")
    add("--timeout", default=120, metavar="SECONDS", help="for one layer (default: 120)")
    add("--waveform", metavar="FILE.vcd", help="write the signals of one layer on accel:rtl")


def _accel_synth(parser: Parser) -> None:
    add = parser.add_argument
    add("--board", required=True, metavar="BOARD", help="ultra96v2 or kv260")
    add("--macs", type=int, metavar="N", help="64, 128 or 256 (default)")
    add("--rtl", metavar="DIR", help="your own design, whose top module is `engine`")


COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "demo": ("run a small bundled model; needs no files and no network", _demo),
    "run": ("time a model on each runtime, check its answers, and say which to use", _run),
    "tune": ("search routes, repairs and precisions, and hand back the best file that passes", _tune),
    "micro": ("measure what single layers cost on each route, with generated networks", micro_flags),
    "serve": ("the same in a local app, for those who would rather click", _serve),
    "report": ("print an earlier run again, or export it", _report),
    "compare": ("say what changed between two runs, and fail on a lost pass or a slowdown", compare_flags),
    "inspect": ("show a model's inputs, outputs, precision, operators and MACs", _inspect),
    "doctor": ("compute on each route, and say how to get the missing ones", _doctor),
    "accel library": ("build the int8 delegate for LiteRT, and print its path", _accel_library),
    "accel dump": ("write a model's layers as test vectors", _accel_dump),
    "accel replay": ("run test vectors on a back end of the delegate", _accel_replay),
    "accel synth": ("count the engine's LUTs, DSPs and BRAMs with yosys, against a board", _accel_synth),
    "accel sources": ("print the folder of the engine's RTL and Vivado script", lambda parser: None),
    **PLANNER_COMMANDS,
    **DPU_COMMANDS,
}


def overview(family: str = "") -> str:
    commands = "\n".join(f"  {name:<17}{text}" for name, (text, _) in COMMANDS.items() if name.startswith(family))
    return (
        f"usage: edgeproof COMMAND ...\n\n{PURPOSE}\n\ncommands:\n{commands}\n\n"
        "`edgeproof COMMAND --help` lists a command's flags; --version prints the version."
    )


def parse(arguments: Sequence[str]) -> argparse.Namespace | str:
    """A command with its flags, or a text to print instead."""
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "help"):
        return overview()
    if name == "--version":
        return f"edgeproof {__version__}"
    if any(command.startswith(f"{name} ") for command in COMMANDS):
        if not rest or rest[0] in ("-h", "--help"):
            return overview(name)
        name = f"{name} {rest.pop(0)}"
    if name not in COMMANDS:
        fix = (
            f"To measure it: edgeproof run {name}"
            if "." in name and not name.startswith(("accel ", "dpu "))
            else suggest(name, COMMANDS)
        )
        raise Refusal(f"There is no command {name!r}.", fix)
    text, add_flags = COMMANDS[name]
    parser = Parser(f"edgeproof {name}", description=text[0].upper() + text[1:] + ".", allow_abbrev=False)
    add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    flags, unknown = parser.parse_known_intermixed_args(_with_signed_values_joined(rest))
    if unknown and unknown[0].startswith("-"):
        valid = [flag for action in parser._actions for flag in action.option_strings if flag.startswith("--")]
        flag = unknown[0].partition("=")[0]
        raise Refusal(f"`edgeproof {name}` has no flag {flag}.", suggest(flag, valid, limit=10))
    if unknown:
        parser.error(f"too many arguments: {' '.join(unknown)}")
    flags.command = name
    return flags


def _with_signed_values_joined(words: list[str]) -> list[str]:
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in SIGNED_FLAGS and word[:1] == "-" and word[1:2].isdigit():
            joined[-1] += "=" + word
        else:
            joined.append(word)
    return joined
