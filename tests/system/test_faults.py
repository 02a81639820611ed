from structlog.testing import capture_logs

from gpu_regime.system.faults import FaultLog


def test_a_fault_is_logged_when_it_begins_changes_and_ends():
    faults = FaultLog("engine")
    with capture_logs() as logged:
        for fault in (None, "refused", "refused", "slow", "slow", None, None):
            faults.report("chat", fault)
    assert [(each["event"], each.get("cause")) for each in logged] == [
        ("engine failing", "refused"),
        ("engine failing", "slow"),
        ("engine recovered", None),
    ]


def test_what_has_gone_is_forgotten_without_being_called_recovered():
    faults = FaultLog("engine")
    with capture_logs() as logged:
        for now in ({"chat": "refused"}, {}, {"chat": "refused"}):
            faults.report_all(now)
    assert [each["event"] for each in logged] == ["engine failing", "engine failing"]
