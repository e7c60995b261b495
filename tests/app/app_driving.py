"""Drives the app as a user or a program would."""

import http.client
import json
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

LONG = {"timeout": 180_000}


@dataclass
class Served:
    process: subprocess.Popen
    url: str

    def end(self):
        self.process.terminate()
        assert self.process.wait(30) == 130

    def open(self, browser, width=1280):
        page = browser.new_page(viewport={"width": width, "height": 1400})
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        page.goto(self.url)
        expect(page.locator("#purpose")).not_to_be_empty()
        return page

    def ask(self, method, path, body=None, token=None, **headers):
        """Return the status and the body's bytes."""
        host, own = self.url.split("/")[2:4]
        connection = http.client.HTTPConnection(host, timeout=30)
        body = json.dumps(body) if isinstance(body, dict | str | list) else body
        headers = {key.replace("_", "-"): value for key, value in headers.items()}
        connection.request(method, f"/{own if token is None else token}/{path}", body, headers)
        response = connection.getresponse()
        return response.status, response.read()

    def json(self, method, path, body=None):
        return json.loads(self.ask(method, path, body)[1])

    def upload(self, batch, **files):
        for name, file in files.items():
            assert self.ask("PUT", f"uploads/{batch}/{name}", Path(file).read_bytes())[0] == 200
        return self.json("POST", f"uploads/{batch}")

    def run(self, **form):
        """Return the view of a run, once it has ended."""
        name = self.json("POST", "runs", {"variants": [0], "routes": ["ort:cpu"], "runs": 2, **form})["name"]
        while (view := self.json("GET", f"runs/{name}"))["running"]:
            time.sleep(0.1)
        return view


def set_fields(page, **values):
    page.locator("#more").evaluate("details => details.open = true")
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))


def finish(page, button="#start"):
    """Press a button that starts a run, and wait for that run's end."""
    with page.expect_response(re.compile(r"/runs/[^/]+$"), **LONG):
        (page.locator(button) if isinstance(button, str) else button).click()
    expect(page.locator("#start")).to_be_enabled(**LONG)
    expect(page.locator("#run-problem")).to_be_empty()
    expect(page.locator("#doing")).to_have_text("Done")


def verdicts(page):
    return page.locator("td.verdict").all_inner_texts()


def downloaded(page, text):
    with page.expect_download() as download:
        page.get_by_role("link", name=text, exact=True).click()
    return Path(download.value.path()).read_bytes()
