"""The GPU routes, really run on Vulkan in software."""

import os
import sys
from pathlib import Path

import builders
import numpy as np
import onnxruntime_ep_webgpu
import pytest
from helpers import checked, notes, outputs, quick, saved, verdicts

import edgeproof
from edgeproof import example
from edgeproof.example.images import draw_images
from edgeproof.worker.drivers import native_log, vulkan

pytestmark = pytest.mark.usefixtures("lavapipe")
MODELS = {"ort": builders.three_products, "litert": builders.split_by_normalization}


@pytest.mark.parametrize(
    ("file", "precision"),
    [("onnx/mnist-8.onnx", "fp32"), ("onnx/squeezenet_fp16.onnx", "fp16"), ("tflite/resnet_fp32.tflite", "fp16")],
)
def test_real_models_agree_with_the_cpu_and_are_labelled_software(corpus, file, precision):
    runtime = "ort" if file.endswith("onnx") else "litert"
    (gpu,) = checked(corpus / file, on=f"{runtime}:gpu", inputs=corpus / "images/cat.bmp").rows
    placement = gpu.placement
    assert gpu.verdict == "pass"
    assert (placement.evidence, placement.software, placement.mac_share) == ("observed", True, 1)
    assert placement.device.startswith("llvmpipe") and placement.api.startswith("WebGPU on Vulkan 1.")
    assert placement.precision == precision and placement.memory_after_mb > 0


@pytest.mark.parametrize(("runtime", "model"), [("ort", example.ONNX), ("litert", example.TFLITE)])
def test_a_gpu_is_timed_against_the_cpu_and_software_is_never_best(runtime, model):
    picture = saved("x.npy", draw_images(1, seed=0)[0] / 255)
    result = quick(model, on=[f"{runtime}:cpu", f"{runtime}:gpu"], inputs=picture)
    assert (verdicts(result), result.best) == (["pass", "pass"], 0)
    gpu = result.rows[1]
    assert min(gpu.submit_ms, gpu.readback_ms) > 0 and max(gpu.submit_ms, gpu.readback_ms) < gpu.latency_ms.max
    assert (gpu.versus_cpu.row, gpu.versus_cpu.top1_same, gpu.versus_cpu.top5_same) == (0, 1, 1)
    assert gpu.versus_cpu.speedup.value == pytest.approx(gpu.speedup.value)
    text = edgeproof.export(result)
    assert "(software)" in text and "match on 1" in text and max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("runtime", MODELS)
def test_the_driver_itself_logs_a_dispatch_for_every_timed_call(runtime, monkeypatch):
    monkeypatch.setenv("LVP_CMD_DEBUG", "1")
    wrapper = Path("python").absolute()
    wrapper.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@" 2>> driver.log\n')
    wrapper.chmod(0o755)

    def dispatches(device, runs):
        Path("driver.log").write_text("")
        (row,) = quick(MODELS[runtime](), on=f"{runtime}:{device},python={wrapper}", runs=runs).rows
        assert row.calls == runs
        return Path("driver.log").read_text().count("VK_CMD_DISPATCH")

    assert dispatches("gpu", 42) >= dispatches("gpu", 2) + 40
    assert dispatches("cpu", 2) == 0


def test_a_forced_split_in_onnx_runtime_is_reported_exactly():
    routes = ["ort:gpu", *(f"ort:gpu,forceCpuNodeNames={names}" for names in ("middle", "first+middle+last"))]
    result = quick(builders.three_products(), on=routes)
    whole, split, none = result.rows
    assert (whole.placement.ops_on_device, whole.placement.partitions, whole.placement.split_by) == (3, 1, [])
    placement = split.placement
    assert (placement.ops, placement.ops_on_device, placement.partitions) == (3, 2, 2)
    assert (placement.left_over, placement.mac_share) == ({"MatMul": 1}, pytest.approx(64 / 192))
    assert [(op.type, op.name, op.index) for op in placement.split_by] == [("MatMul", "middle", 1)]
    assert [stretch.on_device for stretch in placement.stretches] == [True, False, True]
    assert split.verdict == "pass" and split.latency_ms.p50 and "33.3% of the MACs" in notes(split)["partial-offload"]
    assert (none.status, none.latency_ms.p50) == ("unsupported", None) and "took none" in notes(none)["unsupported"]
    assert result.best is None and "software" in result.groups[0].advice


def test_a_split_in_litert_is_reported_exactly_and_fails_require_offload():
    routes = ["litert:cpu", "litert:gpu,precision=f32"]
    result = checked(builders.split_by_normalization(), on=routes, require_offload=True)
    placement = result.rows[1].placement
    assert (placement.ops, placement.ops_on_device, placement.partitions, placement.precision) == (3, 1, 1, "fp32")
    assert (placement.left_over, placement.mac_share) == ({"L2_NORMALIZATION": 1, "FULLY_CONNECTED": 1}, 0.75)
    assert [(op.type, op.index) for op in placement.split_by] == [("L2_NORMALIZATION", 1)]
    assert verdicts(result) == ["pass", "fail"] and result.rows[1].checks.runtime.verdict == "pass"


def test_litert_gpu_keeps_names_apart_and_takes_an_open_batch():
    graph = builders.multiplier({"z": 2, "a": 3}, shape=(-1, 4))
    graph.signature("serving_default", {"x": graph.inputs[0]}, {"z": graph.outputs[0], "a": graph.outputs[1]})
    data = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    model = builders.tflite_model("m.tflite", graph)
    result = checked(model, on="litert:gpu", inputs=saved("x.npy", data), shapes={"x": (3, 4)})
    assert verdicts(result) == ["pass"]
    np.testing.assert_array_equal(outputs(result)["z"], data * 2)
    np.testing.assert_array_equal(outputs(result)["a"], data * 3)


def test_a_plugin_is_loaded_by_its_path():
    library = onnxruntime_ep_webgpu.get_library_path()
    routes = [f"ort:plugin,library={library}{more}" for more in (",forceCpuNodeNames=last", ",index=7")]
    result = checked(builders.three_products(), on=[*routes, "ort:plugin,library=absent.so"])
    assert verdicts(result) == ["pass", "unavailable", "unavailable"]
    assert (result.rows[0].placement.software, result.rows[0].placement.ops_on_device) == (True, 2)


@pytest.mark.parametrize("runtime", MODELS)
def test_without_a_driver_there_is_a_reason_and_no_time(runtime, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", os.devnull)
    (row,) = quick(MODELS[runtime](), on=f"{runtime}:gpu").rows
    assert (row.status, row.latency_ms.p50) == ("unavailable", None)
    assert "Vulkan lists no device" in notes(row)["unavailable"]


def test_a_software_device_does_not_run_unless_it_is_named():
    assert [row.route.split(",")[0] for row in checked(builders.double()).rows] == ["ort:cpu", "openvino:cpu"]


@pytest.mark.parametrize(("log", "software"), [("llvmpipe", True), ("Radeon", False), (None, None)])
def test_of_two_devices_the_one_that_was_opened_counts(monkeypatch, log, software):
    both = [vulkan.Device("Radeon", "1.3", False, None), vulkan.Device("llvmpipe", "1.3", True, None)]
    monkeypatch.setattr(vulkan, "devices", lambda: both)
    monkeypatch.setattr(native_log, "so_far", lambda: f'DRIVER: Using "{log}" with driver: "x.so"' if log else "")
    opened = vulkan.opened()
    assert (opened and opened["software"]) is software


def test_gpu_profiles_say_whose_clock_they_are_on():
    (ort,) = checked(builders.three_products(), on="ort:gpu", profile=True).rows
    assert ort.profile.queued and [op.name for op in ort.profile.operators] == ["first", "middle", "last"]
    (litert,) = checked(builders.split_by_normalization(), on="litert:gpu", profile=True).rows
    assert not litert.profile.queued
    assert [op.device for op in litert.profile.operators][-2:] == ["CPU", "CPU"]
    assert litert.profile.operators[0].device == "llvmpipe" and "Matrix product" in litert.profile.families


def test_an_unknown_version_of_litert_is_timed_but_proves_nothing(double):
    double("newer-litert")
    (row,) = quick(builders.split_by_normalization(), on="litert:gpu", profile=True).rows
    assert (row.verdict, row.placement.evidence, row.placement.software, row.profile) == ("pass", "unknown", True, None)
    assert "9.0.0" in notes(row)["placement-unknown"] and "9.0.0" in notes(row)["profile-failed"] and row.calls


def test_work_in_a_branch_is_not_hidden_by_a_namesake_in_the_main_graph():
    text = """(float[1,4] x, double[4,4] v) => (double[4,4] y, float[1,4] q) {
        q = MatMul(x, w)
        s = ReduceSum<keepdims = 0>(x)
        c = Less(s, big)
        y = If(c) <then_branch = t () => (double[4,4] o) { o = MatMul(v, v) },
                   else_branch = e () => (double[4,4] n) { n = Neg(v) }>
    }"""
    model = builders.onnx_model("m.onnx", text, w=np.eye(4, dtype=np.float32), big=np.float32(1e9))
    (row,) = checked(model, on="ort:gpu", require_offload=True).rows
    assert (row.verdict, row.placement.left_over, row.placement.mac_share) == ("fail", {"MatMul": 1}, None)
    assert row.placement.precision == "fp32"


def test_the_body_of_a_loop_counts_and_the_profile_goes_on_after_it():
    gpu, cpu = checked(builders.dense_loop(), on=["litert:gpu,precision=f32", "litert:cpu"], profile=True).rows
    assert (gpu.verdict, gpu.placement.ops, gpu.placement.left_over["WHILE"]) == ("pass", 5, 1)
    assert gpu.placement.partitions >= 2 and "loops" in notes(gpu)["profile-failed"]
    assert [op.type for op in cpu.profile.operators if op.index is not None] == ["WHILE", "FULLY_CONNECTED"]


def test_a_failure_that_fp32_cures_says_so():
    # fp16 holds these inputs in steps of a half.
    graph = builders.multiplier({"y": 1})
    graph.outputs, scaled = [graph.tensor("rest", (1, 4), np.float32)], graph.outputs
    graph.op("ADD", [*scaled, graph.constant("offset", np.float32([-1000]))], graph.outputs, builders.options("Add"))
    data = saved("x.npy", np.random.default_rng(0).uniform(1000, 1001, (8, 4)).astype(np.float32))
    result = checked(
        builders.tflite_model("m.tflite", graph), inputs=data, on=["litert:gpu", "litert:gpu,precision=f32"]
    )
    assert verdicts(result) == ["fail", "pass"] and "narrow-floats" not in notes(result.rows[1])
    assert notes(result.rows[0])["narrow-floats"].endswith("fp16. It goes away with --on litert:gpu,precision=f32.")
