"""Adding and removing files through the page."""

import shutil
from pathlib import Path

import builders
import pytest
from app_driving import finish, set_fields
from PIL import Image
from playwright.sync_api import expect

from edgeproof import example


def stored():
    return sorted(path.name for path in Path("edgeproof-runs/uploads").rglob("*") if path.is_file())


def test_an_upload_keeps_its_name_outlives_a_restart_and_can_be_removed(app, browser):
    served = app()
    page = served.open(browser)
    page.set_input_files("#model-files", builders.double("model.onnx"))
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=0)
    finish(page)
    expect(page.locator("#run-name")).to_contain_text("model: ")
    (batch,) = Path("edgeproof-runs/uploads").iterdir()
    assert batch.name not in page.locator("#groups").inner_text()
    served.end()
    page = app().open(browser)
    expect(page.get_by_role("checkbox", name="model.onnx")).to_be_checked()
    page.set_input_files("#model-files", builders.double("other.onnx"))
    expect(page.get_by_role("checkbox", name="other.onnx")).to_be_checked()
    page.get_by_label("Remove model.onnx").dblclick(delay=200)
    expect(page.locator("#variants .name")).to_have_text(["other.onnx"])
    assert stored() == ["other.onnx"] and not batch.exists()


def test_the_baseline_is_the_most_precise_file_until_another_is_chosen(app, browser):
    page = app().open(browser)
    files = [shutil.copy(example.TFLITE_INT8, "a.tflite"), shutil.copy(example.TFLITE, "b.tflite")]
    page.set_input_files("#model-files", files)
    expect(page.locator("#variants small")).to_contain_text(["int8", "baseline · fp32"])
    page.get_by_role("button", name="Make baseline").click()
    expect(page.locator("#variants small")).to_contain_text(["baseline · int8", "fp32"])
    expect(page.locator("#baseline-warning")).to_contain_text("b.tflite is more precise than the baseline")
    page.reload()
    expect(page.locator("#variants small")).to_contain_text(["baseline · int8", "fp32"])
    words = page.locator("#command").filter(has_text="run").inner_text().split()
    assert [Path(word).name for word in words[2:4]] == files


@pytest.mark.parametrize(
    "steps",
    [("model net.xml", "model net.bin"), ("model net.xml", "sample net.bin"), ("sample net.bin", "model net.xml")],
)
def test_a_model_and_its_weights_find_each_other(app, browser, steps):
    builders.openvino_ir("net.xml", example.ONNX)
    page = app().open(browser)
    for step in steps:
        picker, file = step.split()
        page.set_input_files(f"#{picker}-files", file)
        expect(page.locator("#form")).to_contain_text("net.bin")
    expect(page.get_by_role("checkbox", name="net.xml")).to_be_checked()
    expect(page.locator("#samples")).to_be_empty()
    expect(page.locator("#model-problem")).to_be_empty()
    page.get_by_label("Remove net.xml").click()
    expect(page.locator("#variants")).to_be_empty()
    assert stored() == []


def test_one_bad_file_costs_no_other(app, browser):
    Image.new("RGB", (8, 8)).save("image.png")
    image, names = Path("image.png").read_bytes(), ["12:30?.png", "12:30*.png", ".hidden.png", "é" * 150 + ".png"]
    contents = dict.fromkeys([*names, "100% #1.png"], image) | {"big.png": bytes(10**6 + 1), "notes.docx": b"words"}
    page = app("--max-upload-mb", 1).open(browser)
    page.set_input_files("#sample-files", [{"name": k, "mimeType": "", "buffer": v} for k, v in contents.items()])
    expect(page.locator("#samples :checked")).to_have_count(5)
    expect(page.locator("#sample-remark")).to_contain_text("12:30?.png was stored as 12_30_.png.")
    expect(page.locator("#sample-problem")).to_contain_text("big.png was not added. It is over 1 MB.")
    expect(page.locator("#sample-problem")).to_contain_text("notes.docx is no model, catalog or input.")
    Path("broken.onnx").write_text("<html>")
    page.set_input_files("#model-files", ["broken.onnx", builders.double()])
    expect(page.get_by_role("checkbox", name="double.onnx")).to_be_checked()
    assert page.locator("#model-problem").inner_text().startswith("broken.onnx is a saved web page")
    page.get_by_label("Remove broken.onnx").click()
    expect(page.locator("#model-problem")).to_be_empty()
    assert "broken.onnx" not in stored() and "double.onnx" in stored()
