"""The workload of a language model with a cache: reset, prefill, step. The tokens are given, and never its own."""

from __future__ import annotations

import gc
import time
from typing import Any

import numpy as np

from .messages import Array, Spec, Tensors, Times
from .runtimes.decoding import Decoder
from .workloads import Mark, Workload

PREFILL = "prefill"
WARMING_STEPS = 2
# What a step costs whose logits are no distribution.
HIGHEST_KL = 100.0


def log_probabilities(logits: Array) -> Array:
    """Return the rows' log-softmax in float32, with its sum in float64. A masked class stays finite."""
    shifted = np.maximum(logits.astype(np.float32) - logits.max(-1, keepdims=True), -HIGHEST_KL)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)
    return np.asarray(shifted)


def coarse_kl(classes: Array, expected: Array, logits: Array) -> float:
    """Return the KL of a row from one of which only the likeliest classes are known. The others count as one."""
    with np.errstate(all="ignore"):
        p, q = (np.exp(each.astype(np.float64)) for each in (expected, log_probabilities(logits)[classes]))
        p, q = (np.append(each, max(1 - each.sum(), 1e-6)) for each in (p, q))
        found = float(p @ np.log(p / q) - p.sum() + q.sum())
    return min(max(found, 0), HIGHEST_KL) if np.isfinite(found) else HIGHEST_KL


class Generation(Workload):
    """Its timed steps come in stretches, each from one of the spec's depths. The first stretch follows a reset."""

    session: Decoder

    def __init__(self, session: Decoder, spec: Spec) -> None:
        super().__init__(session, spec)
        decoder = spec["decoder"]
        self.depths = [start + step for start in decoder["starts"] for step in range(decoder["steps"])]
        self.turn, self.cached, self.warm = 0, 0, False

    def episode(self, inputs: Tensors, mark: Mark) -> list[Any]:
        """Prefill a prompt, and step through the other tokens. Return the logits at the scored places.

        Then also return a greedy continuation, if the last input has the lengths of its prompt and of itself.
        """
        tokens, prompt, scored, greedy = inputs[0][0], int(inputs[1]), inputs[2].tolist(), inputs[3]
        early = [place for place in scored if place < prompt]
        self.session.reset()
        rows = [np.array(self.session.forward(tokens[:prompt], early or [prompt - 1])[: len(early)], np.float32)]
        for place in range(prompt, len(tokens)):
            logits = self.session.forward(tokens[place : place + 1], [0])
            if place in scored:
                rows.append(np.array(logits, np.float32))
        return [np.concatenate(rows), self._continued(tokens[: greedy[0]], greedy[1])]

    def _continued(self, tokens: Array, count: int) -> Array:
        found = np.zeros(count, np.int32)
        self.session.reset()
        for k in range(count):
            found[k] = self.session.forward(tokens, [len(tokens) - 1]).argmax()
            tokens = found[k : k + 1]
        return found

    def fill(self, tokens: Array, depth: int) -> None:
        """Bring the cache to this many tokens, in one pass."""
        self.session.forward(tokens[self.cached : depth], [depth - self.cached - 1]).argmax()
        self.cached = depth

    def restart(self) -> None:
        self.session.reset()
        self.turn = self.cached = 0


def time_steps(workload: Generation, inputs: Tensors, calls: int) -> Times:
    """Time decode steps, and the prefill before each pass over them. The first call only times a cold prefill.

    `inputs` has the tokens and, for each step, the likeliest classes that it gave when it was checked, or -1.
    """
    (tokens,), classes, expected = inputs
    clock, forward, awake = time.perf_counter_ns, workload.session.forward, time.process_time_ns()
    found: Times = {"times_ns": [], "phases_ns": {}, "samples": [], "depths": [], "kl": [], "cpu_ns": 0}
    if not workload.warm:
        started, workload.warm = clock(), True
        workload.fill(tokens, workload.depths[0])
        found["times_ns"].append(clock() - started)
        for depth in workload.depths[:WARMING_STEPS]:
            forward(tokens[depth : depth + 1], [0])
        workload.restart()
        return {**found, "awake_cpu_ns": time.process_time_ns() - awake}
    cpu_ns = 0
    gc.disable()
    for _ in range(calls):
        turn, depth = workload.turn, workload.depths[workload.turn]
        if workload.cached < depth:
            started = clock()
            workload.fill(tokens, depth)
            if not turn:
                found["phases_ns"].setdefault(PREFILL, []).append(clock() - started)
        counted, started = time.process_time_ns(), clock()
        logits = forward(tokens[depth : depth + 1], [0])
        found["times_ns"].append(clock() - started)
        cpu_ns += time.process_time_ns() - counted
        found["depths"].append(depth)
        if turn < len(classes) and classes[turn, 0] >= 0:
            found["kl"].append(coarse_kl(classes[turn], expected[turn], logits[0]))
        workload.turn, workload.cached = turn + 1, depth + 1
        if workload.turn == len(workload.depths):
            workload.restart()
    gc.enable()
    return {**found, "cpu_ns": cpu_ns, "awake_cpu_ns": time.process_time_ns() - awake}
