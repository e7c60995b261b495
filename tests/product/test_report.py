"""The HTML report, as a browser shows it, and --anonymous."""

import json
import re
import shutil
import socket
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, cli, quick
from msgspec.structs import replace
from originals import STORED
from PIL import Image

import edgeproof
from edgeproof import example
from edgeproof.analysis.advice import best_tradeoffs
from edgeproof.render.html import charts
from edgeproof.render.html.charts import LogAxis
from edgeproof.schema.performance import Placement, Speedup
from edgeproof.schema.record import Shown
from edgeproof.schema.result import AccuracyCost, Error, Row
from edgeproof.schema.store import read_record

HOSTILE = "<img src=x onerror=alert(1)>"


def colour_classifiers(folder="."):
    """The second takes red for blue."""
    text = """(float[1,3,8,8] secret_tensor) => (float[1,3] y) {
        m = ReduceMean<axes = [2, 3], keepdims = 0>(secret_tensor)
        s = Mul(m, w)
        y = Softmax(s)
    }"""
    weights = {"right": np.ones(3), HOSTILE: np.array([-1, -1, 1])}
    return [builders.onnx_model(f"{folder}/{name}.onnx", text, w=np.float32(9 * w)) for name, w in weights.items()]


def colours(folder, stem):
    Path(folder).mkdir(parents=True)
    for k in range(9):
        Image.new("RGB", (40, 30), (250 - 10 * k, 20, 0)).save(f"{folder}/{stem} {k}.png")
    return folder


def test_the_report_is_whole_offline_and_fits_a_phone(browser):
    result = quick(*colour_classifiers(), inputs=colours("photos", HOSTILE), profile=True, locate=True)
    shutil.move(Path(result.folder, "report.html"), "moved.html")
    assert Path("moved.html").read_text() == edgeproof.export(result, "html")
    page, requests, backgrounds = browser.new_page(viewport={"width": 375, "height": 700}), [], set()
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("moved.html").absolute().as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    headings = page.locator("h2").all_inner_texts()
    assert headings[0].startswith("right on ") or headings[0].startswith("fp32 1 on ")
    wanted = ["Speed", "Speed against accuracy", "Latency", "Where it ran", "Time by operator", "Error by layer: row 3"]
    assert set(headings) >= {*wanted, "Answers that changed", "Checks", "Caveats and files", "Method"}
    assert page.locator("figure").count() == 4 and page.locator(".ring").count() == 1
    assert "class 0 → class 2" in page.locator("figcaption").first.inner_text()
    assert page.locator("img, script").count() == 0 and HOSTILE in page.locator("figcaption").first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    for scheme, media in (("light", "screen"), ("dark", "screen"), ("dark", "print")):
        page.emulate_media(color_scheme=scheme, media=media)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 3 and "rgb(255, 255, 255)" in backgrounds


def test_boxes_and_joints_are_drawn_where_the_objects_are(corpus, delegate):
    ssd = corpus / "tflite/ssd_mobilenet_v1_coco_postprocess.tflite"
    pose = corpus / "tflite/movenet_single_pose_lightning_ptq.tflite"
    limits = {"score_margin": 0}
    found = checked(
        ssd,
        on="litert:cpu",
        inputs=corpus / "images/hot_dog.jpg",
        limits=limits,
        label_names=corpus / "data/coco_labels.txt",
    )
    (shown,) = [event for event in read_record(Path(found.folder)).events if isinstance(event, Shown)]
    sausage = max(shown.before, key=lambda mark: mark.score)
    assert sausage.width > 1.5 * sausage.height and "hot dog: 0." in edgeproof.export(found, "html")
    posed = checked(
        pose, on="openvino:cpu", inputs=corpus / "video/one-by-one-person-detection.mp4", frames=["34.8s", "76.6s"]
    )
    joints = {
        m.number: m
        for event in read_record(Path(posed.folder)).events
        if isinstance(event, Shown)
        for m in event.before
    }
    assert (
        joints[5].y < joints[11].y < joints[13].y and "<line x1" in edgeproof.export(posed, "html").split("<figure>")[1]
    )


def test_runs_without_times_and_with_several_models_render():
    Path("broken.onnx").write_bytes(b"no")
    result = quick(builders.double(), example.TFLITE, "broken.onnx", each=True, on="ort:cpu")
    page = Path(result.folder, "report.html").read_text()
    assert "3 models" in page and page.count("No candidate is recommended") == 2 and "skipped" in page


def test_anonymous_leaves_nothing_of_the_owner(lavapipe):
    models, photos = colour_classifiers("private-models"), colours("private photos", "holiday in Rome")
    Path(photos, "diary.docx").write_text("")
    python = Path("private-python").absolute()
    on = [word for route in ("ort:cpu", "ort:gpu", f"ort:cpu,python={python}") for word in ("--on", route)]
    words = ["run", *(Path(model).absolute() for model in models), "--inputs", photos, *on, "--runs", 2, "--profile"]
    plain = json.loads(cli(*words, "--out", "plain", "--json").stdout)
    secrets = [
        str(Path.cwd()),
        "private",
        "holiday",
        "diary",
        "secret_tensor",
        "llvmpipe",
        "image/jpeg",
        plain["machine"]["cpu"],
    ]
    shown = json.dumps(plain) + Path("plain/report.html").read_text()
    assert all(secret in shown for secret in secrets)
    texts = [cli(*words, "--out", "clean", "--json", "--anonymous").stdout]
    texts += [file.read_text("latin-1") for file in Path("clean").rglob("*") if file.is_file()]
    kinds = ("text", "json", "html", "markdown", "csv", "calls", "trace")
    texts += [edgeproof.export(edgeproof.report(Path("plain").absolute(), anonymous=True), kind) for kind in kinds]
    for secret in [*secrets, *[socket.gethostname()] * (len(socket.gethostname()) > 5)]:
        assert not [text[:200] for text in texts if secret in text], secret
    clean = json.loads(texts[0])
    assert [row["verdict"] for row in clean["rows"]] == [row["verdict"] for row in plain["rows"]]
    assert clean["rows"][1]["placement"]["software"] and not Path("clean/pictures").exists()


def test_the_best_tradeoffs():
    def row(speed, error, verdict="pass", software=False):
        placement = Placement(software=software)
        return Row(0, 0, "", "", "ok", verdict, speedup=Speedup(speed), error=Error(error, ""), placement=placement)

    rows = [
        row(1, 1e-7),
        row(0.9, 0),
        row(2, 0.1),
        row(1.5, 0.2),
        row(1.2, 0.01),
        row(3, 0, "fail"),
        row(4, 0, software=True),
    ]
    assert best_tradeoffs(dict(enumerate(rows))) == [2, 4, 0]


@pytest.mark.parametrize("values", [[1], [0.99, 1.01], [0.3, 1.6], [1e-5, 1], [0.004, 9000], [1e-9, 1e9]])
def test_an_axis_holds_its_values_and_has_a_few_true_ticks(values):
    axis = LogAxis.around(values)
    assert all(0 < axis(value) < 100 for value in values) and 2 <= len(axis.ticks) <= 7
    assert all(axis(float(text)) == pytest.approx(place, abs=0.02) for place, text in axis.ticks)


def stored_rows(**changes):
    """Rows of a stored run by their numbers; each keyword has the rows' values of that field."""
    row = edgeproof.report(STORED / "run").rows[0]
    values = zip(*changes.values(), strict=True)
    return {k: replace(row, **dict(zip(changes, each, strict=True))) for k, each in enumerate(values, 1)}


def test_speed_is_drawn_against_the_cost_with_whole_intervals():
    speedups = [Speedup(value=1, verdict="baseline"), Speedup(value=2, low=0.5, high=9, verdict="inconclusive")]
    costs = [None, AccuracyCost(metric="top1", value=0.02, low=-0.01, high=0.3, source="labels")]
    chart = charts.scatter(stored_rows(speedup=speedups, accuracy_cost=costs))
    assert chart.measure == "points of top-1 lost"
    assert {point.number: point.loss for point in chart.points} == {1: (0, 0, 0), 2: (2, -1, 30)}
    assert all(0 < place < 100 for place in (chart.across(0.5), chart.across(9), chart.up(-1), chart.up(30)))


def test_the_range_beside_the_times_was_measured():
    result = edgeproof.run(builders.double(), on="ort:cpu", runs=100)
    ranges = re.findall(r"([\d.]+)\N{EN DASH}([\d.]+) ms", edgeproof.export(result, "html").partition("Over time")[2])
    for row, (low, high) in zip(result.rows, ranges, strict=True):
        assert 0.995 * row.latency_ms.min <= float(low) <= float(high) <= 1.005 * row.latency_ms.max


def test_a_stopped_run_shows_a_failing_row_as_failing_beside_the_recommendation(faulty):
    def stop(doing, share):
        if doing.startswith("Timing"):
            raise KeyboardInterrupt

    with pytest.raises(edgeproof.Interrupted) as stopped:
        edgeproof.run(builders.double(), on=["ort:cpu", "faulty:cpu,fault=zeros"], progress=stop)
    result = stopped.value.result
    assert (result.rows[1].status, result.rows[1].verdict) == ("interrupted", "fail")
    recommendation = edgeproof.export(result, "html").partition("Recommendation")[2].partition("</section>")[0]
    assert re.search(r">fail</span> <b>Row 2, .*On this route it differs", recommendation)


def test_a_conversion_s_report_names_its_files_and_has_the_verdicts():
    result = edgeproof.convert(builders.double(), to="openvino", out="files")
    page = edgeproof.export(result, "html")
    assert 'class="advice found"' in page and "<h2>One file matches the source</h2>" in page
    assert "<code>openvino/double.xml</code>" in page and "<h2>Verdicts</h2>" in page and "Student" not in page
    assert f"\n  {result.converted['openvino'][0]}\n" in edgeproof.export(result)
