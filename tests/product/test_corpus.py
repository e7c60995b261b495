"""Real public models."""

import csv

import numpy as np
import pytest
from helpers import checked, notes, outputs, quick, refusal, saved, verdicts

import edgeproof


def test_resnet(corpus):
    files = [corpus / f"tflite/resnet_{precision}.tflite" for precision in ("fp32", "int8")]
    result = quick(*files, inputs=corpus / "images", runs=60)
    assert verdicts(result)[:2] == ["pass"] * 2
    # Two of these ten photos lie between classes, so they leave the cost open. Its own data settle it.
    made = {name: check.verdict for name, check in result.rows[2].checks.made.items()}
    assert made == {"runtime": "pass", "precision": "pass", "accuracy": "unchecked", "timed": "pass"}
    images = saved("cifar.npy", np.load(corpus / "data/cifar10_1000.npz")["images"][:200])
    assert verdicts(checked(*files, inputs=images, on="litert:cpu")) == ["pass", "pass"]
    assert result.rows[result.best].verdict == "pass"
    assert result.rows[2].checks.runtime.errors[0].max_abs > 0.02
    # Whether OpenVINO saturates depends on the CPU.
    wrong = np.abs(outputs(result, 3)["Identity_int8"] - outputs(result, 0)["Identity"]).max() > 0.5
    assert (result.rows[3].verdict, "int8-saturation" in notes(result.rows[3])) == (
        ("fail", True) if wrong else ("pass", False)
    )
    lines = edgeproof.export(result).splitlines()
    assert max(map(len, lines)) <= 100
    assert [line[:6] for line in lines if line[:1].isdigit() and "cpu" in line][:4] == [
        "1 fp32",
        "2 fp32",
        "3 int8",
        "4 int8",
    ]


def test_placement_of_a_real_model(corpus):
    placement = checked(corpus / "tflite/vww_int8.tflite", on="litert:cpu").rows[0].placement
    assert (placement.ops, placement.ops_on_device, placement.partitions, placement.precision) == (31, 29, 2, "int8")
    assert placement.left_over == {"AVERAGE_POOL_2D": 1, "SOFTMAX": 1}


def test_twins_across_formats_with_renamed_and_reordered_outputs(corpus):
    result = checked(
        corpus / "onnx/ultraface_slim320.onnx",
        corpus / "tflite/ultraface_slim320.tflite",
        inputs=corpus / "images/face.jpg",
    )
    assert verdicts(result) == ["pass"] * 4
    assert "Identity_1 = scores" in notes(result.rows[2])["outputs-paired"]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("ssd_mobilenet_v1_coco_postprocess", "detection"),
        ("movenet_single_pose_lightning_ptq", "keypoints"),
        ("deeplabv3_mnv2_dm05_pascal_quant", "segmentation"),
    ],
)
def test_xnnpack_passes_on_the_photos_where_values_jump(corpus, delegate, name, task):
    result = checked(corpus / f"tflite/{name}.tflite", inputs=corpus / "images", on="litert:cpu")
    assert (result.groups[0].task, verdicts(result)) == (task, ["pass"])


def test_true_precision(corpus):
    assert edgeproof.inspect(corpus / "tflite/kws_fp32.tflite").precision == "int8-weights+fp32"
    assert edgeproof.inspect(corpus / "onnx/winml_resnet_w8a8/model.onnx").precision == "int8"
    assert edgeproof.inspect(corpus / "openvino/face-detection-adas-0001.xml").precision == "fp16-weights"


@pytest.mark.parametrize("part", range(4))
def test_every_model_gives_a_result_or_a_true_explanation(corpus, delegate, part):
    with (corpus / "MANIFEST.csv").open() as manifest:
        models = [line for line in csv.DictReader(manifest) if line["file"].endswith((".tflite", ".onnx", ".xml"))]
    for line in models[part::4]:
        file = corpus / line["file"]
        assert edgeproof.inspect(file).hashes[file.name] == line["sha256"]
        if "edgetpu" in file.name:
            assert "libedgetpu" in checked(file).rows[0].notes[0].message
        elif "vela" in file.name:
            assert "is compiled for" in refusal(checked, file)
        elif "yunet" in file.name:
            assert "--shape" in refusal(checked, file)
        else:
            result = checked(file)
            home = result.rows[0]
            assert home.status == "ok", file
            assert home.verdict != "fail" or "int8-saturation" in notes(home), file
            # On generated data, detectors and the like find too little to judge by.
            assert home.verdict != "unchecked" or result.groups[0].task in ("detection", "keypoints", "segmentation")
            assert (result.rows[-1].status == "unsupported") == line["openvino_runs"].startswith("no"), file
