"""A revision against the others that serve beside it, which is what a rollout's gate reads.

It needs no baseline, and has samples only while a workload has two revisions.
"""

from msgspec.structs import astuple

from deploy.rules import table
from deploy.rules.replicas import SUMS, enough_decode
from deploy.rules.spec import SCOPE, Record
from gpu_regime.core.slowdown import (
    ALIKE_RATIO,
    DRAM_DOWN_RATIO,
    FARTHEST_LOAD_RATIO,
    QUOTIENTS,
    SLOWER_RATIO,
)

# Without the model, whose name may change with the rollout.
_REVISION = f"{SCOPE}, workload_namespace, workload, revision, gpu_model"
_ROLLOUT = f"{SCOPE}, workload_namespace, rollout, gpu_model"


def _sum(name: str) -> Record:
    return Record(
        f"rollout:gpu_regime_decode_{name}:rate2m",
        "For each revision. Flagger's NAME and NAME-primary are one rollout.",
        f"""label_replace(sum by ({_REVISION}) ({SUMS[name]}) and {enough_decode(_REVISION)},
            "rollout", "$1", "workload", "(.*?)(-primary)?")""",
    )


_SUMS = {name: _sum(name) for name in SUMS}


def _over_others(figure: str) -> Record:
    top, bottom = (_SUMS[name] for name in getattr(QUOTIENTS, figure))

    def others(own: Record) -> str:
        return f"(sum by ({_ROLLOUT}) ({own}) - on ({_ROLLOUT}) group_right () {own} > 0)"

    return Record(
        f"rollout:gpu_regime_decode_{figure}:over_others",
        "Over that of the rollout's other revisions.",
        f"({top} / {bottom}) / ({others(top)} / {others(bottom)})",
    )


_RATIOS = table.each_figure(_over_others)
_LOAD = Record(
    "rollout:gpu_regime_decode_load:over_others",
    "The greater of the ratios of the batch and of its cached tokens.",
    table.load(_RATIOS),
)
_SLOWDOWN = Record(
    "rollout:gpu_regime_decode_slowdown:over_others",
    "The ratio of time per token, less what load explains.",
    table.slowdown(_RATIOS, _LOAD),
)
_LONGER = f"{_RATIOS.token_time} > {SLOWER_RATIO}"
GATE = Record(
    "rollout:gpu_regime_decode_slowdown:conclusive",
    "The same, but with no sample where a slowdown could hide: the loads are far apart, dram% "
    "fell at another load, or tokens take longer and the contexts are not known.",
    f"""{_SLOWDOWN} > {SLOWER_RATIO} or {_SLOWDOWN} unless (
        {_LOAD} > {FARTHEST_LOAD_RATIO:g} or {_RATIOS.batch} < 1 / {FARTHEST_LOAD_RATIO:g}
        or ({_RATIOS.dram} < {DRAM_DOWN_RATIO}
            and ({_LONGER} or {_RATIOS.batch} < 1 / {ALIKE_RATIO}))
        or ({_LONGER} unless {_RATIOS.cached_tokens}))""",
)

RULES = (*_SUMS.values(), *astuple(_RATIOS), _LOAD, _SLOWDOWN, GATE)
