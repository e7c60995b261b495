"""Formats that the core knows nothing of: .ort, and those of a plug-in."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from builders import scaled
from helpers import checked, notes, outputs, quick, refusal, saved, verdicts
from numpy.testing import assert_allclose

import edgeproof
from edgeproof import example
from edgeproof.formats.base import formats
from edgeproof.planning import routes
from edgeproof.render.sections import check_lines

ENTRY_POINTS = """[edgeproof.formats]
gain = gain_format
sealed = sealed_format
rusty = no_such_module
[edgeproof.runtimes]
amplifier = amplifier_runtime
"""


def as_ort(source, name):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = name
    onnxruntime.InferenceSession(str(source), options)
    return name


def test_an_ort_file_is_described_like_its_source():
    source, found = edgeproof.inspect(example.ONNX), edgeproof.inspect(as_ort(example.ONNX, "net.ort"))
    assert (found.format, found.precision) == ("ort", "fp32")
    assert (found.inputs, found.macs, found.parameters) == (source.inputs, source.macs, source.parameters)


def test_an_ort_file_is_held_against_its_source():
    source = scaled("two.onnx", 2, "1,4")
    result = quick(
        source, as_ort(source, "right.ort"), as_ort(scaled("three.onnx", 3, "1,4"), "wrong.ort"), on="ort:cpu"
    )
    assert verdicts(result) == ["pass", "pass", "fail"]
    assert result.rows[1].latency_ms.p50 and result.rows[1].checks.runtime is None


def test_an_ort_file_is_never_its_own_reference():
    (row,) = checked(as_ort(example.ONNX, "net.ort")).rows
    assert row.verdict == "unchecked" and "run float.onnx model.ort" in notes(row)["twin-missing"]


def test_the_reported_ort_file_passes(corpus):
    case = corpus.parent / "cases/25_ort_format"
    result = checked(case / "net.onnx", case / "net.ort", inputs=case / "photos")
    assert (result.rows[-1].route, result.rows[-1].verdict) == ("ort:cpu,threads=1", "pass")


def test_a_damaged_ort_file_is_refused_or_read():
    whole, refused = Path(as_ort(example.ONNX, "net.ort")).read_bytes(), 0
    rng = np.random.default_rng(0)
    damaged = [whole[:size] for size in (12, 100, len(whole) // 2)]
    damaged += [whole[:at] + b"\xff\xff\xff\x7f" + whole[at + 4 :] for at in 4 * rng.integers(2, 500, 100)]
    for data in damaged:
        Path("bad.ort").write_bytes(data)
        try:
            edgeproof.inspect("bad.ort")
        except edgeproof.Refusal as error:
            refused += "damaged ORT file" in error.problem
    assert refused >= 3


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    site = shutil.copytree(Path(__file__).parents[1] / "support/format_plugin", tmp_path / "site")
    (info := site / "gains-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gains\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    for name, text in {"a.gain": "GAIN 2", "a.sealed": "SEAL 2", "b.sealed": "SEAL 3", "cut.gain": "GAIN"}.items():
        Path(name).write_text(text)
    forget_plug_ins()
    yield
    forget_plug_ins()


def forget_plug_ins():
    formats.cache_clear()
    routes.runtimes.cache_clear()
    for name in ("gain_format", "sealed_format", "amplifier_runtime"):
        sys.modules.pop(name, None)


def test_a_plug_in_adds_a_format_and_its_runtime(plug_in):
    data = saved("x.npy", np.arange(8, dtype=np.float32).reshape(2, 4))
    result = quick("a.gain", inputs=data, on=["amplifier:cpu", "amplifier:worn", "ort:cpu"])
    assert [(row.status, row.verdict) for row in result.rows] == [
        ("ok", "pass"),
        ("ok", "fail"),
        ("unsupported", "unchecked"),
    ]
    assert result.rows[0].checks.runtime.against == "the same file on the plain amplifier"
    assert_allclose(outputs(result, 0)["y"].ravel(), 2 * np.arange(8))


def test_a_format_without_references_is_held_against_the_baseline_alone(plug_in):
    result = checked(scaled("two.onnx", 2, "1,4"), "a.sealed", "b.sealed")
    assert [(row.route, row.verdict) for row in result.rows[-2:]] == [
        ("amplifier:cpu,threads=1", "pass"),
        ("amplifier:cpu,threads=1", "fail"),
    ]
    assert verdicts(checked("a.sealed")) == ["unchecked"]


def test_each_row_of_such_a_file_is_listed_under_its_own_check(plug_in):
    result = checked("a.gain", "a.sealed", on=["amplifier:worn", "amplifier:cpu"])
    (listed,) = (lines for title, lines in check_lines(result, result.groups[0]).items() if title.startswith("File:"))
    assert [(rows, check.verdict) for rows, check in listed] == [("3", "fail"), ("4", "pass")]


def test_its_run_opens_without_the_plug_in(plug_in, tmp_path):
    result = checked("a.gain", "a.sealed")
    shutil.rmtree(tmp_path / "site")
    forget_plug_ins()
    assert verdicts(edgeproof.report(result.folder)) == verdicts(result) == ["pass", "pass"]


def test_an_opaque_file_claims_no_counts(plug_in):
    model = edgeproof.inspect("a.gain")
    assert (model.format, model.macs, model.parameters, model.operators) == ("gain", None, None, [])
    assert "damaged Gain file: it has no factor" in refusal(edgeproof.inspect, "cut.gain")


def test_doctor_gives_a_runtime_no_model_of_another_format(plug_in):
    (route,) = edgeproof.doctor(on="amplifier:cpu").routes
    assert route.status == "unsupported" and "edgeproof run MODEL.gain" in route.message


def test_a_broken_format_costs_only_itself(plug_in):
    Path("a.rusty").write_text("RUST")
    assert "The format 'rusty', a plug-in from the package gains, cannot be loaded" in refusal(checked, "a.rusty")
    assert "plug-in-broken" in notes(checked("a.gain").groups[0])
