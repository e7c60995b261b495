"""A model in a browser page. The page reads the clock, since a round trip to it takes longer than many inferences."""

from __future__ import annotations

import os
import re
import time
from functools import partial
from typing import Any, Callable, Sequence

from ... import streams, system
from ...drivers import native_log
from ...drivers.vulkan import SOFTWARE
from ...messages import Kernel, Spec, Throughput, Times
from ...protocol import Message
from ...streams import starts
from ...verifying import Verifier
from ..base import Array, Fields, SelfTimedSession, Unavailable, kernel, observed, step
from ..ort import trace
from ..ort.providers import CPU, JSEP, WEBGPU, Provider
from . import browser
from .hub import PAGE_GONE, Hub, PageGone, RelayClient

START_SECONDS = 60
WARMING_CALLS = 1
# What the page is told of the spec.
TOLD = ("format", "device", "threads", "signature", "inputs", "outputs")
ERRORS = {"unavailable": Unavailable, "unsupported": ValueError}


def _own_browser(spec: Spec, files: dict[str, str]) -> Callable[[Message], Message]:
    program, hub = browser.find(spec["options"].get("browser")), Hub()
    process = browser.launch(program, hub.url, gpu=spec["device"] == "webgpu")
    if not hub.wait_for_page(START_SECONDS, hopeless=lambda: process.poll() is not None):
        said = " ".join(native_log.so_far().split())[-200:]
        raise Unavailable(f"{program} did not open the page. {said}")
    return partial(hub.call, hub.open(files))


class PageSession(SelfTimedSession):
    def __init__(self, spec: Spec) -> None:
        self.spec, web = spec, spec["web"]
        self.on_gpu, self.onnx = spec["device"] == "webgpu", spec["format"] == "onnx"
        _require_fitting_options(spec)
        folder = os.path.dirname(spec["path"])
        self.files = {f"runtime/{name}": path for name, path in web["files"].items()}
        self.files["model/main"] = spec["path"]
        self.files.update({f"model/{k}": os.path.join(folder, name) for k, name in enumerate(web["side_files"])})
        self.send = RelayClient(web["relay"], self.files) if "relay" in web else _own_browser(spec, self.files)
        told = {key: value for key, value in spec.items() if key in TOLD}
        chosen = {key: spec["options"][key] for key in ("mode", "build", "precision") if key in spec["options"]}
        loaded = self._ask("load", spec=dict(told, **chosen, entry=web["entry"], sideFiles=web["side_files"]))
        self.load_ns = _nanoseconds(loaded["ms"])
        self.has_samples = False

    def _ask(self, request: str, **arguments: Any) -> Message:
        try:
            reply = self.send(dict(arguments, request=request))
        except PageGone:
            raise ConnectionError(f"{PAGE_GONE}, or its browser died.") from None
        if "error" in reply:
            raise ERRORS.get(reply.get("kind", ""), RuntimeError)(str(reply["error"]))
        return reply

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return self.onnx and self.spec["options"].get("mode") != "capture"

    def submit(self, inputs: list[Array]) -> None:
        self.results = list(self._ask("infer", inputs=inputs)["outputs"])

    def read(self) -> list[Any]:
        return self.results

    def reset(self) -> None:
        if self.spec["stateful"]:
            self._ask("reset")

    def time_block(
        self,
        samples: list[list[Array]],
        verifier: Verifier,
        calls: int,
        rewarm: bool,
        first: int,
        most_ns: float | None,
    ) -> Times:
        started, most_ms = time.perf_counter_ns(), most_ns and most_ns / 1e6
        reply = self._timed("block", samples, verifier, calls=calls, rewarm=rewarm, first=first, mostMs=most_ms)
        made = len(reply["times"])
        if not (0 < made <= calls if most_ns else made == calls) or len(reply["submits"]) not in (0, made):
            raise RuntimeError("The page timed another number of inferences than it was asked to.")
        return {
            "times_ns": list(map(_nanoseconds, reply["times"])),
            "submit_ns": list(map(_nanoseconds, reply["submits"])),
            "samples": [(first + call) % len(samples) for call in range(made)],
            "cpu_ns": None,
            # The browser's processes are not counted one by one, so all that ran meanwhile is taken to be theirs.
            "awake_cpu_ns": (time.perf_counter_ns() - started) * len(system.usable_cores()),
        }

    def drive(
        self, samples: list[list[Array]], verifier: Verifier, seconds: float, rate: float | None, first: int
    ) -> Throughput:
        firsts = starts(self.spec.get("streams", 1), len(samples), first)
        reply = self._timed("drive", samples, verifier, firsts=firsts, seconds=seconds, rate=rate)
        tallies = [streams.Tally(map(_nanoseconds, times)) for times in reply["times"]]
        return streams.report(tallies, max(_nanoseconds(reply["ms"]), 1), int(reply["missed"]), int(reply["due"]))

    def _timed(self, request: str, samples: list[list[Array]], verifier: Verifier, **arguments: Any) -> Message:
        """Send a timed request, and pass its outputs to the verifier.

        The page gets the samples once, and sends back each output that is not a repeat of the one before.
        """
        if not self.has_samples:
            self.has_samples = True
            self._ask("hold", samples=samples)
        reply = self._ask(request, share=min(verifier.share, 1e9), **arguments)
        seen = reply["seen"]
        for each in seen["outputs"]:
            verifier.take(int(each["sample"]) % len(samples), int(each["call"]), each["outputs"])
        verifier.count(int(seen["calls"]), int(seen["repeated"]))
        return reply

    def device(self) -> Fields:
        facts = self._ask("describe")
        found = {
            "device": "WebAssembly",
            "api": "WebAssembly",
            "browser": _browser_name(str(facts["agent"])),
            "runtime": self.spec["web"]["version"],
            "threads": int(facts["threads"]),
        }
        adapter = facts.get("adapter")
        if not adapter:
            return found
        name = str(
            adapter["description"] or " ".join(filter(None, [adapter["vendor"], adapter["architecture"]])) or "GPU"
        )
        software = (
            adapter["fallback"] or adapter["type"] == "CPU" or SOFTWARE.search(f"{name} {adapter['architecture']}")
        )
        api = "WebGPU" + (f" on {str(adapter['backend']).capitalize()}" if adapter["backend"] else "")
        return dict(
            found, device=name, api=api, software=bool(software), features=sorted(map(str, adapter["features"]))
        )

    def placement(self, inputs: list[Array]) -> Fields:
        seen = self._ask("placement", inputs=inputs)
        if self.onnx:
            nodes, provider = trace.nodes(seen["events"]), self._provider()
            own = [node for node in nodes if node["provider"] == provider.name]
            return observed(trace.steps(nodes, provider), trace.precisions(own))
        if self.on_gpu and not seen["dispatches"]:
            return observed([step("PARTITION", None)], [])
        # LiteRT.js tells how many operators stayed behind, but names only the types that the GPU lacks.
        left = [*seen["refused"], *["unnamed operators"] * seen["left"]][: seen["left"]]
        steps = [step("PARTITION", 0), *(step(str(kind), None, heavy=True) for kind in left)]
        return dict(observed(steps, ["fp16" if seen["halves"] else "fp32"] if self.on_gpu else []), merged=True)

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        calls = min(calls, 5) if self.on_gpu else calls
        seen = self._ask("profile", inputs=inputs, calls=WARMING_CALLS + calls)
        if self.onnx:
            return trace.kernels(seen["events"], self._provider())[WARMING_CALLS:]
        runs = seen["runs"][WARMING_CALLS:]
        return [[kernel("Kernel", str(name), True, float(us)) for name, us in run] for run in runs]

    def _provider(self) -> Provider:
        return Provider(CPU if not self.on_gpu else JSEP if self.spec["options"].get("build") == "jsep" else WEBGPU, {})


def _require_fitting_options(spec: Spec) -> None:
    options = spec["options"]
    if spec["format"] == "onnx":
        if "precision" in options:
            raise ValueError("precision= is for TFLite files. An ONNX file runs in its own precision.")
    elif "build" in options or options.get("mode", "standard") != "standard":
        raise ValueError("build= and mode= are for ONNX files.")
    elif spec["device"] == "webgpu" and spec["threads"] > 1:
        raise ValueError("LiteRT.js has no build with both threads and a partial offload. Use threads=1.")


def _nanoseconds(milliseconds: float) -> int:
    return max(round(float(milliseconds) * 1e6), 0)


def _browser_name(agent: str) -> str:
    names = {"Edg": "Edge", "Firefox": "Firefox", "Chrome": "Chrome", "Version": "Safari"}
    found = (f"{name} {match[1]}" for key, name in names.items() for match in re.finditer(key + r"/(\d+)", agent))
    host = re.search(r"Android|iPhone|iPad|CrOS|Windows|Mac OS", agent) or re.search("Linux", agent)
    return next(found, "a browser") + (f" on {host[0]}" if host else "")
