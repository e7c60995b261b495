"""Stands for xmutil, xdputil and show_dpu on a Kria board, by the name that it is called under.

The words and exit codes are those of dfx-mgr 2022.2 or, with "release": 2024, 2024.2. The board is a folder: its
board.json holds the state, and a bitstream says what DPU it is in a line such as DPU=0x101000056010407*2.
"""

import json
import os
import re
import sys
from pathlib import Path

HOME = Path(sys.argv[0]).resolve().parents[1]
FIRMWARE = HOME / "firmware"
state = json.loads((HOME / "board.json").read_text())
root = "DOUBLE_ROOT" in os.environ
recent = state.get("release") == 2024


def change(**changes):
    (HOME / "board.json").write_text(json.dumps(state | changes))


def bitstream(app):
    return b"".join(path.read_bytes() for path in (FIRMWARE / app).glob("*.bin"))


def listapps():
    apps = sorted(path.parent.name for path in FIRMWARE.glob("*/shell.json"))
    if recent:
        line, active = "%30s%12s%24s%7s%12s%20s%16s", f"0->{state.get('handle', 0)},"
        print(line % ("Accelerator", "Accel_type", "Base", "Pid", "Base_type", "#slots(RPU+PL+AIE)", "slot->handle"))
    else:
        line, active = "%32s%20s%32s%20s%20s%20s", "0,"
        print(line % ("Accelerator", "Accel_type", "Base", "Base_type", "#slots(PL+AIE)", "Active_slot"), end="\n\n")
    for app in apps:
        middle = ("id_ok", "XRT_FLAT", "(0+0+0)") if recent else ("XRT_FLAT", "(0+0)")
        print(line % (app, "XRT_FLAT", app, *middle, active if app == state["active"] else "-1"))


def failed(answer):
    print(answer)
    if recent:
        sys.exit("subprocess.CalledProcessError: Command 'dfx-mgr-client' returned non-zero exit status 255.")


def loadapp(app):
    if state["active"] or app in state.get("broken", []) or not bitstream(app) or b"BROKEN" in bitstream(app):
        return failed(f"{app}: {'Load' if recent else 'load'} Error: -1")
    xclbins = [str(path) for path in (FIRMWARE / app).glob("*.xclbin")]
    change(active=app, handle=0, vart_conf=xclbins[0] if xclbins else state["vart_conf"])
    return print(f"{app}: Loaded with slot_handle 0" if recent else f"{app}: loaded to slot 0")


def unloadapp(slot="0"):
    if not state["active"] or state.get("busy") or int(slot) != state.get("handle", 0):
        return failed(f"remove from slot {slot} returns: -1 (Error)")
    change(active=None)
    return print(f"remove from slot {slot} returns: 0 (Ok)")


def xmutil(verb, *words):
    if not root:
        sys.exit("xmutil should be called with root privileges. Please try again using 'sudo'.")
    {"listapps": listapps, "loadapp": loadapp, "unloadapp": unloadapp}[verb](*words)


def cores():
    active = state["active"] or "none"
    dpu = re.search(rb"DPU=(0x\w+)\*(\d)", bitstream(active))
    xclbin = Path(os.environ.get("XLNX_VART_FIRMWARE") or state.get("vart_conf", ""))
    if not dpu or not (root if state.get("vivado_flow") else xclbin.parent == FIRMWARE / active):
        print("WARNING: Logging before InitGoogleLogging() is written to STDERR", file=sys.stderr)
        print("F1127 06:40:56.3 13 dpu.cpp:70] Check failed: fd >= 0 (-1 vs. 0) cannot open /dev/dpu", file=sys.stderr)
        sys.exit(134)
    return [dpu[1].decode()] * int(dpu[2])


def xdputil(verb):
    assert verb == "query"
    kernels = [{"DPU Frequency (MHz)": 300, "cu_name": "DPUCZDX8G:DPUCZDX8G", "fingerprint": each} for each in cores()]
    kernels.append({"DPU Arch": "", "cu_name": "pp_pipeline_accel:pp_pipeline_accel_1", "fingerprint": "0x0"})
    print(json.dumps({"DPU IP Spec": {"DPU Core Count": len(kernels)}, "kernels": kernels}, indent=4))


def show_dpu():
    for k, each in enumerate(cores()):
        print(f"device_core_id={k} device= 0 core = {k} fingerprint = {each} batch = 1 full_cu_name=unknown:dpu{k}")


{"xmutil": xmutil, "xdputil": xdputil, "show_dpu": show_dpu}[Path(sys.argv[0]).name](*sys.argv[1:])
