"""The timing method, on made-up clocks."""

import math
import random
from pathlib import Path

import builders
import numpy as np
import pytest
import scipy.stats
from helpers import notes, quick
from hypothesis import given
from hypothesis import strategies as st

import edgeproof
from edgeproof.analysis import caveats, speed
from edgeproof.analysis.advice import CLEAR_GAIN
from edgeproof.execute.timing import Schedule
from edgeproof.schema import store
from edgeproof.schema.plan import Timing
from edgeproof.schema.record import Conditions, Loaded
from edgeproof.schema.result import Machine
from edgeproof.worker import machine, system, timing
from edgeproof.worker.process import WorkerProcess

MACHINE = Machine("Linux", "x86_64", "a CPU", [], 2, 1000, None, "3.11")


def simulated(rng, ratio, sets, process_noise=0.02):
    """Two candidates under a shared drift, each process with a bias of its own."""
    rows = [{}, {}]
    for number in range(sets):
        drift = np.exp(rng.normal(0, 0.2, 24))
        for row, time in zip(rows, (1.0, 1 / ratio), strict=True):
            row[number] = dict(enumerate(time * drift * np.exp(rng.normal(0, process_noise) + rng.normal(0, 0.03, 24))))
    return rows


def test_the_interval_covers_the_truth_despite_stopping_when_narrow():
    rng, held = np.random.default_rng(0), 0
    for _ in range(300):
        whole = simulated(rng, 1.3, 20, process_noise=0.012)
        for count in range(6, 21):
            rows = [{k: row[k] for k in range(count)} for row in whole]
            if speed.narrow_enough([speed.speedup_of_sets(*rows)]):
                break
        found = speed.speedup_of_sets(*rows)
        held += found.low <= 1.3 <= found.high
    assert 0.93 <= held / 300 < 1


def test_the_interval_is_students_t_over_sets():
    logs = [0.10, 0.12, 0.08, 0.11, 0.09, 0.10]
    found = speed.speedup_of_sets({k: {0: math.exp(x)} for k, x in enumerate(logs)}, {k: {0: 1.0} for k in range(6)})
    reach = 3.0029 * math.sqrt(0.0002 / 6)
    assert (found.low, found.value, found.high) == pytest.approx(np.exp([0.1 - reach, 0.1, 0.1 + reach]), rel=1e-4)


@pytest.mark.parametrize(
    ("ratio", "noise", "sets", "verdict"),
    [(1.3, 0.01, 6, "faster"), (0.7, 0.01, 6, "slower"), (1, 0, 20, "equivalent"), (1, 0.2, 6, "inconclusive")],
)
def test_verdicts(ratio, noise, sets, verdict):
    assert speed.speedup_of_sets(*simulated(np.random.default_rng(1), ratio, sets, noise)).verdict == verdict


def test_the_t_quantile_is_scipys():
    degrees = range(5, 100)
    assert list(map(speed.t_quantile, degrees)) == pytest.approx(scipy.stats.t.ppf(speed.QUANTILE, degrees), rel=1e-3)


def test_five_sets_give_no_interval():
    found = speed.speedup_of_sets(*simulated(np.random.default_rng(1), 2, 5))
    assert (found.low, found.high, found.verdict) == (None, None, "inconclusive")
    assert found.value == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("calls", "given"), [(129, 2), (130, 3), (661, 3), (662, 4)])
def test_percentiles_need_enough_calls(calls, given):
    found = speed.latency([10**6] * calls)
    assert [found.p50, found.p90, found.p95, found.p99] == [1.0] * given + [None] * (4 - given)


def test_no_call_is_dropped_as_an_outlier():
    found = speed.latency([10**6] * 9 + [91 * 10**6])
    assert (found.p50, found.mean, found.max) == (1, 10, 91)


def block_of(next_ns):
    return lambda calls, **_: {"times_ns": [next_ns()] * calls, "samples": [0] * calls}


def test_warming_up_lasts_until_calls_stop_getting_faster():
    times = iter([80, 40, 20, 20, 1])
    assert timing.warm_up(block_of(lambda: next(times) * 10**6), 0, 10**8, None) == (4, 20 * 10**6)


@given(st.integers(0, 3000))
def test_a_fixed_warm_up_is_exact(fixed):
    assert timing.warm_up(block_of(lambda: 50_000), 0, 10**6, fixed)[0] == fixed


@given(st.integers(1, 10**6), st.lists(st.floats(1e3, 1e10), min_size=1, max_size=3))
def test_fixed_runs_are_exact(runs, call_ns):
    schedule = Schedule(Timing(runs=runs), len(call_ns))
    sets = [timing.plan_blocks(call_ns, 1, calls, False) for k in range(7) if (calls := schedule.calls(k))]
    assert len(sets) == (6 if runs >= 60 else 1)
    assert all(sum(sum(blocks[k]) for blocks in sets) == runs for k in range(len(call_ns)))
    assert all(min(rounds) >= 1 for blocks in sets for rounds in blocks)


def test_blocks_last_about_three_milliseconds():
    assert timing.plan_blocks([1e5, 1e6], 10, None, False) == [[30] * 24, [3] * 24]


def test_every_random_order_is_followed_by_its_mirror():
    orders = list(timing.mirrored_orders(4, 24, random.Random(0)))
    assert all(first == second[::-1] for first, second in zip(orders[::2], orders[1::2], strict=True))
    assert len(set(map(tuple, orders))) > 6


def test_stopping():
    free, bound = Schedule(Timing(), 2), Schedule(Timing(budget=3), 2)
    assert free.goes_on(5, spent=60, last=12, narrow=True)
    assert not free.goes_on(6, spent=1, last=0.1, narrow=True)
    assert free.goes_on(6, spent=1, last=0.1, narrow=False)
    assert not free.goes_on(6, spent=60, last=10, narrow=False)
    assert not bound.goes_on(2, spent=2.5, last=1, narrow=False)


def test_a_tiny_budget_cuts_the_timing_but_not_the_checks(faulty):
    result = edgeproof.run(builders.double(), on=["faulty:cpu"] * 2, budget=0.01)
    second = result.rows[1]
    assert (second.sets, second.speedup.low, second.speedup.high) == (1, None, None)
    assert (second.verdict, second.checks.runtime.samples) == ("pass", 8)
    assert "Raise --budget" in notes(result.groups[0])["no-interval"]
    gap = max(second.speedup.value, 1 / second.speedup.value)
    assert ("rule out a tie" if gap <= CLEAR_GAIN else "roughly") in result.groups[0].advice


def test_each_set_has_fresh_processes_on_the_same_cores(faulty):
    result = quick(builders.double(), on=["faulty:cpu,ms=10", "faulty:cpu"], runs=61, warmup=3)
    loads = [event for event in store.read_record(Path(result.folder)).events if isinstance(event, Loaded)]
    assert len(loads) == 12
    assert {(len(load.cores), load.warm_calls) for load in loads} == {(1, 3)}
    assert len({load.cores[0] for load in loads}) == 1
    assert [row.calls for row in result.rows] == [61, 61]
    assert (result.best, result.rows[1].speedup.verdict) == (1, "faster")
    # A call that sleeps takes time, but no CPU time.
    assert result.rows[0].cpu_ms < 5 < result.rows[0].latency_ms.p50


def test_candidates_that_do_not_fit_together_run_one_at_a_time(monkeypatch):
    held = []

    class Worker:
        timeout = 1

        def __init__(self, job):
            held.append(self)
            assert len(held) == 1

        def ask(self, request, calls=0, **_):
            times = {"times_ns": [10**6] * calls, "samples": [0] * calls, "cpu_ns": 0, "awake_cpu_ns": 0}
            return times if calls else {"peak_bytes": None}

        requests = WorkerProcess.requests
        ready = pause = resume = lambda self: None
        close = lambda self: held.remove(self)  # noqa: E731

    monkeypatch.setattr(timing, "WorkerProcess", Worker)
    monkeypatch.setattr(system, "available_memory", lambda: 1000)
    job = {
        "peak_bytes": 600,
        "threads": 1,
        "spec": {},
        "samples": [[]],
        "digests": [0],
        "exclusive": False,
        "pinned": True,
    }
    job |= {"turn_ms": 3, "warm_ms": 0}
    jobs = [job | {"key": key} for key in "ab"]
    events = [event for batch in timing.run_set(jobs, [0], 0, 1, None, 4, 0) for event in batch["events"]]
    assert events[-1] == {"event": "set", "together": False, "contended": False, "next": 4}
    assert sorted(event["key"] for event in events if event["event"] == "block") == list("aaaabbbb")


def test_other_programs_and_throttling_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CPU", str(tmp_path / "{}/{}"))
    (tmp_path / "0/cpufreq").mkdir(parents=True)
    (tmp_path / "0/cpufreq/scaling_max_freq").write_text("600000\n")
    (tmp_path / "0/cpufreq/cpuinfo_max_freq").write_text("1500000\n")
    before = machine.Snapshot(0, 0, {0: (0, 0), 1: (0, 0)}, 0, 0)
    after = machine.Snapshot(1, 0.1, {0: (100, 0), 1: (90, 0)}, 1, 0)
    found = {
        n.code: n.message
        for n in caveats.on_conditions([Conditions(0, **machine.conditions(before, after, 0.9, [0]))], MACHINE)
    }
    assert "0.9 of its 2 cores" in found["machine-busy"]
    assert "overheated" in found["throttled"]
    assert "600 of 1500 MHz" in found["throttled"]


def test_a_quiet_machine_gets_no_warning():
    assert not list(caveats.on_conditions([Conditions(0, 1, 0.05, 0, [])], MACHINE))
