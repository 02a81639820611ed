"""The page for a revision against its baseline, and the warning for a replica against its siblings.

Both apply one table (deploy/rules/table.py) to each replica. A revision is as slow as its median
replica, so one bad node pages nobody.
"""

from msgspec.structs import astuple, replace

from deploy.rules import table, wording
from deploy.rules.baseline import ANY_MODEL, BASELINES, recent
from deploy.rules.decode import RECENT_THRESHOLD, THRESHOLD
from deploy.rules.replicas import (
    BUCKET,
    REPLICA,
    SUMS,
    TOKEN_TIME,
    enough_decode,
    figure_by,
    parts,
)
from deploy.rules.spec import DAY, JUDGED, WINDOW, Alert, Record, last, minutes, one_per
from gpu_regime.core.slowdown import ALIKE_RATIO, MEANINGS, SLOWER_RATIO, Figures

# Of the last ten, or of the last sixty where traffic comes and goes. A cold start is over sooner.
_LEAST_MINUTES = 8
_LEAST_MINUTES_TO_CLEAR = 3
_TIMES = '{{ $value | printf "%.2f" }} times'


def _slowdown(against: str, ratios: Figures[Record]) -> tuple[Record, ...]:
    """The table's steps. The last is the slowdown."""

    def step(name: str, why: str, expr: str) -> Record:
        return Record(f"replica:gpu_regime_decode_{name}:{against}", why, expr)

    load = step("load", "The greater of the batch's and its cached tokens'.", table.load(ratios))
    explained = step(
        "explained",
        "Load explains a longer step, at most in proportion. Where contexts are not known and "
        "dram% has held, any longer step may be load.",
        table.explained(ratios, load),
    )
    queued = step(
        "queued",
        "Time per token, where a larger batch makes no more tokens: the queue made that batch.",
        table.queued(ratios, load),
    )
    why = "Time per token, less what load explains."
    return load, explained, queued, step("slowdown", why, table.combined(ratios, queued, explained))


def _decided(name: str, slowdown: Record, token_time: Record, ended: str) -> Record:
    def sustained(within: str) -> str:
        return f"""quantile_over_time(0.25, {slowdown}[{within}]) > {SLOWER_RATIO}
            and {minutes(slowdown, within)} >= {_LEAST_MINUTES}"""

    return Record(
        name,
        "The slowdown, once it has held for three quarters of the time. It is 0 when time per "
        "token is back to normal or the GPUs have gone, and has no sample in between.",
        f"""0 * ({ended})
            or (0 * (quantile_over_time(0.5, {token_time}[10m]) < {ALIKE_RATIO})
                and {minutes(token_time, "10m")} >= {_LEAST_MINUTES_TO_CLEAR})
            or ({slowdown} > {SLOWER_RATIO} and ({sustained("10m")} or {sustained("1h")}))""",
    )


def _ended(series: Record) -> str:
    return f"{last(series, '15m')} unless {last(series, WINDOW)}"


_BATCHES = recent(BASELINES.batch)
_UNDER_ALL = Record(
    "bucket:gpu_regime_decode_batch:under_baselines",
    "Buckets in use whose batch is smaller than any in the workload's baseline.",
    f"""group by ({BUCKET}) ({figure_by(BUCKET, "batch")}
        < on ({ANY_MODEL}) group_left () min by ({ANY_MODEL}) ({_BATCHES}))""",
)


def _usual(figure: str) -> Record:
    in_use = f"group by ({BUCKET}) ({SUMS['seconds']})"
    baseline = recent(getattr(BASELINES, figure))

    def stand_in(rank: str) -> str:
        chosen = f"({baseline} and {one_per(ANY_MODEL, rank)})"
        return f"on ({ANY_MODEL}) group_left () {chosen}"

    return Record(
        f"bucket:gpu_regime_decode_{figure}:usual",
        "Its baseline, for each bucket in use. A bucket or a model that has none takes that of "
        "the workload's smallest batch if it is under it, and else that of the largest.",
        f"""{in_use} * {baseline} or {_UNDER_ALL} * {stand_in(f"1 / {_BATCHES}")}
            or {in_use} * {stand_in(_BATCHES)}""",
    )


_USUAL = table.each_figure(_usual)


def _expected(labels: str, figure: str) -> str:
    usual = getattr(_USUAL, figure)
    return f"sum by ({labels}) ({parts(figure)[1]} * on ({BUCKET}) group_left () {usual})"


def _over_baseline(figure: str) -> Record:
    actual = f"{parts(figure)[0]} and on ({BUCKET}) {getattr(_USUAL, figure)}"
    return Record(
        f"replica:gpu_regime_decode_{figure}:over_baseline",
        "Each bucket is held to its own baseline, so a shift of traffic between them is no change.",
        f"sum by ({REPLICA}) ({actual}) / {_expected(REPLICA, figure)}",
    )


def _median(expr: object) -> str:
    return f"quantile by ({JUDGED}) (0.5, {expr})"


def _of_revision(replica: Record) -> Record:
    name = replica.name.replace("replica:", "revision:")
    return Record(name, "The median replica's.", f"{_median(replica)} and {enough_decode(JUDGED)}")


_CHANGES = table.each_figure(_over_baseline)
_WITHOUT_DRIFT = Record(
    "replica:gpu_regime_decode_token_time_without_drift:over_baseline",
    "Speculation's acceptance moves with the text. A fall too small to page by itself is traffic.",
    table.without_drift(_CHANGES),
)
_STEPS = _slowdown("over_baseline", replace(_CHANGES, token_time=_WITHOUT_DRIFT))
SLOWDOWN = _of_revision(_STEPS[-1])
_MEDIANS = table.each_figure(lambda figure: _of_revision(getattr(_CHANGES, figure)))
TOKEN_TIME_CHANGE = _MEDIANS.token_time
USUAL_TOKEN_TIME = Record(
    "revision:gpu_regime_decode_token_time_baseline:seconds",
    "The baseline's time per token, for the buckets that the revision is in.",
    f"{_expected(JUDGED, 'token_time')} / sum by ({JUDGED}) ({SUMS['tokens']})",
)
_ROW = Record(
    "revision:gpu_regime_decode_slowdown:row",
    "Why it is slower: " + ", ".join(f"{n} {row}" for row, n in table.ROW_NUMBERS.items()) + ".",
    f"({table.row(_MEDIANS)}) and {SLOWDOWN} > {SLOWER_RATIO}",
)
_DECIDED = _decided(
    "revision:gpu_regime_decode_slowdown:decided", SLOWDOWN, TOKEN_TIME_CHANGE, _ended(THRESHOLD)
)
IS_SLOWER = f"{last(_DECIDED, DAY)} > 0"
SLOWER = Alert(
    "GpuDecodeSlower",
    "critical",
    "0m",
    # A ruler that was down when the revision ended has not recorded that 0.
    f"{IS_SLOWER} and {RECENT_THRESHOLD}",
    f"Decode of {wording.WORKLOAD_NAME} is slower",
    f"At like load, a token of {wording.WORKLOAD_IN_FULL} takes {_TIMES} as long as in the "
    "workload's baseline (its decode of the day before, or of its first hour). It takes "
    + wording.figure(TOKEN_TIME, JUDGED, "humanizeDuration")
    + ", against "
    + wording.figure(USUAL_TOKEN_TIME, JUDGED, "humanizeDuration")
    + ". "
    + wording.choice(
        _ROW, JUDGED, {n: f"The cause is {MEANINGS[row]}. " for row, n in table.ROW_NUMBERS.items()}
    )
    + "If this revision is new, roll it back.",
)


def _over_siblings(figure: str) -> Record:
    own = f"({figure_by(REPLICA, figure)})"
    return Record(
        f"replica:gpu_regime_decode_{figure}:over_siblings",
        "Over the median of the revision's replicas.",
        f"{own} / on ({JUDGED}) group_left () {_median(own)}",
    )


_DIFFERENCES = table.each_figure(_over_siblings)
_SIBLING_STEPS = _slowdown("over_siblings", _DIFFERENCES)
SIBLING_SLOWDOWN = _SIBLING_STEPS[-1]
_REPLICA_DECIDED = _decided(
    "replica:gpu_regime_decode_slowdown:decided",
    SIBLING_SLOWDOWN,
    _DIFFERENCES.token_time,
    _ended(SIBLING_SLOWDOWN),
)
_REPLICA_NAME = "{{ with $labels.workload_pod }}{{ . }}{{ else }}the engine{{ end }}"
REPLICA_SLOW = Alert(
    "GpuReplicaSlow",
    "warning",
    "0m",
    f"{last(_REPLICA_DECIDED, '1h')} > 0",
    f"A replica of {wording.WORKLOAD_NAME} on {wording.NODE_NAME} is slow",
    f"At like load, a token of {_REPLICA_NAME} on {wording.NODE_NAME} takes {_TIMES} as long as "
    f"on the median replica of {wording.WORKLOAD_IN_FULL}. Run gpu-regime status on that node, "
    "and look for throttling or a neighbour that takes the CPU.",
)

CHANGE_RULES = (_UNDER_ALL, *astuple(_USUAL), *astuple(_CHANGES), _WITHOUT_DRIFT, *_STEPS)
RULES = (SLOWDOWN, *astuple(_MEDIANS), USUAL_TOKEN_TIME, _ROW, _DECIDED, SLOWER)
SIBLING_RULES = (*astuple(_DIFFERENCES), *_SIBLING_STEPS, _REPLICA_DECIDED, REPLICA_SLOW)
