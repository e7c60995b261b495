"""The flags of `edgeproof dpu`."""

from argparse import ArgumentParser, BooleanOptionalAction

# The flags of the `edgeproof dpu` commands that lead from a configuration to a running board.

SOURCES = "dpu_conf.vh, arch.json, an .xmodel, or the saved output of `xdputil query` or `show_dpu`"
BOARDS = "kv260, kr260, ultra96v2, zcu104, zcu102 or a board file"
SIZES = "B512, B800, B1024, B1152, B1600, B2304, B3136 or B4096"
HOST = "[USER@]NAME[:PORT]"


def _release(parser: ArgumentParser) -> None:
    text = "2.5 or 3.0, where a DPU is given by a name, which has a different fingerprint in each"
    parser.add_argument("--vitis-ai", metavar="RELEASE", help=text)


def config(parser: ArgumentParser) -> None:
    parser.epilog = "Files that exist are edited in place, and what no flag names keeps its value."
    add = parser.add_argument
    add("--board", metavar="BOARD", help=BOARDS)
    add("--arch", metavar="SIZE", help=SIZES)
    add("--cores", type=int, metavar="N", help="1 (default) to 4")
    add("--mhz", type=float, metavar="MHZ", help="the main clock; the second runs twice as fast (default: 300)")
    add("--ram-usage", metavar="low|high", help="high has half as many image banks again (default: low)")
    add("--dsp-usage", metavar="low|high", help="low accumulates in LUTs (default: high)")
    add("--alu", type=int, metavar="N", help="the ALU's width: 1, 2, 4 or 8 (default: half the pixel parallelism)")
    add("--uram-banks", metavar="IMG,WGT,BIAS", help="a core's banks in URAM (default: a split that fits the board)")
    add("--softmax", action=BooleanOptionalAction, help="with the softmax core (default: without)")
    add("--vitis-ai", metavar="RELEASE", help="2.5 or 3.0 (default)")
    add("--out", default=".", metavar="DIR", help="the folder of dpu_conf.vh, such as prj/Vitis (default: this one)")
    add("--link", metavar="FILE", help="the v++ link configuration (default: the one found in DIR, or prj_config)")


def fingerprint(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="VALUE|FILE", help=f"a number such as 0x101000056010407, {SOURCES}")
    _release(parser)


def check(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.xmodel", help="a compiled model")
    add("--against", metavar="VALUE|FILE", help=f"the DPU: a fingerprint, {SOURCES}")
    add("--host", metavar=HOST, help="ask this board, through ssh (default: this machine)")
    _release(parser)


def package(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="the overlay (.dtbo), with the .xclbin, the bitstream or both")
    add("--name", metavar="NAME", help="default: the name of --out, or else of the bitstream that the overlay asks for")
    add("--out", metavar="DIR", help="the firmware folder, new or empty (default: NAME)")
    add("--layout", default="amd", metavar="LAYOUT", help="amd (default), or three-file: the xclbin as NAME.bit.bin")
    add("--board", metavar="BOARD", help="refuse a bitstream for another board's FPGA")
    add(
        "--expect", metavar="VALUE|FILE", help="the fingerprint for `dpu load` to verify, such as the build's arch.json"
    )
    _release(parser)


def load(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("app", metavar="APP", help="a firmware folder to install, or the name of an app that the board has")
    add("--host", metavar=HOST, help="the board, through ssh (default: this machine)")
    add("--name", metavar="NAME", help="install the folder under this name (default: its own)")
    add("--expect", metavar="VALUE|FILE", help="the fingerprint to verify (default: that of the folder's arch.json)")
    add("--cores", type=int, metavar="N", help="the number of cores to verify (default: that of the folder's xclbin)")
    add("--firmware-dir", metavar="DIR", help="where the board keeps its apps (default: /lib/firmware/xilinx)")
    add("--dry-run", action="store_true", help="print the steps, and change nothing")
    _release(parser)


# The flags of `edgeproof dpu plan` and `calibrate`.


def _shared(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, metavar="BOARD", help=BOARDS)
    add(
        "--shape",
        action="append",
        dest="shapes",
        metavar="NAME=SIZES",
        help="dynamic dimensions, such as x=1x3x224x224",
    )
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
