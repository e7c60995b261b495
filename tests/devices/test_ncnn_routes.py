"""ncnn on the CPU, and on Vulkan in software."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import onnx_model
from helpers import checked, notes, outputs, quick, saved, verdicts
from ncnn_models import dense, ncnn_model, plain, tagged

import edgeproof
from edgeproof import example
from edgeproof.planning.routes import parse_route
from edgeproof.tuning.script import pinned
from edgeproof.worker.runtimes.ncnn import NO_FP16, float_precision

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.normal(size=(16, 64)).astype(np.float32), RANDOM.normal(size=(4, 64)).astype(np.float32)
# The relative error that each precision leaves in a product of those.
ERRORS = {"fp32": (0, 1e-6), "fp16": (1e-5, 2e-3), "bf16": (1e-3, 2e-2)}


def assert_errors_fit_the_labels(result):
    for number, row in enumerate(result.rows):
        found, exact = outputs(result, number)["y"][:, 0], X.astype(np.float64) @ WEIGHTS.T
        low, high = ERRORS[row.placement.precision]
        assert low <= np.linalg.norm(found - exact) / np.linalg.norm(exact) < high


def test_the_precision_is_what_really_ran():
    on = ["ncnn:cpu,precision=f32", "ncnn:cpu,precision=bf16", "ncnn:cpu,precision=f16", "ncnn:cpu,threads=2"]
    result = checked(dense("m.param", WEIGHTS), on=on, inputs=saved("x.npy", X))
    assert verdicts(result) == ["pass"] * 4
    assert [row.placement.precision for row in result.rows[:2]] == ["fp32", "bf16"]
    assert [row.placement.threads for row in result.rows] == [1, 1, 1, 2]
    assert_errors_fit_the_labels(result)


def test_the_precision_on_the_gpu(lavapipe):
    on = ["ncnn:gpu", "ncnn:gpu,precision=f16", "ncnn:gpu,precision=bf16"]
    result = checked(dense("m.param", WEIGHTS), on=on, inputs=saved("x.npy", X), timeout=60)
    assert verdicts(result) == ["pass"] * 3
    assert [row.placement.precision for row in result.rows] == ["fp32", "fp16", "bf16"]
    assert all(row.placement.software and "llvmpipe" in row.placement.device for row in result.rows)
    assert_errors_fit_the_labels(result)


@pytest.mark.parametrize(
    ("kind", "able", "mask", "x86", "precision"),
    [
        ("Convolution", True, 0, False, "fp16"),
        ("Convolution", True, NO_FP16, False, "fp32"),
        ("Convolution", False, 0, False, "fp32"),
        ("InnerProduct", False, 0, False, "fp16"),
        ("Concat", True, 0, True, "fp32"),
    ],
)
def test_which_layers_take_fp16_on_a_cpu(kind, able, mask, x86, precision):
    options = SimpleNamespace(use_vulkan_compute=False, use_bf16_storage=False, use_fp16_storage=True)
    layer = SimpleNamespace(type=kind, support_fp16_storage=able)
    assert float_precision(layer, options, mask, x86, converts_fp16=True) == precision


def test_an_int8_file():
    scales = 127 / abs(WEIGHTS).max(axis=1)
    stored = tagged(np.round(WEIGHTS * scales[:, None]), "int8") + plain(scales) + plain([127 / abs(X).max()])
    model = ncnn_model("m.param", "Input x 0 1 x 0=64", "InnerProduct dense 1 1 x y 0=16 2=1024 8=2", weights=stored)
    result = checked(model, inputs=saved("x.npy", X))
    assert (result.rows[0].verdict, result.rows[0].placement.kernels) == ("pass", {"int8": 1})
    np.testing.assert_allclose(outputs(result)["y"][:, 0], X @ WEIGHTS.T, atol=0.4)


def test_a_wrong_conversion_fails_at_its_layer():
    text = "(float[1,64] x) => (float[1,16] y) { a = Tanh(x) y = MatMul(a, w) }"
    source, wrong = onnx_model("m.onnx", text, w=WEIGHTS.T), WEIGHTS + 0.3 * WEIGHTS[::-1]
    layers = "Input in0 0 1 in0", "TanH first 1 1 in0 1", "InnerProduct second 1 1 1 out0 0=16 2=1024"
    models = [ncnn_model(name, *layers, weights=tagged(w)) for name, w in (("a.param", WEIGHTS), ("b.param", wrong))]
    result = checked(source, *models, inputs=saved("x.npy", X), locate=True)
    right, spoiled = (row for row in result.rows if row.route.startswith("ncnn"))
    assert (right.verdict, spoiled.verdict) == ("pass", "fail")
    assert "operator 1, InnerProduct (second)" in notes(spoiled)["first-divergence"]


def test_samples_of_several_shapes_whose_channels_are_not_aligned():
    model = ncnn_model("m.param", "Input x 0 1 x 0=-1 1=-1 2=5", "BinaryOp double 1 1 x y 0=2 1=1 2=2.0")
    Path("in").mkdir()
    for side in (3, 7):
        saved(f"in/{side}.npy", np.asfortranarray(np.arange(5.0 * side * side).reshape(1, 5, side, side)))
    result = quick(model, inputs="in")
    assert verdicts(result) == ["pass"]
    first = next(iter(outputs(result).values()))
    np.testing.assert_array_equal(first.ravel()[:45], np.arange(45) * 2)


def test_what_ncnn_cannot_run_costs_a_row():
    model = ncnn_model("m.param", "Input x 0 1 x", "ReLU relu 1 1 x y")
    (row,) = checked(model, shapes={"x": (3, 8, 8)}).rows
    assert row.status == "unsupported" and "batch axis of 1" in notes(row)[row.status]
    (row,) = checked(ncnn_model("own.param", "Input x 0 1 x 0=4", "YoloV5Focus focus 1 1 x y")).rows
    assert row.status == "unsupported" and "YoloV5Focus" in notes(row)[row.status]


def test_layers_without_vulkan_are_left_to_the_cpu(lavapipe):
    # Bit 4 of parameter 31 keeps a layer off the GPU.
    layers = "ReLU a 1 1 x 1", "CumulativeSum b 1 1 1 2", "TanH c 1 1 2 3", "Sigmoid d 1 1 3 y 31=16"
    (row,) = checked(ncnn_model("m.param", "Input x 0 1 x 0=8", *layers), on="ncnn:gpu").rows
    assert (row.verdict, row.placement.partitions) == ("pass", 2)
    assert row.placement.left_over == {"CumulativeSum": 1, "Sigmoid": 1}
    assert [(each.name, each.index) for each in row.placement.split_by] == [("b", 1), ("d", 3)]
    (row,) = quick(ncnn_model("idle.param", "Input x 0 1 x 0=8", "CumulativeSum b 1 1 x y"), on="ncnn:gpu").rows
    assert (row.status, row.latency_ms.p50) == ("unsupported", None)


def test_the_gpu_never_falls_back_to_the_cpu(lavapipe, monkeypatch):
    (row,) = quick(example.NCNN, on="ncnn:gpu,index=7").rows
    assert row.status == "unavailable" and "index=7" in notes(row)[row.status]
    monkeypatch.setenv("VK_ICD_FILENAMES", str(Path("none.json").absolute()))
    (row,) = quick(example.NCNN, on="ncnn:gpu").rows
    assert row.status == "unavailable" and "Vulkan" in notes(row)[row.status]


def test_doctor_tries_both_devices(lavapipe):
    assert [each.status for each in edgeproof.doctor(on=["ncnn:cpu", "ncnn:gpu"]).routes] == ["ok", "ok"]


def test_a_script_keeps_the_precision_that_was_checked():
    (route,) = parse_route("ncnn:cpu")
    assert pinned(route, ["fp32"]).options == {"precision": "f32"}
    assert pinned(route, ["fp32", "fp16"]).options == {}
