"""What `tune` gains on real models with no flags but --inputs and a cold cache, and how long it takes.

python benchmarks/tuning/measure.py FOLDER [NAME ...]    (FOLDER is from build.py; each winner goes into NAME/tuned)
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp")


def tuned(model, flags, out, source=None):
    """Return the result of `tune`, and the command's seconds. Set EDGEPROOF_QUANTIZER_PYTHON for TFLite files."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        settings = {"EDGEPROOF_CACHE": cache} | ({"PYTHONPATH": str(source)} if source else {})
        line = [sys.executable, "-m", "edgeproof", "tune", *map(str, [model, *flags, "--json", "--out", out])]
        started = time.perf_counter()
        printed = subprocess.run(line, stdout=subprocess.PIPE, env=os.environ | settings, check=False).stdout
        return json.loads(printed), time.perf_counter() - started


def winner_of(result):
    best = result["rows"][result["best"]]
    gain = best["speedup"]
    interval = f" ({gain['low']:.2f}-{gain['high']:.2f})" if gain["low"] else ""
    return f"{gain['value']:.2f}{interval}, {Path(best['model']).name} on {best['route']}, {best['verdict']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    flags = parser.parse_args()
    gains = []
    for name in flags.names or sorted(each.parent.name for each in flags.folder.glob("*/truth.json")):
        home = flags.folder / name
        result, seconds = tuned(home / "model.onnx", ["--inputs", *home.glob("inputs*")], home / "tuned")
        gains.append(result["rows"][result["best"]]["speedup"]["value"])
        print(f"{name}, {(home / 'model.onnx').stat().st_size / 1e6:.0f} MB: {winner_of(result)}, in {seconds:.0f} s")
    machine = result["groups"][0]["machine"]
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, lowest {min(gains):.2f}")
    print(machine["cpu"], *(feature for feature in FEATURES if feature in machine["cpu_features"]))


if __name__ == "__main__":
    main()
