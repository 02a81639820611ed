import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.judging.wording import node_summary
from gpu_regime.clock_test.records import ClockTestStatus
from gpu_regime.core.advice.guidance import current_advice
from gpu_regime.core.decode.records import Blindness, DecodeHealth
from gpu_regime.core.gpus import Gpu, NvmlReport
from gpu_regime.core.regime.records import Source
from gpu_regime.core.traffic import Shortage
from gpu_regime.server.node_report import Mode
from gpu_regime.server.notices import gpu_notices, node_notices
from tests.support import reports
from tests.support.queued_node import queueing
from tests.support.reports import with_gpu, with_node


def healthy():
    return replace(reports.demo(20), mode=Mode.LIVE)


def told(report):
    """Each notice as (subject, id, severity)."""
    found = [("node", each) for each in node_notices(report)]
    for gpu in report.snapshot.gpus:
        found += [(gpu.gpu.index, each) for each in gpu_notices(gpu, report)]
    return [(subject, each.id, each.severity) for subject, each in found]


def test_a_healthy_node_has_none_although_one_gpu_is_at_its_power_cap_and_one_waits():
    assert told(healthy()) == []


def test_a_regression_is_a_warning_about_that_gpu_alone():
    assert told(reports.demo()) == [("node", "demo", "info"), (1, "decode_low", "warning")]


def test_a_figure_that_rounds_to_its_threshold_does_not_contradict_itself():
    report = with_gpu(healthy(), 0, decode=DecodeHealth(dram_ratio=0.698))
    [notice] = gpu_notices(report.snapshot.gpus[0], report)
    assert notice.text == "Decode dram% is 69.8%, under its threshold of 70%."


def test_a_low_estimate_is_called_one():
    report = with_gpu(healthy(), 0, decode=DecodeHealth(dram_ratio=0.3, source=Source.NVML))
    [notice] = gpu_notices(report.snapshot.gpus[0], report)
    assert notice.text.startswith("The estimate of decode dram% is 30%")


def test_the_first_thing_to_try_is_a_step_and_not_a_goal():
    [notice] = gpu_notices(reports.demo().snapshot.gpus[1], reports.demo())
    assert notice.action == "Make sure that CUDA graphs are on (no --enforce-eager)."


@pytest.mark.parametrize(
    ("shortage", "name", "step"),
    [
        (Shortage.CAPACITY, "Out of capacity", "Add replicas"),
        (Shortage.BATCH_LIMIT, "At the batch limit", "--max-num-seqs"),
        (Shortage.KV_CACHE, "Out of KV cache", "--gpu-memory-utilization"),
    ],
)
def test_a_queue_is_a_warning_that_names_the_shortage_although_dram_is_high(shortage, name, step):
    report = queueing(shortage)
    [notice] = gpu_notices(report.snapshot.gpus[0], report)
    assert (notice.id, notice.severity) == ("engine_saturated", "warning")
    assert notice.text.startswith(name)
    assert "278 waiting, 8 running, the first token after 38.0 s" in notice.text
    assert step in notice.action


def test_lost_missing_locked_and_unreadable_gpus_are_each_told():
    assert told(reports.troubled()) == [
        ("node", "gpus_missing", "critical"),
        (0, "no_source", "warning"),
        (1, "gpu_down", "critical"),
        (2, "restore_pending", "critical"),
    ]


def test_a_driver_fault_is_told_once_and_planned_work_is_no_fault():
    report = reports.observed(NvmlReport((Gpu("GPU-a", 0), Gpu("GPU-b", 1)), fault="gone"))
    assert told(report) == [("node", "no_driver", "critical")]
    assert told(with_node(report, driver_work="upgrade")) == [("node", "driver_work", "info")]


def test_a_lock_is_told_even_while_no_gpu_is_listed():
    report = with_node(reports.no_driver(), restore_pending=frozenset({"GPU-a"}))
    assert "may have left GPU-a slow" in node_notices(report)[1].text


def test_the_summary_of_locks_tells_a_running_test_from_one_that_is_left_and_from_not_knowing():
    first, second, third = (gpu.key.uuid for gpu in healthy().snapshot.gpus[:3])
    locks = {second: 1485, first: 1485, third: 900}
    status = ClockTestStatus(locked_mhz=locks, restore_pending=frozenset({third}))
    assert node_summary(replace(healthy(), clock_test=status)) == (
        "GPUs 0, 1 are locked at 1485 MHz by a clock test. "
        "GPU 2 may still be locked at 900 MHz by a clock test."
    )
    damaged = replace(healthy(), clock_test=ClockTestStatus(journal_fault="x"))
    assert node_summary(damaged).startswith("Cannot tell")


def test_a_mig_gpu_that_is_locked_is_told_once_and_not_for_each_instance():
    status = ClockTestStatus(restore_pending=frozenset({"GPU-a"}))
    found = told(replace(reports.troubled(), clock_test=status))
    assert found.count((0, "restore_pending", "critical")) == 1


def test_the_worst_comes_first():
    report = replace(
        with_node(reports.demo(20), source_faults={"dcgm": "x"}, unplaced_engines={"e": "y"}),
        reload_successful=False,
        unhealthy="z",
        clock_test=ClockTestStatus(journal_fault="w"),
    )
    assert [each.id for each in node_notices(report)] == [
        "unhealthy", "journal_damaged", "source_down", "engine_unplaced", "reload_failed", "demo"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        (DecodeHealth(stalled=True), [(0, "engine_stalled", "critical")]),
        (DecodeHealth(Blindness.ENGINE_DOWN, "x"), [(0, "decode_unobservable", "warning")]),
        (DecodeHealth(Blindness.NO_DRAM, "x"), [(0, "decode_unobservable", "warning")]),
        (DecodeHealth(Blindness.NO_ENGINE, "x"), []),
        (DecodeHealth(dram_ratio=0.7), []),
    ],
)
def test_decode_that_should_be_judged_and_is_not_needs_attention(decode, expected):
    assert told(with_gpu(healthy(), 0, decode=decode)) == expected


@pytest.mark.parametrize(
    ("mask", "limit_watts", "throttled"),
    [(0x40, 700, True), (0x4, 700, False), (0x4, 400, True), (0x0, 400, False)],
)
def test_heat_or_a_lowered_power_limit_comes_before_all_other_advice(mask, limit_watts, throttled):
    sample = replace(healthy().snapshot.gpus[3].sample, throttle_mask=mask, sm_clock_mhz=1200)
    sample = replace(sample, power_limit_watts=limit_watts, default_power_limit_watts=700)
    report = with_gpu(healthy(), 3, sample=sample)
    assert told(report) == [(3, "throttled", "warning")] * throttled
    assert (current_advice(report.snapshot.gpus[3]).id == "throttled") is throttled
