"""A candidate against itself, where the true speed-up is 1: does the interval hold it, and how wide is it?

Beside it, for TFLite files: how far the ratio of two runs of litert-benchmark strays from 1.
"""

import json
import math
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from common import MODELS, arguments, program, run_edgeproof


def litert_benchmark(model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [program("litert-benchmark"), "--model", model, "--num_threads", "1", "--result_json", report]
        subprocess.run(command, capture_output=True, check=True)
        return float(json.loads(report.read_text())["latency"]["median_ms"])


def strays(ratios: list[float]) -> str:
    distances = [math.exp(abs(math.log(ratio))) - 1 for ratio in ratios]
    return f"median {median(distances):.1%}, worst {max(distances):.1%}"


def main() -> None:
    options = arguments(__doc__, repeats=40)
    for name in options.models:
        model, route = MODELS[name]
        speedups, seconds, peer = [], [], []
        for seed in range(options.repeats):
            result, took = run_edgeproof(model, "--on", route, "--on", route, "--seed", seed)
            speedups.append(result["rows"][1]["speedup"])
            seconds.append(took)
            if model.suffix == ".tflite":
                peer.append(litert_benchmark(model) / litert_benchmark(model))
        held = sum(each["low"] <= 1 <= each["high"] for each in speedups)
        half_width = median((each["high"] - each["low"]) / 2 for each in speedups)
        print(f"{name}: the interval held 1.0 in {held} of {len(speedups)}; median half-width {half_width:.2%}")
        print(f"  seconds a run: median {median(seconds):.1f}, longest {max(seconds):.2f}")
        print(f"  our ratio strays from 1: {strays([each['value'] for each in speedups])}", flush=True)
        if peer:
            print(f"  litert-benchmark's strays: {strays(peer)}", flush=True)


if __name__ == "__main__":
    main()
