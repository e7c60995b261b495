"""The handle on a converter's process; see `tools`."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.progress import Progress
from edgeproof.variants.environment import quantizer_python

HOME = Path(__file__).with_name("tools")


class NotMade(Exception):
    """A variant could not be made; the text says why."""


class Tool:
    """It starts on its first call, and again after a crash."""

    def __init__(self, model_format: str, progress: Progress) -> None:
        self._format, self._progress = model_format, progress
        self._process: subprocess.Popen[bytes] | None = None
        self._python: str | None = None

    def install(self) -> str:
        self._python = self._python or (
            quantizer_python(self._progress) if self._format == "tflite" else sys.executable
        )
        return self._python

    def call(self, function: str, limit: float | None, **arguments: object) -> Any:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        timer = threading.Timer(threading.TIMEOUT_MAX if limit is None else limit, process.kill)
        timer.daemon = True
        started = time.monotonic()
        timer.start()
        try:
            with suppress(OSError):
                process.stdin.write(json.dumps({"function": function, "arguments": arguments}).encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            timer.cancel()
        if not line.endswith(b"\n"):
            self._log.seek(max(0, self._log.seek(0, 2) - 300))
            said = " ".join(self._log.read().decode("utf-8", "replace").split())
            self.close()
            late = limit is not None and time.monotonic() - started >= limit
            raise NotMade("There was no time left." if late else f"The converter crashed. {said}".strip())
        reply = json.loads(line)
        if "error" in reply:
            raise NotMade(reply["error"])
        return reply["value"]

    def _start(self) -> subprocess.Popen[bytes]:
        # Our own interpreter keeps its usual search path, wherever that finds ONNX Runtime.
        flag = "-I" if self._format == "tflite" else "-P"
        command = [self.install(), flag, str(HOME / "serve.py"), f"for_{self._format}"]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process, self._log:
                pass
