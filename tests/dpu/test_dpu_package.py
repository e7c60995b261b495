import json
import shutil
import subprocess
from pathlib import Path

import pytest
from firmware import B4096, bit, dtbo, written, xclbin
from helpers import notes, refusal

import edgeproof
from edgeproof.cli.main import dispatch

OVERLAY = """/dts-v1/; /plugin/;
&fpga_full { firmware-name = "xilinx/mine/mine.bit.bin"; resets = <&zynqmp_reset 116>; };
&amba { zyxclmm_drm { compatible = "other", "xlnx,zocl"; }; };
"""


def tool(*words):
    if not shutil.which(words[0]):
        pytest.skip(f"needs {words[0]}")
    subprocess.run(words, check=True, capture_output=True)


def test_amds_layout_from_an_overlay_by_dtc_has_the_bitstream_that_bootgen_writes(capsys):
    written(pl_dts=OVERLAY.encode(), top_bit=bit(), top_bif=b"all:{top.bit}", dpu_xclbin=xclbin(3, bit()))
    tool("dtc", "-@", "-O", "dtb", "-o", "pl.dtbo", "pl.dts")
    tool("bootgen", "-arch", "zynqmp", "-image", "top.bif", "-process_bitstream", "bin")
    assert dispatch(["dpu", "package", "dpu.xclbin", "pl.dtbo", "--board", "kv260", "--json"]) == 0
    done = json.loads(capsys.readouterr().out)
    assert [done[key] for key in ("app", "cores", "softmax", "part", "notes")] == ["mine", 3, True, "xck26", []]
    files = {path.name: path.read_bytes() for path in Path("mine").iterdir()}
    assert json.loads(files.pop("shell.json")) == {"shell_type": "XRT_FLAT", "num_slots": "1"}
    sources = {"mine.bit.bin": "top.bit.bin", "mine.dtbo": "pl.dtbo", "mine.xclbin": "dpu.xclbin"}
    assert files == {name: Path(source).read_bytes() for name, source in sources.items()}

    written(raw_bin=bit()[bit().index(b"\xff" * 32) :], top_bif=b"all:{[destination_device=pl] top.bit}")
    tool("bootgen", "-arch", "zynqmp", "-image", "top.bif", "-o", "boot.bin")
    for k, source in enumerate(["top.bit", "top.bit.bin", "raw.bin", "boot.bin"]):
        edgeproof.dpu_package("dpu.xclbin", "pl.dtbo", source, name="mine", out=str(k))
        assert Path(f"{k}/mine.bit.bin").read_bytes() == Path(source if k == 3 else "top.bit.bin").read_bytes()


def test_the_three_file_layout():
    files = written(pl_dtbo=dtbo("other.bit.bin", driver=""), dpu_xclbin=xclbin(1, bit()))
    done = edgeproof.dpu_package(*files, out="build/app", layout="three-file")
    assert sorted(path.name for path in Path("build/app").iterdir()) == ["app.bit.bin", "app.dtbo", "shell.json"]
    assert Path("build/app/app.bit.bin").read_bytes() == files[1].read_bytes()
    assert list(notes(done)) == ["firmware-name", "no-zocl", "vart-conf"]
    assert "already holds" in refusal(edgeproof.dpu_package, *files, out="build/app")


def test_a_design_of_the_vivado_flow_has_no_xclbin():
    files = written(pl_dtbo=dtbo(driver="xlnx,dpuczdx8g-4.1"), top_bit=bit())
    done = edgeproof.dpu_package(*files, expect=B4096)
    assert (done.cores, done.notes, edgeproof.dpu_fingerprint("app").fingerprint) == (None, [], B4096)


@pytest.mark.parametrize(
    ("files", "arguments", "problem"),
    [
        ([bit()], {}, "no overlay"),
        ([dtbo(), xclbin()], {}, "holds no bitstream"),
        ([dtbo(), xclbin(), bit()], {"layout": "three-file"}, "cannot stand in"),
        ([dtbo(), xclbin(0, bit())], {}, "has no DPU"),
        ([dtbo(), xclbin(1, bit())[:-9]], {}, "of its"),
        ([dtbo(), xclbin(1, bit()), bit("another")], {}, "different builds"),
        ([dtbo(), xclbin(), bit(part="xczu3eg-sbva484")], {}, "different builds"),
        ([dtbo(), bit()], {"board": "zcu104"}, "for an xck26, and the zcu104 has an xczu7ev"),
        ([dtbo(), bit(design="top;PARTIAL=TRUE")], {}, "partial"),
        ([dtbo(), bit()[:-4]], {}, "of its"),
        ([dtbo(), bit()[bit().index(b"\xff" * 32) : -24]], {}, "ends a configuration"),
        ([dtbo(node="amba"), bit()], {}, "whole device tree"),
        ([dtbo(name=""), bit()], {}, "no firmware-name"),
        ([OVERLAY.encode(), bit()], {}, "dtc -@"),
        ([dtbo(), b"<html>"], {}, "is no xclbin"),
        ([dtbo(), bit()], {"name": "my app"}, "cannot be called"),
    ],
)
def test_a_bad_build_is_refused_and_nothing_is_written(files, arguments, problem):
    paths = written(**{f"file{k}": data for k, data in enumerate(files)})
    assert problem in refusal(edgeproof.dpu_package, *paths, out="app", **arguments)
    assert not Path("app").exists()
