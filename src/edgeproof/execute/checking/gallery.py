"""The images on which each row's answer changed most, kept for the report."""

import heapq
from collections import defaultdict

from edgeproof.checks.tasks.detection import Detection
from edgeproof.checks.values import Outputs
from edgeproof.execute.batch import Batch
from edgeproof.execute.checking.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.base import adopt_names
from edgeproof.schema.record import Labelled, Shown

MOST_A_ROW = 4
MOST_IMAGES = 48
LONGER_SIDE = 360


class Gallery:
    def __init__(self, context: Context, comparer: Comparer) -> None:
        self._context, self._comparer, self._task = context, comparer, comparer.tasks[0]
        self._kept: dict[int, list[tuple[float, Shown]]] = defaultdict(list)

    def add(self, row: int, batch: Batch, baseline: list[Outputs], found: list[Outputs]) -> None:
        """Keep the samples whose answers changed most. Both lists of outputs have the baseline's names."""
        feed = self._context.group.feed
        if feed.image(0) is None or feed.generated:
            return
        known = self._comparer.samples(0, batch)
        for number, sample, before, after in zip(batch.samples, known, baseline, found, strict=True):
            if change := self._task.change(before, after, sample):
                marks = (self._task.marks(each, sample) for each in (before, after))
                self._kept[row].append((change, Shown(row, number, feed.name(number), *marks)))
        self._kept[row] = heapq.nlargest(MOST_A_ROW, self._kept[row], key=lambda kept: kept[0])

    def record(self) -> None:
        """Write the kept images. Every row's worst comes before any row's second."""
        group, writer = self._context.group, self._context.writer
        ranked = [kept[rank][1] for rank in range(MOST_A_ROW) for kept in self._kept.values() if rank < len(kept)]
        if ranked and isinstance(self._task, Detection):
            adopt_names(self._context, self._task.layout.classes, detects=True)
            if names := group.labels.names:
                writer.add(Labelled(group.number, len(names), [], names))
        for sample in list(dict.fromkeys(shown.sample for shown in ranked))[:MOST_IMAGES]:
            if image := group.feed.as_framed(sample, LONGER_SIDE):
                writer.add_image(group.number, sample, image)
                writer.add(*(shown for shown in ranked if shown.sample == sample))
