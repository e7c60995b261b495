"""vart:dpu, through doubles of the modules xir and vart and of the board's tools."""

import json
import os
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import xmodels
from helpers import checked, cli, notes, outputs, quick, refusal, saved, verdicts

import edgeproof
from edgeproof.devices.dpu import runtime
from edgeproof.devices.dpu.runtime import tools as dpu
from edgeproof.devices.dpu.runtime.session import compute
from edgeproof.worker.runtimes.base import Unavailable
from edgeproof.worker.streams import time_lanes

DOUBLES = Path(__file__).parents[1] / "support/doubles/vitis"
BOTH = ["ort:cpu", "vart:dpu"]


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(DOUBLES))
    monkeypatch.setenv("DOUBLE_DPU", hex(xmodels.B4096))


@pytest.fixture
def board(modules, monkeypatch):
    monkeypatch.setenv("PATH", str(DOUBLES / "bin"), prepend=os.pathsep)


@pytest.fixture
def samples():
    return saved("x.npy", np.float32(np.random.default_rng(0).uniform(-1, 1, (20, 3, 8, 10))))


def calls():
    return [line.split() for line in Path("calls.log").read_text().splitlines()]


def test_outputs_are_scaled_and_checked_against_a_twin_of_another_layout_and_other_names(board, samples):
    result = quick(*xmodels.two_heads(), on=BOTH, inputs=samples, require_offload=True)
    assert verdicts(result) == ["pass", "unsupported", "unsupported", "pass"]
    row = result.rows[3]
    assert (row.checks.runtime, row.checks.precision.against, row.checks.precision.samples) == (None, "float.onnx", 20)
    first, second = outputs(result, 3).values()
    for ours, theirs in ((first, "q"), (second, "p")):
        np.testing.assert_allclose(ours.transpose(0, 1, 4, 2, 3), outputs(result)[theirs], atol=0.04)
    assert row.placement.device == "AMD DPU (DPUCZDX8G_ISA1_B4096, 1 core, 300 MHz, 0x101000056010407)"
    assert (row.placement.evidence, row.placement.mac_share, row.placement.untimed) == ("observed", 1, {})
    assert row.runtime == "vart 3.0.0" and row.versus_cpu.row == 0 and "cpu-part-untimed" not in notes(row)


def test_a_wrong_twin_fails(board, samples):
    (_, row) = checked(*xmodels.two_heads(twin_seed=5), on="vart:dpu", inputs=samples, locate=True).rows
    assert (row.status, row.verdict, row.checks.precision.verdict) == ("ok", "fail", "fail")


def test_a_dense_layer_that_became_a_convolution_is_paired(board, samples):
    writer, (kernel,) = xmodels.Writer(), xmodels.kernels(2, (10, 8, 10, 3))
    (scores,) = writer.convolutions(writer.input((1, 8, 10, 3), fix=6), [kernel], fix=4)
    writer.on("CPU").op("fix2float", scores)
    text = "(float[1,3,8,10] image) => (float[1,10] scores) { s = Conv(image, a) scores = Flatten(s) }"
    twin = xmodels.twin("float.onnx", text, a=kernel)
    (_, row) = checked(twin, writer.save("model.xmodel"), on="vart:dpu", inputs=samples).rows
    assert row.verdict == "pass" and "top-1" in row.checks.precision.summary


def test_a_twin_with_other_outputs_fails(board, samples):
    twin = Path(xmodels.classifier()[0]).rename("other.onnx")
    (_, row) = checked(twin, xmodels.two_heads()[1], on="vart:dpu", inputs=samples).rows
    assert row.verdict == "fail" and "outputs-unpaired" in notes(row)


def test_it_is_the_default_route_and_unchecked_without_a_twin(board):
    result = quick(xmodels.two_heads()[1])
    (row,) = result.rows
    assert (row.route, row.status, row.verdict, result.best) == ("vart:dpu,threads=1", "ok", "unchecked", None)
    assert "run float.onnx model.xmodel" in notes(row)["twin-missing"] and row.latency_ms.p50 > 0


def test_a_twin_given_second_is_not_blamed_for_the_dpu(board):
    result = checked(*reversed(xmodels.two_heads(twin_seed=5)), on=BOTH)
    assert verdicts(result) == ["unsupported", "unchecked", "unchecked", "unsupported"]
    assert "Give that first" in notes(result.rows[1])["twin-missing"]


@pytest.mark.parametrize(("gain", "given", "verdict"), [(1, 2, "pass"), (-1, 2, "fail"), (1, 1, "unchecked")])
def test_expected_outputs_stand_in_for_a_twin(board, gain, given, verdict):
    model, x = xmodels.two_heads()[1], np.float32(np.random.default_rng(0).uniform(-1, 1, (10, 8, 10, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    heads = [np.einsum("nhwcij,oijc->nhwo", windows, k) * gain for k in xmodels.kernels(0, *[(5, 3, 3, 3)] * 2)]
    names = [tensor.name for tensor in edgeproof.inspect(model).outputs]
    expected = saved("y.npz", **dict(zip(names[:given], heads, strict=False)))
    assert verdicts(checked(model, inputs=saved("x.npy", x), expected=expected)) == [verdict]


def test_cpu_subgraphs_are_computed_for_the_check_and_named_as_not_timed(board, samples):
    result = quick(*xmodels.classifier(), on="vart:dpu", inputs=samples)
    row = result.rows[1]
    assert (row.verdict, result.groups[0].task, row.placement.partitions) == ("pass", "classification", 2)
    assert row.placement.untimed == {"fix2float": 2, "tanh": 1, "float2fix": 1, "reshape-fix": 1, "softmax": 1}
    assert "2 subgraphs, back to back" in notes(row)["cpu-part-untimed"] and "softmax" in notes(row)["cpu-part-untimed"]
    assert "leaves out the CPU's part" in result.groups[0].advice
    assert [call[3] for call in calls()[-4:]] == ["subgraph_1@0", "subgraph_3@0"] * 2


def test_labels_give_an_accuracy_without_a_twin(board, samples):
    twin, model = xmodels.classifier()
    truth = outputs(checked(twin, on="ort:cpu", inputs=samples))["classes"].argmax(-1).ravel()
    x = saved("nhwc.npy", np.load(samples)[:16].transpose(0, 2, 3, 1))
    (row,) = checked(model, inputs=x, labels=saved("labels.npy", truth)).rows
    assert row.accuracy.top1 >= 0.8 and row.verdict == "unchecked"


def test_an_unknown_cpu_operator_leaves_the_row_timed_but_unchecked(board, samples):
    result = quick(*xmodels.classifier(between="Mylayer"), on="vart:dpu", inputs=samples)
    row = result.rows[1]
    assert (row.status, row.verdict, result.best) == ("ok", "unchecked", None)
    assert "depend on Mylayer," in notes(row)["cpu-part-unchecked"] and "Mylayer" in row.placement.untimed
    assert [each.shape for each in outputs(result, 1).values()] == [(16, 1, 6, 8, 4)]
    assert [call[3] for call in calls()[-2:]] == ["subgraph_1@0", "subgraph_3@0"]


@pytest.mark.parametrize("tools", ["board", "modules"])
def test_another_fingerprint_is_unsupported_and_the_option_is_named(tools, request):
    """Without the board's tools, only VART's abort tells."""
    request.getfixturevalue(tools)
    (row,) = checked(xmodels.two_heads(fingerprint=0x101000016010407)[1]).rows
    assert (
        row.status == "unsupported" and "Argmax is off for the model and on for the DPU." in notes(row)["unsupported"]
    )
    assert '{"fingerprint":"0x101000056010407"}' in notes(row)["unsupported"]


def test_a_mismatch_is_found_before_vart_is_called(board):
    dpu._ask.cache_clear()
    with pytest.raises(ValueError, match="is not dpu_fingerprint 0x101000056010407"):
        runtime.open({"compiled": {"fingerprint": 0x101000056010400}})
    dpu._ask.cache_clear()


def test_each_thread_has_its_own_runner(board, samples, monkeypatch):
    monkeypatch.setenv("DOUBLE_SECONDS", "0.002")
    (_, row) = quick(*xmodels.two_heads(), on="vart:dpu,threads=3", inputs=samples, runs=6).rows
    assert (row.verdict, row.calls) == ("pass", 6) and "With 3 inferences at once" in notes(row)["throughput"]
    assert row.fps == pytest.approx(3000 / row.latency_ms.mean)
    runners = defaultdict(set)
    for process, runner, _, _ in calls():
        runners[process].add(runner)
    assert {len(each) for each in runners.values()} == {3}
    assert len({thread for process, _, thread, _ in calls() if process == calls()[-1][0]}) >= 3


def test_each_subgraph_has_a_runner_on_each_core(board, samples, monkeypatch):
    monkeypatch.setenv("DOUBLE_CORES", "2")
    (_, row) = quick(*xmodels.classifier(), on="vart:dpu,threads=2", inputs=samples).rows
    cores = defaultdict(set)
    for *_, place in calls():
        cores[place.split("@")[0]].add(place.split("@")[1])
    assert row.status == "ok" and list(cores.values()) == [{"0", "1"}] * 2


def test_a_dpu_that_goes_wrong_while_it_is_timed_does_not_pass(board, samples, monkeypatch):
    monkeypatch.setenv("DOUBLE_RIGHT", "60")
    arguments = {"on": "vart:dpu", "inputs": samples}
    assert checked(*xmodels.two_heads(), **arguments).rows[1].verdict == "pass"
    (_, row) = quick(*xmodels.two_heads(), runs=30, **arguments).rows
    assert row.status == "failed" and "other outputs for the same input" in notes(row)["failed"]


def test_lanes_are_timed_call_by_call_and_an_error_ends_all():
    own = threading.local()

    def lane(ticks):
        return lambda sample: setattr(own, "now", getattr(own, "now", 0) + ticks)

    def verify(sample, outputs, call_ns):
        own.now += 100
        return 100

    reply = time_lanes([lane(3), lane(5)], verify, 4, calls=4, rewarm=True, clock=lambda: getattr(own, "now", 0))
    assert (reply["times_ns"], reply["at_once"]) == ([3, 5, 3, 5], 2)
    assert reply["samples"] == [0, 3, 2, 1]
    with pytest.raises(ZeroDivisionError):
        time_lanes([lane(1), lambda sample: 1 / 0], verify, 4, calls=4, rewarm=False)


def test_on_python_3_7_and_a_dpu_that_takes_batches(board, samples, old_python, monkeypatch):
    monkeypatch.setenv("DOUBLE_BATCH", "6")
    (_, row) = quick(*xmodels.classifier(), on=f"vart:dpu,threads=2,python={old_python}", inputs=samples).rows
    assert (row.verdict, row.placement.api) == ("pass", "VART, 6 samples per inference")


def test_real_files(board, dpu_data, monkeypatch):
    monkeypatch.setenv("DOUBLE_DPU", "0x101000016010407")
    result = checked(*(dpu_data / f"xmodel/{size}_yolox_nano_pt.xmodel" for size in ("b4096", "b512_2_5")))
    assert verdicts(result) == ["unchecked", "unsupported"]
    assert "Size is B512 for the model and B4096 for the DPU." in notes(result.rows[1])["unsupported"]
    assert [each.shape[2] for each in outputs(result).values()] == [52, 26, 13]
    assert "NHWC RGB, 0..255 (a guess)" in result.groups[0].variants[0].inputs[0]
    (row,) = checked(dpu_data / "xmodel/tf2_custom_op_vai2.5.xmodel").rows
    assert (row.status, row.verdict) == ("ok", "unchecked") and "Mylayer" in notes(row)["cpu-part-unchecked"]
    assert "vai_c_xir" in refusal(checked, dpu_data / "xmodel/VoxelNet_int_uncompiled.xmodel")


def test_what_is_missing_is_said(board, monkeypatch):
    model = xmodels.two_heads()[1]
    (health,) = edgeproof.doctor(on="vart:dpu").routes
    assert (health.status, health.runtime) == ("unsupported", "vart 3.0.0") and "B4096, 1 core" in health.message
    monkeypatch.setenv("DOUBLE_STATUS", "-1")
    assert "status -1" in notes(checked(model).rows[0])["failed"]
    monkeypatch.delenv("DOUBLE_DPU")
    assert (
        "show_dpu: Check failed: fd >= 0 (-1 vs. 0) cannot open /dev/dpu"
        in notes(checked(model).rows[0])["unavailable"]
    )
    monkeypatch.delenv("PYTHONPATH")
    done = cli("run", model, "--json")
    (row,) = json.loads(done.stdout)["rows"]
    assert (done.returncode, row["status"]) == (1, "unavailable") and "VART cannot be" in row["notes"][0]["message"]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("zcu102_3cores_softmax", "DPUCZDX8G_ISA1_B4096, 3 cores, 300 MHz, 0x101000056010407"),
        ("kr260_b512_vivado_flow", "DPUCZDX8G_ISA1_B512, 1 core, 275 MHz, 0x101000056010400"),
        ("kv260_vai1.4_isa0", "DPUCZDX8G_ISA0_B4096_MAX_BG2, 1 core, 300 MHz, 0x1000020f6014407"),
    ],
)
def test_real_answers_of_xdputil(name, device, dpu_data, monkeypatch):
    query = (dpu_data / f"outputs/{name}.txt").read_text().rpartition("xdputil query\n")[2]
    monkeypatch.setattr(dpu, "_ask", {dpu.QUERY: (True, query)}.get)
    assert dpu.describe()["device"] == f"AMD DPU ({device})"
    monkeypatch.setattr(dpu, "_ask", {dpu.SHOW: (True, "\n")}.get)
    with pytest.raises(Unavailable, match="lists no core"):
        dpu.fingerprints()


def test_cpu_operators_round_as_the_dpu_does():
    def result(kind, values, shape, scale=None, dtype="float32", **attributes):
        inputs = [{"tensor": "x", "scale": 0.5}]
        step = {"type": kind, "inputs": inputs, "shape": shape, "dtype": dtype, "scale": scale, "bits": 8}
        return compute(step | attributes, {"x": np.int8(values)}).tolist()

    assert result("float2fix", [-3, -1, 1, 3], [4], scale=1, dtype="int8") == [-1, 0, 1, 2]
    assert result("fix", [-128, 1, 127], [3], scale=0.25) == [-32, 0.5, 31.75]
    assert result("transpose", [[2, 4, 6]] * 2, [3, 2], order=[1, 0]) == [[1, 1], [2, 2], [3, 3]]
    assert result("hard-sigmoid", [-8, 0, 8], [3], scale=2**-7, dtype="int8") == [0, 64, 127]
    assert result("hard-swish", [-8, -3, 8], [3]) == [0, -0.375, 4]
    assert (result("relu", [-1, 20], [2]), result("relu6", [-1, 20], [2])) == ([0, 10], [0, 6])
    twice = {"inputs": [{"tensor": "x", "scale": 0.5}, {"tensor": "x", "scale": None}]}
    assert (result("add", [2, 4], [2], **twice), result("mul", [2, 4], [2], **twice)) == ([3, 6], [2, 8])
    assert result("concat", [[2], [4]], [2, 2], axis=1, **twice) == [[1, 2], [2, 4]]
    assert result("sigmoid", [-128, 0, 127], [3]) == pytest.approx([0, 0.5, 1])
