"""The micro-benchmark suite: its networks, the survey, the exports and the Edge TPU."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import notes, outputs, refusal, verdicts

import edgeproof
from edgeproof.cli.main import dispatch
from edgeproof.execute.checking import references
from edgeproof.execute.group import worker_job
from edgeproof.formats.read import read_model
from edgeproof.microbench import weights
from edgeproof.microbench.api import select
from edgeproof.microbench.networks import NETWORKS
from edgeproof.microbench.writers import folded_notes
from edgeproof.schema.performance import Latency
from edgeproof.schema.plan import Route
from edgeproof.schema.result import Row
from edgeproof.worker.process import Failure
from edgeproof.worker.timing import WorkerPool

CPU = ["litert:cpu", "ort:cpu"]


def names(**filters):
    return [network.name for network in select(**filters)]


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_study_has_the_published_names_and_shapes(corpus):
    published = {line["net"]: line for line in table((corpus / "data/edgetpu_micro_measured.csv").read_text())}
    assert sorted(names(only="study")) == sorted(published) and len(published) == 41
    for name, line in published.items():
        shapes = ["x".join(map(str, shape)) for shape in (NETWORKS[name].input_shape, NETWORKS[name].output_shape)]
        assert shapes == [line["input"], line["output"]] or not line["input"]


def test_filters():
    assert names(only="strided_conv2d") == ["strided_conv2d", "strided_conv2d_stacked3"]
    assert names(only=["Dense"], skip="sweep,big*", depth=(1, 8)) == ["small_dense", "small_dense_stacked8"]
    assert "Did you mean relu_act?" in refusal(select, only="relu_akt")
    assert "no network" in refusal(select, only="sweep", depth=3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"depth": 2}, "--depth cannot be '2'"),
        ({"precision": "fp16"}, "fp32, int8"),
        ({"only": ""}, "--only is empty"),
        ({"runs": 1}, "first inference and a tail"),
        ({"rounds": 0}, "--rounds cannot be"),
        ({"on": "ort:cpu", "format": "tflite"}, "ort reads none"),
        ({"on": "litert:edgetpu", "precision": "fp32"}, "only int8"),
        ({"on": "litert:cpu", "compiled": "."}, "--on litert:edgetpu"),
        ({"on": "litert:edgetpu", "compiled": "absent"}, "no compiled network"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(arguments, words):
    assert words in refusal(edgeproof.micro, **arguments) and not os.listdir()


def test_each_file_holds_what_the_catalog_says_and_is_the_same_every_time():
    exported = edgeproof.micro_export("nets", depth=3, skip="many*")
    for name in exported.files:
        model, (network, _, precision) = read_model(Path("nets", name)), Path(name).stem.rpartition("_")
        assert (model.macs or 0, model.precision) == (NETWORKS[network].macs, precision), name
    weights._calibrated.cache_clear()
    assert dispatch(["micro", "--export", "again", "--only", "big_conv2d_stacked3"]) == 0
    assert all(file.read_bytes() == Path("nets", file.name).read_bytes() for file in Path("again").iterdir())
    assert "already holds" in refusal(edgeproof.micro_export, "nets")


def test_the_four_files_of_a_network_compute_the_same():
    wanted = "*_act,scalar_mult,small_dense,dilated*,strided*,mobile"
    edgeproof.micro_export("nets", only=wanted, depth=3)
    from ai_edge_litert.interpreter import Interpreter
    from onnxruntime import InferenceSession

    def compute(path, real):
        if path.suffix == ".onnx":
            return np.moveaxis(InferenceSession(path).run(None, {"input": np.moveaxis(real, -1, 1)})[0], 1, -1)
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
        interpreter.set_tensor(given["index"], (real / (given["quantization"][0] or 1)).astype(given["dtype"]))
        interpreter.invoke()
        return (interpreter.get_tensor(made["index"]) - float(made["quantization"][1])) * (made["quantization"][0] or 1)

    for network in select(only=wanted, depth=3):
        real = np.float32(np.random.default_rng(0).normal(0, 21, network.input_shape).round() / 128)
        int8_onnx, int8, fp32_onnx, fp32 = (
            compute(Path(f"nets/{network.name}_{ending}"), real)
            for ending in ("int8.onnx", "int8.tflite", "fp32.onnx", "fp32.tflite")
        )
        errors = [np.linalg.norm(each - fp32) / np.linalg.norm(fp32) for each in (fp32_onnx, int8, int8_onnx)]
        assert fp32.shape == network.output_shape and errors[0] < 1e-5 and max(errors) < 0.15, (network.name, errors)


def test_a_survey_checks_places_and_times_each_row_and_notices_folding():
    result = edgeproof.micro(on=CPU, only="relu_act,small_dense,max_pool", depth=3)
    assert [group.name for group in result.groups] == ["relu_act_stacked3", "small_dense_stacked3", "max_pool_stacked3"]
    assert verdicts(result) == ["pass"] * 12 and result.best is None
    for row in result.rows:
        assert row.placement.evidence == "observed" and row.latency_ms.p50 > 0 and "survey" in notes(row)
        assert (row.sets, row.speedup.low, row.memory_mb, row.checks.precision) == (1, None, None, None)
    folded = [(Path(row.model).name, row.route) for row in result.rows if "folded" in notes(row)]
    assert ("relu_act_stacked3_fp32.tflite", "litert:cpu,threads=1") in folded and all("relu" in n for n, _ in folded)
    assert [row.placement.precision for row in result.rows[-4:]] == ["fp32", "int8"] * 2
    np.testing.assert_allclose(outputs(result, 4)["output"], outputs(result, 6)["output"], atol=1e-5)
    text = edgeproof.export(edgeproof.report(result.folder))
    assert text == edgeproof.export(result) and max(map(len, text.splitlines())) <= 100 and "f  folded" in text
    for kind in ("html", "markdown"):
        assert "max_pool_stacked3" in (page := edgeproof.export(result, kind)) and "A survey" in page


def test_a_route_keeps_its_worker_until_that_fails():
    worker_pool = WorkerPool()

    def job(route):
        return worker_job("0", route, 30) | {"pooled_as": str(route)}

    def pid(route, fails=False):
        with worker_pool.borrowed(job(route)) as (worker, _):
            if fails:
                with pytest.raises(Failure):
                    worker.ask("load", spec={}, inputs=[], cores=[])
            return worker.process.pid

    cpu, builtin = Route("litert", "cpu"), Route("litert", "builtin")
    first = pid(cpu)
    assert pid(cpu) == first != pid(builtin, fails=True) and pid(cpu, fails=True) == first != pid(cpu, fails=True)


def test_a_large_network_is_checked_on_other_optimized_kernels_unless_thorough(monkeypatch):
    monkeypatch.setattr(references, "SURVEYED_MACS", 1000)
    small = {"only": "small_dense", "depth": 1, "precision": "int8", "runs": 0}
    for route, kernels in {"litert:cpu": "LiteRT's builtin kernels", "litert:builtin": "XNNPACK"}.items():
        (row,) = edgeproof.micro(on=route, **small).rows
        assert row.verdict == "pass" and row.checks.runtime.against.endswith(kernels)
        assert kernels in notes(row)["optimized-reference"]
    (row,) = edgeproof.micro(on="litert:cpu", thorough=True, **small).rows
    assert row.checks.runtime.against.endswith("reference kernels") and row.checks.runtime.samples == 8


@pytest.mark.parametrize(("thorough", "rounds"), [([], 7), (["--thorough"], 2)])
def test_rounds_are_exported_in_seconds(thorough, rounds, capfd):
    flags = [
        "--on",
        "ort:cpu",
        "--only",
        "big_dense",
        "--depth",
        "1",
        "--runs",
        "5",
        "--out",
        "run",
        "--json",
        "--anonymous",
    ]
    assert dispatch(["micro", *flags, "--rounds", str(rounds), *thorough]) == 0
    result = json.loads(capfd.readouterr().out)
    row = result["rows"][1]
    assert result["micro"] == {"survey": not thorough, "rounds": rounds} and row["speedup"]["low"] is None
    assert bool(row["memory_mb"]) == bool(thorough) and row["calls"] == 4 * rounds
    (single,), (avg,) = (
        [
            table(file.read_text())
            for file in Path("run/measurements/big_dense").glob(f"{kind}_cpu-int8-onnx_ort_sync_*")
        ]
        for kind in ("single", "avg")
    )
    assert (list(single[0]), list(avg[0])) == (["time"], ["first", "avgTail"])
    times = np.array([float(line["time"]) for line in single]).reshape(rounds, 5)
    np.testing.assert_allclose(
        [[float(v) for v in a.values()] for a in avg], [[t[0], fmean(t[1:])] for t in times], 1e-3
    )
    assert np.median(times[:, 1:]) == pytest.approx(row["latency_ms"]["p50"] / 1000)
    again = table(edgeproof.export(edgeproof.report("run"), "avg"))
    assert [{key: line[key] for key in avg[0]} for line in again if line["precision"] == "int8"] == avg


def test_a_stack_that_is_no_slower_than_its_layer_counts_as_folded():
    times = {
        "relu_act": 0.003,
        "leaky_relu_map": 0.025,
        "leaky_relu_map_stacked3": 0.07,
        "leaky_relu_map_stacked8": 0.02,
    }
    rows = [Row(k, 0, "m", "r", "ok", latency_ms=Latency(ms)) for k, ms in enumerate(times.values())]
    result = SimpleNamespace(rows=rows, groups=[SimpleNamespace(name=name) for name in times])
    assert [noted.row for noted in folded_notes(result)] == [3]


def test_the_list_has_the_study_s_networks(capfd):
    dispatch(["micro", "--list", "--only", "study", "--json"])
    assert len(json.loads(capfd.readouterr().out)["networks"]) == 41


class TestEdgeTpu:
    FOUR = {"only": "*_act", "depth": 1}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def device(self, double, monkeypatch):
        monkeypatch.setenv("DOUBLE_DEVICES", "u")
        monkeypatch.setenv("DOUBLE_LOG", os.path.abspath("options.log"))
        monkeypatch.setenv("DOUBLE_COMPILER_LOG", os.path.abspath("compiler.log"))
        monkeypatch.setenv("PATH", os.defpath)
        program = Path("bin/edgetpu_compiler").absolute()
        program.parent.mkdir()
        program.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).parents[1]}/support/doubles/{program.name}.py" "$@"\n'
        )
        program.chmod(0o755)
        self.with_compiler = f"{program.parent}{os.pathsep}{os.defpath}"

    def test_each_network_is_compiled_alone_and_an_unmapped_one_gets_no_time(self, monkeypatch):
        monkeypatch.setenv("PATH", self.with_compiler)
        result = edgeproof.micro(on="litert:edgetpu", **self.FOUR)
        assert Path("compiler.log").read_text().splitlines() == [f"{name}_int8.tflite" for name in names(**self.FOUR)]
        assert verdicts(result) == ["pass", "unsupported", "unsupported", "fail"]
        relu, leaky, tanh, _ = result.rows
        assert relu.latency_ms.p50 > 0 and relu.placement.device.startswith("Edge TPU")
        assert leaky.latency_ms.p50 is None and "mapped nothing" in notes(leaky)["unsupported"]
        assert "Internal compiler error" in notes(tanh)["unsupported"]
        assert "leaky" not in edgeproof.export(result, "single")

    def test_files_compiled_elsewhere_are_taken_back(self):
        assert "--export" in refusal(edgeproof.micro, on="litert:edgetpu")
        exported = edgeproof.micro_export("nets", only="relu_act", depth=1)
        subprocess.run([f"nets/{exported.script}"], env=os.environ | {"PATH": self.with_compiler}, check=True)
        compiled = Path("nets/relu_act_int8_edgetpu.tflite").read_bytes()
        Path("nets/sigmoid_act_int8_edgetpu.tflite").write_bytes(compiled)
        Path("nets/tanh_act_int8_edgetpu.tflite").write_bytes(compiled[:100])
        # The device serves one process at a time.
        on = ["litert:edgetpu", "litert:edgetpu,Performance=Low"]
        result = edgeproof.micro(on=on, compiled="nets", runs=2, **self.FOUR)
        assert verdicts(result) == ["pass"] * 2 + ["unsupported"] * 6
        reasons = [notes(row)["unsupported"] for row in result.rows[2::2]]
        assert "lacks this one" in reasons[0] and "Compile it again" in reasons[1] and "another network" in reasons[2]
