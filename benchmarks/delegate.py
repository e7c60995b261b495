"""accel:exact against LiteRT's kernels, in one run a model; and the time of the first build.

`--avx2` hides AVX-512 from both, on a CPU that has it.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from common import CORPUS, program, run_edgeproof

OTHERS = ("litert:cpu", "litert:builtin", "litert:reference")
MODELS = ("tf2_mobilenet_v2_1.0_224_ptq", "mobilenet_v2_1.0_224_quant", "vww_int8", "resnet_int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--models", nargs="+", default=MODELS)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        environment = os.environ | {"EDGEPROOF_CACHE": folder}
        subprocess.run([program("edgeproof"), "accel", "library"], env=environment, check=True, capture_output=True)
        print(f"first build: {time.perf_counter() - started:.1f} s")
        if flags.avx2:
            source = Path(__file__).with_name("without_avx512.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{folder}/hide.so", source, "-ldl"], check=True)
            os.environ["LD_PRELOAD"] = f"{folder}/hide.so"

        for name in flags.models:
            routes = [word for route in ("accel:exact", *OTHERS) for word in ("--on", route)]
            result, _ = run_edgeproof(CORPUS / f"tflite/{name}.tflite", "--inputs", CORPUS / "images", *routes)
            ours, *others = result["rows"]
            print(
                f"{name}: {ours['latency_ms']['p50']:.3g} ms with {ours['placement']['api']}; "
                f"partitions: {ours['placement']['partitions']}; {ours['checks']['runtime']['summary']}"
            )
            for route, row in zip(OTHERS, others, strict=True):
                value, high, low = (1 / row["speedup"][key] for key in ("value", "low", "high"))
                ms = row["latency_ms"]["p50"]
                print(f"  {value:.2f} times ({low:.2f}-{high:.2f}) as fast as {route} at {ms:.3g} ms")


if __name__ == "__main__":
    main()
