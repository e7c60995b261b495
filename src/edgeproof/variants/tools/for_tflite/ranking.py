"""Ranks layers by what converting each of them alone does to the outputs."""

import math
import time
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .choosing import MOVING
from .converting import Source
from .running import Runner, samples_of

MOST_SAMPLES = 32
FEWEST_SAMPLES = 3


def sensitivity(
    model: dict[str, Any], precision: str, calibration: str | None, seconds: float
) -> list[tuple[str, float]]:
    """The harm is the outputs' noise over their signal, as powers. Short of time, neighbours share one trial."""
    deadline = time.monotonic() + seconds
    if calibration is None:
        raise ValueError("ranking its layers needs samples")
    source = Source(model, precision, calibration)
    # What only moves values follows the layer that it moves them to.
    moving = {op.outputs[0] for op in source.network.graph.operators if source.network.kind(op) in MOVING}
    layers, followers = [k for k in source.layers if k not in moving], [k for k in source.layers if k in moving]
    if not layers:
        return []
    trials = _Trials(source, calibration, (deadline - time.monotonic()) / len(layers) / 2)
    harms = dict.fromkeys(layers, 0.0)

    def measure(group: list[int]) -> None:
        harms.update(dict.fromkeys(group, trials.harm(group + followers) / len(group)))

    measure(layers[:1])
    rest = layers[1:]
    affordable = max((deadline - time.monotonic()) / trials.seconds, 1)
    # Half of the time goes to a look at everything, and half to a closer look at the worst.
    size = 1 if affordable >= len(rest) else math.ceil(2 * len(rest) / affordable)
    groups = [rest[start : start + size] for start in range(0, len(rest), size)]
    for number, group in enumerate(groups):
        if time.monotonic() + trials.seconds > deadline:
            groups[number:] = [rest[number * size :]]
            measure(groups[-1])
            break
        measure(group)
    while (groups := [g for g in groups if len(g) > 1]) and time.monotonic() + 2 * trials.seconds < deadline:
        worst = max(groups, key=lambda group: harms[group[0]] * len(group))
        groups.remove(worst)
        for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :]):
            measure(half)
            groups.append(half)
    return [(source.names[k], harms[k]) for k in sorted(harms, key=lambda k: -harms[k])]


class _Trials:
    def __init__(self, source: Source, calibration: str, seconds_each: float) -> None:
        self._source, self._graph = source, source.network.graph
        self._spent: list[float] = []
        with np.load(calibration, allow_pickle=False) as archive:
            count = len(archive.files) // len(self._graph.inputs)
        spread = list(islice(samples_of(source.network, calibration), 0, None, math.ceil(count / MOST_SAMPLES)))
        runner = Runner(source.content, source.subgraph)
        self._outputs(runner, spread[0])
        start = time.monotonic()
        self._outputs(runner, spread[0])
        wanted = max(int(seconds_each / max(time.monotonic() - start, 1e-6)), FEWEST_SAMPLES)
        self._samples = spread[:: math.ceil(len(spread) / wanted)]
        self._right = [self._outputs(runner, sample) for sample in self._samples]

    @property
    def seconds(self) -> float:
        """What one trial takes."""
        return max(sum(self._spent) / len(self._spent), 1e-6)

    def harm(self, layers: list[int]) -> float:
        start = time.monotonic()
        runner = Runner(self._source.converted(layers), self._source.subgraph)
        noise, signal = np.zeros((2, len(self._graph.outputs)))
        for sample, answers in zip(self._samples, self._right, strict=True):
            for k, (found, right) in enumerate(zip(self._outputs(runner, sample), answers, strict=True)):
                signal[k] += np.square(right).sum()
                noise[k] += np.square(found - right if found.shape == right.shape else right).sum()
        self._spent.append(time.monotonic() - start)
        return float(np.mean(noise / np.where(signal > 0, signal, 1)))

    def _outputs(self, runner: Runner, sample: Any) -> list[NDArray[np.float64]]:
        runner.run(self._graph.inputs, sample)
        return [np.nan_to_num(runner.read(k).astype(np.float32)).astype(np.float64) for k in self._graph.outputs]
