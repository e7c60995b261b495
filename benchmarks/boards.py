"""Our p50 over SSH against the local one, with and without link delay, and what a second run sends.

The board is this machine, behind a real sshd. The delay is added by a relay on loopback.
"""

import argparse
import contextlib
import os
import queue
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import MODELS, run_edgeproof

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ssh_server import ssh_server

DELAY_SECONDS = 0.05


class Relay:
    """Forwards to a port, each way with a delay, and counts the bytes on their way there."""

    def __init__(self, port, delay):
        self._port, self._delay, self.sent = port, delay, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                held = queue.Queue()
                threading.Thread(target=self._take, args=(source, held, source is near), daemon=True).start()
                threading.Thread(target=self._give, args=(held, sink), daemon=True).start()

    def _take(self, source, held, counted):
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                self.sent += len(data) * counted
                held.put((time.monotonic() + self._delay, data))
        held.put((0, b""))

    def _give(self, held, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(held.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def p50(model, route, *flags):
    return run_edgeproof(model, "--on", route, "--budget", 1.5, *flags)[0]["rows"][0]["latency_ms"]["p50"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder, ssh_server(Path(folder)) as server:
        address, _, port = server.host.rpartition(":")
        os.environ["EDGEPROOF_SSH"] = f"{server.command} -o HostKeyAlias=[127.0.0.1]:{port}"
        relays = {delay: Relay(int(port), delay) for delay in (0, DELAY_SECONDS)}
        flags = {d: ("--host", f"{address}:{r.port}", "--host-python", sys.executable) for d, r in relays.items()}
        # Its inputs are tiny, so nearly all that crosses the link is code, the model and SSH's own.
        for turn in ("first", "second"):
            relays[0].sent = 0
            run_edgeproof(MODELS["vww_int8"][0].with_name("ad_fp32.tflite"), "--on", "litert:cpu", *flags[0])
            print(f"The {turn} run of a 1.07 MB model sends {relays[0].sent / 1000:.0f} kB in all", flush=True)
        model, route = MODELS["vww_int8"]
        ratios = {delay: [] for delay in relays}
        for repeat in range(repeats):
            order = [0, None, DELAY_SECONDS][:: -1 if repeat % 2 else 1]
            times = {delay: p50(model, route, *flags.get(delay, ())) for delay in order}
            for delay, found in ratios.items():
                found.append(times[delay] / times[None] - 1)
        for delay, found in ratios.items():
            spread = f"{min(found):+.1%} to {max(found):+.1%}"
            print(f"With {1000 * delay:.0f} ms each way, p50 differs by {statistics.median(found):+.1%} ({spread})")


if __name__ == "__main__":
    main()
