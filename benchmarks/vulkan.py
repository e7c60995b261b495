"""How far the GPU routes' answers lie from the trusted CPU kernels', on lavapipe. Nothing is timed."""

import os
from pathlib import Path

from common import CORPUS, MINILM, SENTENCES, run_edgeproof

PHOTOS = CORPUS / "images"
CASES = (
    ("onnx/mnist-8.onnx", "ort:gpu"),
    ("onnx/super_resolution.onnx", "ort:gpu"),
    ("onnx/squeezenet_fp16.onnx", "ort:gpu"),
    (MINILM, "ort:gpu"),
    ("tflite/resnet_fp32.tflite", "litert:gpu"),
    ("tflite/resnet_fp32.tflite", "litert:gpu,precision=f32"),
    ("tflite/vww_int8.tflite", "litert:gpu"),
    ("tflite/resnet_int8.tflite", "litert:gpu"),
    ("tflite/resnet_int8.tflite", "litert:gpu,precision=f32"),
)


def main() -> None:
    (driver,) = Path(__file__).resolve().parents[1].glob(".lavapipe/share/vulkan/icd.d/*.json")
    os.environ["VK_ICD_FILENAMES"] = str(driver)
    for model, route in CASES:
        file, inputs = (model, SENTENCES) if model == MINILM else (CORPUS / model, PHOTOS)
        (row,) = run_edgeproof(file, "--on", route, "--inputs", inputs, "--runs", 0)[0]["rows"]
        placement, errors = row["placement"], row["checks"]["runtime"]["errors"]
        print(
            f"{model} on {route}: {row['verdict']}, in {placement['precision']}, "
            f"{placement['ops_on_device']} of {placement['ops']} operators, "
            f"largest error {max(each['max_abs'] for each in errors):.0e}, "
            f"SNR {min(each['snr_db'] for each in errors):.0f} dB",
            flush=True,
        )


if __name__ == "__main__":
    main()
