"""The commands' flags. It imports only the standard library, which is what makes --help quick."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

from edgeproof.errors import Refusal, suggest
from edgeproof.version import __version__

PURPOSE = "Find the fastest way to run a neural network, and prove that the answers are still right."
# Their values may start with a minus sign, as in -1..1.
SIGNED_FLAGS = ("--normalize", "--mean")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(message[0].upper() + message[1:] + ".", f"See `{self.prog} --help`.")


def _on(parser: Parser, default: str) -> None:
    text = f"a route, such as litert:cpu or ort:cpu,threads=2; may be repeated (default: {default})"
    parser.add_argument("--on", action="append", default=[], metavar="ROUTE", help=text)


def _model_choices(add: Callable[..., object]) -> None:
    add("--shape", action="append", default=[], metavar="NAME=SIZES", help="open sizes, such as x=1x3x224x224")
    add("--signature", metavar="NAME", help="the TFLite signature to use")


def _budget(add: Callable[..., object]) -> None:
    add("--budget", type=float, metavar="SECONDS", help="the time for timing; checks are never cut short")


def _out(parser: Parser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one in edgeproof-runs)")


def _demo(parser: Parser) -> None:
    _budget(parser.add_argument)
    _out(parser)


def _run(parser: Parser) -> None:
    text = "variants of one model (.tflite, .onnx, .xml); the first is the baseline"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=text)
    _on(parser, "every tuned route that reads the file")
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless every candidate passes")
    _out(parser)

    add = parser.add_argument_group("inputs").add_argument

    def several(flag: str, metavar: str, text: str) -> None:
        add(flag, action="extend", nargs="+", default=[], metavar=metavar, help=text)

    several("--inputs", "PATH", "pictures, .npy or .npz files, or folders; NAME=PATH feeds one input")
    _model_choices(add)
    add("--normalize", metavar="KIND", help="pixel values: unit (0..1), signed (-1..1), raw (0..255) or imagenet")
    several("--mean", "X", "subtracted from each pixel: one number, or one a channel")
    several("--std", "X", "divides each pixel, after the mean")
    add("--bgr", action="store_true", help="feed the channels as blue, green, red")
    add("--seed", type=int, default=0, metavar="N", help="for generated data and the order of rounds")

    add = parser.add_argument_group("timing").add_argument
    several("--threads", "N", "thread counts to sweep, such as 1,2 (default: 1)")
    _budget(add)
    add("--runs", type=int, metavar="N", help="time exactly this many calls a candidate")
    add("--warmup", type=int, metavar="N", help="warm up each process with exactly this many calls")
    add("--timeout", type=float, default=120.0, metavar="SECONDS", help="for a load or a call (default: 120)")


def _report(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    text = "text (default), json, markdown, csv (a line a row) or calls (CSV, a line a call)"
    parser.add_argument("--format", default="text", metavar="FORMAT", help=text)


def _inspect(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .tflite, .onnx or .xml file")
    _model_choices(parser.add_argument)


COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "demo": ("run a small bundled model; needs no files and no network", _demo),
    "run": ("time a model on each runtime, check its answers, and say which to use", _run),
    "report": ("print an earlier run again, or export it", _report),
    "inspect": ("show a model's inputs, outputs, precision, operators and MACs", _inspect),
    "doctor": ("compute on each route, and say how to get the missing ones", lambda parser: _on(parser, "all")),
}


def overview() -> str:
    commands = "\n".join(f"  {name:<9}{text}" for name, (text, _) in COMMANDS.items())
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
    if name not in COMMANDS:
        fix = f"To measure it: edgeproof run {name}" if "." in name else suggest(name, COMMANDS)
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
