"""Whole jobs through the page: comparing, tuning and converting, on images, text and audio."""

import csv
import io
import json
import shlex
import shutil
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import builders
import numpy as np
from app_driving import downloaded, finish, set_fields, verdicts
from helpers import cli
from PIL import Image
from playwright.sync_api import expect

from edgeproof import example
from edgeproof.example.images import draw_images
from edgeproof.formats.read import read_model
from edgeproof.schema.store import read_record


def drawn_images(count):
    """Write images into `photos`, and return their labels."""
    images, labels = draw_images(count, seed=0)
    Path("photos").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"photos/{number}.png")
    return labels.tolist()


def test_from_the_first_click_to_the_downloads(web, app, browser, corpus):
    page, hostile = app().open(browser), "shapes &amp; 'b'=$(x).onnx"
    expect(page.locator("#start")).to_be_disabled()
    page.set_input_files("#model-files", shutil.copy(example.ONNX, hostile))
    expect(page.locator("#variants")).to_contain_text(f"{hostile}baseline · fp32 · 189 kB")
    page.set_input_files("#sample-files", corpus / "video/asl_book.mkv")
    page.locator("[name=frames]").fill("3")
    page.wait_for_function("() => document.getElementById('picture').naturalWidth")
    box = page.locator("#picture").bounding_box()
    for step, x, y in ((page.mouse.down, 0.25, 0.1), (page.mouse.up, 0.75, 0.9)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        step()
    page.get_by_role("group", name="This browser").get_by_label("web:wasm").check()
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, budget=1)
    expect(page.locator("#command")).to_contain_text("--roi=25,10,50,80 --frames=3 --budget=1")
    command = shlex.split(page.locator("#command").inner_text())
    finish(page)
    assert verdicts(page) == ["pass", "pass"]
    expect(page.locator("#groups")).to_contain_text("runtime: top-1 3/3")
    result = json.loads(downloaded(page, "JSON"))
    assert [row["route"] for row in result["rows"]] == ["ort:cpu,threads=1", "web:wasm,threads=1,browser=link"]
    assert len(list(csv.DictReader(io.StringIO(downloaded(page, "CSV").decode())))) == 2
    assert downloaded(page, f"Download {hostile}") == example.ONNX.read_bytes()
    with zipfile.ZipFile(io.BytesIO(downloaded(page, "Prepared inputs"))) as archive:
        prepared = np.load(io.BytesIO(archive.read("inputs.npz")))["image"]
    # The command that was shown makes the same plan and the same tensors.
    words = [word.replace("web:wasm,browser=link", "ort:cpu") for word in command[1:]]
    assert cli(*words, "--save-inputs", "again.npz", "--out", "again").returncode == 0
    np.testing.assert_array_equal(np.load("again.npz")["image"], prepared)
    ours, theirs = (read_record(Path(folder)).header.plan.groups[0] for folder in (result["folder"], "again"))
    assert (ours.variants, ours.inputs, ours.timing) == (theirs.variants, theirs.inputs, theirs.timing)
    with page.context.expect_page() as report:
        page.get_by_role("link", name="Open the report").click()
    expect(report.value.locator("body")).to_contain_text("Recommendation")


def test_a_folder_with_labels_gives_the_accuracy_of_a_precision(app, browser):
    labels = drawn_images(20)
    Path("truth.csv").write_text("".join(f"{k}.png,{label}\n" for k, label in enumerate(labels)))
    page = app(example.ONNX).open(browser)
    page.set_input_files("#sample-folder", "photos")
    page.set_input_files("#labels-file", "truth.csv")
    page.get_by_label("fp16").check()
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=2)
    expect(page.locator("#samples")).to_contain_text("photos/20 images")
    expect(page.locator("#command")).to_contain_text("truth.csv")
    assert page.locator("#command").inner_text().count("photos") == 1
    finish(page)
    rows = json.loads(downloaded(page, "JSON"))["rows"]
    assert [read_model(row["model"]).precision for row in rows] == ["fp32", "fp16"]
    for row, shown in zip(rows, page.locator(".result").all(), strict=True):
        assert row["accuracy"]["samples"] == 20
        expect(shown).to_contain_text(f"top-1 {row['accuracy']['top1']:.1%}")


def test_tune_hands_over_its_winner_with_a_script(app, browser):
    drawn_images(12)
    page = app(example.ONNX, "photos").open(browser)
    page.get_by_label("Tune").check()
    page.get_by_label("ort:cpu").check()
    page.get_by_role("button", name="more…").click()
    page.get_by_label("repaired").check()
    set_fields(page, threads=1, budget=8)
    expect(page.locator("[name=profile]")).to_be_hidden()
    expect(page.locator("#command")).to_contain_text("--on ort:cpu --inputs photos --precision=repaired --threads=1")
    finish(page)
    expect(page.locator("#search")).to_contain_text("The search for latency tried")
    result = json.loads(downloaded(page, "JSON"))
    name = result["tuning"]["file"]
    assert downloaded(page, f"Download {name}") == Path(result["folder"], name).read_bytes()
    zipfile.ZipFile(io.BytesIO(downloaded(page, "With a script that runs it"))).extractall("winner")
    subprocess.run([sys.executable, result["tuning"]["script"]], cwd="winner", check=True)


def test_convert_hands_over_a_file_with_its_weights(app, browser):
    page = app(example.ONNX).open(browser)
    page.get_by_label("Convert").check()
    expect(page.locator("#form-problem")).to_have_text("Under “Formats”, tick at least one.")
    page.get_by_label("openvino", exact=True).check()
    finish(page)
    with page.expect_download() as download:
        page.get_by_role("link", name=".xml and its weights").click()
    zipfile.ZipFile(download.value.path()).extractall("converted")
    (xml,) = Path("converted").glob("*.xml")
    assert read_model(xml).parameters > 0
    expect(page.locator("#winners")).to_contain_text("A weak pass: generated data")


def test_typed_text_is_tokenized_by_a_tokenizer_that_was_added(app, browser):
    Path("words").mkdir()
    Path("words/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nred\ngreen\n")
    page = app(builders.tokens()).open(browser)
    page.get_by_role("button", name="Type text…").click()
    page.fill("#text", "red\ngreen")
    page.get_by_role("button", name="Add the text").click()
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=0)
    page.set_input_files("#tokenizer-file", "words/vocab.txt")
    expect(page.locator("#command")).to_contain_text("vocab.txt")
    finish(page)
    with zipfile.ZipFile(io.BytesIO(downloaded(page, "Prepared inputs"))) as archive:
        assert np.load(io.BytesIO(archive.read("inputs.npz")))["ids"].reshape(2, 3).tolist() == [[2, 4, 3], [2, 5, 3]]


def test_audio_is_cut_by_the_window_that_was_set(app, browser):
    with wave.open("tone.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(2048) / 5)).astype("<i2").tobytes())
    page = app(builders.onnx_model("gain.onnx", "(float[1,n] audio) => (float[1,n] y) { y = Add(audio, audio) }"))
    page = page.open(browser)
    page.set_input_files("#sample-files", "tone.wav")
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=2, window="32ms")
    expect(page.locator("#command")).to_contain_text("tone.wav --window=32ms")
    finish(page)
    expect(page.locator(".files")).to_contain_text("audio 1x512")
    expect(page.locator(".result")).to_contain_text("real-time factor")
