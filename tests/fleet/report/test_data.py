import csv
import json

import pytest

from gpu_regime.fleet.report.data import as_csv, json_pieces
from tests.support.fleet_reports import demo_report, with_text


def test_the_json_has_its_promised_keys_and_adds_up():
    document = json.loads("".join(json_pieces(demo_report())))
    rows = document["workloads"]
    promised = {"namespace", "workload", "gpu_hours", "regime", "hours", "reclaimable_gpu_hours"}
    assert all(row.keys() >= promised | {"decode_dram_active_ratio"} for row in rows)
    assert all(sum(row["hours"].values()) == pytest.approx(row["gpu_hours"]) for row in rows)
    whole = document["unallocated_gpu_hours"] + sum(row["gpu_hours"] for row in rows)
    assert whole == pytest.approx(48 * 48)
    plotted = (sum(p["hours"].values()) + p["unallocated_gpu_hours"] for p in document["periods"])
    assert sum(plotted) == pytest.approx(whole)
    assert document["cost"] is None
    assert document["hours"]["unknown"] == 0
    assert "assessments" not in rows[0]
    assert next(row for row in rows if row["workload"] == "translator")["capacity"].keys() >= {
        *("token_time_target_seconds", "requests_per_second", "requests_per_second_range"),
        *("limit", "replicas_needed_at_peak", "spare_gpu_hours"),
    }


@pytest.mark.parametrize(
    "name",
    ["reclaimable_gpu_hours", "spare_gpu_hours", "reclaimable_cost", "spare_cost"],
)
def test_each_total_is_the_sum_of_its_workloads_and_of_its_namespaces(name):
    report = demo_report("2")
    for rows in (report.workloads, report.namespaces):
        assert sum(getattr(row, name) or 0 for row in rows) == pytest.approx(getattr(report, name))


def test_the_csv_adds_up_to_the_fleet_and_leaves_absent_values_empty():
    report = demo_report("2")
    rows = list(csv.DictReader(as_csv(report).splitlines()))
    assert sum(float(row["gpu_hours"]) for row in rows) == pytest.approx(report.gpu_hours)
    assert sum(float(row["cost"]) for row in rows) == pytest.approx(2 * report.gpu_hours)
    assert (rows[0]["workload"], rows[0]["token_seconds"]) == ("notebook", "")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(1)", " =1", "\t=1", "\r=1", "a;=1"])
@pytest.mark.parametrize("separator", ",;")
def test_no_cell_can_become_a_formula(text, separator):
    rows = csv.reader(as_csv(with_text(text)).splitlines(), delimiter=separator)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
