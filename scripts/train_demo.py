"""Trains the model behind `edgeproof demo` and writes its files into the package.

With edgeproof installed, run: OPENBLAS_NUM_THREADS=1 python scripts/train_demo.py
Training is seeded, but another CPU or BLAS rounds differently and ends at slightly different weights.
"""

import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from demo_export import INPUT_NAME, OUTPUT_NAME, float_onnx, float_tflite, int8_tflite
from demo_network import Floats, Network, untrained_network
from numpy.typing import NDArray

from edgeproof.example.images import CLASSES, SIZE, draw_images
from edgeproof.progress import no_progress
from edgeproof.variants.environments import PNNX

DESTINATION = Path(__file__).resolve().parents[1] / "src" / "edgeproof" / "example"

# Far from the small seeds that people pick, so that pictures drawn elsewhere are unseen ones.
WEIGHT_SEED, TRAINING_SEED, HELD_OUT_SEED = 900_001, 900_002, 900_003
TRAINING_PICTURES = 24_000
CALIBRATION_PICTURES = 500
HELD_OUT_PICTURES = 2_000
EPOCHS = 6
BATCH = 32
PEAK_LEARNING_RATE = 4e-3
WARM_UP_STEPS = 100


class Adam:
    def __init__(self, parameters: list[Floats]) -> None:
        self.steps = 0
        self._state = [(array, np.zeros_like(array), np.zeros_like(array)) for array in parameters]

    def step(self, gradients: list[Floats], learning_rate: float) -> None:
        self.steps += 1
        corrected_rate = learning_rate * math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        for (parameter, mean, mean_square), gradient in zip(self._state, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            mean_square += 0.001 * (gradient**2 - mean_square)
            parameter -= corrected_rate * mean / (np.sqrt(mean_square) + 1e-8)


def scaled(pictures: NDArray[np.uint8]) -> Floats:
    return pictures.astype(np.float32) / np.float32(255)


def learning_rate(step: int, total_steps: int) -> float:
    warm_up = min(1.0, (step + 1) / WARM_UP_STEPS)
    return PEAK_LEARNING_RATE * warm_up * (1 + math.cos(math.pi * step / total_steps)) / 2


def train(pictures: NDArray[np.uint8], labels: NDArray[np.int64]) -> Network:
    rng = np.random.default_rng(WEIGHT_SEED)
    network = untrained_network(len(CLASSES), rng)
    optimizer = Adam(network.parameters())
    batches = len(labels) // BATCH
    started = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        correct = 0
        for batch in np.array_split(rng.permutation(len(labels)), batches):
            activations = network.forward(scaled(pictures[batch]))
            correct += int((activations.logits.argmax(axis=1) == labels[batch]).sum())
            rate = learning_rate(optimizer.steps, EPOCHS * batches)
            optimizer.step(network.gradients(activations, labels[batch]), rate)
        elapsed = time.perf_counter() - started
        print(f"epoch {epoch}: training accuracy {correct / len(labels):.2%} at {elapsed:.0f} s", flush=True)
    return network


def litert_predictions(path: Path, pictures: NDArray[np.uint8]) -> list[int]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path), num_threads=1).get_signature_runner("serving_default")
    quantized = runner.get_input_details()[INPUT_NAME]["dtype"] == np.int8
    images = (pictures.astype(np.int16) - 128).astype(np.int8) if quantized else scaled(pictures)
    return [int(runner(**{INPUT_NAME: image[None]})[OUTPUT_NAME].argmax()) for image in images]


def onnx_predictions(path: Path, pictures: NDArray[np.uint8]) -> list[int]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    images = scaled(pictures).transpose(0, 3, 1, 2)
    return [int(model.run([OUTPUT_NAME], {INPUT_NAME: image[None]})[0].argmax()) for image in images]


def write_ncnn(source: Path) -> None:
    """Convert the ONNX file with pnnx, and add the input's shape, which pnnx leaves out."""
    locating = "import importlib.util as u; print(u.find_spec('pnnx').submodule_search_locations[0])"
    package = subprocess.check_output([PNNX.python(no_progress), "-c", locating], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(source, folder))
        subprocess.run([Path(package, "pnnx"), copy.name, "fp16=0"], cwd=folder, check=True, capture_output=True)
        text = re.sub(r"(?m)^Input .*", rf"\g<0> 0={SIZE} 1={SIZE} 2=3", copy.with_suffix(".ncnn.param").read_text())
        source.with_suffix(".ncnn.param").write_text(text)
        shutil.copyfile(copy.with_suffix(".ncnn.bin"), source.with_suffix(".ncnn.bin"))


def main() -> None:
    # These must be set before a runtime loads, which is why the runtimes are imported late.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

    pictures, labels = draw_images(TRAINING_PICTURES, TRAINING_SEED)
    network = train(pictures, labels)
    files = {
        "shapes_fp32.tflite": float_tflite(network, SIZE),
        "shapes_int8.tflite": int8_tflite(network, scaled(pictures[:CALIBRATION_PICTURES])),
        "shapes_fp32.onnx": float_onnx(network, SIZE),
    }
    for name, content in files.items():
        (DESTINATION / name).write_bytes(content)
    write_ncnn(DESTINATION / "shapes_fp32.onnx")

    held_out, truth = draw_images(HELD_OUT_PICTURES, HELD_OUT_SEED)
    for name, content in files.items():
        predict = onnx_predictions if name.endswith(".onnx") else litert_predictions
        accuracy = np.mean(truth == predict(DESTINATION / name, held_out))
        print(f"{name}: {len(content):,} bytes, held-out accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
