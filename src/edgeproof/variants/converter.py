"""Runs a converter from `tools` in a worker process."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self

from edgeproof.progress import Progress
from edgeproof.variants.environments import ONNX2TF, OPENVINO, PNNX, QUANTIZER
from edgeproof.worker.messages import Job, Opaque
from edgeproof.worker.process import Failure, WorkerProcess

# By tool. The others run in our own interpreter, unless they are given one.
ENVIRONMENTS = {"for_tflite": QUANTIZER, "to_tflite": ONNX2TF, "to_ncnn": PNNX, "to_openvino": OPENVINO}
LONGEST_SECONDS = 3600


class NotMade(Exception):
    """A variant could not be made; the text says why."""


class NoTime(NotMade):
    """The converter was ended at its time limit."""


class ConverterCrashed(NotMade):
    """The converter's process died. A retry may succeed."""


class Converter:
    """A converter's worker process, which starts on the first call, and again after a crash."""

    def __init__(self, tool: str, progress: Progress, python: str | None = None) -> None:
        self._tool, self._progress, self._python = tool, progress, python
        self._worker: WorkerProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def install(self) -> str:
        if self._python is None:
            environment = ENVIRONMENTS.get(self._tool)
            self._python = environment.python(self._progress) if environment else sys.executable
        return self._python

    def call(self, doing: str, function: str, limit: float | None, **arguments: object) -> Any:
        """Call one of the tool's functions. `doing` is the progress to show meanwhile. `limit` is in seconds."""
        python = self.install()
        deadline = time.monotonic() + (LONGEST_SECONDS if limit is None else limit)
        request = {"tool": self._tool, "function": function, "arguments": arguments}
        try:
            reply = self._answer(python, request, doing, deadline)
        except Failure as failure:
            self.close()
            raise ConverterCrashed(f"The converter crashed. {failure.last_words or failure}") from None
        if "error" in reply:
            raise NotMade(reply["error"])
        return reply["value"]

    def _answer(self, python: str, request: Opaque, doing: str, deadline: float) -> Opaque:
        fresh = self._worker is None
        # Started by this thread, since a worker dies with the thread that started it.
        worker = self._worker = self._worker or WorkerProcess(self._job(python))

        def ask() -> Opaque:
            if fresh:
                worker.ready()
            return worker.requests().use(method="call", arguments=request)["result"]

        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(ask)
            try:
                while not asked.done() and (left := deadline - time.monotonic()) > 0:
                    self._progress(doing, 0)
                    wait([asked], min(left, 1))
            finally:
                if late := not asked.done():
                    worker.kill()
                    wait([asked])
                    self.close()
        if late:
            raise NoTime("There was no time left.")
        return asked.result()

    def _job(self, python: str) -> Job:
        return {
            "module": "..variants.tools",
            "python": python,
            # Our own interpreter and the user's keep their usual search paths.
            "isolated": self._tool in ENVIRONMENTS and python != sys.executable,
            "timeout": LONGEST_SECONDS,
            "spec": {"device": "cpu"},
        }

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
