import json
import os
from pathlib import Path

import pytest
from helpers import cli

DOUBLE = Path(__file__).parents[1] / "support/doubles/not_linux"


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_demo_needs_nothing_that_only_linux_has(platform, tmp_path):
    log, temporary = tmp_path / "log", tmp_path / "temporary ü"
    temporary.mkdir()
    settings = {"PYTHONPATH": DOUBLE, "PRETEND": platform, "PRETEND_LOG": log, "PATH": "", "TMPDIR": temporary}
    settings["PYTHONIOENCODING"] = "cp1252"
    done = cli("demo", "--budget", "0.5", "--json", "--out", "läuft 1", env=os.environ | settings, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    # Every Mac has a GPU, so that is tried too.
    on_cpu = [row for row in result["rows"] if platform != "darwin" or ":gpu" not in row["route"]]
    assert [(row["status"], row["latency_ms"]["p50"] > 0) for row in on_cpu] == [("ok", True)] * 3
    assert result["rows"][result["best"]]["verdict"] == "pass"
    assert Path("läuft 1/report.html").is_file()
    assert set(log.read_text("utf-8").splitlines()) == {"role: läuft 1", "role: agent", "role: serve"}
    assert not list(temporary.iterdir())
