"""Validates a board's replies as they arrive, so that later code can rely on their form.

Only what is read here is declared. Other fields, and requests that are not listed, pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from edgeproof.schema.performance import EngineLayer, HostWork, Placement
from edgeproof.schema.ranges import Count
from edgeproof.schema.record import Block, Conditions, Driven, Loaded, Memory, SetEnded
from edgeproof.schema.result import Machine
from edgeproof.worker.messages import Kernel
from edgeproof.worker.protocol import Message

Form = TypeVar("Form")
Arrays = list[np.ndarray]


class Malformed(Exception):
    """A reply is not what the request calls for."""


class _Failure(Struct):
    status: Literal["unavailable", "unsupported", "failed", "crashed", "timeout"]
    message: str
    facts: dict[str, str] = {}
    last_words: str = ""


class _Counters(Struct):
    macs: Annotated[int, Meta(ge=1)]
    host: HostWork
    layers: list[EngineLayer]
    declined: list[tuple[int, str, str]]


class _Outputs(Struct):
    event: Literal["outputs"]
    # None for an inference whose outputs came ahead.
    outputs: list[Arrays | None]
    counted: list[_Counters]
    faults: dict[str, str]
    peak_bytes: Count | None
    per_shape: bool = False


class _LargeOutputs(Struct):
    number: Count
    outputs: Arrays


class _Opened(Struct):
    """What comes with the outputs of a job that asks for the placement."""

    runtime: str
    python: str
    device: dict[str, Any]
    placement: dict[str, Any]
    device_bytes: tuple[Count | None, Count | None]
    emulated: bool = False


class _Step(Struct):
    type: str
    partition: int | None
    index: int | None = None
    name: str = ""
    heavy: bool = False


class _Trace(Struct):
    """What a worker says of a placement, beside the fields of `Placement`."""

    steps: list[_Step] = []
    unproven: str | None = None


class _Suspect(Struct):
    sample: Count
    call: Count
    outputs: Arrays


class _Verified(Struct):
    calls: Count
    verified: Count
    suspects: list[_Suspect]


def _form(name: str, **fields: object) -> type[Struct]:
    return msgspec.defstruct(name, list(fields.items()))


_PROBLEM = _form("Problem", problem=str | None)
_EVENTS = _form("Events", events=list[dict[str, Any]])
_CLOCK = _form("Clock", now=float, phases=Annotated[list[Any], Meta(min_length=3, max_length=3)])
_NEXT = _form("Next", next=Count)
_DPU = _form("Dpu", device=str, runtime=str)
_LOAD = _form("Load", event=Literal["load"])
# The requests that get exactly one reply, with its form.
SINGLE: dict[str, type[Struct]] = {
    "describe": Machine,
    "rank_cores": _form("Cores", cores=list[Count]),
    "accelerators": _form("Devices", devices=dict[str, str]),
    "installed": _form("Installed", found=bool, install=str),
    "lock": _form("Lock", holder=str | None),
    "stock": _form("Stock", folder=str, missing=list[str]),
    "put": _form("Put"),
    "use": _form("Used", event=Literal["used"], result=dict[str, Any]),
    "profile": _form("Profile", event=Literal["profile"], kernels=list[Kernel]),
}
TIMED_EVENTS: dict[str, type[Struct]] = {
    "loaded": Loaded,
    "block": Block,
    "memory": Memory,
    "conditions": Conditions,
    "set": SetEnded,
}


class _Job(NamedTuple):
    calls: int
    outputs: int
    placement: bool
    samples: int
    decodes: bool


class Expected:
    """The replies that one request calls for. It keeps no reference to the request's tensors."""

    def __init__(self, request: str, arguments: Message) -> None:
        self._request, self._pattern, self._method = request, arguments.get("pattern"), arguments.get("method")
        self._ahead: dict[str, set[int]] = defaultdict(set)
        self._jobs = {
            job.get("key"): _Job(
                len(job.get("calls", ())),
                len(job["spec"].get("outputs", ())) + len(job["spec"].get("carried", ())),
                bool(job.get("placement")),
                len(job.get("digests", ())),
                "decoder" in job["spec"],
            )
            for job in ([arguments["job"]] if "job" in arguments else arguments.get("jobs", ()))
        }

    def checked(self, replies: Iterable[Message]) -> Iterator[Message]:
        """Yield the replies. Raise Malformed at the first that is wrong, and if there are too few or too many."""
        due, count = self._due(), 0
        for reply in replies:
            if self._request == "check" and reply.get("event") == "large outputs":
                self._check_large(reply)
                yield reply
                continue
            count += 1
            if due is not None and count > due:
                raise Malformed("there are too many replies")
            self._check(reply)
            yield reply
        if count < (1 if due is None else due):
            raise Malformed("a reply is missing")

    def _due(self) -> int | None:
        """Return the number of replies, where the request settles it."""
        if self._request == "check":
            return len(self._jobs)
        return 1 if self._request in SINGLE else None

    def _check(self, reply: Message) -> None:
        if self._request == "check":
            # Taken out, so that no job is answered twice.
            self._check_outputs(reply, self._jobs.pop(self._key(reply)))
        elif self._request in ("run_set", "survey_set"):
            _read(reply, _EVENTS)
            for event in reply["events"]:
                self._check_timed(event)
        elif self._request in ("profile", "use", "apply_load") and reply.get("event") == "failed":
            _read(reply, _Failure)
        elif self._request in ("stock", "put") and "problem" in reply:
            _read(reply, _PROBLEM)
        elif self._request == "apply_load" and reply.get("event") == "verified":
            self._check_verified(reply, *self._jobs.values())
        elif self._request == "apply_load":
            self._check_load(reply)
        elif self._request in SINGLE:
            _read(reply, SINGLE[self._request])
            if self._method == "describe":
                _read(reply["result"], _DPU)

    def _key(self, reply: Message) -> str:
        key = reply.get("key")
        if not isinstance(key, str) or key not in self._jobs:
            raise Malformed("it names no job that waits for an answer")
        return key

    def _check_large(self, reply: Message) -> None:
        job, found = self._jobs[self._key(reply)], _read(reply, _LargeOutputs)
        if found.number >= job.calls or len(found.outputs) != job.outputs:
            raise Malformed(f"it does not hold the {job.outputs} outputs of an inference that was asked for")
        self._ahead[reply["key"]].add(found.number)

    def _check_outputs(self, reply: Message, job: _Job) -> None:
        if "call" in reply and (type(reply["call"]) is not int or not 0 <= reply["call"] < job.calls):
            raise Malformed("it names an inference that was not asked for")
        if reply.get("event") == "failed" or "call" in reply:
            _read(reply, _Failure)
            if "outputs" in reply:
                raise Malformed("a job that failed has outputs")
            return
        calls, ahead = _read(reply, _Outputs).outputs, self._ahead[reply["key"]]
        counts = [job.outputs if call is None and k in ahead else len(call or ()) for k, call in enumerate(calls)]
        if counts != [job.outputs] * job.calls:
            raise Malformed(f"it does not hold {job.outputs} outputs for each of {job.calls} inferences")
        if job.placement:
            opened = _read(reply, _Opened)
            fields = opened.device | opened.placement
            _read(fields, Placement)
            if _read(fields, _Trace).unproven and "device" not in fields:
                raise Malformed("it names no device")

    def _check_timed(self, event: Message) -> None:
        kind = event.get("event")
        if kind not in ("conditions", "set") or "key" in event:
            self._key(event)
        if kind == "failed":
            _read(event, _Failure)
        elif kind == "verified":
            self._check_verified(event, self._jobs[event["key"]])
        elif isinstance(kind, str) and kind in TIMED_EVENTS:
            fields = {name: value for name, value in event.items() if name != "event"}
            found = _read(fields | {"group": 0, "set": 0, "row": 0}, TIMED_EVENTS[kind])
            if isinstance(found, Block) and not found.times_ns:
                raise Malformed("a block has no times")
            if isinstance(found, Block):
                known = max(found.samples, default=0) < self._jobs[event["key"]].samples
                named = found.depths if self._jobs[event["key"]].decodes else found.samples
                if not known or len(named) != len(found.times_ns):
                    raise Malformed("a block does not name the sample of each inference")
            if isinstance(found, SetEnded):
                _read(fields, _NEXT)
        else:
            raise Malformed("an event is of no known kind")

    def _check_verified(self, reply: Message, job: _Job) -> None:
        for suspect in _read(reply, _Verified).suspects:
            if suspect.sample >= job.samples or len(suspect.outputs) != job.outputs:
                raise Malformed("it does not hold each of the model's outputs for a sample that was timed")

    def _check_load(self, reply: Message) -> None:
        _read(reply, _LOAD)
        driven = _read(reply | {"event": "driven", "row": 0, "pattern": self._pattern, "setting": 0}, Driven)
        if not driven.seconds or not driven.calls:
            raise Malformed("a load has no duration or no streams")
        if self._pattern == "energy":
            _read(reply, _CLOCK)


def _read(fields: Mapping[str, Any], form: type[Form]) -> Form:
    try:
        return msgspec.convert(fields, form)
    except msgspec.ValidationError as error:
        raise Malformed(str(error)[:200]) from None
