"""When a workload pages, and for how long."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from benchmarks.slowdowns import healthy_server
from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Load, Replica
from tests.support import serving_recordings
from tests.support.serving_simulator import MODELS, Simulated, chat_lengths
from tests.support.workloads import DENSE, FAST, SLOW, assessed, at, replica, sampled

DAY = 1440


def paging(found):
    return [each.revision for each in found.revisions if each.slowdown]


def test_it_pages_within_15_minutes_once_it_has_an_hour_and_says_since_when():
    (page,) = assessed(replica((60, DENSE), (15, SLOW))).slowdowns
    assert (page.since, page.until, page.after_rollout) == (at(60), None, False)
    assert page.judgement.cause == "gaps"
    assert "CUDA graphs" in page.first_step


def test_with_less_than_an_hour_it_says_that_it_has_no_baseline():
    found = assessed(replica((30, DENSE), (15, SLOW)))
    assert "an hour of history" in found.no_baseline
    assert (found.slowdowns, found.revisions[0].against_baseline.outcome) == ((), "cannot_tell")
    assert assessed(replica((60, DENSE))).no_baseline is None


def test_the_hour_counts_from_when_the_traffic_began():
    found = assessed(replica((1, DENSE), (600, DENSE, 0), (60, DENSE), (15, SLOW)))
    assert paging(found) == [None]


def test_a_few_bad_minutes_page_nobody():
    assert assessed(replica((90, DENSE), (5, SLOW), (30, DENSE))).slowdowns == ()


def test_a_page_holds_through_a_lull_and_heavier_traffic_until_it_is_fixed():
    server = replica((90, DENSE), (20, SLOW), (90, SLOW, 0), (30, SLOW, 5), (20, DENSE))
    assert [paging(assessed(server, minute=each)) for each in (110, 200, 230)] == [[None]] * 3
    (page,) = assessed(server).slowdowns
    assert (page.ending, page.until) == ("fixed", pytest.approx(at(240), abs=180))


def test_slow_time_stays_out_of_the_baseline():
    found = assessed(replica((70, DENSE), (600, SLOW), (30, DENSE), (15, SLOW)))
    assert [each.ending for each in found.slowdowns] == ["fixed", None]


def test_the_curve_does_not_learn_a_loss_that_is_too_small_to_page_so_a_second_one_adds_to_it():
    server = replica(
        (90, DENSE), (240, replace(DENSE, clock=0.9)), (15, replace(DENSE, clock=0.83))
    )
    assert [paging(assessed(server, minute=each)) for each in (330, 345)] == [[], [None]]


def test_a_page_is_not_fixed_while_its_slow_minutes_keep_the_mean_over_10_percent():
    uneven = ((7, DENSE), (5, replace(DENSE, clock=0.78))) * 4
    (page,) = assessed(replica((90, DENSE), (20, SLOW), *uneven)).slowdowns
    assert page.ending is None


def test_a_page_ends_after_a_day_and_stays_ended_as_history_is_thinned():
    server = replica((300, DENSE), (DAY + 1200, SLOW), (15, replace(SLOW, gaps=0.016)))
    minutes = range(315, DAY + 1500, 30)
    pages = [bool(paging(assessed(sampled(server, each), minute=each))) for each in minutes]
    last = minutes[sum(pages) - 1]
    assert pages == sorted(pages, reverse=True)
    assert DAY - 30 <= last - 300 <= DAY + 60
    assert [each.ending for each in assessed(server).slowdowns] == ["expired", None]


def test_baseline_since_accepts_a_slowdown():
    server = replica((90, DENSE), (80, SLOW))
    found = assessed(server, baseline_since=at(90))
    assert (paging(assessed(server)), paging(found), found.no_baseline) == ([None], [], None)


def test_a_baseline_since_in_the_future_is_no_baseline():
    assert assessed(replica((90, DENSE)), baseline_since=at(500)).no_baseline


def test_after_a_rollout_the_first_step_is_the_rollback():
    old, new = (
        replica((90, DENSE), revision="1"),
        replica((20, SLOW), name="b", start=90, revision="2"),
    )
    found = assessed(old, new)
    assert [each.revision for each in found.revisions] == paging(found) == ["2"]
    assert found.slowdowns[0].first_step.startswith("Roll back")
    assert found.slowdowns[0].since == at(90)


def test_a_slow_canary_fails_its_gate_with_no_baseline_and_an_equal_one_passes():
    stable = replica((20, DENSE), revision="1")
    for costs, outcome in ((SLOW, "slower"), (DENSE, "same")):
        canary = replica((6, costs), name="b", start=14, revision="2")
        assert assessed(stable, canary).revisions[1].against_others.outcome == outcome


def test_an_aborted_canary_ends_its_page_and_is_no_baseline_for_the_next():
    found = assessed(
        replica((200, DENSE), revision="1"),
        replica((25, SLOW), name="b", start=30, revision="2"),
        replica((25, SLOW), name="c", start=100, revision="3"),
        replica((20, SLOW), name="d", start=180, revision="4"),
    )
    assert [(each.revision, each.ending) for each in found.slowdowns] == [
        ("3", "removed"),
        ("4", None),
    ]


def test_a_slow_revision_that_comes_back_days_later_pages_again():
    found = assessed(
        replica((2 * DAY, DENSE), revision="1"),
        replica((20, SLOW), name="b", start=100, revision="2"),
        replica((20, SLOW), name="c", start=2 * DAY - 20, revision="2"),
    )
    assert [each.ending for each in found.slowdowns] == ["removed", None]
    assert found.slowdowns[1].after_rollout


def test_the_rollback_of_a_faster_revision_is_not_slower():
    found = assessed(
        replica((90, DENSE), revision="1"),
        replica((300, FAST), name="b", start=90, revision="2"),
        replica((60, DENSE), name="c", start=390, revision="1"),
    )
    assert found.slowdowns == ()


def test_a_gain_that_a_later_revision_loses_pages():
    found = assessed(
        replica((2 * DAY, DENSE), revision="1"),
        replica((DAY + 120, FAST), name="b", start=2 * DAY, revision="2"),
        replica((20, DENSE), name="c", start=3 * DAY + 120, revision="3"),
    )
    assert paging(found) == ["3"]


def test_a_revision_is_held_to_a_faster_one_that_took_over_but_not_to_a_faster_canary():
    def pages(first_minutes):
        return assessed(
            replica((first_minutes, DENSE), revision="1"),
            replica((120, FAST), name="b", start=120, revision="2"),
            replica((120, DENSE), name="c", start=240, revision="3"),
        ).slowdowns

    assert [(each.since, each.ending) for each in pages(120)] == [(at(240), None)]
    assert pages(240) == ()


def test_a_gain_within_a_revision_counts_once_it_has_lasted():
    def pages(minutes):
        return assessed(replica((2 * DAY, DENSE), (minutes, FAST), (90, DENSE))).slowdowns

    assert [each.ending for each in pages(DAY + 120)] == [None]
    assert pages(180) == ()


def test_a_slowdown_that_fills_the_server_pages_and_is_the_reason_for_the_queue():
    found = assessed(replica((120, DENSE, 4.5), (15, replace(DENSE, clock=0.45), 4.5)))
    assert (paging(found), found.saturation.shortage) == ([None], "slower")


def test_a_load_far_under_the_baselines_is_not_slower():
    speculative = MODELS["speculative"]
    heavy = Simulated(speculative).run(90, 8).run(30, 1)
    assert assessed(Replica("a", heavy.load())).slowdowns == ()


def test_a_gate_passes_no_canary_that_has_hung_or_is_half_slow_or_barely_loaded():
    def outcome(*canaries, stable=(80, DENSE)):
        replicas = [
            replica(*phases, name=f"c{number}", start=60, revision="2")
            for number, phases in enumerate(canaries)
        ]
        found = assessed(replica(stable, revision="1"), *replicas)
        return found.revisions[1].against_others.outcome

    assert outcome([(20, DENSE)], [(20, DENSE)]) == "same"
    assert outcome([(5, DENSE), (15, replace(DENSE, batch_limit=0))]) == "cannot_tell"
    assert outcome([(20, DENSE)], [(20, SLOW)]) == "cannot_tell"
    experts = MODELS["expert"]
    slower = [(20, replace(experts, clock=0.8), 0.5)]
    assert outcome(slower, stable=(80, experts, 7)) == "cannot_tell"


def test_a_gate_does_not_pass_in_the_minutes_before_a_page():
    server = replica((120, DENSE), (9, replace(DENSE, clock=0.8)))
    outcomes = {
        assessed(server, minute=each).revisions[0].against_others.outcome for each in (128, 129)
    }
    assert "same" not in outcomes


def test_a_page_holds_while_healthy_pods_come_and_go():
    slow = [replica((120, DENSE), (90, SLOW), name=name) for name in "ab"]
    found = assessed(
        *slow, replica((210, DENSE), name="c"), replica((20, DENSE), name="d", start=150)
    )
    assert [each.ending for each in found.slowdowns] == [None]


@pytest.mark.parametrize("healthy", [1, 2])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_one_bad_replica_is_named_and_pages_nobody(healthy, from_the_start):
    good = [replica((120, DENSE), name=f"good-{number}") for number in range(healthy)]
    bad = replica((90, SLOW if from_the_start else DENSE), (30, SLOW), name="bad", node="n7")
    found = assessed(*good, bad)
    assert [(each.name, each.node) for each in found.slow_replicas] == [("bad", "n7")]
    assert found.slowdowns == ()


def test_a_replica_that_was_always_bad_does_not_hide_a_slowdown_of_the_rest():
    good = [replica((120, DENSE), (15, SLOW), name=name) for name in "ab"]
    assert paging(assessed(*good, replica((135, SLOW), name="c"))) == [None]


def test_a_busier_replica_is_not_a_slow_one():
    light = [replica((90, DENSE), name=name) for name in "ab"]
    assert assessed(*light, replica((90, DENSE, 6), name="c")).slow_replicas == ()


def test_a_page_outlasts_a_restart_but_not_the_workload():
    server = replica((90, DENSE), (20, SLOW))
    assert paging(assessed(server, minute=120)) == [None]
    assert [each.ending for each in assessed(server, minute=140).slowdowns] == ["removed"]


@pytest.mark.parametrize("replicas", [[], [Replica("a", Load.of([]))], [replica((90, DENSE, 0))]])
def test_no_traffic_gives_no_figures(replicas):
    found = assess(replicas, at(90), Expectations())
    assert found.no_baseline
    assert (found.capacity, found.inter_token_seconds, found.slowdowns) == (None, None, ())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", Load.__struct_fields__[2:])
@pytest.mark.parametrize("value", [np.nan, 0, np.inf, -1])
def test_a_figure_that_is_absent_or_impossible_raises_no_page(name, value):
    server = replica((100, DENSE))
    for rows in (slice(70, None), slice(None)):
        column = getattr(server.load, name).copy()
        column[rows] = value
        load = Load.of(**structs.asdict(server.load) | {name: column})
        assert assessed(structs.replace(server, load=load)).slowdowns == ()


def test_a_load_that_was_served_for_half_an_hour_is_a_known_one():
    def fixed_users(minutes, users, seconds, start):
        ends = at(start) + 60 * np.arange(1, minutes + 1)
        figures = {"context_tokens": 1000, "prompt_tokens_per_second": 10 * users}
        return Load.of(
            ends, seconds=60, decoding=users, tokens_per_second=users / seconds, **figures
        )

    phases = (DAY, 4, 0.01, 0), (30, 32, 0.011, DAY), (15, 32, 0.014, DAY + 30)
    load = Load.joined(fixed_users(*each) for each in phases)
    assert paging(assessed(Replica("a", load))) == [None]


def test_in_light_and_noisy_traffic_a_large_slowdown_pages_within_15_minutes():
    server = Simulated(lengths=chat_lengths(12_000, 300)).run(120, 0.2)
    server.costs = replace(DENSE, clock=0.6)
    assert paging(assessed(Replica("a", server.run(15, 0.2).load()))) == [None]


def test_hidden_prompts_raise_no_page_wherever_the_history_begins():
    load = serving_recordings.a100().load()
    for start in range(0, 220, 22):
        assert assessed(Replica("a100", load[start:])).slowdowns == (), start


def test_a_page_is_not_fixed_by_a_load_far_beyond_those_seen():
    counters = serving_recordings.gb300()
    slower = counters.stretched(counters.at[0] + 3600, 1.25)
    assert [each.ending for each in assessed(Replica("a", slower.load())).slowdowns] == [None]


def test_a_full_server_with_shorter_contexts_than_when_it_was_last_full_is_not_slower():
    # Here the fit blames the time past the roofline's corner on the cached tokens.
    assert assessed(Replica("a", healthy_server(6, seed=23).load())).slowdowns == ()


def test_a_large_batch_with_shorter_prompts_than_ever_is_not_slower():
    # Here the fit blames all of the step beyond the weights on the prompts.
    load = healthy_server(20, seed=59).load()
    assert assessed(Replica("a", load[: 6 * DAY])).slowdowns == ()


def test_real_servers_page_only_when_their_steps_are_stretched():
    for name, counters in serving_recordings.unchanged().items():
        assert assessed(Replica(name, counters.load())).slowdowns == (), name
        slower = counters.stretched(counters.at[0] + 3600, 1.25)
        (page,) = assessed(Replica(name, slower.load())).slowdowns
        assert page.judgement.cause in ("slower_steps", "gaps"), name
