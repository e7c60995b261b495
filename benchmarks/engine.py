"""The engine in simulation: its build, its cycles on real models, and yosys's count."""

import argparse
import os
import tempfile
import time

from common import CORPUS

import edgeproof
from edgeproof.devices.accel.runtime import build

IMAGE = CORPUS / "images/grace_hopper.bmp"
MODELS = {
    "tf2_mobilenet_v2_1.0_224_ptq": IMAGE,
    "resnet_int8": IMAGE,
    "vww_int8": IMAGE,
    "kws_int8": None,
    "ad_int8": None,
}
SIZES = {"256": "kv260", "64": "ultra96v2"}
OPTIONS = ("macs=256", "macs=256,duplex=0", "macs=64")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", help="a cache to take the builds from, in place of an empty one")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["EDGEPROOF_CACHE"] = flags.cache or scratch
        edgeproof.accel_library()
        for macs in SIZES:
            started = time.perf_counter()
            build.simulator(macs)
            print(f"build of {macs} MACs: {time.perf_counter() - started:.1f} s")

        for name, inputs in MODELS.items():
            for options in OPTIONS:
                started = time.perf_counter()
                result = edgeproof.run(
                    CORPUS / f"tflite/{name}.tflite",
                    inputs=inputs,
                    on=f"accel:rtl,{options}",
                    out=f"{scratch}/{name}{options}",
                )
                (row,) = result.rows
                print(
                    f"{name}, {options}: {row.cycles:,} cycles, utilization {row.utilization:.1%}, "
                    f"partitions {row.placement.partitions}, {row.engine.host}, {row.checks.runtime.summary}; "
                    f"the whole run took {time.perf_counter() - started:.1f} s"
                )

    for macs, board in SIZES.items():
        found = edgeproof.accel_synth(macs=int(macs), board=board)
        used = ", ".join(f"{name} {each.used:g}/{each.available}" for name, each in found.resources.items())
        print(f"{macs} MACs on {board}, by {found.tool}: fits {found.fits}; {used}; {found.longest_path}")


if __name__ == "__main__":
    main()
