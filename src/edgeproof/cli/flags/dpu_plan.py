"""The flags of `edgeproof dpu plan` and `calibrate`."""

from argparse import ArgumentParser

from edgeproof.cli.flags.dpu import BOARDS, SIZES


def _shared(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, metavar="BOARD", help=BOARDS)
    add("--shape", action="append", dest="shapes", metavar="NAME=SIZES", help="open sizes, such as x=1x3x224x224")
    add("--softmax", action="store_true", help="with the softmax core")


def plan(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help=".onnx, .tflite or .xmodel; several run in turn on each frame")
    _shared(parser)
    add("--goal", default="latency", metavar="GOAL", help="rank by latency (default) or throughput")
    add("--reserve", action="append", metavar="KIND=N", help="for your own logic, such as lut=20000,bram=10%%")
    add("--vitis-ai", metavar="RELEASE", help="2.5 or 3.0 (default)")
    add("--calibration", metavar="FILE", help="what `dpu calibrate` wrote")
    add("--plot", metavar="FILE.svg", help="also draw speed against LUTs")
    add("--all", action="store_true", dest="everything", help="list every option, clock and layer")
    add = parser.add_argument_group("narrowing; each takes a list, such as 1,2").add_argument
    add("--arch", action="append", metavar="SIZE", help=SIZES)
    add("--cores", action="append", metavar="N", help="1 to 4")
    add("--mhz", action="append", metavar="MHZ", help="default: 150, 200, 250 and the board's 300")
    add("--ram-usage", action="append", metavar="low|high", help="high has half as many image banks again")
    add("--dsp-usage", action="append", metavar="low|high", help="low accumulates in LUTs")
    add("--alu", action="append", metavar="N", help="the ALU's width: 1, 2, 4 or 8")
    add("--uram-banks", metavar="IMG,WGT,BIAS", help="a core's banks in URAM (default: the split that fits best)")


def calibrate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _shared(parser)
    add("--measured", metavar="FILE.csv", help="your times: model, arch, cores, mhz, and latency_ms or fps")
    add("--report", metavar="FILE.rpt", help="Vivado's utilization report of a whole design")
    add("--out", required=True, metavar="FILE.json", help="for `dpu plan --calibration`")
    add = parser.add_argument_group("the DPU in the report, and in measurements without such a column").add_argument
    add("--arch", metavar="SIZE", help="such as B4096")
    add("--cores", metavar="N", help="default: 1")
    add("--mhz", metavar="MHZ", help="the main clock")
    add("--ram-usage", metavar="low|high", help="default: low")
    add("--dsp-usage", metavar="low|high", help="default: high")
    add("--alu", metavar="N", help="default: half the pixel parallelism")
