"""Reports from logs, from the command to Chromium."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.components import GPU_REGIME, recordings

pytestmark = pytest.mark.xdist_group("chromium")


@pytest.fixture
def show(page, tmp_path):
    def go(*logs):
        command = [GPU_REGIME, "report", *logs, "--html", tmp_path / "report.html"]
        subprocess.run(command, check=True, capture_output=True)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    return go


def test_a_snapshot_gives_counts_and_hosts_and_no_hours(show):
    page = show(*sorted(recordings("fleet").glob("fleet-247-*.csv")))
    expect(page.locator(".log .headline")).to_have_text("247 GPUs, 128 idle on 31 hosts")
    expect(page.locator(".hosts li")).to_have_count(31)
    expect(page.locator(".hosts li").first).to_contain_text("8 of 8 idle")
    assert not re.search(r"\d GPU-(hours|minutes|seconds)", page.locator("main").text_content())


def test_each_log_has_its_own_time_and_its_real_gpu_count(show, tmp_path):
    def log(name, start):
        path, stamped = tmp_path / name, start is not None
        rows = [
            f"{f'{start + second}, ' if stamped else ''}{gpu}, 100 %, 90 %\n"
            for second in range(120)
            for gpu in range(2)
        ]
        header = "timestamp, " * stamped + "index, utilization.gpu [%], utilization.memory [%]\n"
        path.write_text(header + "".join(rows))
        return path

    page = show(log("a.csv", 1_700_000_000), log("b.csv", 1_800_000_000), log("<i>.csv", None))
    for name, words in (("a.csv", "2023-11-14"), ("b.csv", "2027-01-15"), ("<i>.csv", "no dates")):
        section = page.locator(".log", has_text=name)
        expect(section).to_contain_text(words)
        expect(section.locator(".y i")).to_have_text(["0", "1", "2"])
        expect(page.locator("article", has_text=name).locator("svg")).to_have_count(1)
    assert not re.search(r"20\d\d-", section.inner_text().partition(".csv")[2])


def test_a_host_in_logs_of_different_days_is_drawn_once_for_each_and_never_across_them(
    show, tmp_path
):
    for start in (1_700_000_000, 1_800_000_000):
        rows = "".join(f"{start + second}, node-1, 0, 100 %, 90 %\n" for second in range(120))
        header = "timestamp, hostname, index, utilization.gpu [%], utilization.memory [%]\n"
        (tmp_path / f"{start}.csv").write_text(header + rows)
    page = show(*tmp_path.glob("*.csv"))
    expect(page.locator(".log svg")).to_have_count(2)
    expect(page.locator("article h1")).to_have_text(["(no owner)/node-1"])
    expect(page.locator("article svg")).to_have_count(0)
    expect(page.locator("article")).to_contain_text("4.0 GPU-minutes")


def test_an_idle_log_is_idle_although_it_works_for_a_moment(show):
    page = show(recordings("telemetry") / "h100_idle_model_loaded.dcgm.csv")
    expect(page.locator(".log .headline")).to_have_text("1 GPU, 1 idle")
    assert "transfers" not in page.locator("main").text_content()


def test_a_snapshot_beside_other_logs_is_given_no_duration_and_no_action(show):
    page = show(*sorted(recordings("fleet").glob("*.csv")))
    expect(page.locator(".actions li")).to_contain_text(["a40x4"])
    expect(page.locator("tr, article").filter(has_text="hgpu")).to_have_count(0)
    (told,) = page.locator(".log").filter(has_text="hgpu").all_text_contents()
    assert "247 GPUs, 128 idle" in told
    assert not re.search(r"\d (s|GPU-\w+)\b", told)


def test_logs_lead_with_their_idle_time_and_a_moments_wait_is_no_action(show):
    names = ("h100_idle_model_loaded.dcgm.csv", "h100_train_125m.dcgm.csv")
    page = show(*(recordings("telemetry") / each for each in names))
    expect(page.locator(".savings .headline")).to_contain_text("no known owner took 2.")
    expect(page.locator(".actions li")).to_have_count(0)
