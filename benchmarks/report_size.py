"""The time and size of a report of 50 candidates, with profiles and pictures."""

import shutil
import tempfile
import time
from pathlib import Path

from common import CORPUS
from playwright.sync_api import sync_playwright

import edgeproof

FILES = [CORPUS / f"tflite/resnet_{precision}.tflite" for precision in ("fp32", "int8")]
ROUTES = ["litert:cpu", "litert:builtin", "litert:cpu,threads=2", "openvino:cpu", "openvino:cpu,safe_int8=1"] * 5


def main() -> None:
    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        result = edgeproof.run(*FILES, on=ROUTES, inputs=CORPUS / "images", profile=True, locate=True, out=out)
        started = time.perf_counter()
        text = edgeproof.export(edgeproof.report(out), "html")
        made = time.perf_counter() - started
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        started = time.perf_counter()
        page.goto(Path(out, "report.html").as_uri())
        page.screenshot()
        shown, calls = time.perf_counter() - started, sum(row.calls for row in result.rows)
        print(f"{len(result.rows)} candidates, {calls:,} calls: {len(text.encode()) / 1e6:.2f} MB")
        print(f"{made:.2f} s from the record to the text, {shown:.2f} s to load and paint it")


if __name__ == "__main__":
    main()
