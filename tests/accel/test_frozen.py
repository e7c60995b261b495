"""What designers build against. It may grow as docs/hardware/delegate.md says; nothing pinned here may change."""

import re
import subprocess
from dataclasses import MISSING, fields, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal

import edgeproof
from edgeproof.devices.accel import vectors
from edgeproof.devices.accel.replay import read_vector
from edgeproof.devices.accel.runtime import DEVICES, ROUNDINGS, build, session
from edgeproof.devices.accel.runtime.binding import KINDS, Layer
from edgeproof.devices.accel.vectors import Vector
from edgeproof.worker.runtimes.base import Unavailable

FIELDS = {
    "number": 17,
    "operator": 18,
    "kind": "DEPTHWISE_CONV_2D",
    "rounding": "truncate16",
    "input_shape": (2, 30, 31, 11),
    "output_shape": (2, 8, 9, 33),
    "stride": (4, 3),
    "dilation": (1, 2),
    "padding": (1, 0),
    "input_zero": -1,
    "filter_zero": -2,
    "output_zero": -3,
    "act_min": -100,
    "act_max": 100,
    "filter": np.full((1, 5, 6, 33), 12, np.int8),
    "bias": np.full(33, 13, np.int32),
    "multiplier": np.full(33, 2**30, np.int32),
    "shift": np.full(33, -1, np.int32),
    "scale": np.full(33, 0.25),
}
LAYER = Layer(**FIELDS)
VECTOR = Vector(LAYER, np.full(LAYER.input_shape, 14, np.int8), np.zeros(LAYER.output_shape, np.int8))


def run_first_backend(layer=LAYER, version=1, **options):
    library, source = Path(f"first{version}.so").absolute(), Path(__file__).with_name("first_backend.c")
    if not library.exists():
        subprocess.run(["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-o", library, source], check=True)
    options |= {"library": str(library), "rounding": layer.rounding}
    return session.run({"device": "custom", "options": options, "threads": 1}, vars(layer), VECTOR.input, VECTOR.output)


def test_a_back_end_of_version_1_gets_its_layer_and_every_option_that_is_not_ours(delegate):
    assert run_first_backend(macs="7", clock="8", rtl="9", function="f", verify="v")["output"].flat[0] == 77
    assert Path("seen.txt").read_text().splitlines() == [
        "macs=7 clock=8 rtl=9 function=f verify=v ",
        f"17 18 1 0 4 2 30 31 11 8 9 33 5 6 4 3 1 2 1 0 3 -1 -2 -3 -100 100 12 13 {2**30} -1 0.25 14 prepared released",
    ]
    with pytest.raises(RuntimeError, match="declines"):
        run_first_backend(replace(LAYER, kind="FULLY_CONNECTED"))
    with pytest.raises(Unavailable, match="no option 'edgeproof_later'"):
        run_first_backend(edgeproof_later="1")
    with pytest.raises(Unavailable, match=r"version 99.*Upgrade edgeproof"):
        run_first_backend(version=99)
    taken = {name for name in DEVICES["custom"].options if not name.startswith("edgeproof_")}
    assert taken == {"library", "rounding", "check", "rest"}


def test_the_headers_names_keep_their_order():
    text = re.sub(r"/\*.*?\*/", "", build.HEADER.read_text(), flags=re.S)
    layer, backend = re.findall(r"typedef struct \{(.*?)\}", text, re.S)
    assert " ".join(re.findall(r"(\w+)[,;]", layer)).startswith(
        "number op_index kind is_unsigned rounding batch in_h in_w in_c out_h out_w out_c kernel_h kernel_w stride_h "
        "stride_w dilation_h dilation_w pad_top pad_left depth_multiplier input_zero filter_zero output_zero act_min "
        "act_max filter bias multiplier shift scale"
    )
    functions = " ".join(re.findall(r"\(\*(\w+)\)", backend))
    assert functions.startswith("open declines prepare run release close allocate deallocate")
    assert "{ EP_CONV, EP_DEPTHWISE, EP_FULLY_CONNECTED" in text
    assert "{ EP_ROUND_REFERENCE, EP_ROUND_DOUBLE, EP_ROUND_SINGLE, EP_ROUND_FLOAT, EP_ROUND_TRUNCATE16" in text
    assert KINDS[:3] == ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    assert ROUNDINGS[:5] == ("reference", "double", "single", "float", "truncate16")


def test_the_layer_and_its_files_keep_their_names_and_may_have_more():
    assert [field.name for field in fields(Layer) if field.default is MISSING] == list(FIELDS)
    assert LAYER.depth_multiplier == 3 and callable(LAYER.reference) and callable(LAYER.requantize)
    Path("v.npz").write_bytes(vectors.write_npz(VECTOR)["layer-017.npz"])
    with np.load("v.npz") as archive:
        arrays = dict(archive)
    assert arrays.keys() >= {"schema", "input", "output", *FIELDS} - {"input_shape", "output_shape"}
    assert arrays["schema"] == "edgeproof.layer/1"
    assert vectors.write_hex(VECTOR)["layer-017.json"].startswith(b'{"schema": "edgeproof.layer-hex/1"')
    np.savez("more.npz", **arrays, later=1)
    assert read_vector(Path("more.npz")).layer.padding == (1, 0)
    np.savez("later.npz", **arrays | {"schema": "edgeproof.layer/99"})
    assert "Upgrade edgeproof" in refusal(edgeproof.accel_replay, "later.npz")


def test_the_engines_registers_and_descriptor_keep_their_places(accel_cache):
    registers = {
        0: "ID VERSION MACS INPUT_BUFFER WEIGHT_BUFFER",
        8: "PROGRAM TILES INPUT OUTPUT HIGH IRQ_ENABLE ACKNOWLEDGED ABORTED SUBMITTED",
        24: "CYCLES COMPUTING LOAD_WAIT STORE_WAIT BEATS_READ BEATS_WRITTEN ERROR DONE",
    }
    words = (
        "weights weight_bytes input place run_bytes runs run_step run_pitch lines line_step line_pitch rows columns "
        "channels tap_columns chunks steps y_start y_step y_tap y_limit x_start x_step x_tap x_limit output output_row "
        "output_column"
    )
    places = {f"R_{name}": k for first, names in registers.items() for k, name in enumerate(names.split(), first)}
    places |= {"M_DEPTHWISE": 0, "M_SLIDING": 1, "M_UNSIGNED": 2, "M_WEIGHT_HALF": 3, "M_ROUNDING": 4, "M_STRIDE": 6}
    offsets = {"mode": 0, "input_zero": 4, "filter_zero": 5, "output_zero": 6, "lowest": 8, "highest": 10}
    tile = {name: k for k, name in enumerate(words.split(), 3)}
    in_rtl = dict(re.findall(r"(\w+) = (\d+)", (build.RTL / "engine_map.svh").read_text()))
    wanted = places | {f"D_{name.upper()}": k for name, k in tile.items()}
    assert {name: int(in_rtl[name]) for name in wanted} == wanted
    in_c = places | {"ENGINE_ID": 0x45504531, "ENGINE_VERSION": 1, "sizeof(Tile)": 128}
    in_c |= {
        f"__builtin_offsetof(Tile, {name})": at for name, at in (offsets | {n: 4 * k for n, k in tile.items()}).items()
    }
    Path("pins.c").write_text("".join(f'_Static_assert({name} == {k}, "{name}");\n' for name, k in in_c.items()))
    subprocess.run(["cc", "-fsyntax-only", "-include", build.HOME / "driver/engine_map.h", "pins.c"], check=True)
