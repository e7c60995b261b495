"""The jobs that open a language model on a route."""

from collections.abc import Sequence

from edgeproof.execute.generation.text import TextFeed
from edgeproof.execute.group import PreparedGroup
from edgeproof.schema.plan import Route
from edgeproof.worker.messages import Job

# Enough steps in a turn for the caches of the processor to settle.
TURN_STEPS = 8


def generation_job(
    group: PreparedGroup, feed: TextFeed, key: str, variant: int, route: Route, depths: Sequence[int] = ()
) -> Job:
    """Return a job that times the new tokens after the prompt or, with `depths`, one turn from each of those."""
    job = group.job(key, variant, route, feed.models[variant])
    starts, steps = (list(depths), TURN_STEPS) if depths else ([feed.prompt], feed.new)
    decoder = feed.decoders[variant] | {"context": starts[-1] + steps, "starts": starts, "steps": steps}
    job["spec"] |= {"workload": "generation", "decoder": decoder}
    job.pop("pooled_as", None)  # A worker's peak memory is its model's, and llama.cpp has one library a process.
    return job | {"turn_calls": TURN_STEPS}
