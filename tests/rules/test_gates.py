"""The templates' own queries, asked of a real Prometheus that holds the shipped rules' results."""

import re
import struct

import pytest
import yaml

from benchmarks.remote_write import as_snappy, field, varint
from gpu_regime.core.slowdown import SLOWER_RATIO
from tests.support import history, rulers
from tests.support.components import ROOT
from tests.support.prometheus import shipped_rules
from tests.support.rollouts import replica, stored
from tests.support.slowdown_cases import HARMLESS, SLOWER, STEADY, Change, with_gaps

pytestmark = pytest.mark.xdist_group("gates")

ARGO, FLAGGER = (
    yaml.safe_load((ROOT / f"deploy/rollouts/{name}-template.yaml").read_text())["spec"]
    for name in ("argo-analysis", "flagger-metric")
)
CANARY_STARTS, END = 2, 12
UNDECIDED = {
    "hardly any traffic": Change(STEADY.under(users=32), STEADY.under(users=2), set()),
    "gaps under more load": Change(STEADY, with_gaps(STEADY.under(users=32), 1.3), set()),
}
CASES = {name: each for name, each in SLOWER.items() if "chat" not in name} | HARMLESS | UNDECIDED


def needed_by(query):
    wanted, needed = rulers.reads({"expr": query}), []
    for rule in reversed([rule for group in shipped_rules()["groups"] for rule in group["rules"]]):
        if rule.get("record") in wanted:
            needed.insert(0, rule)
            wanted |= rulers.reads(rule)
    return needed


def write(server, series):
    body = b""
    for (name, labels), points in series.items():
        pairs = sorted([("__name__", name), *labels])
        one = [field(1, field(1, key.encode()) + field(2, value.encode())) for key, value in pairs]
        one += (
            field(2, b"\x09" + struct.pack("<d", v) + b"\x10" + varint(t * 1000)) for t, v in points
        )
        body += field(1, b"".join(one))
    if body:
        server.post("api/v1/write", as_snappy(body))


def record(server, rule, start, end):
    """What the ruler would have written, without waiting for the minutes to pass."""
    series = history.new_series()
    for at in range(start, end + 1, 60):
        for each in server.query(rule["expr"], time=at):
            labels = tuple(pair for pair in each["metric"].items() if pair[0] != "__name__")
            series[rule["record"], labels].append((at, float(each["value"][1])))
    write(server, series)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    played = replica("alone", "alone", {0: ("new", STEADY)}, END)
    for name, (before, after, _) in CASES.items():
        # Argo Rollouts has one workload for both. Flagger has a Deployment for each.
        for workload, stable in ((name, name), (f"flagger {name}", f"flagger {name}-primary")):
            if workload == name or name in ("30% slower", "4x the traffic"):
                played |= replica(f"{workload} 0", stable, {0: ("old", before)}, END)
                played |= replica(f"{workload} 1", workload, {CANARY_STARTS: ("new", after)}, END)
    start = rulers.start_for(played)

    def answer(query, minute=END, **arguments):
        filled = re.sub(r"{{ ?(?:args\.)?(\w+) ?}}", lambda found: arguments[found[1]], query)
        return [float(each["value"][1]) for each in server.query(filled, time=start + minute * 60)]

    with history.empty_server("prometheus", tmp_path_factory.mktemp("gates")) as server:
        write(server, stored(played, start))
        for rule in needed_by(FLAGGER["query"]):
            record(server, rule, start, start + END * 60)
        yield answer


def argo(ask, workload, **how):
    """The measurement's phase, by the template's own conditions."""
    (metric,) = ARGO["metrics"]
    arguments = {each["name"]: each.get("value") for each in ARGO["args"]}
    arguments |= {"namespace": "prod", "workload": workload, "revision": "new"}
    result = ask(metric["provider"]["prometheus"]["query"], **how, **arguments)

    def holds(condition):
        sign = re.fullmatch(r"len\(result\) > 0 && result\[0] (<=|>) {{args.slowest}}", condition)
        return bool(result) and (result[0] > float(arguments["slowest"])) == (sign[1] == ">")

    if holds(metric["failureCondition"]):
        return "Failed"
    return "Successful" if holds(metric["successCondition"]) else "Inconclusive"


def test_argo_fails_what_pages_and_passes_what_does_not(ask):
    expected = {name: "Failed" if name in SLOWER else "Successful" for name in CASES}
    expected |= dict.fromkeys(UNDECIDED, "Inconclusive")
    assert {name: argo(ask, name) for name in CASES} == expected


def test_too_little_to_go_on_is_no_pass(ask):
    assert argo(ask, "alone") == "Inconclusive"
    assert argo(ask, "4x the traffic", minute=CANARY_STARTS + 2) == "Inconclusive"


def test_flagger_holds_its_target_to_the_primary(ask):
    def value(name):
        (only,) = ask(FLAGGER["query"], namespace="prod", target=f"flagger {name}")
        return only

    assert value("30% slower") == pytest.approx(1.3, abs=0.03)
    assert value("4x the traffic") <= SLOWER_RATIO
