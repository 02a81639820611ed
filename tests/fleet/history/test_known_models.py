"""A recording that describes its models gets the status page's gains in its report."""

import json

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.collectors.engines.tips import advice_and_gains
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.settings import Settings
from gpu_regime.files.recording.format import TickEncoder, header_line
from tests.support.demo import demo_observations, last_report


def test_the_gains_are_the_status_pages_and_lead_the_advice(tmp_path):
    ticks, writer = demo_observations(60), TickEncoder()
    path, page = tmp_path / "demo.jsonl", tmp_path / "report.html"
    path.write_bytes(b"".join([header_line(Settings()), *map(writer.line, ticks)]))
    live = {
        owner_of(gpu).workload: advice_and_gains(gpu)[1] for gpu in last_report(ticks).snapshot.gpus
    }
    rows = json.loads(CliRunner().invoke(main, ["report", str(path), "--json"]).stdout)["workloads"]
    known = [row for row in rows if row["gains"]]
    assert known
    assert {row["workload"] for row in known} == {name for name, gains in live.items() if gains}
    for row in known:
        expected = {gain.id: gain.speedup for gain in live[row["workload"]]}
        found = {gain["id"]: gain["speedup"] for gain in row["gains"]}
        assert found == pytest.approx(expected, rel=0.15)
    assert any(row["first_step"].startswith(row["gains"][0]["change"]) for row in known)
    assert not any(row["first_step"].startswith("Cut the overhead") for row in known)
    CliRunner().invoke(main, ["report", str(path), "--html", str(page)])
    assert page.read_text().count("Likely speedups") == len(known)
