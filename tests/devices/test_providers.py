"""ONNX Runtime's providers for hardware that this machine lacks, over doubles that refuse what the real ones refuse."""

import json
import os
import subprocess
import sys
from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from helpers import checked, notes, outputs, quick, saved, verdicts

import edgeproof
from edgeproof.planning import routes
from edgeproof.schema.plan import Route
from edgeproof.tuning.priors import Priors
from edgeproof.tuning.script import script_text
from edgeproof.worker.runtimes.ort import engines, providers


@pytest.fixture(autouse=True)
def on_ampere(double, monkeypatch):
    double("providers")
    monkeypatch.setenv("DOUBLE_CAPABILITY", "8")


def product(name="product.onnx", seed=0):
    """Its sums cancel most of what they add up, so TF32 leaves less than the 60 dB of fp32."""
    weights = np.random.default_rng(seed).normal(size=(32, 8)).astype(np.float32)
    text = "(float[1,32] x) => (float[1,8] y) { s = Add(x, b) p = MatMul(s, w) y = Sub(p, c) }"
    offset = np.full((1, 32), 6, np.float32)
    return builders.onnx_model(name, text, w=weights, b=offset, c=offset @ weights)


def samples(count=8):
    return saved("x.npy", np.random.default_rng(1).normal(size=(count, 32)).astype(np.float32))


def precisions(result):
    return [row.placement.precision for row in result.rows]


def builds():
    return len(Path("builds.log").read_text().split())


def test_tf32_is_named_and_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setenv("DOUBLE_ROUNDS", "1")
    result = checked(product(), inputs=samples(), on=["ort:cuda", "ort:cuda,use_tf32=0", "ort:tensorrt"])
    assert verdicts(result) == ["pass"] * 3 and precisions(result) == ["tf32", "fp32", "tf32"]
    (error,) = result.rows[0].checks.runtime.errors
    assert error.limit_db == 40 < error.snr_db < 60
    assert "use_tf32=0" in notes(result.rows[0])["precision-differs"]
    monkeypatch.setenv("DOUBLE_FAULT", "coarse")
    assert verdicts(checked(product(), inputs=samples(), on="ort:cuda")) == ["fail"]


@pytest.mark.parametrize(("name", "value"), [("DOUBLE_CAPABILITY", "7"), ("NVIDIA_TF32_OVERRIDE", "0")])
def test_an_older_gpu_and_nvidias_switch_keep_fp32(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert precisions(checked(product(), on=["ort:cuda", "ort:tensorrt"])) == ["fp32", "fp32"]


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("ultraface_slim320.onnx", {"normalize": "signed"}),
        ("yunet_n_dynamic.onnx", {"normalize": "raw", "bgr": True, "shapes": {"input": (1, 3, 320, 320)}}),
        ("mnist-8.onnx", {}),
    ],
)
def test_sound_models_pass_in_tf32(corpus, monkeypatch, file, arguments):
    monkeypatch.setenv("DOUBLE_ROUNDS", "1")
    (row,) = checked(corpus / "onnx" / file, inputs=corpus / "images", on="ort:cuda", **arguments).rows
    assert (row.verdict, row.placement.precision) == ("pass", "tf32")
    assert min(error.snr_db for error in row.checks.runtime.errors) < 80


def test_a_search_tries_true_fp32_where_tf32_fails():
    cures = Priors(None, 1, None, [], "latency").cures(None, Route("ort", "cuda"), False)
    assert [route.options for _, route in cures] == [{"use_tf32": "0"}]


@pytest.mark.parametrize(
    ("provider", "given", "sent"),
    [
        ("tensorrt", {"trt_fp16_enable": "1", "trt_dla_core": "1"}, {"trt_fp16_enable": "True", "trt_dla_core": "1"}),
        ("tensorrt", {"trt_force_timing_cache": "off"}, {"trt_force_timing_cache": "False"}),
        ("dml", {"disable_metacommands": "1", "device_id": "0"}, {"disable_metacommands": "True", "device_id": "0"}),
        ("qnn", {"enable_htp_fp16_precision": "true"}, {"enable_htp_fp16_precision": "1"}),
    ],
)
def test_a_switch_is_spelled_as_its_provider_wants(provider, given, sent):
    assert providers.spelled(provider, given) == sent


def test_what_is_no_switch_or_no_option_is_refused():
    rows = checked(product(), on=["ort:tensorrt,trt_fp16_enable=2", "ort:tensorrt,use_tf32=0"]).rows
    assert "Give 1 or 0" in notes(rows[0])["unsupported"] and "option: use_tf32" in notes(rows[1])["unsupported"]


@pytest.mark.parametrize("fault", ["", "old"])
def test_a_compiled_kernel_has_the_precision_of_its_options(monkeypatch, fault):
    monkeypatch.setenv("DOUBLE_FAULT", fault)
    on = ["ort:tensorrt,trt_fp16_enable=1", "ort:qnn", "ort:coreml", "ort:directml,disable_metacommands=1"]
    result = checked(builders.three_products(), on=on)
    assert verdicts(result) == ["pass"] * 4 and precisions(result) == ["fp16", "fp16", None, "fp32"]
    assert [row.placement.ops_on_device for row in result.rows] == [3] * 4
    assert [row.placement.device for row in result.rows[1:]] == ["QNN HTP", "CoreML", "DirectML GPU"]


def test_options_do_not_tell_what_becomes_of_a_quantized_file():
    on = ["ort:qnn", "ort:dml", "ort:tensorrt,trt_int8_enable=1"]
    assert precisions(checked(builders.saturating(), on=on)) == [None, None, "int8"]


def test_directml_only_queues_its_kernels():
    (row,) = checked(product(), on="ort:dml", profile=True).rows
    assert row.profile.queued


def test_directml_without_such_a_device_is_unavailable_and_an_id_overrides_the_filter():
    absent, by_id = checked(product(), on=["ort:dml,device_filter=npu", "ort:dml,device_filter=npu,device_id=0"]).rows
    assert (absent.status, by_id.placement.device, by_id.placement.precision) == ("unavailable", "DirectML GPU", "fp32")
    assert providers.usual_precision("dml", {"device_filter": "npu"}) is None


@pytest.mark.parametrize(
    ("route", "accelerator"),
    [
        ("ort:qnn,backend_path=C:\\qnn\\QnnCpu.dll", False),
        ("ort:qnn,backend_path=/opt/cpu/libQnnHtp.so", True),
        ("ort:plugin,library=qnn.so,backend_type=cpu", False),
        ("ort:coreml,MLComputeUnits=CPUAndGPU", True),
        ("ort:xnnpack", False),
        ("ort:openvino", False),
        ("ort:openvino,device_type=NPU", True),
    ],
)
def test_options_decide_whether_a_provider_is_an_accelerator(route, accelerator):
    assert routes.device_of(routes.parse_route(route)[0]).accelerator == accelerator


def test_a_provider_on_the_cpu_is_labelled_and_judged_as_the_cpu():
    # With an interpreter of its own, a worker for the CPU starts afresh, and so meets the double.
    on = [f"ort:{each},python={sys.executable}" for each in ("qnn,backend_type=cpu", "coreml,MLComputeUnits=CPUOnly")]
    result = checked(product(), on=on)
    found = [(row.placement.device, row.placement.accelerator) for row in result.rows]
    assert found == [("QNN CPU", False), ("CoreML CPU", False)]
    assert [row.checks.runtime.errors[0].limit_db for row in result.rows] == [60, 60]


def test_an_engine_is_built_once_and_may_take_longer_than_a_load(monkeypatch):
    monkeypatch.setenv("DOUBLE_BUILD_SECONDS", "6")
    (row,) = quick(product(), on="ort:tensorrt", timeout=5, profile=True).rows
    assert (row.verdict, builds()) == ("pass", 1) and row.placement.build_seconds >= 6 > row.load_ms / 1000
    (again,) = checked(product(), on="ort:tensorrt").rows
    assert builds() == 1 and notes(again)["engine-built"] == notes(row)["engine-built"]


def test_other_weights_or_options_get_another_engine_and_a_damaged_one_is_built_again():
    def with_weights(seed):
        Path("weights").unlink(missing_ok=True)
        model = onnx.load(product(seed=seed))
        onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        return "m.onnx"

    assert (
        verdicts(checked(with_weights(0), on=["ort:tensorrt", "ort:tensorrt,trt_min_subgraph_size=2"])) == ["pass"] * 2
    )
    assert (verdicts(checked(with_weights(1), on="ort:tensorrt")), builds()) == (["pass"], 3)
    for engine in Path(os.environ["EDGEPROOF_CACHE"]).glob("tensorrt/*/*.engine"):
        engine.write_bytes(b"")
    assert (verdicts(checked("m.onnx", on="ort:tensorrt")), builds()) == (["pass"], 4)


def test_a_users_own_cache_and_calibration_table_are_used():
    Path("table").write_text("scales")
    table = "ort:tensorrt,trt_int8_calibration_table_name=table"
    own = "ort:tensorrt,trt_engine_cache_enable=1,trt_engine_cache_path=mine"
    assert verdicts(checked(product(), on=[table, own])) == ["pass", "pass"]
    assert json.loads(Path("provider-options.json").read_text())[0][1]["trt_engine_cache_path"] == "mine"
    assert list(Path("mine").glob("*.engine"))


@pytest.mark.parametrize("offset", [-30, -15, -5])
def test_a_weight_file_is_found_wherever_its_name_lies(offset):
    path = Path("m.onnx").absolute()
    path.write_bytes(bytes((1 << 18) + offset) + b"\n\x08location\x12\x0bweights.bin" + bytes(9))
    for name in ("weights.bin", "other.bin"):
        Path(name).touch()
    assert engines._weight_files(str(path), ".") == [os.path.join(".", "weights.bin")]


@pytest.mark.parametrize("text", ["ort:tensorrt,trt_fp16_enable=1", "ort:cuda,enable_cuda_graph=1"])
def test_a_winners_script_is_taken_by_its_provider_and_follows_its_inputs(text):
    model = builders.double()
    Path("s.py").write_text(script_text(edgeproof.inspect(model), model, routes.parse_route(text)[0], [(1, 2)], ["x"]))
    calls = "print([run({'x': np.full((1, 2), k, np.float32)})['y'].mean().item() for k in (1, 2, 3)])"
    code = f"import numpy as np, runpy; run = runpy.run_path('s.py')['load'](); {calls}"
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [2, 4, 6]


def test_a_cuda_graph_follows_its_inputs():
    on = ["ort:cpu", "ort:cuda,enable_cuda_graph=1", "ort:tensorrt,trt_cuda_graph_enable=1"]
    result = quick(product(), inputs=samples(), on=on, runs=16)
    assert verdicts(result) == ["pass"] * 3 and result.rows[1].placement.evidence == "observed"
    for row in (1, 2):
        np.testing.assert_equal(outputs(result, row), outputs(result, 0))


def test_a_cuda_graphs_outputs_and_inputs_outlive_later_calls():
    code = f"""
import numpy as np
from edgeproof.worker.runtimes import ort
edges = {{"inputs": [{{"tensor": "x"}}], "outputs": [{{"tensor": "y"}}]}}
route = {{"device": "cuda", "threads": 1, "options": {{"enable_cuda_graph": "1"}}}}
session = ort.open(dict(edges, path={builders.double()!r}, **route))
inputs, kept = [np.full(session.session.get_inputs()[0].shape, k, np.float32) for k in (1, 2, 3)], []
for each in inputs:
    session.submit([each])
    kept += session.read()
print([float(each.mean()) for each in inputs + kept])
"""
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [1, 2, 3, 2, 4, 6]
