"""web:wasm's p50 against a bare loop in a second Chromium of the same flags, which runs before each of our turns."""

import json
import os
import signal
import statistics
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue

from common import CORPUS

from edgeproof.execute.group import Browsers
from edgeproof.execute.prepare import Preparation
from edgeproof.execute.route_selection import HostInventory
from edgeproof.execute.timing import SET_SECONDS
from edgeproof.schema.plan import GroupPlan, Plan, Route
from edgeproof.worker.process import WorkerProcess
from edgeproof.worker.runtimes.web import browser
from edgeproof.worker.runtimes.web.hub import HEADERS, TYPES
from edgeproof.worker.timing import TimedCandidate, plan_blocks

SETS, WARMING_MS = 20, 5000
MODELS = ("onnx/mnist-8.onnx", "onnx/ultraface_slim320.onnx")
PAGE = """<script type="module">
  import * as ort from "./ort.wasm.min.mjs";
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create("model", { logSeverityLevel: 3 });
  const data = new Float32Array(await (await fetch("input")).arrayBuffer());
  const feeds = { [session.inputNames[0]]: new ort.Tensor(data, %s) };
  for (let median = 0; ; ) {
    const times = [], ms = await (await fetch(`next?${median}`)).json();
    for (const end = performance.now() + ms; performance.now() < end; ) {
      const started = performance.now();
      await session.run(feeds);
      times.push(performance.now() - started);
    }
    median = times.sort((a, b) => a - b)[times.length >> 1];
  }
</script>"""


class BareLoop:
    def __init__(self, job: dict) -> None:
        (value,), spec = job["inputs"], job["spec"]
        files = {
            name: Path(path).read_bytes() for name, path in (spec["web"]["files"] | {"model": spec["path"]}).items()
        }
        files |= {"input": value.tobytes(), "page.html": (PAGE % list(value.shape)).encode()}
        orders, medians = self.orders, self.medians = Queue(), Queue()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                name, _, median = self.path[1:].partition("?")
                if median:
                    medians.put(float(median))
                body = json.dumps(orders.get()).encode() if median else files.get(name, b"")
                self.send_response(200)
                for header in (HEADERS | {"Content-Type": TYPES.get(Path(name).suffix, "text/plain")}).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.process = browser.launch(browser.find(None), f"http://127.0.0.1:{server.server_port}/page.html", gpu=False)
        self.medians.get()

    def median_ms(self, duration_ms: int) -> float:
        self.orders.put(duration_ms)
        return self.medians.get()


def one_set(job: dict, bare: BareLoop) -> tuple[float, float]:
    events, pairs = [], []
    ours = TimedCandidate(job, events)
    ours.turn(WorkerProcess.ready)
    ours.load([], None, 0)
    for number, calls in enumerate(*plan_blocks([ours.call_ns], SET_SECONDS, None, False, job["turn_ms"])):
        theirs = bare.median_ms(max(100, round(5 * ours.call_ns / 1e6)))
        ours.block(number, calls, 0, None)
        pairs.append((statistics.median(events[-1]["times_ns"]) / 1e6 / theirs, theirs))
    ours.finish()
    return tuple(map(statistics.median, zip(*pairs, strict=True)))


def main() -> None:
    sets = int(sys.argv[1]) if len(sys.argv) > 1 else SETS
    for name in MODELS:
        with Browsers(print) as browsers:
            plan = Plan((GroupPlan((str(CORPUS / name),)),))
            (group,) = Preparation(plan, {}, lambda *_: None, HostInventory(None), browsers).groups
            job = group.job("0", 0, Route("web", "wasm")) | {"inputs": group.feed.sample(0)[0]}
            job |= {"samples": [job["inputs"]], "digests": [None]}
        bare = BareLoop(job)
        bare.median_ms(WARMING_MS)
        ratios, times = zip(*(one_set(job, bare) for _ in range(sets)), strict=True)
        os.kill(bare.process.pid, signal.SIGTERM)
        low, middle, high = (100 * (value - 1) for value in statistics.quantiles(ratios))
        print(
            f"{name}: bare {statistics.median(times):.3f} ms; ours {middle:+.1f} % (quartiles {low:+.1f}, {high:+.1f})"
        )


if __name__ == "__main__":
    main()
