"""What the benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

CORPUS = Path(os.environ.get("EDGEPROOF_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "corpus"
MODELS = {
    "vww_int8": (CORPUS / "tflite/vww_int8.tflite", "litert:cpu"),
    "tf2_mobilenet_v2_1.0_224_ptq": (CORPUS / "tflite/tf2_mobilenet_v2_1.0_224_ptq.tflite", "litert:cpu"),
    "mnist-8": (CORPUS / "onnx/mnist-8.onnx", "ort:cpu"),
}
MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SENTENCES = Path(__file__).with_name("sentences.txt")


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def arguments(description: str | None, repeats: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    return parser.parse_args()


def run_edgeproof(*words: object, command: str = "run") -> tuple[dict[str, Any], float]:
    """The result of a command that measures, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        line = [program("edgeproof"), command, *map(str, words), "--json", "--out", folder]
        started = time.perf_counter()
        printed = subprocess.run(line, capture_output=True, check=False).stdout
        return json.loads(printed), time.perf_counter() - started
