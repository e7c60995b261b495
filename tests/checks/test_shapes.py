"""Each sample is checked at its own shape, on every route, and the timing says which shapes it covers."""

import json
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, cli, notes, outputs, quick, refusal, saved, verdicts

import edgeproof
from edgeproof.microbench.tflite_writer import Graph, options
from edgeproof.schema import values
from edgeproof.worker.runtimes.base import Session
from edgeproof.worker.runtimes.ort import engines, providers
from edgeproof.worker.shapes import SessionPerShape

LENGTHS = (5, 3, 9, 5, 12, 7, 2, 4, 6, 8)


def sequences(lengths=LENGTHS):
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    made = [rng.normal(size=(1, length, 4)).astype(np.float32) for length in lengths]
    for number, each in enumerate(made):
        saved(f"data/{number}.npy", each)
    return made


def doubling(name="m.onnx"):
    return builders.onnx_model(name, "(float[batch,length,4] x) => (float[batch,length,4] y) { y = Add(x, x) }")


def doubling_tflite():
    graph = Graph()
    graph.inputs, graph.outputs = ([graph.tensor(key, (1, -1, 4), np.float32)] for key in "xy")
    graph.op("ADD", graph.inputs * 2, graph.outputs, options("Add"))
    return builders.tflite_model("m.tflite", graph)


def mean(name, traced_at=None):
    """The mean over the length. Traced, it divides by the length that it was traced with."""
    body = (
        "s = ReduceSum<keepdims=0>(x, axis)\n y = Div(s, n)" if traced_at else "y = ReduceMean<axes=[1], keepdims=0>(x)"
    )
    weights = {"axis": np.int64([1]), "n": np.float32(traced_at)} if traced_at else {}
    return builders.onnx_model(name, f"(float[1,length,4] x) => (float[1,4] y) {{ {body} }}", **weights)


def assert_doubled(result, made):
    for row in range(len(result.rows)):
        found = outputs(result, row)
        assert len(found) == len(made)
        for value, expected in zip(found.values(), made, strict=True):
            np.testing.assert_allclose(value, 2 * expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "routes"),
    [
        (doubling, ["ort:cpu", "openvino:cpu", "openvino:cpu,streams=2"]),
        (doubling_tflite, ["litert:cpu", "litert:builtin"]),
    ],
)
def test_arrays_of_mixed_sizes_run_at_their_own_shapes(model, routes):
    made = sequences()
    result = quick(model(), inputs="data", on=routes, runs=12)
    assert verdicts(result) == ["pass"] * len(routes)
    assert_doubled(result, made)
    assert all(row.checks.timed.verdict == "pass" and "session-per-shape" not in notes(row) for row in result.rows)
    assert result.groups[0].variants[0].inputs[0].startswith("x 1x(2..12)x4 float32")
    assert "10 samples with 9 shapes, from 1x2x4 to 1x12x4" in notes(result.groups[0])["timed-shapes"]


def test_a_route_that_compiles_for_one_shape_is_checked_at_all_and_timed_at_a_few(lavapipe):
    made = sequences()
    result = quick(doubling_tflite(), inputs="data", on=["litert:gpu,precision=f32", "litert:cpu"], runs=12)
    assert verdicts(result) == ["pass", "pass"]
    assert_doubled(result, made)
    assert ["session-per-shape" in notes(row) for row in result.rows] == [True, False]
    assert "4 shapes" in notes(result.groups[0])["timed-shapes"]


def test_the_browser_takes_each_shape(web):
    made = sequences(LENGTHS[:3])
    result = quick(doubling(), inputs="data", on=["web:wasm", "web:webgpu"])
    assert verdicts(result) == ["pass", "pass"]
    assert_doubled(result, made)


def test_sessions_for_other_shapes_are_reused_and_the_oldest_is_dropped():
    opened = []

    def open_session(spec):
        opened.append(spec["inputs"][0]["shape"][0])
        return Session()

    wrapper = SessionPerShape(Session(), [np.zeros(1)], {"inputs": [{"shape": [1]}]}, open_session, most=2)
    for length in (1, 2, 3, 2, 1, 4, 2, 3):
        wrapper.select([np.zeros(length)])
    assert opened == [2, 3, 4, 3]


def test_tensorrt_is_told_the_range_of_shapes():
    inputs = [{"tensor": "x", "shape": [1, 5, 4], "varying": [[1, 2, 12]]}, {"tensor": "rate", "shape": []}]
    found = engines.with_profile(providers.Provider(providers.TENSORRT, {}), {"inputs": inputs}).options
    assert (found["trt_profile_min_shapes"], found["trt_profile_max_shapes"]) == ("x:1x2x4", "x:1x12x4")


def test_an_export_that_is_right_only_at_its_traced_length_fails():
    sequences()
    result = checked(mean("right.onnx"), mean("traced.onnx", traced_at=5), inputs="data", on="ort:cpu")
    assert verdicts(result) == ["pass", "fail"]
    assert "values at 1x5x4, and other values at 1x2x4" in notes(result.rows[1])["shape-dependent"]


def test_one_long_sample_among_many_is_enough_to_fail_it():
    sequences([50] * 99 + [51])
    result = checked(mean("right.onnx"), mean("traced.onnx", traced_at=50), inputs="data", on="ort:cpu")
    assert verdicts(result) == ["pass", "fail"]


def test_a_failure_names_the_sample_and_its_shape():
    sequences()
    text = "(float[1,length,4] x) => (float[1,20] y) { y = Reshape(x, shape) }"
    result = checked(builders.onnx_model("m.onnx", text, shape=np.int64([1, 20])), inputs="data", on="ort:cpu")
    assert "1.npy (1x3x4)" in notes(result.rows[0])["failed"]


def test_a_variant_with_a_fixed_shape_refuses_other_arrays():
    sequences()
    fixed = builders.identity("fixed.onnx", "1,5,4")
    assert "1.npy is 1x3x4, which does not fit" in refusal(checked, doubling(), fixed, inputs="data")


def test_batches_are_made_of_samples_of_one_shape():
    sequences()
    row = quick(doubling(), inputs="data", on="ort:cpu", batch=2, duration=0.05).rows[0]
    assert row.verdict == "pass" and row.load.batches[0].agrees


@pytest.mark.parametrize("place", ["fed.npz", "fed"])
def test_saved_inputs_of_mixed_shapes_are_read_back_as_they_were(place):
    made = sequences()
    checked(doubling(), inputs="data", on="ort:cpu", save_inputs=place)
    assert_doubled(checked(doubling(), inputs=place, on="ort:cpu"), made)


def test_int8_is_calibrated_on_samples_of_mixed_shapes():
    sequences(LENGTHS * 5)
    weights = np.random.default_rng(1).normal(size=(4, 16)).astype(np.float32)
    text = "(float[1,length,4] x) => (float[1,length,16] y) { y = MatMul(x, w) }"
    result = checked(builders.onnx_model("m.onnx", text, w=weights), inputs="data", on="ort:cpu", precision="int8-7bit")
    assert result.rows[1].status == "ok" and result.rows[1].checks.precision.errors[0].snr_db > 25


def test_repeating_shape_sweeps():
    done = cli(
        "run", doubling(), "--shape", "x=1x2x4", "--shape", "x=1x64x4", "--on", "ort:cpu", "--runs", "0", "--json"
    )
    groups = json.loads(done.stdout)["groups"]
    assert [group["name"] for group in groups] == ["m at 1x2x4", "m at 1x64x4"]
    assert [group["variants"][0]["inputs"][0].split()[1] for group in groups] == ["1x2x4", "1x64x4"]


def test_a_plan_sweeps_and_a_flag_overrides_it():
    Path("plan.toml").write_text(
        f'on = "ort:cpu"\n[[model]]\nvariants = ["{doubling()}"]\nshapes.x = ["1x2x4", "1x3x4"]'
    )
    assert len(checked("plan.toml").groups) == 2
    assert [group.name for group in edgeproof.run("plan.toml", runs=0, shapes={"x": (1, 7, 4)}).groups] == ["m"]


def test_the_shapes_of_several_inputs_go_together():
    swept = values.shapes(["ids=1x8", "mask=1x8", "ids=1x16", "mask=1x16", "rate=1"])
    assert swept.steps == [{"ids": (1, n), "mask": (1, n), "rate": (1,)} for n in (8, 16)]
    with pytest.raises(values.Unreadable, match="same number"):
        values.shapes(["a=1", "a=2", "b=1", "b=2", "b=3"])
