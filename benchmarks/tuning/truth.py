"""The true speed and loss of each winner of measure.py, and of ONNX Runtime's own quantizer at its defaults.

BUILD_PYTHON benchmarks/tuning/truth.py FOLDER [NAME ...]

Nothing here uses edgeproof: a winner runs through its run_model.py, on labelled samples that `tune` never saw.
"""

import argparse
import json
import os
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import onnxruntime
from onnxruntime import quantization
from scipy.special import softmax
from verdicts import metrics

# As ONNX Runtime's documentation advises: calibrated ranges for convolutions, and dynamic ones for transformers.
CONVOLUTIONAL = ("resnet-50", "resnet18", "pp-ocrv4", "detr")
CALIBRATION_SAMPLES, TURNS = 20, 5
TOP_1 = metrics.Metric("top-1", lambda scores, label: scores.argmax() == label, np.mean)
# The ids that COCO skips, which DETR keeps and YOLO's labels do not.
COCO_IDS = [k for k in range(1, 91) if k not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    opened = onnxruntime.InferenceSession(path, options)
    return lambda inputs: opened.run(None, inputs)


def quantize(home, samples, out):
    class Reader(quantization.CalibrationDataReader):
        left = iter(samples[:CALIBRATION_SAMPLES])

        def get_next(self):
            return next(self.left, None)

    if home.name in CONVOLUTIONAL:
        quantization.quantize_static(home / "model.onnx", out, Reader())
    else:
        quantization.quantize_dynamic(home / "model.onnx", out)
    return out


def run_in_turns(runners, samples):
    """Return each runner's outputs and seconds. They take turns, so that the machine's drift hits all alike."""
    outputs, seconds = {name: [] for name in runners}, dict.fromkeys(runners, 0)
    for turn in np.array_split(np.arange(len(samples)), TURNS):
        for name, run in runners.items():
            time.sleep(0.3)  # For the last one's threads to stop spinning.
            run(samples[turn[0]])
            started = time.perf_counter()
            outputs[name] += [run(samples[k]) for k in turn]
            seconds[name] += time.perf_counter() - started
    return outputs, seconds


def corners(boxes):
    return np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]


def detections(logits, boxes):
    scores = softmax(logits[0], -1)[:, COCO_IDS]
    found = np.c_[corners(boxes[0]), scores.argmax(1), scores.max(1)]
    return found[np.argsort(-found[:, 5])]


def line_of(scores, characters):
    best = scores[0].argmax(-1)
    return "".join(characters[k] for k, before in zip(best, [0, *best], strict=False) if k and k != before)


def records(home, truth, outputs, baseline):
    """Return the model's metric, and its record for each sample."""
    firsts, labels = [each[0] for each in outputs], truth["labels"]
    match truth["kind"]:
        case "class":
            metric, pairs = TOP_1, zip(firsts, labels, strict=True)
        case "score":
            metric, pairs = metrics.SPEARMAN, zip((each.item() for each in firsts), labels, strict=True)
        case "similarity":
            metric = metrics.PAIR_SPEARMAN
            pairs = ((each[0], (np.ones(each.shape[1]), labels[k // 2])) for k, each in enumerate(firsts))
        case "tags":
            tags = ([truth["names"][k] for k in each[0].argmax(-1)] for each in firsts)
            metric, pairs = metrics.ENTITY_F1, zip(tags, labels, strict=True)
        case "text":
            listed = onnxruntime.InferenceSession(home / "model.onnx").get_modelmeta().custom_metadata_map["character"]
            lines = (line_of(each, ["", *listed.splitlines(), " "]) for each in firsts)
            metric, pairs = metrics.CHARACTERS, zip(lines, labels, strict=True)
        case "boxes":
            wanted = (np.c_[corners(each[:, 1:]), each[:, 0]] for each in (np.reshape(b, (-1, 5)) for b in labels))
            metric, pairs = metrics.MAP, zip((detections(*each) for each in outputs), wanted, strict=True)
        case _:
            metric = metrics.Metric("the cosine to the float model; no labels", mean_cosine, np.mean)
            pairs = zip(firsts, (each[0] for each in baseline), strict=True)
    return metric, [metric.compare(*pair) for pair in pairs]


def mean_cosine(ours, theirs):
    return np.mean((ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1))


def judge(home, scratch):
    truth, result = (json.loads((home / name).read_text()) for name in ("truth.json", "tuned/result.json"))
    samples = [{} for _ in range(truth["count"])]
    with np.load(home / "truth.npz") as stored:
        for key in stored.files:
            samples[int(key.split("/")[0])][key.split("/")[1]] = stored[key]
    threads = int(re.search(r"threads=(\d+)", result["rows"][0]["route"])[1])
    winner = runpy.run_path(str(home / "tuned/run_model.py"))["load"]()
    runners = {"default": session(home / "model.onnx", threads), "ours": lambda inputs: list(winner(inputs).values())}
    try:
        runners["ONNX Runtime's"] = session(quantize(home, samples, scratch / "int8.onnx"), threads)
    except Exception as error:
        print(f"{home.name}: ONNX Runtime's quantizer fails: {str(error)[:150]}")
    outputs, seconds = run_in_turns(runners, samples)
    metric, before = records(home, truth, outputs["default"], outputs["default"])
    print(f"{home.name}: {metric.points(before):.1f} of {metric.name}, on {len(samples)} samples")
    for name in list(runners)[1:]:
        after = records(home, truth, outputs[name], outputs["default"])[1]
        loss, (low, high) = metric.points(before) - metric.points(after), metric.drop_interval(before, after)
        gain = seconds["default"] / seconds[name]
        print(f"    {name}: {gain:.2f} times as fast, loses {loss:.2f} ({low:.2f} to {high:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    flags = parser.parse_args()
    for name in flags.names or sorted(each.parent.name for each in flags.folder.glob("*/tuned")):
        with tempfile.TemporaryDirectory() as scratch:
            judge(flags.folder / name, Path(scratch))


if __name__ == "__main__":
    main()
