"""Keeps, for the report, the pictures on which each row's answer changed most."""

import heapq
from collections import defaultdict

from edgeproof.analysis.agreement.difference import Outputs
from edgeproof.analysis.agreement.tasks.base import Task
from edgeproof.execute.context import Context
from edgeproof.record import Labelled, Shown

MOST_A_ROW = 4
MOST_PICTURES = 48
LONGER_SIDE = 360


class Gallery:
    def __init__(self, context: Context, task: Task) -> None:
        self._context, self._task = context, task
        self._size = context.group.feed.picture(0)
        self._kept: dict[int, list[tuple[float, Shown]]] = defaultdict(list)

    def add(self, row: int, samples: list[int], baseline: list[Outputs], found: list[Outputs]) -> None:
        """Both lists have the baseline's names."""
        if self._size is None or self._context.group.feed.generated:
            return
        for sample, before, after in zip(samples, baseline, found, strict=True):
            if change := self._task.change(before, after):
                marks = (self._task.marks(each, self._size[1], self._size[0]) for each in (before, after))
                self._kept[row].append((change, Shown(row, sample, self._context.group.feed.name(sample), *marks)))
        self._kept[row] = heapq.nlargest(MOST_A_ROW, self._kept[row], key=lambda kept: kept[0])

    def record(self) -> None:
        """Every row's worst comes before any row's second."""
        group, writer = self._context.group, self._context.writer
        ranked = [kept[rank][1] for rank in range(MOST_A_ROW) for kept in self._kept.values() if rank < len(kept)]
        if ranked and self._task.name == "detection" and (names := group.labels.names):
            writer.add(Labelled(group.number, len(names), [], names))
        for sample in list(dict.fromkeys(shown.sample for shown in ranked))[:MOST_PICTURES]:
            if picture := group.feed.as_framed(sample, LONGER_SIDE):
                writer.add_picture(group.number, sample, picture)
                writer.add(*(shown for shown in ranked if shown.sample == sample))
