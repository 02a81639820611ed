"""`compare --prometheus`, on the real pipeline's metrics in real servers."""

import json
from itertools import product

import numpy as np
import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.fleet.curve.load import Load
from gpu_regime.fleet.prometheus import client
from tests.support.history import SERVERS, START, holding
from tests.support.rollouts import replica, stored
from tests.support.serving_series import vllm
from tests.support.slowdown_cases import CHAT, SLOWER, STEADY, with_gaps

pytestmark = pytest.mark.xdist_group("compare_revisions")

END = 60
ROWS = ("quantisation lost", "speculation dies", "the queue makes the batch")
ODD = "odd \\\\ name|.*"
A, B, C = "7d9c8b6f54", "5f6b7c9d88", "66b7c9d844"
# From the engines' own series. Each stint is a revision, its minutes, its time per token and
# perhaps its cluster. After them come the verdict, and the revisions before and after.
HISTORIES = {
    "second-canary": ([(A, 0, 60, 1), (B, 15, 28, 1.5), (C, 40, 60, 1.3)], ("slower", A, C)),
    "after-rollback": (
        [(A, 0, 15, 1), (B, 15, 30, 1.3), (A, 31, 45, 1), (C, 45, 60, 1.3)],
        ("slower", A, C),
    ),
    "rolled-back": ([(A, 0, 20, 1), (B, 20, 40, 1.3), (A, 41, 60, 1)], ("faster", B, A)),
    "rolling-back": ([(A, 0, 20, 1), (B, 20, 60, 1.3), (A, 45, 60, 1)], ("faster", B, A)),
    "aborted": ([(A, 0, 60, 1), (B, 20, 40, 0.7)], ("inconclusive", B, A)),
    "short": ([(A, 5, 30, 1), (B, 30, 50, 1.3)], ("slower", A, B)),
    "clusters": (
        [(A, 0, 30, 1, "live"), (B, 30, 60, 1.3, "live"), (C, 40, 60, 1, "staging")],
        ("slower", A, B),
    ),
}


def steady_load(first, last, pace):
    rates = {"tokens_per_second": 3200 / pace, "requests_per_second": 2, "context_tokens": 1000}
    ends = START + 60.0 * np.arange(first + 1, last + 1)
    return Load.of(
        ends, seconds=60, decoding=32, running=32, prompt_tokens_per_second=300 / pace, **rates
    )


@pytest.fixture(scope="module", params=SERVERS)
def compare(request, tmp_path_factory):
    slower = with_gaps(CHAT, 1.3)
    # In name order the newest would be first. All three run on the same GPU, one after another.
    played = replica("a", "chat", {0: ("c", CHAT), 20: ("b", CHAT), 40: ("a", slower)}, END)
    cold = {30: ("new", with_gaps(STEADY, 4)), 34: ("new", STEADY)}
    played |= replica("b0", "cold", {0: ("old", STEADY)}, END) | replica("b1", "cold", cold, END)
    played |= replica("c", "brief", {0: ("old", STEADY), END - 2: ("new", STEADY)}, END)
    played |= replica("d", ODD, {0: ("only", STEADY)}, END)
    for name in ROWS:
        before, after, _ = SLOWER[name]
        played |= replica(name, name, {0: ("old", before), 30: ("new", after)}, END)
    series = stored(played, START)
    # A second Prometheus has scraped one node too.
    for (name, labels), points in list(series.items()):
        if ("node", "a") in labels:
            series[name, (*labels, ("prometheus_replica", "1"))] = points

    for name, (stints, _) in HISTORIES.items():
        for revision, first, last, pace, *cluster in stints:
            load = steady_load(first, last, pace)
            pod = f"{name}-{revision}-x2k9{'qz'[first > 0]}"
            vllm(series, load, pod, namespace="more", cluster=next(iter(cluster), None))

    # Every target has the label `env`, and only these pods have `track`.
    for name, label in (("envs", "env"), ("tracks", "track")):
        for revision, first, pace, value in ((A, 0, 1, "one"), (B, 30, 1.3, "two")):
            load, pod = steady_load(first, 60, pace), f"{name}-{revision}-x2k9q"
            vllm(series, load, pod, namespace="other", **{label: value})
    for value, (revision, first) in product("qz", ((A, 0), (B, 30))):
        load, pod = steady_load(first, first + 30, 1), f"both-{revision}-x2k9{value}"
        vllm(series, load, pod, namespace="other", env=value)
    for name, labels in [key for key in series if key[0] == "up"]:
        series[name, (*labels, ("env", "one"))] = series.pop((name, labels))

    def run(workload, *arguments):
        flags = ["--prometheus", url, "--workload", workload, "--until", str(START + END * 60)]
        command = ["compare", *flags, "--json", *arguments]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout) if result.stdout else result.stderr

    with holding(request.param, tmp_path_factory.mktemp("revisions"), series) as url:
        yield run


def test_the_newest_two_revisions_are_compared(compare):
    status, result = compare("prod/chat")
    before, after = result["before"], result["after"]
    assert (status, before["name"], after["name"], result["causes"]) == (1, "b", "a", ["gaps"])
    assert after["token_seconds"] / before["token_seconds"] == pytest.approx(1.3, abs=0.02)
    # Users also wait for prefill, which takes about an eighth of the time and is no slower.
    assert result["token_time_ratio"] == pytest.approx(1 + 0.3 * 0.88, abs=0.02)
    assert after["decode_dram_active_ratio"] < before["decode_dram_active_ratio"] / 1.2
    assert after["joules_per_token"] > before["joules_per_token"]
    assert before["batch"] == pytest.approx(16, abs=0.5)
    assert sum(before["seconds"].values()) == pytest.approx(14 * 60, abs=90)


@pytest.mark.parametrize("name", HISTORIES)
def test_what_serves_now_is_held_to_what_serves_beside_it_or_served_before_it(compare, name):
    _, result = compare(name)
    found = result["verdict"], result["before"]["name"], result["after"]["name"]
    assert found == HISTORIES[name][1], result["reason"]
    assert ("`staging`" in str(result["notes"])) == (name == "clusters")
    assert (result["after"]["regime"], result["after"]["token_seconds"]) == ("unknown", None)


def test_clusters_that_differ_by_an_unlisted_label_are_not_joined_unasked(compare):
    status, error = compare("envs")
    assert status == 2
    assert "differ by the label `env`" in error
    assert "label `env`" in str(compare("envs", "--revisions", A, B)[1]["notes"])
    status, result = compare("tracks")
    assert (status, "label" in str(result["notes"])) == (1, False)


def test_a_label_gets_only_a_note_where_no_other_job_shows_it_or_both_revisions_share_it(compare):
    status, result = compare("tracks", "--selector", "job=vllm")
    assert (status, "label `track`" in str(result["notes"])) == (1, True)
    status, result = compare("both")
    assert (status, "label `env`" in str(result["notes"])) == (0, True)


def test_a_short_revision_of_days_ago_is_read_whole(compare):
    status, result = compare("short", "--until", str(START + 3 * 86400))
    assert (status, result["after"]["decode_seconds"]) == (1, 15 * 60)


def test_an_answer_that_the_server_calls_incomplete_is_inconclusive(compare, monkeypatch):
    parse = client.parse_table
    monkeypatch.setattr(client, "parse_table", lambda *given: (parse(*given)[0], ["no store"]))
    status, result = compare("prod/chat")
    assert (status, result["token_time_ratio"], result["causes"]) == (3, None, [])
    assert "The server warns: `no store`" in result["notes"]


def test_revisions_can_be_named_and_the_namespace_left_out(compare):
    assert compare("chat", "--revisions", "c", "b")[1]["verdict"] == "same"
    assert compare("prod/chat", "--revisions", "a", "c")[1]["verdict"] == "faster"


@pytest.mark.parametrize("name", ROWS)
def test_the_cause_is_the_pagers(compare, name):
    status, result = compare(f"prod/{name}")
    assert (status, result["causes"][0]) == (1, SLOWER[name].finding)


def test_a_cold_start_is_left_out(compare):
    status, result = compare("prod/cold")
    assert (status, result["verdict"]) == (0, "same")
    assert "The first 5 min of `new` are left out, as its warm-up." in result["notes"]


def test_a_revision_of_two_minutes_is_read_in_shorter_windows_with_its_warm_up(compare):
    status, result = compare("prod/brief")
    assert (status, result["verdict"]) == (0, "same")
    assert "`new` has run too briefly for its warm-up to be left out." in result["notes"]


def test_a_revision_of_two_scrapes_is_too_short(compare):
    status, result = compare("prod/brief", "--until", str(START + END * 60 - 50))
    assert (status, result["token_time_ratio"]) == (3, None)


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        (("prod/chatt",), '(did you mean "prod/chat"?). It has: `more/aborted`'),
        (("prod/chat", "--revisions", "b", "z"), "no revision `z`. It has: `c`, `b`, `a`"),
        (("prod/odd \\ name|.*",), "too few revisions to compare. It has: `only`"),
        (("prod/chat", "--selector", "cluster=none"), "has no workload in"),
    ],
)
def test_what_is_unknown_exits_2_and_lists_what_there_is(compare, arguments, listed):
    status, error = compare(*arguments)
    assert status == 2
    assert listed in error
