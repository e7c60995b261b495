"""An estimate of a DPU's time, stage by stage, from a few constants that `benchmarks/dpu_speed.py` fits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from edgeproof.targets.dpu.core import Core
from edgeproof.targets.dpu.mapping import Mapping
from edgeproof.targets.dpu.work import stages_of
from edgeproof.targets.fpga import Board

Positive = Annotated[float, Meta(gt=0, le=1e7)]
Array = NDArray[np.float64]
BOUNDS = ("convolution", "ALU", "memory", "fixed")
PORT_WORD_BYTES = 16
# What DDR memory sustains of its peak rate on long bursts. Only the Ultra96's is slow enough for it to matter.
SUSTAINED = 0.8


class Constants(Struct, frozen=True, forbid_unknown_fields=True):
    # Through a core's two 128-bit ports together.
    bytes_a_cycle: Positive = 24.1
    # To write back a block of the convolution engine's results, and a word of the ALU's.
    conv_write_cycles: Positive = 0.286
    alu_write_cycles: Positive = 1.4
    # Of the work beside a stage's longest, the share that fails to overlap with it.
    exposed: Positive = 0.103
    stage_cycles: Positive = 269
    call_us: Positive = 193
    # How much two cores' transfers delay each other, as a multiple of what the memory's peak rate alone explains.
    contention: Positive = 3.79
    # For a board that is slower or faster throughout. Only a user's calibration changes it.
    scale: Positive = 1.0


@dataclass(frozen=True)
class Timing:
    """`parts_ms` has a row for each of BOUNDS, and with `stages_ms` a column for each stage."""

    parts_ms: Array
    stages_ms: Array
    total_ms: float


class Workload:
    """A network on one kind of core."""

    def __init__(self, mapping: Mapping, core: Core) -> None:
        self.mapping = mapping
        self.stages = stages_of(self.mapping, core)
        self.calls = self.mapping.calls
        # A bank takes a word a cycle, so narrow banks cannot use the whole of a port.
        narrow = PORT_WORD_BYTES / core.size.channels
        rows = [
            (
                *(s.conv_cycles, s.conv_blocks, s.alu_cycles, s.alu_words),
                s.weight_bytes * narrow + s.activation_words * PORT_WORD_BYTES,
                s.weight_bytes + s.activation_bytes,
            )
            for s in self.stages
        ]
        self._columns = np.array(rows, float).reshape(-1, 6).T
        self._timings: dict[tuple[Constants, Board, float], Timing] = {}

    def alone(self, constants: Constants, board: Board, mhz: float) -> Timing:
        if (key := (constants, board, mhz)) not in self._timings:
            self._timings[key] = self._timing(*key)
        return self._timings[key]

    def _timing(self, constants: Constants, board: Board, mhz: float) -> Timing:
        conv, conv_blocks, alu, alu_words, port_bytes, memory_bytes = self._columns
        cycle_ms = 1e-3 / mhz
        through_ports = port_bytes / constants.bytes_a_cycle * cycle_ms
        from_memory = memory_bytes / (SUSTAINED * board.memory_gb_s * 1e6)
        engines = np.array(
            [
                (conv + conv_blocks * constants.conv_write_cycles) * cycle_ms,
                (alu + alu_words * constants.alu_write_cycles) * cycle_ms,
                np.maximum(through_ports, from_memory),
            ]
        )
        longest, fixed = engines.max(axis=0), np.full(len(conv), constants.stage_cycles * cycle_ms)
        stages = (longest + constants.exposed * (engines.sum(axis=0) - longest) + fixed) * constants.scale
        total = stages.sum() + self.calls * constants.call_us / 1e3 * constants.scale
        return Timing(np.vstack([engines, fixed]) * constants.scale, stages, float(total))

    def busy_ms(self, constants: Constants, board: Board, mhz: float, cores: int) -> float:
        """A frame's time on one core while all are busy: each transfer also waits for those of the others."""
        alone = self.alone(constants, board, mhz).total_ms
        at_peak = float(self._columns[5].sum()) / (board.memory_gb_s * 1e6)
        # time = alone + waiting / time: the wait grows with the others' share of the bus, which it also thins.
        waiting = constants.contention * math.comb(cores, 2) * at_peak**2
        return max(alone / 2 + math.sqrt(alone**2 / 4 + waiting), cores * at_peak / SUSTAINED)


def fitted(start: Constants, pulls: dict[str, float], errors: Callable[[Constants], list[float]]) -> Constants:
    """`errors` gives log ratios. Each constant in `pulls` may move, and is held that firmly near its start."""
    from scipy.optimize import least_squares

    names, firmness = list(pulls), np.array(list(pulls.values()))

    def moved(steps: Array) -> Constants:
        values = asdict(start)
        return replace(start, **{name: values[name] * float(np.exp(k)) for name, k in zip(names, steps, strict=True)})

    def residuals(steps: Array) -> list[float]:
        return [*errors(moved(steps)), *(firmness * steps)]

    return moved(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.1).x)
