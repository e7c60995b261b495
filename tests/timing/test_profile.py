import json
import math
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import builders
import in_process
import pytest
from helpers import checked, notes, quick, refusal, verdicts

import edgeproof
from edgeproof import example
from edgeproof.analysis.profiles import family
from edgeproof.worker.runtimes import openvino


def test_three_runtimes_side_by_side_and_as_a_trace():
    result = quick(example.TFLITE, example.ONNX, profile=True)
    assert verdicts(result) == ["pass"] * 4
    for row in result.rows:
        profile = row.profile
        assert [op.family for op in profile.operators].count("Convolution") == 4 and not profile.queued
        assert profile.families["Convolution"] > 0
        assert list(profile.families.values()) == sorted(profile.families.values(), reverse=True)
        assert sum(profile.types.values()) == pytest.approx(profile.total_ms) and row.calls == 2
        assert all(op.device and op.kernel for op in profile.operators)
    assert edgeproof.report(result.folder) == result
    text = edgeproof.export(result)
    assert "row 1  row 2  row 3  row 4" in text and max(map(len, text.splitlines())) <= 100
    assert "| Convolution |" in edgeproof.export(result, "markdown")
    events = json.loads(Path(result.folder, "profile.trace.json").read_text())["traceEvents"]
    for number, row in enumerate(result.rows, 1):
        slices = [event for event in events if event["ph"] == "X" and event["pid"] == number]
        assert len(slices) == len(row.profile.operators)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


def test_a_stall_in_one_of_openvino_s_sessions_is_charged_to_no_kernel(monkeypatch):
    def counters(session, inputs, calls):
        return [
            SimpleNamespace(
                node_name=name,
                node_type=name,
                exec_type="ref",
                real_time=timedelta(microseconds=us),
                status=SimpleNamespace(name="EXECUTED" if us else "NOT_RUN"),
            )
            for name, us in zip(("Reorder", "Convolution", "Relu", "FullyConnected"), next(means), strict=True)
        ]

    means = iter([(0, 36, 0, 90), (1, 35, 0, 4), (1, 34, 0, 3), (2, 70, 0, 0), (0, 33, 0, 4)])
    in_process.install(monkeypatch)
    monkeypatch.setattr(openvino.OpenVinoSession, "_counters", counters)
    monkeypatch.setattr(openvino, "PROFILING_SECONDS", math.inf)
    (row,) = quick(example.ONNX, on="openvino:cpu", profile=True).rows
    assert row.profile.types == pytest.approx({"Convolution": 0.035, "FullyConnected": 0.004, "Reorder": 0.001})


def test_litert_kernels_are_the_route_s_own_and_carry_the_file_s_operators(corpus):
    result = checked(
        corpus / "tflite/vww_int8.tflite", on=["litert:cpu", "litert:builtin", "litert:reference"], profile=True
    )
    xnnpack, builtin, reference = (row.profile for row in result.rows)
    # XNNPACK calls these 1x1 convolutions "Fully Connected".
    heavy = [(op.index, op.type) for op in xnnpack.operators if op.family in ("Convolution", "Matrix product")]
    assert heavy == [(op.index, op.type) for op in builtin.operators if op.family in ("Convolution", "Matrix product")]
    assert [op.type for op in xnnpack.operators if op.device == "builtin"] == ["AVERAGE_POOL_2D", "SOFTMAX"]
    assert len(heavy) == 28 and {op.kernel for op in reference.operators} == {"reference"}


def test_a_profiler_that_fails_or_crashes_leaves_the_row_whole(faulty):
    (refused,) = quick(builders.accumulator(), on="litert:cpu", profile=True).rows
    result = quick(builders.double(), on="faulty:cpu", profile=True)
    for row in (refused, *result.rows):
        assert (row.status, row.verdict, row.calls, row.profile) == ("ok", "pass", 2, None)
    assert (
        "Variable tensors" in notes(refused)["profile-failed"] and "Crashed" in notes(result.rows[0])["profile-failed"]
    )
    assert "--profile" in refusal(edgeproof.export, result, "trace")


@pytest.mark.parametrize(
    ("expected", "kinds"),
    [
        ("Convolution", ["CONV_2D", "QLinearConv", "depthwise_conv3x3", "GroupConvolution", "TRANSPOSE_CONV"]),
        ("Conversion", ["Convert", "QuantizeLinear", "DEQUANTIZE"]),
        ("Matrix product", ["FULLY_CONNECTED", "Gemm", "DynamicQuantizeMatMul", "fully_connected_int8"]),
        ("Pooling, reduction", ["MaxPool", "Average Pooling", "MEAN"]),
        ("Elementwise", ["Add", "RELU6", "Clamp", "QLinearAdd"]),
        ("MyOwnThing", ["MyOwnThing"]),
    ],
)
def test_families(expected, kinds):
    assert {family(kind) for kind in kinds} == {expected}
