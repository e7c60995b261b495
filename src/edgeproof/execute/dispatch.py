"""Carry out a plan on all its hosts, or what is left of an earlier run."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis.completion import awaits_handover, unfinished
from edgeproof.errors import Refusal, in_one_line
from edgeproof.execute import parts
from edgeproof.execute.lab.cluster import require_cluster, run_on_cluster
from edgeproof.execute.parts import Part
from edgeproof.execute.run import execute
from edgeproof.hosts.base import Host
from edgeproof.plugins import Function
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.plan import GroupPlan, Plan
from edgeproof.schema.record import Header
from edgeproof.worker import scratch

MOST_AT_ONCE = 16


@dataclass(frozen=True)
class Dispatch:
    """Run or resume a plan. Both methods return the run's folder, and whether Ctrl-C cut the run short."""

    functions: Mapping[str, Function]
    progress: Progress
    on_link: Callable[[str], None]
    scheduler: str | None = None

    def run(self, plan: Plan, out: Path | None) -> tuple[Path, bool]:
        if self.scheduler is None and len({group.host for group in plan.groups}) == 1:
            return execute(plan, out, self.functions, self.progress, self.on_link)
        if self.scheduler is not None:
            require_cluster(plan.groups, self.scheduler)
        with store.holding(folder := parts.begin(plan, out)):
            return self._finish(folder, plan, list(range(len(plan.groups))))

    def resume(self, run: Path, timeout: float | None = None) -> tuple[Path, bool]:
        """Finish an earlier run.

        A group that was cut short or has crashed rows is measured anew, so that its times compare.
        """
        with store.holding(folder := Path(store.read_record(run).folder)):
            record = parts.absorb(folder)
            header, left = record.header, unfinished(record)
            if header.plan.groups[0].converting and (left or awaits_handover(record)):
                raise Refusal(
                    f"{run} is an unfinished conversion, which is not resumed.",
                    "Repeat `edgeproof convert` with another --out. What it has already converted is in the cache.",
                )
            if left:
                self._require_resumable(run, header)
            else:
                scratch.sweep()  # Nothing is measured, which would do it, and the kill may have come at the very end.
            there = header.directory if header.directory and Path(header.directory).is_dir() else Path.cwd()
            with contextlib.chdir(there):
                groups = [_saving_once(group) for group in header.plan.groups]
                if timeout:
                    groups = [replace(group, timing=replace(group.timing, timeout=timeout)) for group in groups]
                return self._finish(folder, replace(header.plan, groups=tuple(groups)), left)

    def _require_resumable(self, run: Path, header: Header) -> None:
        if header.anonymous:
            raise Refusal(f"{run} is anonymous, so it no longer says where its files are.", "Run it again.")
        if header.plan.micro:
            raise Refusal(
                f"{run} is a survey of `micro`, which is not resumed.", "Run it again; --only picks networks."
            )
        if self.scheduler is not None:
            require_cluster(header.plan.groups, self.scheduler)

    def _finish(self, folder: Path, plan: Plan, groups: Sequence[int]) -> tuple[Path, bool]:
        try:
            return folder, self._run_groups(folder, plan, groups)
        except store.CannotWrite as refusal:
            raise store.with_what_is_kept(refusal, folder) from None

    def _run_groups(self, folder: Path, plan: Plan, groups: Sequence[int]) -> bool:
        by_host = defaultdict(list)
        for number in groups:
            by_host[plan.groups[number].host].append(number)
        try:
            if self.scheduler is not None:
                jobs = [parts.new_part(folder, plan, [k]) for k in groups if plan.groups[k].host]
                run_on_cluster(jobs, self.scheduler, self.progress, self.functions)
            else:
                self._side_by_side([parts.new_part(folder, plan, each) for host, each in by_host.items() if host])
            # Last, and alone: the boards' references are computed here, and would disturb its timing.
            if None in by_host and self._run_part(parts.new_part(folder, plan, by_host[None]), self.progress):
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            return True
        finally:
            parts.absorb(folder)
        return False

    def _run_part(self, part: Part, progress: Progress) -> bool:
        try:
            return execute(part.plan, part.folder, self.functions, progress, self.on_link)[1]
        except store.CannotWrite:
            raise
        except Refusal as refusal:
            part.fail(in_one_line(refusal))
            return False

    def _side_by_side(self, boards: Sequence[Part]) -> None:
        room, speaking, stopped = threading.Semaphore(MOST_AT_ONCE), threading.Lock(), threading.Event()
        errors: list[BaseException] = []

        def work(part: Part) -> None:
            def progress(doing: str, share: float) -> None:
                if stopped.is_set():
                    raise KeyboardInterrupt
                with speaking:
                    self.progress(f"{part.plan.groups[0].host_name}: {doing}", share)

            try:
                with room:
                    if self._run_part(part, progress):
                        raise KeyboardInterrupt
            except BaseException as error:
                errors.append(error)

        threads = [threading.Thread(target=work, args=(part,), daemon=True) for part in boards]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    stopped.wait(0.05)
        finally:
            stopped.set()
            for thread in threads:
                Host.cancel(thread)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(10)
        for error in errors:
            raise error


def _saving_once(group: GroupPlan) -> GroupPlan:
    """Drop --save-inputs if it has already written.

    Its files are never overwritten, and must not stop a resumed run.
    """
    place = Path(group.save_inputs or "")
    saved = place.is_file() or (group.save_inputs and place.is_dir() and any(place.iterdir()))
    return replace(group, save_inputs=None) if saved else group
