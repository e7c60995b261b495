"""Tries each route by having it classify pictures whose answers are known."""

from collections.abc import Sequence

import msgspec
import numpy as np

from edgeproof import example, routes
from edgeproof.execute.prepare import Preparation
from edgeproof.hosts.local import LocalHost
from edgeproof.plan import GroupPlan, Inputs, Plan, Route, Timing
from edgeproof.progress import Progress
from edgeproof.result import Health, Machine, Note, RouteHealth
from edgeproof.version import __version__
from edgeproof.worker.protocol import Message

PICTURES = 8


def examine(named: Sequence[str], progress: Progress) -> Health:
    tried = [route for text in named or routes.route_names() for route in routes.parse_route(text)]
    with LocalHost() as host, example.picture_folder(PICTURES) as (folder, labels):
        files = (str(example.TFLITE), str(example.ONNX))
        inputs = Inputs((str(folder),), normalize="unit")
        (group,) = Preparation(Plan((GroupPlan(files, inputs=inputs, timing=Timing(timeout=30)),)), {}, progress).groups
        samples = [group.feed.sample(index) for index in range(PICTURES)]
        jobs = []
        for key, route in enumerate(tried):
            variant = 0 if "tflite" in routes.runtimes()[route.runtime].formats else 1
            calls = [{"inputs": sample[variant], "reset": True} for sample in samples]
            jobs.append(group.job(str(key), variant, route) | {"calls": calls, "placement": True})
        replies = {}
        for reply in host.request("check", jobs=jobs, more=False):
            replies[int(reply["key"])] = reply
            progress("Trying each route", len(replies) / len(jobs))
        machine = msgspec.convert(host.ask("describe"), Machine)
    notes = []
    if machine.saturates_int8:
        message = "This CPU has no VNNI, so ONNX Runtime and OpenVINO can give wrong int8 answers. `run` checks for it."
        notes.append(Note("int8-saturation", message))
    health = [_judge(route, replies[key], labels) for key, route in enumerate(tried)]
    return Health(version=__version__, machine=machine, routes=health, notes=notes)


def _judge(route: Route, reply: Message, labels: list[int]) -> RouteHealth:
    name = str(route).replace(",threads=1", "", route.threads == 1)
    if reply["event"] == "failed":
        return RouteHealth(name, reply["status"], None, reply["message"])
    right = sum(int(np.argmax(call[0])) == label for call, label in zip(reply["outputs"], labels, strict=True))
    message = f"named {right} of {len(labels)} shapes, on {reply['placement'].get('device', 'an unknown device')}"
    return RouteHealth(name, "ok" if right == len(labels) else "failed", reply["runtime"], message)
