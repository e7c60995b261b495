"""accel:exact against LiteRT's three kernel sets, in one run a model; and the time of the first build.

With `rest=xnnpack`, the operators that the delegate leaves are no longer on the slow reference kernels.
"""

import os
import subprocess
import tempfile
import time

from common import CORPUS, program, run_edgeproof

OTHERS = ("litert:reference", "litert:builtin", "litert:cpu", "accel:exact,rest=xnnpack")

with tempfile.TemporaryDirectory() as cache:
    started = time.perf_counter()
    subprocess.run(
        [program("edgeproof"), "accel", "library"],
        env=os.environ | {"EDGEPROOF_CACHE": cache},
        check=True,
        capture_output=True,
    )
    print(f"first build: {time.perf_counter() - started:.1f} s")

for name in ("tf2_mobilenet_v2_1.0_224_ptq", "vww_int8"):
    routes = [word for route in ("accel:exact", *OTHERS) for word in ("--on", route)]
    result, _ = run_edgeproof(CORPUS / f"tflite/{name}.tflite", "--inputs", CORPUS / "images", *routes)
    ours, *others = result["rows"]
    print(f"{name}: accel:exact {ours['latency_ms']['p50']:.3g} ms, {ours['checks']['runtime']['summary']}")
    for route, row in zip(OTHERS, others, strict=True):
        value, high, low = (1 / row["speedup"][key] for key in ("value", "low", "high"))
        print(f"  {value:.2f} times ({low:.2f}-{high:.2f}) as fast as {route} at {row['latency_ms']['p50']:.3g} ms")
