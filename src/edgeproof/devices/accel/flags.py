"""The flags of `edgeproof accel`."""

from argparse import ArgumentParser

from edgeproof.cli import flags
from edgeproof.devices.dpu.flags import BOARDS
from edgeproof.schema.plan import PREPROCESSING


def library(parser: ArgumentParser) -> None:
    parser.add_argument("--cc", metavar="COMMAND", help="a compiler for another machine, such as aarch64-linux-gnu-gcc")
    parser.add_argument("--fpga", action="store_true", help="the engine's driver for a board, as the option `backend`")
    parser.add_argument("--header", action="store_true", help="print the path of the header for your own back end")


def dump(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a quantized .tflite file")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--layers", metavar="NUMBERS", help="such as 0-3,7, counted among the delegated layers")
    add("--kinds", metavar="NAMES", help="all, or such as ADD,MEAN (default: the convolutions and dense layers)")
    add("--format", default="npz", metavar="FORMAT", help="npz (default), hex (for $readmemh) or tdump (tfacc's)")
    add("--rounding", metavar="RULE", help="reference (default), double, single, float or truncate16 (tdump's)")
    add("--samples", type=int, default=1, metavar="N", help="how many of the samples to write (default: the first)")
    flags.settings(parser.add_argument_group("inputs"), "inputs", *PREPROCESSING)


def replay(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=".npz or tdump files, or folders of them")
    add("--on", default="accel:exact", metavar="ROUTE", help="the back end (default: accel:exact)")
    add("--timeout", default=120, metavar="SECONDS", help="for one layer (default: 120)")
    add("--waveform", metavar="FILE.vcd", help="write the signals of one layer on accel:rtl")


def synth(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, metavar="BOARD", help=BOARDS)
    add("--macs", type=int, metavar="N", help="64, 128 or 256 (default)")
    add("--rtl", metavar="DIR", help="your own design, whose top module is `engine`")


def sources(parser: ArgumentParser) -> None:
    """Add nothing: `accel sources` has no flags of its own."""
