"""What is timed is what is checked."""

import builders
import numpy as np
import pytest
from helpers import checked, notes, quick, saved, verdicts

import edgeproof
from edgeproof.render import terminal
from edgeproof.worker import verifying

# The checks make 10 calls on generated data.
LATE = "faulty:cpu,after=16,fault="


def test_a_runtime_that_goes_wrong_only_while_it_is_timed_fails_and_never_wins(faulty):
    faults = ["nan", "infinite", "zeros", "stuck", "lags", "slightly", "empty", "nan,until=17", "zeros,until=17"]
    result = quick(builders.double(), on=["faulty:cpu,ms=2", *(LATE + fault for fault in faults)], runs=30)
    assert verdicts(result) == ["pass"] + ["fail"] * len(faults) and result.best == 0
    assert {(row.checks.runtime.verdict, row.checks.timed.rule) for row in result.rows[1:]} == {
        ("pass", "timed-outputs-differ")
    }
    assert notes(result.rows[1])["timed-outputs-differ"] == (
        "While it was timed, it gave other answers than when it was checked, so its times do not count. "
        "The output y holds NaN."
    )
    assert "Timed inferences: against its checked outputs" in terminal.result_text(result)
    assert verdicts(edgeproof.report(result.folder, anonymous=True)) == verdicts(result)


def test_every_call_of_a_sound_runtime_is_verified_and_rounding_is_no_fault(faulty):
    exact, jittering = quick(builders.double(), on=["faulty:cpu", "faulty:cpu,fault=jitters"], runs=20).rows
    # The first call, and one before each of the 20 turns.
    assert (exact.verdict, exact.checks.timed.summary) == ("pass", "identical in 41 of 41 inferences")
    assert (jittering.verdict, jittering.checks.timed.summary) == ("pass", "within rounding in 41 of 41 inferences")


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ({"streams": 2}, "With --streams 2"),
        ({"rate": 100}, "With --rate 100"),
        ({"sustain": 1}, "With --sustain 1"),
        ({"energy": True}, "With --energy"),
        ({"batch": 4}, "With --batch 4"),
    ],
)
def test_each_load_pattern_is_verified(faulty, pattern, words):
    model = builders.onnx_model("open.onnx", "(float[N,2] x) => (float[N,2] y) { y = Add(x, x) }")
    routes = ["faulty:many,fault=jitters", "faulty:many,fault=zeros,after=100"]
    result = checked(model, on=routes, shapes="x=1x2", duration=0.2, **pattern)
    assert verdicts(result) == ["pass", "fail"] and result.rows[1].checks.timed.reason.startswith(words)


@pytest.mark.parametrize("runs", [0, 4])
def test_a_fault_that_takes_two_calls_at_once_fails(faulty, runs):
    routes = [f"faulty:many,ms=1,{each}" for each in ("streams=2", "fault=crosstalk", "fault=crosstalk,streams=2")]
    assert verdicts(quick(builders.double(), on=routes, runs=runs)) == ["pass", "pass", "fail"]


def test_real_streams_give_the_checked_outputs():
    result = quick(builders.three_products(), on=["ort:cpu,streams=2", "openvino:cpu"], streams=2, duration=0.2)
    assert [(row.verdict, row.checks.timed.verdict) for row in result.rows] == [("pass", "pass")] * 2


def test_state_is_no_fault_and_the_check_says_what_it_could_see():
    (row,) = quick(builders.accumulator(), on="litert:cpu", runs=20).rows
    assert row.verdict == "pass" and row.checks.timed.summary.startswith("no NaN or infinity in 41 of 41 inferences")


def test_noise_is_no_fault():
    text = "(float[1,64] x) => (float[1,64] y) { n = RandomNormalLike(x) y = Add(x, n) }"
    (row,) = quick(builders.onnx_model("noisy.onnx", text), on="ort:cpu", runs=20).rows
    assert (row.verdict, row.checks.timed.verdict) == ("pass", "pass")


def test_the_samples_do_not_count_as_the_model_s_memory():
    model = builders.onnx_model("sum.onnx", "(float[1,250000] x) => (float[1,1] y) { y = ReduceSum(x) }")
    few, many = (
        quick(model, on="ort:cpu", inputs=saved("x.npy", np.ones((count, 1, 250_000), np.float32))).rows[0]
        for count in (1, 32)
    )
    assert abs(many.memory_mb - few.memory_mb) < 8 and abs(many.model_memory_mb - few.model_memory_mb) < 8


def verifier(*expected):
    return verifying.Verifier([verifying.digest([each]) for each in expected], [()])


def test_of_many_differing_outputs_the_first_and_the_farthest_are_kept():
    right = np.float32([1, 2])
    found = verifier(right)
    for factor in (1, 1.001, 1.002, 3, 1.003, 1):
        found.verify(0, [right * np.float32(factor)])
    report = found.report()
    assert (report["calls"], report["verified"], [each["call"] for each in report["suspects"]]) == (6, 6, [1, 3])


def test_kept_outputs_are_bounded_but_a_nan_is_never_dropped(monkeypatch):
    monkeypatch.setattr(verifying, "KEPT_BYTES", 16)
    right = np.float32([1, 2])
    found = verifier(right, right, right)
    for sample, factor in enumerate((1.001, 1.001, np.nan)):
        found.verify(sample, [right * np.float32(factor)])
    report = found.report()
    assert (report["verified"], [each["sample"] for each in report["suspects"]]) == (2, [0, 2])


def test_under_load_verifying_keeps_to_its_share_of_the_time(monkeypatch):
    ticks = iter(range(0, 10**12, 10**6))
    monkeypatch.setattr(verifying.time, "perf_counter_ns", lambda: next(ticks))
    found = verifier(np.float32([1]))
    found.allow(verifying.UNDER_LOAD)
    for _ in range(1000):
        found.verify(0, [np.float32([1])], 10**6)
    assert found.report()["verified"] < 40
