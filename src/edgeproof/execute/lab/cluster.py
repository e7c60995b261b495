"""Hands a run's parts to Dask as jobs. Dask places them, lets one at a time hold a board, and retries the lost ones."""

import os
import secrets
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import msgspec

from edgeproof.errors import Refusal, in_one_line, listing
from edgeproof.execute.lab import scheduler
from edgeproof.execute.lab.arrival import take_in
from edgeproof.execute.lab.packing import Contents, Finder, Packing, read_parcel
from edgeproof.execute.lab.parts import Part
from edgeproof.execute.lab.task import run_job
from edgeproof.functions import Function
from edgeproof.plan import GroupPlan
from edgeproof.progress import Progress
from edgeproof.version import __version__

# The scheduler keeps the files in its memory, so that it can give them to another worker.
MOST_BYTES = 2 * 2**30
# Long enough for a worker that died to be started again.
PATIENCE_SECONDS = 20.0
LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class Submitted:
    part: Part
    revisions: Mapping[str, str | None]
    task: Any

    @property
    def board(self) -> str:
        return self.part.plan.groups[0].host_name


def require_cluster(groups: Sequence[GroupPlan], address: str) -> None:
    """Refuses what no job could do, before a run's folder is made."""
    if not any(group.host for group in groups):
        raise Refusal(
            "--scheduler hands out the jobs of boards, and none is named.", "Add --hosts FILE or --host NAME."
        )
    if any(group.save_inputs and group.host for group in groups):
        raise Refusal("--save-inputs would write on a Dask worker.", "Save the inputs in a run without --scheduler.")
    if os.name == "nt":
        raise Refusal("--scheduler does not work from Windows.", "Run edgeproof in WSL.")
    with scheduler.connected(address) as client:
        try:
            scheduler.require_same_versions(client, {group.host_name for group in groups})
        except scheduler.SchedulerLost:
            raise Refusal(f"The Dask scheduler at {address} does not answer.", "See what its log says.") from None


def run_on_cluster(
    parts: list[Part], address: str, progress: Progress, functions: Mapping[str, Function] | None = None
) -> None:
    """Each part gets its whole run, or fails with the reason."""
    packed = _pack(parts, progress)
    with scheduler.connected(address) as client:
        _collect(client, _submit(client, packed, _by_value(functions or {}), progress), progress)


def _pack(parts: list[Part], progress: Progress) -> list[tuple[Part, Packing]]:
    finder, packed = Finder(progress), []
    for part in parts:
        try:
            packed.append((part, Packing(part.plan, finder)))
        except Refusal as refusal:
            part.fail(in_one_line(refusal))
    parcels = {contents for _, packing in packed for contents in packing.parcels}
    if (size := sum(os.path.getsize(file) for contents in parcels for _, file in contents)) > MOST_BYTES:
        raise Refusal(
            f"The run's files have {size / 2**30:.1f} GiB, and at most {MOST_BYTES / 2**30:g} GiB go through Dask.",
            "Split the run, or leave out --scheduler.",
        )
    return packed


def _by_value(functions: Mapping[str, Function]) -> bytes:
    """The user's own modules are not on the worker, so their code goes along."""
    import cloudpickle

    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    homes = {sys.modules.get(getattr(function, "__module__", "")) for function in functions.values()}
    own = [home for home in homes if not (getattr(home, "__file__", None) or installed[0]).startswith(installed)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(dict(functions)))
    except Exception as error:
        raise Refusal(f"Cannot send {listing(functions)} to Dask: {error}.", "Give it as FILE.py:NAME.") from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _submit(
    client: Any, packed: list[tuple[Part, Packing]], functions: bytes, progress: Progress
) -> dict[Future[object], Submitted]:
    from asyncio import run_coroutine_threadsafe

    run, jobs = secrets.token_hex(8), {}
    # Tasks, and not scattered data, which would be lost with the worker that holds it.
    parcels: dict[Contents, Any] = {}
    code = client.submit(bytes, functions, key=f"functions-{run}")
    for number, (part, packing) in enumerate(packed):
        progress("Sending the files to Dask", number / len(packed))
        try:
            for contents in (each for each in packing.parcels if each not in parcels):
                parcels[contents] = client.submit(bytes, read_parcel(contents), key=f"files-{run}{len(parcels):x}")
        except Refusal as refusal:
            part.fail(in_one_line(refusal))
            continue
        task = client.submit(
            run_job,
            *(__version__, msgspec.msgpack.encode(packing.job), code, *map(parcels.get, packing.parcels)),
            key=f"edgeproof-{run}{number:x}",
            resources={part.plan.groups[0].host_name: 1},
            retries=1,
        )
        # Awaited in Dask's own loop: fetching a result blocks for as long as a lost one takes to be measured again.
        arrival = run_coroutine_threadsafe(_result(task), client.loop.asyncio_loop)
        jobs[arrival] = Submitted(part, packing.revisions, task)
    return jobs


async def _result(task: Any) -> object:
    return await task


def _collect(client: Any, jobs: dict[Future[object], Submitted], progress: Progress) -> None:
    """A job leaves `jobs` as it is recorded, so it is recorded once however often it ran."""
    total, looked = len(jobs), 0.0
    last_seen = {job.board: time.monotonic() for job in jobs.values()}
    absent: list[str] = []
    try:
        while jobs:
            for arrival in wait(jobs, LOOK_SECONDS, FIRST_COMPLETED).done:
                _record(jobs.pop(arrival), arrival)
            if jobs and time.monotonic() - looked >= LOOK_SECONDS:
                offered = set[str]().union(*scheduler.boards_by_worker(client).values())
                last_seen |= dict.fromkeys(offered, looked := time.monotonic())
                absent = sorted({job.board for job in jobs.values()} - offered)
                for arrival in [key for key, job in jobs.items() if looked - last_seen[job.board] > PATIENCE_SECONDS]:
                    _give_up(jobs.pop(arrival), offered)
            waiting = f"; waiting for a worker that has {listing(absent)}" * bool(absent)
            progress(f"Measuring on Dask: {total - len(jobs)} of {total} jobs done{waiting}", 1 - len(jobs) / total)
    except scheduler.SchedulerLost:
        for job in jobs.values():
            job.part.fail("The Dask scheduler was lost. Start it again, and use --resume.")
    finally:
        for arrival in jobs:
            arrival.cancel()


def _record(job: Submitted, arrival: Future[object]) -> None:
    from distributed import KilledWorker

    try:
        returned = arrival.result()
    except KilledWorker:
        job.part.fail("Its Dask worker died each time that it had this job. See the worker's log, and use --resume.")
    except Exception as error:
        said = " ".join(str(error).split())[:300].rstrip(".") or "the scheduler was lost"
        job.part.fail(f"Dask could not finish it: {said}. Use --resume to try again.")
    else:
        take_in(job.part, returned, job.revisions)
    job.task.release()


def _give_up(job: Submitted, offered: set[str]) -> None:
    job.task.release()
    others = f" Its workers have: {listing(sorted(offered), 8)}." * bool(offered)
    fix = f"Start one with `dask worker ADDRESS --resources {job.board}=1`, and use --resume."
    job.part.fail(f"No worker of the Dask cluster has the resource {job.board}.{others} {fix}")
