"""The commands, and the parsing of their flags."""

import argparse
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Literal, NoReturn

from edgeproof.errors import Refusal, suggest
from edgeproof.version import __version__

PURPOSE = "Find the fastest way to run a neural network, and prove that the answers are still right."
# The two modules that have a function for a command: one adds its flags, and one carries it out.
CORE = {"flags": "cli.flags", "commands": "cli.commands"}
MICRO = {"flags": "cli.flags", "commands": "cli.micro"}
ACCEL = {"flags": "devices.accel.flags", "commands": "devices.accel.commands"}
DPU = {"flags": "devices.dpu.flags", "commands": "devices.dpu.commands"}
DPU_PLAN = {"flags": "devices.dpu.flags", "commands": "devices.dpu.planner.commands"}
COMMANDS = {
    "demo": (CORE, "run a small bundled model; needs no files and no network"),
    "run": (CORE, "time a model on each runtime, check its answers, and say which to use"),
    "tune": (CORE, "search routes, repairs and precisions, and hand back the best file that passes"),
    "convert": (CORE, "make TFLite, ncnn, OpenVINO or ONNX files, and keep those that match their source"),
    "micro": (MICRO, "measure what single layers cost on each route, with generated networks"),
    "serve": (CORE, "run models from a local app, for those who would rather click"),
    "report": (CORE, "print an earlier run again, or export it"),
    "compare": (CORE, "say what changed between two runs, and fail on a lost pass or a slowdown"),
    "inspect": (CORE, "show a model's inputs, outputs, precision, operators and MACs"),
    "doctor": (CORE, "compute on each route, and say how to get the missing ones"),
    "accel library": (ACCEL, "build the int8 delegate for LiteRT, and print its path"),
    "accel dump": (ACCEL, "write a model's layers as test vectors"),
    "accel replay": (ACCEL, "run test vectors on a back end of the delegate"),
    "accel synth": (ACCEL, "count the engine's LUTs, DSPs and BRAMs with yosys, against a board"),
    "accel sources": (ACCEL, "print the folder of the engine's RTL and Vivado script"),
    "dpu plan": (DPU_PLAN, "rank the DPU configurations that fit a board by their estimated speed"),
    "dpu calibrate": (DPU_PLAN, "correct the plan's estimates by your own times and Vivado reports"),
    "dpu config": (DPU, "write or edit dpu_conf.vh, the link configuration and arch.json"),
    "dpu fingerprint": (DPU, "decode a DPU's fingerprint, or derive it from a file"),
    "dpu check": (DPU, "say whether an .xmodel will run on a DPU, and what differs"),
    "dpu package": (DPU, "validate a build, and write the firmware folder for a Kria board"),
    "dpu load": (DPU, "install and load an app, verify its DPU, and go back if that fails"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if found := re.fullmatch(r"argument (--\S+): invalid (int|float) value: (.*)", message, re.DOTALL):
            flag, kind, value = found.groups()
            raise Refusal(f"{flag} cannot be {value[:80]}.", f"Give a {'whole ' if kind == 'int' else ''}number.")
        raise Refusal(message[0].upper() + message[1:] + ".", f"See `{self.prog} --help`.")


def function_of(command: str, part: Literal["flags", "commands"]) -> Any:
    """Import and return the function that adds a command's flags, or the one that carries it out."""
    return getattr(import_module(f"edgeproof.{COMMANDS[command][0][part]}"), command.split()[-1])


def parser_of(command: str) -> Parser:
    text = COMMANDS[command][1]
    parser = Parser(f"edgeproof {command}", description=text[0].upper() + text[1:] + ".", allow_abbrev=False)
    function_of(command, "flags")(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    return parser


# The first page of help. The hardware designers' commands have a page each.
PAGE = {
    "Start here": ("demo", "run", "tune", "convert", "serve"),
    "Look into a run, a model or this machine": ("report", "compare", "inspect", "doctor"),
    "For hardware designers": ("micro", "accel ...", "dpu ..."),
}
FAMILIES = {
    "accel ...": "try your own int8 accelerator on real models, in lockstep with a reference",
    "dpu ...": "choose, configure, package and load an AMD DPU",
}
EXAMPLES = """Examples:
  edgeproof run model.onnx model_int8.onnx --inputs photos/
  edgeproof tune hf:microsoft/resnet-50 --inputs photos/"""


def overview(family: str = "") -> str:
    texts = {name: text for name, (_, text) in COMMANDS.items()} | FAMILIES
    groups = {"Commands": tuple(name for name in COMMANDS if name.startswith(f"{family} "))} if family else PAGE
    width = 2 + max(len(name) for names in groups.values() for name in names)
    lists = [
        "\n".join([f"{title}:", *(f"  {name:<{width}}{texts[name]}" for name in names)])
        for title, names in groups.items()
    ]
    more = "`edgeproof COMMAND --help` lists a command's flags; --version prints the version."
    return "\n\n".join(
        ["usage: edgeproof COMMAND ...", *([] if family else [PURPOSE]), *lists, *([] if family else [EXAMPLES]), more]
    )


def parse(arguments: Sequence[str]) -> argparse.Namespace | str:
    """Return the command with its flags, or a text to print instead."""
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
    parser = parser_of(name)
    flags, unknown = parser.parse_known_intermixed_args(_with_signed_values_joined(rest))
    if unknown and unknown[0].startswith("-"):
        valid = [flag for action in parser._actions for flag in action.option_strings if flag.startswith("--")]
        flag = unknown[0].partition("=")[0]
        raise Refusal(f"`edgeproof {name}` has no flag {flag}.", suggest(flag, valid, limit=10))
    if unknown:
        parser.error(f"too many arguments: {' '.join(unknown)}")
    flags.command, flags.typed = name, rest
    return flags


def _with_signed_values_joined(words: list[str]) -> list[str]:
    from edgeproof.schema.plan import SETTINGS

    signed = {each.flag for each in SETTINGS.values() if each.signed}
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in signed and word[:1] == "-" and word[1:2].isdigit():
            joined[-1] += "=" + word
        else:
            joined.append(word)
    return joined
