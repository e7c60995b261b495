"""Times a language model: by the usual sets, whose inferences are decode steps, and then at other depths."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from edgeproof.execute.context import Context
from edgeproof.execute.generation.checking import GenerationChecks
from edgeproof.execute.generation.jobs import TURN_STEPS, generation_job
from edgeproof.execute.generation.text import TextFeed
from edgeproof.execute.timing import time_group
from edgeproof.notes import Note
from edgeproof.schema.record import Deepened
from edgeproof.worker.messages import Job, Tensors

# As multiples of the prompt, unless that would be deeper than the last.
DEPTHS, DEEPEST = (1 / 8, 1, 4), 2048
UNSKETCHED = [np.zeros((0, 1), int), np.zeros((0, 1), np.float32)]


class TimedPassage:
    """What the timing pass needs: the first passage, and what each row gave on it when it was checked."""

    def __init__(self, context: Context, feed: TextFeed, sketches: dict[int, Tensors]) -> None:
        self._context, self._feed, self._sketches = context, feed, sketches
        self.calls: int | None = feed.new

    def announce(self) -> None:
        pass

    def inputs(self, rows: Sequence[int]) -> tuple[list[list[Tensors]], dict[int, int]]:
        samples = [[[*self._feed.sample(0)[0], *self._sketches.get(row, UNSKETCHED)]] for row in rows]
        return samples, {row: place for place, row in enumerate(rows)}

    def job(self, row: int, depths: Sequence[int] = ()) -> Job:
        group, candidate = self._context.group, self._context.group.candidates[row]
        job = generation_job(group, self._feed, str(row), candidate.variant, candidate.route, depths)
        return job | {"digests": [None], "peak_bytes": self._context.peak_bytes[row]}


def measure_generation(context: Context, feed: TextFeed, is_moot: Callable[[], bool]) -> None:
    checks, plan = GenerationChecks(context, feed), context.group.plan
    checks.run()
    if is_moot():
        return
    timed = TimedPassage(context, feed, checks.sketches)
    time_group(context, timed)
    if context.timed and plan.timing.runs is None and not (plan.trial or plan.timing.survey or plan.timing.budget):
        _time_depths(context, feed, timed)


def _time_depths(context: Context, feed: TextFeed, timed: TimedPassage) -> None:
    """Time one turn at each depth, in processes of their own, whose larger caches count in no row's memory."""
    room = min(feed.longest or DEEPEST, max(DEEPEST, feed.prompt + feed.new)) - TURN_STEPS
    depths = sorted({min(max(int(feed.prompt * each), 1), room) for each in DEPTHS})
    depths = [depth for k, depth in enumerate(depths) if not k or depth >= depths[k - 1] + TURN_STEPS]
    if len(depths) < 2 or room < 1:
        return
    context.progress(f"Timing {context.group.name} at other depths", 1)
    tokens = np.resize(feed.passages.tokens, (1, depths[-1] + TURN_STEPS))
    jobs = [timed.job(row, depths) | {"variant": 0} for row in context.timed]
    samples, calls = [[[tokens, *UNSKETCHED]]], len(depths) * TURN_STEPS
    replies = context.host.agent.run_set(
        jobs=jobs, samples=samples, cores=context.cores, calls=calls, seed=0, seconds=0, warmup=0, limit=None, first=0
    )
    times: dict[int, dict[int, list[int]]] = defaultdict(dict)
    for message in (message for reply in replies for message in reply["events"]):
        if message["event"] == "failed":
            context.note(
                int(message["key"]), Note("depth-failed", f"It failed at a greater depth. {message['message']}")
            )
        elif message["event"] == "block":
            times[int(message["key"])][message["depths"][0]] = message["times_ns"]
    context.writer.add(*(Deepened(row, each) for row, each in times.items()))
