import pytest

from tests.support.rule_cases import GONE, SERVING, Case, node

LOST, CLOCKS, THROTTLED = "GpuLost", "GpuClocksNotRestored", "GpuThrottled"
DOWN, STALE = "GpuRegimeExporterDown", "GpuRegimeExporterStale"
SOURCE, RELOAD = "GpuRegimeSourceDown", "GpuRegimeConfigReloadFailed"

SOUND = node(SERVING, SERVING)
ONE_LOST = node(SERVING, SERVING.but(up=False))
IN_TEST = node(SERVING.but(in_test=True), SERVING)
UNRESTORED = node(SERVING.but(unrestored=True), SERVING)
RELEASED = node(*[SERVING.but(up=False)] * 2, released=True, sampling=False)
MIG = node(SERVING.but(mig=(0, 1, "3g.40gb")), SERVING.but(mig=(0, 2, "3g.40gb")))
THERE = "Recent workloads there: prod/chat."

# For each alert: what sets it off, its duration, its own labels and its text.
FAULTS = {
    LOST: (
        ONE_LOST,
        10,
        {"severity": "critical"},
        "a has lost a GPU",
        (
            "1 GPU(s) on a do not answer. Cordon the node, and look for Xid errors in its kernel "
            f"log. {THERE}"
        ),
    ),
    CLOCKS: (
        UNRESTORED,
        10,
        {"severity": "critical"},
        "A clock test may have left GPUs on a slow",
        (
            "At least 1 GPU(s) on a may still be locked to a low clock: a restore failed, the "
            "journal is damaged, or the exporter vanished in mid-test. Run gpu-regime "
            f"restore-clocks on the node. {THERE}"
        ),
    ),
    THROTTLED: (
        node(SERVING, SERVING.but(throttled=("thermal", 0.5))),
        15,
        {"reason": "thermal"},
        "A GPU on a is throttled",
        (
            "A GPU on a is held below its clocks (thermal) for 50% of the time. Check cooling "
            f"and power before tuning anything. {THERE}"
        ),
    ),
    DOWN: (
        SOUND.but(answers=False),
        10,
        {},
        "The exporter on a is down",
        (
            "Prometheus cannot scrape gpu-regime on a, so its GPUs are unwatched. Read the "
            f"target's error in Prometheus, then the exporter's log. {THERE}"
        ),
    ),
    STALE: (
        SOUND.but(sampling=False),
        10,
        {},
        "The exporter on a reads no GPU",
        "gpu-regime on a answers scrapes, and has no new GPU samples. Run gpu-regime doctor there.",
    ),
    SOURCE: (
        SOUND.but(source_down="kubelet"),
        15,
        {"source": "kubelet"},
        "The exporter on a cannot read kubelet",
        (
            "gpu-regime on a cannot read kubelet, so it works from weaker evidence or may miss "
            "new pods. Read its log, which has the cause."
        ),
    ),
    RELOAD: (
        SOUND.but(reloaded=False),
        10,
        {},
        "The exporter on a refuses its config",
        (
            "gpu-regime on a runs on older settings, and would not survive a restart. Run "
            "gpu-regime check-config on the file."
        ),
    ),
}


@pytest.mark.parametrize("alert", FAULTS)
def test_it_fires_with_its_text_and_clears(alert, tmp_path):
    fault, minutes, labels, summary, description = FAULTS[alert]
    case = Case({"a": {0: SOUND, 2: fault, minutes + 7: SOUND}})
    case.silent(alert, until=minutes + 1)
    labels = {"job": "gpu-regime", "node": "a", "severity": "warning"} | labels
    case.reads(alert, minutes + 6, labels, summary, description)
    case.silent(alert, since=minutes + 13, until=minutes + 14)
    case.run(tmp_path)


def test_restarts_gaps_mig_tests_and_a_power_cap_set_off_nothing(tmp_path):
    def troubled(usual):
        return {
            0: usual,
            3: usual.but(process=2),
            6: usual.but(answers=False),
            9: node(process=3, expected=2, pod=usual.pod),
            10: usual.but(process=3),
            14: GONE,
            16: usual.but(pod=usual.pod and 2, process=4),
        }

    capped = node(SERVING.but(workload="(shared)", throttled=("power_cap", 1.0)))
    limited = node(*(SERVING.but(throttled=(each, 1.0)) for each in ("board_limit", "reliability")))
    case = Case(
        {
            "limited": {0: limited},
            "whole": troubled(SOUND),
            "mig": troubled(MIG),
            "capped": troubled(capped),
            "static": troubled(SOUND.but(pod=None)),
            "tested": {0: SOUND, 2: IN_TEST, 17: SOUND, 18: GONE},
            "scaled-down": {0: SOUND, 5: node(*[SERVING.but(up=False)] * 2), 6: GONE},
        }
    )
    for alert in FAULTS:
        case.silent(alert, until=35)
    case.run(tmp_path)


@pytest.mark.parametrize("alert", [LOST, CLOCKS, THROTTLED, SOURCE, RELOAD])
def test_one_alert_runs_on_through_missed_scrapes_and_a_new_pod(alert, tmp_path):
    fault, minutes, *_ = FAULTS[alert]
    at = minutes + 4
    timeline = {0: fault, at: fault.but(answers=False), at + 2: fault, at + 6: GONE}
    timeline[at + 8] = fault.but(pod=2, process=2)
    case = Case({"a": timeline, "b": {0: fault.but(pod=None)}})
    case.firing(alert, at - 1, at + 14, node="a")
    case.firing(alert, at - 1, at + 14, node="b:10940")
    case.run(tmp_path)


@pytest.mark.parametrize(("alert", "fault"), [(LOST, ONE_LOST), (CLOCKS, UNRESTORED)])
def test_a_page_outlives_its_exporter_by_a_day_and_clears_only_on_evidence(alert, fault, tmp_path):
    starting = node(pod=2, expected=None)
    case = Case(
        {"a": {0: fault, 20: GONE, 1460: starting, 1480: SOUND.but(pod=2)}}, every_minutes=4
    )
    case.firing(alert, 16, 1476)
    case.silent(alert, since=1480, until=1500)
    case.run(tmp_path)


def test_with_no_word_from_a_node_its_alerts_stand_for_seven_days(tmp_path):
    static = SOUND.but(pod=None)
    nodes = {"a": {0: ONE_LOST, 20: GONE}, "b": {0: UNRESTORED, 20: GONE}}
    nodes["c"] = {0: static, 20: static.but(answers=False)}
    case, week = Case(nodes, every_minutes=2), 7 * 1440
    for alert in (LOST, CLOCKS, DOWN):
        case.firing(alert, 40, week)
        case.silent(alert, since=week + 90, until=week + 100)
    case.run(tmp_path, "vmalert")


def test_a_gpu_that_a_restarted_exporter_no_longer_lists_is_lost(tmp_path):
    parent_down = node(*(gpu.but(up=False) for gpu in MIG.gpus))
    case = Case(
        {
            "a": {0: ONE_LOST, 13: node(SERVING, pod=2, expected=2)},
            "no-driver": {0: node(expected=8)},
            "mig": {0: parent_down},
        }
    )
    case.firing(LOST, 11, 15, count=3)
    case.expect('max(node:gpu_regime_gpus_missing:count{node="mig"})', 15, 1)
    case.silent(STALE, until=15)
    case.run(tmp_path)


def test_a_reboot_that_hides_the_lost_card_is_no_cure_but_a_corrected_setting_is(tmp_path):
    hidden = {0: SOUND, 2: ONE_LOST, 10: GONE, 15: node(SERVING, pod=2)}
    case = Case(
        {
            "hidden": hidden,
            "accepted": hidden,
            "replaced": hidden | {20: SOUND.but(pod=3)},
            "typo": {0: SOUND, 2: SOUND.but(expected=20), 20: SOUND},
            "shrunk": {0: SOUND, 10: GONE, 15: node(pod=2, expected=1), 16: node(SERVING, pod=2)},
        },
        {'gpu_regime_node_retired{node="accepted"}': {20: 1, 22: GONE}},
    )
    case.firing(LOST, 13, 19, count=4)
    case.firing(LOST, 20, 30)
    case.firing(LOST, 20, 30, node="hidden")
    case.run(tmp_path)


def test_an_exporter_that_vanishes_in_mid_test_pages_until_a_successor_can_vouch(tmp_path):
    cut_off = SOUND.but(pod=2, source_down="apiserver")
    case = Case(
        {
            "evicted": {0: SOUND, 2: IN_TEST, 3: GONE, 20: cut_off, 30: SOUND.but(pod=2)},
            "crashed": {0: IN_TEST.but(pod=None), 3: SOUND.but(pod=None, answers=False)},
            "damaged": {0: SOUND.but(journal_damaged=True)},
            "recovered": {0: IN_TEST, 3: GONE, 5: SOUND.but(pod=2)},
            "recovered_then_removed": {0: IN_TEST, 3: SOUND.but(pod=2), 6: GONE},
            "aborted": {0: IN_TEST, 3: SOUND.but(source_down="apiserver")},
        }
    )
    case.firing(CLOCKS, 14, 29, count=3)
    case.firing(CLOCKS, 14, 29, node="evicted")
    case.silent(CLOCKS, since=30, until=35, node="evicted")
    case.firing(CLOCKS, 14, 35, node="crashed:10940")
    case.firing(CLOCKS, 14, 35, node="damaged")
    case.run(tmp_path)


@pytest.mark.parametrize(("alert", "fault"), [(LOST, ONE_LOST), (CLOCKS, IN_TEST)])
def test_a_page_ends_for_good_when_its_node_is_deleted_or_retired(alert, fault, tmp_path):
    names = ("deleted", "retired", "listed", "unlisted")
    nodes = {name: {0: fault, 5: GONE} for name in names}
    nodes["unwatched"] = {0: fault.but(labels=(("cluster", "b"),)), 5: GONE}
    others = {
        'kube_node_info{node="deleted"}': {0: 1, 18: GONE},
        'kube_node_info{node="listed"}': {0: 1},
        'kube_node_info{cluster="b",node="unwatched"}': {
            0: 1,
            18: GONE,
        },  # kube-state-metrics goes down
        'gpu_regime_node_retired{node="retired"}': {18: 1, 22: GONE},
    }
    case = Case(nodes, others)
    case.firing(alert, 16, 17, count=5)
    case.firing(alert, 18, 30, count=3)
    case.silent(alert, since=18, until=30, node="deleted")
    case.silent(alert, since=18, until=30, node="retired")
    case.run(tmp_path)


def test_planned_driver_work_silences_lost_and_down_but_not_for_ever(tmp_path):
    rebooting = RELEASED.but(answers=False)
    case = Case(
        {
            "upgraded": {0: SOUND, 2: RELEASED, 20: rebooting, 40: SOUND},
            "stuck": {0: SOUND, 2: RELEASED, 6: rebooting},
            "broken": {0: SOUND, 2: RELEASED, 20: ONE_LOST},
        },
        every_minutes=2,
    )
    for alert in (LOST, DOWN, STALE):
        case.silent(alert, until=140, node="upgraded")
        case.silent(alert, until=124, node="stuck")
    case.firing(DOWN, 138, 140, node="stuck")
    case.silent(LOST, until=28, node="broken")
    case.firing(LOST, 30, 40, node="broken")
    case.run(tmp_path)


def test_throttling_that_eases_holds_the_alert_and_would_not_have_set_it_off(tmp_path):
    mild = node(SERVING.but(throttled=("thermal", 0.05)))
    case = Case({"was-hot": {0: FAULTS[THROTTLED][0], 20: mild}, "warm": {0: mild}})
    case.firing(THROTTLED, 20, 30, node="was-hot")
    case.silent(THROTTLED, until=30, node="warm")
    case.run(tmp_path)


def test_down_knows_our_targets_from_other_exporters(tmp_path):
    static = SOUND.but(pod=None)
    other = static.but(answers=False, labels=(("job", "node-exporter"),))
    case = Case(
        {
            "static": {0: static, 2: static.but(answers=False)},
            "never-up": {0: SOUND.but(answers=False), 6: SOUND.but(answers=False, pod=2)},
            "other": {0: other},
            "no-gpus": {0: node(expected=None)},
        }
    )
    case.firing(DOWN, 13, 20, count=2)
    case.firing(DOWN, 13, 20, node="static:10940")
    case.firing(DOWN, 13, 20, node="never-up")
    case.firing(STALE, 13, 20, node="no-gpus")
    case.run(tmp_path)


def test_a_gpu_is_lost_also_when_relabelling_drops_the_number_expected(tmp_path):
    case = Case({"a": {0: ONE_LOST.but(dropped="gpus_expected")}})
    case.firing(LOST, 11, 12)
    case.run(tmp_path)


@pytest.mark.parametrize(("alert", "fault"), [(LOST, ONE_LOST), (CLOCKS, IN_TEST)])
def test_a_renamed_job_neither_ends_a_page_nor_leaves_it_for_ever(alert, fault, tmp_path):
    renamed = {"labels": (("job", "watch/gpu-regime"),)}
    still = node(SERVING.but(up=False, unrestored=True), SERVING, **renamed)
    case = Case({"a": {0: fault, 4: GONE, 16: still, 20: SOUND.but(**renamed)}})
    case.firing(alert, 15, 19, job="gpu-regime")
    case.silent(alert, since=20, until=32)
    case.run(tmp_path)
