"""`report` on the exporter's own metrics gives what the daemon itself added up."""

import pytest

from gpu_regime.collectors.metrics_parser import Picker
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.settings import Settings, paced
from gpu_regime.demo.jobs import FIRST_REGRESSION_SECONDS, RELEASE_SECONDS
from gpu_regime.demo.simulated_node import SimulatedNode
from gpu_regime.server.node_report import Mode, NodeReport
from tests.support.history import SERVERS, START, holding, new_series, report_on, rows_of
from tests.support.metrics_page import render

pytestmark = pytest.mark.xdist_group("report_own")

SECONDS = 1800
TICK_SECONDS = 5
SCRAPE_SECONDS = 30
# The good revision of the demo's support-bot runs for the first half, and the slow one after it.
BEGINS = FIRST_REGRESSION_SECONDS + 2 * RELEASE_SECONDS - SECONDS / 2


@pytest.fixture(scope="module")
def run():
    """The daemon's profile, and what two replicas of Prometheus scraped beside dcgm-exporter."""
    node, profiler, series = SimulatedNode(), Profiler(), new_series()
    settings = paced(Settings(), TICK_SECONDS)
    node.observe(0.0, START)
    for second in range(0, SECONDS + 1, TICK_SECONDS):
        observation = node.observe(BEGINS + second, START + second)
        profiler.add(observation, settings)
        if second % SCRAPE_SECONDS:
            continue
        page, _ = render(NodeReport(Mode.DEMO, profiler.pipeline.snapshot()))
        names = {
            line.split()[2] for line in page.decode().splitlines() if line.startswith("# TYPE")
        }
        for name, found in Picker(names).pick(page).items():
            for (labels, value), replica in ((each, copy) for each in found for copy in "AB"):
                series[name, (*labels.items(), ("replica", replica))].append(
                    (START + second, value)
                )
        for gpu in (*(each.uuid for each in observation.nvml.gpus), "GPU-elsewhere"):
            labels = (("UUID", gpu), ("namespace", "ml"), ("pod", "seen-by-dcgm-0"))
            series["DCGM_FI_DEV_GPU_UTIL", labels].append((START + second, 0))
    return read.grouped(profiler.profile(), lambda part: part.key[:2]), series


@pytest.fixture(scope="module", params=SERVERS)
def report(request, run, tmp_path_factory):
    with holding(request.param, tmp_path_factory.mktemp("own"), run[1]) as url:
        return report_on(url, START, START + SECONDS, "--step", "2.5m")


def test_the_sums_are_the_daemons(run, report):
    rows = rows_of(report)
    for key, sums in run[0].items():
        if key[1] is None:
            continue
        row, seconds = rows[key], read.regime_seconds(sums)
        # Scrapes date a change of owner only to within their interval.
        margin = max(0.03 * row["gpu_hours"], (SCRAPE_SECONDS + 1) / 3600)
        assert row["hours"] == pytest.approx({k: v / 3600 for k, v in seconds.items()}, abs=margin)
        assert row["gap_gpu_hours"] == pytest.approx(read.gap_seconds(sums) / 3600, abs=margin)
        assert row["decode_dram_active_ratio"] == pytest.approx(
            read.decode_dram_ratio(sums), abs=0.05
        )
        # The two revisions of support-bot tie, so either of their regimes may come first.
        verdict = read.verdict_of(sums)
        assert (row["regime"], row["cause"]) == (verdict.regime, verdict.cause) or key[
            1
        ] == "support-bot"


def test_energy_is_the_daemons_also_where_a_gpu_changed_hands(run, report):
    rows = rows_of(report)
    for key, sums in run[0].items():
        if key[1]:
            # As with its hours, to within one scrape.
            margin = sums.device.joules / sum(read.regime_seconds(sums).values()) * SCRAPE_SECONDS
            found = rows[key]["energy_kwh"] * 3.6e6
            assert found == pytest.approx(sums.device.joules, rel=0.03, abs=1.1 * margin), key


def test_dcgm_counts_only_where_the_exporter_does_not(report):
    assert rows_of(report)["ml", "seen-by-dcgm"]["gpu_hours"] == pytest.approx(SECONDS / 3600)
    assert report["gpu_hours"] == pytest.approx(9 * SECONDS / 3600, rel=0.01)
