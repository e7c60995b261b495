"""A call that fails names its sample."""

import sys
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, notes, saved


@pytest.mark.parametrize(("fault", "status"), [("segfault", "crashed"), ("hangs", "timeout"), ("memory", "failed")])
def test_a_crash_a_timeout_and_an_error_name_their_sample(faulty, fault, status):
    data = saved("x.npy", np.arange(16, dtype=np.float32).reshape(8, 2))
    (row,) = checked(builders.double(), inputs=data, on=f"faulty:cpu,fault={fault},after=5", timeout=2).rows
    assert notes(row)[status].startswith("On x.npy[5]: ")


def lookup_with_a_bad_id(sample):
    """ONNX Runtime refuses an index beyond the table, and OpenVINO does not."""
    text = "(float[1,1] x) => (float[1,1] y) { index = Cast<to = 7>(x) sum = Add(index, index) y = Gather(table, sum) }"
    ids = np.zeros((20, 1), np.float32)
    ids[sample] = 9
    return builders.onnx_model("lookup.onnx", text, table=np.float32([1, 2])), saved("x.npy", ids)


@pytest.mark.parametrize("sample", [3, 18], ids=["first batch", "later batch"])
def test_a_reference_names_the_sample_too(sample):
    model, data = lookup_with_a_bad_id(sample)
    refusing, lenient = checked(model, inputs=data, on=["ort:cpu", "openvino:cpu"]).rows
    assert f"On x.npy[{sample}]: The inference failed" in notes(refusing)["failed"]
    assert f"On x.npy[{sample}]: The inference failed" in notes(lenient)["reference-fallback"]


def test_a_board_names_the_sample(monkeypatch, tmp_path):
    ssh = Path("ssh").absolute()
    ssh.write_text('#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("EDGEPROOF_SSH", str(ssh))
    monkeypatch.setenv("EDGEPROOF_LOCK", str(tmp_path / "lock"))
    model, data = lookup_with_a_bad_id(3)
    (row,) = checked(model, inputs=data, on="ort:cpu", host="board", host_python=sys.executable).rows
    assert notes(row)["failed"].startswith("On x.npy[3]: ")


def test_a_model_that_does_not_load_blames_no_sample():
    (row,) = checked(builders.custom_operator("custom.tflite", "Unknown"), on="litert:cpu").rows
    assert notes(row)["unsupported"].startswith("The runtime refused")


def test_the_picture_with_nothing_to_detect_is_named(corpus):
    case = corpus.parent / "cases/19_empty_detections"
    (row,) = checked(case / "det_crashes.onnx", inputs=case / "pictures", on="ort:cpu").rows
    assert "003.png: The inference failed" in notes(row)["failed"]
