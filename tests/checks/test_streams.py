"""State is carried along each recording, and an error that builds up in it is found."""

import wave
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, feed, notes, outputs, quick, refusal, saved, verdicts

import edgeproof
from edgeproof.inputs import streams
from edgeproof.worker import workloads

WINDOW = 160


def summing(name="sum.onnx", state="state", result="state_out", keep=1.0):
    """Gives the sum of all steps so far, and of its state only the share `keep`."""
    text = f"""(float[1,4] x, float[1,4] {state}) => (float[1,4] y, float[1,4] {result}) {{
        y = Add(x, {state})
        {result} = Mul(y, keep)
    }}"""
    return builders.onnx_model(name, text, keep=np.float32(keep))


def steps(count, name="steps.npy", seed=0):
    values = np.random.default_rng(seed).uniform(0.5, 1, (count, 4)).astype(np.float32)
    saved(name, values)
    return values


def first_outputs(result, row=0):
    return outputs(result, row)["y"][:, 0]


def test_state_is_carried_and_reset_between_recordings():
    first, second = steps(5, "a.npy"), steps(7, "b.npy", seed=1)
    result = quick(summing(), inputs=["x=a.npy", "x=b.npy"], on=["ort:cpu", "openvino:cpu,precision=f32"], runs=24)
    assert verdicts(result) == ["pass", "pass"]
    for row in (0, 1):
        expected = np.concatenate([first.cumsum(0), second.cumsum(0)])
        np.testing.assert_allclose(first_outputs(result, row), expected, rtol=1e-6)
        assert result.rows[row].checks.timed.summary.startswith("identical")
    assert "state_out into state" in notes(result.groups[0])["streamed"]


@pytest.mark.parametrize("portion", [None, "2/3"])
def test_state_lasts_from_batch_to_batch_and_through_steps_that_are_not_compared(portion):
    values = steps(200)
    fed = checked(summing(), inputs="x=steps.npy", on="ort:cpu", portion=portion, save_inputs="fed.npz")
    with np.load("fed.npz") as arrays:
        kept = [int(np.flatnonzero((values == each).all(1))[0]) for each in arrays["x"][:, 0]]
        np.testing.assert_allclose(arrays["state"][:, 0], (values.cumsum(0) - values)[kept], rtol=1e-5)
    saved("expected.npz", y=values.cumsum(0), state_out=values.cumsum(0))
    result = checked(summing(), inputs="x=steps.npy", on="ort:cpu", portion=portion, expected="expected.npz")
    assert verdicts(result) == ["pass"] and "expected-differs" not in notes(result.groups[0])
    assert result.groups[0].samples == fed.groups[0].samples == len(kept)


def test_variables_inside_a_file_are_kept_when_asked():
    values = np.random.default_rng(0).uniform(size=(40, 1)).astype(np.float32)
    given = {"inputs": saved("x.npy", values), "on": "litert:cpu", "expected": saved("y.npy", values.cumsum(0))}
    assert verdicts(quick(builders.accumulator(), state="variables", **given)) == ["pass"]
    assert verdicts(checked(builders.accumulator(), **given)) == ["fail"]


@pytest.mark.parametrize(
    ("state", "result"),
    [("h", "hn"), ("h0", "h_n"), ("state", "stateN"), ("in_cache0", "out_cache0"), ("r1i", "r1o"), ("mem", "new_mem")],
)
def test_plain_names_pair_by_themselves(state, result):
    steps(3)
    (pair,) = feed(summing(state=state, result=result), paths="x=steps.npy").stream.carried
    assert (pair.outputs[0].name, pair.slot.name) == (result, state)


def test_other_names_need_the_flag_and_none_turns_it_off():
    steps(3)
    model = summing(state="bias", result="total")
    assert feed(model, paths="x=steps.npy").stream is None
    assert str(feed(model, paths="x=steps.npy", state=("total=bias",)).stream.carried[0]) == "total into bias"
    assert feed(summing(), paths="x=steps.npy", state=("none",)).stream is None


def test_a_length_that_comes_back_out_is_no_state():
    steps(3)
    assert feed(summing(state="input_lengths", result="output_lengths"), paths="x=steps.npy").stream is None


def test_state_that_was_given_for_each_sample_is_left_alone():
    values = steps(3)
    assert feed(summing(), paths=saved("both.npz", x=values, state=values)).stream is None


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ("state=state_out", "The output comes first: --state state_out=state"),
        ("state_ou=state", "Did you mean"),
        ("variables", "no variables"),
        ("state_out", "such as stateN=state"),
    ],
)
def test_a_wrong_pair_is_refused(state, said):
    steps(3)
    assert said in refusal(checked, summing(), inputs="x=steps.npy", state=state)


def test_state_needs_a_recording():
    assert "none was given" in refusal(checked, summing(), state="state_out=state")


def test_quantized_state_is_rescaled_for_its_input():
    carry = {"from_quantized": (0.5, -128), "to_quantized": (0.25, 3)}
    found = workloads._as_input(np.int8([-128, -124, 127]), np.int8([0]), carry)
    assert found.dtype == np.int8 and found.tolist() == [3, 11, 127]


def test_an_error_that_builds_up_is_found_only_on_a_long_recording():
    files, leaky = (summing(), summing("leaky.onnx", keep=1 - 3e-5)), {}
    for count in (60, 1200):
        steps(count)
        result = checked(*files, inputs="x=steps.npy", on="ort:cpu", task="regression")
        leaky[count] = result.rows[1]
        assert result.rows[0].checks.drift.rule == "no-drift"
    assert leaky[60].verdict == "pass" and "as long as those in production" in notes(leaky[60])["drift"]
    assert (leaky[1200].verdict, leaky[1200].checks.drift.verdict) == ("fail", "fail")
    # The leak is half of 3e-5 for each step so far.
    assert leaky[1200].drift.snr_db[-1] == pytest.approx(-20 * np.log10(1.5e-5 * 1175), abs=0.5)
    assert "Error along the recording" in edgeproof.export(result, "text")
    assert "SNR along the recording" in Path(result.folder, "report.html").read_text()
    assert edgeproof.report(result.folder, anonymous=True).rows[1].drift.snr_db == leaky[1200].drift.snr_db


def test_a_long_recording_is_run_whole_and_compared_in_part(monkeypatch):
    monkeypatch.setattr(streams, "MOST_COMPARED", 20)
    values = steps(500)
    expected = saved("expected.npz", y=values.cumsum(0), state_out=values.cumsum(0))
    result = checked(summing(), inputs="x=steps.npy", on="ort:cpu", expected=expected)
    assert verdicts(result) == ["pass"] and result.groups[0].data == "20 of 500 arrays"


def test_int8_is_calibrated_on_the_state_that_the_model_really_has():
    rng = np.random.default_rng(0)
    text = """(float[1,16] x, float[1,16] h) => (float[1,16] y, float[1,16] hn) {
        a = MatMul(x, w)
        b = MatMul(h, u)
        hn = Add(a, b)
        y = MatMul(hn, w)
    }"""
    weights = {"w": np.float32(rng.normal(size=(16, 16))), "u": np.float32(0.7 * np.eye(16))}
    model, data = (
        builders.onnx_model("rnn.onnx", text, **weights),
        saved("x.npy", np.float32(rng.normal(size=(200, 16)))),
    )
    row = checked(model, inputs=data, on="ort:cpu", precision="int8-7bit").rows[1]
    assert row.checks.runtime.verdict == "pass" and row.checks.precision.errors[0].snr_db > 20


def test_the_real_time_factor_is_the_time_over_the_hop():
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-999, 999, 8 * WINDOW, np.int16).tobytes())
    text = f"(float[1,{WINDOW}] x, float[1,{WINDOW}] h) => (float[1,{WINDOW}] hn) {{ hn = Add(x, h) }}"
    result = quick(builders.onnx_model("m.onnx", text), inputs="a.wav", on="ort:cpu", runs=48)
    row = result.rows[0]
    assert row.real_time_factor == pytest.approx(row.latency_ms.p50 / 10, rel=0.5)
    assert "real-time factor" in result.groups[0].advice


def test_a_lossy_detector_on_silence_is_neither_passed_nor_failed():
    def detector(name, bias, dtype):
        text = """(float[1,4] x) => (float[1,1] speech_prob) {
            wide = Cast<to = 1>(w)
            summed = MatMul(x, wide)
            shifted = Add(summed, b)
            speech_prob = Sigmoid(shifted)
        }"""
        return builders.onnx_model(name, text, w=np.ones((4, 1), dtype), b=np.float32(bias))

    steps(40)
    files = detector("a.onnx", -12, np.float32), detector("b.onnx", -11, np.float16)
    assert verdicts(checked(*files, inputs="steps.npy", on="ort:cpu", task="multilabel")) == ["pass", "unchecked"]


def test_silero_runs_on_generated_data_too(corpus):
    assert verdicts(checked(corpus / "onnx/silero_vad.onnx", on="ort:cpu")) == ["pass"]


def test_silero_hears_speech_with_no_flag_but_the_file(corpus):
    result = checked(corpus / "onnx/silero_vad.onnx", inputs=corpus / "data/yes_1000ms.wav", on="ort:cpu")
    assert verdicts(result) == ["pass"]
    assert outputs(result)["output"].max() > 0.99
