import json
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from builders import onnx_model, open_convolution, scaled
from helpers import checked, cli, notes, outputs, quick, refusal, saved
from msgspec.structs import replace
from touchy import with_a_touchy_layer

import edgeproof
from edgeproof import example
from edgeproof.analysis import speed
from edgeproof.analysis.advice import file_name
from edgeproof.analysis.analyze import analyze
from edgeproof.execute import reference_cache
from edgeproof.execute.run import execute
from edgeproof.formats.downloads import cache
from edgeproof.planning.routes import parse_route
from edgeproof.progress import no_progress
from edgeproof.schema import store
from edgeproof.schema.plan import GroupPlan, Inputs, Plan, Route
from edgeproof.tuning.script import script_text

ORT = Route("ort", "cpu")


@pytest.fixture
def short_confirmations(monkeypatch):
    monkeypatch.setattr(speed, "MIN_SETS", 2)


def test_a_whole_search_hands_back_a_mixed_file_a_plan_and_a_script():
    # Seven bits, so that the search takes the same course on a CPU that saturates.
    given = "--on ort:cpu --threads 1 --goal size --precision int8-7bit --inputs x.npy --budget 600 --out tuned --json"
    printed = cli("tune", with_a_touchy_layer(), *given.split())
    document = json.loads(printed.stdout)
    result = edgeproof.report("tuned")
    default, best, tuning = result.rows[0], result.rows[result.best], result.tuning
    assert (printed.returncode, document["best"], default.model, default.route) == (0, 1, "my model.onnx", str(ORT))
    assert Path(best.model) == Path("tuned", tuning.file).absolute() and "keep" in tuning.file
    assert {each.variant: each.outcome for each in tuning.search.tried}["int8-7bit"] == "fail"
    assert (best.verdict, best.sets >= 6, tuning.search.held_out, result.groups[0].samples) == ("pass", True, True, 8)
    assert "The search" in Path("tuned/report.html").read_text()
    assert "my model" not in str(edgeproof.report("tuned", anonymous=True).tuning.search)

    Path("tuned").rename("moved")
    again = checked("moved/plan.toml")
    # If the winner has another route, the plan has both files on both.
    assert [(each.route, each.checks) for each in (again.rows[0], again.rows[-1])] == [
        (each.route, replace(each.checks, timed=None)) for each in (default, best)
    ]
    code = (
        "import runpy, sys; sys.modules['edgeproof'] = None; runpy.run_path('moved/run_model.py', run_name='__main__')"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "'y' (1, 64)\n"
    answer = runpy.run_path("moved/run_model.py")["load"]()(dict(np.load("moved/sample.npz")))
    assert np.array_equal(answer["y"], outputs(again, -1)["y"][0])


def test_with_few_samples_it_says_how_many_it_needs_and_ctrl_c_keeps_the_best_so_far():
    def interrupt(doing, share):
        if doing.startswith(("Confirming", "Measuring")):
            raise KeyboardInterrupt

    given = {"inputs": saved("few.npy", np.eye(8, dtype=np.float32)[:5]), "on": "ort:cpu", "out": "kept"}
    model = onnx_model("m.onnx", "(float[1,8] x) => (float[1,999] y) { y = MatMul(x, w) }", w=np.ones((8, 999), "f"))
    with pytest.raises(edgeproof.Interrupted) as caught:
        edgeproof.tune(model, **given, precision="int8,int8-dynamic,fp16", goal="size", progress=interrupt)
    result = caught.value.result
    few = notes(result.groups[0])["too-few-samples"]
    assert "need 20 real samples" in few and "int8-dynamic and fp16 needs 16" in few
    assert not result.tuning.confirmed and "not confirmed" in result.groups[0].advice
    assert Path("kept", result.tuning.file).is_file() and result.rows[result.best].verdict == "pass"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"precision": "int8"}, "--calibrate-generated"),
        ({"goal": "speed"}, "latency"),
        ({"on": "web:wasm"}, "ort:cpu"),
        ({"on": "ort:cpu,streams=2"}, "--goal throughput"),
        ({"on": "ort:cpu", "precision": "fp16:neck"}, "No operator"),
        ({"on": "ort:cpu", "calibration": "nowhere", "calibrate_generated": True}, "nowhere"),
    ],
)
def test_refusals(given, words):
    assert words in refusal(edgeproof.tune, example.ONNX, **given)


@pytest.mark.parametrize(
    "source",
    [
        "hf:owner/repo/onnx/my m.onnx@refs/pr/1",
        "hf:owner/repo/my m.onnx#sha256=00",
        "https://example.org/a/my%20m.onnx?at=b/c#sha256=00",
        "v@2/my m.onnx",
    ],
)
def test_the_winning_file_keeps_its_own_name(source):
    assert file_name(source) == "my m.onnx"


def script_agrees(model, text, **given):
    result = checked(model, on=text, save_inputs="in.npz", **given)
    described, inputs = edgeproof.inspect(model), dict(np.load("in.npz"))
    sample = {t.name: inputs[t.name][0] for t in described.inputs}
    np.savez("sample.npz", **sample)
    shapes = [value.shape for value in sample.values()]
    Path("s.py").write_text(
        script_text(described, str(Path(model).absolute()), parse_route(text)[0], shapes, ["x\nraise SystemExit(3)"])
    )
    code = "import runpy, numpy; numpy.savez('out.npz', **runpy.run_path('s.py', run_name='__main__')['outputs'])"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
    for name, expected in outputs(result).items():
        np.testing.assert_array_equal(np.load("out.npz")[name], expected[0])


@pytest.mark.parametrize(
    "text", ["litert:cpu,threads=2", "litert:builtin,streams=2", "openvino:cpu,precision=f32,streams=2"]
)
def test_scripts_give_the_measured_outputs(text):
    script_agrees(example.TFLITE, text)


@pytest.mark.parametrize(
    "text", ["ncnn:cpu,threads=2", "ncnn:cpu,precision=bf16", "ncnn:gpu", "ncnn:gpu,precision=f16"]
)
def test_scripts_for_ncnn(text, request):
    if ":gpu" in text:
        request.getfixturevalue("lavapipe")
    script_agrees(example.NCNN, text)


def test_scripts_for_open_shapes_and_files_without_a_signature(corpus):
    script_agrees(open_convolution(), "openvino:cpu", shapes={"x": (1, 1, 9, 9)})
    Path("in.npz").unlink()
    script_agrees(corpus / "tflite/kws_fp32.tflite", "litert:cpu")


@pytest.mark.parametrize(("model", "text"), [(example.ONNX, "ort:gpu"), (example.TFLITE, "litert:gpu,precision=f32")])
def test_scripts_for_the_gpu(lavapipe, model, text, monkeypatch):
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    script_agrees(model, text)


def test_streams_are_calls_under_way_at_once():
    result = quick(example.ONNX, on=["ort:cpu,streams=2", "openvino:cpu,streams=3"], runs=12)
    assert [round(each.fps * each.latency_ms.mean / 1000) for each in result.rows] == [2, 3]
    assert "no option 'streams'" in refusal(quick, example.ONNX, on="web:wasm,streams=2")


@pytest.mark.parametrize("route", ["openvino:cpu", "ort:cpu"])
def test_a_script_takes_other_shapes_than_the_measured_one(route):
    script_agrees(open_convolution(), route, shapes={"x": (1, 1, 9, 9)})
    run = runpy.run_path("s.py")["load"]()
    (small,), (large,) = (run({"x": np.ones((1, 1, side, side), np.float32)}).values() for side in (9, 12))
    assert large.shape[-1] == small.shape[-1] + 3


def sequences(lengths):
    random = np.random.default_rng(0)
    Path("in").mkdir()
    for k, length in enumerate(lengths):
        saved(f"in/{k}.npy", random.normal(size=(1, length, 64)).astype(np.float32))
    weights = random.normal(size=(64, 256)).astype(np.float32)
    return onnx_model("m.onnx", "(float[1,N,64] x) => (float[1,N,256] y) { y = MatMul(x, w) }", w=weights)


SMALLER = {"inputs": "in", "on": "ort:cpu", "threads": 1, "goal": "size", "precision": "int8-dynamic-7bit"}


def test_a_winner_takes_every_length_though_the_samples_have_one(short_confirmations):
    result = edgeproof.tune(sequences([5] * 20), **SMALLER, out="tuned")
    assert result.tuning.file == "m_int8-dynamic-7bit.onnx" and result.tuning.search.chosen_budget
    assert ("dropped", "needs --fix-shapes") in {(each.outcome, each.detail) for each in result.tuning.search.tried}
    run = runpy.run_path("tuned/run_model.py")["load"]()
    assert run({"x": np.ones((1, 77, 64), np.float32)})["y"].shape == (1, 77, 256)


def test_fix_shapes_says_what_it_gained(short_confirmations):
    result = edgeproof.tune(sequences([5] * 20), **SMALLER, fix_shapes=True)
    assert "Fixed shapes gained nothing" in result.groups[0].advice


def test_a_search_whose_budget_ran_out_says_what_is_left_and_goes_on(short_confirmations):
    first = edgeproof.tune(sequences(range(3, 23)), **SMALLER, budget=0.5, out="my run")
    advice = first.groups[0].advice
    assert "Nothing beats" not in advice and "no time for repaired, int8-dynamic-7bit" in advice and first.complete
    assert "edgeproof tune --resume 'my run'" in advice
    printed = cli("tune", "--resume", "my run")
    result = edgeproof.report("my run")
    assert "the search may take" in printed.stderr and "--resume" not in printed.stdout
    assert result.tuning.file == "m_int8-dynamic-7bit.onnx" and not Path("my run", store.SEARCH).exists()
    assert not Path("my run/m.onnx").exists()


def test_a_route_that_cannot_run_the_model_is_refused_and_leaves_no_folder():
    assert "ort does not read TFLite" in refusal(edgeproof.tune, example.TFLITE, on="ort:cpu", out="run")
    assert "ort:cuda" in refusal(edgeproof.tune, example.ONNX, on="ort:cuda", out="run")
    assert not Path("run").exists()


def trial(purpose, *files, count=64):
    saved("x.npy", np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32))
    group = GroupPlan(files, routes=("ort:cpu",), inputs=Inputs(paths=("x.npy",)), trial=purpose)
    group = replace(group, timing=replace(group.timing, budget=0.5))
    return analyze(store.read_record(execute(Plan((group,)), None, {}, no_progress, print)[0]))


@pytest.mark.parametrize(("purpose", "timed"), [("checking", True), ("confirming", False)])
def test_a_trial_stops_at_a_failure_and_a_confirmation_does_not_time_a_loser(purpose, timed):
    result = trial(purpose, scaled("m.onnx", 2), scaled("wrong.onnx", 3))
    assert [row.verdict for row in result.rows] == ["pass", "fail"] and result.groups[0].samples == 16
    assert bool(result.rows[1].calls) == timed


def test_a_trial_goes_on_while_nothing_is_decided_and_a_timing_has_no_reference():
    files = scaled("m.onnx", 2), scaled("same.onnx", 2)
    assert trial("confirming", *files).groups[0].samples == 64
    assert [(row.verdict, row.calls > 0) for row in trial("timing", *files, count=2).rows] == [("unchecked", True)] * 2


@pytest.fixture
def kept(monkeypatch):
    """Makes the references of tiny models worth keeping, and returns a function that runs SQL on them."""
    monkeypatch.setattr(reference_cache, "LEAST_WORK", 0)
    monkeypatch.setenv("EDGEPROOF_CACHE", str(Path("own cache").absolute()))

    def run(statement):
        with closing(sqlite3.connect(cache.folder() / reference_cache.FILE)) as database, database:
            return database.execute(statement).fetchall()

    return run


def test_a_reference_is_computed_once_for_each_file_and_sample(kept, monkeypatch):
    computed, keep = [], reference_cache.keep

    def counting(outputs):
        computed.extend(outputs := list(outputs))
        keep(outputs)

    def count_for(factor, samples):
        computed.clear()
        result = checked(scaled("m.onnx", factor), on="ort:cpu", inputs=saved("x.npy", samples))
        assert result.rows[0].verdict == "pass" and result.rows[0].checks.runtime.samples == len(samples)
        return len(computed)

    monkeypatch.setattr(reference_cache, "keep", counting)
    samples = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
    assert [count_for(2, samples[:20]), count_for(2, samples[:20]), count_for(2, samples[::-1])] == [20, 0, 10]
    assert count_for(3, samples) == 30
    # Entries that are swapped or cut short are not believed, and nor is a file that is no database.
    kept("UPDATE kept SET outputs = (SELECT substr(outputs, 1, 9999) FROM kept LIMIT 1)")
    assert count_for(3, samples) == 30
    kept("UPDATE kept SET outputs = substr(outputs, 1, 100)")
    assert count_for(3, samples) == 30
    (cache.folder() / reference_cache.FILE).write_bytes(b"no database" * 999)
    assert [count_for(3, samples), count_for(3, samples)] == [30, 0]


def test_the_references_that_were_longest_unused_go_first(kept, monkeypatch):
    monkeypatch.setattr(reference_cache, "MOST_BYTES", 2**20)
    for number in range(30):
        reference_cache.keep([(bytes([number]), [np.zeros(10**5, np.uint8)])])
        assert reference_cache.recall([bytes([0])])
    left = {key[0] for (key,) in kept("SELECT key FROM kept")}
    assert {0, 29} <= left and 1 not in left and len(left) <= 11
