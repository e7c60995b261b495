"""The course of a search, in a world where a function decides each trial's outcome."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import open_convolution, scaled
from helpers import saved
from msgspec.structs import replace
from touchy import with_a_touchy_layer

import edgeproof
from edgeproof import example
from edgeproof.analysis.advice import advise_search
from edgeproof.checks.cost import Estimate
from edgeproof.checks.cost_check import COST_RULES, WIDEST_FITTED, Costs
from edgeproof.checks.rules import decide
from edgeproof.formats.read import read_graph
from edgeproof.inputs.feed import Feed
from edgeproof.notes import Note
from edgeproof.schema.performance import Latency, Placement, Speedup
from edgeproof.schema.plan import Checking, GroupPlan, Inputs, Route
from edgeproof.schema.record import Tuned
from edgeproof.schema.result import AccuracyCost, Check, Checks, Error, Machine, Row, Search
from edgeproof.schema.values import Recipe
from edgeproof.tuning import search
from edgeproof.tuning.candidates import Candidate, File
from edgeproof.tuning.priors import Priors, convolution_share
from edgeproof.tuning.samples import share_out
from edgeproof.tuning.session import Session
from edgeproof.tuning.trials import OutOfTime, Trials
from edgeproof.variants.maker import Made

ORT, OPENVINO, LITERT = Route("ort", "cpu"), Route("openvino", "cpu"), Route("litert", "cpu")
AVX2, VNNI = ("sse2", "avx2"), ("sse2", "avx2", "avx512_vnni", "avx512_bf16")
CONVOLUTIONS, TRANSFORMER = 1, 0


def row(speedup=1.0, verdict="pass", change="faster", fault="precision", kernels="fp32", loss=None):
    return Row(
        *(0, 0, "m", "r", "ok", verdict),
        speedup=Speedup(speedup, speedup * 0.9, speedup * 1.1, change),
        placement=Placement("observed", kernels={kernels: 1}),
        checks=Checks(**{fault: Check(verdict, "", 8, "")}),
        latency_ms=Latency(p50=50 / speedup),
        accuracy_cost=None if loss is None else AccuracyCost("top1", loss, 0, 2 * loss, "estimate"),
        error=Error(loss or 0, ""),
        sets=6,
    )


def int8(speedup, loss):
    return row(speedup, "pass" if loss <= 0.01 else "unchecked", fault="accuracy", kernels="int8", loss=loss)


def machine(features, cores=1):
    return Machine("Linux", "x86_64", "a CPU", list(features), cores, None, None, "3")


def priors(share=CONVOLUTIONS, features=AVX2, routes=(ORT,), goal="latency", named=(), model=example.ONNX, cores=1):
    return Priors(edgeproof.inspect(model), share, machine(features, cores), routes, goal, list(map(Recipe, named)))


class World(Trials):
    """`outcome` gives a lossy recipe's row. A trial takes no time, but for what `charge` puts on the clock."""

    def __init__(self, outcome, plan=None):
        super().__init__(plan or GroupPlan(("m",)), Candidate(File("m", 100), ORT), Path(), None)
        self.outcome, self.ran, self.charge = outcome, [], lambda: None

    @property
    def afresh(self):
        return self.log[-1].purpose == "confirming"

    def names(self, purpose):
        return [name for done, names, _ in self.ran if done == purpose for name in names]

    def run(self, candidates, portion, budget):
        self.charge()
        self.ran.append((self.log[-1].purpose, [each.file.label for each in candidates[1:]], portion))
        rows = [self.outcome(c.file.recipe, c.route) or row() for c in candidates]
        return SimpleNamespace(rows=rows, folder="", complete=True, groups=[SimpleNamespace(samples=8)])

    def _learn(self, *given):
        self.fixed_seconds, self.sample_seconds = 1, 0.02
        super()._learn(*given)


def session_of(world, known=None, budget=None, feed=None, count=200, may_repair=False):
    known = known or priors()
    maker = SimpleNamespace(
        make=lambda recipe, _: Made(recipe.label, ""),
        most_sensitive=lambda *_: [f"layer{k}" for k in range(40)],
        require_part=lambda *_: None,
        model=known.model,
        calibration=SimpleNamespace(count=40),
        may_repair=may_repair,
        may_fix=False,
    )
    feed = feed or SimpleNamespace(count=count, distinct=range(count), generated=False, shapes_vary=False)
    feed.shapes, feed.generates = lambda _: [(1, 8)], False
    return Session(world.plan, world, maker, feed, known, budget)


@pytest.fixture(autouse=True)
def no_files(monkeypatch):
    monkeypatch.setattr(search, "size_of", lambda *_: 50)


def searched(outcome, known=None, **given):
    """Return the winner's label and options, the world, and the search's event."""
    world = World(lambda recipe, route: outcome(recipe, route, world) if recipe else None)
    tuned = session_of(world, known, **given).find(None)[1][-1]
    recipe, route = world.log[-1].candidates[tuned.finalists[0] if tuned.finalists else 0]
    return (recipe.label if recipe else "original", route.options), world, tuned


@pytest.mark.parametrize(
    ("known", "labels"),
    [
        (lambda: priors(CONVOLUTIONS), ["int8-7bit"]),
        (lambda: priors(CONVOLUTIONS, VNNI), ["int8-7bit"]),
        (lambda: priors(CONVOLUTIONS, ("asimddp", "asimdhp")), ["int8-7bit", "fp16"]),
        (lambda: priors(CONVOLUTIONS, routes=[ORT, Route("ort", "cuda")]), ["int8-7bit", "fp16"]),
        (lambda: priors(CONVOLUTIONS, goal="size"), ["int8-7bit", "int8-dynamic-7bit", "fp16"]),
        (lambda: priors(TRANSFORMER), ["int8-dynamic-7bit-smoothed"]),
        (lambda: priors(TRANSFORMER, VNNI), ["int8-dynamic-7bit-smoothed", "int8-7bit-smoothed"]),
        (lambda: priors(0.4), ["int8-7bit", "int8-dynamic-7bit-smoothed"]),
        (lambda: priors(routes=[LITERT], model=example.TFLITE), ["int8", "int8-dynamic"]),
        (lambda: priors(routes=[LITERT, OPENVINO], model=example.TFLITE), ["int8", "int8-7bit", "int8-dynamic"]),
        (lambda: priors(named=["fp16", "repaired"]), ["fp16"]),
    ],
)
def test_the_first_guesses_follow_from_the_model_and_the_cpu(known, labels):
    assert [recipe.label for recipe in known().recipes()] == labels


def test_what_cannot_gain_is_not_tried():
    models = (edgeproof.inspect(each) for each in (open_convolution(), with_a_touchy_layer()))
    assert [convolution_share(read_graph(model).nodes) for model in models] == [1, 0]
    assert priors(routes=[ORT, OPENVINO]).routes_for(Recipe("int8-dynamic")) == [ORT]
    assert [route.options for route in priors(features=VNNI).other_options(OPENVINO, {"bf16"})] == [
        {"precision": "f32"}
    ]
    assert not [*priors().other_options(OPENVINO, {"fp32"}), *priors().other_options(ORT, {"int8"})]


def test_a_first_guess_that_passes_takes_one_check_and_one_confirmation():
    winner, world, tuned = searched(lambda *_: int8(2, 0.002))
    assert winner == ("int8-7bit", {}) and world.names("checking") == world.names("confirming") == ["int8-7bit"]
    assert [each.outcome for each in tuned.search.tried[:2]] == ["pass", "pass"] and not tuned.search.untried
    assert [each.kind for each in tuned.search.offers] == ["lossless", "within"]


def test_a_loser_is_not_confirmed_and_nor_is_the_default_against_itself():
    winner, world, tuned = searched(lambda *_: row(1.2, "fail", kernels="int8"))
    assert winner[0] == "original" and world.names("checking") == ["int8-7bit"]
    assert world.ran[-1][:2] == ("confirming", []) and not world.names("confirming") and not tuned.search.held_out


def test_a_slow_candidate_is_never_checked():
    _, world, tuned = searched(lambda *_: int8(0.7, 0))
    assert not world.names("checking") and "not reached" not in {each.outcome for each in tuned.search.tried}


@pytest.mark.parametrize(("switch", "winner"), [(2.5, ("int8", {"safe_int8": "1"})), (2.05, ("int8-7bit", {}))])
def test_saturation_is_cured_and_what_is_right_everywhere_wins_a_tie(switch, winner):
    def outcome(recipe, route, _):
        if route.options or recipe.precision == "int8-7bit":
            return row(switch if route.options else 2, kernels="int8")
        return row(3, "fail", fault="runtime", kernels="int8")

    found, _, tuned = searched(outcome, priors(named=["int8"]))
    assert found == winner and ("only with safe_int8=1" in " ".join(tuned.remarks[1])) == bool(winner[1])


def test_eight_bits_come_with_a_warning_on_a_cpu_that_cannot_show_their_fault():
    winner, _, tuned = searched(lambda r, *_: int8(2, 0.002 if r.precision == "int8" else 0.03), priors(features=VNNI))
    assert winner == ("int8", {}) and "without VNNI" in tuned.remarks[1][0]


@pytest.mark.parametrize(("share", "cure"), [(CONVOLUTIONS, "clipped"), (0.6, "smoothed")])
def test_other_ranges_come_before_float_layers(share, cure):
    winner, world, _ = searched(lambda r, *_: int8(2, 0.002 if getattr(r, cure) else 0.03), priors(share))
    assert cure in winner[0] and not any("keep" in name for name in world.names("checking"))


@pytest.mark.parametrize("needed", [1, 3, 5, 11, 27])
def test_about_the_fewest_layers_stay_in_float(needed):
    def outcome(recipe, *_):
        kept = len(recipe.in_float)
        return int8(4 - kept / 12, 0.004 if kept >= needed else 0.03)

    (label, _), world, _ = searched(outcome)
    kept = int(label.partition("keep")[2])
    assert kept >= needed and 4 - kept / 12 > 0.93 * (4 - needed / 12) and len(world.names("checking")) <= 15
    assert world.names("confirming") == [label]


def test_mending_stops_once_it_cannot_win_and_offers_what_is_just_beyond_the_limit():
    winner, world, tuned = searched(lambda r, *_: int8(1.6 - len(r.in_float) / 8, 0.04 - len(r.in_float) / 100 % 0.02))
    assert winner[0] == "original" and not any("keep27" in name for name in world.names("checking"))
    beyond = tuned.search.offers[-1]
    assert (beyond.kind, beyond.variant, beyond.accuracy_drop) == ("beyond", "int8-7bit-keep1", 0.05)


def test_a_file_that_is_fitted_to_the_limit_needs_room_and_more_evidence():
    losses = {0: 0.03, 1: 0.0095}
    (label, _), _, tuned = searched(lambda r, *_: int8(4 - len(r.in_float) / 4, losses.get(len(r.in_float), 0.005)))
    assert label == "int8-7bit-keep2" and "too near the limit" in {each.detail for each in tuned.search.tried}
    rough = Estimate(0.009, 0, 0.06, 0, 30, 30)
    verdicts = [decide(COST_RULES, Costs(None, rough, **given))[0] for given in ({}, {"widest": WIDEST_FITTED})]
    assert verdicts == ["pass", "unchecked"]


def test_a_leader_that_fails_on_new_samples_is_mended_and_gets_no_second_draw_on_another_route():
    def outcome(recipe, route, world):
        loss = 0.02 if world.afresh and not recipe.clipped else 0.004
        return int8(2 if route == ORT else 1.9, loss)

    winner, world, tuned = searched(outcome, priors(routes=[ORT, OPENVINO]))
    assert winner[0] == "int8-7bit-clipped" and world.names("confirming") == ["int8-7bit", "int8-7bit-clipped"]
    assert tuned.setbacks == [f"On new samples, int8-7bit on {ORT} did not pass."]


def test_a_fitted_file_that_new_samples_reject_is_followed_by_a_much_safer_one():
    def outcome(recipe, route, world):
        kept = len(recipe.in_float)
        return int8(4 - kept / 12, 0.004 if kept >= (7 if world.afresh else 3) else 0.03)

    winner, world, tuned = searched(outcome)
    assert world.names("confirming") == ["int8-7bit-keep3", winner[0]] and tuned.search.offers[1].variant == winner[0]


@pytest.mark.parametrize(("afresh", "label"), [(2.9, "int8-7bit"), (3.1, "repaired")])
def test_a_lossless_runner_up_wins_if_it_is_as_fast_afresh(afresh, label):
    def outcome(recipe, route, world):
        return int8(3, 0) if recipe.calibrated else row(afresh if world.afresh else 2)

    assert searched(outcome, may_repair=True)[0][0] == label


def test_a_runner_up_that_was_not_timed_beside_a_failing_leader_is_confirmed_alone():
    def outcome(recipe, route, world):
        if recipe.calibrated:
            return int8(3, 0.011 if world.afresh else 0.009)
        return replace(row(2), sets=0 if world.afresh and len(world.log[-1].candidates) == 3 else 6)

    winner, world, _ = searched(outcome, may_repair=True)
    assert winner[0] == "repaired" and world.names("confirming") == ["int8-7bit", "repaired", "repaired"]


def test_a_lossy_file_that_runs_in_float_anyway_cannot_win_by_noise():
    def outcome(recipe, *_):
        return row(2.2 if recipe.precision == "fp16" else 2)

    winner, world, _ = searched(outcome, priors(named=["fp16", "repaired"]), may_repair=True)
    assert winner[0] == "repaired" and not world.names("checking")


def test_when_the_default_fails_a_slower_route_wins():
    world = World(lambda recipe, route: row(1, "fail", fault="runtime") if route == ORT else row(0.5, change="slower"))
    tuned = session_of(world, priors(routes=[ORT, OPENVINO], named=["repaired"])).find(None)[1][-1]
    assert tuned.finalists == [1] and world.log[-1].candidates[1][1] != ORT


def test_the_default_gets_as_many_cores_as_the_winner_but_no_more_than_there_are():
    streamed = Route("ort", "cuda", streams=4)
    world = World(lambda recipe, route: row(3 if route == streamed else 1))
    session_of(world, priors(routes=[streamed], goal="throughput", named=["repaired"], cores=2)).find(None)
    assert [route for _, route in world.log[-1].candidates] == [replace(ORT, threads=2), streamed]


def test_a_given_budget_holds_and_what_it_left_out_is_named():
    world = World(lambda recipe, route: recipe and int8(3, 0.004 if len(recipe.in_float) > 20 else 0.03))
    session = session_of(world, budget=40)

    def charge():
        session.started -= 5
        session.search.deadline -= 5

    world.charge = charge
    tuned = session.find(None)[1][-1]
    assert tuned.search.seconds <= 40 and tuned.search.untried and not tuned.finalists
    advice = advise_search(tuned, {0: row()}, [], {0: "m"}, "my run").text
    assert tuned.search.untried[0] in advice and "--resume 'my run'" in advice and "Nothing beats" not in advice


@pytest.mark.parametrize(("labels", "confirming"), [(None, range(64, 420)), ("labels.csv", range(4800, 4900))])
def test_a_chosen_budget_is_announced_and_uses_all_labels(labels, confirming):
    world = World(lambda recipe, _: recipe and int8(2, 0), GroupPlan(("m",), checking=Checking(labels=labels)))
    session, said = session_of(world, count=5000), []
    session.progress = lambda doing, share: said.append((doing, len(world.log)))
    tuned = session.find(None)[1][-1]
    assert said == [(said[0][0], 1)] and f"may take {tuned.search.budget:g} s" in said[0][0]
    assert len(world.ran[-1][2].indices(5000)) in confirming


@pytest.mark.parametrize("stop", range(4, 8))
def test_mending_goes_on_where_it_was_stopped(stop):
    def outcome(recipe, *_):
        return int8(4 - len(recipe.in_float) / 12, 0 if len(recipe.in_float) >= 20 else 0.03)

    def interrupt():
        if len(world.log) == stop:
            world.charge = lambda: None
            world.log.pop()
            raise KeyboardInterrupt

    world = World(lambda recipe, route: recipe and outcome(recipe))
    session, world.charge = session_of(world), interrupt
    with pytest.raises(KeyboardInterrupt):
        session.find(None)
    session.find(None)
    assert sorted(world.names("checking")) == sorted(searched(outcome)[1].names("checking"))
    assert world.names("confirming") == ["int8-7bit-keep20"]


def test_a_speed_up_is_always_against_the_default_whichever_trial_it_crashed_in():
    """Each trial is on another clock, and its ratios are against the first of its rows that ran."""
    speeds, down = {1: 1, 2: 2, 3: 6, 4: 8, 5: 10}, {1}

    class Crashing(World):
        def run(self, candidates, portion, budget):
            ran = [speeds[c.route.threads] for c in candidates if c.route.threads not in down]
            crashed = Row(0, 0, "m", "r", "crashed", notes=[Note("crashed", "")])
            rows = [crashed if c.route.threads in down else row(speeds[c.route.threads] / ran[0]) for c in candidates]
            return SimpleNamespace(rows=rows, folder="")

    world = Crashing(None)
    others = [world.candidate(world.default.file, Route("ort", "cpu", threads)) for threads in (2, 3, 4, 5)]
    for candidate, default_is_down in zip(others, (True, True, False, True), strict=True):
        down = {1} if default_is_down else set()
        world.time([candidate], None)
    assert [each.speedup for each in world.candidates] == pytest.approx([1, 2, 6, 8, None])


@pytest.mark.parametrize(
    ("rows", "best", "words"),
    [
        ([row(), row(2), row(3)], 1, "Use 1"),
        ([row(), row(2, "fail"), row(1.5)], 2, "1 led the search, but in this check it gives wrong answers"),
        ([row(), row(1.05, change="inconclusive"), row(2, "unchecked")], 0, "2 was the runner-up"),
        ([row(verdict="fail"), row(0.5, change="slower"), row(2, "fail")], 1, "The default gives wrong answers"),
        ([row(verdict="fail")] * 3, None, "Nothing that was tried passes"),
    ],
)
def test_only_what_holds_up_afresh_wins(rows, best, words):
    tuned = Tuned("latency", [1, 2], True, Search(1, 1, 0, 0, True, []))
    advice = advise_search(tuned, dict(enumerate(rows)), [], {k: str(k) for k in range(3)})
    assert advice.best == best and words in advice.text and advice.text.count("led the search") <= 1


@pytest.mark.parametrize(
    ("gain", "best", "words"), [(1.0, 0, "Nothing beats"), (1.4, 0, "no winner yet"), (2, 1, "Use 1")]
)
def test_without_an_interval_only_a_clear_gain_wins(gain, best, words):
    tuned = Tuned("latency", [1], True, Search(1, 1, 0, 0, True, []))
    rows = {0: row(), 1: replace(row(), speedup=Speedup(gain, verdict="inconclusive"))}
    advice = advise_search(tuned, rows, [], {0: "0", 1: "1"})
    assert advice.best == best and words in advice.text


def test_a_trial_that_runs_into_the_confirmations_time_is_ended():
    trials = Trials(GroupPlan(("m",)), Candidate(File("m", 1), ORT), Path(), lambda *given: given[-1]("Checking", 0))
    trials.cut_off = time.monotonic() - 1
    with pytest.raises(OutOfTime):
        trials.check([], None)


def test_copies_of_a_file_are_in_no_second_share():
    Path("first").mkdir()
    for k in range(23):
        saved(f"first/{k}.npy", np.full((1, 8), k, np.float32))
    paths = ("first", shutil.copytree("first", "second"), "first/3.npy")
    feed = Feed([edgeproof.inspect(scaled("m.onnx", 2))], Inputs(paths=paths), 0)
    session = session_of(World(None), feed=feed)
    shares = session.search.shares
    searching, confirming = (
        [feed.sample(k)[0][0].item(0) for k in feed.indices_in(p)] for p in (shares.search, shares.confirm)
    )
    assert len({*searching, *confirming}) == len(searching + confirming) >= 16
    assert "24 of the 47 samples are copies" in session._caveats()["copies"]


@pytest.mark.parametrize("count", [20, 21, 47, 130, 200, 5000])
@pytest.mark.parametrize("most", [1, 30, 9999])
def test_the_three_shares_never_overlap_however_they_are_thinned(count, most):
    shares, whole = share_out(count, 8, True, most, most), share_out(count, 8, True, count, count)
    searching, confirming, judging = (set(p.indices(count)) for p in (shares.search, shares.confirm, shares.judging))
    assert searching | confirming <= judging and 4 <= count - len(judging) <= 120
    assert not set(whole.search.indices(count)) & (confirming | set(shares.uncalibrated.indices(count)))
    assert min(len(searching), len(confirming)) >= 8 and len(confirming) <= max(most, 8) + 16
    assert whole.size(whole.search) + whole.size(whole.uncalibrated) == count
