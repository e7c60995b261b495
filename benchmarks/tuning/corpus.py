"""What `tune` gains on the corpus's nine models, and how long it takes, beside another release's `tune`.

python benchmarks/tuning/corpus.py [--against SRC]    (SRC is the src folder of that release's checkout)
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import CORPUS
from tuning.measure import tuned, winner_of

EVERYTHING = ("--inputs", CORPUS / "video", CORPUS / "images")
# These files do not say how they want their pixels.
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tuned"))
    flags = parser.parse_args()
    for release, source in {"ours": None, **({"theirs": flags.against} if flags.against else {})}.items():
        gains, times = [], []
        for model, given in MODELS.items():
            result, seconds = tuned(CORPUS / model, [*EVERYTHING, *given], flags.out / release / model, source)
            gains.append(result["rows"][result["best"]]["speedup"]["value"])
            times.append(seconds)
            print(f"{model}: {winner_of(result)}, in {seconds:.0f} s", flush=True)
        print(f"{release}: geometric mean {statistics.geometric_mean(gains):.2f}, {sum(times):.0f} s in all\n")


if __name__ == "__main__":
    main()
