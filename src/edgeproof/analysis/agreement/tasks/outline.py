"""The borders between a mask's classes, as few enough lines to be drawn in a report."""

import numpy as np

from edgeproof.analysis.agreement.difference import Array
from edgeproof.record import Mark

MOST_CELLS = 96
MOST_EDGES = 400


def outline(classes: Array) -> list[Mark]:
    """A mask that is too ragged is drawn more coarsely."""
    cells = MOST_CELLS
    while True:
        rows, columns = (((np.arange(min(n, cells)) + 0.5) * n / min(n, cells)).astype(int) for n in classes.shape)
        grid = classes[np.ix_(rows, columns)]
        edges = [Mark("edge", 0, along, across, length, 0) for across, along, length in _borders(grid)]
        edges += [Mark("edge", 0, across, along, 0, length) for across, along, length in _borders(grid.T)]
        if len(edges) <= MOST_EDGES:
            return edges
        cells = cells * 2 // 3


def _borders(grid: Array) -> list[list[float]]:
    """For each straight border between two rows: how far down it lies, where it starts and its length, in percent."""
    steps = np.diff((grid[1:] != grid[:-1]).astype(int), axis=1, prepend=0, append=0)
    (rows, starts), (_, ends) = np.nonzero(steps == 1), np.nonzero(steps == -1)
    shares = np.stack([(rows + 1) / len(grid), starts / grid.shape[1], (ends - starts) / grid.shape[1]], axis=1)
    return list(np.round(100 * shares, 1).tolist())
