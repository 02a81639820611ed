"""Hardware, clocks and the exporter itself. These alerts name the node, never the pod."""

from deploy.rules import wording
from deploy.rules.gpus import OWNER
from deploy.rules.spec import (
    NODE,
    RATE,
    SCOPE,
    WINDOW,
    Alert,
    Record,
    remembered,
    while_firing,
    with_node,
)

# A driver build and a reboot fit in this. An exporter that stays away for longer is down.
_LONGEST_DRIVER_WORK = "2h"
# Shares of time. A passing touch of the thermal limit costs little and is common in dense racks.
_THROTTLED_RATIO = 0.1
_STILL_THROTTLED_RATIO = 0.02
# The least `for` whose state Prometheus restores when it restarts (--rules.alert.for-grace-period).
# With less, a restart would report the page as resolved.
_OUTLIVES_RESTART = "10m"
# Operators record this themselves, for a node that has gone for good.
RETIRED_BY_OPERATOR = "gpu_regime_node_retired"

_NAME = wording.NODE_NAME
_WORKLOADS = wording.workloads_on_node(OWNER.name)


def _by_node(expr: str, more: str = "") -> str:
    """The greatest, since an old and a new pod may both report for a moment."""
    return f"max by ({NODE}{more}) ({with_node(expr)})"


def _gpus(expr: str) -> str:
    return f"sum by ({NODE}) ({_by_node(expr, ', uuid')})"


_TARGET = "instance:gpu_regime_exporter:up"
_KNOWN = f"(gpu_regime_build_info or {remembered(_TARGET)})"
TARGET_UP = Record(
    _TARGET,
    "Targets in a job named for us, or that have answered as this exporter.",
    _by_node(
        f'up{{job=~".*gpu-regime.*"}} or (up and on ({SCOPE}, instance) {_KNOWN})', ", instance"
    ),
)
RELEASED = Record(
    "node:gpu_regime_nvml_released:max",
    "1 during planned driver work.",
    _by_node("gpu_regime_nvml_released"),
)
_UNLESS_PLANNED = f"unless on ({NODE}) last_over_time({RELEASED}[{_LONGEST_DRIVER_WORK}]) == 1"

DELETED = Record(
    "node:gpu_regime_node_deleted:info",
    "Nodes that kube-state-metrics knew and, while it is running, knows no more.",
    f"""group by (cluster, node) ({remembered("kube_node_info")})
        unless on (cluster, node) kube_node_info and on (cluster) kube_node_info""",
)


_GONE = f"{DELETED} or {RETIRED_BY_OPERATOR}"


def _latch(name: str, why: str, evidence: str, suspected: str = "", unfounded: str = "") -> Record:
    """A fault stands until there is new evidence. It ends on a 0, or memory would revive it."""
    fault = " or ".join(filter(None, (suspected, f"{remembered(name)} > 0")))
    # Any job may vouch for the node, or a fault would stand for ever under a job's old name.
    ended = f"0 * ({fault}) and on (cluster, node) ({_GONE} or ({evidence}) == 0)"
    return Record(
        name,
        f"{why} With no word from the node, a fault stands until the node is deleted or retired.",
        " or ".join(filter(None, (evidence, unfounded, f"({ended})", fault))),
    )


_MISSING = "node:gpu_regime_gpus_missing:count"
_LISTED = f"count by ({NODE}) ({_by_node('gpu_regime_gpu_up', ', uuid')})"
_EXPECTED = f"({_by_node('gpu_regime_gpus_expected')} or {_LISTED})"
_ANSWERING = f"({_gpus('gpu_regime_gpu_up')} or 0 * {_EXPECTED})"
_HAD = "node:gpu_regime_gpus_had:count"
# A card that is gone from the bus after a reboot is no longer expected, which is no cure. Counting
# those that answered, and not those expected, lets a mistaken gpus_expected be put right.
HAD = Record(
    _HAD,
    "The most GPUs that have answered, up to the number expected. It stands while one is lost.",
    f"""({remembered(_HAD)} and {remembered(_MISSING)} > 0 unless on (cluster, node) ({_GONE}))
        or ({remembered(_HAD)} > {_ANSWERING} or {_ANSWERING}) < {_EXPECTED} or {_EXPECTED}""",
)
MISSING = _latch(
    _MISSING,
    "GPUs expected, less GPUs answering.",
    f"clamp_min(({HAD} > {_EXPECTED} or {_EXPECTED}) - {_ANSWERING}, 0)",
    # A node that is shutting down can lose its GPUs just before its exporter.
    unfounded=f"(min_over_time({_MISSING}[{RATE}]) == 0 and {_MISSING} > 0)",
)
LOST = Alert(
    "GpuLost",
    "critical",
    _OUTLIVES_RESTART,
    f"{MISSING} > 0 {_UNLESS_PLANNED}",
    f"{_NAME} has lost a GPU",
    f"{{{{ $value }}}} GPU(s) on {_NAME} do not answer. {_WORKLOADS} "
    "Cordon the node, and look for Xid errors in its kernel log.",
)

_DAMAGED = _by_node("gpu_regime_perturbation_journal_damaged")
_PENDING = _gpus("gpu_regime_perturbation_restore_pending")
_CUT_OFF = _by_node('gpu_regime_source_up{source="apiserver"} == 0')
# Twice the time for which Prometheus may go on showing a vanished target's last sample.
_LATELY = "last_over_time(gpu_regime_%s[10m])"
_SAMPLED = _LATELY % "last_sample_timestamp_seconds"
# Only the node's last exporter counts: a successor has already answered for those before it.
_SUCCEEDED = f"{with_node(_SAMPLED)} < on ({NODE}) group_left () {_by_node(_SAMPLED)}"
_LAST_SEEN_IN_TEST = _gpus(
    f"{_LATELY % 'perturbation_active'} unless on ({SCOPE}, instance) {_SUCCEEDED}"
)
# A pod with no journal learns of a lock from the API server, so without that its 0 is no evidence.
UNRESTORED = _latch(
    "node:gpu_regime_clocks_unrestored:count",
    "GPUs with a lock that outlived its test, or last seen in a test.",
    f"{_PENDING} > 0 or {_DAMAGED} > 0 or ({_PENDING} unless {_CUT_OFF})",
    suspected=f"({_LAST_SEEN_IN_TEST} > 0 unless {_PENDING})",
)
NOT_RESTORED = Alert(
    "GpuClocksNotRestored",
    "critical",
    _OUTLIVES_RESTART,
    f"{UNRESTORED} > 0",
    f"A clock test may have left GPUs on {_NAME} slow",
    f"At least {{{{ $value }}}} GPU(s) on {_NAME} may still be locked to a low clock: a restore "
    f"failed, the journal is damaged, or the exporter vanished in mid-test. {_WORKLOADS} "
    "Run gpu-regime restore-clocks on the node.",
)

THROTTLED_SHARE = Record(
    "node:gpu_regime_throttled_seconds:max_rate5m",
    "The worst GPU's share of time throttled. Busy GPUs sit at their power cap by design.",
    _by_node(
        f'rate(gpu_regime_throttled_seconds_total{{reason!="power_cap"}}[{WINDOW}]) > 0', ", reason"
    ),
)
_STILL_THROTTLED = f"{THROTTLED_SHARE} > {_STILL_THROTTLED_RATIO}"
THROTTLED = Alert(
    "GpuThrottled",
    "warning",
    "15m",
    f"""{THROTTLED_SHARE} > {_THROTTLED_RATIO}
        or {while_firing("GpuThrottled", f"{NODE}, reason", _STILL_THROTTLED)}""",
    f"A GPU on {_NAME} is throttled",
    f"A GPU on {_NAME} is held below its clocks ({{{{ $labels.reason }}}}) for {wording.PERCENT} "
    f"of the time. {_WORKLOADS} Check cooling and power before tuning anything.",
)

_UP = f"max by ({NODE}) ({TARGET_UP})"
DOWN = Alert(
    "GpuRegimeExporterDown",
    "warning",
    "10m",
    f"{_UP} == 0 {_UNLESS_PLANNED}",
    f"The exporter on {_NAME} is down",
    f"Prometheus cannot scrape gpu-regime on {_NAME} (up is {{{{ $value }}}}), so its GPUs are "
    f"unwatched. {_WORKLOADS} Read the target's error in Prometheus, then the exporter's log.",
)
# By change and not by age, so that a node whose wall clock is wrong is judged like any other.
_SAMPLES = _by_node(f"changes(gpu_regime_last_sample_timestamp_seconds[{RATE}])")
STALE = Alert(
    "GpuRegimeExporterStale",
    "warning",
    "10m",
    f"""({_SAMPLES} or 0 * {_UP}) == 0 and {_UP} == 1
        unless {MISSING} > 0 {_UNLESS_PLANNED}""",
    f"The exporter on {_NAME} reads no GPU",
    f"gpu-regime on {_NAME} answers scrapes, with {{{{ $value }}}} new GPU samples. {_WORKLOADS} "
    "Run gpu-regime doctor there.",
)


def _zero(selector: str, more: str = "") -> str:
    return f"{_by_node(f'last_over_time({selector}[{WINDOW}])', more)} == 0"


SOURCE_DOWN = Alert(
    "GpuRegimeSourceDown",
    "warning",
    "15m",
    f"""{_zero('gpu_regime_source_up{source!="nvml"}', ", source")} {_UNLESS_PLANNED}""",
    f"The exporter on {_NAME} cannot read {{{{ $labels.source }}}}",
    f"gpu-regime on {_NAME} cannot read {{{{ $labels.source }}}} (source_up is {{{{ $value }}}}), "
    f"so it works from weaker evidence or may miss new pods. {_WORKLOADS} Its log has the cause.",
)
RELOAD_FAILED = Alert(
    "GpuRegimeConfigReloadFailed",
    "warning",
    "10m",
    _zero("gpu_regime_config_last_reload_successful"),
    f"The exporter on {_NAME} refuses its config",
    f"gpu-regime on {_NAME} runs on older settings (config_last_reload_successful is "
    f"{{{{ $value }}}}), and would not survive a restart. {_WORKLOADS} "
    "Run gpu-regime check-config on the file.",
)

RULES = (
    *(TARGET_UP, RELEASED, DELETED),
    *(HAD, MISSING, LOST, UNRESTORED, NOT_RESTORED, THROTTLED_SHARE, THROTTLED),
    *(DOWN, STALE, SOURCE_DOWN, RELOAD_FAILED),
)
