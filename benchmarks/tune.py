"""What `tune` gains over each model's own runtime at its defaults, at one thread, and how long it takes."""

import argparse
import statistics
from pathlib import Path

from common import CORPUS, run_edgeproof

EVERYTHING = ("--inputs", CORPUS / "video", CORPUS / "images")
MODELS = {
    "onnx/ultraface_slim320.onnx": ("--normalize", "signed"),
    "onnx/super_resolution.onnx": (),
    "onnx/yunet_n_dynamic.onnx": ("--shape", "input=1x3x320x320", "--normalize", "raw", "--bgr"),
    "onnx/winml_resnet_fp32/model.onnx": (),
    "onnx/mnist-8.onnx": (),
    "tflite/mobilenet_v1_0.25_224_fp32.tflite": (),
    "tflite/vww_fp32.tflite": (),
    "tflite/resnet_fp32.tflite": ("--normalize", "raw"),
    "tflite/ultraface_slim320.tflite": ("--normalize", "signed"),
}
# On this video alone, plain int8 fails.
MIXED = "tflite/mobilenet_v1_0.25_224_fp32.tflite", "--inputs", CORPUS / "video/one-by-one-person-detection.mp4"


def tuned(model, *flags, budget):
    result, seconds = run_edgeproof(CORPUS / model, *flags, "--threads", 1, "--budget", budget, command="tune")
    best = result["rows"][result["best"]]
    gain = best["speedup"]
    interval = f"({gain['low']:.2f}-{gain['high']:.2f})" if gain["low"] else "(no interval)"
    print(f"{model}: {gain['value']:.2f} {interval}, {best['verdict']}, in {seconds:.0f} s of {budget}")
    print(f"    {Path(best['model']).name} on {best['route']}, in {best['placement']['precision']}")
    for each in result["tuning"]["search"]["tried"]:
        if each["outcome"] != "dropped":
            print(
                f"      {each['variant']:14}{each['route']:40}{each['speedup'] or 0:5.2f} {each['outcome']}", flush=True
            )
    return gain["value"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=60)
    budget = parser.parse_args().budget
    gains = [tuned(model, *EVERYTHING, *flags, budget=budget) for model, flags in MODELS.items()]
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, lowest {min(gains):.2f}\n")
    tuned(*MIXED, "--on", "litert:cpu", budget=2 * budget)


if __name__ == "__main__":
    main()
