"""Each workload's own normal, by batch bucket: a median of its past.

A sample enters the baseline 25 hours after it was taken, so a regression is not learnt for at least
that long. A workload's first hour enters at once, so that it has a baseline meanwhile.

A baseline has no revision label, and so outlives a rollout. It does have the threshold label:
changing a workload's threshold is how an operator accepts a new normal.
"""

from deploy.rules import decode
from deploy.rules.replicas import BUCKET, NOT_SHARED, enough_decode, figure_by
from deploy.rules.spec import DAY, HISTORY, SCOPE, Record, last
from deploy.rules.table import FIGURES
from gpu_regime.core.decode.records import UNKNOWN_BATCH
from gpu_regime.core.slowdown import Figures

# Without the model, so that a rollout that renames the model is not a new workload.
ANY_MODEL = f"{SCOPE}, workload_namespace, workload, gpu_model, threshold"
_SAMPLE_MINUTES = 5
_OVER_A_DAY = f"[{DAY}:{_SAMPLE_MINUTES}m]"
# With the rules' own delay, this closes the first hour.
_FIRST_MINUTES = 50
# Five samples, so that the median passes over a warm-up.
_LEAST_MINUTES = 25


def _minutes(expr: str) -> str:
    return f"{_SAMPLE_MINUTES} * count_over_time(({expr}){_OVER_A_DAY})"


def _learn(kind: str, samples: dict[str, str]) -> tuple[list[Record], list[Record]]:
    """The rules that lead to each baseline, and the baselines.

    `samples` gives for each name an expression by bucket, with {} where an offset may go.
    """
    first = next(iter(samples.values()))
    seen = Record(
        f"workload:gpu_regime_{kind}:minutes",
        "Minutes of decode in the last day.",
        _minutes(f"group by ({ANY_MODEL}) ({first.replace('{}', '')})"),
    )
    started = Record(
        f"workload:gpu_regime_{kind}:first_hour_over",
        "Workloads that are past their first hour of decode.",
        f"max_over_time({seen}[{HISTORY}]) >= {_FIRST_MINUTES}",
    )

    def admitted(sample: str) -> str:
        old, new = sample.replace("{}", f" offset {DAY}"), sample.replace("{}", "")
        return f"{old} or {new} unless on ({ANY_MODEL}) {started}"

    counted = Record(
        f"baseline:gpu_regime_{kind}:minutes",
        "Minutes of decode in the baseline: from a day ago, or from the workload's first hour.",
        _minutes(admitted(first)),
    )
    steps, baselines = [seen, started, counted], []
    for name, sample in samples.items():
        median = Record(
            f"median:gpu_regime_decode_{name}",
            "The median over those minutes, once there are enough.",
            f"""quantile_over_time(0.5, ({admitted(sample)}){_OVER_A_DAY})
                and {counted} >= {_LEAST_MINUTES}""",
        )
        steps.append(median)
        why = "The baseline: the last such median, so that it outlasts days with no traffic."
        baselines.append(Record(f"baseline:gpu_regime_decode_{name}", why, last(median, HISTORY)))
    return steps, baselines


def _judged(record: Record) -> str:
    """A GPU with only a declared role has figures that change with its traffic."""
    return f'sum by ({BUCKET}) ({record}{{{NOT_SHARED}, batch!="{UNKNOWN_BATCH}"}}{{}})'


# These read only series that the first release recorded too, so an upgrade keeps its baselines.
_SECONDS = f"({_judged(decode.SECONDS)} >= {decode.ENOUGH_DECODE_GPUS})"
_DRAM_STEPS, (DRAM, STEP) = _learn(
    "decode",
    {
        "dram_active:ratio": f"{_judged(decode.DRAM_SECONDS)} / {_SECONDS}",
        "step:seconds": f"{_SECONDS} / ({_judged(decode.STEPS)} > 0)",
    },
)
_SEEN = Record(
    "baseline:gpu_regime_decode:last_seen_timestamp_seconds",
    "When the workload last decoded in this bucket, within a day and to five minutes.",
    f"max_over_time((time() + 0 * {_SECONDS.replace('{}', '')}){_OVER_A_DAY})",
)

_NAMES = {
    "token_time": "token_time:seconds",
    "step_time": "step_time:seconds",
    "batch": "batch:requests",
    "cached_tokens": "cached:tokens",
}
SAMPLES = tuple(
    Record(
        f"bucket:gpu_regime_decode_{name}",
        "One figure of decode, over all of a workload's revisions.",
        f"{figure_by(BUCKET, figure)} and {enough_decode(BUCKET)}",
    )
    for figure, name in _NAMES.items()
)
_TOKEN_STEPS, _TOKEN_BASELINES = _learn(
    "decode_tokens",
    {name: f"{sample}{{}}" for name, sample in zip(_NAMES.values(), SAMPLES, strict=True)},
)
BASELINES: Figures[Record] = Figures(**dict(zip(FIGURES, (*_TOKEN_BASELINES, DRAM), strict=True)))


def recent(baseline: object) -> str:
    """Of a series from a slow group, which a late evaluation must not leave without a sample."""
    return last(baseline, "15m")


DRAM_RULES = (*_DRAM_STEPS, DRAM, STEP, _SEEN)
TOKEN_RULES = (*_TOKEN_STEPS, *_TOKEN_BASELINES)
